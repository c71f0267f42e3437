"""Preparing media documents: look at every file, encode what is not yet done, and join the shards."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.checksums import read_blocks
from trapezia.data.identity import identify_media, write_identity
from trapezia.data.manifest import WORK, MediaShard
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.records import INDEX, INDEX_ROW, Layout
from trapezia.data.media.storing import Codec
from trapezia.data.media.writing import finish_dataset
from trapezia.data.preparation.joining import Edit, Join, begin_join, merge_spans, read_join, rewrite_shards
from trapezia.data.preparation.media_plan import (
    MediaShardPlan,
    Survey,
    check_media_unchanged,
    entries_of,
    plan_media_shards,
    survey,
)
from trapezia.data.preparation.media_shards import gather
from trapezia.data.preparation.media_splits import split_documents
from trapezia.data.preparation.media_writer import MediaTask, MediaWriter
from trapezia.data.preparation.plan import allow_changes, changes_are_allowed, plan_groups
from trapezia.data.preparation.progress import Kind, read_progress
from trapezia.data.preparation.request import Request, files_fingerprint
from trapezia.data.preparation.workers import Crash, run_in_processes
from trapezia.data.reading import SourceFile
from trapezia.data.sources import flatten_groups
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import atomic_file
from trapezia.lock import lock_folder
from trapezia.stopping import StopRequest


@dataclass(frozen=True)
class MediaPreparation:
    request: Request
    tokenizer: Tokenizer
    codec: Codec
    out: Path
    files: Sequence[SourceFile]
    found: Survey
    shards: Sequence[MediaShardPlan]
    stop: StopRequest

    def fill(self, shards: Sequence[MediaShardPlan], cores: int) -> None:
        """Always in other processes, so that a file that crashes the decoder can be named."""
        crashes: set[Path] = set()
        while True:
            try:
                return self._fill(shards, cores, crashes)
            except Crash as crash:
                allow_changes(self.out)
                if not self.request.skip_bad or crash.path in crashes:
                    raise
                crashes.add(crash.path)

    def finish(self, cores: int) -> None:
        request, tokenizer, out = self.request, self.tokenizer, self.out
        with lock_folder(out / WORK):
            if (join := read_join(out)) is None:
                self.fill(self.shards, cores)
                join = self._begin_join()
            shards = [MediaShard(**shard) for shard in rewrite_shards(out, join, self.stop)]
            origin = {
                "settings": join.settings,
                "files_fingerprint": files_fingerprint(self.files) + self.found.fingerprint,
                "tokenizer": request.tokenizer,
                "bos_id": tokenizer.bos_id if request.bos else None,
                **join.counts,
            }
            index = np.frombuffer((out / WORK / INDEX).read_bytes(), INDEX_ROW)
            validation = origin.pop("validation_documents")
            finish_dataset(out, shards, index, self.codec, tokenizer, validation, origin)

    def _begin_join(self) -> Join:
        """Validation goes to the start of the first shard, and leaves the others with its copies."""
        shards, index, kinds = gather(self.shards)
        place, out = " ".join(self.request.source.locations), self.out
        if not len(index):
            allow_changes(out)
            raise UserError(f"{place} holds no document that can be read.")
        if not (index["pictures"].any() or index["sounds"].any()):
            console.warn(f"No document of {place} holds any media.")
        held, is_kept = split_documents(self.request, self.found, kinds == Kind.END, index["tokens"])
        sizes = self.codec.layout.record_sizes(index)
        owners = np.repeat(np.arange(len(shards)), [shard.documents for shard in shards])
        starts = sizes.cumsum() - sizes - np.cumsum([0, *(shard.size for shard in shards)])[owners]
        edits, first = [], 0
        for shard in shards:
            own = first + np.flatnonzero(is_kept[first : first + shard.documents])
            stored = own if first else np.append(held, own)
            counts = {"tokens": int(index["tokens"][stored].sum()), "documents": len(stored)}
            counts["size"] = int(sizes[stored].sum())
            if len(stored):
                kept = merge_spans(starts[own], starts[own] + sizes[own])
                edits.append(Edit(shard.path, shard.size, shard.sha256, kept, counts))
            first += shard.documents
        with atomic_file(out / WORK / INDEX) as draft:
            draft.write_bytes(index[held].tobytes() + index[is_kept].tobytes())
        write_identity(out, self.found.digests)
        counts = {
            "validation_documents": len(held),
            "validation_duplicates": int((~is_kept).sum()) - len(held),
            "skipped_blank": int((kinds == Kind.BLANK).sum()),
            "skipped_bad": int((kinds == Kind.BAD).sum()),
        }
        validation = (
            block
            for at in held
            for block in read_blocks(out / shards[owners[at]].path, starts[at] + sizes[at], starts[at])
        )
        return begin_join(out, Join(self.request.settings(self.tokenizer), edits, counts), validation)

    def _fill(self, shards: Sequence[MediaShardPlan], cores: int, crashes: set[Path]) -> None:
        saved = [read_progress(shard) for shard in shards]
        due = [shard for shard, state in zip(shards, saved, strict=True) if not state.is_complete]
        tasks = map(MediaTask, due, entries_of(due, self.request.source, self.files, self.found))
        writer = partial(MediaWriter, self.request, self.tokenizer, self.codec, crashes)
        total = sum(len(shard.records) for shard in shards)
        done = sum(state.records for state in saved)
        with (
            console.progress("documents", total, done) as progress,
            closing(run_in_processes(writer, tasks, cores, progress.advance, self.stop)) as failures,
        ):
            for _, error in failures:
                raise error

    def check_disk(self) -> None:
        """Only a warning, since short clips and small images take less than their budgets."""
        recipe, layout, parts = self.codec.recipe, self.codec.layout, self.found.parts
        picture = recipe.picture_tokens * (layout.state.itemsize + 4 * layout.picture_features)
        sound = recipe.sound_tokens * (layout.state.itemsize + 4 * layout.sound_features)
        most = picture * (parts["image"] + parts["video"]) + sound * (parts["audio"] + parts["video"])
        most -= sum(read_progress(shard).size for shard in self.shards)
        if most > (free := shutil.disk_usage(self.out).free):
            console.warn(
                f"The set may need {most / 1e6:,.0f} MB, and {self.out} has {free / 1e6:,.0f} MB free."
            )


def plan_media(request: Request, tokenizer: Tokenizer, out: Path, stop: StopRequest) -> MediaPreparation:
    """Everything that can be refused without decoding is refused here."""
    assert request.media is not None
    encoder = Encoder(request.media)
    layout = Layout(request.media.pairs, encoder.picture_features, encoder.sound_features)
    may_change = changes_are_allowed(out)
    groups = plan_groups(request, tokenizer, out)
    files = flatten_groups(groups)
    found = survey(request.source, groups, identify_media(request.source, files, stop.check), stop)
    if found.faults and not request.skip_bad:
        allow_changes(out)
        rest = found.fault_count - len(found.faults)
        more = f"{rest:,} more are like these. " if rest else ""
        advice = f"{more}Fix {'them' if found.fault_count > 1 else 'it'}, or add --skip_bad."
        raise UserError("\n".join([*(f"{fault}." for fault in found.faults), advice]))
    shards = plan_media_shards(found, request.token_settings(tokenizer), out)
    check_media_unchanged(shards, found, out, may_change)
    codec = Codec(request.media, layout, tokenizer.vocab_size)
    preparation = MediaPreparation(request, tokenizer, codec, out, files, found, shards, stop)
    preparation.check_disk()
    return preparation
