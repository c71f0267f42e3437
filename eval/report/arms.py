"""Sorting runs into groups and arms, and finding the settings in which they differ."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trapezia.eval.report.members import Member, printable

# Keys that change nothing about the model trained.
LABELS = ("run_dir", "arm", "group", "stop_at", "trust_code", "allow_edited_mixer")
# Keys that decide what a run learns. The data is held to its fingerprint, and each seed may have an
# init_from of its own.
DEFINING = (
    *("steps", "precision", "model.", "batch.size"),
    *("data.context", "data.reset_documents", "optimizer.", "task."),
)
NOT_DEFINING = ("optimizer.max_skipped",)
ABSENT = "–"
LONGEST_DERIVED_NAME = 48


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    members: Sequence[Member]  # each with a seed of its own

    @property
    def seeds(self) -> list[int]:
        return [member.seed for member in self.members if member.seed is not None]


@dataclass(frozen=True)
class Group:
    name: str
    arms: Sequence[Arm]  # the baseline first

    @property
    def members(self) -> list[Member]:
        return [member for arm in self.arms for member in arm.members]


def group_members(members: Sequence[Member]) -> list[Group]:
    """Groups and arms keep the order in which the members were given."""
    labels = {member.label("group") for member in members if member.config}
    only_label = labels.pop() if len(labels) == 1 else ""
    by_group: dict[str, list[Member]] = {}
    for member in members:
        by_group.setdefault(member.label("group") or only_label, []).append(member)
    groups = [Group(name, _arms(members)) for name, members in by_group.items()]
    if len(groups) > 1 and all(len(group.arms) == 1 for group in groups):
        # A grid with one arm: its cells are what there is to compare.
        return [Group("", [Arm(group.name or group.arms[0].name, group.members) for group in groups])]
    if len(groups) == len(groups[0].arms) == 1 and not members[0].label("arm"):
        # Runs that differ in nothing but the seed: the question is what a seed changes.
        return [Group(groups[0].name, [Arm(member.name, [member]) for member in members])]
    return groups


def recipe(member: Member) -> dict[str, Any]:
    """The settings that the seeds of one arm share."""
    return {key: value for key, value in member.config.items() if key not in (*LABELS, "seed")}


def defining_differences(first: Member, second: Member) -> list[str]:
    """The keys that make two runs different experiments."""
    keys = _differing_keys(first, second)
    return [key for key in keys if key.startswith(DEFINING) and key not in NOT_DEFINING]


def unlike_contents(first: Member, second: Member) -> list[str]:
    """What two runs are known not to share, whatever their settings call it."""
    contents: dict[str, list[set[Any]]] = {
        "training data": [{each.data_fingerprint} - {None} for each in (first, second)],
        "mixer code": [first.mixer_codes, second.mixer_codes],
    }
    return [name for name, (one, other) in contents.items() if one and other and one.isdisjoint(other)]


def edited_between(first: Member, second: Member) -> str:
    """What has one name in two runs, and was changed between them; empty if nothing was."""
    names: dict[str, list[Any]] = {
        "training data": [(each.data_weights, each.config.get("task.name")) for each in (first, second)],
        "mixer code": [each.config.get("model.mixer") for each in (first, second)],
    }
    return " and ".join(name for name in unlike_contents(first, second) if names[name][0] == names[name][1])


def differing(columns: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, list[list[str]]]:
    """For each key that does not have one value throughout, the values found in each column."""
    keys = dict.fromkeys(key for column in columns for settings in column for key in settings)
    found = {
        printable(key): [
            list(dict.fromkeys(_shown(settings.get(key)) for settings in column)) for column in columns
        ]
        for key in keys
    }
    return {key: values for key, values in found.items() if len({v for each in values for v in each}) > 1}


def _differing_keys(first: Member, second: Member) -> list[str]:
    """A setting that only one run has was added between their versions, unless the user names such keys."""
    one, other = recipe(first), recipe(second)
    return [
        key
        for key in one | other
        if one.get(key) != other.get(key) and ((key in one and key in other) or key.count(".") > 1)
    ]


def _shown(value: Any) -> str:
    if value is None:
        return ABSENT
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return printable(value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))


def _arms(members: Sequence[Member]) -> list[Arm]:
    sets: list[list[Member]] = []
    for member in members:
        if home := next((each for each in sets if _belongs(member, each)), None):
            home.append(member)
        else:
            sets.append([member])
    varied = differing([[recipe(each[0])] for each in sets if each[0].config])
    names = [_name(each, list(varied)) for each in sets]
    return [
        Arm(name if names.count(name) == 1 else f"{name} ({each[0].name})", each)
        for name, each in zip(names, sets, strict=True)
    ]


def _belongs(member: Member, arm: Sequence[Member]) -> bool:
    # A repeated seed is no new sample, so it begins another arm.
    if not member.config or not arm[0].config or any(member.seed == other.seed for other in arm):
        return False
    if member.label("arm") != arm[0].label("arm") or any(unlike_contents(member, other) for other in arm):
        return False
    # A label says that the hardware, the paths and the like do not matter. It cannot make one recipe of two.
    return not (defining_differences if member.label("arm") else _differing_keys)(member, arm[0])


def _name(members: Sequence[Member], varied: Sequence[str]) -> str:
    first = members[0]
    if first.label("arm") or len(members) == 1:
        return first.label("arm") or first.name
    name = ", ".join(f"{key.rpartition('.')[2]}={_shown(first.config.get(key))}" for key in varied)
    return name if 0 < len(name) <= LONGEST_DERIVED_NAME else f"{first.name} and {len(members) - 1} more"
