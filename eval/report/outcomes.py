"""Each run's result on an evaluation, and the choice of checkpoints that makes a fair comparison."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trapezia.eval.measures import to_bits_per_byte
from trapezia.eval.report.arms import Group
from trapezia.eval.report.budget import Budget, budget_at
from trapezia.eval.report.measures import Measure, Sample, measure
from trapezia.eval.report.members import Member, flatten
from trapezia.eval.results import Evaluation, fingerprint, read_result

LATE_SHARE = 0.1
TRAINING = Measure("perplexity", "Perplexity, last 10% of steps", "perplexity", "headline", "batches")
VALIDATION = Measure("perplexity", "Perplexity", "perplexity", "headline", "runs")
SAMPLE_KEYS = ("data.context", "data.reset_documents")


@dataclass(frozen=True, eq=False)
class Outcome:
    member: Member
    step: int
    identity: Mapping[str, Any]  # what must be equal for two outcomes to be paired
    samples: Mapping[Measure, Sample]
    evaluation: Evaluation | None = None  # None for the losses that training logs
    absurd: Sequence[Measure] = ()  # figures that were not finite or far beyond chance, and are left out

    @property
    def is_final(self) -> bool:
        return self.step == self.member.last_step

    @property
    def weights(self) -> object:
        """Equal for outcomes of one checkpoint."""
        stored = self.evaluation and self.evaluation.model.get("fingerprint")
        return stored or (self.member, self.step)

    @property
    def budget(self) -> Budget:
        if self.evaluation and not self.member.config:
            return Budget(tokens=self.evaluation.model.get("tokens"))
        return budget_at(self.member, self.step)

    def diverged_on(self, what: Measure) -> bool:
        return bool(self.member.divergence) or any(what.key == each.key for each in self.absurd)

    def in_bits(self) -> "Outcome":
        return replace(self, samples=dict(to_bits_per_byte(*each) for each in self.samples.items()))


def counts_other_tokens(first: Outcome, second: Outcome) -> bool:
    """Whether their losses may be of different tokenizers, which makes them no more alike than two units."""
    if first.evaluation and second.evaluation:
        return first.evaluation.tokenizer != second.evaluation.tokenizer
    if first.identity["data"] == second.identity["data"]:
        return False
    return first.member.tokenizer is None or first.member.tokenizer != second.member.tokenizer


def mixes_tokenizers(outcomes: Sequence[Outcome]) -> bool:
    return any(counts_other_tokens(outcomes[0], each) for each in outcomes[1:])


def diverged(member: Member) -> Outcome:
    """Stands for a run that diverged. Whatever was measured on it is no evidence."""
    return Outcome(member, member.history.step, {}, {})


def evaluated(member: Member, step: int, folder: Path) -> Outcome:
    evaluation = read_result(folder)
    # Lengths only choose among measures, and the items of each measure are checked one by one.
    protocol = {key: value for key, value in evaluation.protocol.items() if key != "lengths"}
    identity = {
        "evaluator": evaluation.evaluator,
        "tokenizer": evaluation.tokenizer,
        **flatten(protocol, "protocol."),
        "data": evaluation.data.get("fingerprint"),  # last, since other tasks are also other data
    }
    return _screened(Outcome(member, step, identity, measure(evaluation), evaluation))


def validated(member: Member, step: int) -> Outcome:
    sample = Sample("", [np.array([member.history.validation[step]])])
    return _screened(Outcome(member, step, _logged(member, "validation.tokens"), {VALIDATION: sample}))


def trained(spans: Mapping[Member, tuple[float, int]]) -> list[Outcome]:
    """Each run's losses after the first step of its span, up to the second.

    A batch is new to the weights that score it, so the batches of a span are independent units.
    """
    inside = {
        member: (start < member.history.steps) & (member.history.steps <= stop)
        for member, (start, stop) in spans.items()
    }
    healthy = [member for member in spans if np.isfinite(member.history.loss[inside[member]]).any()]
    # A step that one run skipped is left out of all, so that they still share their batches.
    skipped = np.concatenate([[], *(member.history.skipped for member in healthy)])
    outcomes = []
    for member, (_, stop) in spans.items():
        history, samples = member.history, {}
        kept = inside[member] & ~np.isin(history.steps, skipped)
        if member in healthy and kept.any():
            samples[TRAINING] = Sample(fingerprint([history.steps[kept].tobytes()]), [history.loss[kept]])
        outcome = Outcome(member, stop, _logged(member, "batch.size"), samples)
        outcomes.append(_screened(outcome) if member in healthy else replace(outcome, absurd=[TRAINING]))
    return outcomes


def _screened(outcome: Outcome) -> Outcome:
    sound = {what: sample for what, sample in outcome.samples.items() if what.is_plausible(sample.mean)}
    return replace(outcome, samples=sound, absurd=[what for what in outcome.samples if what not in sound])


def _logged(member: Member, key: str) -> dict[str, Any]:
    data = member.data_fingerprint or member.data_weights
    return {"data": data, **{name: member.config.get(name) for name in (*SAMPLE_KEYS, key)}}


def choose_steps(group: Group, available: Mapping[Member, Collection[int]]) -> dict[Member, int]:
    """The step at which to read each run, leaving out runs that have no result there.

    That is the end of training where the baseline and another arm have reached it, else the latest
    step that all arms share. Failing both, each run gives its latest, and those are not paired.
    """
    arms: Sequence[list[Member]] = [
        [each for each in arm.members if available.get(each)] for arm in group.arms
    ]
    arms = [members for members in arms if members]
    final = [[member for member in members if member.last_step in available[member]] for members in arms]
    if final and final[0] and (len(arms) == 1 or any(final[1:])):
        return {member: member.last_step for members in final for member in members}
    reached = [{step for member in members for step in available[member]} for members in arms]
    if shared := set.intersection(*reached) if reached else set():
        step = max(shared)
        return {member: step for members in arms for member in members if step in available[member]}
    return {member: max(available[member]) for members in arms for member in members}
