"""Multiple choice by likelihood. A question is read once, and each candidate continues from its state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.choice.questions import Question
from trapezia.eval.job import Job, Summary, in_batches
from trapezia.eval.media import (
    LazyDocument,
    describe_documents,
    lay_out_document,
    list_clips,
    shuffle_clips,
    tokenise_parts,
)
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.statistics import ALPHA, Interval, ratio_interval
from trapezia.eval.subject import Subject
from trapezia.tables import Table


@dataclass(frozen=True)
class Choice:
    """A question as tokens."""

    question: Question
    prompt: LazyDocument
    endings: Sequence[Sequence[int]]  # each candidate's tokens, after those that all of them share
    control: LazyDocument | None = None  # the prompt, with other clips


def choice_job(
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    source: Any,
    *,
    template: str,
    shuffle_media: bool,
    batch_size: int,
    limit: int | None = None,
) -> Job[Choice]:
    choices = [_tokenise_question(question, tokenizer) for question in questions]
    prompts = [choice.prompt for choice in choices]
    if shuffle_media:
        pairs = zip(choices, shuffle_clips(prompts), strict=True)
        choices = [replace(choice, control=control) for choice, control in pairs]
    keys = (repr((each.name, each.text, each.candidates, each.answer)) for each in questions)
    return Job(
        evaluator="choice",
        name="choice",
        protocol={"template": template, "shuffle_media": shuffle_media},
        data={"source": source, "fingerprint": fingerprint([*describe_documents(prompts), *keys])},
        batches=in_batches(((choice.question.name, choice) for choice in choices), batch_size),
        measure=lambda subject, items: [_measure(subject, choice) for choice in items],
        summarise=_summarise,
        limit=limit,
    )


def _tokenise_question(question: Question, tokenizer: Tokenizer) -> Choice:
    """Tokenise each candidate with the text before it, as in a document: a token may span the two."""
    text = question.text + (" " if question.text[-1:].strip() else "")
    wholes = [tokenizer.encode(text + candidate) for candidate in question.candidates]
    columns = zip(tokenizer.encode(text), *wholes, strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    endings = [whole[len(shared) :] for whole in wholes]
    if not all(endings):
        unspelt = question.candidates[endings.index([])]
        raise UserError(
            f"{question.where}: the model's tokenizer cannot spell the candidate {unspelt[:60]!r}."
        )
    if not (shared or question.opening):
        raise UserError(f"{question.where}: nothing comes before its candidates. Give it a question.")
    prompt = [*tokenise_parts(question.opening, tokenizer, question.where), np.array(shared, np.int64)]
    return Choice(question, prompt, endings)


def _measure(subject: Subject, choice: Choice) -> Record:
    question = choice.question
    nll = subject.score_continuations(lay_out_document(subject, choice.prompt), choice.endings)
    sizes = [len(candidate.encode()) for candidate in question.candidates]
    record = {
        "task": question.task,
        "clip": " ".join(clip.origin for clip in list_clips(choice.prompt)) or question.name,
        "answer": question.answer,
        "nll": nll.tolist(),
        "bytes": sizes,
        "acc": _score_answer(nll, question.answer),
        "acc_norm": _score_answer(nll / sizes, question.answer),
    }
    if choice.control is not None:
        nll = subject.score_continuations(lay_out_document(subject, choice.control), choice.endings)
        record |= {"shuffled_nll": nll.tolist(), "shuffled_acc": _score_answer(nll, question.answer)}
    return record


def _score_answer(nll: np.ndarray, answer: int) -> float:
    """Score an answer from 0 to 1. A tie is shared, so that the order of the candidates cannot help."""
    best = nll == nll.min()
    return float(best[answer] / max(best.sum(), 1))


def _summarise(records: list[Record], _folder: Path) -> Summary:
    tasks: dict[str, list[Record]] = {}
    for record in records:
        tasks.setdefault(record["task"], []).append(record)
    by_task, overall = {task: _compute_figures(own) for task, own in tasks.items()}, _compute_figures(records)
    shown = {
        "acc": "accuracy",
        "acc_norm": "by nats a byte",
        "shuffled_acc": "media shuffled",
        "gain": "gain",
    }
    shown = {key: label for key, label in shown.items() if key in overall}
    rows = [
        [
            task,
            f"{found['questions']:,}",
            f"{100 * found['chance']:.1f}",
            *(_format_figure(found, key) for key in shown),
        ]
        for task, found in [*by_task.items(), ("all questions", overall)]
    ]
    note = "In percent, with 95% intervals over clips."
    table = Table(
        "Multiple choice by likelihood", ("task", "questions", "chance", *shown.values()), rows, note
    )
    return Summary({"tasks": by_task, "overall": overall}, [table])


def _compute_figures(records: Sequence[Record]) -> dict[str, Any]:
    keys: list[str] = [key for key in ("acc", "acc_norm", "shuffled_acc") if key in records[0]]
    scores = {key: np.array([record[key] for record in records]) for key in keys}
    clips, ones = [record["clip"] for record in records], np.ones(len(records))
    intervals = {key: _clamp_interval(ratio_interval(values, ones, clips)) for key, values in scores.items()}
    if "shuffled_acc" in scores:
        gains = scores["acc"] - scores["shuffled_acc"]
        gain = ratio_interval(gains, ones, clips)
        # That no answer changed does not show that none would.
        intervals["gain"] = gain if gains.any() else replace(gain, low=None, high=None)
    return {
        "questions": len(records),
        "chance": float(np.mean([1 / len(record["nll"]) for record in records])),
        **{key: each.estimate for key, each in intervals.items()},
        "intervals": {
            key: None if each.low is None else [each.low, each.high] for key, each in intervals.items()
        },
    }


def _clamp_interval(interval: Interval) -> Interval:
    """Keep an interval within 0 and 1. All right or all wrong has no spread, so take the binomial bound."""
    bound = (ALPHA / 2) ** (1 / interval.units)
    if interval.estimate in (0, 1):
        return replace(interval, low=bound * interval.estimate, high=1 - bound * (1 - interval.estimate))
    if interval.low is None or interval.high is None:
        return interval
    return replace(interval, low=max(interval.low, 0.0), high=min(interval.high, 1.0))


def _format_figure(figures: dict[str, Any], key: str) -> str:
    bounds = figures["intervals"][key]
    return f"{100 * figures[key]:.1f}" + (
        f" [{100 * bounds[0]:.1f}, {100 * bounds[1]:.1f}]" if bounds else ""
    )
