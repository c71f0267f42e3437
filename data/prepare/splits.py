"""Choose the validation split of a set of text from all over every source, and training from what is left.

The unit is the passage: a whole document, or a piece of a long one. A long document is cut at multiples of a
fixed length from its start, so a copy of it is cut in the same places. Each passage has a digest, by which
copies of validation passages are found and left out of training, without holding any tokens in memory.

Nothing depends on how far past a budget the tokenising went, so parts and restarts change no byte.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from trapezia import console
from trapezia.data.checksums import Checksums, read_blocks
from trapezia.data.digests import OnRead, read_in_threads
from trapezia.data.manifest import WORK
from trapezia.data.prepare.request import Request, allow_changes
from trapezia.data.prepare.shards import Span, merge_spans
from trapezia.errors import UserError
from trapezia.files import atomic_file
from trapezia.stopping import StopRequest

DIGEST = np.dtype("<u8")
# Each source gives PASSAGES_WANTED passages or more to validation, unless that would cut usual documents.
PASSAGES_WANTED, USUAL_PASSAGE, SHORTEST_PASSAGE = 8, 1024, 16
WHOLE_DOCUMENTS = 1 << 24  # the length of a passage where validation is not spread
# To make up for copies under a budget, a source is read to at most this multiple of its share, and a little.
MAX_OVERWORK, FREE_OVERWORK_TOKENS = 10, 1 << 20


# What the splits are chosen from


class TokenFile(ABC):
    """A file of token ids: a shard as far as it is made, or an adopted file."""

    path: Path
    tokens: int
    version: str  # changes when its tokens do
    ends_mid_document: bool = False

    @abstractmethod
    def make_end_finder(self) -> Callable[[int, np.ndarray], np.ndarray]:
        """Return a function from a block's position and ids to the positions at which its documents end."""

    @abstractmethod
    def accept(self, checksums: Checksums) -> None:
        """Take the file's checksums once it has been read, and raise if they are wrong."""


class TokenSource(Protocol):
    """The tokens of one of the source's locations."""

    @property
    def name(self) -> str: ...

    @property
    def estimated_tokens(self) -> float:
        """About how many tokens it has in all. A budget is shared in proportion to this."""

    def obtain(self, tokens: float) -> Sequence[TokenFile]:
        """Return its first files that are not empty: enough to hold `tokens`, or else all of them."""


# Passages


class Passages(NamedTuple):
    """The passages of one file."""

    edges: np.ndarray  # (passages + 1,) in tokens
    digests: np.ndarray  # (passages,)
    is_last: np.ndarray  # (passages,) true for the last of a document
    sha256: np.ndarray  # () of the file

    @property
    def is_first(self) -> np.ndarray:
        return np.append(True, self.is_last[:-1])


@dataclass(frozen=True)
class PassageScanner:
    """Finds the passages of files, and stores them, so that not even a restart reads a file again."""

    out: Path
    dtype: np.dtype
    longest: int  # the most tokens in a passage
    stop: StopRequest

    def scan(self, files: Sequence[TokenFile]) -> None:
        """Scan those of the files that have not been scanned yet."""
        if due := [file for file in files if not self._cache_path(file).is_file()]:
            size = sum(file.tokens for file in due) * self.dtype.itemsize
            read_in_threads(self._scan_file, due, "bytes searched for copies", size, self.stop.check)

    def read(self, file: TokenFile) -> Passages:
        """Return the passages of a file that has been scanned."""
        with np.load(self._cache_path(file)) as stored:
            return Passages(**stored)

    def _cache_path(self, file: TokenFile) -> Path:
        key = ascii((file.path, file.version, self.dtype.name, self.longest))
        return self.out / WORK / "passages" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"

    def _scan_file(self, file: TokenFile, on_read: OnRead) -> None:
        width, find_ends, checksums = self.dtype.itemsize, file.make_end_finder(), Checksums()
        edges, digests, is_last = array("q", [0]), bytearray(), bytearray()
        digest, position = hashlib.sha256(), 0
        for block in read_blocks(file.path, file.tokens * width):
            checksums.update(block)
            ids = np.frombuffer(block, self.dtype)
            limit = position + len(ids)
            for end in (*find_ends(position, ids).tolist(), file.tokens):
                while (edge := min(end, edges[-1] + self.longest)) <= limit and edge > edges[-1]:
                    digest.update(ids[max(0, edges[-1] - position) : edge - position].data)
                    digests += digest.digest()[: DIGEST.itemsize]
                    is_last.append(edge == end)
                    edges.append(edge)
                    digest = hashlib.sha256()
            digest.update(ids[max(0, edges[-1] - position) :].data)
            position = limit
            on_read(len(block))
        file.accept(checksums)
        is_last[-1] = not file.ends_mid_document
        found = Passages(
            np.array(edges),
            np.frombuffer(digests, DIGEST),
            np.frombuffer(is_last, bool),
            np.array(checksums.sha256),
        )
        with atomic_file(self._cache_path(file)) as draft, draft.open("wb") as stream:
            np.savez(stream, **found._asdict())


