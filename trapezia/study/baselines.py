"""Add a study's `baselines` to its plan: pretrained models that are evaluated beside its runs.

A baseline's step is a run's step with another model, so both get the same flags and data. A study without
arms has only these steps, and may also evaluate video models, whose flags no run takes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.registry import find_evaluator, is_evaluator
from trapezia.eval.results import RESULT_FILE
from trapezia.runs import RunFolder
from trapezia.study.config import Baseline, Study
from trapezia.study.folder import StudyFolder
from trapezia.study.steps import Evaluate, Step, expand_steps, format_flags

BYTES_SUFFIX = "-bytes"
# These are about a run's own model. In particular, trusting its mixer is no consent to a baseline's code.
RUN_FLAGS = ("name", "tokenizer", "backend", "trust_code", "allow_edited_mixer")
UNSUITABLE_FLAGS = ("intervention", "all_checkpoints", "with_media", "shuffle_media")


def choose_evaluations(study: Study) -> Study:
    """Settle the evaluations that each baseline takes, and give those that count tokens a twin in bytes.

    A baseline has its own tokenizer, so only the twin lets it score the same text as the runs. The runs take
    both, and keep the results that they have.
    """
    evaluations, baselines = dict(study.evaluations), {}
    suitable = [name for name, flags in study.evaluations.items() if _suits_baselines(flags, study)]
    for name, baseline in study.baselines.items():
        if unsuitable := [each for each in baseline.evaluations if each not in suitable]:
            raise UserError(
                f"baselines.{name}.evaluations has {unsuitable[0]}, which it cannot take.",
                f"Choose from: {', '.join(suitable) or 'none'}.",
            )
        if not suitable:
            raise UserError(
                f"baselines.{name} has no effect, because no evaluation runs on a pretrained model.",
                "Add one, such as `eval pg19` or `eval tasks`, without an intervention.",
            )
        taken = []
        for each in baseline.evaluations or suitable:
            flags = study.evaluations[each]
            if "unit" in flags or "unit" not in _find_evaluator(flags).settings:
                taken.append(each)
                continue
            taken.append(each + BYTES_SUFFIX)
            twin = {flag: value for flag, value in flags.items() if flag != "bin"} | {"unit": "bytes"}
            evaluations.setdefault(each + BYTES_SUFFIX, twin)
        baselines[name] = replace(baseline, evaluations=tuple(dict.fromkeys(taken)))
    for name in () if study.arms else study.evaluations:
        if not any({name, name + BYTES_SUFFIX}.intersection(each.evaluations) for each in baselines.values()):
            raise UserError(f"evaluations.{name} has no effect, because no baseline takes it. Leave it out.")
    return replace(study, evaluations=evaluations, baselines=baselines)


def add_baseline_steps(study: Study, steps: Sequence[Step], folder: StudyFolder) -> list[Step]:
    """Evaluate the baselines for each report. They come before its training, so a refusal shows early."""
    planned = list(steps)
    for report in [step for step in steps if step.summary and study.baselines]:
        place = folder.smoke if report.is_smoke(folder) else folder
        if Path(report.output) != place.report:
            continue
        if report.command[0] != Evaluator.report[0]:
            raise UserError(f"The report of `trapezia {report.command[0]}` has no baselines. Leave them out.")
        examples: dict[str, Step] = {}
        for step in expand_steps([step for step in steps if step.name in report.needs]):
            if isinstance(step.action, Evaluate):
                examples.setdefault(step.action.flags["name"], step)
        data = [step.name for step in steps if step.makes_data(place)]
        prefix = report.name.removesuffix("report")
        added = [
            plan_for_baseline(examples[evaluation], name, baseline, place, data, prefix)
            for name, baseline in study.baselines.items()
            for evaluation in baseline.evaluations
            if evaluation in examples
        ]
        folders = [str(place.baselines / name) for name in study.baselines]
        planned[planned.index(report)] = replace(
            report,
            command=[*report.command, "--baselines", *folders],
            needs=[*report.needs, *(step.name for step in added)],
        )
        start = next(
            at for at, step in enumerate(planned) if step.trains and step.is_smoke(folder) == bool(prefix)
        )
        planned[start:start] = added
    return planned


def plan_for_baseline(
    example: Step, name: str, baseline: Baseline, folder: StudyFolder, data: Sequence[str], prefix: str
) -> Step:
    """Plan for a baseline the evaluation that `example` is for a run. `data` are the steps that prepare."""
    assert isinstance(example.action, Evaluate)
    evaluation, ranks = example.action.flags["name"], example.ranks or 1
    out = folder.baselines / name / evaluation
    flags = {flag: value for flag, value in example.action.flags.items() if flag not in RUN_FLAGS}
    flags |= {"out": str(out), **({"trust_code": True} if baseline.trust_code else {})}
    return Step(
        name=f"{prefix}{evaluation}-baseline-{name}",
        command=[*example.command[:2], baseline.model, *format_flags(flags)],
        output=str(out / RESULT_FILE),
        needs=[each for each in example.needs if each in data],
        ranks=ranks,
        array=f"{prefix}evaluate-baseline-{name}" + (f"-on-{ranks}" if ranks > 1 else ""),
        held_out=False,  # What it was trained on is unknown.
        action=Evaluate(example.action.command, RunFolder(Path(baseline.model).expanduser()), flags),
    )


def _suits_baselines(flags: Mapping[str, Any], study: Study) -> bool:
    if not study.arms and _find_evaluator(flags).takes_video:
        return not (flags.get("intervention") or flags.get("all_checkpoints"))
    if not is_evaluator(_command(flags)) or any(map(flags.get, UNSUITABLE_FLAGS)):
        return False
    return _find_evaluator(flags).takes_transformers


def _find_evaluator(flags: Mapping[str, Any]) -> Evaluator[Any]:
    return find_evaluator(_command(flags))


def _command(flags: Mapping[str, Any]) -> str:
    return " ".join(str(flags.get("command", "")).strip().split(maxsplit=1))
