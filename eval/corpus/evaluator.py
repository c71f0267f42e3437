"""`eval corpus`: perplexity by position, with the state carried along each stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia.data.identity import identify_source
from trapezia.data.manifest import is_media_dataset
from trapezia.data.media.documents import lists_media
from trapezia.data.sources import Source, describe_source, is_local
from trapezia.errors import UserError
from trapezia.eval.corpora import (
    CORPORA,
    VALIDATION_CORPUS,
    VALIDATION_TOKENS,
    Corpus,
    check_leading_held_out,
    find_prepared_folder,
    select_corpus,
)
from trapezia.eval.corpus.passages import PASSAGE_BYTES, passage_measures, passages_job
from trapezia.eval.corpus.streams import (
    Stream,
    cut_grouped_streams,
    cut_leading_streams,
    cut_prepared_streams,
)
from trapezia.eval.downloads import Download, source_downloads
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary, bits_per_byte, format_cell, in_batches, perplexity
from trapezia.eval.measures import Measure, Measured, Sample, column, hash_items
from trapezia.eval.options import (
    INTERVENTION_HELP,
    SourceOptions,
    batch_size_setting,
    data_setting,
    limit_setting,
    shuffle_media_setting,
)
from trapezia.eval.passages import FEWEST_BYTES, UNIT_HELP, Unit, is_cut_in_bytes
from trapezia.eval.results import Evaluation, Record
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

STREAM_TOKENS = 4_096
VALIDATION_CONTEXT = 2_048
BIN_POSITIONS = 1_024
MAX_BLOCKS = 50  # into which the streams are grouped for an interval
TITLES = {  # by the name of the corpus in a result's protocol
    "custom": "Corpus",
    "media": "Text with media",
    "validation": "Validation split",
    "codeparrot": "CodeParrot",
    "fineweb-edu": "FineWeb-Edu",
    "math-hard": "MATH-Hard",
    "slimpajama": "SlimPajama",
    "triviaqa": "TriviaQA",
}


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(SourceOptions):
    data: tuple[str, ...] = data_setting("the preset's")
    corpus: str | None = setting(
        None, f"A preset: {', '.join(map(str, CORPORA))}. With --data, a copy of it is read."
    )
    length: int | None = setting(
        None,
        f"A stream's {STREAM_TOKENS} tokens, {VALIDATION_CONTEXT} for validation, or {PASSAGE_BYTES} bytes.",
        ge=2,
    )
    unit: Unit = setting("tokens", UNIT_HELP)
    bin: int = setting(BIN_POSITIONS, "Positions in a bin.", ge=1)
    with_media: bool = setting(False, "Take the media that records name, even beside a text column.")
    shuffle_media: bool = shuffle_media_setting()
    limit: int | None = limit_setting("streams or media documents")
    batch_size: int = batch_size_setting()

    def __post_init__(self) -> None:
        presets = ", ".join(map(str, CORPORA))
        if not (self.corpus or self.data):
            raise UserError(f"Name the text with --data, or with --corpus one of: {presets}.")
        if self.corpus and self.corpus not in CORPORA:
            raise UserError(f"--corpus is {self.corpus}, and must be one of: {presets}.")
        if self.unit == "bytes" and self.bin != BIN_POSITIONS:
            raise UserError("Passages in bytes are scored whole. Leave out --bin.")
        if self.unit == "bytes" and (self.length or PASSAGE_BYTES) < FEWEST_BYTES:
            raise UserError(f"--length is {self.length}, and must be at least {FEWEST_BYTES} bytes.")

    @property
    def asks_for_media(self) -> bool:
        return self.with_media or self.shuffle_media

    def get_corpus(self) -> Corpus:
        return select_corpus(self.corpus, self)


def _make_job(options: CorpusOptions, subject: Subject) -> Job[Any]:
    corpus = options.get_corpus()
    prepared = find_prepared_folder(corpus)
    make = _make_media_job if _has_media(options, corpus, prepared) else _make_text_job
    return make(options, subject, corpus, prepared)


def _has_media(options: CorpusOptions, corpus: Corpus, prepared: Path | None) -> bool:
    if prepared is None and corpus.name is None:
        return options.asks_for_media or lists_media(corpus.source)
    if prepared is not None and is_media_dataset(prepared):
        return True
    if options.asks_for_media:
        raise UserError(f"{corpus.place} is text alone. Leave out --with_media and --shuffle_media.")
    return False


def _make_media_job(
    options: CorpusOptions, subject: Subject, corpus: Corpus, prepared: Path | None
) -> Job[Any]:
    from trapezia.eval.corpus.media import media_corpus_job
    from trapezia.eval.media import sample_documents

    if options.length is not None or options.bin != BIN_POSITIONS:
        raise UserError("Media documents are scored whole. Leave out --length and --bin.")
    if options.unit == "bytes":
        raise UserError("Media documents are scored whole. Leave out --unit.")
    return media_corpus_job(
        sample_documents(prepared or corpus.source, subject, options.limit),
        describe_source(corpus.source),
        shuffle_media=options.shuffle_media,
        batch_size=options.batch_size,
        limit=options.limit,
    )


def _make_text_job(
    options: CorpusOptions, subject: Subject, corpus: Corpus, prepared: Path | None
) -> Job[Any]:
    is_validation = prepared is not None or corpus.name == VALIDATION_CORPUS
    if is_validation and prepared is None:
        check_leading_held_out(corpus, Path(subject.provenance["source"]))
    if options.unit == "bytes":
        length = options.length or PASSAGE_BYTES
        return passages_job(corpus, prepared, subject, length, options.batch_size, options.limit)

    length = options.length or (VALIDATION_CONTEXT if is_validation else STREAM_TOKENS)
    inputs = length if is_validation else length - 1  # A bin holds the positions that predict a token.
    subject.check_length(inputs, f"A stream of {length:,} tokens", "Ask for a shorter --length.")
    if prepared is not None:
        found = cut_prepared_streams(prepared, subject.tokenizer, length, options.limit)
    elif is_validation:
        found = cut_leading_streams(corpus, subject.tokenizer, length, options.limit)
    else:
        found = cut_grouped_streams(corpus, subject.tokenizer, length, options.limit)

    name = corpus.name or ("validation" if is_validation else None)
    bins = [range(start, min(start + options.bin, length)) for start in range(0, inputs, options.bin)]
    return Job(
        evaluator="corpus",
        name=f"corpus-{name}" if name else "corpus",
        protocol={"corpus": name or "custom", "layout": found.layout, "length": length, "bin": options.bin},
        data=found.data,
        batches=in_batches(found.streams.items(), options.batch_size),
        measure=partial(_measure, bins),
        summarise=partial(_summarise, name or "the text", bins),
        limit=options.limit,
    )


def _measure(bins: Sequence[range], subject: Subject, streams: Sequence[Stream]) -> list[Record]:
    rows = [stream() for stream in streams]
    found = subject.score_ends([row[:, 0] for row in rows], [len(row) - 1 for row in rows])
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
    rows = [[label, *map(format_cell, found, (".3f", ".4f", ","))] for label, found in figures.items()]
    columns = "positions", "perplexity", "bits/byte", "tokens"
    note = f"Each stream starts from a zero state. Streams scored: {len(records):,}."
    return Summary(
        {**data, "streams": len(records)}, [Table(f"Perplexity of {name} by position", columns, rows, note)]
    )


def _title(evaluation: Evaluation) -> str:
    corpus = str(evaluation.protocol.get("corpus") or "custom")
    return TITLES.get(corpus, corpus) + (" by bytes" if is_cut_in_bytes(evaluation) else "")


def _measures(evaluation: Evaluation) -> Measured:
    if is_cut_in_bytes(evaluation):
        yield from passage_measures(evaluation)
        return
    # Neighbouring streams are often cut from one document, so the units are long runs of them.
    streams = evaluation.records
    blocks = [index * MAX_BLOCKS // len(streams) for index in range(len(streams))]
    if not streams:
        return
    items, width = hash_items(streams, "tokens"), evaluation.protocol.get("bin")
    nll, tokens, size = (column(streams, key) for key in ("nll", "tokens", "bytes"))  # (streams, bins)
    length = evaluation.protocol.get("length")
    whole = Measure("perplexity", "Perplexity", "perplexity", "headline", "text blocks", length=length)
    yield whole, Sample(items, [nll.sum(axis=1)], tokens.sum(axis=1), blocks, size.sum())
    if width is None:  # media documents have no bins
        return
    for index in map(int, np.flatnonzero(tokens.any(axis=0))):
        start, stop = index * width, min((index + 1) * width, evaluation.protocol["length"])
        measure = Measure(
            f"perplexity/{start}-{stop}",
            f"Positions {start:,} to {stop:,}",
            "perplexity",
            "detail",
            "text blocks",
            position=stop,
            length=stop,
        )
        yield measure, Sample(items, [nll[:, index]], tokens[:, index], blocks, size[:, index].sum())


def _list_measure_keys(options: CorpusOptions) -> list[str]:
    if options.unit == "bytes":
        return ["bits_per_byte"]
    lengths = [options.length] if options.length else [VALIDATION_CONTEXT, STREAM_TOKENS]  # by the data
    bins = ((at, min(at + options.bin, length)) for length in lengths for at in range(0, length, options.bin))
    return ["perplexity", *(f"perplexity/{start}-{stop}" for start, stop in dict.fromkeys(bins))]


def _list_downloads(options: CorpusOptions) -> list[Download]:
    corpus = options.get_corpus()
    return source_downloads(corpus.source, VALIDATION_TOKENS if corpus.name == VALIDATION_CORPUS else None)


def _list_linked_files(options: CorpusOptions) -> list[str]:
    """List the local files of documents, with the clips that they name."""
    source = Source(options.data, options.text_field, encoding=options.encoding)
    return list(identify_source(source, options.asks_for_media)) if options.data and is_local(source) else []


CORPUS = Evaluator(
    name="corpus",
    description="""Perplexity of a corpus by position in a stream, with the state carried from bin to bin.

The text is a preset, any source that `prepare` reads, or the validation split of a prepared data set.
Of media documents, which are read whole, only the text is scored.

Examples:
  trapezia eval corpus runs/rotary --corpus codeparrot
  trapezia eval corpus runs/media --data captions.jsonl --shuffle_media""",
    options=CorpusOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    takes_transformers=True,
    title=_title,
    measures=_measures,
    measure_keys=_list_measure_keys,
    pairs_across_tokenizers=is_cut_in_bytes,
    downloads=_list_downloads,
    linked_files=_list_linked_files,
    documents=CorpusOptions.get_corpus,
)
