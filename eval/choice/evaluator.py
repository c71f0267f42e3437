"""`eval choice`: its options, and the choice of its job by the kind of model."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trapezia.data.sources import Source, make_absolute
from trapezia.errors import UserError
from trapezia.eval.choice.questions import CHOICE_TEMPLATE, Question, read_questions
from trapezia.eval.choice.scores import list_measures, split_conditions
from trapezia.eval.choice.staging import benchmark_downloads, find_on_hub
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job
from trapezia.eval.options import INTERVENTION_HELP, batch_size_setting, limit_setting, shuffle_media_setting
from trapezia.eval.video.options import VideoOptions
from trapezia.settings import setting

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject


@dataclass(frozen=True, kw_only=True)
class ChoiceOptions(VideoOptions):
    data: tuple[str, ...] = setting(
        ...,
        "Files, folders or globs of questions, a benchmark's folder, or its hub id: OpenGVLab/MVBench or "
        "lmms-lab/Video-MME.",
    )
    clips: tuple[str, ...] = setting(
        (), "Folders that hold the clips. By default, that of each file of questions, or its benchmark's."
    )
    protocol: Literal["auto", "likelihood", "letters"] = setting(
        "auto",
        "Take the likeliest candidate, or list lettered options and read the reply, as the benchmarks do. "
        "auto is letters for a pretrained video model, and likelihood for a checkpoint.",
    )
    template: str = setting(
        CHOICE_TEMPLATE.replace("\n", r"\n"),
        r"By likelihood, the text between the clip and a candidate. \n is a new line.",
    )
    encoding: str | None = setting(None, "The encoding of the files, if not UTF-8.")
    shuffle_media: bool = shuffle_media_setting()
    reverse: bool = setting(
        False, "Also ask a video model about each clip played backwards, and give the share of equal answers."
    )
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
    from trapezia.eval.choice.video import video_choice_job
    from trapezia.eval.video.subject import VideoSubject

    is_video_model, plain = isinstance(subject, VideoSubject), ChoiceOptions(data=options.data)
    lettered = options.protocol == "letters" or (options.protocol == "auto" and is_video_model)
    if lettered and options.template != plain.template:
        raise UserError("--template has no effect on lettered options. Add --protocol likelihood.")
    for name in () if is_video_model else (*(each.name for each in fields(VideoOptions)), "reverse"):
        if getattr(options, name) != getattr(plain, name):
            raise UserError(
                f"--{name} is for a pretrained video model, and {subject.provenance['source']} is a "
                "checkpoint, which reads clips as it was trained to. Leave it out."
            )
    questions = _read_questions(options, options.limit)
    source = [place if find_on_hub(place) else str(make_absolute(place)) for place in options.data]
    settings: dict[str, Any] = {
        "template": None if lettered else options.template_text,
        **{name: getattr(options, name) for name in ("shuffle_media", "batch_size", "limit")},
    }
    if is_video_model:
        return video_choice_job(questions, options, source, reverse=options.reverse, **settings)
    return choice_job(questions, subject.tokenizer, source, **settings)


def _list_clips(options: ChoiceOptions) -> list[Path]:
    """Those of a benchmark from the hub are left out. It stays at its commit, and may not be staged yet."""
    local = tuple(location for location in options.data if not find_on_hub(location))
    questions = _read_questions(replace(options, data=local), None) if local else []
    return [part.path for question in questions for part in question.clips]


CHOICE = Evaluator(
    name="choice",
    description="""Ask a checkpoint or a pretrained video model multiple-choice questions about clips.

It reads MVBench and Video-MME as they are distributed. A question of your own is a JSON record with video,
question, candidates, answer, and optionally start and end. Each file is a task. A video model answers under
each of --readouts at each share --keep of its visual tokens.

Example:
  trapezia eval choice runs/media --data MVBench/json --clips MVBench/video
  trapezia eval choice Qwen/Qwen2.5-Omni-3B --data OpenGVLab/MVBench --keep 1 0.25 --readouts exact centre""",
    options=ChoiceOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    takes_video=True,
    title="Multiple choice",
    measures=list_measures,
    pairs_across_tokenizers=lambda evaluation: bool(split_conditions(evaluation.records[:1])),
    downloads=lambda options: [each for place in options.data for each in benchmark_downloads(place)],
    linked_files=_list_clips,
)
