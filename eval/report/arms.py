"""Sort runs into groups and arms, and find what they differ in.

An arm is one recipe, trained with one or more seeds. A group holds the arms that are compared with each
other, and its first arm is the baseline.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trapezia.eval.report.runs import Budget, RunRecord, RunResult, budget_so_far, hide_secrets, printable

# Keys that change nothing about the model trained.
LABEL_KEYS = ("run_dir", "arm", "group", "stop_at", "trust_code", "allow_edited_mixer")
TRUNK = "trunk"  # stands in a recipe for `branch_from`, which is another path for each seed
# Prefixes of the keys that decide what a run learns. The data is compared by its fingerprint instead, and
# each seed may have an init_from of its own.
DEFINING_KEYS = (
    *("steps", "precision", "model.", "batch.size"),
    *("data.context", "data.reset_documents", "data.carry_", "optimizer.", "task.", TRUNK),
)
NOT_DEFINING_KEYS = ("optimizer.max_skipped",)
ABSENT = "–"
MAX_DERIVED_NAME = 48  # characters


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    runs: Sequence[RunRecord]  # each with a seed of its own

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs if run.seed is not None]


@dataclass(frozen=True)
class Group:
    name: str
    arms: Sequence[Arm]  # the baseline first

    @property
    def baseline(self) -> Arm:
        return self.arms[0]

    @property
    def runs(self) -> list[RunRecord]:
        return [run for arm in self.arms for run in arm.runs]

    @property
    def runs_by_arm(self) -> dict[str, Sequence[RunRecord]]:
        return {arm.name: arm.runs for arm in self.arms}

    @property
    def budgets(self) -> dict[str, Budget]:
        return {arm.name: budget_so_far(arm.runs) for arm in self.arms}

    def split_by_arm(self, results: Sequence[RunResult]) -> dict[Arm, list[RunResult]]:
        return {arm: [result for result in results if result.run in arm.runs] for arm in self.arms}

    def choose_steps(self, available: Mapping[RunRecord, Collection[int]]) -> dict[RunRecord, int]:
        """Choose the step at which to read each run, and leave out the runs that have no result there.

        That is the end of training if the baseline and another arm have reached it, or else the latest step
        that all arms share. Failing both, each run gives its latest result, and those are not paired.
        """
        arms = [runs for arm in self.arms if (runs := [run for run in arm.runs if available.get(run)])]
        final = [[run for run in runs if run.last_step in available[run]] for runs in arms]
        if final and final[0] and (len(arms) == 1 or any(final[1:])):
            return {run: run.last_step for runs in final for run in runs}
        reached = [{step for run in runs for step in available[run]} for runs in arms]
        if shared := set.intersection(*reached) if reached else set():
            step = max(shared)
            return {run: step for runs in arms for run in runs if step in available[run]}
        return {run: max(available[run]) for runs in arms for run in runs}


def group_runs(runs: Sequence[RunRecord]) -> list[Group]:
    """Sort runs by their `group` and `arm` labels, or else by their settings, in the order given."""
    labels = {run.label("group") for run in runs if run.config}
    only_label = labels.pop() if len(labels) == 1 else ""
    by_group: dict[str, list[RunRecord]] = {}
    for run in runs:
        by_group.setdefault(run.label("group") or only_label, []).append(run)
    groups = [Group(name, _find_arms(own)) for name, own in by_group.items()]
    if len(groups) > 1 and all(len(group.arms) == 1 for group in groups):
        # In a grid with one arm, the cells are what there is to compare.
        return [Group("", [Arm(group.name or group.baseline.name, group.runs) for group in groups])]
    if len(groups) == len(groups[0].arms) == 1 and not runs[0].label("arm"):
        # The runs differ in nothing but the seed, so the question is what a seed changes.
        return [Group(groups[0].name, [Arm(run.name, [run]) for run in runs])]
    return groups


def _find_arms(runs: Sequence[RunRecord]) -> list[Arm]:
    pools: list[list[RunRecord]] = []
    for run in runs:
        if pool := next((each for each in pools if _can_join(run, each)), None):
            pool.append(run)
        else:
            pools.append([run])
    varied = differing_values([[recipe(pool[0])] for pool in pools if pool[0].config])
    names = [_name_arm(pool, list(varied)) for pool in pools]
    return [
        Arm(name if names.count(name) == 1 else f"{name} ({pool[0].name})", pool)
        for name, pool in zip(names, pools, strict=True)
    ]


def _can_join(run: RunRecord, pool: Sequence[RunRecord]) -> bool:
    """Whether a run is one more seed of the arm that `pool` holds."""
    # A repeated seed is no new sample, so it begins another arm.
    if not run.config or not pool[0].config or any(run.seed == other.seed for other in pool):
        return False
    if run.label("arm") != pool[0].label("arm") or any(content_differences(run, other) for other in pool):
        return False
    # A label says that the hardware, the paths and the like do not matter. It cannot make one recipe of two.
    return not (defining_differences if run.label("arm") else _differing_keys)(run, pool[0])


def _name_arm(runs: Sequence[RunRecord], varied_keys: Sequence[str]) -> str:
    first = runs[0]
    if first.label("arm") or len(runs) == 1:
        return first.label("arm") or first.name
    name = ", ".join(
        f"{key.rpartition('.')[2]}={format_value(recipe(first).get(key))}" for key in varied_keys
    )
    return name if 0 < len(name) <= MAX_DERIVED_NAME else f"{first.name} and {len(runs) - 1} more"


def recipe(run: RunRecord) -> dict[str, Any]:
    """The settings that the seeds of one arm share."""
    own = {key: value for key, value in run.config.items() if key not in (*LABEL_KEYS, "seed", "branch_from")}
    return own | {TRUNK: _describe_past(run.parent) or None} if run.config else own


def _describe_past(parent: Mapping[str, Any] | None) -> str:
    """Say how a branch's past differs from that of a run with its settings, as in "to step 20 with ..."."""
    if not parent:
        return ""
    earlier = _describe_past(parent.get("parent"))
    if parent.get("same_past"):
        return earlier
    changes = hide_secrets(parent.get("changes", {}))
    keys = [key for key in sorted(changes) if key.startswith((*DEFINING_KEYS, "data"))]
    settings = "".join(f", {key}={format_value(changes[key][0])}" for key in keys)
    return "; ".join(filter(None, (earlier, f"to step {parent['step']:,}{settings}")))


