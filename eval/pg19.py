"""Perplexity of long books by context length."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.eval.books import Books, Window, select_windows
from trapezia.eval.job import Job, Summary, in_batches
from trapezia.eval.likelihood import score_ends
from trapezia.eval.options import DEFAULT_BATCH_SIZE, WindowProtocol
from trapezia.eval.perplexity import bits_per_byte, cell, perplexity
from trapezia.eval.results import Record
from trapezia.eval.subject import Subject
from trapezia.tables import Table


def pg19_job(
    books: Books, protocol: WindowProtocol, batch_size: int = DEFAULT_BATCH_SIZE, limit: int | None = None
) -> Job[Window]:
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
    unused = ("books", "seed") if protocol.name == "strided" else ()
    return {name: value for name, value in asdict(protocol).items() if name not in unused}


def measure_windows(subject: Subject, windows: Sequence[Window], scored: int) -> list[Record]:
    """Score the last tokens of windows of one length, each from a zero state."""
    found = score_ends(subject, [window.tokens for window in windows], [scored] * len(windows))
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
        rows.append([f"{length:,}", *map(cell, figures, (".3f", ".4f", ",", ","))])
    note = f"The last {protocol.scored} tokens of each window are scored."
    if protocol.name == "strided":
        note += " Lengths score different targets, so compare models at one length."
    columns = "length", "perplexity", "bits/byte", "windows", "books"
    return Summary(data, [Table(f"Perplexity by length, {protocol.name} protocol", columns, rows, note)])
