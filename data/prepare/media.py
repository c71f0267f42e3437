"""Prepare media documents: survey every record and file, encode the clips, and join the shards.

The lists of documents are streamed, and never held in memory. What is held is a few digests for each record.
"""

import hashlib
import shutil
from array import array
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trapezia import console
from trapezia.data.checksums import read_blocks
from trapezia.data.digests import describe_change
from trapezia.data.formats import BadRecord
from trapezia.data.identity import identify_media, read_identity, write_identity
from trapezia.data.manifest import WORK, Manifest, MediaShard
from trapezia.data.media.clips import Clip, Codec
from trapezia.data.media.documents import Entry, read_media_documents
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.records import INDEX, INDEX_ROW, Layout, Records, shard_name
from trapezia.data.media.writing import finish_dataset
from trapezia.data.prepare.pipeline import DecoderCrash, Decoding, SourceEncoder, Task, Worker, fill_shards
from trapezia.data.prepare.request import (
    Request,
    allow_changes,
    are_changes_allowed,
    explain_change,
    fingerprint_files,
)
from trapezia.data.prepare.shards import (
    Chunk,
    Join,
    RecordKind,
    ShardEdit,
    ShardPlan,
    begin_join,
    choose_shard_size,
    explain_altered_shard,
    is_stale,
    merge_spans,
    read_join,
    read_ledger,
    read_progress,
    rewrite_shards,
)
from trapezia.data.prepare.splits import choose_validation_size
from trapezia.data.readers import Reader
from trapezia.data.sources import FileGroup, Source, SourceFile, flatten_groups
from trapezia.errors import MachineFault, UserError, is_transient
from trapezia.files import atomic_file
from trapezia.lock import LOCK_NAME, lock_folder
from trapezia.stopping import StopRequest

LEDGER_ROW = np.dtype([*INDEX_ROW.descr, ("kind", "u1")])
# The rough cost of each type of part. It ignores the files, so that fixing one moves no shard boundary.
PART_COSTS = {"image": 16, "audio": 64, "video": 256}
MIN_SHARD_COST, MAX_SHARD_COST = 1 << 8, 1 << 20
CLIPS_CACHED = 8  # Neighbouring documents often ask about the same clip.
PROBLEMS_SHOWN = 5
DIGEST_BYTES = 8

Record = Entry | BadRecord


