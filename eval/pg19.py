"""`eval pg19`: the perplexity of long books by context length.

It is a model for other evaluators: options, job, summary, measures, and last the
`Evaluator` that ties them together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trapezia.errors import UserError
from trapezia.eval.books import (
    PG19_LENGTHS,
    PG19_NAME,
    SCORED_TOKENS,
    BookOptions,
    Books,
    Window,
    WindowProtocol,
    read_book_bytes,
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
from trapezia.eval.options import (
    DEFAULT_BATCH_SIZE,
    INTERVENTION_HELP,
    batch_size_setting,
    limit_setting,
)
from trapezia.eval.passages import (
    FEWEST_BYTES,
    UNIT_HELP,
    Unit,
    cut_window,
    find_overlong,
    is_cut_in_bytes,
    measure_passages,
    sample_bits,
)
from trapezia.eval.results import OUT_OF_RANGE, Evaluation, Record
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
    unit: Unit = setting("tokens", UNIT_HELP)
    books: int = setting(WindowProtocol.books, "Books that the probe draws.", ge=1)
    seed: int = setting(WindowProtocol.seed, "Seed of the probe's draw.", ge=0)
    limit: int | None = limit_setting("windows of each length")
    batch_size: int = batch_size_setting()

    def __post_init__(self) -> None:
        self.make_protocol()  # which checks the lengths
        if self.unit == "bytes" and self.scored < FEWEST_BYTES:
            raise UserError(f"--scored is {self.scored}, and must be at least {FEWEST_BYTES} bytes.")

    def make_protocol(self) -> WindowProtocol:
        return WindowProtocol(self.protocol, self.lengths, self.scored, self.books, self.seed)


def _make_job(options: PG19Options, subject: Subject) -> Job[Window]:
    in_bytes = options.unit == "bytes"
    books = read_book_bytes(options.source) if in_bytes else read_books(options.source, subject.tokenizer)
    return pg19_job(books, options.make_protocol(), options.batch_size, options.limit, subject)


def pg19_job(
    books: Books,
    protocol: WindowProtocol,
    batch_size: int = DEFAULT_BATCH_SIZE,
    limit: int | None = None,
    subject: Subject | None = None,
) -> Job[Window]:
    """Make the job for books that are already read. Training's probe calls this too.

    A length for which `subject` lacks the positions is not scored, and is listed as out of range.
    """
    windows, in_bytes = select_windows(books, protocol, limit), books.unit == "bytes"
    if subject is not None:
        windows = _keep_in_range(subject, windows, protocol.scored, in_bytes)
    return Job(
        evaluator="pg19",
        name=("pg19" if protocol.name == "strided" else "pg19-probe") + ("-bytes" if in_bytes else ""),
        protocol=describe_protocol(protocol) | ({"unit": "bytes"} if in_bytes else {}),
        data=books.data,
        batches=[
            batch
            for found in windows.values()
            for batch in in_batches(((window.name, window) for window in found), batch_size)
        ],
        measure=partial(_measure_byte_windows if in_bytes else measure_windows, scored=protocol.scored),
        summarise=partial(_summarise, protocol, books.unit),
        limit=limit,
    )


def _keep_in_range(
    subject: Subject, windows: dict[int, list[Window]], scored: int, in_bytes: bool
) -> dict[int, list[Window]]:
    """Keep the lengths of which the model can read every window, and refuse if there is none."""

    def tokens_needed(length: int) -> int:
        if not in_bytes:
            return length - 1
        passages = (cut_window(window.tokens.tobytes(), scored) for window in windows[length])
        return find_overlong(subject, passages, length) or 0

    needed = {length: tokens_needed(length) for length in windows}
    subject.check_length(min(needed.values()), "The shortest window", "Ask for shorter --lengths.")
    return {length: found for length, found in windows.items() if subject.fits(needed[length])}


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


def _measure_byte_windows(subject: Subject, windows: Sequence[Window], scored: int) -> list[Record]:
    found = measure_passages(subject, [cut_window(window.tokens.tobytes(), scored) for window in windows])
    return [
        {"book": window.book, "length": window.length, "start": window.start, **record}
        for window, record in zip(windows, found, strict=True)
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


def _summarise(protocol: WindowProtocol, unit: str, records: list[Record], _folder: Path) -> Summary:
    formats = {"perplexity": ".3f", "bits_per_byte": ".4f", "windows": ",", "books": ","}
    if unit == "bytes":
        del formats["perplexity"]
    data: dict[str, Any] = {key: {} for key in formats}
    rows = []
    for length in protocol.lengths:
        if not (found := [record for record in records if record["length"] == length]):
            data.setdefault(OUT_OF_RANGE, []).append(length)
            rows.append([f"{length:,}", "out of range", *["-"] * (len(formats) - 1)])
            continue
        nll, tokens, size = (sum(record[field] for record in found) for field in ("nll", "tokens", "bytes"))
        figures = {
            "perplexity": perplexity(nll, tokens),
            "bits_per_byte": bits_per_byte(nll, size),
            "windows": len(found),
            "books": len({record["book"] for record in found}),
        }
        for key in formats:
            data[key][str(length)] = figures[key]
        rows.append([f"{length:,}", *(format_cell(figures[key], spec) for key, spec in formats.items())])
    title, note = "Perplexity", f"The last {protocol.scored} tokens of each window are scored."
    if unit == "bytes":
        title, note = "Bits per byte", f"Lengths are in bytes. About the last {protocol.scored} are scored."
    if protocol.name == "strided":
        note += " Lengths score different targets, so compare models at one length."
    columns = ["length", *(key.replace("_per_", "/") for key in formats)]
    return Summary(data, [Table(f"{title} by length, {protocol.name} protocol", columns, rows, note)])


def _title(evaluation: Evaluation) -> str:
    # The protocol runs on any long documents, and only PG-19 should go by that name.
    title = "PG-19" if PG19_NAME.search(str(evaluation.data.get("source"))) else "Long documents"
    title += " probe" if evaluation.protocol.get("name") == "probe" else ""
    return f"{title} by bytes" if is_cut_in_bytes(evaluation) else title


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
        if is_cut_in_bytes(evaluation):
            in_bits = replace(
                measure,
                key=f"bits_per_byte/{length}",
                label=f"Bits per byte at {length_label(length)}",
                scale="bits",
                length=max(window["input_tokens"] for window in windows),
                axis="bytes",
            )
            yield in_bits, sample_bits(windows, "book")
            continue
        books = [window["book"] for window in windows]
        items = hash_items(windows, "book", "start", "tokens")
        size = column(windows, "bytes").sum()
        yield measure, Sample(items, [column(windows, "nll")], column(windows, "tokens"), books, size)


def _list_measure_keys(options: PG19Options) -> list[str]:
    kind = "bits_per_byte" if options.unit == "bytes" else "perplexity"
    return [f"{kind}/{length}" for length in options.lengths]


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
    measure_keys=_list_measure_keys,
    pairs_across_tokenizers=is_cut_in_bytes,
    downloads=PG19Options.list_downloads,
    documents=PG19Options.get_corpus,
    study_data="books",
)
