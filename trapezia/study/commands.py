"""The commands that take a study from text to report."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trapezia.config import parse_value
from trapezia.data.manifest import MANIFEST
from trapezia.data.media.stream_tasks import StreamFolder
from trapezia.errors import UserError
from trapezia.eval.probes.options import suits
from trapezia.eval.results import RESULT_FILE, fingerprint
from trapezia.runs import RunFolder
from trapezia.study.config import STREAM_FLAGS, Study, StudyData
from trapezia.study.effects import check_effects
from trapezia.study.folder import StudyFolder
from trapezia.study.runs import Run, runs_of
from trapezia.study.sample import STANDARD_LIBRARY, is_sampled
from trapezia.study.stamps import Stamps, unless_unreadable
from trapezia.study.steps import ALLOW_EDITED, CONTENT, Step
from trapezia.train.config import TrainConfig
from trapezia.train.schedule import saves_at, validates_at, warmup_steps

SMOKE = "smoke-"
SMOKE_STEPS = 50
SMOKE_ITEMS = 2
SMOKE_STREAMS = 256
REPORT_FORMATS = (".html", ".md", ".csv", ".json")
SOURCE_FLAGS = ("text_field", "subset", "split", "revision", "encoding")
READ_BOOKS = ("eval pg19", "probe perplexity", "probe state", "probe phase")
SINGLE_ITEM = ("probe phase",)
TRAINING_PROBE = "pg19-probe"  # the name of its results
SECRET_KEY = "deepspeed.settings"  # It may hold the key of a logging service.


def steps_of(study: Study, folder: StudyFolder, *, smoke_only: bool = False) -> list[Step]:
    """Every step, each after those that it needs."""
    is_library = study.data.sources == (STANDARD_LIBRARY,) and not study.data.books
    study = replace(study, data=_as_stored(study.data, folder))
    runs = runs_of(study)
    steps = []
    if any(map(_uses_study_data, runs)) and not study.data.streams:
        if not study.data.sources:
            raise UserError(
                f"The study has no text. Set data.sources (try {STANDARD_LIBRARY}), or train.data.path to a "
                "prepared data set."
            )
        if study.data.tokenizer is None:
            steps.append(_tokenizer(study.data, folder))
            study = replace(study, data=replace(study.data, tokenizer=str(folder.tokenizer)))
    before_data, before_training = _names(steps), []
    if study.smoke or smoke_only:
        smoke = _smoke_test(study, runs, folder.smoke, before_data)
        before_data, before_training = _names(smoke[:1]), _names(smoke[-1:])
        steps += smoke
    if not smoke_only:
        data = _preparation(study, runs, folder, before_data)
        prepared = _names(data[-1:])
        placed = [_placed(run, study, folder) for run in runs]
        training = [_training(run, folder, [*prepared, *before_training]) for run in placed]
        steps += [*data, *_in_arrays(training), *_results(study, placed, folder, prepared)]
    check_effects(study, runs, steps, folder)
    if repeated := [name for name, count in Counter(_names(steps)).items() if count > 1]:
        raise UserError(f"Two steps would be called {repeated[0]}. Rename an arm, a cell or an evaluation.")
    if is_library:  # Some Pythons hold near copies of a file, which the user cannot take out.
        steps = [
            replace(step, held_out=False) if str(folder.held_out) in step.command else step for step in steps
        ]
    stamps = Stamps(folder)
    return [
        replace(step, stamps=stamps.of(step.command)) if step.command[0] in ("eval", "probe") else step
        for step in steps
    ]


def _as_stored(data: StudyData, folder: StudyFolder) -> StudyData:
    """A sample lies in the study's folder by the time that any step runs."""
    if not is_sampled(data):
        return data
    books = data.books or (str(folder.held_out) if data.hold_out else None)
    no_flags: dict[str, Any] = dict.fromkeys(SOURCE_FLAGS)
    return replace(data, sources=(str(folder.sample),), books=books, **no_flags)


