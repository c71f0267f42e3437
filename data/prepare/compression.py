"""Compress a prepared media set to a smaller budget. Merging adds the stored states, so no clip is needed."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from trapezia.data.aperture.policies import compress
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.checksums import compute_checksums
from trapezia.data.manifest import COMPRESSION_PLAN, WORK, MediaManifest, is_prepared
from trapezia.data.media.clips import Clip
from trapezia.data.media.dataset import MediaDataset, open_media_dataset
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.writing import ORIGIN, finish_dataset
from trapezia.data.prepare.media import collect_shards, make_chunk, plan_media_shard, use_one_thread
from trapezia.data.prepare.pipeline import (
    DatasetEncoder,
    Task,
    Worker,
    count_usable_cores,
    remove_leftovers,
    run_pipeline,
)
from trapezia.data.prepare.request import (
    BUDGET_FIELDS,
    PLAN,
    describe_difference,
    describe_recipe,
    has_saved_work,
)
from trapezia.data.prepare.shards import Chunk, ShardPlan
from trapezia.data.sources import make_absolute
from trapezia.errors import UserError
from trapezia.files import Format
from trapezia.stopping import stop_requests

COMPRESSION_FORMAT = Format("trapezia.compression", 1)
TOKENS_WORTH_PROCESSES = 200_000  # Fewer are done before the processes have imported torch.


def compress_dataset(
    folder: str | Path, out: str | Path, changes: Mapping[str, Any], workers: int | None = None
) -> MediaManifest:
    """Write the media set in `folder` to `out` at a smaller budget, and return the new manifest.

    `changes` gives new values for any of `policy`, `picture_tokens` and `sound_tokens`. The text and the
    splits stay as they are. The same call continues an unfinished compression.
    """
    source, out = open_media_dataset(make_absolute(str(folder))), make_absolute(str(out))
    recipe = _shrink_recipe(source, changes)
    settings = {"compressed_from": source.fingerprint, **describe_recipe(recipe)}
    if not is_prepared(out):
        with stop_requests() as stop:
            cores = workers or count_usable_cores()
            run_pipeline(CompressionEncoder(out, cores, stop, source.path, recipe, settings))
    manifest = open_media_dataset(out).manifest
    if manifest.settings.get("compressed_from") != source.fingerprint:
        raise UserError(f"{out} holds another data set.", "Use another --out, or delete it.")
    if change := describe_difference(manifest.settings, settings):
        raise UserError(f"{out} is already compressed, and {change}.", "Use another --out, or delete it.")
    remove_leftovers(out)
    return manifest


@dataclass(eq=False)
class CompressionEncoder(DatasetEncoder):
    """Writes one shard for each of the source set's, with the same documents in the same order."""

    folder: Path  # of the source set
    recipe: MediaRecipe
    settings: dict[str, Any]

    @cached_property
    def _source(self) -> MediaDataset:
        return MediaDataset(self.folder)

    def claim_folder(self) -> None:
        out = self.out
        if out.is_file() or (out.exists() and any(out.iterdir()) and not (out / WORK).is_dir()):
            raise UserError(f"{out} holds other files.", "Give the compressed set a folder of its own.")
        if (out / WORK / PLAN).exists():
            raise UserError(f"{out} holds an unfinished preparation.", "Use another --out.")

    def plan(self) -> list[ShardPlan]:
        path = self.out / WORK / COMPRESSION_PLAN
        is_begun = path.is_file() and has_saved_work(self.out)
        if is_begun and (change := describe_difference(COMPRESSION_FORMAT.read(path), self.settings)):
            raise UserError(
                f"{self.out} holds an unfinished compression, and {change}.", "Undo that, or delete it."
            )
        COMPRESSION_FORMAT.write(path, self.settings)
        ends = list(accumulate(shard.documents for shard in self._source.manifest.shards))
        self._shards = [
            plan_media_shard(self.out, index, self._source.fingerprint, numbers)
            for index, numbers in enumerate(map(range, [0, *ends], ends))
        ]
        return self._shards

    def needs_processes(self, tasks: Sequence[Task]) -> bool:
        is_large = self._source.manifest.media_tokens >= TOKENS_WORTH_PROCESSES
        return min(self.cores, len(tasks)) > 1 and is_large

    def encode(self, task: Task, start: int, worker: Worker) -> Generator[Chunk, None, None]:
        source = self._source
        with use_one_thread():
            for number in task.shard.records[start:]:
                note = source.note(number)
                document = [
                    self._compress_clip(part, note["where"]) if isinstance(part, Clip) else part
                    for part in source.codec.decode(source.records(np.array([number])))
                ]
                yield make_chunk(source.codec.encode(document, note["where"], note["fields"]))
        compute_checksums(task.shard.path).save(self.out)  # The shard is final, since there is no join.

    def _compress_clip(self, clip: Clip, where: str) -> Clip:
        def fit(tokens: Tokens | None, budget: int) -> Tokens | None:
            if not tokens or not budget:
                return None
            return tokens if len(tokens) <= budget else compress(tokens, self.recipe.policy, budget)

        smaller = Clip(
            fit(clip.picture, self.recipe.picture_tokens), fit(clip.sound, self.recipe.sound_tokens)
        )
        if not len(smaller):
            raise UserError(
                f"{where} has a part of audio alone, which --media.sound_tokens 0 would empty.",
                "Give it a budget of at least 1.",
            )
        return smaller

    def finish(self) -> None:
        source, manifest = self._source, self._source.manifest
        shards, index, _ = collect_shards(self._shards)
        origin = {name: value for name, value in asdict(manifest).items() if name in ORIGIN}
        origin |= {"tokenizer": manifest.tokenizer, "settings": manifest.settings | self.settings}
        codec = replace(source.codec, recipe=self.recipe)
        finish_dataset(
            self.out, shards, index, codec, source.tokenizer(), manifest.validation_documents, origin
        )


def _shrink_recipe(source: MediaDataset, changes: Mapping[str, Any]) -> MediaRecipe:
    """Apply the changes, of which at least one must lower a budget and none may raise one."""
    if fixed := [name for name in changes if name not in BUDGET_FIELDS]:
        raise UserError(
            f"Compression cannot change media.{fixed[0]}, only {', '.join(BUDGET_FIELDS)}.",
            "Prepare the media again.",
        )
    recipe = replace(source.recipe, **changes)
    budgets = {name: getattr(source.recipe, name) for name in ("picture_tokens", "sound_tokens")}
    for name, stored in budgets.items():
        if getattr(recipe, name) > stored:
            raise UserError(
                f"--media.{name} is {getattr(recipe, name)}, and {source.path} was prepared with {stored}.",
                "Merged tokens cannot be split: prepare the media again for a larger budget.",
            )
    if all(getattr(recipe, name) == stored for name, stored in budgets.items()):
        listed = " or ".join(f"--media.{name} below {stored}" for name, stored in budgets.items() if stored)
        raise UserError(f"No budget is smaller than those of {source.path}.", f"Give {listed}.")
    return recipe
