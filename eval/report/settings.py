"""Everything in which a group's runs differ: configuration, environment and evaluation."""

from collections.abc import Iterator
from typing import Any

from trapezia.eval.report.arms import ABSENT, differing, recipe
from trapezia.eval.report.comparison import Comparison
from trapezia.eval.report.members import Member, flatten, without_secrets
from trapezia.eval.report.outcomes import Outcome

Differing = dict[str, list[list[str]]]  # setting -> for each arm, the values of its runs

RUN_FIELDS = ("data_fingerprint", "mixer_code", "backend", "versions", "commit", "ranks", "device")
EVALUATION_FIELDS = (
    *("protocol", "data", "tokenizer", "precision", "backend"),
    *("intervention", "intervention_code", "limit"),
)
LONGEST_VALUES = 40


def differing_settings(comparison: Comparison) -> Differing:
    """Keys of config.yaml as they are, of run.json after `run:`, and of an evaluation after its name."""
    arms = comparison.group.arms
    found = differing([[each for member in arm.members for each in _of_run(member)] for arm in arms])
    seeds = [[", ".join(str(each) for each in sorted(arm.seeds))] if arm.seeds else [] for arm in arms]
    if any(each != seeds[0] for each in seeds):
        found["seed"] = seeds
    for benchmark in comparison.benchmarks:
        found |= differing(
            [
                [_of_evaluation(benchmark.name, outcome) for outcome in outcomes if outcome.evaluation]
                for outcomes in benchmark.outcomes.values()
            ]
        )
    return found


def settings_sentence(comparison: Comparison) -> str:
    parts = []
    for key, columns in differing_settings(comparison).items():
        values = " vs ".join(" / ".join(column) or ABSENT for column in columns)
        notes = [values] if len(values) <= LONGEST_VALUES else []
        if all(key in member.ignored for member in comparison.group.members):
            notes.append(comparison.group.members[0].ignored[key])
        parts.append(f"{key} ({'; '.join(notes)})" if notes else key)
    return f"The runs differ in: {', '.join(parts)}." if parts else "The runs differ in no setting."


def _of_run(member: Member) -> Iterator[dict[str, Any]]:
    """The settings of each of its starts: a run may resume on other hardware, or with newer code."""
    for attempt in member.attempts or [{}]:
        facts = {**member.provenance, **attempt}
        yield recipe(member) | flatten({key: facts.get(key) for key in RUN_FIELDS}, "run: ")


def _of_evaluation(name: str, outcome: Outcome) -> dict[str, Any]:
    settings = {field: getattr(outcome.evaluation, field) for field in EVALUATION_FIELDS}
    return flatten(without_secrets(settings), f"{name}: ")
