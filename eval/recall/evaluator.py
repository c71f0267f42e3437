"""`eval recall`: its options, its job, and what the records add up to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trapezia.errors import UserError
from trapezia.eval.books import BookOptions, read_books
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary, in_batches, mean_key, mean_label, spread
from trapezia.eval.measures import (
    EffectiveLength,
    Measure,
    Measured,
    Role,
    Sample,
    column,
    group_records,
    hash_items,
    length_label,
)
from trapezia.eval.options import INTERVENTION_HELP, batch_size_setting, limit_setting
from trapezia.eval.recall.prompts import Item, PromptMaker, PromptProtocol
from trapezia.eval.recall.puzzles import CHOICES, TESTS
from trapezia.eval.results import OUT_OF_RANGE, Evaluation, Record, fingerprint
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

LENGTHS = (1_000, 2_000, 4_000, 8_000, 16_000, 32_000, 64_000)
SCORES = {"generated": "Generated answer", "ranked": "Ranked answer"}  # by their fields in a record
THRESHOLD = 0.856  # RULER's bar for an effective length: the score of Llama-2-7B at 4K on its own tasks
RANKED_NOTE = (
    f"The answer is ranked by likelihood among {CHOICES} candidates, so chance is {1 / CHOICES:.0%}."
)


@dataclass(frozen=True, kw_only=True)
class RecallOptions(BookOptions):
    tasks: tuple[str, ...] = setting((), f"The tests to run. By default all: {', '.join(TESTS)}.")
    lengths: tuple[int, ...] = setting(LENGTHS, "Tokens in a prompt and its reply.", ge=1)
    depths: int = setting(5, "Equal bands of the text. The needles of an item lie in one.", ge=1, le=100)
    samples: int = setting(20, "Items of each test, length and depth.", ge=1)
    hops: int = setting(2, "Assignments from one variable to the next in a chain.", ge=1, le=1000)
    seed: int = setting(42, "Seed of the needles and the passages.", ge=0)
    remove_needles: bool = setting(False, "As a control, ask the same questions of text without the needles.")
    limit: int | None = limit_setting("items of each test and length")
    batch_size: int = batch_size_setting()

    def __post_init__(self) -> None:
        for task in self.tasks:
            if task not in TESTS:
                raise UserError(f"{task} is not a test of recall. Give --tasks some of {', '.join(TESTS)}.")
        if not self.lengths:
            raise UserError("--lengths is empty. Give at least one.")
        if self.hops != RecallOptions.hops and "variables" not in self.chosen_tasks:
            raise UserError("--hops has no effect without the test variables. Leave it out.")

    @property
    def chosen_tasks(self) -> list[str]:
        return [task for task in TESTS if task in (self.tasks or TESTS)]


# Measuring


def _make_job(options: RecallOptions, subject: Subject) -> Job[Item]:
    tasks, lengths = options.chosen_tasks, sorted(set(options.lengths))
    # The reply's last token is predicted, and not read.
    subject.check_length(lengths[0] - 1, f"A length of {lengths[0]:,}", "Ask for shorter --lengths.")
    in_range = [length for length in lengths if subject.fits(length - 1)]
    places = spread(list(product(range(options.depths), range(options.samples))), options.limit)
    groups = [[Item(task, length, *place) for place in places] for length in in_range for task in tasks]

    books = read_books(options.source, subject.tokenizer)
    protocol = PromptProtocol(options.depths, options.hops, options.seed, options.remove_needles)
    maker = PromptMaker(books, subject.tokenizer, protocol)
    maker.check([item for group in groups for item in group])
    return Job(
        evaluator="recall",
        name="recall-control" if options.remove_needles else "recall",
        protocol={"tasks": tasks, "lengths": lengths, "samples": options.samples, **asdict(protocol)},
        data=books.data,
        batches=[
            batch
            for group in groups
            for batch in in_batches(((item.name, item) for item in group), options.batch_size)
        ],
        measure=partial(_measure, maker),
        summarise=partial(_summarise, protocol, lengths),
        limit=options.limit,
    )


def _measure(maker: PromptMaker, subject: Subject, items: Sequence[Item]) -> list[Record]:
    """Measure items of one test and length, whose prompts are therefore equally long."""
    prompts, tokenizer = list(map(maker.make, items)), subject.tokenizer
    scores, outputs = subject.score_and_continue(
        [prompt.tokens.tolist() for prompt in prompts],
        [prompt.endings for prompt in prompts],
        max_new_tokens=prompts[0].puzzle.reply_tokens,
        stop_tokens=[] if tokenizer.eos_id is None else [tokenizer.eos_id],
    )
    return [
        {
            "task": item.task,
            "length": item.length,
            "depth": item.depth,
            "positions": prompt.positions,
            "puzzle": fingerprint([*prompt.puzzle.needles, prompt.puzzle.question]),
            "answers": prompt.puzzle.answers,
            "prediction": prediction,
            "generated": prompt.puzzle.score_generated(prediction),
            "nll": nll.tolist(),
            "ranked": prompt.puzzle.score_ranked(nll.tolist()),
        }
        for item, prompt, nll, prediction in zip(
            items, prompts, scores, map(tokenizer.decode, outputs), strict=True
        )
    ]


# The summary


def _summarise(
    protocol: PromptProtocol, lengths: Sequence[int], records: list[Record], _folder: Path
) -> Summary:
    by_task, by_depth = _group_by_task(records), _group_by_depth(records, protocol.depths)
    counts = len(by_task), len(TESTS)
    beyond = [length for length in lengths if all(record["length"] != length for record in records)]
    data: dict[str, Any] = {"chance": 100 / CHOICES, "items": len(records), OUT_OF_RANGE: beyond}
    tables = []
    for score, title in SCORES.items():
        tasks = {task: _mean_by_length(own, score) for task, own in by_task.items()}
        depths = {band: _mean_by_length(own, score) for band, own in by_depth.items()}
        mean = _mean_by_length(records, score)  # Every test has the same number of items.
        effective = {
            key: EffectiveLength.find(own, THRESHOLD) for key, own in (tasks | {"mean": mean}).items()
        }
        data[score] = {
            "tasks": {task: _in_percent(own) for task, own in tasks.items()},
            "depths": {band: _in_percent(own) for band, own in depths.items()},
            "mean": _in_percent(mean),
            "effective_length": {key: own.tokens for key, own in effective.items()},
        }
        curves = tasks | {mean_label(*counts): mean} | {f"Depth {band}": own for band, own in depths.items()}
        rows = [
            [
                label,
                *(f"{100 * curve[length]:.1f}" if length in curve else "out of range" for length in lengths),
                str(EffectiveLength.find(curve, THRESHOLD)),
            ]
            for label, curve in curves.items()
        ]
        notes = [RANKED_NOTE] * (score == "ranked") + ["The needles were removed."] * protocol.remove_needles
        note = " ".join([EffectiveLength.explain(THRESHOLD), *notes])
        tables.append(
            Table(f"{title} (%)", ("", *map(length_label, lengths), "effective length"), rows, note)
        )
    return Summary(data, tables)


def _group_by_task(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups = group_records(records, "task")
    return {task: groups[task] for task in TESTS if task in groups}


def _group_by_depth(records: Sequence[Record], depths: int) -> dict[str, list[Record]]:
    """Group records under labels such as 20-40%."""
    groups = sorted(group_records(records, "depth").items())
    return {f"{100 * depth // depths}-{100 * (depth + 1) // depths}%": own for depth, own in groups}


def _mean_by_length(records: Sequence[Record], score: str) -> dict[int, float]:
    groups = sorted(group_records(records, "length").items())
    return {length: float(column(own, score).mean()) for length, own in groups}


def _in_percent(by_length: Mapping[int, float]) -> dict[str, float]:
    return {str(length): 100 * mean for length, mean in by_length.items()}


# For reports


def _measures(evaluation: Evaluation) -> Measured:
    """Give each score one headline for all the lengths, so that they do not dilute the summary's tests."""
    records, depths = evaluation.records, evaluation.protocol["depths"]
    is_whole = not evaluation.summary.get(OUT_OF_RANGE)
    for score in SCORES:
        if is_whole:
            yield from _measure_over_lengths(records, score)
        yield from _measure_by_length(records, score, depths, "detail" if is_whole else "headline")


