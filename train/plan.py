"""Estimate what a run will cost, before it is queued: tokens, disk, memory and GPU-hours."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trapezia.data.manifest import is_prepared
from trapezia.errors import UserError
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.train.config import DEFAULT_GPU, DEFAULT_MFU, TrainConfig, with_absolute_paths
from trapezia.train.feed import describe_sampler, list_data_warnings, open_sampler, open_task
from trapezia.train.hardware import GPUS, find_gpu, find_rank_memory
from trapezia.train.memory import FLOAT, RUNTIME_BYTES, carried_state_bytes, estimate_memory
from trapezia.train.optim import find_optimizer
from trapezia.train.resolve import Hardware, grow_for_media, resolve_config, warn_of_unused_ids
from trapezia.train.schedule import split_batch, tokens_through

# Copies of the weights in a checkpoint, by ZeRO stage: in model.safetensors, DeepSpeed's model file and
# ZeRO's shards.
WEIGHT_COPIES = {0: 2, 1: 3, 2: 3, 3: 2}
FAR_MORE = 4  # Data of over so many times the tokens that are read is worth a warning.


@dataclass(frozen=True)
class Plan:
    """The estimates for one run, as `trapezia plan --json` prints them."""

    parameters: int
    steps: int
    tokens_per_step: int
    tokens: int
    flops: float
    ranks: int
    micro_batch: int
    passes: int  # micro-batches in one rank's step
    data_bytes: int
    checkpoint_bytes: int
    checkpoints: int  # the most that are on disk at once
    run_bytes: int
    memory_bytes: int  # of one rank
    memory_parts: dict[str, int]
    tokens_per_second: float | None  # of all ranks together
    hours: float | None
    gpu_hours: float | None
    assumptions: list[str]
    warnings: list[str]


def make_plan(
    config: TrainConfig,
    ranks: int,
    *,
    gpu: str = DEFAULT_GPU,
    mfu: float = DEFAULT_MFU,
    tokens_per_second: float | None = None,
    judge_data_size: bool = True,
) -> Plan:
    """Plan a run on `ranks` GPUs of the kind `gpu`, or on CPUs if the config's device is cpu.

    The time assumes the share `mfu` of the GPU's peak rate, unless a measured `tokens_per_second` is given.
    The data need not be prepared yet. A study turns `judge_data_size` off, and judges it for all its runs.
    """
    if ranks < 1 or not 0 < mfu <= 1 or not (tokens_per_second is None or tokens_per_second > 0):
        raise UserError(
            "--gpus must be at least 1, --mfu above 0 and at most 1, and --tokens_per_second above 0."
        )
    device = "cpu" if config.device == "cpu" else "cuda"
    known = find_gpu(gpu) if device == "cuda" else None
    if device == "cpu":
        available: float = find_rank_memory(torch.device("cpu"), ranks)
    else:
        available = known.gibibytes * 2**30 if known else math.inf
    config, warnings = _resolve_for_plan(config, Hardware(device, ranks, available), judge_data_size)
    warnings += _list_model_warnings(config)
    micro, accumulation = split_batch(config.batch, ranks)
    parameters, tokens = parameter_count(config.model), tokens_through(config, config.steps)
    memory = estimate_memory(config, ranks, device)
    if known and sum(memory.values()) > available:
        warnings.append(
            f"This will not fit the {known.gibibytes} GiB of an {known.name}. Lower batch.micro, or set "
            "activation_checkpointing."
        )
    rate, basis = _estimate_rate(config, ranks, gpu, mfu, tokens_per_second)
    new_tokens = tokens - config.past.tokens  # A branch does not train its shared past again.
    hours = None if rate is None else new_tokens / rate / 3600
    state = find_optimizer(config.optimizer).count_state(config.model)
    floats = WEIGHT_COPIES[int(config.deepspeed.zero_stage)] * parameters + state
    checkpoint, checkpoints = round(FLOAT * floats) + carried_state_bytes(config), _count_checkpoints(config)
    return Plan(
        parameters=parameters,
        steps=config.steps,
        tokens_per_step=config.tokens_per_step,
        tokens=tokens,
        flops=float(new_tokens * _flops_per_token(config)),
        ranks=ranks,
        micro_batch=micro,
        passes=accumulation,
        data_bytes=(tokens + config.validation.tokens) * (2 if config.model.vocab_size <= 2**16 else 4),
        checkpoint_bytes=checkpoint,
        checkpoints=checkpoints,
        run_bytes=checkpoint * checkpoints,
        memory_bytes=sum(memory.values()),
        memory_parts=memory,
        tokens_per_second=rate,
        hours=hours,
        gpu_hours=None if hours is None else hours * ranks,
        assumptions=[
            basis,
            f"Memory is for {config.precision} on {device}, ZeRO {config.deepspeed.zero_stage} and our "
            f"fused scan, with {RUNTIME_BYTES[device] / 2**30:g} GiB for the libraries.",
            *(
                ["FLOPs and time count each block's forward pass twice."]
                if config.activation_checkpointing
                else []
            ),
            *([f"FLOPs and time are for the steps after {config.past.step:,}."] if config.past.step else []),
            "Disk is for data that is not repeated, and for the checkpoints kept plus one being written.",
        ],
        warnings=warnings,
    )


def _resolve_for_plan(
    config: TrainConfig, hardware: Hardware, judge_data_size: bool
) -> tuple[TrainConfig, list[str]]:
    """Resolve the config as its run would, and return it with any warnings about the data."""
    config, feed, warnings = grow_for_media(with_absolute_paths(config)), None, []
    paths = [Path(path) for path in config.data.weights]
    knows_vocabulary = config.model.vocab_size or config.init_from
    if config.task.name:  # Plan for its longest samples.
        config, feed = replace(config, data=replace(config.data, context=config.context)), open_task(config)
    elif paths and (all(map(is_prepared, paths)) or not knows_vocabulary):
        sampler = open_sampler(config)
        feed, warnings = describe_sampler(sampler), sampler.padding_warnings()
        if judge_data_size:
            warnings = list_data_warnings(sampler, config)
            if (epochs := sampler.epochs(config.steps * config.batch.size)) < 1 / FAR_MORE:
                warnings.append(
                    f"The data is far more than the run needs: it reads {100 * epochs:.2g}% of it."
                )
    elif not knows_vocabulary:
        raise UserError("The vocabulary is unknown.", "Give --data.path, or --model.vocab_size.")
    config = resolve_config(config, feed, hardware=hardware)
    if feed is not None:
        warn_of_unused_ids(config, feed)
    return config, warnings


def _list_model_warnings(config: TrainConfig) -> list[str]:
    model, warnings = config.model, []
    if model.has_own_mixer:
        warnings.append(
            f"The FLOPs and activations of {model.mixer} are estimated from its matrices, unless it "
            "subclasses Mixer and states them."
        )
    if model.takes_media:
        warnings.append("The disk for data counts text tokens. A media token also stores its features.")
    if model.is_damped:
        warnings.append(
            "The memory leaves out the damped scan, which keeps several times more than the rotary."
        )
    return warnings


def _estimate_rate(
    config: TrainConfig, ranks: int, gpu: str, mfu: float, measured: float | None
) -> tuple[float | None, str]:
    """Return the tokens a second of all ranks, and a sentence on where that figure comes from."""
    if measured is not None:
        return (
            measured,
            f"Time is at the given {measured:,.0f} tokens/s. It leaves out restarts and queueing.",
        )
    leaves_out = (
        "It does not model the network, the size of a micro-batch, the backend, compiling or the ZeRO stage, "
        "and leaves out validation, saving, restarts and queueing."
    )
    if config.peak_tflops:
        tflops, whose = config.peak_tflops, "given"
    elif config.device == "cpu" or config.precision == "fp32":
        return None, "Time needs --tokens_per_second or --peak_tflops: only GPUs' bf16 rates are listed."
    elif known := find_gpu(gpu):
        tflops, whose = known.tflops, f"{known.name}'s published"
    else:
        raise UserError(
            f"--gpu {gpu} is not one of {', '.join(g.name for g in GPUS)}. Give its --peak_tflops."
        )
    rate = ranks * mfu * tflops * 1e12 / _flops_per_token(config)
    return (
        rate,
        f"Time assumes {mfu:.0%} of the {whose} {tflops:g} TFLOP/s, which is not a measurement. {leaves_out}",
    )


def _flops_per_token(config: TrainConfig) -> int:
    return training_flops_per_token(config.model, config.context, recomputed=config.activation_checkpointing)


def _count_checkpoints(config: TrainConfig) -> int:
    """Count the most that are on disk at once: the latest, the milestones, the best, one being written."""
    policy = config.checkpoint
    milestones = config.steps // policy.milestone_every if policy.milestone_every else 0
    return min(config.steps, policy.keep + milestones + policy.keep_best + 1)
