"""`eval corpus --unit bytes`: the bits per byte of whole documents, cut alike under every tokenizer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trapezia.data.dataset import open_dataset
from trapezia.data.sources import describe_source
from trapezia.errors import UserError
from trapezia.eval.corpora import VALIDATION_CORPUS, Corpus, count_token_bytes, decode_validation_split
from trapezia.eval.job import Job, Summary, bits_per_byte, format_cell, in_batches, spread
from trapezia.eval.measures import Measure, Measured
from trapezia.eval.passages import Passage, cut_document, find_overlong, measure_passages, sample_bits
from trapezia.eval.results import Evaluation, Record, fingerprint
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

PASSAGE_BYTES = 2_048
# Of the training corpus, which has no end. Under any tokenizer they lie within the 10M held-out tokens.
LEADING_BYTES = 10_000_000

Item = tuple[int, int, Passage]  # the document's number, the offset in it, and the text


def passages_job(
    corpus: Corpus, prepared: Path | None, subject: Subject, length: int, batch_size: int, limit: int | None
) -> Job[Item]:
    """Make the job. Every byte of every document is in one passage."""
    texts = enumerate(_read_texts(corpus, prepared))
    every = [(number, *cut) for number, text in texts for cut in cut_document(text, length)]
    items = spread(every, limit)
    if tokens := find_overlong(subject, (passage for _, _, passage in items), length):
        subject.check_length(tokens, f"A passage of {length:,} bytes", "Ask for a shorter --length.")
    name = corpus.name or ("validation" if prepared else None)
    return Job(
        evaluator="corpus",
        name=f"corpus-{name}-bytes" if name else "corpus-bytes",
        protocol={"corpus": name or "custom", "layout": "passages", "length": length, "unit": "bytes"},
        data={
            "source": str(prepared.resolve()) if prepared else describe_source(corpus.source),
            "fingerprint": fingerprint(passage.target for _, _, passage in items),
        },
        batches=in_batches(((f"{item[0]}/{item[1]}", item) for item in items), batch_size),
        measure=_measure,
        summarise=partial(_summarise, name or "the text", length),
        limit=limit,
    )


def _read_texts(corpus: Corpus, prepared: Path | None) -> Iterator[str]:
    if prepared:
        dataset = open_dataset(prepared)
        if not count_token_bytes(dataset.tokenizer(), prepared).any():
            raise UserError(f"The text of {prepared} cannot be recovered.", "Give --data the text itself.")
        yield from decode_validation_split(dataset)
        return
    size = 0
    for text in corpus.texts():
        size += len(text.encode())
        if corpus.name == VALIDATION_CORPUS and size > LEADING_BYTES:
            return
        yield text


def _measure(subject: Subject, items: Sequence[Item]) -> list[Record]:
    found = measure_passages(subject, [passage for _, _, passage in items])
    return [
        {"document": item[0], "start": item[1], **record} for item, record in zip(items, found, strict=True)
    ]


def _summarise(name: str, length: int, records: list[Record], _folder: Path) -> Summary:
    nll, size = (sum(record[key] for record in records) for key in ("nll", "bytes"))
    bits, documents = bits_per_byte(nll, size), len({record["document"] for record in records})
    data = {"bits_per_byte": {"all": bits}, "bytes": size, "passages": len(records), "documents": documents}
    row = [format_cell(bits, ".4f"), f"{size:,}", f"{len(records):,}", f"{documents:,}"]
    note = f"Each passage has at most {length:,} bytes, and is read as the start of a document."
    columns = "bits/byte", "bytes", "passages", "documents"
    return Summary(data, [Table(f"Bits per byte of {name}", columns, [row], note)])


def passage_measures(evaluation: Evaluation) -> Measured:
    longest = max(record["input_tokens"] for record in evaluation.records)
    measure = Measure("bits_per_byte", "Bits per byte", "bits", "headline", "documents", length=longest)
    yield measure, sample_bits(evaluation.records, "document")
