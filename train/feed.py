"""What a run trains on. The loop knows its data only as a `Feed`.

`open_data` makes the feed for prepared text and media, or for a synthetic task. `apply_data_order` then
shifts or reshuffles it, so that a run which starts from another's checkpoint does not replay its batches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia.console import warn
from trapezia.data.batch import NO_LOSS, Batch, BatchSource
from trapezia.data.dataset import Dataset
from trapezia.data.media.dataset import MediaDataset
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.mqar import BLOCK_SAMPLES as MQAR_BLOCK_SAMPLES
from trapezia.data.mqar import MqarBatches
from trapezia.data.overlap import ValidationCopies
from trapezia.data.positions import Position
from trapezia.data.sampler import Sampler, Stretches, open_set
from trapezia.data.state_tracking import TASKS, TaskConfig, draw_held_out
from trapezia.data.tasks import open_batches
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.tracking import BLOCK_SAMPLES, are_correct
from trapezia.train.branch import Source
from trapezia.train.config import TrainConfig
from trapezia.train.data_order import DataOrder, choose_order

if TYPE_CHECKING:
    from trapezia.train.engine import Engine

VALIDATION_MICRO_BATCHES_PER_READ = 8


@dataclass(frozen=True)
class Feed:
    """A source of batches, and how to validate a model that was trained on them.

    Attributes:
        batches: Returns any samples of the run, given their global indices.
        fingerprint: Changes whenever the batches would. A run resumes only on the fingerprint it began with.
        vocab_size: The number of token ids that the batches may hold.
        tokenizer: Is saved with every checkpoint.
        validate: Is called on all ranks, and must return the same figures on each, for the step's record.
        recipe: How the media in the batches were made, or None if the batches hold none.
        picture_features: The number of features in an image token.
        sound_features: The number of features in an audio token.
        reshuffle: Given a `DataOrder`, returns the batches in that order.
        order: The fields of the run's `DataOrder`, which are saved with every checkpoint.
    """

    batches: BatchSource
    fingerprint: str
    vocab_size: int
    tokenizer: Tokenizer | None = None
    validate: Callable[[Engine], Mapping[str, float]] | None = None
    recipe: MediaRecipe | None = None
    picture_features: int = 0
    sound_features: int = 0
    reshuffle: Callable[[DataOrder], BatchSource] | None = None
    order: Mapping[str, Any] | None = None


def open_data(config: TrainConfig) -> Feed:
    """Open the prepared sets or the task that the config names."""
    return open_corpus(config) if config.task.name is None else open_task(config)


# Prepared text and media


def open_corpus(config: TrainConfig) -> Feed:
    """Open the config's prepared sets, and warn of repeated data, padding and missing validation tokens."""
    sampler = open_sampler(config)
    # What a branch repeats depends on what its source read, which `apply_data_order` finds out.
    for message in list_data_warnings(sampler, config, repeats=config.branch_from is None):
        warn(message)
    # A mix is validated on its first set, and also on each of its media sets.
    mixed = sampler.datasets if len(sampler.datasets) > 1 else ()
    media = [_make_sampler(config, [each], [1.0]) for each in mixed if isinstance(each, MediaDataset)]
    tokens, validates = config.validation.tokens, False
    for each in [sampler, *media] if tokens else []:
        if each.validation_samples(tokens):
            validates = True
        else:
            warn(f"{each.datasets[0].path} has no validation tokens, so the run is not validated on it.")
    return replace(
        describe_sampler(sampler),
        tokenizer=sampler.datasets[0].tokenizer(),
        validate=_CorpusValidation(sampler, media, tokens) if validates else None,
        reshuffle=partial(_reshuffle_corpus, config, sampler),
    )


def open_sampler(config: TrainConfig) -> Sampler:
    """Open the sampler that draws the run's batches from its prepared sets."""
    if not (weights := config.data.weights):
        raise UserError("data.path is not set.", "Give --data.path a folder that `trapezia prepare` wrote.")
    return _make_sampler(config, [open_set(path) for path in weights], list(weights.values()))


def describe_sampler(sampler: Sampler) -> Feed:
    """Make a feed with no tokenizer and no validation, which is all that `resolve_config` needs."""
    return Feed(
        batches=sampler,
        fingerprint=sampler.fingerprint,
        vocab_size=sampler.vocab_size,
        recipe=sampler.recipe,
        picture_features=sampler.picture_features,
        sound_features=sampler.sound_features,
    )


