"""Score the answers of `eval choice`, and add its records up. This module imports no torch.

A checkpoint's record holds the scores of its one answer. A video model's holds a list of `answers`, one for
each `Condition`, and `split_conditions` turns those into records of the first kind.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trapezia.eval.choice.benchmarks import MVBENCH, NTU_TASK, label_overall
from trapezia.eval.choice.letters import extract_choice
from trapezia.eval.choice.questions import Question
from trapezia.eval.job import Summary
from trapezia.eval.measures import Measure, Measured, Role, Sample, column, group_records, hash_items
from trapezia.eval.results import Evaluation, Record
from trapezia.eval.statistics import Interval, ratio_interval, share_interval
from trapezia.tables import Table

# The figures that a result may have, with their columns. All but the gain are means of a record's field.
COLUMNS = {
    "acc": "accuracy",
    "acc_norm": "by nats a byte",
    "unanswered": "no letter",
    "shuffled_acc": "media shuffled",
    "gain": "gain",
    "reversed_acc": "clip reversed",
    "same_answer": "same answer",
}
NOTE = "In percent, with 95% intervals over clips."


class Condition(NamedTuple):
    """How a video model's visual tokens are compressed. With all of them kept, no readout differs."""

    readout: str | None
    keep: str  # as the user spelt it

    @property
    def label(self) -> str:
        return f"{self.readout} at {self.keep}" if self.readout else "uncompressed"


UNCOMPRESSED = Condition(None, "1")


# One answer


def score_likelihoods(nll: np.ndarray, question: Question) -> Record:
    """Score the (candidates,) negative log-likelihoods."""
    sizes = [len(candidate.encode()) for candidate in question.candidates]
    return {
        "nll": nll.tolist(),
        "bytes": sizes,
        "acc": _share_credit(nll, question.answer),
        "acc_norm": _share_credit(nll / sizes, question.answer),
    }


def score_reply(reply: str, question: Question) -> Record:
    """Score a reply to lettered options. One that names no letter is wrong."""
    choice = extract_choice(reply, len(question.options))
    return {
        "options": len(question.options),
        "reply": reply,
        "choice": choice,
        "acc": float(choice == question.option),
        "unanswered": float(choice is None),
    }


def name_control(control: str, scores: Record) -> Record:
    """Give the fields that a record keeps of its answer under a control, such as "shuffled"."""
    return {f"{control}_{key}": scores[key] for key in ("nll", "reply", "acc") if key in scores}


def is_same_answer(first: Record, second: Record) -> bool:
    """Whether two answers choose the same option. A reply with no letter agrees with nothing."""
    if "nll" in first:
        return bool(np.argmin(first["nll"]) == np.argmin(second["nll"]))
    return first["choice"] is not None and first["choice"] == second["choice"]


def _share_credit(nll: np.ndarray, answer: int) -> float:
    """Score an answer from 0 to 1. A tie is shared, so that the order of the candidates cannot help."""
    best = nll == nll.min()
    return float(best[answer] / max(best.sum(), 1))


# Summaries


def split_conditions(records: Sequence[Record]) -> dict[Condition, list[Record]]:
    """Give a video model's records under each condition. A checkpoint's have none."""
    split: dict[Condition, list[Record]] = {}
    for record in records:
        shared = {key: value for key, value in record.items() if key != "answers"}
        for answer in record.get("answers", ()):
            split.setdefault(Condition(answer["readout"], answer["keep"]), []).append(shared | answer)
    return split


def summarise_checkpoint(records: Sequence[Record]) -> Summary:
    figures = _compute_by_task(records)
    overall, tasks = figures["overall"], figures["tasks"]
    rows = [
        [task, *_format_counts(found), *_format_figures(found)]
        for task, found in [*tasks.items(), ("all questions", overall)]
    ]
    columns = "task", "questions", "chance", *_list_columns(overall)
    lacks_ntu = {*tasks} ^ {*MVBENCH.tasks} == {NTU_TASK}
    note = NOTE + f" These are {label_overall(tasks)}." * lacks_ntu
    return Summary(figures, [Table(_make_title(records), columns, rows, note)])


