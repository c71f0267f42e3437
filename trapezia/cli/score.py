"""Score a folder of LongBench-E predictions in the official layout, without a model.

Example:
  trapezia score runs/rotary/eval/step-00190735/longbench --code_ratio indel
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", help="A folder of TASK.jsonl files, or a result of eval longbench.")
    add_code_ratio_flag(parser)


def add_code_ratio_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--code_ratio",
        choices=("difflib", "indel"),
        default="difflib",
        help="For lcc and repobench-p. The official scorer uses indel if python-Levenshtein is installed.",
    )


def run(args: Namespace) -> Result:
    from trapezia.eval.longbench.predictions import score_folder

    summary = score_folder(Path(args.predictions).expanduser(), args.code_ratio)
    return Result(summary.data, summary.tables)