def defining_differences(first: RunRecord, second: RunRecord) -> list[str]:
    """List the keys that make two runs different experiments."""
    keys = _differing_keys(first, second)
    return [key for key in keys if key.startswith(DEFINING_KEYS) and key not in NOT_DEFINING_KEYS]


def content_differences(first: RunRecord, second: RunRecord) -> list[str]:
    """List which of the training data and the mixer code are known to differ, going by their digests."""
    digests: dict[str, list[set[Any]]] = {
        "training data": [{run.data_fingerprint} - {None} for run in (first, second)],
        "mixer code": [first.mixer_codes, second.mixer_codes],
    }
    return [name for name, (one, other) in digests.items() if one and other and one.isdisjoint(other)]


def edited_between(first: RunRecord, second: RunRecord) -> str:
    """Name the data or code that has one name in two runs and two contents. Empty if there is none."""
    names: dict[str, list[Any]] = {
        "training data": [(run.data_weights, run.config.get("task.name")) for run in (first, second)],
        "mixer code": [run.config.get("model.mixer") for run in (first, second)],
    }
    edited = [name for name in content_differences(first, second) if names[name][0] == names[name][1]]
    return " and ".join(edited)


def differing_values(columns: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, list[list[str]]]:
    """For each key that does not have one value throughout, list the values found in each column."""
    keys = dict.fromkeys(key for column in columns for settings in column for key in settings)
    found = {
        printable(key): [
            list(dict.fromkeys(format_value(settings.get(key)) for settings in column)) for column in columns
        ]
        for key in keys
    }
    return {key: values for key, values in found.items() if len({v for each in values for v in each}) > 1}


def _differing_keys(first: RunRecord, second: RunRecord) -> list[str]:
    one, other = recipe(first), recipe(second)
    # A key that only one run has was added between their versions, and does not count. The exceptions are
    # keys that the user names, such as data.mix.NAME, which lie one level deeper.
    return [
        key
        for key in one | other
        if one.get(key) != other.get(key) and ((key in one and key in other) or key.count(".") > 1)
    ]


def format_compact(number: float) -> str:
    """Write 1.5e9 as 1.5B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if abs(number) >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def format_value(value: Any) -> str:
    if value is None:
        return ABSENT
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return printable(value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))
