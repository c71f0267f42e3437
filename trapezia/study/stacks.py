"""Merge a study's training steps into stacks, wherever `trapezia stack` is exact for their runs.

The study is planned and checked as if every run had a step of its own. `expand_steps` gives those back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trapezia.study.runs import Run, split_by_arm
from trapezia.study.smoke import SMOKE
from trapezia.study.steps import (
    Stack,
    Step,
    Train,
    follow_selection,
    format_flags,
    format_settings,
)
from trapezia.train.stack.limits import VARYING_KEYS, explain_unstackable, is_deep
from trapezia.train.stack.sweep import RATE, list_sweep


def can_stack(run: Run) -> bool:
    """Whether a run can be part of a stack. A branch cannot, though its config does not show it yet."""
    return run.ranks == 1 and not run.trunk and explain_unstackable(run.config) is None


def stack_steps(steps: Sequence[Step], runs: Sequence[Run]) -> list[Step]:
    """Put each stack in the place of its first run's step, and make the other steps wait for it instead."""
    by_name = {step.name: step for step in steps}
    stacks: dict[str, Step] = {}  # by the name of each step that it replaces
    for own in split_by_arm(runs):
        # The seed has no say in it, and loading a config for each would be slow.
        covered = {run.candidate: run for run in own if run.seed == own[0].seed and can_stack(run)}
        stacked = [run for run in own if run.candidate in covered]
        # Deep runs gain nothing from sharing a core, so each is a stack of one.
        apart = any(is_deep(run.config) for run in covered.values())
        stacks |= _stack_sweep(stacked, by_name, apart=apart) | _stack_smoke_runs(stacked, by_name)
        if len(stacked) == len(own):  # Otherwise the choice would decide whether the step needs a GPU.
            stacks |= _stack_further_seeds(own, by_name, apart=apart)

    def rename(name: str) -> str:
        return stacks[name].name if name in stacks else name

    merged = {rename(step.name): stacks.get(step.name, step) for step in steps}
    return [replace(step, needs=[*dict.fromkeys(map(rename, step.needs))]) for step in merged.values()]


def _stack_sweep(runs: Sequence[Run], steps: Mapping[str, Step], *, apart: bool) -> dict[str, Step]:
    """Stack the runs that are sure to be trained. Candidates share one if they differ in the rate alone."""
    alike: dict[str, list[Run]] = {}
    for run in (run for run in runs if f"train-{run.name}" in steps):
        shared = [item for item in run.settings.items() if item[0] not in VARYING_KEYS]
        alike.setdefault(run.name if apart else repr([run.preset, shared]), []).append(run)
    stacks: dict[str, Step] = {}
    for own in alike.values():
        members = [steps[f"train-{run.name}"] for run in own]
        shared_name = own[0].arm_name + (f"-{own[0].candidate}" if len(alike) > 1 else "")
        name = f"stack-{own[0].name if apart else shared_name}"
        stacks |= dict.fromkeys((step.name for step in members), _merge(name, members, own[0], "stacks"))
    return stacks


def _stack_further_seeds(runs: Sequence[Run], steps: Mapping[str, Step], *, apart: bool) -> dict[str, Step]:
    """Stack the seeds that follow a tuned arm's selection."""
    arm, examples = runs[0].arm_name, {run.candidate: run for run in runs}
    groups: dict[str, list[Step]] = {}
    for chosen in dict.fromkeys(run.chosen_name for run in runs if run.candidate):
        if step := steps.get(f"train-{chosen}"):
            groups.setdefault(f"stack-{chosen}" if apart else f"stack-{arm}-chosen", []).append(step)
    stacks: dict[str, Step] = {}
    for name, followers in groups.items():
        candidates = {
            candidate: _merge(f"{name}-{candidate}", [step.candidates[candidate] for step in followers], run)
            for candidate, run in examples.items()
        }
        array = f"stack-{arm}-chosen" if apart else None
        stack = follow_selection(name, steps[f"select-{arm}"], candidates, array=array)
        stacks |= dict.fromkeys((step.name for step in followers), stack)
    return stacks


def _stack_smoke_runs(runs: Sequence[Run], steps: Mapping[str, Step]) -> dict[str, Step]:
    """A smoke run is a stack of one, which makes no stop halfway, and whose pace projects nothing."""
    stacks: dict[str, Step] = {}
    for run in runs:
        if whole := steps.get(f"{SMOKE}train-{run.name}"):
            save = steps[f"{SMOKE}save-{run.name}"]
            stack = _merge(f"{SMOKE}stack-{run.name}", [replace(whole, needs=save.needs)], run)
            stacks |= {save.name: stack, whole.name: stack}
    return stacks


def _merge(name: str, members: Sequence[Step], run: Run, array: str | None = None) -> Step:
    """Make one step of the training steps of one arm, of which `run` is an example."""
    trainings = [step.action for step in members if isinstance(step.action, Train)]
    first, folders = trainings[0], [each.run.path for each in trainings]
    out = folders[0].parents[1 if run.candidate else 0]
    seeds = [*dict.fromkeys(each.settings["seed"] for each in trainings)]
    # Candidates that share a stack are not equal, so they have different rates.
    by_candidate = {each.run.path.parent: each for each in trainings} if run.candidate else {}
    rates = [each.settings.get(RATE) or each.config.optimizer.lr for each in by_candidate.values()]
    is_usual = folders == [Path(each["run_dir"]) for each in list_sweep(out, seeds, rates)]
    names = [] if is_usual else [str(folder.relative_to(out)) for folder in folders]
    own = {"run_dir", "seed", *([RATE] if rates else [])}
    settings = {key: value for key, value in first.settings.items() if key not in own}
    flags = format_settings(settings) | {"seeds": seeds, "rates": rates or None, "names": names or None}
    return Step(
        name=name,
        command=["stack", "--config", first.preset, *format_flags({**flags, "out": out})],
        output=str(out),
        needs=members[0].needs,
        array=array,
        steps=members[0].steps,
        action=Stack(first.preset, settings, out, seeds, rates, names),
    )
