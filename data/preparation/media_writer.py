"""Encoding one shard of media documents, from wherever it was left."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch

from trapezia import console
from trapezia.data.decoding import BadRecord
from trapezia.data.media.clips import Clip
from trapezia.data.media.documents import Entry
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.records import Records
from trapezia.data.media.storing import Codec
from trapezia.data.preparation.media_plan import MediaShardPlan
from trapezia.data.preparation.media_shards import add_record
from trapezia.data.preparation.plan import allow_changes
from trapezia.data.preparation.progress import Kind
from trapezia.data.preparation.request import Request
from trapezia.data.preparation.shard_files import open_shard
from trapezia.data.preparation.workers import Decoding, Worker
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import MachineFault, UserError, is_transient

CLIPS_KEPT = 8  # Neighbouring documents often ask about the same clip.


@dataclass(frozen=True)
class MediaTask:
    shard: MediaShardPlan
    entries: Sequence[Entry | BadRecord]


@dataclass(frozen=True)
class MediaWriter:
    request: Request
    tokenizer: Tokenizer
    codec: Codec
    crashes: Collection[Path]  # files that have ended a worker
    worker: Worker

    def write(self, task: MediaTask) -> None:
        with open_shard(task.shard) as files:
            for entry in task.entries[files.progress.records :]:
                self.worker.check()
                try:
                    record = self._record(entry)
                except UserError as error:
                    if isinstance(error, MachineFault) or is_transient(error):
                        raise
                    if not self.request.skip_bad:
                        allow_changes(task.shard.out)
                        raise UserError(f"{error}\nFix it, or add --skip_bad.") from error
                    console.warn(f"Skipped {error}")
                    add_record(files, Kind.BAD)
                else:
                    add_record(files, record)
                self.worker.report(1)
            files.progress.is_complete = True

    def _record(self, entry: Entry | BadRecord) -> Records | Kind:
        if isinstance(entry, BadRecord):
            raise UserError(f"{entry.cause}.")
        if not entry.parts:
            return Kind.BLANK
        parts = [
            self._clip(part, entry.where) if isinstance(part, MediaPart) else self.tokenizer.encode(part)
            for part in entry.parts
        ]
        ends = [self.tokenizer.bos_id] if self.request.bos else [], [self.tokenizer.eos_id]
        document = [part if isinstance(part, Clip) else np.array(part) for part in (ends[0], *parts, ends[1])]
        # Without its folder, so that the set's fingerprint does not depend on where the source lay.
        return self.codec.record(document, Path(entry.where).name, entry.fields)

    def _clip(self, part: MediaPart, where: str) -> Clip:
        if part.path in self.crashes:
            raise UserError(f"{where}: {part.path} crashed the decoder.")
        encode = self._encode
        self.worker.report(Decoding(where, part.path))
        try:
            part.check_file()
            return encode(part)
        except UserError as error:
            raise type(error)(f"{where}: {error}") from error
        finally:
            self.worker.report(Decoding())

    @cached_property
    def _encode(self) -> Callable[[MediaPart], Clip]:
        torch.set_num_threads(1)  # Sums are then taken in one order, whatever the machine's cores.
        try:
            encoder = Encoder(self.codec.recipe)
        except UserError as error:
            raise MachineFault(str(error)) from error  # It is no fault of a record, and must not be skipped.
        return lru_cache(CLIPS_KEPT)(lambda part: encoder.encode(part, self.worker.check))