def _uses_study_data(run: Run) -> bool:
    return not (run.settings.get("data.path") or run.settings.get("data.mix") or run.config().task.name)


def _command_of(evaluation: Mapping[str, Any]) -> str:
    return " ".join(str(evaluation.get("command", "")).split())


def _reads_study_streams(study: Study, evaluation: Mapping[str, Any]) -> bool:
    is_aperture = _command_of(evaluation) == "eval aperture"
    return is_aperture and bool(study.data.streams) and not evaluation.get("data")


def _source_words(data: StudyData) -> list[str]:
    return [*data.sources, *_flags({flag: getattr(data, flag) for flag in SOURCE_FLAGS})]


def _tokenizer(data: StudyData, folder: StudyFolder) -> Step:
    flags = _flags({"vocab_size": data.vocab_size, "out": folder.tokenizer})
    return Step("tokenizer", ["tokenizer", *_source_words(data), *flags], str(folder.tokenizer))


def _preparation(
    study: Study, runs: Sequence[Run], folder: StudyFolder, needs: list[str], prefix: str = ""
) -> list[Step]:
    data = study.data
    is_scored = any(_reads_study_streams(study, evaluation) for evaluation in study.evaluations.values())
    if not (is_scored or any(map(_uses_study_data, runs))):
        return []
    if data.streams:
        flags = {name: getattr(data, name) or None for name in STREAM_FLAGS}
        command = ["aperture", "streams", data.streams, *_flags({**flags, "out": folder.data})]
        return [Step(f"{prefix}streams", command, str(StreamFolder(folder.data).index), needs)]
    flags = {name: getattr(data, name) for name in ("tokenizer", "max_tokens", "validation_tokens")}
    command = ["prepare", *_source_words(data), *_flags({**flags, "out": folder.data})]
    name = f"{prefix}prepare"
    parts = [
        Step(f"{name}-{part}", [*command, "--part", f"{part}/{data.parts}"], str(folder.data), needs)
        for part in range(data.parts if data.parts > 1 else 0)
    ]
    join = Step(name, command, str(folder.data / MANIFEST), _names(parts) or needs)
    return [*(replace(part, array=f"{name}-parts") for part in parts), join]


def _placed(run: Run, study: Study, folder: StudyFolder, suffix: str = "") -> Run:
    prepared = StreamFolder(folder.data).train if study.data.streams else folder.data
    settings: dict[str, Any] = {"data.path": str(prepared)} if _uses_study_data(run) else {}
    if study.data.books and run.settings.get("probe.data"):
        settings["probe.data"] = study.data.books
    return run.changed({**settings, "run_dir": f"{folder.runs / run.place}{suffix}"})


def _run_folder(run: Run) -> RunFolder:
    return RunFolder(Path(run.settings["run_dir"]))


def _training(run: Run, folder: StudyFolder, needs: list[str], prefix: str = "") -> Step:
    # Unlike an evaluator's flags, a setting may have to be put back to false or to nothing.
    settings = {
        key: json.dumps(value) if isinstance(value, bool | dict | None) else value
        for key, value in run.labelled_settings.items()
    }
    private = {}
    if run.settings.get(SECRET_KEY):  # A command is copied to lists, scripts and logs, and shown by `ps`.
        path = str(folder.private / f"{fingerprint([settings[SECRET_KEY]])}.json")
        private[path], settings[SECRET_KEY] = settings[SECRET_KEY], path
    return Step(
        name=f"{prefix}train-{run.name}",
        command=["train", "--config", run.preset, *_flags(settings)],
        output=str(_run_folder(run).finished),
        needs=needs,
        ranks=run.ranks,
        steps=run.config().steps,
        stamps={} if _allows_edits(run) else _mixer_stamps(run),
        private=private,
    )


