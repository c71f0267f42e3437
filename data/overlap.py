"""Search a set's training tokens for copies of documents that should be held out.

A short document must be a whole document there. A longer one is known by passages from all along it, so it is
also found within a larger document, in chunks, or under another heading.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trapezia import console
from trapezia.data.dataset import Dataset
from trapezia.data.digests import cache_folder
from trapezia.data.tokenizer import Tokenizer
from trapezia.files import write_text
from trapezia.ranks import current_ranks

WINDOW = 128  # So many tokens in a row do not recur by chance.
EDGE = 8  # At a cut, so many tokens depend on what lies beyond it.
PASSAGE = 2 * WINDOW - 1  # holds one of the training stream's windows, wherever it begins
FEWEST_PASSAGES, MOST_PASSAGES = 3, 5
SHARE_FOUND = 0.75  # A document counts as trained on if more than this share of its passages is found.
EXCERPT_CHARACTERS = 2400  # A long document is tokenised only around its passages.
FEWEST_TOKENS = 16  # A shorter document is a phrase, which any text may share.
BLOCK_TOKENS = 1 << 22  # read at once
SECTION_TOKENS = 1 << 28  # searched by one rank, and cached as one
PROGRESS_TITLE = "looking for held-out text in the training tokens"
# The hash of a window is its dot product with these numbers, modulo 2**64.
_WEIGHTS = np.random.default_rng(0).integers(1 << 63, size=WINDOW)


class Excerpt(NamedTuple):
    """What is looked for: a short document, or `PASSAGE` tokens of a long one."""

    document: int
    tokens: np.ndarray  # (length,) int64
    is_whole: bool


def find_documents(texts: Iterable[str], dataset: Dataset) -> dict[int, str]:
    """Find the texts that the training split holds, and give their first words by their positions."""
    tokenizer, beginnings, excerpts = dataset.tokenizer(), [], []
    for number, text in enumerate(texts):
        beginnings.append(text.strip()[:40])
        excerpts += _cut_text(number, text, tokenizer)
    search, total = ExcerptSearch(excerpts), dataset.tokens("train")
    with console.progress(PROGRESS_TITLE, total) as progress:
        found = search.scan(dataset, range(total), progress.advance)
    return {number: beginnings[number] for number in search.list_documents(found)}


class ValidationCopies:
    """Finds the documents in a set's first `tokens` of validation that other sets train on.

    Each rank searches its share of the other sets' sections. What it finds in each is cached under the sets'
    fingerprints, so the training tokens are read once, and not at each start.
    """

    def __init__(self, dataset: Dataset, tokens: int, others: Sequence[Dataset]) -> None:
        ids = dataset.read("validation", 0, dataset.tokens("validation"))
        self._length = min(tokens + 1, len(ids))
        starts = np.append(0, np.flatnonzero(ids == dataset.eos_id) + 1)
        count = int(np.count_nonzero(starts < self._length))
        self._edges = np.append(starts, len(ids))[: count + 1]
        is_text = ~np.isin(ids, _list_marks(dataset))
        excerpts = []
        for number, span in enumerate(map(slice, self._edges[:-1], self._edges[1:])):
            excerpts += _cut_tokens(number, ids[span][is_text[span]])
        self._search = ExcerptSearch(excerpts)
        self._key = f"{dataset.fingerprint} {count} {len(excerpts)} {WINDOW}"

        ranks = current_ranks()
        sections = [
            (other, range(start, min(start + SECTION_TOKENS, other.tokens("train"))))
            for other in others
            for start in range(0, other.tokens("train"), SECTION_TOKENS)
        ][ranks.rank :: ranks.world_size]
        with console.progress(PROGRESS_TITLE, sum(len(span) for _, span in sections)) as progress:
            # The numbers of the excerpts that this rank found.
            self.found = [n for each in sections for n in self._scan_section(*each, progress.advance)]

    def mark_tokens(self, found_by_rank: Iterable[Sequence[int]]) -> np.ndarray:
        """Given every rank's `found`, return a (tokens + 1,) mask that is true within the copies."""
        is_copy = np.zeros(self._length, bool)
        for number in self._search.list_documents(n for found in found_by_rank for n in found):
            is_copy[self._edges[number] : self._edges[number + 1]] = True
        return is_copy

    def _scan_section(self, other: Dataset, span: range, advance: Callable[[int], None]) -> list[int]:
        name = hashlib.sha256(f"{self._key} {other.fingerprint} {span}".encode()).hexdigest()[:32]
        path = cache_folder() / "validation-copies" / f"{name}.json"
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        found = self._search.scan(other, span, advance)
        with suppress(OSError):
            write_text(path, json.dumps(found))
        return found


