"""`eval choice`: its options and measures. `questions.py` reads the questions, and `job.py` scores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia.data.sources import Source, make_absolute
from trapezia.errors import UserError
from trapezia.eval.choice.questions import CHOICE_TEMPLATE, Question, read_questions
from trapezia.eval.choice.staging import benchmark_downloads, find_on_hub
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job
from trapezia.eval.measures import Measure, Measured, Role, Sample, column, group_records, hash_items
from trapezia.eval.options import INTERVENTION_HELP, batch_size_setting, limit_setting, shuffle_media_setting
from trapezia.eval.results import Evaluation, Record
from trapezia.settings import setting

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject


@dataclass(frozen=True, kw_only=True)
class ChoiceOptions:
    data: tuple[str, ...] = setting(
        ...,
        "Files, folders or globs of questions, a benchmark's folder, or its hub id: "
        "OpenGVLab/MVBench or lmms-lab/Video-MME.",
    )
    clips: tuple[str, ...] = setting(
        (), "Folders that hold the clips. By default, that of each file of questions, or its benchmark's."
    )
    template: str = setting(
        CHOICE_TEMPLATE.replace("\n", r"\n"), r"The text between the clip and a candidate. \n is a new line."
    )
    encoding: str | None = setting(None, "The encoding of the files, if not UTF-8.")
    shuffle_media: bool = shuffle_media_setting()
    limit: int | None = limit_setting("questions of each task")
    batch_size: int = batch_size_setting()

    @property
    def template_text(self) -> str:
        return self.template.replace(r"\n", "\n")


def _read_questions(options: ChoiceOptions, limit: int | None) -> list[Question]:
    source = Source(options.data, encoding=options.encoding)  # which checks the encoding
    clips = [make_absolute(folder) for folder in options.clips]
    if missing := [folder for folder in clips if not folder.is_dir()]:
        raise UserError(f"--clips {missing[0]} is not a folder.")
    return read_questions(source.locations, clips, options.template_text, limit, source.encoding)


def _make_job(options: ChoiceOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.choice.job import choice_job

    return choice_job(
        _read_questions(options, options.limit),
        subject.tokenizer,
        [location if find_on_hub(location) else str(make_absolute(location)) for location in options.data],
        template=options.template_text,
        shuffle_media=options.shuffle_media,
        batch_size=options.batch_size,
        limit=options.limit,
    )


def _measures(evaluation: Evaluation) -> Measured:
    def accuracy(key: str, label: str, role: Role, questions: Sequence[Record]) -> tuple[Measure, Sample]:
        items, clips = hash_items(questions, "clip", "answer"), [question["clip"] for question in questions]
        sample = Sample(items, [column(questions, "acc")], np.ones(len(questions)), clips)
        return Measure(key, label, "score", role, "clips"), sample

    tasks = dict(sorted(group_records(evaluation.records, "task").items()))
    if tasks:
        yield accuracy("mean", "Accuracy", "headline", [each for own in tasks.values() for each in own])
    for name, questions in tasks.items():
        yield accuracy(f"task/{name}", name, "detail", questions)


def _list_clips(options: ChoiceOptions) -> list[Path]:
    """Those of a benchmark from the hub are left out. It stays at its commit, and may not be staged yet."""
    local = tuple(location for location in options.data if not find_on_hub(location))
    questions = _read_questions(replace(options, data=local), None) if local else []
    return [part.path for question in questions for part in question.clips]


CHOICE = Evaluator(
    name="choice",
    description="""Score multiple-choice questions about clips by the likelihood of each candidate.

A question is a JSON record in MVBench's style: video, question, candidates, answer, and optionally start
and end. It may have image, audio or a content list in place of video. Each file is a task.

Example:
  trapezia eval choice runs/media --data MVBench/json --clips MVBench/video""",
    options=ChoiceOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    title="Multiple choice",
    measures=_measures,
    downloads=lambda options: [each for place in options.data for each in benchmark_downloads(place)],
    linked_files=_list_clips,
)
