"""Turn the config that a user wrote into the one that runs.

A config leaves some settings open: to the run that its folder already holds, to the source of `branch_from`
or `init_from`, to the data, and to the hardware. `resolve_config` fills them in, for `train`, `plan` and
studies alike. Only the scan's backend is chosen later, in `backend.py`, because that takes a trial.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trapezia.config import flatten_config
from trapezia.console import warn
from trapezia.data.manifest import is_media_dataset
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError
from trapezia.eval.subject import check_same_media, read_checkpoint_recipe
from trapezia.models.checkpoint import read_config
from trapezia.models.config import SIZES_FROM_DATA, ModelConfig, check_trusted
from trapezia.models.loading import locate
from trapezia.models.mixer_base import build_mixer
from trapezia.train.branch import check_changes, has_same_parent, inherit_settings, read_source
from trapezia.train.config import TrainConfig, absolute_path, resolve_precision, should_compile
from trapezia.train.deepspeed_settings import tunes_sharding
from trapezia.train.feed import Feed, describe_sampler, open_sampler
from trapezia.train.loggers import check_loggers
from trapezia.train.memory import choose_zero_stage
from trapezia.train.optim import find_optimizer
from trapezia.train.provenance import PreviousRun, read_previous_run

# These keys decide what a run learns, and may not change when it resumes. The data is checked by its
# fingerprint and not by its path, so its folders may move.
DEFINING_KEYS = (
    *("steps", "seed", "precision", "init_order", "model.", "batch.size"),
    *("data.context", "data.reset_documents", "data.carry_", "optimizer.", "task."),
)
CHANGEABLE_KEYS = ("optimizer.max_skipped",)
MEDIA_KEYS = (
    "media_pairs",
    "picture_features",
    "sound_features",
    "readout",
    "media_bias",
    "mass_scales_step",
)


class RunMismatch(UserError):
    """The run's folder holds a run with other settings or other data."""


@dataclass(frozen=True)
class Hardware:
    """What the settings that are `auto` depend on."""

    device_type: str  # cpu or cuda
    world_size: int
    memory_bytes: float  # that one rank may use


def resolve_config(
    config: TrainConfig,
    feed: Feed | None,
    previous: PreviousRun | None = None,
    hardware: Hardware | None = None,
) -> TrainConfig:
    """Fill in what the config leaves open, and check that it continues the previous run. Nothing is written.

    Args:
        config: The user's config, after `grow_for_media`.
        feed: Its data, or None if that is not prepared yet. The previous run then gives the sizes.
        previous: The run that the folder already holds, if any.
        hardware: Decides `precision`, `deepspeed.zero_stage` and `compile`. Without it they may stay `auto`.

    Raises:
        RunMismatch: If the config or the data differs from that of the previous run.
    """
    source = None
    if previous is not None:
        stored = previous.config
        config = replace(
            config, arm=config.arm or stored.arm, group=config.group or stored.group, past=stored.past
        )
    elif config.branch_from and _holds_model(config.branch_from):  # A study's trunk may be yet to train.
        source = read_source(config.branch_from)
    if before := previous or source:
        config = _inherit_from_previous(config, before.config)
    if config.init_from is not None:
        config = replace(config, model=_take_source_model(config, config.init_from, before))
    if feed is not None:
        config = replace(config, model=_fit_vocabulary(config, feed.vocab_size))
        config = replace(config, model=_fit_media(config, feed))
    elif previous is not None:
        known = previous.config.model
        sizes = {name: getattr(config.model, name) or getattr(known, name) for name in SIZES_FROM_DATA}
        config = replace(config, model=replace(config.model, **sizes))
    if previous is not None:
        _check_same_run(config, feed, previous)
    elif source is not None:
        config = check_changes(source.config, config, source.step)
    _check_optimizer(config)
    check_loggers(config.loggers, is_resumed=previous is not None)
    return config if hardware is None else _fit_hardware(config, hardware)


def check_run(config: TrainConfig, *, data_ready: bool = True) -> TrainConfig:
    """Refuse now, in one process, what training would refuse after its wait in a queue.

    Returns the config with the resolved model and context, and with its other settings as they were.
    """
    feed = None
    if data_ready and config.task.name is None:
        config = grow_for_media(config)
        feed = describe_sampler(open_sampler(config))
    previous = read_previous_run(config.run_folder)
    if previous is None and config.init_from and not _holds_model(config.init_from):
        return config
    resolved = resolve_config(config, feed, previous)
    if previous is None and feed is not None and not config.branch_from:
        choose_recipe(resolved, feed, None)
    if resolved.model.has_own_mixer:
        build_mixer(resolved.model)  # fails if the class cannot be imported or built
    return replace(config, model=resolved.model)


