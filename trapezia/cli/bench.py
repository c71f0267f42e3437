"""Time the scan, the training step, inference and the loss, with the back ends side by side.

Each is judged against the matrix-multiply rate measured in the same run. All parts of the 187m preset
take some minutes on two cores. It exits with 1 if a trial crashes or a part has nothing to time.

Example:
  trapezia bench --parts scan --lengths 2048 65536 --out bench.json
"""

import os
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.errors import UserError
from trapezia.train.bench.options import PARTS, Options
from trapezia.train.config import load_config


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=str, default="187m", help="A training preset or YAML file: the model and context.")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="What to time.")
    add(
        "--lengths",
        type=int,
        nargs="+",
        default=list(Options.lengths),
        help="Lengths of the scan. Inference is timed after 100 tokens and after the longest.",
    )
    add("--backends", type=str, nargs="+", help="Unset, the fused ones that run here, and chunked's scan.")
    add("--batch", type=int, help="Rows in a step. Unset, 1 on a CPU and the config's micro-batch on a GPU.")
    add("--device", type=str, help="cpu, cuda or cuda:N. Unset, a GPU if there is one.")
    add("--precision", choices=("auto", "bf16", "fp32"), help="Unset, the config's. auto is bf16 on CUDA.")
    add("--rounds", type=int, default=Options.rounds, help="Least number of timings of each case.")
    add("--seconds", type=float, default=Options.seconds, help="Least time spent on each part's timings.")
    add("--out", type=str, help="Also write the results to this JSON file.")


def run(args: Namespace) -> Result:
    options = Options(tuple(args.lengths), tuple(args.backends or ()), args.batch, args.rounds, args.seconds)
    config = load_config(args.config, {"precision": args.precision} if args.precision else {})
    out = _writable(Path(args.out).expanduser()) if args.out else None

    from trapezia.models.loading import resolve_device
    from trapezia.train.bench.report import FORMAT
    from trapezia.train.bench.suite import run_benchmarks

    report = run_benchmarks(config, args.parts, resolve_device(args.device), options)
    if out:
        FORMAT.write(out, report.data())
    return Result(report.data(), report.shown(), status=int(report.failed))


def _writable(path: Path) -> Path:
    """Refuse now what would otherwise fail after minutes of timing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"--out {path} cannot be written. Name a file in a writable folder.")
    return path
