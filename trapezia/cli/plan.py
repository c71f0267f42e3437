"""Estimate a run's parameters, steps, disk, memory and GPU-hours, and state the assumptions.

It takes the flags of `trapezia train`, and plans for GPUs unless --device is cpu.

Example:
  trapezia plan --config 187m --gpus 16 --gpu H100
"""

from dataclasses import asdict

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.settings import add_config_flags, config_of
from trapezia.tables import Table
from trapezia.train.gpus import DEFAULT_GPU, DEFAULT_MFU


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", type=int, default=1, help="Ranks, over all nodes.")
    add("--gpu", type=str, default=DEFAULT_GPU, help="The kind of GPU.")
    add("--mfu", type=float, default=DEFAULT_MFU, help="Share of the GPU's peak rate to assume.")
    add("--tokens_per_second", type=float, help="A measured rate of all ranks together, in place of --mfu.")
    add_config_flags(parser)


def run(args: Namespace) -> Result:
    config = config_of(args)
    from trapezia.train.plan import make_plan

    plan = make_plan(config, args.gpus, gpu=args.gpu, mfu=args.mfu, tokens_per_second=args.tokens_per_second)
    rows = [
        ["parameters", f"{plan.parameters:,}"],
        ["steps", f"{plan.steps:,} of {plan.tokens_per_step:,} tokens"],
        ["tokens", f"{plan.tokens:,}"],
        ["ranks × passes × samples", f"{plan.ranks} × {plan.passes} × {plan.micro_batch}"],
        ["disk for data", _size(plan.data_bytes)],
        [
            "disk for the run",
            f"{_size(plan.run_bytes)} ({plan.checkpoints} × {_size(plan.checkpoint_bytes)})",
        ],
        ["memory of a rank", _size(plan.memory_bytes)],
        *([f"  {name}", _size(size)] for name, size in plan.memory_parts.items() if size),
        ["FLOP", f"{plan.flops:.2e}"],
    ]
    if plan.hours is not None:
        rows += [
            ["tokens/s", f"{plan.tokens_per_second:,.0f}"],
            ["hours", f"{plan.hours:,.1f}"],
            ["GPU-hours", f"{plan.gpu_hours:,.1f}"],
        ]
    notes = [*plan.assumptions, *(f"warning: {warning}" for warning in plan.warnings)]
    return Result(asdict(plan), [Table("Plan", ("figure", "estimate"), rows), "\n".join(notes)])


def _size(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**27 else f"{size / 2**20:,.1f} MiB"
