"""Plan the steps that take a study from text to report.

The order of each command's flags is part of its step's key. Changing it would make every stored study run its
finished steps again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trapezia.config import parse_value
from trapezia.data.manifest import MANIFEST
from trapezia.data.media.stream_tasks import StreamFolder
from trapezia.data.tasks import is_tested_by_report
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.registry import find_evaluator
from trapezia.eval.results import RESULT_FILE, fingerprint
from trapezia.runs import RunFolder
from trapezia.selection import SELECTION_FILE
from trapezia.study.baselines import add_baseline_steps, choose_evaluations, plan_for_baseline
from trapezia.study.config import (
    COMMAND_LINE,
    PLACING_KEYS,
    SOURCE_KEYS,
    STANDARD_LIBRARY,
    STREAM_KEYS,
    Study,
    StudyData,
)
from trapezia.study.effects import check_effects
from trapezia.study.folder import StudyFolder
from trapezia.study.inputs import InputReader, stamp_mixer
from trapezia.study.primary import check_primary, read_fixed_primary
from trapezia.study.runs import Run, list_runs, list_trunks, name_arm_in_errors, split_by_arm
from trapezia.study.smoke import (
    SMOKE,
    SMOKE_ITEMS,
    SMOKE_STEPS,
    choose_smoke_runs,
    count_pauses,
    make_smoke_suffix,
    shorten,
)
from trapezia.study.stacks import stack_steps
from trapezia.study.steps import (
    SECRET_KEY,
    Evaluate,
    MakeStreams,
    ReadText,
    Select,
    Step,
    Train,
    expand_steps,
    follow_selection,
    format_flags,
    format_settings,
    read_steps,
)
from trapezia.study.tuning import check_candidates
from trapezia.train.config import PROBE_NAME

SMOKE_STREAMS = 256
REPORT_FORMATS = (".html", ".md", ".csv", ".json")
PREPARATION_KEYS = ("tokenizer", "vocab_size", "max_tokens", "validation_tokens", "parts")


def plan_steps(study: Study, folder: StudyFolder, *, smoke_only: bool = False) -> list[Step]:
    """List every step of a study, each after those that it needs. Nothing is written."""
    if not study.arms:
        return _plan_without_arms(choose_evaluations(study), folder, smoke_only)
    scores_standard_library = study.data.sources == (STANDARD_LIBRARY,) and not study.data.books
    study = choose_evaluations(replace(study, data=_point_at_sample(study.data, folder)))
    runs = list_runs(study)
    for sweep in split_by_arm([run for run in runs if run.candidate and run.seed == study.seeds[0]]):
        with name_arm_in_errors(sweep[0].group, sweep[0].arm):
            check_candidates(sweep)

    steps = []
    if _read_study_data(runs) and not study.data.streams:
        if not study.data.sources:
            raise UserError(
                "The study has no text.",
                f"Set data.sources (try {STANDARD_LIBRARY}), or train.data.path to a prepared data set.",
            )
        if study.data.tokenizer is None:
            steps.append(_plan_tokenizer(study.data, folder))
            study = replace(study, data=replace(study.data, tokenizer=str(folder.tokenizer)))
    before_data, before_training = _names(steps), []
    if study.smoke or smoke_only:
        smoke = _plan_smoke_test(study, runs, folder.smoke, before_data)
        before_data, before_training = _names(smoke[:1]), _names(smoke[-1:])
        steps += smoke
    if not smoke_only:
        steps += (data := _plan_data(study, runs, folder, before_data))
        prepared = _names(data[-1:])
        placed = [_place_run(run, study, folder) for run in runs]
        steps += _plan_runs(study, placed, folder, [*prepared, *before_training])
        steps += _plan_results(study, placed, folder, prepared)

    steps = add_baseline_steps(study, steps, folder)
    _check_plan(study, runs, steps, folder)
    if study.stack:
        steps = stack_steps(steps, runs)
    reader = InputReader(folder)

    def stamp(step: Step) -> Step:
        if step.candidates:
            candidates = {name: stamp(each) for name, each in step.candidates.items()}
            stamps = {place: digest for each in candidates.values() for place, digest in each.stamps.items()}
            return replace(step, candidates=candidates, stamps=stamps)
        # Some Pythons hold near copies of a file, which the user cannot take out.
        if scores_standard_library and _reads(step, str(folder.held_out)):
            step = replace(step, held_out=False)
        if isinstance(step.action, Evaluate):
            step = replace(step, stamps=reader.stamp_evaluation(step.action))
        return step

    return list(map(stamp, steps))


def _names(steps: Sequence[Step]) -> list[str]:
    return [step.name for step in steps]


# Data


def _point_at_sample(data: StudyData, folder: StudyFolder) -> StudyData:
    """Make the steps read the sample, which lies in the study's folder by the time that any of them runs."""
    if not data.is_sampled:
        return data
    books = data.books or (str(folder.held_out) if data.hold_out else None)
    unset: dict[str, Any] = dict.fromkeys(SOURCE_KEYS)
    return replace(data, sources=(str(folder.sample),), books=books, **unset)