# The splits


class Pick(NamedTuple):
    """A passage of the validation split."""

    digest: int
    file: TokenFile
    start: int
    end: int
    is_first: bool  # of its document
    lacks_eos: bool  # It ends within a document, so it gets an EOS of its own.


@dataclass
class TrainingPart:
    """What one source gives to the training split."""

    kept: list[tuple[TokenFile, list[Span]]] = field(default_factory=list)
    tokens: int = 0
    documents: int = 0
    duplicates: int = 0
    cut: float = math.inf  # where the budget ends, among the source's tokens


@dataclass(frozen=True)
class Splits:
    """Which tokens go where."""

    validation: list[Pick]
    training: list[TrainingPart]  # for each source
    windows: list[float]  # how many of each source's tokens validation was drawn from
    scanner: PassageScanner

    @property
    def validation_tokens(self) -> int:
        return sum(pick.end - pick.start + pick.lacks_eos for pick in self.validation)

    def counts(self) -> dict[str, int]:
        """Return the counts that go into the manifest."""
        return {
            "documents": sum(pick.is_first for pick in self.validation)
            + sum(each.documents for each in self.training),
            "tokens": self.validation_tokens + sum(each.tokens for each in self.training),
            "validation_tokens": self.validation_tokens,
            "validation_duplicates": sum(each.duplicates for each in self.training),
        }

    def list_training_spans(self) -> list[tuple[TokenFile, list[Span]]]:
        """List each file that gives tokens to training, in order, with the spans of tokens that it gives."""
        return [(file, spans) for part in self.training for file, spans in part.kept if spans]

    def read_validation(self, eos_id: int) -> Iterator[bytes]:
        """Yield the bytes of the validation split."""
        dtype = self.scanner.dtype
        for pick in self.validation:
            yield from read_blocks(pick.file.path, pick.end * dtype.itemsize, pick.start * dtype.itemsize)
            if pick.lacks_eos:
                yield np.array(eos_id, dtype).tobytes()


