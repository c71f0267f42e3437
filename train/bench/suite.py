"""Run the chosen parts of the benchmark for one training config."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from trapezia.console import log
from trapezia.errors import UserError
from trapezia.kernels.backends import check_name
from trapezia.train.bench.inference import measure_inference
from trapezia.train.bench.loss import measure_loss
from trapezia.train.bench.machine import measure_machine
from trapezia.train.bench.options import PARTS, Options
from trapezia.train.bench.report import Report
from trapezia.train.bench.scan import measure_scan
from trapezia.train.bench.step import measure_step
from trapezia.train.bench.trials import Measurement
from trapezia.train.config import TrainConfig

# For a config that leaves its vocabulary to the data.
STAND_IN_VOCABULARY = 4096


def run_benchmarks(
    config: TrainConfig, parts: Collection[str], device: torch.device, options: Options
) -> Report:
    for backend in options.backends:
        check_name(backend)
    if (config.model.mixer == "attention" or config.model.has_own_mixer) and "scan" in parts:
        if not (parts := [part for part in parts if part != "scan"]):
            raise UserError(
                f"The {config.model.mixer} mixer has no scan to time by itself. Choose other --parts."
            )
        log(f"Leaving out the scan: the {config.model.mixer} mixer has none to time by itself.")
    model = replace(config.model, vocab_size=config.model.vocab_size or STAND_IN_VOCABULARY)
    config = replace(config, model=model)
    batch = options.batch or (config.batch.micro if device.type == "cuda" else 1)
    machine = measure_machine(device, config.precision)
    measure: dict[str, Callable[[], list[Measurement]]] = {
        "scan": lambda: measure_scan(model, batch * config.data.context, machine, options),
        "step": lambda: measure_step(config, batch, machine, options),
        "inference": lambda: measure_inference(model, machine, options),
        "loss": lambda: measure_loss(config, batch, machine, options),
    }
    return Report(machine, {part: measure[part]() for part in PARTS if part in parts})
