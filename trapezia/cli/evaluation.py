"""The flags and the flow that every evaluator and probe shares."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentParser, Namespace

from trapezia import console
from trapezia.cli.command import Result
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval import options
from trapezia.eval.checkpoints import default_name, every_checkpoint, result_folder
from trapezia.eval.job import Job
from trapezia.eval.options import DEFAULT_BATCH_SIZE, SubjectOptions, given_path
from trapezia.eval.results import RESULT_FILE, Evaluation
from trapezia.ranks import current_ranks
from trapezia.runs import step_name
from trapezia.stopping import stop_requests
from trapezia.study.folder import StudyFolder
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.runner import Claim
    from trapezia.eval.subject import Subject


def add_evaluation_flags(
    parser: ArgumentParser,
    *,
    limit: str | None,
    batch_size: int | None = DEFAULT_BATCH_SIZE,
    intervention: str | None = "Perturb the model, as in removal or reversal,layers=0:4.",
) -> None:
    """The checkpoint and the shared flags. None leaves a flag out.

    `limit` says what --limit counts, such as "windows of each length", and `intervention` is a help text.
    """
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--all_checkpoints", action="store_true", help="Evaluate every checkpoint of the run.")
    if limit:
        add(
            "--limit",
            type=int,
            help=f"At most this many {limit}, spread over the data. The result is marked as cut short.",
        )
    if intervention:
        add("--intervention", help=intervention)
    add("--name", help="The name of the result's folder, in RUN/eval/step-N or else evaluations/MODEL.")
    add("--out", help="The result's folder, in place of the default one.")
    if batch_size:
        add("--batch_size", type=int, default=batch_size, help="Items that a rank runs together.")
    add_compute_flags(parser)


def add_checkpoint_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="A run (its latest checkpoint), a checkpoint, an official folder or a hub id.")
    add("--tokenizer", help="For a checkpoint that holds none. Llama-3.1's if the vocabulary is its size.")
    add_trust_flag(parser)


def add_trust_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust_code", action="store_true", help="Import the mixer that a checkpoint names as module:Class."
    )
    parser.add_argument(
        "--allow_edited_mixer",
        action="store_true",
        help="That mixer's code was edited since training, and computes the same.",
    )


def add_compute_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: bf16 on CUDA, else fp32."
    )
    add("--backend", default="auto", help="The scan's back end.")
    add("--device", help="cpu, cuda or cuda:N. By default this rank's GPU, if there is one.")


def add_source_flags(parser: ArgumentParser, default: str) -> None:
    """--data and the flags that pick text out of it. `default` describes what is read without them."""
    add = parser.add_argument
    add("--data", nargs="+", help=f"Files, folders, globs or a hub data set. By default {default}.")
    add("--text_field", help="The field that holds a record's text.")
    add("--subset", help="The subset of a hub data set.")
    add("--split", help="The split of a hub data set. By default a held-out one.")
    add("--revision", help="The revision of a hub data set.")
    add("--encoding", help="The encoding of the files, if not UTF-8.")


def add_shuffle_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--shuffle_media",
        action="store_true",
        help="As a control, also score each item with another's media, and give the paired difference.",
    )


def books_of(args: Namespace, default_split: str = "test") -> Source:
    """The source that `add_source_flags` names, or a split of PG-19."""
    return options.books_of(args.as_dict(), default_split)


def subject_options(args: Namespace) -> SubjectOptions:
    """From those of the shared flags that the command has."""
    return SubjectOptions(
        **{each.name: args[each.name] for each in fields(SubjectOptions) if each.name in args}
    )


def evaluate(args: Namespace, plan: Callable[[Subject], Job[Any]]) -> Result:
    """Run a job on each checkpoint that the flags name. `plan` is called once, with the first."""
    _check(args)
    out = given_path(args.out)
    # A signal that comes while the model or the data loads must not kill the process either.
    with stop_requests() as stop:
        from trapezia.eval.runner import run_job
        from trapezia.eval.subject import open_subject
        from trapezia.models.loading import locate

        _share_node()
        chosen = subject_options(args)
        jobs: dict[str, Job[Any]] = {}

        def finish(subject: Subject, checkpoint: Path, out: Path | None) -> Result:
            if (tokenizer := subject.tokenizer.fingerprint) not in jobs:
                jobs[tokenizer] = plan(subject)
            job = jobs[tokenizer]
            name = args.name or default_name(job.name, chosen.intervention, job.limit)
            folder = out or result_folder(args.checkpoint, checkpoint, name)
            return _result(run_job(job, subject, folder, stop, claim=_claim(args, folder)))

        if not args.all_checkpoints:
            checkpoint = locate(args.checkpoint)
            source = str(checkpoint.resolve()) if Path(args.checkpoint).expanduser().exists() else None
            return finish(open_subject(checkpoint, chosen, source or args.checkpoint), checkpoint, out)

        finished: dict[int, Result] = {}
        unreadable: dict[int, UserError] = {}
        for step, checkpoint in every_checkpoint(args.checkpoint).items():
            console.log(f"Step {step:,}")
            try:
                subject = open_subject(checkpoint.resolve(), chosen)
            except UserError as error:
                # One damaged checkpoint should not keep the later ones from their results.
                unreadable[step] = error
                continue
            finished[step] = finish(subject, checkpoint, out and out / step_name(step))
            del subject  # Frees the device for the next.
    return _by_step(finished, unreadable)


def _claim(args: Namespace, folder: Path) -> Claim:
    """Only a study's own step may replace a result that the study names."""
    is_named = args.name or args.out
    if "TRAPEZIA_STUDY" not in os.environ and _is_study_result(folder):
        return "protected" if is_named else "reserved"
    return "named" if is_named else "shared"


