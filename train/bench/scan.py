"""Time one layer's scan on every backend that runs here.

As a program it takes the 187M layer shape, and needs only torch, Triton and numpy:

  python -m trapezia.train.bench.scan --out scan.json
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.kernels.backends import FUSED
from trapezia.kernels.conformance import Problem, random_scan
from trapezia.kernels.contract import ScanInputs, ScanShape
from trapezia.models.backend import DTYPES, make_scan, scan_shape
from trapezia.models.config import ModelConfig
from trapezia.models.mixer_base import scan_flops_per_token
from trapezia.train.bench.measure import Machine, measure_machine
from trapezia.train.bench.options import Options
from trapezia.train.bench.trials import (
    FORMAT,
    Case,
    Measurement,
    Report,
    Trial,
    find_usable_backends,
    list_arms,
    name_model,
    run_trials,
    scan_bytes_per_token,
)

PAPER_CONTEXT, PAPER_MICRO_BATCH = 2048, 8
FORWARD, BOTH = "forward", "forward+backward"


def measure_scan(config: ModelConfig, tokens: int, machine: Machine, options: Options) -> list[Measurement]:
    """Time one layer's scan. Each length takes as many rows as make up `tokens`, and at least one."""

    @cache
    def tensors(shape: ScanShape) -> tuple[ScanInputs, Tensor]:
        inputs, _ = random_scan(Problem(shape, machine.dtype), machine.device)
        leaves = ScanInputs._make(tensor if tensor is None else tensor.requires_grad_() for tensor in inputs)
        return leaves, torch.randn_like(inputs.x)

    trials, skipped = [], []
    for variant, length, backend in _list_cases(config, machine, options):
        case = Case(BOTH, backend, max(tokens // length, 1), length, name_model(variant))
        case = replace(case, rotary=variant.rotary_pairs > 0)
        # Every trial's inputs are held at once, which about doubles the need of the longest.
        if reason := machine.explain_shortage(2 * case.tokens * scan_bytes_per_token(variant, backend)):
            skipped.append(Measurement(case, note=reason))
        else:
            shape = scan_shape(variant, case.batch, length)._replace(pairs=variant.pairs)  # damped ones too
            trials += _make_scan_trials(case, variant, *tensors(shape))
    trials.sort(key=lambda trial: trial.case.task)
    return run_trials("scan", trials, machine, options) + skipped


def _list_cases(
    config: ModelConfig, machine: Machine, options: Options
) -> Iterator[tuple[ModelConfig, int, str]]:
    """Yield MIMO and SISO at every length, and the non-rotary and unfused baselines at the shortest."""
    shortest, *longer = sorted(set(options.lengths))
    for rank in dict.fromkeys((config.rank, 1)):
        main, *baseline = list_arms(replace(config, mimo_rank=rank))
        backends = find_usable_backends(options, main, machine, training=True)
        fused = [backend for backend in backends if backend in FUSED]
        if fused and not options.backends:
            backends.append("chunked")
        yield from ((main, shortest, backend) for backend in backends)
        yield from ((arm, shortest, backend) for arm in baseline for backend in fused or backends)
        yield from ((main, length, backend) for length in longer for backend in fused or backends)


def _make_scan_trials(case: Case, config: ModelConfig, inputs: ScanInputs, grad_y: Tensor) -> list[Trial]:
    scan, leaves = make_scan(config, case.backend), [tensor for tensor in inputs if tensor is not None]

    def forward() -> Tensor:
        return scan(inputs, None)[0]

    def both() -> None:
        torch.autograd.grad(forward(), leaves, grad_y, allow_unused=True)  # critical damping has no frequency

    flops = case.tokens * scan_flops_per_token(config)
    return [
        Trial(replace(case, task=FORWARD), torch.no_grad()(forward), flops),
        Trial(case, both, 3 * flops, forward),
    ]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="Also write the results to this JSON file.")
    parser.add_argument("--lengths", type=int, nargs="+", default=Options.lengths)
    parser.add_argument("--backends", nargs="+", default=())
    parser.add_argument("--precision", choices=["auto", *DTYPES], default="auto")
    parser.add_argument("--seconds", type=float, default=Options.seconds, help="Least time spent timing.")
    args = parser.parse_args(argv)
    on_gpu = torch.cuda.is_available()
    try:
        options = Options(tuple(args.lengths), tuple(args.backends), seconds=args.seconds)
        machine = measure_machine(torch.device("cuda:0" if on_gpu else "cpu"), args.precision)
        tokens = PAPER_CONTEXT * (PAPER_MICRO_BATCH if on_gpu else 1)
        report = Report(machine, {"scan": measure_scan(ModelConfig(), tokens, machine, options)})
        print(*report.shown(), sep="\n\n")
        if args.out:
            FORMAT.write(args.out, report.data())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
