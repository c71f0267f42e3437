"""Which batches a run takes, so that one that starts from another's weights does not replay its batches."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from trapezia.errors import UserError
from trapezia.files import read_json
from trapezia.models.checkpoint import CONFIG
from trapezia.models.loading import locate
from trapezia.train.config import TrainConfig
from trapezia.train.feed import Feed


@dataclass(frozen=True)
class DataOrder:
    """Is fixed when a run begins, and is stored with each of its checkpoints.

    Nothing here depends on a model, so arms whose sources took the same batches do so too.

    Args:
        stream: The data, the context and the seed, which give a sample's index its meaning; or empty.
        batch_size: Samples in a step.
        generation: Runs that came before this one, along its chain of `init_from`.
        shuffle: 0 for the seed's own order, or else the generation that drew a new one.
        start: The index of the run's first sample.
    """

    stream: str = ""
    batch_size: int = 0
    generation: int = 0
    shuffle: int = 0
    start: int = 0


def with_data_order(feed: Feed, config: TrainConfig, resumed: Path | None) -> Feed:
    """The feed in the order of the checkpoint that is `resumed`, or else in that of a new run."""
    order = DataOrder(f"{feed.fingerprint}/{config.data.context}/{config.seed}", config.batch.size)
    if config.init_from is not None:
        order = _read_order(resumed)[0] if resumed else _follow(order, locate(config.init_from), config)
    batches = feed.batches
    if feed.reshuffle is not None and (order.shuffle or order.start):
        batches = feed.reshuffle(order.shuffle, order.start)
    return replace(feed, batches=batches, order=asdict(order))


def _follow(order: DataOrder, source: Path, config: TrainConfig) -> DataOrder:
    """Go on from the source's last sample, or draw an order that no run of the chain has had."""
    before, step = _read_order(source)
    order = replace(order, generation=before.generation + 1)
    if config.init_order == "repeat":
        return replace(order, stream="")  # The source has been further, so no run can go on from here.
    # A task's samples never run out, and its curriculum begins anew.
    if config.init_order == "continue" and before.stream == order.stream and config.task.name is None:
        return replace(order, shuffle=before.shuffle, start=before.start + step * before.batch_size)
    return replace(order, shuffle=order.generation)


def _read_order(checkpoint: Path) -> tuple[DataOrder, int]:
    """The order of the run that saved it, and its step. One that does not say took the seed's own."""
    fields = read_json(checkpoint / CONFIG)
    try:
        order, step = DataOrder(**fields.get("data_order", {})), fields.get("step")
        return (replace(order, stream=""), 0) if step is None else (order, step)
    except TypeError as error:
        raise UserError(f"{checkpoint / CONFIG} has a damaged data_order. Restore it from a copy.") from error