def _is_study_result(folder: Path) -> bool:
    folder = folder.resolve()
    for study in map(StudyFolder, folder.parents):
        if any(map(folder.is_relative_to, (study.runs, study.smoke.runs))) and study.description.is_file():
            from trapezia.study.opening import read_steps

            return any(Path(step.output) == folder / RESULT_FILE for step in read_steps(study))
    return False


def _share_node() -> None:
    """Ranks and jobs race on one compiler cache, and the `deepspeed` launcher gives each rank every core."""
    if current_ranks().world_size == 1 and "SLURM_JOB_ID" not in os.environ:
        return
    import torch

    from trapezia.caches import local_caches

    os.environ.update(local_caches())
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", 1))))


def _by_step(finished: Mapping[int, Result], unreadable: Mapping[int, UserError]) -> Result:
    if unreadable:
        steps = ", ".join(map(str, unreadable))
        first = next(iter(unreadable.values()))
        raise UserError(f"{first}\nSteps not evaluated: {steps}.") from first
    shown = [part for step, result in finished.items() for part in (f"Step {step:,}", *result.shown)]
    return Result({"steps": {str(step): result.data for step, result in finished.items()}}, shown)


def _check(args: Namespace) -> None:
    for flag in ("limit", "batch_size"):
        if args.get(flag) is not None and args[flag] < 1:
            raise UserError(f"--{flag} is {args[flag]}, and must be at least 1.")
    if args.name and args.out:
        raise UserError("--name and --out both name the result's folder. Give one of them.")
    if args.name and (Path(args.name).name != args.name or args.name.startswith(".")):
        raise UserError(f"--name {args.name} is not a plain folder name. For a path, use --out.")


def _result(evaluation: Evaluation | None) -> Result:
    if evaluation is None:  # Only the first rank prints.
        return Result({}, [])
    shown: list[Table | str] = [*evaluation.tables, f"Results: {evaluation.folder}"]
    return Result({**evaluation.summary, "folder": str(evaluation.folder)}, shown)
