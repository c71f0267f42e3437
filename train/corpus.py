"""Prepared text and media as what a run trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from trapezia.console import warn
from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.dataset import Dataset
from trapezia.data.media.dataset import MediaDataset, is_media_dataset, open_media_dataset
from trapezia.data.sampler import Sampler, open_set
from trapezia.errors import UserError
from trapezia.train.config import TrainConfig
from trapezia.train.feed import Feed

if TYPE_CHECKING:
    from trapezia.train.engine import Engine

VALIDATION_PASSES_PER_READ = 8


def open_sampler(config: TrainConfig) -> Sampler:
    if not (weights := config.data.weights):
        raise UserError("data.path is not set. Give --data.path a folder that `trapezia prepare` wrote.")
    return _sampler(config, [open_set(path) for path in weights], list(weights.values()))


def with_room_for_media(config: TrainConfig) -> TrainConfig:
    """Raise the `elastic` keys to what the media sets need, so that `tiny` trains on any of them."""
    paths = [path for path in config.data.weights if config.elastic and is_media_dataset(path)]
    for dataset in map(open_media_dataset, paths):
        model, data = config.model, config.data
        if "model.d_state" in config.elastic:  # as if half of it rotated, so that the arms of a study agree
            model = replace(model, d_state=max(model.d_state, 4 * dataset.recipe.pairs))
        if "data.context" in config.elastic:
            data = replace(data, context=max(data.context, int(dataset.index["tokens"].max()) - 1))
        config = replace(config, model=model, data=data)
    return config


def with_vocabulary(config: TrainConfig, needed: int) -> TrainConfig:
    """The config, with a vocabulary that holds the data's `needed` ids."""
    size = config.model.vocab_size or needed
    if size < needed:
        advice = (
            "Prepare the data with that model's tokenizer"
            if config.init_from
            else "Set it to 0 to follow the data"
        )
        raise UserError(
            f"model.vocab_size is {size:,}, and the data's tokenizer has {needed:,} ids. {advice}."
        )
    if size > 1.05 * needed:
        warn(
            f"The model has {size:,} ids and the data only {needed:,}. --model.vocab_size 0 follows the data."
        )
    return replace(config, model=replace(config.model, vocab_size=size))


def open_corpus(config: TrainConfig) -> Feed:
    sampler = open_sampler(config)
    for message in [*sampler.repeat_warnings(config.steps * config.batch.size), *sampler.padding_warnings()]:
        warn(message)
    tokens, first = config.validation.tokens, sampler.datasets[0]
    # In a mix, each media set is validated on a sampler of its own.
    mixed = sampler.datasets if len(sampler.datasets) > 1 else ()
    media = [_sampler(config, [each], [1.0]) for each in mixed if isinstance(each, MediaDataset)]
    for each in [sampler, *media] if tokens else []:
        if not each.validation_samples(tokens):
            warn(f"{each.datasets[0].path} has no validation tokens, so the run is not validated on it.")
    validates = tokens > 0 and any(each.validation_samples(tokens) for each in [sampler, *media])
    return replace(
        feed_of(sampler),
        tokenizer=first.tokenizer(),
        validate=partial(_validate, sampler, media, tokens) if validates else None,
        reshuffle=partial(_reshuffle, config, sampler),
    )


@dataclass(frozen=True)
class _LaterSamples:
    """A sampler's samples from `start` on."""

    sampler: Sampler
    start: int

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.sampler.batch([self.start + index for index in indices])

    def target_count(self, indices: Sequence[int]) -> int:
        return self.sampler.target_count([self.start + index for index in indices])

    def epochs(self, total_samples: int) -> float:
        return self.sampler.epochs(self.start + total_samples)


def _reshuffle(config: TrainConfig, sampler: Sampler, shuffle: int, start: int) -> _LaterSamples:
    samples = config.steps * config.batch.size
    if sampler.epochs(samples) <= 1 < (epochs := sampler.epochs(start + samples)):
        warn(f"The run will repeat data: with that of {config.init_from}, it makes {epochs:.2f} epochs.")
    if shuffle:  # Seeds lie below 2^63, so this order is no other seed's.
        sampler = _sampler(config, sampler.datasets, list(config.data.weights.values()), shuffle << 63)
    return _LaterSamples(sampler, start)


def feed_of(sampler: Sampler) -> Feed:
    """Without a tokenizer or validation."""
    return Feed(
        batches=sampler,
        fingerprint=sampler.fingerprint,
        vocab_size=sampler.vocab_size,
        recipe=sampler.recipe,
        picture_features=sampler.picture_features,
        sound_features=sampler.sound_features,
    )


def _sampler(
    config: TrainConfig,
    datasets: Sequence[Dataset | MediaDataset],
    weights: list[float],
    seed_offset: int = 0,
) -> Sampler:
    return Sampler(
        datasets,
        weights,
        context=config.data.context,
        seed=config.seed + seed_offset,
        reset_documents=config.data.reset_documents,
        readout=config.model.readout,
    )


def _validate(sampler: Sampler, media: Sequence[Sampler], tokens: int, engine: "Engine") -> dict[str, float]:
    figures = {}
    if (loss := _mean_loss([sampler], tokens, engine)) is not None:
        figures = {
            "validation_loss": loss,
            "validation_perplexity": math.exp(loss) if loss < 700 else math.inf,
        }
    if (loss := _mean_loss(media, tokens, engine)) is not None:
        figures["validation_media_loss"] = loss
    return figures


def _mean_loss(samplers: Sequence[Sampler], tokens: int, engine: "Engine") -> float | None:
    """Over the targets of the validation splits; None if they have none."""
    ranks, size = engine.team.ranks, VALIDATION_PASSES_PER_READ * engine.micro
    losses, targets = [], 0
    for sampler in samplers:
        # Every rank gets equally many samples. Those past the end carry no loss.
        share = math.ceil(sampler.validation_samples(tokens) / ranks.world_size)
        own = range(ranks.rank * share, (ranks.rank + 1) * share)
        for start in range(0, share, size):
            batch = sampler.validation_batch(own[start : start + size], tokens)
            losses.append(engine.summed_loss(batch))
            targets += int((batch.targets != NO_LOSS).sum())
    if not losses:
        return None
    pooled = engine.team.pool(loss=sum(losses), targets=targets)
    return sum(pooled["loss"]) / sum(pooled["targets"]) if any(pooled["targets"]) else None