def _read_study_data(runs: Sequence[Run]) -> bool:
    return any(run.uses_study_data for run in [*runs, *list_trunks(runs)])


def _format_source(data: StudyData) -> list[str]:
    return [*data.sources, *format_flags({key: getattr(data, key) for key in SOURCE_KEYS})]


def _plan_tokenizer(data: StudyData, folder: StudyFolder) -> Step:
    flags = format_flags({"vocab_size": data.vocab_size, "out": folder.tokenizer})
    command = ["tokenizer", *_format_source(data), *flags]
    return Step("tokenizer", command, str(folder.tokenizer), action=ReadText(data.source))


def _plan_data(
    study: Study, runs: Sequence[Run], folder: StudyFolder, needs: list[str], prefix: str = ""
) -> list[Step]:
    """Plan the streams, or the preparation of the text. The last step completes the data."""
    data = study.data
    is_scored = any(_reads_study_streams(study, name) for name in study.evaluations)
    if not (is_scored or _read_study_data(runs)):
        return []
    if data.streams:
        flags = {key: getattr(data, key) or None for key in STREAM_KEYS}
        command = ["aperture", "streams", data.streams, *format_flags({**flags, "out": folder.data})]
        output, streams = StreamFolder(folder.data).index, MakeStreams(data.clips, data.held_out_clips)
        return [Step(f"{prefix}streams", command, str(output), needs, action=streams)]

    flags = {key: getattr(data, key) for key in ("tokenizer", "max_tokens", "validation_tokens")}
    command = ["prepare", *_format_source(data), *format_flags({**flags, "out": folder.data})]
    name, action = f"{prefix}prepare", ReadText(data.source, data.tokenizer)
    parts = [
        Step(
            name=f"{name}-{part}",
            command=[*command, "--part", f"{part}/{data.parts}"],
            output=str(folder.data),
            needs=needs,
            array=f"{name}-parts",
            action=action,
        )
        for part in range(data.parts if data.parts > 1 else 0)
    ]
    return [*parts, Step(name, command, str(folder.data / MANIFEST), _names(parts) or needs, action=action)]


# Training


def _place_run(run: Run, study: Study, folder: StudyFolder, suffix: str = "", trunk_suffix: str = "") -> Run:
    """Give a run its folder, its trunk's checkpoint, and the study's data and books."""
    prepared = StreamFolder(folder.data).train if study.data.streams else folder.data
    settings: dict[str, Any] = {"data.path": str(prepared)} if run.uses_study_data else {}
    if study.data.books and run.settings.get("probe.data"):
        settings["probe.data"] = study.data.books
    if run.trunk:
        trunk = _place_run(run.trunk, study, folder, trunk_suffix)
        run = replace(run, trunk=trunk)
        settings["branch_from"] = str(trunk.training.run.checkpoint(run.branch_at))
    return run.with_settings({**settings, "run_dir": f"{folder.runs / run.relative_path}{suffix}"})