def _mixer_stamps(run: Run) -> dict[str, str]:
    """A queued job has its own copy of the user's mixer, and is replaced once that is out of date."""
    model = run.config().model
    if model.has_own_mixer:
        from trapezia.models.own_mixers import mixer_digest

        with unless_unreadable():
            return {model.mixer: CONTENT + mixer_digest(model.mixer)}
    return {}


def _allows_edits(run: Run) -> bool:
    return bool(run.settings.get("allow_edited_mixer"))


def _in_arrays(training: list[Step]) -> list[Step]:
    """A sweep of one-GPU runs is one array. Larger runs are easier to follow as jobs with names."""
    return [replace(step, array="train") if step.ranks == 1 else step for step in training]


def _results(
    study: Study, runs: Sequence[Run], folder: StudyFolder, prepared: list[str], prefix: str = ""
) -> list[Step]:
    """Every evaluation of every run, and the report."""
    evaluations = [
        step
        for run in runs
        for name in study.evaluations
        if (step := _evaluation(study, name, run, folder, prepared, prefix)) is not None
    ]
    files = [word for suffix in REPORT_FORMATS for word in ("--out", str(folder.report.with_suffix(suffix)))]
    command = [*_report_command(study, runs), *(run.settings["run_dir"] for run in runs), *files]
    if command[0] != "tracking":  # What was evaluated by hand in the runs' folders is not the study's.
        command += ["--evaluations", *study.evaluations, TRAINING_PROBE]
    elif any(map(_runs_own_code, runs)):
        command += ["--trust_code", *([ALLOW_EDITED] if any(map(_allows_edits, runs)) else [])]
    needs = [*(f"{prefix}train-{run.name}" for run in runs), *_names(evaluations)]
    return [*evaluations, Step(f"{prefix}report", command, str(folder.report), needs, summary=True)]


def _report_command(study: Study, runs: Sequence[Run]) -> list[str]:
    if all(run.config().task.name for run in runs):
        return ["tracking"]
    commands = map(_command_of, study.evaluations.values())
    return ["aperture", "report"] if "eval aperture" in commands else ["compare"]


def _evaluation(
    study: Study, name: str, run: Run, folder: StudyFolder, prepared: list[str], prefix: str
) -> Step | None:
    """None where the model has nothing for the probe to measure."""
    evaluation, config, place = study.evaluations[name], run.config(), f"evaluations.{name}"
    command = _command_of(evaluation)
    flags = {flag: value for flag, value in evaluation.items() if flag != "command"}
    ranks = parse_value(f"{place}.ranks", int, flags.pop("ranks", 1))
    held_out = parse_value(f"{place}.held_out", bool, flags.pop("held_out", True))
    if not command.startswith(("eval ", "probe ")) or command.count(" ") > 1:
        raise UserError(f"{place}.command must name an evaluator or a probe, such as `eval pg19`.")
    if ranks < 1 or flags.keys() & {"name", "out", "help"}:
        raise UserError(f"{place} may not set name, out or help, and its ranks must be at least 1.")
    if command == "eval aperture" and flags.get("data") == "validation":
        raise UserError(f"{place}.data must be a folder of streams. Write `split: validation` instead.")
    kind, probe = command.split()
    if kind == "probe" and not (config.init_from or suits(probe, config.model)):
        return None
    if _runs_own_code(run):
        flags["trust_code"] = True
    if _allows_edits(run):
        flags["allow_edited_mixer"] = True
    if command in READ_BOOKS and not flags.get("data"):
        flags["data"] = study.data.books
    if _reads_study_streams(study, evaluation):
        flags["data"] = folder.data
    if flags.get("data") == "validation":
        flags["data"] = _validated_on(config)
    if prefix == SMOKE and command not in SINGLE_ITEM:
        flags["limit"] = SMOKE_ITEMS
    run_folder, words = _run_folder(run), _flags({"name": name, **flags})
    reads_prepared = any(Path(word).is_relative_to(folder.data) for word in words)
    return Step(
        name=f"{prefix}{name}-{run.name}",
        command=[*command.split(), str(run_folder.path), *words],
        output=str(run_folder.evaluation(config.steps) / name / RESULT_FILE),
        needs=[f"{prefix}train-{run.name}", *(prepared if reads_prepared else [])],
        ranks=ranks,
        array=f"{prefix}evaluate-{run.name}" + (f"-on-{ranks}" if ranks > 1 else ""),
        held_out=held_out,
    )


