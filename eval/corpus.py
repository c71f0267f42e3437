"""Perplexity of a corpus by position, with the state carried along each stream."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trapezia.eval.job import Job, Summary, in_batches
from trapezia.eval.likelihood import score_ends
from trapezia.eval.perplexity import bits_per_byte, cell, perplexity
from trapezia.eval.results import Record
from trapezia.eval.streams import Stream, Streams
from trapezia.eval.subject import Subject
from trapezia.tables import Table


def corpus_job(
    name: str | None, found: Streams, *, length: int, width: int, batch_size: int, limit: int | None = None
) -> Job[Stream]:
    """`width` is the number of predictor positions in a bin."""
    predictors = length if found.layout == "validation" else length - 1
    bins = [range(start, min(start + width, length)) for start in range(0, predictors, width)]
    return Job(
        evaluator="corpus",
        name=f"corpus-{name}" if name else "corpus",
        protocol={"corpus": name or "custom", "layout": found.layout, "length": length, "bin": width},
        data=found.data,
        batches=in_batches(found.streams.items(), batch_size),
        measure=partial(_measure, bins),
        summarise=partial(_summarise, name or "the text", bins),
        limit=limit,
    )


def _measure(bins: Sequence[range], subject: Subject, streams: Sequence[Stream]) -> list[Record]:
    rows = [stream() for stream in streams]
    found = score_ends(subject, [row[:, 0] for row in rows], [len(row) - 1 for row in rows])
    records = []
    for row, scores in zip(rows, found, strict=True):
        sizes = row[1:, 1]
        fields = {"nll": scores.nll, "tokens": np.ones_like(sizes), "bytes": sizes}
        records.append(
            {
                key: [values[each.start : each.stop].sum().item() for each in bins]
                for key, values in fields.items()
            }
        )
    return records


def _summarise(name: str, bins: Sequence[range], records: list[Record], _folder: Path) -> Summary:
    nll, tokens, size = (
        np.sum([each[key] for each in records], axis=0).tolist() for key in ("nll", "tokens", "bytes")
    )
    totals = {
        f"{each.start}-{each.stop}": total for each, *total in zip(bins, nll, tokens, size, strict=True)
    }
    totals["all"] = [sum(nll), sum(tokens), sum(size)]
    figures = {
        label: (perplexity(nats, count), bits_per_byte(nats, text), count)
        for label, (nats, count, text) in totals.items()
        if count
    }
    data = {
        key: {label: found[index] for label, found in figures.items()}
        for index, key in enumerate(("perplexity", "bits_per_byte", "tokens"))
    }
    rows = [[label, *map(cell, found, (".3f", ".4f", ","))] for label, found in figures.items()]
    columns = "positions", "perplexity", "bits/byte", "tokens"
    note = f"{len(records):,} streams, each from a zero state."
    return Summary(
        {**data, "streams": len(records)}, [Table(f"Perplexity of {name} by position", columns, rows, note)]
    )
