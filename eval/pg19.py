"""`eval pg19`: the perplexity of long books by context length.

It is the shortest evaluator, and a model for others: options, job, summary, measures, and last the
`Evaluator` that ties them together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trapezia.eval.books import (
    PG19_LENGTHS,
    PG19_NAME,
    SCORED_TOKENS,
    BookOptions,
    Books,
    Window,
    WindowProtocol,
    read_books,
    select_windows,
)
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary, bits_per_byte, format_cell, in_batches, perplexity
from trapezia.eval.measures import (
    Measure,
    Measured,
    Role,
    Sample,
    column,
    group_records,
    hash_items,
    length_label,
)
from trapezia.eval.options import DEFAULT_BATCH_SIZE, INTERVENTION_HELP, batch_size_setting, limit_setting
from trapezia.eval.results import Evaluation, Record
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject


@dataclass(frozen=True, kw_only=True)
class PG19Options(BookOptions):
    lengths: tuple[int, ...] = setting(PG19_LENGTHS, "Tokens in a window.")
    protocol: Literal["strided", "probe"] = setting(
        "strided",
        "strided: about ten windows a book. probe: one span a book, the same targets at every length.",
    )
    scored: int = setting(SCORED_TOKENS, "Tokens scored at the end of each window.", ge=1)
    books: int = setting(WindowProtocol.books, "Books that the probe draws.", ge=1)
    seed: int = setting(WindowProtocol.seed, "Seed of the probe's draw.", ge=0)
    limit: int | None = limit_setting("windows of each length")
    batch_size: int = batch_size_setting()

    def __post_init__(self) -> None:
        self.make_protocol()  # which checks the lengths

    def make_protocol(self) -> WindowProtocol:
        return WindowProtocol(self.protocol, self.lengths, self.scored, self.books, self.seed)


def _make_job(options: PG19Options, subject: Subject) -> Job[Window]:
    books = read_books(options.source, subject.tokenizer)
    return pg19_job(books, options.make_protocol(), options.batch_size, options.limit)


def pg19_job(
    books: Books, protocol: WindowProtocol, batch_size: int = DEFAULT_BATCH_SIZE, limit: int | None = None
) -> Job[Window]:
    """Make the job for books that are already read. Training's probe calls this too."""
    windows = select_windows(books, protocol, limit)
    return Job(
        evaluator="pg19",
        name="pg19" if protocol.name == "strided" else "pg19-probe",
        protocol=describe_protocol(protocol),
        data=books.data,
        batches=[
            batch
            for found in windows.values()
            for batch in in_batches(((window.name, window) for window in found), batch_size)
        ],
        measure=partial(measure_windows, scored=protocol.scored),
        summarise=partial(_summarise, protocol),
        limit=limit,
    )


def describe_protocol(protocol: WindowProtocol) -> dict[str, Any]:
    """Return those settings of the protocol that bear on its windows."""
    unused = ("books", "seed") if protocol.name == "strided" else ()
    return {name: value for name, value in asdict(protocol).items() if name not in unused}


def measure_windows(subject: Subject, windows: Sequence[Window], scored: int) -> list[Record]:
    """Score the last tokens of windows of one length, each from a zero state."""
    found = subject.score_ends([window.tokens for window in windows], [scored] * len(windows))
    return [
        window_record(window, float(scores.nll.sum()), scored)
        for window, scores in zip(windows, found, strict=True)
    ]


def window_record(window: Window, nll: float, scored: int) -> Record:
    return {
        "book": window.book,
        "length": window.length,
        "start": window.start,
        "nll": nll,
        "tokens": scored,
        "bytes": int(window.sizes[-scored:].sum()),
    }


def _summarise(protocol: WindowProtocol, records: list[Record], _folder: Path) -> Summary:
    data: dict[str, dict[str, Any]] = {"perplexity": {}, "bits_per_byte": {}, "windows": {}, "books": {}}
    rows = []
    for length in protocol.lengths:
        found = [record for record in records if record["length"] == length]
        nll, tokens, size = (sum(record[field] for record in found) for field in ("nll", "tokens", "bytes"))
        books = len({record["book"] for record in found})
        figures = perplexity(nll, tokens), bits_per_byte(nll, size), len(found), books
        for by_length, figure in zip(data.values(), figures, strict=True):
            by_length[str(length)] = figure
        rows.append([f"{length:,}", *map(format_cell, figures, (".3f", ".4f", ",", ","))])
    note = f"The last {protocol.scored} tokens of each window are scored."
    if protocol.name == "strided":
        note += " Lengths score different targets, so compare models at one length."
    columns = "length", "perplexity", "bits/byte", "windows", "books"
    return Summary(data, [Table(f"Perplexity by length, {protocol.name} protocol", columns, rows, note)])


def _title(evaluation: Evaluation) -> str:
    # The protocol runs on any long documents, and only PG-19 should go by that name.
    title = "PG-19" if PG19_NAME.search(str(evaluation.data.get("source"))) else "Long documents"
    return f"{title} probe" if evaluation.protocol.get("name") == "probe" else title


def _measures(evaluation: Evaluation) -> Measured:
    # The probe scores the same targets at every length and is meant for training curves.
    role: Role = "detail" if evaluation.protocol.get("name") == "probe" else "headline"
    is_strided = evaluation.protocol.get("name") == "strided"
    caption = "Each length scores different targets, so compare the arms at one length." if is_strided else ""
    for length, windows in sorted(group_records(evaluation.records, "length").items()):
        measure = Measure(
            f"perplexity/{length}",
            f"Perplexity at {length_label(length)}",
            "perplexity",
            role,
            "books",
            position=length,
            length=length,
            axis="length",
            caption=caption,
        )
        books = [window["book"] for window in windows]
        items = hash_items(windows, "book", "start", "tokens")
        size = column(windows, "bytes").sum()
        yield measure, Sample(items, [column(windows, "nll")], column(windows, "tokens"), books, size)


PG19 = Evaluator(
    name="pg19",
    description="""Perplexity of long books by context length, streamed through the recurrent state.

Each window runs from a zero state, and only its last tokens are scored.

Example:
  trapezia eval pg19 runs/rotary --lengths 2000 16000 64000""",
    options=PG19Options,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    takes_transformers=True,
    title=_title,
    measures=_measures,
    downloads=PG19Options.list_downloads,
    documents=PG19Options.get_corpus,
    study_data="books",
)