def _measure_over_lengths(records: Sequence[Record], score: str) -> Measured:
    lengths, (mean, series) = sorted({record["length"] for record in records}), _name_mean(records, score)
    # The key names every length, so a mean over some is never set beside a mean over others.
    span_key = "+".join(map(str, lengths))
    span = " to ".join(map(length_label, sorted({lengths[0], lengths[-1]})))
    measure = partial(Measure, scale="score", unit="examples", length=lengths[-1])
    yield (
        measure(f"{mean}/all/{span_key}", f"{series}, over {span}", role="headline"),
        _sample(records, score),
    )
    for task, own in _group_by_task(records).items():
        label = f"{SCORES[score]}, {task}, over {span}"
        yield measure(f"task/{task}, {score}/{span_key}", label, role="detail"), _sample(own, score)


def _measure_by_length(records: Sequence[Record], score: str, depths: int, role: Role) -> Measured:
    """Yield a curve of the mean over tests, which has `role`, and the cells of its two heat maps."""
    title, (mean, series) = SCORES[score], _name_mean(records, score)
    caption = RANKED_NOTE if score == "ranked" else ""
    measure = partial(Measure, scale="score", unit="examples", axis="length", caption=caption)
    for length, found in sorted(group_records(records, "length").items()):
        at, point = f"at {length_label(length)}", partial(measure, position=length, length=length)
        on_curve = partial(point, role=role, series=series, threshold=THRESHOLD)
        yield on_curve(f"{mean}/{length}", f"{series} {at}"), _sample(found, score)
        for band, own in _group_by_depth(found, depths).items():
            cell = partial(point, role="breakdown", series=f"{series} by depth", row=band)
            yield cell(f"{mean}/{length}/depth/{band}", f"{series} {at}, depth {band}"), _sample(own, score)
        for task, own in _group_by_task(found).items():
            cell = partial(point, role="breakdown", series=f"{title} by test", row=task, threshold=THRESHOLD)
            yield cell(f"{task}/{score}/{length}", f"{title} {at}, {task}"), _sample(own, score)


