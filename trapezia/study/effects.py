"""Refusing an axis, an arm or a `--set` that has no effect: its runs would bear a label that is not true."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any

from trapezia.data.manifest import is_media_dataset, is_prepared
from trapezia.errors import UserError
from trapezia.files import read_json
from trapezia.study.config import COMMAND_LINE, OWNED_BY_STUDY, Overrides, Place, Study, StudyData
from trapezia.study.folder import StudyFolder
from trapezia.study.runs import Run
from trapezia.study.steps import Step
from trapezia.train.config import TrainConfig, flatten_config
from trapezia.train.schedule import split_batch, warmup_steps

# A model that ignores these keys is as these values describe it, so they mislead nobody.
TRUE_ANYWAY = {"model.rope_fraction": 0, "model.mimo_rank": 1}
MEDIA_KEYS = ("model.media_pairs", "model.readout", "model.media_bias", "model.mass_scales_step")
PREPARATION_KEYS = ("tokenizer", "vocab_size", "max_tokens", "validation_tokens", "parts")
SOURCE_KEYS = ("sources", "text_field", "subset", "split", "revision", "encoding")


@dataclass(frozen=True)
class Recipe:
    """One arm in one cell of the grid."""

    run: Run  # of any seed
    layers: Mapping[Place, Overrides]  # `train`, each axis and the arm; the last has the last word
    has_media: bool

    def source(self, key: str) -> Place | None:
        return next((place for place in reversed(list(self.layers)) if key in self.layers[place]), None)

    @cached_property
    def ignored(self) -> dict[str, str]:
        return ignored_keys(self.run.config(), media=self.has_media)

    @cached_property
    def effective(self) -> dict[str, Any]:
        """Equal for two recipes that train alike."""
        config = self.run.config()
        values = flatten_config(config) | _as_applied(config, self.run.ranks)
        unread = {*OWNED_BY_STUDY, *self.ignored}
        if config.init_from:
            unread |= {key for key in values if key.startswith("model.") and key not in MEDIA_KEYS}
        return {key: value for key, value in values.items() if key not in unread}


def check_effects(study: Study, runs: Sequence[Run], steps: Sequence[Step], folder: StudyFolder) -> None:
    """Raise for the first setting, arm or cell that changes nothing."""
    recipes = list(_recipes(study, runs))
    settings = {
        (place, key): value
        for each in recipes
        for place in each.layers
        for key, value in each.layers[place].items()
    }
    # A folder that began with such runs may finish them, and its report says that they are alike. What is
    # laid over in `train` reaches no run, so leaving it out costs that folder nothing.
    is_begun = _is_begun(runs, folder)
    for (place, key), value in settings.items():
        reached = [each for each in recipes if place in each.layers]
        if place == ("train",) or not is_begun:
            _check_not_overridden(study, place, key, value, reached)
        if not is_begun and (place != ("train",) or study.origins.get((*place, key)) == COMMAND_LINE):
            _check_not_ignored(place, key, value, reached)
    if not is_begun:
        _check_distinct(recipes)
        _check_data(study, steps)


def ignored_keys(config: TrainConfig, *, media: bool) -> dict[str, str]:
    """The keys that cannot change a run, each with the reason."""
    found: dict[str, str] = {}

    def ignore(keys: Sequence[str], reason: str) -> None:
        found.update({key: reason for key in flatten_config(config) if key.startswith(tuple(keys))})

    task = config.task
    if not config.init_from:  # which brings a model that is not known yet
        found |= {f"model.{name}": reason for name, reason in config.model.ignored(media=media).items()}
    if not config.probe.data:
        ignore(["probe.lengths", "probe.books"], "probe.data is not set")
    if not config.optimizer.weight_decay:
        ignore(["optimizer.decayed"], "optimizer.weight_decay is 0")
    if task.first_length == task.last_length:
        ignore(["task.ramp"], "task.first_length equals task.last_length")
    if config.init_from or config.model.mixer == "attention":
        ignore(["task.initial_"], "only a new Mamba starts from it")
    if task.name:
        ignore(["data.context", "data.reset_documents", "validation.tokens"], "a task makes its own samples")
    else:
        ignore(["task."], "task.name is not set")
        del found["task.name"]
    return found


def _as_applied(config: TrainConfig, ranks: int) -> dict[str, Any]:
    """The settings that are rounded or filled in before they are used."""
    model, optimizer, mix = config.model, config.optimizer, config.data.mix
    applied = {
        "ranks": ranks,
        "batch.micro": split_batch(config.batch, ranks)[0],
        "data.mix": [(path, weight / sum(mix.values())) for path, weight in mix.items()],
        "optimizer.warmup_fraction": warmup_steps(optimizer, config.steps),
        "optimizer.cosine_steps": optimizer.cosine_steps or config.steps,
        "model.d_mlp": model.mlp_width,
    }
    if not model.has_own_mixer:
        applied |= {
            "model.rope_fraction": model.pairs,
            "model.attention_rope_fraction": model.attention_pairs,
            "model.kv_heads": model.kv_heads or model.d_model // model.head_dim,
        }
    return applied


def _recipes(study: Study, runs: Sequence[Run]) -> Iterator[Recipe]:
    by_label = {(run.group, run.arm): run for run in runs}
    for cells in product(*study.grid.values()):
        grid = {
            ("grid", axis, cell): study.grid[axis][cell] for axis, cell in zip(study.grid, cells, strict=True)
        }
        for arm, overrides in study.arms.items():
            run = by_label["-".join(cells), arm]
            layers: dict[Place, Overrides] = {("train",): study.train}
            layers.update([*grid.items(), (("arms", arm), overrides)])
            yield Recipe(run, layers, _has_media(study, run.config()))


def _has_media(study: Study, config: TrainConfig) -> bool:
    """A set that is yet to be prepared may."""
    if config.task.name or not config.data.weights:
        return bool(study.data.streams)
    return any(is_media_dataset(path) or not is_prepared(path) for path in config.data.weights)


def _is_begun(runs: Sequence[Run], folder: StudyFolder) -> bool:
    stored = read_json(folder.description).get("steps", ()) if folder.description.is_file() else ()
    return {f"train-{run.name}" for run in runs} <= {step.get("name") for step in stored}


def _check_not_overridden(
    study: Study, place: Place, key: str, value: Any, reached: Sequence[Recipe]
) -> None:
    winners = {source: each.layers[source][key] for each in reached if (source := each.source(key))}
    if place in winners or all(other == value for other in winners.values()):
        return
    origin, *theirs = (study.origins.get((*each, key), 0) for each in (place, *winners))
    if place == ("train",) and origin != COMMAND_LINE and origin <= max(theirs):
        return  # It is a default, and whoever wrote the arms or the grid meant to replace it.
    names = list(dict.fromkeys(map(_name, winners)))
    fix = "Take it out of the arms that are to follow it"
    if names[0].startswith("grid"):
        fix = f"Set it in that axis, or remove the axis with --set {names[0]}=null"
    raise UserError(
        f"{_where(place, key)} has no effect, because in every run it is overridden by {' or '.join(names)}. "
        f"A run's settings are `train`, then each axis, then its arm. {fix}."
    )


def _check_not_ignored(place: Place, key: str, value: Any, reached: Sequence[Recipe]) -> None:
    reasons = [each.ignored.get(key) for each in reached if each.source(key) == place]
    if reasons and all(reasons) and (key, value) not in TRUE_ANYWAY.items():
        raise UserError(f"{_where(place, key)} has no effect, because {reasons[0]}. Leave it out.")


def _check_distinct(recipes: Sequence[Recipe]) -> None:
    """One arm may be the same in two cells, as a baseline often is. A whole cell may not."""
    cells: dict[str, list[Recipe]] = {}
    for each in recipes:
        cells.setdefault(each.run.group, []).append(each)
    for group, arms in cells.items():
        for one, other in combinations(arms, 2):
            if one.effective == other.effective:
                raise UserError(
                    f"The arms {one.run.arm} and {other.run.arm}{group and ' of '}{group} would be the same "
                    f"run{_why_alike(one, other)}. Change or remove one; seeds are how a run is repeated."
                )
    seen: dict[str, str] = {}
    for group, arms in cells.items():
        if (twin := seen.setdefault(repr([each.effective for each in arms]), group)) != group:
            raise UserError(
                f"The grid's cells {twin} and {group} would hold the same runs"
                f"{_why_alike(cells[twin][0], arms[0])}. Change or remove one."
            )


def _why_alike(one: Recipe, other: Recipe) -> str:
    first, second = (flatten_config(each.run.config()) for each in (one, other))
    for key in first:
        if key in OWNED_BY_STUDY or first[key] == second[key]:
            continue
        reason = one.ignored.get(key) or other.ignored.get(key)
        if not reason and key not in one.effective:
            reason = "init_from brings the model's settings"
        return f": they differ in {key}, but {reason or f'{first[key]} and {second[key]} come to the same'}"
    layers = {**one.layers, **other.layers}
    for key in sorted(key for place in one.layers.keys() ^ other.layers.keys() for key in layers[place]):
        if (source := one.source(key)) and source == other.source(key):
            return f": {_name(source)} sets {key} in both"
    return ": no setting differs"


def _check_data(study: Study, steps: Sequence[Step]) -> None:
    names = {step.name.removeprefix("smoke-") for step in steps}
    unread = {}
    if "tokenizer" not in names:
        unread["vocab_size"] = "data.tokenizer is set"
    if not names & {"prepare", "streams"}:
        keys = (*PREPARATION_KEYS, *(() if study.data.hold_out else SOURCE_KEYS))
        unread |= dict.fromkeys(keys, "every run has a data.path, a data.mix or a task of its own")
    if not any(word.endswith(str(study.data.books)) for step in steps for word in step.command):
        unread["books"] = "no evaluation or probe is left to read them"
    for key, reason in unread.items():
        is_set = getattr(study.data, key) != getattr(StudyData, key)
        if is_set and study.origins.get(("data", key)) == COMMAND_LINE:
            raise UserError(f"data.{key} has no effect, because {reason}. Leave it out.")


def _where(place: Place, key: str) -> str:
    return f"train.{key}" if place == ("train",) else f"{key} in {_name(place)}"


def _name(place: Place) -> str:
    return ".".join(place[:2])
