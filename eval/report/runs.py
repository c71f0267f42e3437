"""What a report reads: runs, their training curves and budgets, and their results. No model is loaded."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trapezia import console
from trapezia.config import read_yaml
from trapezia.data.manifest import MediaManifest, read_manifest
from trapezia.data.order import Mixture
from trapezia.errors import UserError, is_transient
from trapezia.eval.measures import Measure, Sample, to_bits_per_byte
from trapezia.eval.registry import find_builtin, read_measures
from trapezia.eval.results import (
    RESULT_FILE,
    Evaluation,
    fingerprint,
    is_finished,
    match_names,
    read_result,
)
from trapezia.eval.statistics import Vector
from trapezia.eval.tracking import list_validations
from trapezia.files import glob_paths, read_json
from trapezia.models.config import ModelConfig, added_defaults
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.runs import IMPLIED_SETTINGS, RunFolder, Spike, find_spikes, parse_step
from trapezia.selection import SELECTION_FILE, Selection, read_selection

# The two measures that come from metrics.jsonl, and not from an evaluator.
TRAINING = Measure("perplexity", "Perplexity, last 10% of steps", "perplexity", "headline", "batches")
VALIDATION = Measure("perplexity", "Perplexity", "perplexity", "headline", "runs")

RESOURCES = {"tokens": "tokens", "parameters": "parameters", "flops": "FLOPs"}
BUDGET_TOLERANCE = 0.01  # Rotation alone adds a few tenths of a percent to the parameters.

HIDDEN = "(hidden)"
SECRET_NAME = re.compile(
    r"secret|passw|credential|authorization|(api|access|private)_?key|(^|[._-]|api|auth|access)token$", re.I
)
# A URL's user and password, its query, which may be a signature, and a Hugging Face token.
SECRET_TEXT = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[\w.%-]+=\S+|\bhf_[A-Za-z0-9]{30,}")


@dataclass(frozen=True)
class History:
    """A run's training metrics, with one entry a step. The loss is NaN where the step was skipped."""

    steps: Vector = field(default_factory=lambda: np.empty(0))
    tokens: Vector = field(default_factory=lambda: np.empty(0))
    loss: Vector = field(default_factory=lambda: np.empty(0))
    validation: dict[int, float] = field(default_factory=dict)  # by step; NaN once the model has diverged
    tokens_per_second: float | None = None  # the median
    spikes: Sequence[Spike] = ()
    tracking: list[dict[str, Any]] = field(default_factory=list)  # the records of its validations on a task

    @property
    def step(self) -> int:
        """The last step recorded."""
        return int(self.steps.max(initial=0))

    @property
    def skipped(self) -> Vector:
        return self.steps[np.isnan(self.loss)]

    def tokens_at(self, step: float) -> int:
        return int(np.interp(step, self.steps, self.tokens)) if self.step else 0


@dataclass(frozen=True)
class Budget:
    """What a model was given. More of any of these is an advantage in itself. None means unknown."""

    parameters: int | None = None
    tokens: int | None = None
    flops: float | None = None  # of training, forward and backward
    epochs: float | None = None  # over the data set that is repeated most

    def differences_from(self, baseline: "Budget") -> list[str]:
        """Describe each unequal resource, as in "4× the tokens"."""
        found = []
        for name, noun in RESOURCES.items():
            own, theirs = getattr(self, name), getattr(baseline, name)
            if own and theirs and max(own / theirs, theirs / own) > 1 + BUDGET_TOLERANCE:
                found.append(f"{own / theirs:.3g}× the {noun}")
        return found


