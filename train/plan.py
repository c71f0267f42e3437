"""What a run will cost, before it is queued."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trapezia.data.dataset import is_prepared
from trapezia.data.tasks import TASKS
from trapezia.errors import UserError
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.train.config import TrainConfig, with_absolute_paths
from trapezia.train.corpus import feed_of, open_sampler, with_room_for_media, with_vocabulary
from trapezia.train.gpus import DEFAULT_GPU, DEFAULT_MFU, GPUS, find_gpu
from trapezia.train.initial import with_source_model
from trapezia.train.media import with_media
from trapezia.train.memory import RUNTIME_BYTES, choose_zero_stage, estimate_memory, memory_of
from trapezia.train.schedule import split_batch, tokens_through

# fp32 weights in model.safetensors, in DeepSpeed's model file and in ZeRO's shards, and two moments.
CHECKPOINT_FLOATS = {0: 4, 1: 5, 2: 5, 3: 4}


@dataclass(frozen=True)
class Plan:
    parameters: int
    steps: int
    tokens_per_step: int
    tokens: int
    flops: float
    ranks: int
    micro_batch: int
    passes: int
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
) -> Plan:
    """Plan for GPUs, unless the config's device is cpu. A measured rate takes the place of `mfu`."""
    if ranks < 1 or not 0 < mfu <= 1 or not (tokens_per_second is None or tokens_per_second > 0):
        raise UserError(
            "--gpus must be at least 1, --mfu above 0 and at most 1, and --tokens_per_second above 0."
        )
    device = "cpu" if config.device == "cpu" else "cuda"
    if config.task.name:  # plan for its longest samples
        model = replace(config.model, vocab_size=len(TASKS[config.task.name].symbols))
        config = replace(config, model=model, data=replace(config.data, context=config.task.last_length))
    config, warnings = _settled(config, device)
    micro, passes = split_batch(config.batch, ranks)
    parameters, tokens = parameter_count(config.model), tokens_through(config, config.steps)
    known = find_gpu(gpu) if device == "cuda" else None
    if config.deepspeed.zero_stage == "auto":
        room = memory_of(torch.device("cpu"), ranks) if device == "cpu" else math.inf
        stage = choose_zero_stage(config, ranks, device, known.gibibytes * 2**30 if known else room)
        config = replace(config, deepspeed=replace(config.deepspeed, zero_stage=stage))
    memory = estimate_memory(config, ranks, device)
    if known and sum(memory.values()) > known.gibibytes * 2**30:
        warnings.append(
            f"This will not fit the {known.gibibytes} GiB of an {known.name}. Lower batch.micro, or set "
            "activation_checkpointing."
        )
    rate, basis = _rate(config, ranks, gpu, mfu, tokens_per_second)
    hours = None if rate is None else tokens / rate / 3600
    checkpoint = 4 * CHECKPOINT_FLOATS[int(config.deepspeed.zero_stage)] * parameters
    return Plan(
        parameters=parameters,
        steps=config.steps,
        tokens_per_step=config.tokens_per_step,
        tokens=tokens,
        flops=float(tokens * _flops_per_token(config)),
        ranks=ranks,
        micro_batch=micro,
        passes=passes,
        data_bytes=(tokens + config.validation.tokens) * (2 if config.model.vocab_size <= 2**16 else 4),
        checkpoint_bytes=checkpoint,
        checkpoints=_most_checkpoints(config),
        run_bytes=checkpoint * _most_checkpoints(config),
        memory_bytes=sum(memory.values()),
        memory_parts=memory,
        tokens_per_second=rate,
        hours=hours,
        gpu_hours=None if hours is None else hours * ranks,
        assumptions=[
            basis,
            f"Memory is for {config.precision} on {device}, ZeRO {config.deepspeed.zero_stage} and our "
            f"fused scan, with {RUNTIME_BYTES[device] / 2**30:g} GiB for the libraries.",
            *["FLOPs and time count each block's forward pass twice."] * config.activation_checkpointing,
            "Disk is for data that is not repeated, and for the checkpoints kept plus one being written.",
        ],
        warnings=warnings,
    )


def _settled(config: TrainConfig, device: str) -> tuple[TrainConfig, list[str]]:
    """The config as a run would settle it. The data need not be prepared yet."""
    config, warnings = with_source_model(with_room_for_media(with_absolute_paths(config))), []
    paths = list(config.data.weights)
    if paths and (all(is_prepared(Path(path)) for path in paths) or not config.model.vocab_size):
        sampler = open_sampler(config)
        config = with_media(with_vocabulary(config, sampler.vocab_size), feed_of(sampler))
        warnings = [*sampler.repeat_warnings(config.steps * config.batch.size), *sampler.padding_warnings()]
    if not config.model.vocab_size:
        raise UserError("The vocabulary is unknown. Give --data.path, or --model.vocab_size.")
    if config.precision == "auto":
        config = replace(config, precision="bf16" if device == "cuda" else "fp32")
    if config.model.has_own_mixer:
        warnings.append(
            f"{config.model.mixer} is given Mamba-3's activations, and of its own arithmetic only the "
            "products with its matrices are counted."
        )
    if config.model.takes_media:
        warnings.append("The disk for data counts text tokens. A media token also stores its features.")
    if config.model.is_damped:
        warnings.append(
            "The memory leaves out the damped scan, which keeps several times more than the rotary."
        )
    return config, warnings


def _rate(
    config: TrainConfig, ranks: int, gpu: str, mfu: float, measured: float | None
) -> tuple[float | None, str]:
    """Tokens a second, and where the figure comes from."""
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


def _most_checkpoints(config: TrainConfig) -> int:
    every = config.checkpoint.milestone_every
    return min(config.steps, config.checkpoint.keep + 1 + (config.steps // every if every else 0))
