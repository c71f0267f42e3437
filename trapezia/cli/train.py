"""The commands that take a training config: `train`, `stack`, `plan` and `bench`."""

import argparse
import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_origin

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result, command
from trapezia.cli.study import add_set_flag, name_default_folder
from trapezia.config import list_settings
from trapezia.errors import UserError
from trapezia.eval.tracking import METRIC, list_validations
from trapezia.runs import RunFolder
from trapezia.stopping import stop_requests
from trapezia.study.config import load_study, parse_assignments
from trapezia.tables import Table
from trapezia.train.bench.options import PARTS, Options
from trapezia.train.config import (
    DEFAULT_GPU,
    DEFAULT_MFU,
    TrainConfig,
    load_config,
    load_run_config,
    preset_names,
)
from trapezia.train.stack.sweep import RATE, list_sweep

# The label and the format of each figure that `train` prints.
SUMMARY_ROWS = {
    "step": ("steps", ","),
    "tokens": ("tokens", ","),
    "loss": ("last loss", ".4f"),
    "validation_perplexity": ("validation perplexity", ",.3f"),
    "skipped_steps": ("skipped steps", ","),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "backend": ("scan backend", ""),
    "checkpoint": ("checkpoint", ""),
}


def add_config_flags(parser: ArgumentParser) -> None:
    """Add a flag for every key. Their values stay text, so that flags and YAML files are read by one rule."""
    presets = ", ".join(preset_names())
    parser.add_argument(
        "--config",
        help=f"A YAML file or a preset: {presets}. By default, the config of --run_dir or --branch_from.",
    )
    for key, setting in list_settings(TrainConfig).items():
        arity: dict[str, Any] = {}
        if setting.type is bool or key == "compile":
            arity = {"nargs": "?", "const": "true"}
        elif get_origin(setting.type) is tuple:
            arity = {"nargs": "+"}
        text = f"{setting.help} It takes {setting.type_text}." if setting.choices else setting.help
        if setting.default_text:
            text += f" Without a preset it is {setting.default_text}."
        parser.add_argument(
            f"--{key}",
            default=argparse.SUPPRESS,
            metavar=key.split(".")[-1].upper(),
            help=text,
            **arity,
        )


def _read_overrides(args: Namespace) -> dict[str, Any]:
    given = {key: args[key] for key in list_settings(TrainConfig) if key in args}
    return {key: " ".join(value) if isinstance(value, list) else value for key, value in given.items()}


def parse_config(args: Namespace) -> TrainConfig:
    """Load the config that the flags of `add_config_flags` describe."""
    overrides = _read_overrides(args)
    if args.config is not None:
        return load_config(args.config, overrides)
    run = RunFolder(Path(overrides["run_dir"]).expanduser()) if "run_dir" in overrides else None
    if "branch_from" in overrides and not (run and run.checkpoint_steps()):
        from trapezia.train.branch import load_branch_config

        return load_branch_config(overrides["branch_from"], overrides)
    if run and run.exists():
        return load_run_config(run.path, overrides)
    raise UserError("--config is missing.", f"Give a YAML file or a preset: {', '.join(preset_names())}.")


@command(add_config_flags)
def train(args: Namespace) -> Result:
    """Pretrain one model. Running the same command again resumes it.

    Without a launcher it is one rank. Under `deepspeed` or `srun` the ranks share each batch.

    Example:
      trapezia train --config tiny --data.path sets/web --run_dir runs/tiny
      trapezia train --branch_from runs/tiny --run_dir runs/longer --steps 80
      deepspeed --num_gpus 8 --module trapezia train --config 187m --data.path sets/web --run_dir runs/rotary
    """
    config = parse_config(args)
    # On a cluster the imports take long enough for a signal to arrive, so the handlers come first.
    with stop_requests() as stop:
        from trapezia.train import launch

        summary = launch.train(config, stop)
    run = config.run_folder
    data = {"run_dir": str(run.path), "checkpoint": str(run.checkpoint(summary["step"])), **summary}
    rows = [
        [label, format(data[key], style)]
        for key, (label, style) in SUMMARY_ROWS.items()
        if data[key] is not None
    ]
    return Result(data, [Table(f"{run.path} is finished", ("figure", "value"), rows)])


