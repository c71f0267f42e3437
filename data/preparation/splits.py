"""Choosing validation from all over every source, and training from what is left.

Nothing depends on how far past a budget the tokenising went, so parts and restarts change no byte.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from trapezia import console
from trapezia.data.checksums import read_blocks
from trapezia.data.preparation.joining import Span, merge_spans
from trapezia.data.preparation.passages import DIGEST, Passages, Scanner, TokenFile
from trapezia.data.preparation.plan import allow_changes
from trapezia.data.preparation.request import Request
from trapezia.errors import UserError
from trapezia.stopping import StopRequest

# A source's part of validation is at least so many passages, unless that would cut usual documents.
PASSAGES_WANTED, USUAL_PASSAGE, SHORTEST_PASSAGE = 8, 1024, 16
WHOLE_DOCUMENTS = 1 << 24  # a passage's length where validation is not spread
# Under a budget, a source is read to so many times its share, and a little more, to make up for copies.
MOST_OVERWORK, FREE_OVERWORK_TOKENS = 10, 1 << 20


class Supply(Protocol):
    """The tokens of one source."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float:
        """About how many tokens it has."""

    def obtain(self, tokens: float) -> Sequence[TokenFile]:
        """Its first files that are not empty, which hold at least so many tokens unless they are all."""


class Pick(NamedTuple):
    """A passage of the validation split."""

    digest: int
    file: TokenFile
    start: int
    end: int
    is_first: bool
    lacks_eos: bool


@dataclass
class Training:
    """What one source gives to the training split."""

    kept: list[tuple[TokenFile, list[Span]]] = field(default_factory=list)
    tokens: int = 0
    documents: int = 0
    duplicates: int = 0
    cut: float = math.inf  # where the budget ends, among the source's tokens


@dataclass(frozen=True)
class Splits:
    validation: list[Pick]
    training: list[Training]  # for each source
    windows: list[float]  # how many of each source's tokens validation was drawn from
    scanner: Scanner

    @property
    def validation_tokens(self) -> int:
        return sum(pick.end - pick.start + pick.lacks_eos for pick in self.validation)

    def counts(self) -> dict[str, int]:
        """Fields of the manifest."""
        return {
            "documents": sum(pick.is_first for pick in self.validation)
            + sum(each.documents for each in self.training),
            "tokens": self.validation_tokens + sum(each.tokens for each in self.training),
            "validation_tokens": self.validation_tokens,
            "validation_duplicates": sum(each.duplicates for each in self.training),
        }

    def validation_blocks(self, eos_id: int) -> Iterator[bytes]:
        dtype = self.scanner.dtype
        for pick in self.validation:
            yield from read_blocks(pick.file.path, pick.end * dtype.itemsize, pick.start * dtype.itemsize)
            if pick.lacks_eos:
                yield np.array(eos_id, dtype).tobytes()