def summarise_conditions(records: Sequence[Record], asked: Mapping[tuple[str, str], Condition]) -> Summary:
    """Add up a video model's records. `asked` has the condition of each readout at each share."""
    split = split_conditions(records)
    figures = {condition: _compute_by_task(own) for condition, own in split.items()}
    first = next(iter(figures.values()))
    data: dict[str, Any] = {}
    for (readout, keep), condition in asked.items():
        overall = figures[condition]["overall"]
        found = {key: overall[key] for key in COLUMNS if key in overall} | {"details": figures[condition]}
        for key, value in found.items():
            data.setdefault(key, {}).setdefault(readout, {})[keep] = value

    label = label_overall(first["tasks"])
    title = f"{_make_title(next(iter(split.values())))}: {label}"
    rows = [[condition.label, *_format_figures(found["overall"])] for condition, found in figures.items()]
    note = "{} questions, on which chance is {}. ".format(*_format_counts(first["overall"])) + NOTE
    tables = [Table(title, ("visual tokens", *_list_columns(first["overall"])), rows, note)]
    if len(first["tasks"]) > 1:
        rows = [
            [
                task,
                *_format_counts(counted),
                *(f"{100 * own['tasks'][task]['acc']:.1f}" for own in figures.values()),
            ]
            for task, counted in first["tasks"].items()
        ]
        columns = "task", "questions", "chance", *(condition.label for condition in figures)
        tables.append(Table("Accuracy by task", columns, rows))
    return Summary({**data, "questions": len(records), "scope": label}, tables)


def _make_title(records: Sequence[Record]) -> str:
    return f"Multiple choice by {'likelihood' if 'nll' in records[0] else 'letter'}"


def _compute_by_task(records: Sequence[Record]) -> dict[str, Any]:
    tasks: dict[str, list[Record]] = {}
    for record in records:
        tasks.setdefault(record["task"], []).append(record)
    by_task = {task: _compute_figures(own) for task, own in tasks.items()}
    return {"tasks": by_task, "overall": _compute_figures(records)}


def _compute_figures(records: Sequence[Record]) -> dict[str, Any]:
    scores = {key: column(records, key) for key in COLUMNS if key in records[0]}
    clips, ones = [record["clip"] for record in records], np.ones(len(records))
    intervals = {key: _clamp_interval(ratio_interval(values, ones, clips)) for key, values in scores.items()}
    if "shuffled_acc" in scores:
        gains = scores["acc"] - scores["shuffled_acc"]
        gain = ratio_interval(gains, ones, clips)
        # That no answer changed does not show that none would.
        intervals["gain"] = gain if gains.any() else replace(gain, low=None, high=None)
    return {
        "questions": len(records),
        "chance": float(np.mean([1 / (record.get("options") or len(record["nll"])) for record in records])),
        **{key: each.estimate for key, each in intervals.items()},
        "intervals": {
            key: None if each.low is None else [each.low, each.high] for key, each in intervals.items()
        },
    }


def _clamp_interval(interval: Interval) -> Interval:
    """Keep an interval within 0 and 1. All right or all wrong has no spread, so take the binomial bound."""
    if interval.estimate in (0, 1):
        return share_interval(round(interval.estimate) * interval.units, interval.units)
    return interval.clipped(0.0, 1.0)


def _list_columns(figures: Mapping[str, Any]) -> list[str]:
    return [label for key, label in COLUMNS.items() if key in figures]


def _format_counts(figures: Mapping[str, Any]) -> tuple[str, str]:
    return f"{figures['questions']:,}", f"{100 * figures['chance']:.1f}"


def _format_figures(figures: Mapping[str, Any]) -> Iterator[str]:
    for key in filter(figures.__contains__, COLUMNS):
        bounds = figures["intervals"][key]
        yield f"{100 * figures[key]:.1f}" + (
            f" [{100 * bounds[0]:.1f}, {100 * bounds[1]:.1f}]" if bounds else ""
        )


# Measures


def list_measures(evaluation: Evaluation) -> Measured:
    if not (split := split_conditions(evaluation.records)):
        yield from measure_accuracy(evaluation.records)
    for condition, records in split.items():
        for measure, sample in measure_accuracy(records):
            role: Role = "headline" if measure.role == "headline" else "breakdown"
            key, label = f"{condition.label}/{measure.key}", f"{measure.label}, {condition.label}"
            yield replace(measure, key=key, label=label, role=role), sample


def measure_accuracy(records: Sequence[Record]) -> Measured:
    """Measure the accuracy over all questions, and then that of each task."""

    def accuracy(key: str, label: str, role: Role, questions: Sequence[Record]) -> tuple[Measure, Sample]:
        items, clips = hash_items(questions, "clip", "answer"), [question["clip"] for question in questions]
        sample = Sample(items, [column(questions, "acc")], np.ones(len(questions)), clips)
        return Measure(key, label, "score", role, "clips"), sample

    tasks = dict(sorted(group_records(records, "task").items()))
    if tasks:
        yield accuracy("mean", "Accuracy", "headline", [each for own in tasks.values() for each in own])
    for name, questions in tasks.items():
        yield accuracy(f"task/{name}", name, "detail", questions)