def add_stack_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--seeds", nargs="+", required=True, help="Train every rate with each of these.")
    add("--rates", nargs="+", help="The peak learning rates. By default, the config's.")
    add("--out", required=True, help="The folder for the runs: lr=RATE/seed-N, or seed-N without --rates.")
    add("--names", nargs="+", help="Other folders within --out: one for each run, rate by rate.")
    add_config_flags(parser)


def parse_stack(args: Namespace) -> list[TrainConfig]:
    """Load the config of each run that the flags of `add_stack_flags` describe."""
    overrides = _read_overrides(args)
    if args.config is None:
        raise UserError("--config is missing.", "Give a YAML file, or the preset parity, mod3 or arithmetic.")
    for key, flag in {
        "run_dir": "--out",
        "seed": "--seeds",
        **({RATE: "--rates"} if args.rates else {}),
    }.items():
        if key in overrides:
            raise UserError(f"--{key} is for one run, and a stack has {flag}.", "Leave it out.")
    sweep = list_sweep(args.out, args.seeds, args.rates or (), args.names or ())
    return [load_config(args.config, overrides | own) for own in sweep]


@command(add_stack_flags)
def stack(args: Namespace) -> Result:
    """Train a state-tracking model with many rates and seeds at once, on one core.

    It takes the flags of `trapezia train`, and writes ordinary runs, which `trapezia tracking` reads. The
    same command resumes them, and more rates or seeds may be added.

    Example:
      trapezia stack --config mod3 --model.dynamics underdamped --seeds 1 2 3 --rates 1e-3 3e-3 --out runs/x
    """
    configs = parse_stack(args)
    with stop_requests() as stop:
        from trapezia.train.stack.trainer import train_stack

        train_stack(configs, stop)
    runs = list(map(_describe_stacked_run, configs))
    rows = [
        [
            f"{run['lr']:g}",
            str(run["seed"]),
            "diverged" if run["diverged"] else f"{run['validation']:.2f}",
            run["run_dir"],
        ]
        for run in runs
    ]
    note = f"Test them with: trapezia tracking {shlex.quote(args.out)} --out report.html"
    return Result({"runs": runs}, [Table("", ("rate", "seed", "best validation", "run"), rows, note)])


def _describe_stacked_run(config: TrainConfig) -> dict[str, Any]:
    run = config.run_folder
    records = run.read_metrics()
    return {
        "run_dir": str(run.path),
        "lr": config.optimizer.lr,
        "seed": config.seed,
        "validation": max((each[METRIC] for each in list_validations(records)), default=None),
        "diverged": run.divergence(records),
    }


def add_plan_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--study", help="Plan every run of this study's YAML file or preset, in place of one run.")
    add_set_flag(parser)
    add("--out", help="The study's folder, in case its data is prepared. By default runs/NAME.")
    add("--gpus", type=int, help="The number of ranks, over all nodes. By default 1.")
    add("--gpu", type=str, default=DEFAULT_GPU, help="The kind of GPU.")
    add("--mfu", type=float, default=DEFAULT_MFU, help="The share of the GPU's peak rate to assume.")
    add("--tokens_per_second", type=float, help="A measured rate of all ranks together, in place of --mfu.")
    add_config_flags(parser)


