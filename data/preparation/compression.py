"""A prepared media set at a smaller budget. Merging adds the stored states, so the media are not needed."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trapezia import console
from trapezia.data.aperture.policies import compress
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.checksums import compute_checksums
from trapezia.data.dataset import is_prepared
from trapezia.data.manifest import COMPRESSION_PLAN, WORK, MediaManifest
from trapezia.data.media.clips import Clip
from trapezia.data.media.dataset import MediaDataset, open_media_dataset
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.writing import ORIGIN, finish_dataset
from trapezia.data.preparation.media_plan import MediaShardPlan
from trapezia.data.preparation.media_shards import add_record, gather
from trapezia.data.preparation.plan import remove_leftovers
from trapezia.data.preparation.progress import read_progress
from trapezia.data.preparation.request import difference, recipe_settings
from trapezia.data.preparation.shard_files import open_shard
from trapezia.data.preparation.workers import Worker, run_here, run_in_processes, usable_cores
from trapezia.errors import UserError
from trapezia.files import Format, glob_paths
from trapezia.lock import lock_folder
from trapezia.stopping import StopRequest, stop_requests

COMPRESSION_FORMAT = Format("trapezia.compression", 1)
TOKENS_WORTH_PROCESSES = 200_000  # Fewer are done before the processes have imported torch.


@dataclass(frozen=True)
class Task:
    shard: MediaShardPlan  # one for each of the source's


@dataclass(frozen=True)
class ShardCompressor:
    folder: Path
    recipe: MediaRecipe
    worker: Worker

    @cached_property
    def source(self) -> MediaDataset:
        torch.set_num_threads(1)  # Sums are then taken in one order, whatever the machine's cores.
        return MediaDataset(self.folder)

    def write(self, task: Task) -> None:
        source = self.source
        with open_shard(task.shard) as files:
            for number in task.shard.records[files.progress.records :]:
                self.worker.check()
                stored = source.records(np.array([number]))
                where, fields = (note := source.note(number))["where"], note["fields"]
                parts = source.codec.document(stored)
                smaller = [self._clip(part, where) if isinstance(part, Clip) else part for part in parts]
                add_record(files, source.codec.record(smaller, where, fields))
                self.worker.report(1)
            compute_checksums(task.shard.path).save(task.shard.out)
            files.progress.is_complete = True

    def _clip(self, clip: Clip, where: str) -> Clip:
        def within(tokens: Tokens | None, budget: int) -> Tokens | None:
            if not tokens or not budget:
                return None
            return tokens if len(tokens) <= budget else compress(tokens, self.recipe.policy, budget)

        smaller = Clip(
            within(clip.picture, self.recipe.picture_tokens), within(clip.sound, self.recipe.sound_tokens)
        )
        if not len(smaller):
            raise UserError(f"{where} has a part of sound alone, which --media.sound_tokens 0 would empty.")
        return smaller


def compress_dataset(
    folder: Path, out: Path, changes: Mapping[str, Any], workers: int | None = None
) -> MediaManifest:
    """`changes` are to the recipe's policy and budgets. The same call continues an unfinished one."""
    source = open_media_dataset(folder)
    recipe = _smaller(source, changes)
    settings = {"compressed_from": source.fingerprint, **recipe_settings(recipe)}
    if not is_prepared(out):
        if out.is_file() or (out.exists() and any(out.iterdir()) and not (out / WORK).is_dir()):
            raise UserError(f"{out} holds other files. Give the compressed set a folder of its own.")
        with stop_requests() as stop, lock_folder(out / WORK):
            _check_plan(out, settings)
            _compress(source, recipe, out, settings, workers or usable_cores(), stop)
    manifest = open_media_dataset(out).manifest
    if manifest.settings.get("compressed_from") != source.fingerprint:
        raise UserError(f"{out} holds another data set. Use another --out, or delete it.")
    if change := difference(manifest.settings, settings):
        raise UserError(f"{out} is already compressed, and {change}. Use another --out, or delete it.")
    remove_leftovers(out)
    return manifest


def _smaller(source: MediaDataset, changes: Mapping[str, Any]) -> MediaRecipe:
    recipe = replace(source.recipe, **changes)
    budgets = {name: getattr(source.recipe, name) for name in ("picture_tokens", "sound_tokens")}
    for name, stored in budgets.items():
        if getattr(recipe, name) > stored:
            raise UserError(
                f"--media.{name} is {getattr(recipe, name)}, and {source.path} was prepared with {stored}. "
                "Merged tokens cannot be split: prepare the media again for a larger budget."
            )
    if all(getattr(recipe, name) == stored for name, stored in budgets.items()):
        listed = " or ".join(f"--media.{name} below {stored}" for name, stored in budgets.items() if stored)
        raise UserError(f"No budget is smaller than those of {source.path}. Give {listed}.")
    return recipe


def _check_plan(out: Path, settings: dict[str, Any]) -> None:
    path = out / WORK / COMPRESSION_PLAN
    if (out / WORK / "plan.json").exists():
        raise UserError(f"{out} holds an unfinished preparation. Use another --out.")
    begun = path.is_file() and bool(glob_paths("*/progress.json", path.parent))
    if begun and (change := difference(COMPRESSION_FORMAT.read(path), settings)):
        change = change.replace("--compressed_from", "the source's fingerprint")
        raise UserError(f"{out} holds an unfinished compression, and {change}. Undo that, or delete it.")
    COMPRESSION_FORMAT.write(path, settings)


def _compress(
    source: MediaDataset,
    recipe: MediaRecipe,
    out: Path,
    settings: dict[str, Any],
    cores: int,
    stop: StopRequest,
) -> None:
    manifest, tokenizer = source.manifest, source.tokenizer()
    ends = list(accumulate(shard.documents for shard in manifest.shards))
    plans = [
        MediaShardPlan(out, index, (), source.fingerprint, numbers)
        for index, numbers in enumerate(map(range, [0, *ends], ends))
    ]
    tasks = [Task(plan) for plan in plans if not read_progress(plan).is_complete]
    is_large = min(cores, len(tasks)) > 1 and manifest.media_tokens >= TOKENS_WORTH_PROCESSES
    run, writer = run_in_processes if is_large else run_here, partial(ShardCompressor, source.path, recipe)
    with (
        console.progress(
            "documents", ends[-1], sum(read_progress(plan).records for plan in plans)
        ) as progress,
        closing(run(writer, tasks, cores, progress.advance, stop)) as failures,
    ):
        for _, error in failures:
            raise error
    shards, index, _ = gather(plans)
    origin = {name: value for name, value in asdict(manifest).items() if name in ORIGIN}
    origin |= {"tokenizer": manifest.tokenizer, "settings": manifest.settings | settings}
    codec = replace(source.codec, recipe=recipe)
    finish_dataset(out, shards, index, codec, tokenizer, manifest.validation_documents, origin)
