"""Preparing media documents: look at every file, encode what is not yet done, and join the shards."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trapezia import console
from trapezia.data.manifest import WORK
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.records import Layout
from trapezia.data.media.storing import Codec
from trapezia.data.media.writing import finish_dataset
from trapezia.data.preparation.media_plan import (
    MediaShardPlan,
    Survey,
    check_media_unchanged,
    entries_of,
    plan_media_shards,
    survey,
)
from trapezia.data.preparation.media_shards import gather
from trapezia.data.preparation.media_splits import validation_documents, warn_if_sorted, warn_of_leaks
from trapezia.data.preparation.media_writer import MediaTask, MediaWriter
from trapezia.data.preparation.plan import allow_changes, changes_are_allowed, plan_files
from trapezia.data.preparation.progress import Kind, read_progress
from trapezia.data.preparation.request import Request, files_fingerprint
from trapezia.data.preparation.workers import Crash, run_in_processes
from trapezia.data.reading import SourceFile
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.lock import locked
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
        with locked(out / WORK):
            self.fill(self.shards, cores)
            shards, index, kinds = gather(self.shards)
            if not len(index):
                allow_changes(out)
                raise UserError(f"{' '.join(request.source.locations)} holds no document that can be read.")
            if not (index["pictures"].any() or index["sounds"].any()):
                console.warn(f"No document of {' '.join(request.source.locations)} holds any media.")
            validation = validation_documents(request, index["tokens"])
            warn_of_leaks(self.found, kinds == Kind.END, validation)
            for surplus in {*out.glob("documents-?????.bin"), *out.glob("tokens-?????.bin")}:
                if surplus.name not in {shard.path for shard in shards}:
                    surplus.unlink()
            origin = {
                "settings": request.settings(tokenizer),
                "files_fingerprint": files_fingerprint(self.files) + self.found.fingerprint,
                "tokenizer": request.tokenizer,
                "bos_id": tokenizer.bos_id if request.bos else None,
                "skipped_blank": int((kinds == Kind.BLANK).sum()),
                "skipped_bad": int((kinds == Kind.BAD).sum()),
            }
            finish_dataset(out, shards, index, self.codec, tokenizer, validation, origin)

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
    files = plan_files(request, tokenizer, out)
    found = survey(request.source, files, stop)
    if found.faults and not request.skip_bad:
        allow_changes(out)
        rest = found.fault_count - len(found.faults)
        more = f"{rest:,} more are like these. " if rest else ""
        advice = f"{more}Fix {'them' if found.fault_count > 1 else 'it'}, or add --skip_bad."
        raise UserError("\n".join([*(f"{fault}." for fault in found.faults), advice]))
    warn_if_sorted(request, found)
    shards = plan_media_shards(found, request.token_settings(tokenizer), out)
    if not may_change:
        check_media_unchanged(shards, request.source, files, found)
    codec = Codec(request.media, layout, tokenizer.vocab_size)
    preparation = MediaPreparation(request, tokenizer, codec, out, files, found, shards, stop)
    preparation.check_disk()
    return preparation