def list_data_warnings(sampler: Sampler, config: TrainConfig, *, repeats: bool = True) -> list[str]:
    warnings = sampler.repeat_warnings(config.steps * config.batch.size) if repeats else []
    warnings += sampler.padding_warnings()
    if sampler.stretches and sampler.stretches.steps < min(config.data.carry_steps, config.steps):
        warnings.append(
            f"The state is carried for {sampler.stretches.steps:,} steps, and not for data.carry_steps, "
            f"{config.data.carry_steps:,}, because a set has no more text for each row."
        )
    return warnings


def _make_sampler(
    config: TrainConfig,
    datasets: Sequence[Dataset | MediaDataset],
    weights: list[float],
    seed_offset: int = 0,
    positions: Sequence[Position] = (),
) -> Sampler:
    return Sampler(
        datasets,
        weights,
        context=config.data.context,
        seed=config.seed + seed_offset,
        reset_documents=config.data.reset_documents,
        readout=config.model.readout,
        stretches=Stretches(config.batch.size, config.data.carry_steps) if config.data.carry_state else None,
        positions=positions,
    )


@dataclass(frozen=True)
class _OffsetSampler:
    """A sampler's samples from index `start` on."""

    sampler: Sampler
    start: int

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.sampler.batch([self.start + index for index in indices])

    def target_count(self, indices: Sequence[int]) -> int:
        return self.sampler.target_count([self.start + index for index in indices])

    def epochs(self, total_samples: int) -> float:
        return self.sampler.epochs(self.start + total_samples)

    @property
    def positions(self) -> tuple[Position, ...]:
        return self.sampler.positions


def _reshuffle_corpus(config: TrainConfig, plain: Sampler, order: DataOrder) -> _OffsetSampler:
    weights, samples = list(config.data.weights.values()), config.steps * config.batch.size
    sampler = _make_sampler(config, plain.datasets, weights, order.seed_offset, order.sets)
    if config.branch_from:
        for message in sampler.skip_warnings():
            warn(message)
    elif plain.epochs(samples) <= 1 < (epochs := sampler.epochs(order.start + samples)):
        warn(f"The run will repeat data: with that of {config.init_from}, it makes {epochs:.2f} epochs.")
    return _OffsetSampler(sampler, order.start)


class _CorpusValidation:
    """Validates on the first set, less the documents that another set trains on, and on each of `media`."""

    def __init__(self, sampler: Sampler, media: Sequence[Sampler], tokens: int) -> None:
        self._sampler, self._media, self._tokens = sampler, media, tokens
        first, *rest = sampler.datasets
        others = [each for each in rest if isinstance(each, Dataset)]
        self._copies: ValidationCopies | None = None
        self._is_copy: np.ndarray | None = None
        if others and isinstance(first, Dataset) and sampler.validation_samples(tokens):
            self._copies = ValidationCopies(first, tokens, others)

    def __call__(self, engine: Engine) -> dict[str, float]:
        if self._copies and self._is_copy is None:
            self._is_copy = self._copies.mark_tokens(engine.dist.all_gather(self._copies.found))
            if count := np.count_nonzero(self._is_copy):
                warn(
                    f"Validation leaves out {count:,} of {len(self._is_copy):,} tokens of "
                    f"{self._sampler.datasets[0].path}, because another set of the mix trains on them."
                )
        figures = {}
        if (
            loss := _measure_validation_loss([self._sampler], self._tokens, engine, self._is_copy)
        ) is not None:
            figures["validation_loss"] = loss
            figures["validation_perplexity"] = math.exp(loss) if loss < 700 else math.inf
        if (loss := _measure_validation_loss(self._media, self._tokens, engine)) is not None:
            figures["validation_media_loss"] = loss
        return figures


def _measure_validation_loss(
    samplers: Sequence[Sampler], tokens: int, engine: Engine, left_out: np.ndarray | None = None
) -> float | None:
    """Return the mean loss over the targets of the validation splits, or None if they have none.

    `left_out` is true at the positions of a split of text that are not to be scored.
    """
    ranks, size = engine.dist.ranks, VALIDATION_MICRO_BATCHES_PER_READ * engine.micro
    losses, targets = [], 0
    for sampler in samplers:
        # Every rank gets equally many samples. Those past the end carry no loss.
        share = math.ceil(sampler.validation_samples(tokens) / ranks.world_size)
        indices = range(ranks.rank * share, (ranks.rank + 1) * share)
        for start in range(0, share, size):
            rows = indices[start : start + size]
            batch = sampler.validation_batch(rows, tokens)
            if left_out is not None:
                positions = np.add.outer(np.multiply(rows, sampler.context), np.arange(sampler.context) + 1)
                batch.targets[left_out.take(positions, mode="clip")] = NO_LOSS
            losses.append(engine.summed_loss(batch))
            targets += int((batch.targets != NO_LOSS).sum())
    if not losses:
        return None
    by_rank = engine.dist.all_gather_scalars(loss=sum(losses), targets=targets)
    return sum(by_rank["loss"]) / sum(by_rank["targets"]) if any(by_rank["targets"]) else None


