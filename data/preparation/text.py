"""Preparing text: tokenise what the splits need, and join the shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import numpy as np

from trapezia.data.checksums import Checksums
from trapezia.data.identity import identify_files, read_identity, write_identity
from trapezia.data.manifest import TOKEN_TYPES, WORK, Shard, token_type
from trapezia.data.preparation.filling import Filler
from trapezia.data.preparation.joining import Edit, Join, begin_join, read_join, rewrite_shards
from trapezia.data.preparation.passages import TokenFile
from trapezia.data.preparation.plan import ShardPlan, plan_shards
from trapezia.data.preparation.progress import Kind, ShardProgress, read_ledger, read_progress
from trapezia.data.preparation.request import Contents
from trapezia.data.preparation.splits import Splits, choose_splits, shares_of, warn_of_unread
from trapezia.data.sources import FileGroup, flatten_groups, is_papers_corpus
from trapezia.errors import UserError
from trapezia.lock import LOCK_NAME, lock_folder

PART_MARGIN = 1.05


class ShardFile(TokenFile):
    def __init__(self, shard: ShardPlan, progress: ShardProgress) -> None:
        self.shard, self.progress = shard, progress
        self.path, self.tokens, self.version = shard.path, progress.tokens, progress.sha256
        if not progress.is_complete and progress.records:
            self.is_mid_document = bool(self.ledger()["kind"][-1] == Kind.CONTINUED)

    def ledger(self) -> np.ndarray:
        return read_ledger(self.shard, self.progress.records)

    def document_ends(self) -> Callable[[int, np.ndarray], np.ndarray]:
        rows = self.ledger()
        ends = rows["tokens"].cumsum(dtype=np.int64)[rows["kind"] == Kind.END]
        return lambda at, ids: ends[slice(*ends.searchsorted([at, at + len(ids)], side="right"))]

    def accept(self, checksums: Checksums) -> None:
        if checksums.sha256 != self.progress.sha256:
            raise UserError(f"{self.path} was altered since it was saved. Delete it, and run this again.")


@dataclass(frozen=True, eq=False)
class TextSupply:
    """One source, which is tokenised as far as it is asked for."""

    filler: Filler
    group: FileGroup
    shards: Sequence[ShardPlan]

    @property
    def name(self) -> str:
        return self.group.name

    @cached_property
    def weight(self) -> float:
        return self.filler.weigh(self.group.files)

    def obtain(self, tokens: float) -> list[ShardFile]:
        self.filler.fill(self.shards, tokens)
        return [file for file, _ in self.before(tokens) if file.tokens]

    def before(self, tokens: float) -> Iterator[tuple[ShardFile, int]]:
        """The shards that begin within so many tokens, each with its offset."""
        offset = 0
        for shard in self.shards:
            if offset >= tokens:
                return
            file = ShardFile(shard, read_progress(shard))
            yield file, offset
            offset += file.tokens


def fill_part(
    filler: Filler, groups: Sequence[FileGroup], out: Path, index: int, count: int
) -> list[ShardPlan]:
    """Tokenise every `count`-th shard, up to this part's share of any budget. Gives those shards."""
    sources, budget = _supplies(filler, groups, out), filler.request.budget
    own = [[shard for shard in source.shards if shard.index % count == index] for source in sources]
    every_own = [shard for shards in own for shard in shards]
    filler.check_sources(every_own)
    goals = _check_disk(filler, sources, PART_MARGIN)  # The parts fill one disk, margins included.
    if budget is None:
        filler.fill(every_own, math.inf)
        return every_own
    for source, shards, goal in zip(sources, own, goals, strict=True):
        # Staging stops where the budget does, and a part's turn may come after that.
        at_hand = list(takewhile(lambda shard: all(file.is_available() for file in shard.files), shards))
        filler.fill(at_hand, math.ceil(goal / min(count, len(source.shards))))
    return every_own


