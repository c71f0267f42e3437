"""Evaluate a checkpoint, or every checkpoint of a run. This is what `trapezia eval` and `probe` call.

    result = evaluate("pg19", "runs/rotary", data="books/", lengths=[2000, 16000])
    print(*result.tables)

The keywords are the command's flags. This module loads each model, makes the job and chooses the folder of
the result; `runner.py` does the measuring.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trapezia import console
from trapezia.data.digests import compute_digests
from trapezia.data.manifest import MANIFEST, is_prepared
from trapezia.data.tokenizer import SPECIAL_TOKENS
from trapezia.errors import UserError
from trapezia.eval.evaluator import list_files
from trapezia.eval.job import Job
from trapezia.eval.options import ResultOptions, expand_path
from trapezia.eval.registry import find_builtin, find_evaluator
from trapezia.eval.results import OUTSIDE_RUNS, RESULT_FILE, Evaluation, fingerprint, slug
from trapezia.eval.user_code import code_fingerprint
from trapezia.files import read_json
from trapezia.ranks import current_ranks
from trapezia.runs import RunFolder, find_run, parse_step, step_name
from trapezia.stopping import StopRequest, stop_requests

if TYPE_CHECKING:
    from trapezia.eval.runner import Claim
    from trapezia.eval.subject import Subject


def evaluate(
    evaluator: str,
    checkpoint: str | Path,
    *,
    name: str | None = None,
    out: str | Path | None = None,
    **flags: Any,
) -> Evaluation | None:
    """Evaluate one checkpoint, or continue doing so. A finished result is read, and not measured again.

    Args:
        evaluator: Such as "pg19", "probe state" or "my_evals.py:endings".
        checkpoint: A run (for its latest checkpoint), a checkpoint, or a model's folder or hub id.
        name: The name of the result's folder, in the run's folder of evaluations.
        out: The result's folder, in place of that one.
        flags: The evaluator's options, and those of `SubjectOptions`.

    Returns:
        The result, or None on ranks other than the first.
    """
    request = _Request(evaluator, name, out, flags)
    # The handlers come first: a signal that arrives while torch loads must not kill the process either.
    with stop_requests() as stop:
        from trapezia.eval.pretrained import is_transformers_model, locate_checkpoint
        from trapezia.eval.transformers_loading import open_any_subject

        _share_node()
        folder, is_local = locate_checkpoint(checkpoint), Path(checkpoint).expanduser().exists()
        source = str(folder.resolve() if is_local else checkpoint)
        subject: Subject
        if request.evaluator.takes_video and is_transformers_model(folder):
            from trapezia.eval.video.subject import open_video_subject

            subject = open_video_subject(folder, request.subject_options, source)
        elif not request.evaluator.takes_transformers and is_transformers_model(folder):
            raise UserError(
                f"{request.evaluator.name} does not run on a transformers model such as {source}.",
                "Choose another evaluator, such as `eval pg19`."
                if request.is_builtin
                else "If it uses only the methods of its subject, give it takes_transformers=True.",
            )
        else:
            subject = open_any_subject(folder, request.subject_options, source)
        model_name = folder.resolve().name if is_local else source
        return request.run(subject, _results_folder(folder, model_name), request.out, stop)


def evaluate_checkpoints(
    evaluator: str, run: str | Path, *, name: str | None = None, out: str | Path | None = None, **flags: Any
) -> dict[int, Evaluation | None]:
    """Evaluate every checkpoint of a run as `evaluate` does, and return the results by step."""
    request, folder = _Request(evaluator, name, out, flags), RunFolder(Path(run).expanduser())
    if not (steps := folder.checkpoint_steps()):
        raise UserError(f"--all_checkpoints needs a run folder with checkpoints, and {run} has none.")
    results: dict[int, Evaluation | None] = {}
    unreadable: dict[int, UserError] = {}
    with stop_requests() as stop:
        from trapezia.eval.subject import open_subject

        _share_node()
        for step in steps:
            console.log(f"Step {step:,}")
            checkpoint = folder.checkpoint(step)
            try:
                subject = open_subject(checkpoint.resolve(), request.subject_options)
            except UserError as error:
                # One damaged checkpoint should not keep the later ones from their results.
                unreadable[step] = error
                continue
            parent = _results_folder(checkpoint, checkpoint.resolve().name)
            results[step] = request.run(subject, parent, request.out and request.out / step_name(step), stop)
            del subject  # Frees the device for the next one.
    if unreadable:
        first = next(iter(unreadable.values()))
        raise UserError(f"{first}\nSteps not evaluated: {', '.join(map(str, unreadable))}.") from first
    return results


class _Request:
    """An evaluator with its checked flags. It makes the job once for each tokenizer that it meets."""

    def __init__(
        self, evaluator: str, name: str | None, out: str | Path | None, flags: dict[str, Any]
    ) -> None:
        if "all_checkpoints" in flags:
            raise TypeError("all_checkpoints is not a keyword. Call evaluate_checkpoints.")
        checked = ResultOptions(name=name, out=None if out is None else str(out))
        self.name, self.out = checked.name, expand_path(checked.out)
        self.evaluator = find_evaluator(evaluator)
        self.options, self.subject_options = self.evaluator.parse_flags(flags)
        self.is_builtin = find_builtin(evaluator) is not None
        self.code = None if self.is_builtin else code_fingerprint(evaluator.removeprefix("eval "))
        self._jobs: dict[str, Job[Any]] = {}

    def run(self, subject: Subject, parent: Path, out: Path | None, stop: StopRequest) -> Evaluation | None:
        """Finish the evaluation of one model in `out`, or else in a folder under `parent`."""
        from trapezia.eval.runner import run_job

        if (tokenizer := subject.tokenizer.fingerprint) not in self._jobs:
            self._jobs[tokenizer] = self._make_job(subject)
        job = self._jobs[tokenizer]
        folder = out or parent / (self.name or _default_name(job, subject.intervention_text))
        claim = _choose_claim(folder, is_named=bool(self.name or out))
        return run_job(
            job, subject, folder, stop, claim=claim, evaluator=None if self.is_builtin else self.evaluator
        )

    def _make_job(self, subject: Subject) -> Job[Any]:
        job = self.evaluator.job(self.options, subject)
        if self.is_builtin:
            return job
        # Whatever a user's job says, a result of other code, options or data must not pass for this one.
        options = {
            name: value for name, value in asdict(self.options).items() if name not in ("batch_size", "limit")
        }
        for name, places in self.evaluator.inputs(self.options).items():
            options[name] = fingerprint(map(_fingerprint_place, places))
        scored = [options.pop(name, None) for name in self.evaluator.data_options]
        linked = [_fingerprint_place(str(place)) for place in self.evaluator.linked_files(self.options)]
        data = fingerprint([json.dumps([job.data.get("fingerprint"), scored, linked], default=str)])
        added = {"evaluator_code": self.code, "options": json.loads(json.dumps(options, default=str))}
        return replace(
            job,
            evaluator=self.evaluator.name,
            protocol={**job.protocol, **added},
            data={**job.data, "fingerprint": data},
            limit=getattr(self.options, "limit", job.limit),
        )


def _fingerprint_place(place: str) -> str:
    """Identify a file, a folder or a glob by its contents, wherever it lies, and a hub id by its name."""
    # A prepared set's manifest holds the checksums of its shards.
    is_set = is_prepared(place) and Path(place, SPECIAL_TOKENS).expanduser().is_file()
    digests = compute_digests([Path(place, MANIFEST).expanduser()] if is_set else list_files(place))
    if not digests:
        return place
    root = os.path.commonpath(list(digests))  # Names within a folder count, since they may be labels.
    return fingerprint(f"{os.path.relpath(path, root)} {digest}" for path, digest in digests.items())


def _results_folder(checkpoint: Path, model_name: str) -> Path:
    """Keep results in the checkpoint's run, or else under the current folder: a model's may be read-only."""
    run, step = find_run(checkpoint), parse_step(checkpoint.resolve())
    return run.evaluation(step) if run is not None and step is not None else OUTSIDE_RUNS / slug(model_name)


def _default_name(job: Job[Any], intervention: str | None) -> str:
    """Name a result so that neither a perturbed nor a shortened one passes for the plain one."""
    parts = job.name, intervention and slug(intervention), None if job.limit is None else f"limit{job.limit}"
    return "-".join(filter(None, parts))


def _choose_claim(folder: Path, is_named: bool) -> Claim:
    """Only a study's own step, which has TRAPEZIA_STUDY set, may replace a result of that study."""
    if "TRAPEZIA_STUDY" not in os.environ and _is_study_result(folder.resolve()):
        return "protected" if is_named else "reserved"
    return "named" if is_named else "shared"


def _is_study_result(folder: Path) -> bool:
    """Whether the folder lies among the runs of a study whose study.json lists it as a step's output."""
    for study in folder.parents:
        places = "runs", "smoke/runs", "baselines", "smoke/baselines"
        is_among_runs = any(folder.is_relative_to(study / place) for place in places)
        if is_among_runs and (study / "study.json").is_file():
            stored = read_json(study / "study.json")
            # The study may have been moved since it wrote these paths.
            outputs = (step["output"].replace(stored["folder"], str(study)) for step in stored["steps"])
            return folder / RESULT_FILE in map(Path, outputs)
    return False


def _share_node() -> None:
    """Give this process its own compiler caches and its share of the cores, if others run on its node."""
    if current_ranks().world_size == 1 and "SLURM_JOB_ID" not in os.environ:
        return
    import torch

    from trapezia.ranks import local_caches

    os.environ.update(local_caches())
    if "OMP_NUM_THREADS" not in os.environ:  # The `deepspeed` launcher gives each rank every core.
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", 1))))