def _plan_runs(study: Study, runs: Sequence[Run], folder: StudyFolder, needs: list[str]) -> list[Step]:
    """Plan the trunks, the runs that are sure to be trained, the selections, and the runs that follow those.

    A sweep of one-GPU runs is one array. Larger runs are easier to follow as jobs with names. An array starts
    as a whole, so runs that wait for different things lie in different arrays.
    """

    def plan(run: Run, array: str) -> Step:
        return replace(_plan_training(run, folder, needs), array=array if run.ranks == 1 else None)

    steps = [plan(trunk, "trunks") for trunk in list_trunks(runs)]
    for run in runs:
        if not run.candidate or run.seed in study.sweep_seeds:
            steps.append(plan(run, f"train-from-{run.trunk.name}" if run.trunk else "train"))
    for own in split_by_arm([run for run in runs if run.candidate]):
        steps.append(selection := _plan_selection(study, own))
        array = f"train-{own[0].arm_name}-chosen" if own[0].ranks == 1 else None
        for seed in study.further_seeds:
            alike = [run for run in own if run.seed == seed]
            candidates = {run.candidate: _plan_training(run, folder, needs) for run in alike}
            steps.append(
                follow_selection(f"train-{alike[0].chosen_name}", selection, candidates, array=array)
            )
    return steps


def _plan_selection(study: Study, runs: Sequence[Run], prefix: str = "") -> Step:
    """Plan the choice among one arm's candidates, given its runs of every candidate and seed."""
    sweep = [run for run in runs if run.seed in study.sweep_seeds]
    other_seeds = list(dict.fromkeys(run.seed for run in runs if run.seed in study.further_seeds))
    path = sweep[0].training.run.path.parent.with_name(SELECTION_FILE)
    keys = [key for key in sweep[0].tuned_keys if key not in PLACING_KEYS]
    flags = format_flags({"tuned": keys or None, "other_seeds": other_seeds or None, "out": path})
    return Step(
        name=f"{prefix}select-{sweep[0].arm_name}",
        command=["select", *(run.settings["run_dir"] for run in sweep), *flags],
        output=str(path),
        needs=[f"{prefix}train-{run.name}" for run in sweep],
        summary=True,
        action=Select(path),
    )


def _plan_training(run: Run, folder: StudyFolder, needs: list[str], prefix: str = "") -> Step:
    flags = format_settings(run.training.settings)
    private = {}
    if run.settings.get(SECRET_KEY):  # A command is copied to lists, scripts and logs, and shown by `ps`.
        path = str(folder.private / f"{fingerprint([flags[SECRET_KEY]])}.json")
        private[path], flags[SECRET_KEY] = flags[SECRET_KEY], path
    return Step(
        name=f"{prefix}train-{run.name}",
        command=["train", "--config", run.preset, *format_flags(flags)],
        output=str(run.training.run.finished),
        needs=[*needs, *([f"{prefix}train-{run.trunk.name}"] if run.trunk else [])],
        ranks=run.ranks,
        steps=run.config.steps,
        stamps={} if run.config.allow_edited_mixer else stamp_mixer(run.config.model),
        action=run.training,
        private=private,
    )


# Evaluations and the report


def _plan_results(
    study: Study, runs: Sequence[Run], folder: StudyFolder, prepared: list[str], prefix: str = ""
) -> list[Step]:
    """Plan every evaluation of every run, and the report."""
    evaluations: list[Step] = []
    words, trained = [], []
    for own in split_by_arm(runs):
        selection = _plan_selection(study, own, prefix) if own[0].candidate else None
        # A report reads a tuned arm's runs from its selection.
        words += [selection.output] if selection else [run.settings["run_dir"] for run in own]
        for seed in dict.fromkeys(run.seed for run in own):
            candidates = [run for run in own if run.seed == seed]
            is_sweep = seed in study.sweep_seeds
            need = selection.name if selection and is_sweep else f"{prefix}train-{candidates[0].chosen_name}"
            trained.append(need)
            for name in study.evaluations:
                steps = [
                    _plan_evaluation(study, name, run, folder, need, prepared, prefix) for run in candidates
                ]
                evaluations += (
                    _evaluate_chosen(name, candidates, steps, selection, prefix)
                    if selection
                    else filter(None, steps)
                )
    words += _name_report_files(folder)
    if all(is_tested_by_report(run.config.task.name) for run in runs):
        command = ["tracking", *words]
        if any(map(_runs_own_code, runs)):  # Unlike the other reports, this one loads models.
            allows_edits = any(run.config.allow_edited_mixer for run in runs)
            command += format_flags({"trust_code": True, "allow_edited_mixer": allows_edits})
    else:
        reports = [_find_evaluator(study, name).report for name in study.evaluations]
        report = next((each for each in reports if each != Evaluator.report), Evaluator.report)
        # What was evaluated by hand in the runs' folders is not the study's.
        command = [*report, *words, "--evaluations", *study.evaluations, PROBE_NAME]
    if study.primary:
        check_primary(study.primary, study, command[0], evaluations)
        command += ["--primary", *study.primary.words]
    elif command[0] == Evaluator.report[0] and (dropped := read_fixed_primary(folder)):
        command += ["--dropped_primary", *dropped.words]
    needs = [*dict.fromkeys(trained), *_names(evaluations)]
    return [*evaluations, Step(f"{prefix}report", command, str(folder.report), needs, summary=True)]