@command(add_plan_flags)
def plan(args: Namespace) -> Result:
    """Estimate a run's parameters, steps, disk, memory and GPU-hours, and state the assumptions.

    It takes the flags of `trapezia train`, and plans for GPUs unless --device is cpu. With --study it
    gives the GPU-hours and the disk of a whole study.

    Example:
      trapezia plan --config 187m --gpus 16 --gpu H100
      trapezia plan --study paper --set seeds=[1,2,3]
    """
    if args.study:
        return _plan_study(args)
    if args.set or args.out:
        raise UserError("--set and --out are for a study.", "Name it with --study.")
    config = parse_config(args)
    from trapezia.train.plan import make_plan

    ranks = 1 if args.gpus is None else args.gpus
    plan = make_plan(config, ranks, gpu=args.gpu, mfu=args.mfu, tokens_per_second=args.tokens_per_second)
    checkpoints = f"{plan.checkpoints} × {_format_size(plan.checkpoint_bytes)}"
    rows = [
        ["parameters", f"{plan.parameters:,}"],
        ["steps", f"{plan.steps:,} of {plan.tokens_per_step:,} tokens"],
        ["tokens", f"{plan.tokens:,}"],
        ["ranks × micro-batches × samples", f"{plan.ranks} × {plan.passes} × {plan.micro_batch}"],
        ["disk for data", _format_size(plan.data_bytes)],
        ["disk for the run", f"{_format_size(plan.run_bytes)} ({checkpoints})"],
        ["memory of a rank", _format_size(plan.memory_bytes)],
        *([f"  {name}", _format_size(size)] for name, size in plan.memory_parts.items() if size),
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


def _plan_study(args: Namespace) -> Result:
    one_run = [key for key in ("config", "gpus", "tokens_per_second") if args[key] is not None]
    if one_run := one_run or [key for key in list_settings(TrainConfig) if key in args]:
        raise UserError(
            f"--{one_run[0]} is for one run, and --study is given.",
            "Change a study with --set, as in train.ranks=8. `trapezia study --smoke` measures its speed.",
        )
    study = load_study(args.study, parse_assignments(args.set or []))
    from trapezia.study.costs import ArmCost, StudyPlan, plan_study

    plan = plan_study(study, args.out or name_default_folder(args.study), gpu=args.gpu, mfu=args.mfu)

    def format_costs(each: ArmCost | StudyPlan) -> list[str]:
        hours = "" if each.gpu_hours is None else f"{each.gpu_hours:,.1f}"
        return [f"{each.runs:,}", f"{each.tokens:,}", hours]

    rows = [
        [arm.name, f"{arm.parameters:,}", str(arm.ranks), *format_costs(arm), _format_size(arm.run_bytes)]
        for arm in plan.arms
    ]
    rows.append(["prepared data", "", "", "", "", "", _format_size(plan.data_bytes)])
    rows.append(["in all", "", "", *format_costs(plan), _format_size(plan.data_bytes + plan.run_bytes)])
    columns = "arm", "parameters", "ranks", "runs", "tokens", "GPU-hours", "disk"
    notes = [*plan.assumptions, *(f"warning: {warning}" for warning in plan.warnings)]
    return Result(asdict(plan), [Table("Plan", columns, rows), "\n".join(notes)])


def _format_size(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**27 else f"{size / 2**20:,.1f} MiB"


def add_bench_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=str, default="187m", help="The training preset or YAML file that gives the model.")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="What to time.")
    add(
        "--lengths",
        type=int,
        nargs="+",
        default=list(Options.lengths),
        help="The lengths of the scan. Inference is timed after 100 tokens and after the longest length.",
    )
    add(
        "--backends",
        type=str,
        nargs="+",
        help="By default, the fused ones that run here, and chunked's scan.",
    )
    add("--batch", type=int, help="Rows in a step. By default 1 on a CPU, and the micro-batch on a GPU.")
    add("--device", type=str, help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
    add(
        "--precision", choices=("auto", "bf16", "fp32"), help="By default the config's. auto is bf16 on CUDA."
    )
    add("--rounds", type=int, default=Options.rounds, help="The least number of timings of each case.")
    add("--seconds", type=float, default=Options.seconds, help="The least time to spend timing each part.")
    add("--out", type=str, help="Also write the results to this JSON file.")


@command(add_bench_flags)
def bench(args: Namespace) -> Result:
    """Time the scan, the training step, inference and the loss, with the backends side by side.

    Each is judged against the matrix-multiply rate measured in the same run. All parts of the 187m preset
    take some minutes on two cores. It exits with 1 if a trial crashes or a part has nothing to time.

    Example:
      trapezia bench --parts scan --lengths 2048 65536 --out bench.json
    """
    options = Options(tuple(args.lengths), tuple(args.backends or ()), args.batch, args.rounds, args.seconds)
    config = load_config(args.config, {"precision": args.precision} if args.precision else {})
    out = Path(args.out).expanduser() if args.out else None
    if out:  # Refuse now what would otherwise fail after minutes of timing.
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.is_dir() or not os.access(out.parent, os.W_OK):
            raise UserError(f"--out {out} cannot be written.", "Name a file in a writable folder.")

    from trapezia.models.loading import resolve_device
    from trapezia.train.bench.suite import run_benchmarks
    from trapezia.train.bench.trials import FORMAT

    report = run_benchmarks(config, args.parts, resolve_device(args.device), options)
    if out:
        FORMAT.write(out, report.data())
    return Result(report.data(), report.shown(), status=int(report.failed))