class MediaEncoder(SourceEncoder):
    """Encodes documents of text and clips, always in worker processes, since a file may crash the decoder."""

    # Planning

    def claim_folder(self) -> None:
        assert self.request.media is not None
        encoder = Encoder(self.request.media)  # refuses a recipe that cannot be used, before any file is made
        layout = Layout(self.request.media.pairs, encoder.picture_features, encoder.sound_features)
        self.codec = Codec(self.request.media, layout, self.tokenizer.vocab_size)
        self.crashed_files: set[Path] = set()
        self._may_change = are_changes_allowed(self.out)  # Storing a new plan forgets it.
        super().claim_folder()

    def plan(self) -> list[ShardPlan]:
        """Look at every record and file, and refuse all that can be refused without decoding."""
        source = self.request.source
        digests = identify_media(source, flatten_groups(self._groups), self.stop.check)
        self._survey = survey = survey_records(source, self._groups, digests, self.stop)
        if survey.problems and not self.request.skip_bad:
            allow_changes(self.out)
            rest = survey.problem_count - len(survey.problems)
            more = f"{rest:,} more are like these. " if rest else ""
            advice = f"{more}Fix {'them' if survey.problem_count > 1 else 'it'}, or add --skip_bad."
            raise UserError("\n".join([*(f"{problem}." for problem in survey.problems), advice]))

        limit = choose_shard_size(sum(survey.costs), MIN_SHARD_COST, MAX_SHARD_COST)
        ends, cost = [], 0
        for number, added in enumerate(survey.costs, 1):
            if (cost := cost + added) >= limit or number == len(survey.costs):
                ends.append(number)
                cost = 0
        settings, self._shards = self.get_key_settings(), []
        for index, records in enumerate(map(range, [0, *ends], ends)):
            listed, contents = survey.get_digests(records)
            key = f"{_digest((settings, listed)).hex()}-{_digest(contents).hex()}"
            self._shards.append(plan_media_shard(self.out, index, key, records))
        self._check_sources_unchanged()
        self._warn_of_full_disk()
        return self._shards

    def encode_shards(self, shards: Sequence[ShardPlan], parts: int | None) -> None:
        while True:
            try:
                return fill_shards(self, shards)
            except DecoderCrash as crash:
                allow_changes(self.out)
                if not self.request.skip_bad or crash.path in self.crashed_files:
                    raise
                self.crashed_files.add(crash.path)

    def load_inputs(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Read the lists again, one shard at a time."""
        source, position = self.request.source, 0
        stream = read_media_documents(
            flatten_groups(self._groups), source.text_field, Reader(source.encoding)
        )
        for task in tasks:
            numbers = task.shard.records
            records = list(islice(stream, numbers.start - position, numbers.stop - position))
            position = numbers.stop
            if b"".join(map(_digest_record, records)) != self._survey.get_digests(numbers)[0]:
                raise UserError(
                    f"{self.request.source_name} changed while it was read.", "Undo that, and run this again."
                )
            yield replace(task, inputs=records)

    def _check_sources_unchanged(self) -> None:
        """Refuse to continue a shard whose records or clips changed. After bad input it is made again."""
        before, now = read_identity(self.out / WORK), self._survey.file_digests
        change = before and describe_change(before, now)
        if change and not self._may_change and any(map(is_stale, self._shards)):
            raise explain_change(self.out, change)
        if before != now:
            write_identity(self.out / WORK, now)

    def _warn_of_full_disk(self) -> None:
        """Warn, and do not refuse, since short clips and small images take less than their budgets."""
        recipe, layout, parts = self.codec.recipe, self.codec.layout, self._survey.part_counts
        image = recipe.picture_tokens * (layout.state.itemsize + 4 * layout.picture_features)
        audio = recipe.sound_tokens * (layout.state.itemsize + 4 * layout.sound_features)
        most = image * (parts["image"] + parts["video"]) + audio * (parts["audio"] + parts["video"])
        most -= sum(read_progress(shard).size for shard in self._shards)
        if most > (free := shutil.disk_usage(self.out).free):
            console.warn(
                f"The set may need {most / 1e6:,.0f} MB, and {self.out} has {free / 1e6:,.0f} MB free."
            )

    # Encoding

    def encode(self, task: Task, start: int, worker: Worker) -> Generator[Chunk, None, None]:
        with use_one_thread():
            for record in task.inputs[start:]:
                try:
                    encoded = self._encode_record(record, worker)
                except UserError as error:
                    if is_transient(error):
                        raise
                    if not self.request.skip_bad:
                        allow_changes(self.out)
                        raise UserError(f"{error}\nFix it, or add --skip_bad.") from error
                    console.warn(f"Skipped {error}")
                    encoded = RecordKind.BAD
                yield make_chunk(encoded)

    def _encode_record(self, record: Record, worker: Worker) -> Records | RecordKind:
        if isinstance(record, BadRecord):
            raise UserError(f"{record.cause}.")
        if not record.parts:
            return RecordKind.BLANK
        document: list[np.ndarray | Clip] = [np.array([self.tokenizer.bos_id])] if self.request.bos else []
        for part in record.parts:
            if isinstance(part, MediaPart):
                document.append(self._encode_clip(part, record.where, worker))
            else:
                document.append(np.array(self.tokenizer.encode(part)))
        document.append(np.array([self.tokenizer.eos_id]))
        # Without its folder, so that the set's fingerprint does not depend on where the source lay.
        return self.codec.encode(document, Path(record.where).name, record.fields)

    def _encode_clip(self, part: MediaPart, where: str, worker: Worker) -> Clip:
        if part.path in self.crashed_files:
            raise UserError(f"{where}: {part.path} crashed the decoder.")
        encode = self._cached_encode  # A crash while the models load is not this file's.
        worker.report(Decoding(where, part.path))
        try:
            part.check_file()
            return encode(part, worker.check)
        except UserError as error:
            raise type(error)(f"{where}: {error}") from error
        finally:
            worker.report(Decoding())

    @cached_property
    def _cached_encode(self) -> Callable[[MediaPart, Callable[[], None]], Clip]:
        try:
            return lru_cache(CLIPS_CACHED)(Encoder(self.codec.recipe).encode)
        except UserError as error:
            raise MachineFault(str(error)) from error  # It is no fault of a record, and must not be skipped.

    # Finishing

    def finish(self) -> None:
        join = read_join(self.out) or self._begin_join()
        shards = [MediaShard(**shard) for shard in rewrite_shards(self.out, join, self.stop)]
        origin = {
            "settings": join.settings,
            "files_fingerprint": fingerprint_files(flatten_groups(self._groups)) + self._survey.fingerprint,
            "tokenizer": self.request.tokenizer,
            "bos_id": self.tokenizer.bos_id if self.request.bos else None,
            **join.counts,
        }
        index = np.frombuffer((self.out / WORK / INDEX).read_bytes(), INDEX_ROW)
        validation_documents = origin.pop("validation_documents")
        finish_dataset(self.out, shards, index, self.codec, self.tokenizer, validation_documents, origin)

    def _begin_join(self) -> Join:
        """Move validation to the start of the first shard, and drop its copies from training."""
        shards, index, kinds = collect_shards(self._shards)
        name, out = self.request.source_name, self.out
        if not len(index):
            allow_changes(out)
            raise UserError(f"{name} holds no document that can be read.")
        if not (index["pictures"].any() or index["sounds"].any()):
            console.warn(f"No document of {name} holds any media.")
        held, is_kept = split_documents(self.request, self._survey, kinds == RecordKind.END, index["tokens"])

        # For each document: its size in bytes, its shard, and where it starts there.
        sizes = self.codec.layout.record_sizes(index)
        owners = np.repeat(np.arange(len(shards)), [shard.documents for shard in shards])
        starts = sizes.cumsum() - sizes - np.cumsum([0, *(shard.size for shard in shards)])[owners]
        edits, first = [], 0
        for shard in shards:
            own = first + np.flatnonzero(is_kept[first : first + shard.documents])
            stored = own if first else np.append(held, own)
            if len(stored):
                tokens, size = int(index["tokens"][stored].sum()), int(sizes[stored].sum())
                counts = {"tokens": tokens, "documents": len(stored), "size": size}
                kept = merge_spans(starts[own], starts[own] + sizes[own])
                edits.append(ShardEdit(shard.path, shard.size, shard.sha256, kept, counts))
            first += shard.documents

        with atomic_file(out / WORK / INDEX) as draft:
            draft.write_bytes(index[held].tobytes() + index[is_kept].tobytes())
        write_identity(out, self._survey.file_digests)
        counts = {
            "validation_documents": len(held),
            "validation_duplicates": int((~is_kept).sum()) - len(held),
            "skipped_blank": int((kinds == RecordKind.BLANK).sum()),
            "skipped_bad": int((kinds == RecordKind.BAD).sum()),
        }
        validation = (
            block
            for at in held
            for block in read_blocks(out / shards[owners[at]].path, starts[at] + sizes[at], starts[at])
        )
        return begin_join(out, Join(self.request.settings(self.tokenizer), edits, counts), validation)


# Shards of media documents, which compression writes too


def plan_media_shard(out: Path, index: int, key: str, records: range) -> ShardPlan:
    return ShardPlan(out / shard_name(index), index, key, LEDGER_ROW, records=records)


def make_chunk(record: Records | RecordKind) -> Chunk:
    """Make the chunk for one document, or for a record that gave none. The ledger holds its index row."""
    if isinstance(record, RecordKind):
        content, row = b"", (*[0] * len(INDEX_ROW.descr), record)
    else:
        content, row = record.to_bytes(), (*record.index_row(), RecordKind.END)
    return Chunk(np.frombuffer(content, np.uint8), np.array([row], LEDGER_ROW))


def collect_shards(plans: Sequence[ShardPlan]) -> tuple[list[MediaShard], np.ndarray, np.ndarray]:
    """Return the shards that hold documents, their (documents,) index, and each record's (records,) kind."""
    shards, ledgers = [], [np.empty(0, LEDGER_ROW)]
    for plan in plans:
        with ExitStack() as lock:
            if (plan.work / LOCK_NAME).exists():  # refuses while a part is still at work
                lock.enter_context(lock_folder(plan.work))
            progress = read_progress(plan)
            if not progress.is_complete or plan.path.stat().st_size != progress.size:
                raise explain_altered_shard(plan.path)
            ledgers.append(read_ledger(plan, progress.records))
        if documents := int(np.count_nonzero(ledgers[-1]["kind"] == RecordKind.END)):
            shards.append(
                MediaShard(plan.path.name, progress.tokens, progress.sha256, documents, progress.size)
            )
    rows = np.concatenate(ledgers)
    index = rows[rows["kind"] == RecordKind.END][list(INDEX_ROW.names or ())].astype(INDEX_ROW)
    return shards, index, rows["kind"]


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Make torch take its sums in one order, so that the bytes do not depend on the machine's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


# The survey


@dataclass
class Survey:
    """What a look at every record and every media file found, with nothing decoded."""

    file_digests: Mapping[str, str]  # of the lists and the clips
    # For each record:
    sources: array = field(default_factory=lambda: array("I"))  # which of the source's locations lists it
    costs: list[int] = field(default_factory=list)
    listed: bytearray = field(default_factory=bytearray)  # a digest of the record as it is written
    contents: bytearray = field(default_factory=bytearray)  # a digest of its clips' contents
    texts: array = field(default_factory=lambda: array("Q"))  # a digest of its text
    clips: array = field(default_factory=lambda: array("Q"))  # as `contents`, but 0 if it names no clip
    # For each clip of each record:
    clip_records: array = field(default_factory=lambda: array("Q"))  # the record's number
    clip_files: array = field(default_factory=lambda: array("Q"))  # a digest of the file's contents
    clip_spans: array = field(default_factory=lambda: array("Q"))  # a digest of those and the span
    # Over all records:
    sizes: Any = field(default_factory=hashlib.sha256)  # of the clips' names and sizes
    part_counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PART_COSTS, 0))
    problems: list[str] = field(default_factory=list)  # the first few
    problem_count: int = 0

    def add(self, record: Record, source: int) -> None:
        parts = record.parts if isinstance(record, Entry) else ()
        media, clips = [part for part in parts if isinstance(part, MediaPart)], []
        problem = record.cause if isinstance(record, BadRecord) else None
        for part in media:
            self.part_counts[part.type] += 1
            try:
                status = part.check_file()
            except UserError as error:
                if is_transient(error):
                    raise
                assert isinstance(record, Entry)
                problem = problem or f"{record.where}: {str(error).rstrip('.')}"
            else:
                clips.append((part.type, self.file_digests.get(str(part.path)), part.span))
                self.sizes.update(ascii((part.path, status.st_size)).encode())
        for _, file_digest, span in clips:
            self.clip_records.append(len(self.sources))
            self.clip_files.frombytes(_digest(file_digest))
            self.clip_spans.frombytes(_digest((file_digest, tuple(map(float, span)))))
        self.sources.append(source)
        self.costs.append(sum(PART_COSTS[part.type] for part in media) or 1)
        self.listed += _digest_record(record)
        self.contents += _digest(clips)
        self.texts.frombytes(_digest([part for part in parts if isinstance(part, str)]))
        self.clips.frombytes(_digest(clips) if media else bytes(DIGEST_BYTES))
        if problem:
            self.problem_count += 1
            self.problems += [problem][: PROBLEMS_SHOWN - len(self.problems)]

    @property
    def fingerprint(self) -> str:
        return self.sizes.hexdigest()[:16]

    def get_digests(self, records: range) -> tuple[bytearray, bytearray]:
        """Return `listed` and `contents` for a range of records."""
        own = slice(records.start * DIGEST_BYTES, records.stop * DIGEST_BYTES)
        return self.listed[own], self.contents[own]