def _name_report_files(folder: StudyFolder) -> list[str]:
    return [word for suffix in REPORT_FORMATS for word in ("--out", str(folder.report.with_suffix(suffix)))]


def _evaluate_chosen(
    name: str, runs: Sequence[Run], steps: Sequence[Step | None], selection: Step, prefix: str
) -> list[Step]:
    """Make one step of an evaluation's `steps` for the `runs` of each candidate with one seed."""
    candidates = {run.candidate: step for run, step in zip(runs, steps, strict=True) if step}
    if not candidates:
        return []
    if len(candidates) < len(runs):
        raise UserError(
            f"evaluations.{name} cannot measure every candidate of {runs[0].arm_name}.",
            "Leave it out, and run it on the chosen runs afterwards.",
        )
    array = next(iter(candidates.values())).array
    return [follow_selection(f"{prefix}{name}-{runs[0].chosen_name}", selection, candidates, array=array)]


def _plan_evaluation(
    study: Study, name: str, run: Run, folder: StudyFolder, trained_by: str, prepared: list[str], prefix: str
) -> Step | None:
    """Plan one evaluation of one run, unless the model has nothing for it to measure."""
    evaluator, config, key = _find_evaluator(study, name), run.config, f"evaluations.{name}"
    (group, evaluator_name), flags, ranks, held_out = _split_evaluation(study, name)
    if evaluator.study_data == "streams" and flags.get("data") == "validation":
        raise UserError(f"{key}.data must be a folder of streams. Write `split: validation` instead.")
    if not (config.init_from or evaluator.suits(config.model)):
        return None

    if _runs_own_code(run):
        flags["trust_code"] = True
    if config.allow_edited_mixer:
        flags["allow_edited_mixer"] = True
    if evaluator.study_data == "books" and not flags.get("data"):
        flags["data"] = study.data.books
    if _reads_study_streams(study, name):
        flags["data"] = str(folder.data)
    if flags.get("data") == "validation":
        if not config.data.weights:
            raise UserError(
                f"{key}.data is validation, and a run on a task has no such split. Name the text."
            )
        flags["data"] = next(iter(config.data.weights))
    if prefix == SMOKE and evaluator.takes_limit:
        flags["limit"] = SMOKE_ITEMS

    step_name, run_folder = f"{prefix}{name}-{run.name}", run.training.run
    try:
        flags = _check_flags(evaluator, {"name": name, **flags})
    except UserError as error:
        raise UserError(f"The step {step_name} cannot run: {error}") from error
    action = Evaluate(f"{group} {evaluator_name}", run_folder, flags)
    places = (place for places in action.inputs.values() for place in places)
    reads_prepared = any(Path(place).is_relative_to(folder.data) for place in places)
    return Step(
        name=step_name,
        command=[group, evaluator_name, str(run_folder.path), *format_flags(flags)],
        output=str(run_folder.evaluation(config.steps) / name / RESULT_FILE),
        needs=[trained_by, *(prepared if reads_prepared else [])],
        ranks=ranks,
        array=f"{prefix}evaluate-{run.chosen_name}" + (f"-on-{ranks}" if ranks > 1 else ""),
        held_out=held_out,
        action=action,
    )