def choose_splits(
    request: Request,
    sources: Sequence[Supply],
    out: Path,
    dtype: np.dtype,
    stop: StopRequest,
    *,
    from_start: bool = False,
    validation_file: TokenFile | None = None,
) -> Splits:
    """Validation is spread over the sources, or is their first documents, or is a file of its own."""

    def available(source: Supply, tokens: float) -> float:
        return min(tokens, sum(file.tokens for file in source.obtain(tokens)))

    windows = list(map(available, sources, _share_out(request.budget, sources, available)))
    if not (total := int(sum(windows))):
        allow_changes(out)
        raise UserError(f"{' '.join(request.source.locations)} holds no text: it is empty, blank or broken.")
    goal = 0 if validation_file else validation_goal(request, total)
    is_spread = goal > 0 and not from_start
    scanner = Scanner(
        out, dtype, _passage_length(goal // len(sources)) if is_spread else WHOLE_DOCUMENTS, stop
    )
    splitter = _Splitter(scanner, is_spread, needs_digests=goal > 0)
    if validation_file:
        splitter.hold_file(validation_file)
    for source, window, reach in zip(sources, windows, accumulate(windows), strict=True):
        owed = goal * reach / total - splitter.held_tokens
        splitter.hold(source, window, max(owed, goal >= SHORTEST_PASSAGE * len(sources)))
    # In the digests' order, any beginning of the split is a fair sample too.
    picks = sorted(splitter.picks, key=lambda pick: pick.digest) if is_spread else splitter.picks
    take: Callable[..., Training] = cache(splitter.take)
    shares = _share_out(request.max_tokens, sources, lambda source, tokens: take(source, tokens).tokens)
    training = list(map(take, sources, shares))
    _check_training(request, sources, training, out)
    return Splits(picks, training, windows, scanner)


def validation_goal(request: Request, available: int) -> int:
    goal = request.validation_goal(min(request.max_tokens or available, available))
    if goal >= available:
        raise UserError(
            f"--validation_tokens is {goal:,}, and the text has only {available:,} tokens, which leaves none "
            "for training. Lower it, or add text."
        )
    return goal


def shares_of(total: int, sources: Sequence[Supply]) -> list[int]:
    """Whole numbers in proportion to the sources' sizes."""
    if len(sources) == 1:
        return [total]
    reaches = list(accumulate((source.weight or 1 for source in sources), initial=0.0))
    return [end - start for start, end in pairwise(round(total * (reach / reaches[-1])) for reach in reaches)]


def warn_of_unread(name: str, read: int, files: int) -> None:
    if read < files:
        console.warn(
            f"--max_tokens leaves the last {files - read:,} of the {files:,} files of {name} unused."
        )


def _share_out(
    total: int | None, sources: Sequence[Supply], obtain: Callable[[Supply, float], float]
) -> list[float]:
    """How many tokens to ask of each source. One that lacks its share gives all, and others make it up."""
    short: dict[Supply, float] = {}
    while total is not None and (rest := [source for source in sources if source not in short]):
        shares = dict(zip(rest, shares_of(total - int(sum(short.values())), rest), strict=True))
        lacking = {source: got for source, share in shares.items() if (got := obtain(source, share)) < share}
        if not lacking:
            return [shares.get(source, math.inf) for source in sources]
        short |= lacking
    return [math.inf] * len(sources)


def _passage_length(share: int) -> int:
    return max(SHORTEST_PASSAGE, -(-share // min(max(share // USUAL_PASSAGE, 1), PASSAGES_WANTED)))


def _check_training(
    request: Request, sources: Sequence[Supply], training: Sequence[Training], out: Path
) -> None:
    if not (tokens := sum(each.tokens for each in training)):
        allow_changes(out)
        raise _all_copies(" ".join(request.source.locations))
    if tokens < (request.max_tokens or 0):
        console.warn(f"The source gives {tokens:,} training tokens, less than --max_tokens.")
    for source, own in zip(sources, training, strict=True):
        if not own.tokens:
            console.warn(f"{source.name} gives no training tokens.")


def _all_copies(name: str) -> UserError:
    return UserError(
        f"{name} is little but copies of its validation documents, which are left out of training. Add other "
        "text, or set --validation_tokens 0."
    )


@dataclass
class _Splitter:
    scanner: Scanner
    is_spread: bool
    needs_digests: bool
    picks: list[Pick] = field(default_factory=list)
    held_tokens: int = 0
    _digests: set[int] = field(default_factory=set)
    _starts: dict[Path, list[int]] = field(default_factory=dict)  # of the picks in each file

    def hold_file(self, file: TokenFile) -> None:
        self.scanner.scan([file])
        passages = self.scanner.passages(file)
        for number in range(len(passages.digests)):
            self._add(self._pick(file, passages, number))

    def hold(self, source: Supply, window: float, share: float) -> None:
        """Pick about `share` of the source's first `window` tokens, at even steps if validation is spread."""
        held = 0
        for file, offset, passages in self._walk(source, window if share > 0 else 0):
            number = 0
            while held < share:
                if self.is_spread:
                    point = math.ceil(held / share * window) - offset
                    number = max(number, int(passages.edges.searchsorted(point)))
                if number >= len(passages.digests) or offset + passages.edges[number] >= window:
                    break
                pick, number = self._pick(file, passages, number), number + 1
                size = pick.end - pick.start
                if self._is_fit(pick) and not self._is_all_of(source, held + size, window):
                    self._add(pick)
                    held += size
            if held >= share:
                return
        if share > 0 and window and not held:
            console.warn(f"{source.name} has too little text of its own to give any to validation.")

    def take(self, source: Supply, tokens: float) -> Training:
        """The source's first `tokens` that are neither in validation nor copies of it."""
        reach, step = tokens, 1
        while True:
            training = self._take_within(source, tokens, reach)
            if training.tokens >= tokens or sum(file.tokens for file in source.obtain(reach)) < reach:
                return training
            reach, step = reach + (tokens - training.tokens) * step, 2 * step
            if reach > MOST_OVERWORK * (tokens + self.held_tokens) + FREE_OVERWORK_TOKENS:
                raise _all_copies(source.name)

    def _take_within(self, source: Supply, tokens: float, reach: float) -> Training:
        training, held = Training(cut=math.inf if tokens else 0), np.array(list(self._digests), DIGEST)
        for file, offset, passages in self._walk(source, reach):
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

    def _walk(self, source: Supply, reach: float) -> Iterator[tuple[TokenFile, int, Passages]]:
        """The files that begin before `reach`, with their offsets. Each passage that does is complete."""
        files = source.obtain(reach)
        if self.needs_digests and files and files[-1].is_mid_document:
            files = source.obtain(reach + self.scanner.longest)
        offsets = accumulate((file.tokens for file in files), initial=0)
        reached = [(file, offset) for file, offset in zip(files, offsets, strict=False) if offset < reach]
        self.scanner.scan([file for file, _ in reached])
        return ((file, offset, self.scanner.passages(file)) for file, offset in reached)

    def _pick(self, file: TokenFile, passages: Passages, number: int) -> Pick:
        start, end = passages.edges[number : number + 2].tolist()
        is_first = number == 0 or bool(passages.is_last[number - 1])
        lacks_eos = self.is_spread and not passages.is_last[number]
        return Pick(int(passages.digests[number]), file, start, end, is_first, lacks_eos)

    def _is_fit(self, pick: Pick) -> bool:
        """A long document's last passage stays in training, which needs its EOS."""
        is_tail = not pick.is_first and not pick.lacks_eos
        return not self.is_spread or not (
            is_tail or pick.end - pick.start < 2 or pick.digest in self._digests
        )

    def _is_all_of(self, source: Supply, tokens: int, window: float) -> bool:
        return tokens >= window and sum(file.tokens for file in source.obtain(tokens + 1)) <= tokens

    def _add(self, pick: Pick) -> None:
        self.picks.append(pick)
        self._starts.setdefault(pick.file.path, []).append(pick.start)
        self._digests.add(pick.digest)
        self.held_tokens += pick.end - pick.start