# Synthetic tasks


def open_task(config: TrainConfig) -> Feed:
    """Make the feed of the config's task, whose samples are drawn as they are needed."""
    batches = open_batches(config.task, config.batch.size, config.seed)
    tokenizer = batches.tokenizer()
    return Feed(
        batches=batches,
        fingerprint=batches.fingerprint,
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizer,
        validate=(
            partial(_validate_mqar, batches, config.task.validation_samples)
            if isinstance(batches, MqarBatches)
            else partial(_validate_task, config.task)
        ),
        reshuffle=lambda order: replace(batches, shuffle=order.shuffle),
    )


def _validate_task(config: TaskConfig, engine: Engine) -> dict[str, float]:
    task, ranks, correct = TASKS[str(config.name)], engine.dist.ranks, 0
    blocks_per_rank = math.ceil(config.validation_samples / (BLOCK_SAMPLES * ranks.world_size))
    # Every rank scores equally many blocks. Samples past the end do not count.
    for block in range(ranks.rank, blocks_per_rank * ranks.world_size, ranks.world_size):
        inputs, answers = draw_held_out(task, "validation", config.test_length, block, BLOCK_SAMPLES)
        wanted = max(config.validation_samples - block * BLOCK_SAMPLES, 0)
        correct += sum(are_correct(task, engine.logits(inputs)[:, -1], answers)[:wanted])
    accuracy = sum(engine.dist.all_gather_scalars(correct=correct)["correct"]) / config.validation_samples
    return {"validation_scaled_accuracy": task.scaled_accuracy(accuracy)}


def _validate_mqar(batches: MqarBatches, samples: int, engine: Engine) -> dict[str, float]:
    ranks, loss, correct = engine.dist.ranks, 0.0, 0
    blocks_per_rank = math.ceil(samples / (MQAR_BLOCK_SAMPLES * ranks.world_size))
    # Every rank scores equally many blocks. Samples past the end do not count.
    for block in range(ranks.rank, blocks_per_rank * ranks.world_size, ranks.world_size):
        batch = batches.task.draw_block("validation", block)
        batch.targets[max(samples - block * MQAR_BLOCK_SAMPLES, 0) :] = NO_LOSS
        for start in range(0, len(batch), engine.micro):
            part = batch[start : start + engine.micro]
            rows, places = (part.targets != NO_LOSS).nonzero()
            scores = engine.logits(part.inputs)[rows, places].float().log_softmax(-1).cpu().numpy()
            values = part.targets[rows, places]
            loss -= float(scores[range(len(values)), values].sum(dtype=float))
            correct += int((scores.argmax(-1) == values).sum())
    totals = engine.dist.all_gather_scalars(loss=loss, accuracy=correct)
    queries = samples * batches.task.pairs
    return {f"validation_{name}": sum(by_rank) / queries for name, by_rank in totals.items()}


# The order of the batches


def apply_data_order(
    feed: Feed, config: TrainConfig, resumed: Path | None, source: Source | None = None
) -> Feed:
    """Put the feed in the order of the `resumed` checkpoint, of a new branch of `source`, or of a new run."""
    order, batches = choose_order(config, feed.fingerprint, resumed, source), feed.batches
    if feed.reshuffle is not None and (order.shuffle or order.start or order.sets):
        batches = feed.reshuffle(order)
    elif config.branch_from and order.start < 0:
        raise UserError("This feed has no `reshuffle`, so a branch cannot change its data or its batches.")
    if config.branch_from and isinstance(batches, _OffsetSampler):
        # The feed was opened before the shared past was known, on which a length in tokens depends.
        for message in batches.sampler.repeat_warnings(order.start + config.steps * config.batch.size):
            warn(message)
    order = replace(order, sets=getattr(batches, "positions", ()))
    return replace(feed, batches=batches, order=asdict(order))
