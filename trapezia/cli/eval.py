"""The commands `eval` and `probe`, each made from its `Evaluator`, and `score`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Command, Result, command
from trapezia.cli.flags import add_checkpoint_argument, add_flags, add_settings
from trapezia.eval.evaluate import evaluate, evaluate_checkpoints
from trapezia.eval.longbench.evaluator import LongBenchOptions, score_predictions
from trapezia.eval.registry import find_evaluator
from trapezia.eval.results import Evaluation


def make_evaluator_command(name: str) -> Command:
    """Make the command of an evaluator, such as "eval pg19" or "eval my_evals.py:endings"."""
    evaluator = find_evaluator(name)
    settings = evaluator.list_flags()

    def add_evaluator_flags(parser: ArgumentParser) -> None:
        add_checkpoint_argument(parser)
        add_settings(parser, settings.values())

    def run(args: Namespace) -> Result:
        flags = {key: args[key] for key in settings}
        if not flags.pop("all_checkpoints"):
            return _show(evaluate(name, args.checkpoint, **flags))
        steps = {
            step: _show(each) for step, each in evaluate_checkpoints(name, args.checkpoint, **flags).items()
        }
        shown = [part for step, result in steps.items() for part in (f"Step {step:,}", *result.shown)]
        return Result({"steps": {str(step): result.data for step, result in steps.items()}}, shown)

    return Command(add_evaluator_flags, run, evaluator.description)


def _show(evaluation: Evaluation | None) -> Result:
    if evaluation is None:  # Only the first rank prints.
        return Result({}, [])
    folder = str(evaluation.folder)
    return Result({**evaluation.summary, "folder": folder}, [*evaluation.tables, f"Results: {folder}"])


def _add_score_flags(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", help="A folder of TASK.jsonl files, or a result of eval longbench.")
    add_flags(parser, LongBenchOptions, "code_ratio")


@command(_add_score_flags)
def score(args: Namespace) -> Result:
    """Score a folder of LongBench-E predictions in the official layout, without a model.

    Example:
      trapezia score runs/rotary/eval/step-00190735/longbench --code_ratio indel
    """
    summary = score_predictions(Path(args.predictions).expanduser(), args.code_ratio)
    return Result(summary.data, summary.tables)