def _runs_own_code(run: Run) -> bool:
    """The user's own study names or trusts the mixer, so its checkpoints need no second consent."""
    return run.config().model.has_own_mixer or run.config().trust_code


def _validated_on(config: TrainConfig) -> str:
    return config.data.path or next(iter(config.data.mix))


def _smoke_test(study: Study, runs: Sequence[Run], folder: StudyFolder, needs: list[str]) -> list[Step]:
    """One seed of every arm, in its real shape, on a little data of its own."""
    real = [run for run in runs if run.seed == study.seeds[0]]
    tokens = (SMOKE_STEPS + 1) * max(run.config().tokens_per_step for run in real)
    little = replace(study.data, parts=1, max_tokens=min(tokens, study.data.max_tokens or tokens))
    little = replace(little, train_streams=SMOKE_STREAMS, test_streams=SMOKE_ITEMS)
    steps = _preparation(replace(study, data=little), real, folder, needs, SMOKE)
    prepared = _names(steps)
    short = [_placed(_shortened(run), study, folder, _smoke_suffix(run)) for run in real]
    for run, original in zip(short, real, strict=True):
        whole, halfway = _training(run, folder, prepared, SMOKE), (run.config().steps + 1) // 2
        save = replace(
            whole,
            name=f"{SMOKE}save-{run.name}",
            command=[*whole.command, "--stop_at", str(halfway)],
            output=str(_run_folder(run).checkpoint(halfway)),
            stops=True,
        )
        projected = original.config().steps * len(study.seeds)
        pauses = {cause: count * len(study.seeds) for cause, count in _pauses(original, run, study).items()}
        steps += [save, replace(whole, needs=[save.name], projected_steps=projected, projected_pauses=pauses)]
    return [*steps, *_results(study, short, folder, prepared, SMOKE)]


def _pauses(real: Run, short: Run, study: Study) -> dict[str, float]:
    """The real run's scheduled validations, saves and probes, in units of one of the short run's."""
    config, tokens = real.config(), short.config().validation.tokens
    periods = config.validation.every, config.checkpoint.every, config.checkpoint.milestone_every
    events = {config.steps}.union(*(range(every, config.steps, every) for every in periods if every))
    validations = sum(validates_at(config, step) for step in events)
    prepared = study.data.validation_tokens if _uses_study_data(real) else None
    scored = min(config.validation.tokens, prepared or config.validation.tokens)
    return {
        "validation": validations * (max(1, scored / tokens) if tokens and not config.task.name else 1),
        "save": sum(saves_at(config, step) for step in events),
        "probe": validations * config.probe.books / SMOKE_ITEMS,
    }


def _smoke_suffix(run: Run) -> str:
    """Any change of settings, ranks or mixer code gives another folder, and so a new measurement."""
    return "-".join(["", run.digest, *(stamp[-6:] for stamp in _mixer_stamps(run).values())])


def _shortened(run: Run) -> Run:
    config = run.config()
    steps = min(SMOKE_STEPS, config.steps)
    return run.changed(
        {
            "steps": steps,
            # The same fraction of so few steps would start at the peak rate.
            "optimizer.warmup_fraction": min(1.0, warmup_steps(config.optimizer, config.steps) / steps),
            "validation.tokens": min(config.validation.tokens, config.tokens_per_step),
            "optimizer.cooldown_steps": min(config.optimizer.cooldown_steps, steps // 2),
            "probe.books": SMOKE_ITEMS,
        }
    )


def _flags(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            words += [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
    return words


def _names(steps: Sequence[Step]) -> list[str]:
    return [step.name for step in steps]
