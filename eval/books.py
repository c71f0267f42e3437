"""Tokenised books, and the windows that the two PG-19 protocols cut from them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np

from trapezia import console
from trapezia.data.sources import Source, describe_source, read_documents
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.job import spread_over
from trapezia.eval.options import WindowProtocol
from trapezia.eval.results import fingerprint

WINDOWS_PER_BOOK = 10
LEAST_STRIDE = 10
TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Books:
    tokens: Sequence[np.ndarray]  # whole books in source order, with no BOS or EOS
    sizes: Sequence[np.ndarray]  # the bytes of the book's own text that each token stands for
    data: dict[str, Any]  # source, fingerprint
    name: str  # for messages

    def longest(self) -> int:
        return max(map(len, self.tokens), default=0)

    def window(self, book: int, start: int, length: int) -> "Window":
        span = slice(start, start + length)
        return Window(book, start, self.tokens[book][span], self.sizes[book][span])


@dataclass(frozen=True)
class Window:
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


def read_books(source: Source, tokenizer: Tokenizer) -> Books:
    texts = [document.text for document in read_documents(source)]
    tokens, sizes = [], []
    with console.progress("tokenising books", len(texts)) as progress:
        for ids, counts in encode_each(texts, tokenizer):
            tokens.append(np.array(ids))  # SentencePiece's is read-only, which torch minds
            sizes.append(counts)
            progress.advance()
    data = {"source": describe_source(source), "fingerprint": fingerprint(texts)}
    return Books(tokens, sizes, data, " ".join(map(str, source.locations)))


def encode_each(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each text's ids and their sizes in bytes. A few texts at a time, to bound the tokenizer's memory."""
    remaining = iter(texts)
    while some := list(islice(remaining, TEXTS_AT_ONCE)):
        yield from tokenizer.encode_with_bytes(some)


def select_windows(
    books: Books, protocol: WindowProtocol, limit: int | None = None
) -> dict[int, list[Window]]:
    """The protocol's windows by length, at most `limit` of each, for which the books take turns."""
    if protocol.name == "strided":
        windows = {length: strided_windows(books, length) for length in protocol.lengths}
    else:
        spans = probe_spans(books, max(protocol.lengths), protocol.books, protocol.seed)
        windows = {
            length: [books.window(span.book, span.start + span.length - length, length) for span in spans]
            for length in protocol.lengths
        }
    return {
        length: spread_over([list(own) for _, own in groupby(found, lambda window: window.book)], limit)
        for length, found in windows.items()
    }


def strided_windows(books: Books, length: int) -> list[Window]:
    if books.longest() <= length:
        raise _no_eligible_book(books, f"more than {length:,}")
    windows = []
    for book, tokens in enumerate(books.tokens):
        room = len(tokens) - length
        stride = max(LEAST_STRIDE, room // WINDOWS_PER_BOOK)
        windows += [books.window(book, start, length) for start in range(0, room, stride)]
    return windows


def probe_spans(books: Books, length: int, count: int, seed: int) -> list[Window]:
    eligible = [book for book, tokens in enumerate(books.tokens) if len(tokens) >= length]
    if not eligible:
        raise _no_eligible_book(books, f"at least {length:,}")
    if len(eligible) < count:
        console.warn(f"The probe draws {count} books, and only {len(eligible)} have {length:,} tokens.")
    random = np.random.default_rng(seed)
    spans = []
    for book in sorted(random.choice(eligible, min(count, len(eligible)), replace=False).tolist()):
        tokens = books.tokens[book]
        start = int(random.integers(len(tokens) - length + 1))
        spans.append(books.window(book, start, length))
    return spans


def _no_eligible_book(books: Books, needed: str) -> UserError:
    return UserError(
        f"No book in {books.name} is eligible: none has {needed} tokens, and the longest has "
        f"{books.longest():,}. Ask for shorter lengths, or give longer books."
    )
