"""Media documents, grouped into shards by the source alone. The lists are streamed, and never held."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trapezia import console
from trapezia.data.decoding import BadRecord
from trapezia.data.digests import describe_change
from trapezia.data.identity import read_identity, write_identity
from trapezia.data.manifest import WORK, Manifest
from trapezia.data.media.documents import Entry, read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.records import INDEX_ROW, shard_name
from trapezia.data.preparation.plan import GROUPS_WANTED, ShardPlan, refusal_of_change
from trapezia.data.preparation.progress import saved_key
from trapezia.data.reading import Reader, SourceFile
from trapezia.data.sources import FileGroup, Source
from trapezia.errors import UserError, is_transient
from trapezia.stopping import StopRequest

# Rough shares of the work. They ignore the files, so that mending one leaves the groups as they were.
WORK_OF = {"image": 16, "audio": 64, "video": 256}
LEAST_GROUP_WORK, MOST_GROUP_WORK = 1 << 8, 1 << 20
FAULTS_SHOWN = 5
DIGEST_BYTES = 8


@dataclass(frozen=True)
class MediaShardPlan(ShardPlan):
    """Its key is that of its records and the settings, a dash, and that of the media's contents."""

    records: range = range(0)

    ledger_row = np.dtype([*INDEX_ROW.descr, ("kind", "u1")])

    @property
    def path(self) -> Path:
        return self.out / shard_name(self.index)


@dataclass
class Survey:
    """What a look at every record and every media file found, with nothing decoded."""

    digests: Mapping[str, str]  # of the lists and the clips
    groups: array = field(default_factory=lambda: array("I"))  # which source each record is from
    work: list[int] = field(default_factory=list)
    listed: bytearray = field(default_factory=bytearray)  # a digest of each record
    found: bytearray = field(default_factory=bytearray)  # and of its files' contents
    texts: array = field(default_factory=lambda: array("Q"))  # a digest of each record's text
    clips: array = field(default_factory=lambda: array("Q"))  # and of its media parts; 0 for none
    sizes: Any = field(default_factory=hashlib.sha256)  # of all the media's names and sizes
    parts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(WORK_OF, 0))
    faults: list[str] = field(default_factory=list)  # the first few
    fault_count: int = 0

    def add(self, entry: Entry | BadRecord, group: int) -> None:
        parts, clips = media_of(entry), []
        fault = entry.cause if isinstance(entry, BadRecord) else None
        for part in parts:
            self.parts[part.type] += 1
            try:
                status = part.check_file()
            except UserError as error:
                if is_transient(error):
                    raise
                assert isinstance(entry, Entry)
                fault = fault or f"{entry.where}: {str(error).rstrip('.')}"
            else:
                clips.append((part.type, self.digests.get(str(part.path)), part.span))
                self.sizes.update(ascii((part.path, status.st_size)).encode())
        self.work.append(sum(WORK_OF[part.type] for part in parts) or 1)
        self.groups.append(group)
        self.listed += _digest(entry)
        self.found += _digest(clips)
        texts = [part for part in entry.parts if isinstance(part, str)] if isinstance(entry, Entry) else []
        self.texts.frombytes(_digest(texts))
        self.clips.frombytes(_digest(clips) if parts else bytes(DIGEST_BYTES))
        if fault:
            self.fault_count += 1
            self.faults += [fault][: FAULTS_SHOWN - len(self.faults)]

    @property
    def fingerprint(self) -> str:
        return self.sizes.hexdigest()[:16]

    def listed_in(self, records: range) -> bytearray:
        return self.listed[records.start * DIGEST_BYTES : records.stop * DIGEST_BYTES]

    def found_in(self, records: range) -> bytearray:
        return self.found[records.start * DIGEST_BYTES : records.stop * DIGEST_BYTES]


def survey(
    source: Source, groups: Sequence[FileGroup], digests: Mapping[str, str], stop: StopRequest
) -> Survey:
    found = Survey(digests)
    with console.progress("records checked", None) as progress:
        for number, group in enumerate(groups):
            for entry in read_media_documents(group.files, source.text_field, Reader(source.encoding)):
                found.add(entry, number)
                progress.advance()
                stop.check()
    return found


def plan_media_shards(found: Survey, settings: dict[str, Any], out: Path) -> list[MediaShardPlan]:
    share = 1 << (sum(found.work) // GROUPS_WANTED).bit_length()
    limit = min(max(share, LEAST_GROUP_WORK), MOST_GROUP_WORK)
    ends, work = [], 0
    for number, added in enumerate(found.work, 1):
        if (work := work + added) >= limit or number == len(found.work):
            ends.append(number)
            work = 0
    shared = {name: value for name, value in settings.items() if name != "locations"}
    shards = []
    for index, records in enumerate(map(range, [0, *ends], ends)):
        keys = _digest((shared, found.listed_in(records))), _digest(found.found_in(records))
        shards.append(MediaShardPlan(out, index, (), "-".join(key.hex() for key in keys), records))
    return shards


def entries_of(
    shards: Sequence[MediaShardPlan], source: Source, files: Sequence[SourceFile], found: Survey
) -> Iterator[list[Entry | BadRecord]]:
    """Read the lists again, a shard at a time."""
    entries = read_media_documents(files, source.text_field, Reader(source.encoding))
    position = 0
    for shard in shards:
        own = list(islice(entries, shard.records.start - position, shard.records.stop - position))
        position = shard.records.stop
        if b"".join(map(_digest, own)) != found.listed_in(shard.records):
            raise UserError(
                f"{' '.join(source.locations)} changed while it was read. Undo that, and run this again."
            )
        yield own


def check_media_unchanged(
    shards: Sequence[MediaShardPlan], found: Survey, out: Path, may_change: bool
) -> None:
    """Refuse to continue a shard whose records or media have changed. After bad input it is made again."""
    before = read_identity(out / WORK)
    change = before and describe_change(before, found.digests)
    if change and not may_change and any(saved_key(shard) not in (None, shard.key) for shard in shards):
        raise refusal_of_change(out, change)
    if before != found.digests:
        write_identity(out / WORK, found.digests)


def have_media_changed(
    source: Source, files: Sequence[SourceFile], manifest: Manifest, stop: StopRequest
) -> bool:
    """In size, since the set was finished. The media may be deleted by then, which is no change."""
    found = survey(source, [FileGroup("", tuple(files))], {}, stop)
    return found.fault_count <= manifest.skipped_bad and not manifest.files_fingerprint.endswith(
        found.fingerprint
    )


def media_of(entry: Entry | BadRecord) -> list[MediaPart]:
    return [part for part in entry.parts if isinstance(part, MediaPart)] if isinstance(entry, Entry) else []


def _digest(value: Any) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:DIGEST_BYTES]