def survey_records(
    source: Source, groups: Sequence[FileGroup], file_digests: Mapping[str, str], stop: StopRequest
) -> Survey:
    survey = Survey(file_digests)
    with console.progress("records checked", None) as progress:
        for number, group in enumerate(groups):
            for record in read_media_documents(group.files, source.text_field, Reader(source.encoding)):
                survey.add(record, number)
                progress.advance()
                stop.check()
    return survey


def have_clips_changed_size(
    source: Source, files: Sequence[SourceFile], manifest: Manifest, stop: StopRequest
) -> bool:
    """Compare the clips' sizes with those of a finished set. Clips that were deleted since are no change."""
    survey = survey_records(source, [FileGroup("", tuple(files))], {}, stop)
    are_all_there = survey.problem_count <= manifest.skipped_bad
    return are_all_there and not manifest.files_fingerprint.endswith(survey.fingerprint)


def _digest(value: Any) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:DIGEST_BYTES]


def _digest_record(record: Record) -> bytes:
    # Unfinished shards on disk have keys that come from exactly this text.
    if isinstance(record, BadRecord):
        text = f"Bad(cause={record.cause!a})"
    else:
        text = f"Entry(parts={record.parts!a}, where={record.where!a}, fields={record.fields!a})"
    return hashlib.sha256(text.encode()).digest()[:DIGEST_BYTES]