def grow_for_media(config: TrainConfig) -> TrainConfig:
    """Raise the config's `elastic` keys to what its media sets need, so that `tiny` trains on any of them.

    This may change the context, so it comes before the data is opened.
    """
    paths = [path for path in config.data.weights if config.elastic and is_media_dataset(path)]
    for dataset in map(open_media_dataset, paths):
        model, data = config.model, config.data
        if "model.d_state" in config.elastic:
            # Leave room for half of the state to rotate, so that the arms of a study get the same size.
            model = replace(model, d_state=max(model.d_state, 4 * dataset.recipe.pairs))
        if "data.context" in config.elastic:
            data = replace(data, context=max(data.context, int(dataset.index["tokens"].max()) - 1))
        config = replace(config, model=model, data=data)
    return config


def choose_recipe(config: TrainConfig, feed: Feed, resumed: Path | None) -> MediaRecipe | None:
    """Return the media recipe to save: the data's, or on text alone that of the initial weights."""
    source = resumed or (locate(config.init_from) if config.init_from else None)
    if source is None or not config.model.takes_media:
        return feed.recipe
    stored = read_checkpoint_recipe(
        source, config.model if resumed else read_config(source, config.model.has_own_mixer)
    )
    if stored is None and feed.recipe is None:
        raise UserError(f"Neither {source} nor the data has media.", "Leave the model's media features out.")
    if stored and feed.recipe:
        check_same_media(source, stored, config.data.path or "data.mix", feed.recipe)
    return feed.recipe or stored


def warn_of_unused_ids(config: TrainConfig, feed: Feed) -> None:
    if (size := config.model.vocab_size) > 1.05 * feed.vocab_size:
        warn(
            f"The model has {size:,} ids and the data only {feed.vocab_size:,}. "
            "--model.vocab_size 0 follows the data."
        )


# From the previous run


def _inherit_from_previous(config: TrainConfig, before: TrainConfig) -> TrainConfig:
    """Resolve each `auto` as the run, or the source of a new branch, first resolved it."""
    if config.branch_from is not None:
        config = inherit_settings(before, config)
    deepspeed, stage = config.deepspeed, before.deepspeed.zero_stage
    if deepspeed.zero_stage == "auto" and (stage or not tunes_sharding(deepspeed.settings)):
        deepspeed = replace(deepspeed, zero_stage=stage)
    # A branch may begin to carry a state, which its source's backend need not take.
    begins_to_carry = config.data.carry_state and not before.data.carry_state
    return replace(
        config,
        deepspeed=deepspeed,
        compile=before.compile if config.compile == "auto" else config.compile,
        precision=before.precision if config.precision == "auto" else config.precision,
        backend=before.backend if config.backend == "auto" and not begins_to_carry else config.backend,
    )


def _check_same_run(config: TrainConfig, feed: Feed | None, previous: PreviousRun) -> None:
    folder = config.run_folder.path
    if feed is not None and feed.fingerprint != previous.provenance["data_fingerprint"]:
        raise RunMismatch(
            f"{folder} was trained on other data: {_name_data(config)} differs from what "
            f"{_name_data(previous.config)} held then.",
            "Restore that data, or choose another --run_dir.",
        )
    before, now = flatten_config(previous.config), flatten_config(config)
    defining = [key for key in now if key.startswith(DEFINING_KEYS) and key not in CHANGEABLE_KEYS]
    changed = [key for key in defining if before[key] != now[key]]
    # A relative path is stored as an absolute one, and stays relative here once its folder is deleted.
    if before["init_from"] not in (config.init_from, config.init_from and absolute_path(config.init_from)):
        changed.append("init_from")
    if not has_same_parent(config, previous):
        changed.append("branch_from")
    if changed:
        changes = "; ".join(f"{key} is {before[key]} there and {now[key]} here" for key in changed)
        raise RunMismatch(
            f"{folder} holds a different run: {changes}.",
            "Give only --run_dir to resume that one, or choose another --run_dir (--branch_from continues it "
            "there with changes, and --init_from starts a new run from its weights).",
        )
    if config.backend != previous.config.backend:
        warn(f"The backend changes from {previous.config.backend} to {config.backend}, so rounding differs.")


