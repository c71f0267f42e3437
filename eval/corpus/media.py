"""`eval corpus` on media documents: the perplexity of their text, each read whole from a zero state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trapezia.data.batch import NO_LOSS
from trapezia.errors import UserError
from trapezia.eval.job import Job, Summary, bits_per_byte, format_cell, in_batches, perplexity
from trapezia.eval.media import (
    Document,
    LazyDocument,
    describe_documents,
    lay_out_document,
    list_clips,
    shuffle_clips,
)
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.statistics import ratio_interval
from trapezia.eval.subject import Subject
from trapezia.tables import Table

Item = tuple[Document, LazyDocument | None]  # a document, and the same with other clips


def media_corpus_job(
    documents: Mapping[int, Document],
    source: Any,
    *,
    shuffle_media: bool,
    batch_size: int,
    limit: int | None = None,
) -> Job[Item]:
    """Make the job. With `shuffle_media`, each document is scored again with the clips of others."""
    parts = [document.parts for document in documents.values()]
    controls = shuffle_clips(parts) if shuffle_media else [None] * len(parts)
    items: list[Item] = list(zip(documents.values(), controls, strict=True))
    return Job(
        evaluator="corpus",
        name="corpus-media",
        protocol={"corpus": "media", "layout": "documents", "shuffle_media": shuffle_media},
        data={"source": source, "fingerprint": fingerprint(describe_documents(parts))},
        batches=in_batches(zip(map(str, documents), items, strict=True), batch_size),
        measure=_measure,
        summarise=_summarise,
        limit=limit,
    )


def _measure(subject: Subject, items: Sequence[Item]) -> list[Record]:
    """Score the documents. Each figure is a list of one, as those of a corpus of text are lists by bin."""
    rows = [lay_out_document(subject, document.parts) for document, _ in items]
    records = []
    for (document, _), row, scores in zip(items, rows, subject.score_documents(rows), strict=True):
        records.append(
            {
                "nll": [scores.nll.sum().item()],
                "tokens": [int((row.targets != NO_LOSS).sum())],
                "bytes": [document.size],
                "clip": " ".join(clip.origin for clip in list_clips(document.parts)),
            }
        )
    if controls := [lay_out_document(subject, control) for _, control in items if control is not None]:
        for record, scores in zip(records, subject.score_documents(controls), strict=True):
            record["shuffled_nll"] = [scores.nll.sum().item()]
    return records


def _summarise(records: list[Record], _folder: Path) -> Summary:
    nll, tokens, size = (sum(each[key][0] for each in records) for key in ("nll", "tokens", "bytes"))
    if not tokens:
        raise UserError("The documents hold no text to score. Give each a label or a caption.")
    own = {"perplexity": perplexity(nll, tokens), "bits_per_byte": bits_per_byte(nll, size), "tokens": tokens}
    data: dict[str, Any] = {**{key: {"all": value} for key, value in own.items()}, "documents": len(records)}
    rows = [["their own", *map(format_cell, own.values(), (".3f", ".4f", ","))]]
    note = f"{len(records):,} documents, each from a zero state. Only text is scored."
    if "shuffled_nll" in records[0]:
        other = sum(each["shuffled_nll"][0] for each in records)
        gain = ratio_interval(
            [each["shuffled_nll"][0] - each["nll"][0] for each in records],
            [each["tokens"][0] for each in records],
            [each["clip"] or each["item"] for each in records],
        )
        shuffled = perplexity(other, tokens), bits_per_byte(other, size), tokens
        rows.append(["shuffled", *map(format_cell, shuffled, (".3f", ".4f", ","))])
        note += f"\nTheir own media save {gain.text('.4f')} nats a token, with a 95% interval over clips."
        data["shuffled_perplexity"] = {"all": shuffled[0]}
        data["gain"] = {"nats": gain.estimate, "low": gain.low, "high": gain.high}
    columns = "media", "perplexity", "bits/byte", "tokens"
    return Summary(data, [Table("Perplexity of text with media", columns, rows, note)])