# The splits


def split_documents(
    request: Request, survey: Survey, is_stored: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the validation documents. All the documents that use a file, in any span, go to the same split.

    `is_stored` (records,) says which records became documents, and `tokens` (documents,) how long they are.
    Returns the numbers of the validation documents, and a (documents,) mask of those for training, which
    holds no copy of them. They are drawn in the order of their digests, which is as good as a shuffle, and is
    the same for the same list under any recipe.
    """
    texts, clips, sources = (
        np.asarray(each)[is_stored] for each in (survey.texts, survey.clips, survey.sources)
    )
    contents, is_original = texts ^ clips, np.zeros(len(tokens), bool)
    is_original[np.unique(contents, return_index=True)[1]] = True
    goal = choose_validation_size(request, int(tokens.sum()))

    # For each clip of a document: the document's number, and the digests of the file and of the span.
    records = np.asarray(survey.clip_records, np.int64)
    owners, files, spans = (
        np.asarray(each)[is_stored[records]]
        for each in ((is_stored.cumsum() - 1)[records], survey.clip_files, survey.clip_spans)
    )

    def draw(binds: np.ndarray) -> np.ndarray:
        """Give each document its place in validation, or -1, if the (clips,) mask says which files bind."""
        keys = np.where(np.isin(np.arange(len(tokens)), owners[binds]), clips, contents)
        keys = _bundle_documents(keys, owners[binds], files[binds])
        _, firsts, bundles = np.unique(keys, return_index=True, return_inverse=True)
        sizes = np.bincount(bundles, tokens * is_original), np.bincount(bundles, is_original)
        return _draw_bundles(goal, *sizes, sources[firsts])[bundles]

    ranks = draw(np.ones(len(owners), bool))
    if goal and ranks.max() < 0:
        # The very same clip in most documents, such as a logo, is part of the prompt and cannot be held out.
        _, same_span = np.unique(spans, return_inverse=True)
        ranks = draw(np.bincount(same_span, is_original[owners])[same_span] <= is_original.sum() / 2)
    held = np.flatnonzero((ranks >= 0) & is_original)
    held, is_kept = held[np.argsort(ranks[held], kind="stable")], ranks < 0

    if goal and not len(held):
        console.warn(
            "No source has two different documents without a file in common, so all are left for training. "
            "There is no validation. To validate on a part of a recording, cut it into files."
        )
    if shared := len(np.intersect1d(held, owners[np.isin(files, files[is_kept[owners]])])):
        console.warn(
            f"Most documents have the same media, so {shared:,} in validation share it with training."
        )
    if (size := int(tokens[held].sum())) > 2 * goal + tokens.max():
        console.log(f"Validation takes {size:,} tokens, not {goal:,}, because it holds out whole files.")
    return held, is_kept


def _bundle_documents(keys: np.ndarray, owners: np.ndarray, files: np.ndarray) -> np.ndarray:
    """Give documents that share a file, directly or through others, the least of their (documents,) keys."""
    parents = list(range(len(keys)))

    def find_root(document: int) -> int:
        while parents[document] != document:
            parents[document] = parents[parents[document]]
            document = parents[document]
        return document

    first_owners: dict[int, int] = {}
    for owner, file in zip(owners.tolist(), files.tolist(), strict=True):
        parents[find_root(owner)] = find_root(first_owners.setdefault(file, owner))
    roots, least = np.array(list(map(find_root, range(len(keys))))), keys.copy()
    np.minimum.at(least, roots, keys)
    return least[roots]


def _draw_bundles(goal: int, tokens: np.ndarray, documents: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return each bundle's position in validation, or -1. Each source gives one bundle, and keeps one."""
    ranks, left = np.full(len(tokens), -1), np.bincount(sources)
    # A bundle that is larger than the whole split comes last.
    order = np.argsort(
        np.maximum(documents, goal * documents.sum() / tokens.sum()).clip(min=1), kind="stable"
    )
    leaders = order[np.sort(np.unique(sources[order], return_index=True)[1])]  # each source's first
    held = 0
    for place, bundle in enumerate(np.append(leaders, order[~np.isin(order, leaders)]) if goal else ()):
        if held >= goal and place >= len(leaders):
            break
        if left[sources[bundle]] > 1:
            left[sources[bundle]] -= 1
            ranks[bundle], held = place, held + tokens[bundle]
    return ranks
