"""Which batches a run takes after `init_from` or `branch_from`, so that it does not replay its source's."""

from dataclasses import dataclass, replace
from pathlib import Path

from trapezia.console import warn
from trapezia.data.manifest import is_prepared, read_manifest
from trapezia.data.order import Mixture
from trapezia.data.positions import Position, place_sets
from trapezia.data.sampler import Stretches, count_windows, fingerprint_mix
from trapezia.errors import UserError
from trapezia.files import read_json
from trapezia.models.checkpoint import CONFIG
from trapezia.models.loading import locate
from trapezia.train.branch import Source
from trapezia.train.config import TrainConfig


@dataclass(frozen=True)
class DataOrder:
    """Which batches a run takes. It is fixed when the run begins, and is stored with each checkpoint.

    Nothing here depends on the model. So if the sources of two arms took the same batches, the arms do too.

    Attributes:
        stream: The data, the context and the seed, which give a sample's index its meaning. It is empty if
            no later run may continue from this one's position.
        batch_size: The number of samples in a step.
        generation: The number of runs before this one, along its chain of `init_from`.
        shuffle: 0 for the seed's own order, or else the generation that drew a new order.
        start: The index of the first sample of step 1. A branch that changes its batches counts them from 0
            at its own first step, so its `start` is negative.
        sets: Where each prepared set stood at index 0: first those of the mix, then those that it dropped.
    """

    stream: str = ""
    batch_size: int = 0
    generation: int = 0
    shuffle: int = 0
    start: int = 0
    sets: tuple[Position, ...] = ()

    @property
    def seed_offset(self) -> int:
        """Seeds lie below 2^63, so no other seed gives the order of a `shuffle`."""
        return self.shuffle << 63


def choose_order(
    config: TrainConfig, fingerprint: str, resumed: Path | None, source: Source | None = None
) -> DataOrder:
    """Return the order of a new branch of `source`, of the `resumed` checkpoint, or else of a new run."""
    order = DataOrder(_name_stream(config, fingerprint), config.batch.size)
    if source is not None:
        return _continue_source(order, source)
    if resumed and (config.init_from or config.branch_from):
        return _read_order(resumed)[0]
    return _follow_source(order, locate(config.init_from), config) if config.init_from else order


def _name_stream(config: TrainConfig, fingerprint: str) -> str:
    carried = f"/{config.batch.size}x{config.data.carry_steps}" if config.data.carry_state else ""
    return f"{fingerprint}/{config.data.context}/{config.seed}{carried}"


def _follow_source(order: DataOrder, source: Path, config: TrainConfig) -> DataOrder:
    """Continue after the source's last sample, or draw an order that no run of the chain has had."""
    before, step = _read_order(source)
    order = replace(order, generation=before.generation + 1)
    if config.init_order == "repeat":
        return replace(order, stream="")  # The source has been further, so no run can continue from here.
    # A task never runs out of samples, and its curriculum begins anew.
    if config.init_order == "continue" and before.stream == order.stream and config.task.name is None:
        start = before.start + step * before.batch_size
        return replace(order, shuffle=before.shuffle, start=start, sets=before.sets)
    return replace(order, shuffle=order.generation)


def _continue_source(order: DataOrder, source: Source) -> DataOrder:
    """Take the batches that the source would have taken next, or else go on where it left each set."""
    config, before = source.config, _read_order(source.checkpoint)[0]
    before = replace(before, batch_size=config.batch.size)
    stream = _name_stream(config, source.provenance["data_fingerprint"])
    if (stream, before.batch_size) == (order.stream, order.batch_size):
        return before
    return replace(
        before,
        stream=before.stream and order.stream,
        batch_size=order.batch_size,
        start=-source.step * order.batch_size,
        sets=_advance_sets(before, source) if config.data.weights else (),
    )


def _advance_sets(order: DataOrder, source: Source) -> tuple[Position, ...]:
    """Return where the source's sets stand at its step."""
    config, samples = source.config, order.start + source.step * order.batch_size
    mixture = Mixture(list(config.data.weights.values()))
    sets = order.sets or _find_sets(order, source, mixture)
    steps = sets[0].readings[-1].window // config.data.context
    stretches = Stretches(order.batch_size if config.data.carry_state else 1, steps)
    if rest := -samples % (stretches.rows * steps):
        warn(
            f"The source's rows are in the middle of their texts, whose last {rest * config.data.context:,} "
            f"tokens the branch leaves out. They are at their ends every {steps:,} steps."
        )
    windows = count_windows(mixture, samples, stretches).tolist()
    return (*map(Position.advance, sets, windows), *sets[len(windows) :])


def _find_sets(order: DataOrder, source: Source, mixture: Mixture) -> tuple[Position, ...]:
    """Identify the sets of a run of an earlier release, which stored only a fingerprint of the whole mix."""
    config = source.config
    found = [
        read_manifest(Path(path)).fingerprint if is_prepared(path) else "" for path in config.data.weights
    ]
    if fingerprint_mix(found, mixture) != source.provenance["data_fingerprint"]:
        raise UserError(
            f"{', '.join(config.data.weights)} no longer holds the data of {source.run.path}, so the branch "
            "cannot tell which text was trained on.",
            f"Restore it, or correct the path in {source.run.config}.",
        )
    return place_sets(found, config.data.context, config.seed + order.seed_offset)


def _read_order(checkpoint: Path) -> tuple[DataOrder, int]:
    """Read a checkpoint's data order and step. One that stores no order took the seed's own."""
    fields = read_json(checkpoint / CONFIG)
    try:
        stored, step = {**fields.get("data_order", {})}, fields.get("step")
        sets = tuple(map(Position.from_json, stored.pop("sets", ())))
        order = DataOrder(**stored, sets=sets)
        return (replace(order, stream=""), 0) if step is None else (order, step)
    except (TypeError, KeyError) as error:
        raise UserError(
            f"{checkpoint / CONFIG} has a damaged data_order.", "Restore it from a copy."
        ) from error