class ExcerptSearch:
    """Looks for many excerpts in one reading of the training tokens."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self._excerpts = excerpts

    def scan(self, dataset: Dataset, span: range, advance: Callable[[int], None]) -> list[int]:
        """List the excerpts that a span of the training split holds. It starts at a multiple of `WINDOW`."""
        hashes = np.unique(np.concatenate([np.zeros(1, np.int64), *self._window_hashes.values()]))
        seen, copies = np.zeros(len(hashes), bool), set()
        whole = [excerpt.tokens for excerpt in self._excerpts if excerpt.is_whole]
        sums = np.array([tokens.sum() * BLOCK_TOKENS + len(tokens) for tokens in whole], np.int64)
        total, overlap = dataset.tokens("train"), max(map(len, whole), default=0) + 1
        for start in span[::BLOCK_TOKENS]:
            count = min(BLOCK_TOKENS, span.stop - start)
            block = dataset.read("train", start, min(count + overlap, total - start))
            windows = block[: count - count % WINDOW].reshape(-1, WINDOW) @ _WEIGHTS
            nearest = np.searchsorted(hashes, windows).clip(max=len(hashes) - 1)
            seen[nearest[hashes[nearest] == windows]] = True
            if whole:  # A document's length and token sum pick the few that are worth comparing.
                edges = np.flatnonzero(np.isin(block, _list_marks(dataset)))
                edges = edges if start else np.append(-1, edges)
                before = np.append(0, block.cumsum())
                first, last = edges[:-1] + 1, edges[1:]
                alike = np.isin((before[last] - before[first]) * BLOCK_TOKENS + last - first, sums)
                documents = map(slice, first[alike], last[alike])
                copies |= self._whole.keys() & {block[document].tobytes() for document in documents}
            advance(count)
        passages = (n for n, own in self._window_hashes.items() if seen[np.searchsorted(hashes, own)].any())
        return sorted([*passages, *(number for copy in copies for number in self._whole[copy])])

    def list_documents(self, found: Iterable[int]) -> list[int]:
        """List the documents that count as trained on, given the numbers of the excerpts that were found."""
        owners = np.array([excerpt.document for excerpt in self._excerpts], np.int64)
        is_found = np.isin(np.arange(len(owners)), list(found))
        return np.flatnonzero(np.bincount(owners, is_found) > SHARE_FOUND * np.bincount(owners)).tolist()

    @cached_property
    def _window_hashes(self) -> dict[int, np.ndarray]:
        """The (WINDOW,) hashes of each passage's windows, by the excerpt's number."""
        return {
            number: sliding_window_view(excerpt.tokens, WINDOW) @ _WEIGHTS
            for number, excerpt in enumerate(self._excerpts)
            if not excerpt.is_whole
        }

    @cached_property
    def _whole(self) -> dict[bytes, list[int]]:
        """The numbers of the excerpts that are whole documents, by their tokens."""
        numbers: dict[bytes, list[int]] = {}
        for number, excerpt in enumerate(self._excerpts):
            if excerpt.is_whole:
                numbers.setdefault(excerpt.tokens.tobytes(), []).append(number)
        return numbers


def _cut_text(document: int, text: str, tokenizer: Tokenizer) -> list[Excerpt]:
    if len(text) > MOST_PASSAGES * EXCERPT_CHARACTERS:
        room = len(text) - EXCERPT_CHARACTERS
        starts = [room * (2 * index + 1) // (2 * MOST_PASSAGES) for index in range(MOST_PASSAGES)]
        encoded = tokenizer.encode_batch([text[start : start + EXCERPT_CHARACTERS] for start in starts])
        parts = [np.array(ids[EDGE:-EDGE], np.int64) for ids in encoded]
        if min(map(len, parts)) >= PASSAGE:
            return _take_middles(document, parts)
    return _cut_tokens(document, np.array(tokenizer.encode(text), np.int64))


def _cut_tokens(document: int, tokens: np.ndarray) -> list[Excerpt]:
    """Cut evenly spread passages from a document that is long enough, or else take it whole."""
    if (count := min(MOST_PASSAGES, len(tokens[EDGE:-EDGE]) // PASSAGE)) >= FEWEST_PASSAGES:
        return _take_middles(document, np.array_split(tokens[EDGE:-EDGE], count))
    return [Excerpt(document, tokens, is_whole=True)] if len(tokens) >= FEWEST_TOKENS else []


def _take_middles(document: int, parts: Iterable[np.ndarray]) -> list[Excerpt]:
    return [Excerpt(document, part[(len(part) - PASSAGE) // 2 :][:PASSAGE], is_whole=False) for part in parts]


def _list_marks(dataset: Dataset) -> list[int]:
    return [mark for mark in (dataset.eos_id, dataset.manifest.bos_id) if mark is not None]