def choose_splits(
    request: Request,
    sources: Sequence[TokenSource],
    out: Path,
    dtype: np.dtype,
    stop: StopRequest,
    *,
    from_start: bool = False,
    validation_file: TokenFile | None = None,
) -> Splits:
    """Choose both splits, obtaining as many tokens from each source as they need.

    Validation is spread evenly over the sources. With `from_start` it is their first whole documents instead,
    and with a `validation_file` it is that file.
    """

    def available(source: TokenSource, tokens: float) -> float:
        return min(tokens, sum(file.tokens for file in source.obtain(tokens)))

    # Validation is drawn from a window at the start of each source: all of it, or its share of the budget.
    windows = list(map(available, sources, _allot_tokens(request.budget, sources, available)))
    if not (total := int(sum(windows))):
        allow_changes(out)
        raise UserError(f"{request.source_name} holds no text: it is empty, blank or broken.")
    goal = 0 if validation_file else choose_validation_size(request, total)
    is_spread = goal > 0 and not from_start
    scanner = PassageScanner(
        out, dtype, _choose_passage_length(goal // len(sources)) if is_spread else WHOLE_DOCUMENTS, stop
    )
    splitter = _Splitter(scanner, is_spread, needs_digests=goal > 0)

    if validation_file:
        splitter.hold_out_file(validation_file)
    for source, window, reach in zip(sources, windows, accumulate(windows), strict=True):
        owed = goal * reach / total - splitter.held_tokens
        splitter.hold_out(source, window, max(owed, goal >= SHORTEST_PASSAGE * len(sources)))
    # In the digests' order, any beginning of the split is a fair sample too.
    picks = sorted(splitter.picks, key=lambda pick: pick.digest) if is_spread else splitter.picks

    take: Callable[..., TrainingPart] = cache(splitter.take_training)
    shares = _allot_tokens(request.max_tokens, sources, lambda source, tokens: take(source, tokens).tokens)
    training = list(map(take, sources, shares))
    _check_training(request, sources, training, out)
    return Splits(picks, training, windows, scanner)


def choose_validation_size(request: Request, available: int) -> int:
    """Return the number of tokens to hold out of those available, or refuse if that leaves none."""
    goal = request.validation_goal(min(request.max_tokens or available, available))
    if goal >= available:
        raise UserError(
            f"--validation_tokens is {goal:,}, and the text has only {available:,} tokens, which leaves none "
            "for training. Lower it, or add text."
        )
    return goal


def divide_by_size(total: int, sources: Sequence[TokenSource]) -> list[int]:
    """Divide `total` into whole numbers in proportion to the sources' sizes."""
    if len(sources) == 1:
        return [total]
    reaches = list(accumulate((source.estimated_tokens or 1 for source in sources), initial=0.0))
    return [end - start for start, end in pairwise(round(total * (reach / reaches[-1])) for reach in reaches)]


def warn_of_unread(name: str, read: int, files: int) -> None:
    if read < files:
        console.warn(
            f"--max_tokens leaves the last {files - read:,} of the {files:,} files of {name} unused."
        )


def _allot_tokens(
    total: int | None, sources: Sequence[TokenSource], obtain: Callable[[TokenSource, float], float]
) -> list[float]:
    """Decide how many tokens to ask of each source. If one lacks its share, the others make that up."""
    short: dict[TokenSource, float] = {}
    while total is not None and (rest := [source for source in sources if source not in short]):
        shares = dict(zip(rest, divide_by_size(total - int(sum(short.values())), rest), strict=True))
        lacking = {source: got for source, share in shares.items() if (got := obtain(source, share)) < share}
        if not lacking:
            return [shares.get(source, math.inf) for source in sources]
        short |= lacking
    return [math.inf] * len(sources)


def _choose_passage_length(share: int) -> int:
    return max(SHORTEST_PASSAGE, -(-share // min(max(share // USUAL_PASSAGE, 1), PASSAGES_WANTED)))


def _check_training(
    request: Request, sources: Sequence[TokenSource], training: Sequence[TrainingPart], out: Path
) -> None:
    if not (tokens := sum(each.tokens for each in training)):
        allow_changes(out)
        raise _explain_all_copies(request.source_name)
    if tokens < (request.max_tokens or 0):
        console.warn(f"The source gives {tokens:,} training tokens, less than --max_tokens.")
    for source, own in zip(sources, training, strict=True):
        if not own.tokens:
            console.warn(f"{source.name} gives no training tokens.")


def _explain_all_copies(name: str) -> UserError:
    return UserError(
        f"{name} is little but copies of its validation documents, which are left out of training. Add other "
        "text, or set --validation_tokens 0."
    )


@dataclass
class _Splitter:
    """Collects the validation passages first, and then takes training from around them."""

    scanner: PassageScanner
    is_spread: bool
    needs_digests: bool
    picks: list[Pick] = field(default_factory=list)
    held_tokens: int = 0
    _digests: set[int] = field(default_factory=set)
    _starts: dict[Path, list[int]] = field(default_factory=dict)  # of the picks in each file

    def hold_out_file(self, file: TokenFile) -> None:
        self.scanner.scan([file])
        passages = self.scanner.read(file)
        for number in range(len(passages.digests)):
            self._add(self._make_pick(file, passages, number))

    def hold_out(self, source: TokenSource, window: float, share: float) -> None:
        """Pick about `share` of the source's first `window` tokens, at even steps if validation is spread."""
        held = 0
        for file, offset, passages in self._scan_files(source, window if share > 0 else 0):
            number = 0
            while held < share:
                if self.is_spread:
                    point = math.ceil(held / share * window) - offset
                    number = max(number, int(passages.edges.searchsorted(point)))
                if number >= len(passages.digests) or offset + passages.edges[number] >= window:
                    break
                pick, number = self._make_pick(file, passages, number), number + 1
                size = pick.end - pick.start
                if self._is_eligible(pick) and not self._would_exhaust(source, held + size, window):
                    self._add(pick)
                    held += size
            if held >= share:
                return
        if share > 0 and window and not held:
            console.warn(f"{source.name} has too little text of its own to give any to validation.")

    def take_training(self, source: TokenSource, tokens: float) -> TrainingPart:
        """Take the source's first `tokens` that are neither in validation nor copies of it."""
        reach, step = tokens, 1
        while True:
            training = self._take_training_within(source, tokens, reach)
            if training.tokens >= tokens or sum(file.tokens for file in source.obtain(reach)) < reach:
                return training
            reach, step = reach + (tokens - training.tokens) * step, 2 * step
            if reach > MAX_OVERWORK * (tokens + self.held_tokens) + FREE_OVERWORK_TOKENS:
                raise _explain_all_copies(source.name)

    def _take_training_within(self, source: TokenSource, tokens: float, reach: float) -> TrainingPart:
        """Take up to `tokens` for training, from the passages that begin before position `reach`."""
        training, held = TrainingPart(cut=math.inf if tokens else 0), np.array(list(self._digests), DIGEST)
        for file, offset, passages in self._scan_files(source, reach):
            starts, sizes = passages.edges[:-1], np.diff(passages.edges)
            is_held = np.isin(passages.digests, held)
            kept_sizes = sizes * ~is_held
            room = tokens - training.tokens - (kept_sizes.cumsum() - kept_sizes)
            is_reached = (room > 0) & (offset + starts < reach)
            is_kept = is_reached & ~is_held
            ends = starts[is_kept] + np.minimum(sizes, room)[is_kept].astype(np.int64)
            training.kept.append((file, merge_spans(starts[is_kept], ends)))
            training.tokens += int((ends - starts[is_kept]).sum())
            training.documents += int((is_kept & passages.is_first).sum())
            picked = self._starts.get(file.path, [])
            training.duplicates += int((is_reached & is_held & ~np.isin(starts, picked)).sum())
            if training.tokens >= tokens:
                training.cut = offset + int(ends[-1])
                break
        return training

    def _scan_files(self, source: TokenSource, reach: float) -> Iterator[tuple[TokenFile, int, Passages]]:
        """Yield the files that begin before `reach`, with their offsets and passages.

        Enough is obtained that every passage which begins before `reach` is complete.
        """
        files = source.obtain(reach)
        if self.needs_digests and files and files[-1].ends_mid_document:
            files = source.obtain(reach + self.scanner.longest)
        offsets = accumulate((file.tokens for file in files), initial=0)
        reached = [(file, offset) for file, offset in zip(files, offsets, strict=False) if offset < reach]
        self.scanner.scan([file for file, _ in reached])
        return ((file, offset, self.scanner.read(file)) for file, offset in reached)

    def _make_pick(self, file: TokenFile, passages: Passages, number: int) -> Pick:
        start, end = passages.edges[number : number + 2].tolist()
        is_first = number == 0 or bool(passages.is_last[number - 1])
        lacks_eos = self.is_spread and not passages.is_last[number]
        return Pick(int(passages.digests[number]), file, start, end, is_first, lacks_eos)

    def _is_eligible(self, pick: Pick) -> bool:
        """Pass over copies, single tokens, and a long document's last passage, whose EOS training needs."""
        is_tail = not pick.is_first and not pick.lacks_eos
        return not self.is_spread or not (
            is_tail or pick.end - pick.start < 2 or pick.digest in self._digests
        )

    def _would_exhaust(self, source: TokenSource, tokens: int, window: float) -> bool:
        """Say whether holding out `tokens` would leave nothing of the source for training."""
        return tokens >= window and sum(file.tokens for file in source.obtain(tokens + 1)) <= tokens

    def _add(self, pick: Pick) -> None:
        self.picks.append(pick)
        self._starts.setdefault(pick.file.path, []).append(pick.start)
        self._digests.add(pick.digest)
        self.held_tokens += pick.end - pick.start
