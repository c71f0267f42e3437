"""Perplexity of a corpus by position in a stream, with the state carried from bin to bin.

The text is a preset, any source that `prepare` reads, or the validation split of a prepared data set.
Of media documents, which are read whole, only the text is scored.

Examples:
  trapezia eval corpus runs/rotary --corpus codeparrot
  trapezia eval corpus runs/media --data captions.jsonl --shuffle_media
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, add_shuffle_flag, add_source_flags, evaluate
from trapezia.data.manifest import is_media_dataset
from trapezia.data.media.documents import lists_media
from trapezia.data.sources import Source, describe_source
from trapezia.errors import UserError
from trapezia.eval.corpora import (
    CORPORA,
    VALIDATION_CORPUS,
    Corpus,
    check_leading_held_out,
    corpus_of,
    prepared_folder,
)

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject

STREAM_TOKENS = 4_096
VALIDATION_CONTEXT = 2_048
BIN_POSITIONS = 1_024


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_evaluation_flags(parser, limit="streams or media documents")
    add("--corpus", choices=tuple(CORPORA), help="A preset. With --data, a local copy of it is read.")
    add_source_flags(parser, "the preset's")
    add(
        "--length",
        type=int,
        help=f"Tokens in a stream: {STREAM_TOKENS}, or {VALIDATION_CONTEXT} for validation.",
    )
    add("--bin", type=int, default=BIN_POSITIONS, help="Positions in a bin.")
    add(
        "--with_media",
        action="store_true",
        help="Take the media that records name, even beside a text column.",
    )
    add_shuffle_flag(parser)


def run(args: Namespace) -> Result:
    corpus = corpus_of(args.as_dict())
    prepared = prepared_folder(corpus)
    if _has_media(args, corpus, prepared):
        return _run_on_media(args, corpus.source, prepared)
    is_validation = prepared is not None or corpus.name == VALIDATION_CORPUS
    length = (
        args.length if args.length is not None else VALIDATION_CONTEXT if is_validation else STREAM_TOKENS
    )
    if length < 2 or args.bin < 1:
        raise UserError("--length must be at least 2, and --bin at least 1.")

    def plan(subject: Subject) -> Job:
        from trapezia.eval import streams
        from trapezia.eval.corpus import corpus_job

        if prepared is not None:
            found = streams.prepared_streams(prepared, subject.tokenizer, length, args.limit)
        else:
            if is_validation:
                check_leading_held_out(corpus, Path(subject.provenance["source"]))
            cut = streams.leading_streams if is_validation else streams.grouped_streams
            found = cut(corpus, subject.tokenizer, length, args.limit)
        name = corpus.name or ("validation" if is_validation else None)
        return corpus_job(
            name, found, length=length, width=args.bin, batch_size=args.batch_size, limit=args.limit
        )

    return evaluate(args, plan)


def _has_media(args: Namespace, corpus: Corpus, prepared: Path | None) -> bool:
    is_asked = args.with_media or args.shuffle_media
    if prepared is None and corpus.name is None:
        return is_asked or lists_media(corpus.source)
    if prepared is not None and is_media_dataset(prepared):
        return True
    if is_asked:
        raise UserError(f"{corpus.place} is text alone. Leave out --with_media and --shuffle_media.")
    return False


def _run_on_media(args: Namespace, source: Source, prepared: Path | None) -> Result:
    if args.length is not None or args.bin != BIN_POSITIONS:
        raise UserError("Media documents are scored whole. Leave out --length and --bin.")

    def plan(subject: Subject) -> Job:
        from trapezia.eval.media.corpus import media_corpus_job
        from trapezia.eval.media.documents import scored_documents

        return media_corpus_job(
            scored_documents(prepared or source, subject, args.limit),
            describe_source(source),
            shuffle_media=args.shuffle_media,
            batch_size=args.batch_size,
            limit=args.limit,
        )

    return evaluate(args, plan)
