"""Find the command, run it, and print its result or its error.

The command `a b` is the `Command` named `a_b` in the module that its line of `COMMANDS` names. The commands
`eval ...` and `probe ...` are made from the evaluators of `trapezia.eval.registry`.
"""

import argparse
import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from trapezia import __version__
from trapezia.cli.command import Command, Result
from trapezia.errors import UserError, error_chain, is_full_disk, is_transient
from trapezia.eval.registry import EVALUATORS, is_evaluator
from trapezia.ranks import current_ranks
from trapezia.stopping import STOPPED_STATUS, Stopped

# Each command with its module in this package, and its line in `trapezia --help`.
COMMANDS = {
    "demo": ("study", "Run a tiny rotary against non-rotary study, from text to report"),
    "tokenizer": ("data", "Train a SentencePiece tokenizer"),
    "prepare": ("data", "Turn text, or lists of media and text, into token shards"),
    "verify": ("data", "Check a prepared data set against its checksums"),
    "fetch": ("study", "Stage a study's corpus, tokenizer and evaluation data for offline nodes"),
    "plan": ("train", "Estimate the disk, memory and GPU-hours of a run or a study"),
    "train": ("train", "Pretrain one model, or resume it"),
    "stack": ("train", "Train many rates and seeds of a state-tracking model at once"),
    "study": ("study", "Run every step of a study, here or on Slurm"),
    "select": ("study", "Choose the best of a tuned arm's runs by validation"),
    "status": ("study", "Show the state of each step of a study"),
    **{name: ("eval", summary) for name, (_, summary) in EVALUATORS.items()},
    "score": ("eval", "Score a folder of LongBench predictions"),
    "tracking": ("report", "Select among state-tracking runs, test once and report"),
    "aperture compress": ("data", "Compress a prepared media set to a smaller budget"),
    "aperture streams": ("data", "Make the streams of the onset or the sampling-rate task"),
    "aperture report": ("report", "Report the accuracy of each readout on those streams"),
    "aperture compare": ("report", "Compare the readouts of pretrained video models on questions"),
    "aperture audit": ("report", "Measure the algebraic claims about merged media tokens"),
    "aperture nyquist": ("report", "Count a video model's temporal pairs above the Nyquist rate"),
    "aperture show": ("report", "Draw which parts of a clip each token covers"),
    "compare": ("report", "Report the differences between runs, with intervals"),
    "generate": ("model", "Continue a prompt"),
    "export": ("model", "Write a checkpoint for mamba-ssm or transformers"),
    "doctor": ("model", "Check every scan backend on this machine"),
    "bench": ("train", "Time the scan, the training step and decoding"),
}


class _ReaderGone(Exception):
    """What reads standard output has closed it, as `head` does."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake, and 75 for work that was stopped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's locale may be plain ASCII
    try:
        return _dispatch(_drop_local_rank(sys.argv[1:] if argv is None else argv))
    except Stopped as stop:
        return _fail(f"{stop} Run the same command to continue.", STOPPED_STATUS)
    except KeyboardInterrupt:
        return _fail("Interrupted. Run the same command to continue.", 130)
    except _ReaderGone:
        # Python would fail to flush again at exit, and print that.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if (message := _describe_error(error)) is None:
            raise
        # A Slurm job that exits with 2 is not tried again.
        is_retried = "SLURM_JOB_ID" in os.environ and is_transient(error)
        return _fail(f"error: {message}", os.EX_UNAVAILABLE if is_retried else 2)


def _dispatch(words: list[str]) -> int:
    if words == ["--version"]:
        print(f"trapezia {__version__}")
        return 0
    if _find_command_name(words) is None:
        _print_result(_format_overview(words))
        return 0
    command, args = parse(words)
    as_json = args.pop("json")
    with _output_to_stderr():
        result: Result = command.run(args)
    if current_ranks().is_first:
        shown = json.dumps(result.data, default=str) if as_json else "\n\n".join(map(str, result.shown))
        _print_result(shown)
    return result.status


def _print_result(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError as error:
        raise _ReaderGone from error


def parse(words: Sequence[str]) -> tuple[Command, Any]:
    """Find the command that `words` begin with, and parse its arguments."""
    from jsonargparse import ArgumentParser

    if (name := _find_command_name(words)) is None:
        raise UserError(f"'{' '.join(words[:2])}' is not a command. Choose from: {', '.join(COMMANDS)}.")
    command = _load(name)
    parser = ArgumentParser(
        prog=f"trapezia {name}",
        usage="%(prog)s [arguments]",
        description=command.description,
        formatter_class=_make_help_formatter(),
        allow_abbrev=False,
        exit_on_error=False,
    )
    command.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    return command, parser.parse_args(list(words[len(name.split(" ", 1)) :]))


def _load(name: str) -> Command:
    if is_evaluator(name):
        from trapezia.cli.eval import make_evaluator_command

        return make_evaluator_command(name)
    module = importlib.import_module(f"trapezia.cli.{COMMANDS[name][0]}")
    return getattr(module, name.replace(" ", "_"))


def _find_command_name(words: Sequence[str]) -> str | None:
    if is_evaluator(name := " ".join(words[:2])):  # which may be the user's own
        return name
    return next((name for name in COMMANDS if name.split() == list(words[: len(name.split())])), None)


def _format_overview(words: list[str]) -> str:
    """List the commands, or those in the group that `words` begin with."""
    given = [word for word in words if word not in ("-h", "--help")]
    names = [name for name in COMMANDS if not given or name.split()[0] == given[0]]
    if len(given) > 1 or not names:
        wrong = " ".join(given[: 2 if names else 1])
        raise UserError(f"'{wrong}' is not a command. Choose from: {', '.join(names or COMMANDS)}.")
    listing = "\n".join(f"  {name:18}{COMMANDS[name][1]}" for name in names)
    return f"usage: trapezia COMMAND [arguments]\n\n{listing}\n\nExample:\n  trapezia {names[0]} --help"


def _make_help_formatter() -> type:
    from jsonargparse import DefaultHelpFormatter

    class KeepExamples(argparse.RawDescriptionHelpFormatter, DefaultHelpFormatter):
        pass

    return KeepExamples


def _drop_local_rank(argv: Sequence[str]) -> list[str]:
    """The `deepspeed` launcher puts --local_rank=N first. The environment holds it too."""
    return [word for word in argv if not word.startswith("--local_rank=")]


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output for the result: libraries print there, from Python and from C."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def _describe_error(error: Exception) -> str | None:
    """Put an error in words for the user. Return None for a bug, which needs its traceback."""
    if isinstance(error, UserError | argparse.ArgumentError):
        return str(error)
    failed = next((each for each in error_chain(error) if isinstance(each, OSError) and each.strerror), None)
    what = ": ".join(str(part) for part in (failed.filename, failed.strerror) if part) if failed else error
    if is_full_disk(error):  # in whatever class a library has wrapped it
        return f"{what}. Make room, then run the same command."
    return f"{what}." if failed is error else None


def _fail(message: str, status: int) -> int:
    # Every rank speaks: a fault may show on one alone, and the launcher then ends the others.
    with suppress(OSError):  # The log may be on the disk that failed.
        print(message, file=sys.stderr, flush=True)
    return status
