"""Books for the long-context evaluators: where they come from, their tokens, and the windows to score."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, ClassVar, Literal

import numpy as np

from trapezia import console
from trapezia.data.sources import Source, describe_source, read_documents
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.corpora import Corpus
from trapezia.eval.downloads import Download, source_downloads
from trapezia.eval.job import spread_over
from trapezia.eval.options import (
    SourceOptions,
    data_setting,
    default_to_held_out,
)
from trapezia.eval.results import fingerprint

PG19_REPOSITORY = "fla-hub/pg19"
PG19_NAME = re.compile(r"(?<![a-z])pg[-_]?19", re.IGNORECASE)  # tells its copies from other books
PG19_LENGTHS = (2_000, 8_000, 16_000, 32_000, 64_000)
SCORED_TOKENS = 100
WINDOWS_PER_BOOK = 10
MIN_STRIDE = 10
TEXTS_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class BookOptions(SourceOptions):
    """The base of the options of an evaluator that reads books: PG-19, unless `data` names others."""

    pg19_split: ClassVar[str] = "test"

    data: tuple[str, ...] = data_setting("the test split of PG-19")

    @property
    def source(self) -> Source:
        split = self.pg19_split if all(map(PG19_NAME.search, self.data)) else None
        return default_to_held_out(self.resolve_source(Source((PG19_REPOSITORY,), split=split)))

    def list_downloads(self) -> list[Download]:
        return source_downloads(self.source)

    def get_corpus(self) -> Corpus:
        return Corpus(None, self.source)


@dataclass(frozen=True)
class WindowProtocol:
    """Which windows of a set of books are scored.

    Args:
        name: `strided` spreads about ten windows of each length over every book that is long enough.
            `probe` draws one span from each of `books` books, and every length is a suffix of it.
        lengths: Tokens in a window.
        scored: Tokens at the end of a window that are scored.
        books: Books that the probe draws.
        seed: Seed of the probe's draw.
    """

    name: Literal["strided", "probe"] = "strided"
    lengths: tuple[int, ...] = PG19_LENGTHS
    scored: int = SCORED_TOKENS
    books: int = 32
    seed: int = 42

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", tuple(sorted(set(self.lengths))))
        if self.scored < 1 or self.books < 1 or self.seed < 0:
            raise UserError("scored and books must be at least 1, and seed must not be negative.")
        if not self.lengths or self.lengths[0] <= self.scored:
            raise UserError(
                f"lengths is {list(self.lengths)}, and each must exceed the {self.scored} scored tokens."
            )


@dataclass(frozen=True)
class Books:
    """Whole books as tokens."""

    tokens: Sequence[np.ndarray]  # whole books in source order, with no BOS or EOS
    sizes: Sequence[np.ndarray]  # the bytes of the book's own text that each token stands for
    data: dict[str, Any]  # source, fingerprint
    name: str  # for messages
    unit: str = "tokens"  # or "bytes", if each token is one byte of UTF-8

    def longest(self) -> int:
        return max(map(len, self.tokens), default=0)

    def window(self, book: int, start: int, length: int) -> "Window":
        span = slice(start, start + length)
        return Window(book, start, self.tokens[book][span], self.sizes[book][span])


@dataclass(frozen=True)
class Window:
    """Consecutive tokens of one book."""

    book: int  # position in the source
    start: int
    tokens: np.ndarray
    sizes: np.ndarray

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def name(self) -> str:
        return f"{self.length}/{self.book}/{self.start}"


def book_source(data: Sequence[str] | None) -> Source:
    """Return the source of the books that `data` names, or else of the test split of PG-19."""
    return BookOptions(data=tuple(data or ())).source


def read_books(source: Source, tokenizer: Tokenizer) -> Books:
    """Read and tokenise every document of a source."""
    texts = [document.text for document in read_documents(source)]
    tokens, sizes = [], []
    with console.progress("tokenising books", len(texts)) as progress:
        for ids, counts in encode_each(texts, tokenizer):
            tokens.append(np.array(ids))  # SentencePiece's is read-only, which torch minds
            sizes.append(counts)
            progress.advance()
    data = {"source": describe_source(source), "fingerprint": fingerprint(texts)}
    return Books(tokens, sizes, data, " ".join(map(str, source.locations)))


def read_book_bytes(source: Source) -> Books:
    """Read every document of a source as its UTF-8 bytes, whose windows depend on no tokenizer."""
    texts = [document.text for document in read_documents(source)]
    raw = [np.frombuffer(text.encode(), np.uint8) for text in texts]
    data = {"source": describe_source(source), "fingerprint": fingerprint(texts)}
    sizes = [np.broadcast_to(1, each.shape) for each in raw]
    return Books(raw, sizes, data, " ".join(map(str, source.locations)), "bytes")


def encode_each(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each text's ids and their sizes in bytes, a few texts at a time to bound the memory."""
    remaining = iter(texts)
    while some := list(islice(remaining, TEXTS_AT_ONCE)):
        yield from tokenizer.encode_with_bytes(some)


def select_windows(
    books: Books, protocol: WindowProtocol, limit: int | None = None
) -> dict[int, list[Window]]:
    """Cut the protocol's windows, by length. For a `limit` on each length, the books take turns."""
    if protocol.name == "strided":
        windows = {length: _cut_strided_windows(books, length) for length in protocol.lengths}
    else:
        spans = _draw_probe_spans(books, max(protocol.lengths), protocol.books, protocol.seed)
        windows = {
            length: [books.window(span.book, span.start + span.length - length, length) for span in spans]
            for length in protocol.lengths
        }
    return {
        length: spread_over([list(own) for _, own in groupby(found, lambda window: window.book)], limit)
        for length, found in windows.items()
    }


def _cut_strided_windows(books: Books, length: int) -> list[Window]:
    """Spread about ten windows evenly over each book that is longer than one."""
    if books.longest() <= length:
        raise _no_eligible_book(books, f"more than {length:,}")
    windows = []
    for book, tokens in enumerate(books.tokens):
        room = len(tokens) - length
        stride = max(MIN_STRIDE, room // WINDOWS_PER_BOOK)
        windows += [books.window(book, start, length) for start in range(0, room, stride)]
    return windows


def _draw_probe_spans(books: Books, length: int, count: int, seed: int) -> list[Window]:
    """Draw `count` books that are long enough, and one window of each."""
    eligible = [book for book, tokens in enumerate(books.tokens) if len(tokens) >= length]
    if not eligible:
        raise _no_eligible_book(books, f"at least {length:,}")
    if len(eligible) < count:
        console.warn(f"The probe draws {count} books, and only {len(eligible)} have {length:,} {books.unit}.")
    random = np.random.default_rng(seed)
    spans = []
    for book in sorted(random.choice(eligible, min(count, len(eligible)), replace=False).tolist()):
        tokens = books.tokens[book]
        start = int(random.integers(len(tokens) - length + 1))
        spans.append(books.window(book, start, length))
    return spans


def _no_eligible_book(books: Books, needed: str) -> UserError:
    return UserError(
        f"No book in {books.name} is eligible: none has {needed} {books.unit}, and the longest has "
        f"{books.longest():,}. Ask for shorter lengths, or give longer books."
    )