@dataclass(frozen=True, eq=False)
class RunRecord:
    """A training run as its folder records it. A folder of results without a run has an empty `config`."""

    name: str
    path: Path
    results: Mapping[str, Mapping[int, Path]]  # evaluation's name -> step -> folder; step 0 without a run
    config: Mapping[str, Any] = field(default_factory=dict)  # by dotted key, with secrets hidden
    provenance: Mapping[str, Any] = field(default_factory=dict)  # run.json
    history: History = field(default_factory=History)
    finished: bool = True
    divergence: str | None = None  # why the run counts as diverged
    selection: Selection | None = None  # the tuning that chose this run's settings

    def label(self, key: str) -> str:
        """A setting as printable text, which is empty if the setting is unset."""
        value = self.config.get(key)
        return "" if value is None else printable(str(value))

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @property
    def last_step(self) -> int:
        """The step at which training ends or will end, or 0 without a run."""
        return self.config.get("steps", 0)

    @property
    def context(self) -> int | None:
        """Tokens in the longest training sample."""
        return self.config.get("task.last_length" if self.config.get("task.name") else "data.context")

    @property
    def data_weights(self) -> dict[str, float]:
        """The weight of each prepared folder that the run was trained on."""
        path = self.config.get("data.path")
        return {path: 1.0} if path else _section(self.config, "data.mix.")

    @property
    def data_fingerprint(self) -> str | None:
        return self.provenance.get("data_fingerprint")

    @property
    def data_order(self) -> tuple[int, int]:
        """With the seed, this decides the batches. A run continues from where its `init_from` stopped."""
        order = self.provenance.get("data_order") or {}
        return order.get("shuffle", 0), order.get("start", 0)

    @property
    def parent(self) -> Mapping[str, Any] | None:
        """What run.json says of the trunk that this run branched from. Its metrics begin with the trunk's."""
        return self.provenance.get("parent")

    @property
    def attempts(self) -> list[Mapping[str, Any]]:
        """What run.json says of each start of the run."""
        found = self.provenance.get("attempts")
        return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []

    @cached_property
    def mixer_codes(self) -> set[str]:
        """The digests of a user's mixer at each start. There are several if an edit was called harmless."""
        found = [self.provenance, *self.attempts]
        return {json.dumps(each["mixer_code"], sort_keys=True) for each in found if each.get("mixer_code")}

    @cached_property
    def tokenizer(self) -> str | None:
        """The tokenizer's fingerprint, from run.json or else from any of the run's results."""
        folders = (folder for by_step in self.results.values() for folder in by_step.values())
        stored = (read_json(folder / RESULT_FILE).get("tokenizer") for folder in folders)
        return self.provenance.get("tokenizer") or next(stored, None)

    @cached_property
    def model(self) -> ModelConfig | None:
        """The model's config without `mixer_options`. None without a run, or if a setting is unknown."""
        settings = _section(self.config, "model.")
        known = {name: value for name, value in settings.items() if not name.startswith("mixer_options")}
        try:
            return ModelConfig(**known) if known else None
        except (TypeError, UserError):
            return None

    @cached_property
    def ignored_keys(self) -> dict[str, str]:
        """The keys that could not change this run's model, each with the reason."""
        if self.model is None:
            return {}
        # The data settles the vocabulary and the media features together.
        found = self.model.ignored(media=self.model.takes_media or not self.model.vocab_size)
        return {f"model.{name}": reason for name, reason in found.items()}

    def budget_at(self, step: int) -> Budget:
        """What the run had been given by a step."""
        if not self.config:
            return Budget()
        parameters, flops_per_token = self._model_size
        tokens = self.history.tokens_at(step)
        flops = flops_per_token and float(flops_per_token * tokens)
        if flops and (parent := self.parent) and parent.get("flops"):  # Its context may have been another.
            shared = min(tokens, parent["tokens"])
            flops = parent["flops"] * shared / parent["tokens"] + flops * (tokens - shared) / tokens
        return Budget(parameters, tokens, flops, self._epochs and self._epochs * step / self.last_step)

    @cached_property
    def _model_size(self) -> tuple[int | None, int | None]:
        """Parameters, and training FLOPs a token. A user's mixer is not counted: that would run its code."""
        if "parameters" in self.provenance:
            return self.provenance["parameters"], self.provenance.get("flops_per_token")
        model = self.model
        if model is None or model.has_own_mixer or not model.vocab_size:
            return None, None
        return parameter_count(model), training_flops_per_token(model, self.context or 0)

    @cached_property
    def _epochs(self) -> float | None:
        """The epochs of the whole run. If run.json lacks them, they follow from text that is unchanged."""
        if "epochs" in self.provenance or not (self.data_weights and self.context):
            return self.provenance.get("epochs")
        try:
            manifests = [read_manifest(Path(path)) for path in self.data_weights]
        except (UserError, OSError) as error:
            if is_transient(error):
                raise
            return None
        mixture = Mixture(list(self.data_weights.values()))
        quotas = zip(manifests, mixture.quotas, strict=True)
        shares = " ".join(f"{manifest.fingerprint}*{quota}" for manifest, quota in quotas)
        is_unchanged = hashlib.sha256(shares.encode()).hexdigest()[:16] == self.data_fingerprint
        if not is_unchanged or any(isinstance(each, MediaManifest) for each in manifests):
            return None
        samples = [(each.tokens - each.validation_tokens - 1) // self.context for each in manifests]
        return float((mixture.counts(self.last_step * self.config["batch.size"]) / samples).max())


def mean_budget(budgets: Sequence[Budget]) -> Budget:
    """Average each resource over the budgets in which it is known."""

    def mean(name: str) -> float | None:
        known = [value for each in budgets if (value := getattr(each, name)) is not None]
        return fmean(known) if known else None

    parameters, tokens = mean("parameters"), mean("tokens")
    return Budget(
        None if parameters is None else round(parameters),
        None if tokens is None else round(tokens),
        mean("flops"),
        mean("epochs"),
    )


def budget_so_far(runs: Sequence[RunRecord]) -> Budget:
    """Average the budgets of some runs at their latest steps. A diverged run counts only if all diverged."""
    counted = [run for run in runs if not run.divergence] or runs
    return mean_budget([run.budget_at(run.history.step) for run in counted])


# Reading runs


def read_runs(folders: Sequence[str | Path], evaluations: Collection[str] | None = None) -> list[RunRecord]:
    """Read run folders, or folders of results. `evaluations` names the only results to read.

    A tuned arm's selection.json stands for the runs that it chose.
    """
    given = [each for folder in folders for each in _list_runs(Path(folder).expanduser())]
    paths = [path for path, _ in given]
    resolved = [path.resolve() for path in paths]
    if not paths:
        raise UserError("A report needs at least one folder.", "Give run folders, with the baseline first.")
    for position, path in enumerate(paths):
        if not path.is_dir():
            raise UserError(f"{path} is not a folder.", "Give run folders, or folders of evaluation results.")
        if resolved[position] in resolved[:position]:
            raise UserError(f"{path} is given twice.", "Give each run once.")
    found = [_find_results(path) for path in paths]
    wanted = [each for own in found for each in own if evaluations is None or each.name in evaluations]
    names, runs = match_names(wanted), []
    with console.progress("reading runs", len(paths)) as progress:
        for (path, selection), name, steps in zip(given, _short_names(resolved), found, strict=True):
            results: dict[str, dict[int, Path]] = {}
            for folder in filter(names.__contains__, steps):
                results.setdefault(names[folder], {})[steps[folder]] = folder
            runs.append(replace(_read_run(path, name, results), selection=selection))
            progress.advance()
    if all(is_finished(path) for path in paths):
        # Single results were picked to be compared, whatever their folders are called.
        return [
            RunRecord(run.name, run.path, {_read_evaluator_name(run.path): {0: run.path}}) for run in runs
        ]
    return runs


def _list_runs(path: Path) -> list[tuple[Path, Selection | None]]:
    """List the folders that a path stands for, each with the selection that chose it."""
    if path.name == SELECTION_FILE and path.is_file():
        selection = read_selection(path)
        begun = [run for run in selection.runs if RunFolder(run).exists()]  # Other seeds may be waiting.
        return [(run, selection) for run in begun or selection.runs]
    # A chosen run is no less chosen for being named by its own folder, ARM/CELL/seed-N.
    beside = path.resolve().parent.parent / SELECTION_FILE
    if beside.is_file() and path.resolve() in map(Path.resolve, (selection := read_selection(beside)).runs):
        return [(path, selection)]
    return [(path, None)]


def _find_results(path: Path) -> dict[Path, int]:
    """Find the result folders under a path, each with its step, which is 0 without a run."""

    def results_in(folder: Path) -> list[Path]:
        return [file.parent for file in glob_paths(f"*/{RESULT_FILE}", folder)]

    run = RunFolder(path)
    if run.exists():
        return {folder: step for step in run.evaluated_steps() for folder in results_in(run.evaluation(step))}
    if folders := [path] if is_finished(path) else results_in(path):
        return dict.fromkeys(folders, 0)
    nested = (file.parent for depth in range(1, 5) for file in path.glob("*/" * depth + "run.json"))
    if parse_step(path) is not None and path.parent.name == "checkpoints":
        hint = f"Give its run, {path.parent.parent}."
    elif inside := next(nested, None):
        hint = f"Give the runs inside it, baseline first, such as {inside}."
    else:
        hint = "Give a run's folder."
    raise UserError(f"{path} holds neither a run (config.yaml) nor finished results ({RESULT_FILE}).", hint)


def _read_run(path: Path, name: str, results: Mapping[str, Mapping[int, Path]]) -> RunRecord:
    run = RunFolder(path)
    if not run.exists():
        return RunRecord(name, path, results)
    provenance = read_json(run.provenance) if run.provenance.is_file() else {}
    config, records = _read_config(run.config), run.read_metrics()
    history, divergence = _read_history(run, records), run.divergence(records)
    return RunRecord(name, path, results, config, provenance, history, run.finished.is_file(), divergence)


def _read_config(path: Path) -> dict[str, Any]:
    config = read_yaml(path, typed=True)
    if not all(isinstance(config.get(key), int) for key in ("seed", "steps")):
        raise UserError(f"{path} is not a run's configuration: it needs a whole `seed` and `steps`.")
    # A run from before a setting existed is the same arm as one that leaves it at its default.
    defaults = flatten(added_defaults() if "model" in config else {}, "model.")
    defaults |= IMPLIED_SETTINGS if "optimizer" in config else {}
    return defaults | flatten(hide_secrets(config))


def _read_history(run: RunFolder, records: list[dict[str, Any]]) -> History:
    try:
        steps, tokens, loss, validation, speed = (
            np.array([record.get(name) for record in records], dtype=np.float64).reshape(len(records))
            for name in ("step", "tokens", "loss", "validation_loss", "tokens_per_second")
        )
        if not np.isfinite([steps, tokens]).all() or (np.diff(steps) <= 0).any():
            raise ValueError("steps and tokens must be present, and steps must rise")
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{run.metrics} does not hold a record of numbers for each step: {error}.") from error
    loss[~np.isfinite(loss) | np.array([bool(record.get("skipped")) for record in records], bool)] = np.nan
    validated = [index for index, record in enumerate(records) if "validation_loss" in record]
    speed = speed[np.isfinite(speed)]
    return History(
        steps,
        tokens,
        loss,
        validation={int(steps[index]): float(validation[index]) for index in validated},
        tokens_per_second=float(np.median(speed)) if speed.size else None,
        spikes=find_spikes(records),
        tracking=list_validations(records),
    )


def _read_evaluator_name(folder: Path) -> str:
    return str(read_json(folder / RESULT_FILE).get("evaluator")).replace(" ", "-")


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by what is left without the leading and trailing folders that all of them share."""
    parts = [list(path.parts) for path in paths]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            for each in parts:
                del each[end]
    return [printable(str(Path(*each))) for each in parts]


def _section(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_branch = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def hide_secrets(value: Any, key: str = "") -> Any:
    """Replace keys, tokens and passwords in settings, since a report is made to be sent on.

    DeepSpeed's loggers take keys under names of their own, so no text of its settings is shown.
    """
    if isinstance(value, Mapping):
        return {name: hide_secrets(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_secrets(item, key) for item in value]
    if not isinstance(value, str):
        return value
    is_secret = key.startswith("deepspeed.settings") or SECRET_NAME.search(key)
    return HIDDEN if is_secret else SECRET_TEXT.sub(HIDDEN, value)


def printable(text: str) -> str:
    """Escape the characters that would break a line, control a terminal or fail to encode."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


# Reading results


@dataclass(frozen=True, eq=False)
class RunResult:
    """One run's result at one step: on an evaluation, or on the losses that training logged."""

    run: RunRecord
    step: int
    identity: Mapping[str, Any]  # what must be equal for two results to be paired
    samples: Mapping[Measure, Sample]
    evaluation: Evaluation | None = None  # None for logged losses
    absurd: Sequence[Measure] = ()  # figures that were not finite or far beyond chance, and are left out

    @property
    def is_final(self) -> bool:
        return self.step == self.run.last_step

    @property
    def checkpoint_id(self) -> object:
        """A value that is equal for the results of one checkpoint."""
        stored = self.evaluation and self.evaluation.model.get("fingerprint")
        return stored or (self.run, self.step)

    @property
    def budget(self) -> Budget:
        if self.evaluation and not self.run.config:
            return Budget(self.evaluation.model.get("parameters"), self.evaluation.model.get("tokens"))
        return self.run.budget_at(self.step)

    def diverged_on(self, measure: Measure) -> bool:
        return bool(self.run.divergence) or any(measure.key == each.key for each in self.absurd)

    def in_bits_per_byte(self) -> "RunResult":
        return replace(self, samples=dict(to_bits_per_byte(*each) for each in self.samples.items()))


def evaluation_result(run: RunRecord, step: int, folder: Path) -> RunResult:
    """Read a finished evaluation, and the measures that its evaluator takes from the records."""
    evaluation = read_result(folder)
    # Lengths only choose among measures, and the items of each measure are checked one by one.
    protocol = {key: value for key, value in evaluation.protocol.items() if key != "lengths"}
    evaluator = find_builtin(evaluation.evaluator)
    identity = {
        "evaluator": evaluation.evaluator,
        "tokenizer": None
        if evaluator and evaluator.pairs_across_tokenizers(evaluation)
        else evaluation.tokenizer,
        **flatten(protocol, "protocol."),
        "data": evaluation.data.get("fingerprint"),  # last, since other tasks are also other data
    }
    return _drop_absurd(RunResult(run, step, identity, read_measures(evaluation), evaluation))


def validation_result(run: RunRecord, step: int) -> RunResult:
    """Take the validation loss that a run logged at a step."""
    sample = Sample("", [np.array([run.history.validation[step]])])
    return _drop_absurd(RunResult(run, step, _log_identity(run, "validation.tokens"), {VALIDATION: sample}))


def training_results(spans: Mapping[RunRecord, tuple[float, int]]) -> list[RunResult]:
    """Take each run's training losses over its span of steps, (start, stop].

    A batch is new to the weights that score it, so the batches of a span are independent units.
    """
    inside = {
        run: (start < run.history.steps) & (run.history.steps <= stop) for run, (start, stop) in spans.items()
    }
    healthy = [run for run in spans if np.isfinite(run.history.loss[inside[run]]).any()]
    # A step that one run skipped is left out of all, so that they still share their batches.
    skipped = np.concatenate([[], *(run.history.skipped for run in healthy)])
    results = []
    for run, (_, stop) in spans.items():
        history, samples = run.history, {}
        kept = inside[run] & ~np.isin(history.steps, skipped)
        if run in healthy and kept.any():
            samples[TRAINING] = Sample(fingerprint([history.steps[kept].tobytes()]), [history.loss[kept]])
        identity = _log_identity(run, "batch.size", "data.carry_state", "data.carry_steps")
        result = RunResult(run, stop, identity, samples)
        results.append(_drop_absurd(result) if run in healthy else replace(result, absurd=[TRAINING]))
    return results


def diverged_result(run: RunRecord) -> RunResult:
    """Make an empty result for a run that diverged. Whatever was measured on it is no evidence."""
    return RunResult(run, run.history.step, {}, {})


def tokenizers_differ(results: Sequence[RunResult]) -> bool:
    """Whether some of the losses may be of different tokenizers, and so in different units."""

    def differ(first: RunResult, second: RunResult) -> bool:
        if first.evaluation and second.evaluation:
            return first.evaluation.tokenizer != second.evaluation.tokenizer
        if first.identity["data"] == second.identity["data"]:
            return False
        return first.run.tokenizer is None or first.run.tokenizer != second.run.tokenizer

    return any(differ(results[0], each) for each in results[1:])


def _drop_absurd(result: RunResult) -> RunResult:
    valid = {measure: each for measure, each in result.samples.items() if measure.is_plausible(each.mean)}
    return replace(result, samples=valid, absurd=[each for each in result.samples if each not in valid])


def _log_identity(run: RunRecord, *more_keys: str) -> dict[str, Any]:
    """What two runs must share for their logged losses to be of the same samples."""
    keys = "data.context", "data.reset_documents", *more_keys
    return {"data": run.data_fingerprint or run.data_weights, **{key: run.config.get(key) for key in keys}}