def _split_evaluation(study: Study, name: str) -> tuple[list[str], dict[str, Any], int, bool]:
    """Split an evaluation into the two words of its command, its flags, its `ranks` and its `held_out`."""
    flags, key = dict(study.evaluations[name]), f"evaluations.{name}"
    command = str(flags.pop("command")).strip().split(maxsplit=1)
    ranks = parse_value(f"{key}.ranks", int, flags.pop("ranks", 1), ge=1)
    held_out = parse_value(f"{key}.held_out", bool, flags.pop("held_out", True))
    if flags.keys() & {"name", "out", "help"}:
        raise UserError(f"{key} may not set name, out or help. Leave it out.")
    return command, flags, ranks, held_out


def _find_evaluator(study: Study, name: str) -> Evaluator[Any]:
    words = str(study.evaluations[name].get("command", "")).strip().split(maxsplit=1)
    if len(words) != 2 or words[0] not in ("eval", "probe"):
        raise UserError(f"evaluations.{name}.command must name an evaluator or a probe, such as `eval pg19`.")
    return find_evaluator(" ".join(words))


def _check_flags(evaluator: Evaluator[Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Validate an evaluation's flags, and return them in a form that its command line also takes."""
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    evaluator.parse_flags(given)
    declared = evaluator.list_flags()
    for name, value in given.items():
        typed = parse_value(name, declared[name].type, value)
        items = typed if isinstance(typed, tuple) else (typed,)
        # A file may say "yes" or "500,900", where a command needs a bare flag or a word for each item.
        # Numbers are otherwise left as they were written, since their text is part of the step's key.
        if all(isinstance(item, bool | str) for item in items) or (isinstance(value, str) and len(items) > 1):
            given[name] = typed
    return {name: value for name, value in given.items() if value != ()}


def _reads_study_streams(study: Study, name: str) -> bool:
    takes_streams = _find_evaluator(study, name).study_data == "streams"
    return takes_streams and bool(study.data.streams) and not study.evaluations[name].get("data")


def _runs_own_code(run: Run) -> bool:
    """The user's own study names or trusts the mixer, so its checkpoints need no second consent."""
    return run.config.model.has_own_mixer or run.config.trust_code


# A study without arms


def _plan_without_arms(study: Study, folder: StudyFolder, smoke_only: bool) -> list[Step]:
    """Plan the evaluations of the baselines and their report, after the same on a few items."""
    steps = _plan_baselines(study, folder.smoke, [], SMOKE) if study.smoke or smoke_only else []
    if not smoke_only:
        steps += _plan_baselines(study, folder, _names(steps[-1:]), "")
    _check_names(steps)
    stamp = InputReader(folder).stamp_evaluation
    return [
        replace(step, stamps=stamp(step.action)) if isinstance(step.action, Evaluate) else step
        for step in steps
    ]


def _plan_baselines(study: Study, folder: StudyFolder, needs: list[str], prefix: str) -> list[Step]:
    def plan_example(name: str) -> Step:
        evaluator = _find_evaluator(study, name)
        command, flags, ranks, _ = _split_evaluation(study, name)
        if prefix == SMOKE and evaluator.takes_limit:
            flags["limit"] = SMOKE_ITEMS
        try:
            flags = _check_flags(evaluator, {"name": name, **flags})
        except UserError as error:
            raise UserError(f"evaluations.{name} cannot run: {error}") from error
        action = Evaluate(" ".join(command), RunFolder(Path()), flags)
        return Step(name, command, "", needs, ranks, action=action)

    steps = [
        plan_for_baseline(plan_example(evaluation), name, baseline, folder, needs, prefix)
        for name, baseline in study.baselines.items()
        for evaluation in baseline.evaluations
    ]
    names = list(dict.fromkeys(name for each in study.baselines.values() for name in each.evaluations))
    has_readouts = any(_find_evaluator(study, name).takes_video for name in names)
    command = [
        *(("aperture", "compare") if has_readouts else Evaluator.report),
        *(str(folder.baselines / name) for name in study.baselines),
        *(*_name_report_files(folder), "--evaluations", *names),
    ]
    return [*steps, Step(f"{prefix}report", command, str(folder.report), _names(steps), summary=True)]


# The smoke test


def _plan_smoke_test(study: Study, runs: Sequence[Run], folder: StudyFolder, needs: list[str]) -> list[Step]:
    """Plan a short run of one seed of every arm, in its real shape, on a little data of its own."""
    chosen = choose_smoke_runs(runs, study)
    real_runs = [run for run, _ in chosen]
    tokens = (SMOKE_STEPS + 1) * max(run.config.tokens_per_step for run in real_runs)
    tokens *= 2 if list_trunks(runs) else 1  # A branch reads on where its trunk ends.
    little_data = replace(
        study.data,
        parts=1,
        max_tokens=min(tokens, study.data.max_tokens or tokens),
        train_streams=SMOKE_STREAMS,
        test_streams=SMOKE_ITEMS,
    )
    steps = _plan_data(replace(study, data=little_data), real_runs, folder, needs, SMOKE)
    prepared, short_runs = _names(steps), []
    for real, copies in chosen:
        suffixes = [make_smoke_suffix(run) for run in (real, real.trunk) if run]
        short_runs.append(short := _place_run(shorten(real), study, folder, *suffixes))
        halfway = (short.branch_at + short.config.steps + 1) // 2
        whole = _plan_training(short, folder, prepared, SMOKE)
        save = replace(
            whole,
            name=f"{SMOKE}save-{short.name}",
            command=[*whole.command, "--stop_at", str(halfway)],
            output=str(short.training.run.checkpoint(halfway)),
            stops=True,
            action=Train(short.preset, {**short.training.settings, "stop_at": halfway}),
        )
        pauses = {cause: count * copies for cause, count in count_pauses(real, short, study).items()}
        projected = round((real.config.steps - real.branch_at) * copies)
        steps += [save, replace(whole, needs=[save.name], projected_steps=projected, projected_pauses=pauses)]
    arms = [run for run in short_runs if run.arm in study.arms]
    steps += [_plan_selection(study, own, SMOKE) for own in split_by_arm(arms) if own[0].candidate]
    return [*steps, *_plan_results(study, arms, folder, prepared, SMOKE)]


# Checks of the whole plan


def _check_plan(study: Study, runs: Sequence[Run], steps: Sequence[Step], folder: StudyFolder) -> None:
    stored = expand_steps(read_steps(folder)) if folder.description.is_file() else []
    begun = {step.action.run.path for step in stored if isinstance(step.action, Train)}
    is_begun = {folder.runs / run.relative_path for run in runs} <= begun
    check_effects(study, runs, is_begun=is_begun)
    if not is_begun:
        _check_data_is_read(study, expand_steps(steps))
    _check_names(steps)


def _check_names(steps: Sequence[Step]) -> None:
    if repeated := [name for name, count in Counter(_names(steps)).items() if count > 1]:
        raise UserError(f"Two steps would be called {repeated[0]}. Rename an arm, a cell or an evaluation.")


def _check_data_is_read(study: Study, steps: Sequence[Step]) -> None:
    """Refuse a key of `data` that the command line sets and that no step reads."""
    unread = {}
    if "tokenizer" not in _names(steps):
        unread["vocab_size"] = "data.tokenizer is set"
    if not any(isinstance(step.action, ReadText | MakeStreams) for step in steps):
        keys = (*PREPARATION_KEYS, *(() if study.data.hold_out else ("sources", *SOURCE_KEYS)))
        unread |= dict.fromkeys(keys, "every run has a data.path, a data.mix or a task of its own")
    if not any(_reads(step, str(study.data.books)) for step in steps):
        unread["books"] = "no evaluation or probe is left to read them"
    for key, reason in unread.items():
        is_set = getattr(study.data, key) != getattr(StudyData, key)
        if is_set and study.origins.get(("data", key)) == COMMAND_LINE:
            raise UserError(f"data.{key} has no effect, because {reason}. Leave it out.")


def _reads(step: Step, books: str) -> bool:
    """Whether a step scores these books, as an evaluation or in its training's probe."""
    if isinstance(step.action, Evaluate):
        return any(books in places for places in step.action.inputs.values())
    return isinstance(step.action, Train) and step.action.config.probe.data == books
