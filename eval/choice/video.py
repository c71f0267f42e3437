"""Multiple choice on a pretrained video model, under every readout at every share of its visual tokens.

The questions about one clip are measured together, so that its features are computed once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trapezia.data.media.sampling import Video, check_videos
from trapezia.errors import UserError
from trapezia.eval.choice import scores
from trapezia.eval.choice.letters import MAX_REPLY_TOKENS, describe_questions, is_decided, write_prompt
from trapezia.eval.choice.questions import Question, name_record_in_errors
from trapezia.eval.choice.scores import UNCOMPRESSED, Condition
from trapezia.eval.job import Job, in_batches
from trapezia.eval.media import pair_with_others
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.subject import Subject
from trapezia.eval.video.options import Compression, VideoOptions
from trapezia.eval.video.subject import VideoSubject

PLAIN, REVERSED, SHUFFLED = "plain", "reversed", "shuffled"


@dataclass(frozen=True)
class VideoQuestion:
    question: Question
    clip: str  # a fingerprint of the video's file, whatever span of it is shown
    videos: Mapping[str, Video]  # the one that it is about, and those of the controls


def video_choice_job(
    questions: Sequence[Question],
    options: VideoOptions,
    source: Any,
    *,
    template: str | None,
    shuffle_media: bool,
    reverse: bool,
    batch_size: int,
    limit: int | None = None,
) -> Job[VideoQuestion]:
    """Make the job. With no `template`, the options are lettered and the model replies."""
    videos = list(map(_get_video, questions))
    clips = check_videos(videos)
    shown = [(clip, video.start, video.end) for clip, video in zip(clips, videos, strict=True)]
    by_key = dict(zip(shown, videos, strict=True))
    others = pair_with_others(list(by_key), "video") if shuffle_media else {}
    by_video: dict[Any, list[tuple[str, VideoQuestion]]] = {}
    for question, key, video in zip(questions, shown, videos, strict=True):
        views = {PLAIN: video}
        views |= {REVERSED: replace(video, reverse=True)} if reverse else {}
        views |= {SHUFFLED: by_key[others[key]]} if shuffle_media else {}
        by_video.setdefault(key, []).append((question.name, VideoQuestion(question, key[0], views)))

    asked = {
        pair: UNCOMPRESSED if compression.keep == 1 else Condition(*pair)
        for pair, compression in options.compressions.items()
    }
    compressions = {own: options.compressions[pair] if own.readout else None for pair, own in asked.items()}
    described = [*map(repr, shown), *describe_questions(questions, lettered=template is None)]
    return Job(
        evaluator="choice",
        name="choice",
        protocol={"template": template, "shuffle_media": shuffle_media, "reverse": reverse}
        | options.video_protocol,
        data={"source": source, "fingerprint": fingerprint(described)},
        batches=[batch for own in by_video.values() for batch in in_batches(own, batch_size)],
        measure=lambda subject, items: _measure(subject, items, options, compressions, template is None),
        summarise=lambda records, _folder: scores.summarise_conditions(records, asked),
        limit=limit,
    )


def _get_video(question: Question) -> Video:
    if len(question.opening) != 1 or (part := question.clips[0]).type != "video":
        raise UserError(f"{question.where}: a pretrained model takes one video, and then text.")
    return Video(part.path, part.start, part.end, part.fps)


def _measure(
    subject: Subject,
    items: Sequence[VideoQuestion],
    options: VideoOptions,
    compressions: Mapping[Condition, Compression | None],
    lettered: bool,
) -> list[Record]:
    assert isinstance(subject, VideoSubject)

    def ask(question: Question, video: Video) -> list[Record]:
        with name_record_in_errors(question.where):
            if not lettered:
                prompt = subject.make_prompt(video, question.text, options)
                found = (
                    subject.score_answers(prompt, question.candidates, each) for each in compressions.values()
                )
                return [scores.score_likelihoods(nll, question) for nll in found]
            text, start = write_prompt(question)
            prompt = subject.make_prompt(video, text, options, start)
            until = partial(is_decided, options=len(question.options))
            replies = (
                subject.generate_answer(prompt, each, MAX_REPLY_TOKENS, until)
                for each in compressions.values()
            )
            return [scores.score_reply(reply, question) for reply in replies]

    # One view at a time, while its features are in memory.
    found = {view: [ask(item.question, item.videos[view]) for item in items] for view in items[0].videos}
    plain = found.pop(PLAIN)
    for view, controls in found.items():
        for answers, others in zip(plain, controls, strict=True):
            for answer, other in zip(answers, others, strict=True):
                answer |= scores.name_control(view, other)
                if view == REVERSED:
                    answer["same_answer"] = float(scores.is_same_answer(answer, other))
    return [
        {
            "task": item.question.task,
            "clip": item.clip,
            "answer": item.question.option if lettered else item.question.answer,
            "answers": [own._asdict() | answer for own, answer in zip(compressions, answers, strict=True)],
        }
        for item, answers in zip(items, plain, strict=True)
    ]