def finish_text(filler: Filler, groups: Sequence[FileGroup], out: Path) -> Contents:
    join = read_join(out) or _begin_join(filler, groups, out)
    shards = tuple(Shard(**shard) for shard in rewrite_shards(out, join, filler.stop))
    return Contents(join.counts, shards=shards)


def _supplies(filler: Filler, groups: Sequence[FileGroup], out: Path) -> list[TextSupply]:
    plans = plan_shards(groups, filler.request.token_settings(filler.tokenizer), out)
    return [TextSupply(filler, group, shards) for group, shards in zip(groups, plans, strict=True)]


def _check_disk(filler: Filler, sources: Sequence[TextSupply], margin: float = 1) -> list[float]:
    """Gives the tokens that each source is expected to need."""
    budget = filler.request.budget
    goals = [margin * share for share in shares_of(budget, sources)] if budget else [math.inf] * len(sources)
    filler.check_disk([(source.shards, goal) for source, goal in zip(sources, goals, strict=True)])
    return goals


def _begin_join(filler: Filler, groups: Sequence[FileGroup], out: Path) -> Join:
    request, tokenizer, sources = filler.request, filler.tokenizer, _supplies(filler, groups, out)
    every_shard = [shard for source in sources for shard in source.shards]
    filler.check_sources(every_shard)
    _check_disk(filler, sources)
    if request.budget is None:
        filler.fill(every_shard, math.inf)  # All sources at once keep every core busy.
    dtype = token_type(tokenizer.vocab_size)
    from_start = is_papers_corpus(request.source)
    splits = choose_splits(request, sources, out, TOKEN_TYPES[dtype], filler.stop, from_start=from_start)
    with ExitStack() as locks:
        for lock in (out / WORK).glob(f"*/{LOCK_NAME}"):  # refuses while a part is still at work
            locks.enter_context(lock_folder(lock.parent))
        write_identity(out, identify_files(flatten_groups(groups), _digests_read(sources, splits)))
        counts = {"dtype": dtype, **splits.counts(), **_count_skipped(sources, splits)}
        assert tokenizer.eos_id is not None
        join = Join(request.settings(tokenizer), _edits(splits), counts)
        return begin_join(out, join, splits.validation_blocks(tokenizer.eos_id))


def _edits(splits: Splits) -> list[Edit]:
    edits: list[Edit] = []
    width = splits.scanner.dtype.itemsize
    for file, spans in (kept for training in splits.training for kept in training.kept):
        if spans:
            tokens = sum(end - start for start, end in spans) + (0 if edits else splits.validation_tokens)
            kept = [(start * width, end * width) for start, end in spans]
            edits.append(Edit(file.path.name, file.tokens * width, file.version, kept, {"tokens": tokens}))
    return edits


def _digests_read(sources: Sequence[TextSupply], splits: Splits) -> dict[str, str]:
    """Of the source files that the splits depend on. Says which the budget leaves unread."""
    digests: dict[str, str] = {}
    for source, training, window in zip(sources, splits.training, splits.windows, strict=True):
        shards = [file.shard for file, _ in source.before(max(training.cut, window))]
        for shard in shards:
            digests |= read_identity(shard.work) or {}
        warn_of_unread(source.name, sum(len(shard.files) for shard in shards), len(source.group.files))
    return digests


def _count_skipped(sources: Sequence[TextSupply], splits: Splits) -> dict[str, int]:
    """Among the records that begin before each source's cut."""
    kinds = np.zeros(len(Kind), np.int64)
    for source, training in zip(sources, splits.training, strict=True):
        for file, offset in source.before(training.cut):
            rows = file.ledger()
            starts = offset + rows["tokens"].cumsum(dtype=np.int64) - rows["tokens"]
            kinds += np.bincount(rows["kind"][starts < training.cut], minlength=len(Kind))
    return {"skipped_blank": int(kinds[Kind.BLANK]), "skipped_bad": int(kinds[Kind.BAD])}