def _name_mean(records: Sequence[Record], score: str) -> tuple[str, str]:
    """Give the key and the label of a score's mean over tests. They say if some tests are missing."""
    counts = len({record["task"] for record in records}), len(TESTS)
    missing = "" if counts[0] == counts[1] else f" ({counts[0]} of {counts[1]} tests)"
    return f"{mean_key(*counts)}/{score}", SCORES[score] + missing


def _sample(records: Sequence[Record], score: str) -> Sample:
    tasks = _group_by_task(records).values()
    items = hash_items([record for task in tasks for record in task], "puzzle")
    return Sample(items, [column(task, score) for task in tasks])


def _title(evaluation: Evaluation) -> str:
    control = " without the needles" if evaluation.protocol.get("remove_needles") else ""
    return f"Recall{control} (beyond the paper)"


RECALL = Evaluator(
    name="recall",
    description="""Retrieval of numbers that are hidden in books, by length and depth, in the style of RULER.

Each item is scored twice: by the generated answer, and by the answer's likelihood against distractors, which
also separates models that are too small to answer.

Example:
  trapezia eval recall runs/rotary --data books/ --lengths 1000 4000 16000""",
    options=RecallOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    takes_transformers=True,
    title=_title,
    measures=_measures,
    pairs_across_tokenizers=lambda _evaluation: True,  # by their puzzles
    downloads=RecallOptions.list_downloads,
    documents=RecallOptions.get_corpus,
    study_data="books",
)