def _name_data(config: TrainConfig) -> str:
    return config.task.name or config.data.path or f"the mix {config.data.mix}"


# From `init_from`


def _take_source_model(config: TrainConfig, source: str, previous: PreviousRun | None) -> ModelConfig:
    """Return the source's model settings. The user may add media settings to a text model, and no others."""
    # A resumed run has stored them, and its source may be gone.
    model = previous.config.model if previous else read_config(locate(source), trust_code=True)
    # A user who names the mixer in model.mixer has agreed to run it.
    check_trusted(model, source, config.trust_code or model.mixer == config.model.mixer)
    stated = {
        name: value
        for name, value in asdict(config.model).items()
        if f"model.{name}" in config.stated and (value or name not in SIZES_FROM_DATA)
    }
    if not model.takes_media:
        model = replace(model, **{name: stated[name] for name in MEDIA_KEYS if name in stated})
    for name, value in stated.items():
        if value != (theirs := getattr(model, name)):
            raise UserError(
                f"model.{name} is {value}, and the model in {source} has {theirs}.",
                "Leave it out: init_from brings the model's settings.",
            )
    return model


def _holds_model(source: str) -> bool:
    """Whether the source is on this disk now. A hub id is not, nor is a run that has yet to save."""
    try:
        return Path(source).expanduser().exists() and locate(source).is_dir()
    except UserError:
        return False


# From the data


def _fit_vocabulary(config: TrainConfig, needed: int) -> ModelConfig:
    size = config.model.vocab_size or needed
    if size < needed:
        raise UserError(
            f"model.vocab_size is {size:,}, and the data's tokenizer has {needed:,} ids.",
            "Prepare the data with that model's tokenizer."
            if config.init_from or config.branch_from
            else "Set it to 0 to follow the data.",
        )
    return replace(config.model, vocab_size=size)


def _fit_media(config: TrainConfig, feed: Feed) -> ModelConfig:
    model = config.model
    if feed.recipe is None:
        if model.takes_media and not (config.init_from or config.branch_from):
            raise UserError(
                "model.picture_features or model.sound_features is set, and the data holds no media.",
                "Set them to 0 to follow the data.",
            )
        return model
    sizes = {
        "media_pairs": feed.recipe.pairs,
        "picture_features": feed.picture_features,
        "sound_features": feed.sound_features,
    }
    needed: dict[str, Any] = {name: size for name, size in sizes.items() if size}
    for name, size in needed.items():
        if getattr(model, name) not in (0, size):
            raise UserError(
                f"model.{name} is {getattr(model, name):,}, and the data has {size:,}.",
                f"Prepare the data with the frequency bank and the features of {config.init_from}."
                if config.init_from and f"model.{name}" not in config.stated
                else "Set it to 0 to follow the data.",
            )
    try:
        return replace(model, **needed)
    except UserError as error:
        # The model's own hint is to change its shape, which init_from has fixed.
        problem = (
            f"{error.problem.removesuffix('.')} in {config.init_from}." if config.init_from else str(error)
        )
        raise UserError(
            problem,
            f"The data's --media.time_pairs and twice its --media.space_pairs add up to {feed.recipe.pairs}; "
            "data that is prepared with fewer needs fewer pairs.",
        ) from error


# From the hardware


def _check_optimizer(config: TrainConfig) -> None:
    deepspeed = config.deepspeed
    wants_sharding = deepspeed.zero_stage not in ("auto", 0) or tunes_sharding(deepspeed.settings)
    if not find_optimizer(config.optimizer).elementwise and wants_sharding:
        raise UserError(
            f"The {config.optimizer.name} optimiser needs whole weights, and ZeRO would shard them.",
            "Set deepspeed.zero_stage to 0.",
        )


def _fit_hardware(config: TrainConfig, hardware: Hardware) -> TrainConfig:
    config = replace(config, precision=resolve_precision(config.precision, hardware.device_type))
    if config.deepspeed.zero_stage == "auto":
        stage = choose_zero_stage(config, hardware.world_size, hardware.device_type, hardware.memory_bytes)
        config = replace(config, deepspeed=replace(config.deepspeed, zero_stage=stage))
    return replace(config, compile=should_compile(config, hardware.device_type))
