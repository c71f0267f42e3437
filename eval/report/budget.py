"""What a model was given: parameters, tokens and arithmetic. More of any is an advantage in itself."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean

from trapezia.data.manifest import MediaManifest, read_manifest
from trapezia.data.order import Mixture
from trapezia.errors import UserError, is_transient
from trapezia.eval.report.members import Member
from trapezia.models.costs import parameter_count, training_flops_per_token

RESOURCES = {"tokens": "tokens", "parameters": "parameters", "flops": "FLOPs"}
TOLERANCE = 0.01  # Rotation alone adds a few tenths of a percent to the parameters.


@dataclass(frozen=True)
class Budget:
    """Of one run up to a step, or the mean over an arm's seeds. None is unknown."""

    parameters: int | None = None
    tokens: int | None = None
    flops: float | None = None
    epochs: float | None = None  # over the set that is repeated most

    def against(self, baseline: "Budget") -> list[str]:
        """What is unequal, as in "4× the tokens"."""
        found = []
        for name, noun in RESOURCES.items():
            own, theirs = getattr(self, name), getattr(baseline, name)
            if own and theirs and max(own / theirs, theirs / own) > 1 + TOLERANCE:
                found.append(f"{own / theirs:.3g}× the {noun}")
        return found


def budget_at(member: Member, step: int) -> Budget:
    if not member.config:
        return Budget()
    parameters, per_token = _size(member)
    tokens, epochs = member.history.tokens_at(step), _epochs(member)
    return Budget(
        parameters,
        tokens,
        per_token and float(per_token * tokens),
        epochs and epochs * step / member.last_step,
    )


def budget_so_far(members: Sequence[Member]) -> Budget:
    """The mean over an arm's runs. One that diverged counts only if all did."""
    sound = [each for each in members if not each.divergence] or members
    return mean_budget([budget_at(each, each.history.step) for each in sound])


def mean_budget(budgets: Sequence[Budget]) -> Budget:
    def mean(name: str) -> float | None:
        known = [value for each in budgets if (value := getattr(each, name)) is not None]
        return fmean(known) if known else None

    parameters, tokens = (
        None if value is None else round(value) for value in map(mean, ("parameters", "tokens"))
    )
    return Budget(parameters, tokens, mean("flops"), mean("epochs"))


def _size(member: Member) -> tuple[int | None, int | None]:
    """Parameters, and training FLOPs a token. Counting a user's mixer would run its code."""
    if "parameters" in member.provenance:
        return member.provenance["parameters"], member.provenance.get("flops_per_token")
    model = member.model
    if model is None or model.has_own_mixer or not model.vocab_size:
        return None, None
    return parameter_count(model), training_flops_per_token(model, member.context or 0)


@lru_cache(maxsize=256)
def _epochs(member: Member) -> float | None:
    """Of the whole run. Where run.json lacks them, text that still lies in its place tells."""
    if "epochs" in member.provenance or not (member.data_weights and member.context):
        return member.provenance.get("epochs")
    try:
        manifests = [read_manifest(Path(path)) for path in member.data_weights]
    except (UserError, OSError) as error:
        if is_transient(error):
            raise
        return None
    mixture = Mixture(list(member.data_weights.values()))
    shares = " ".join(f"{each.fingerprint}*{n}" for each, n in zip(manifests, mixture.quotas, strict=True))
    is_same = hashlib.sha256(shares.encode()).hexdigest()[:16] == member.data_fingerprint
    if not is_same or any(isinstance(each, MediaManifest) for each in manifests):
        return None
    sizes = [(each.tokens - each.validation_tokens - 1) // member.context for each in manifests]
    return float((mixture.counts(member.last_step * member.config["batch.size"]) / sizes).max())
