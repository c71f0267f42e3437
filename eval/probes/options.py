"""The probes' defaults. Imports no torch, so help, staging and study planning are quick."""

from collections.abc import Sequence

from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval.options import default_to_held_out
from trapezia.models.config import ModelConfig

# On a non-rotary model these have nothing to measure. The other probes give what does not need a phase.
NEED_PHASE = ("perplexity", "layers")
NO_PHASE = "The model is not rotary, so it has no phase"
NEED_SCANS = ("state", "phase")  # in every layer, and of the kind that decays by a scalar and turns

NATIVE = "native"
STATE_LENGTHS = (8_000, 16_000, 32_000, 64_000)
STATE_SKIP = 2_000
PHASE_LENGTH = 16_000

LAYER_TASKS = {"lambada": "LAMBADA", "relations": "Relations"}
LAMBADA = "EleutherAI/lambada_openai"


def require_scans(probe: str, config: ModelConfig) -> None:
    if config.mixer == "attention":
        raise UserError(f"probe {probe} studies the scan, and this model has attention instead.")
    if config.attention_layers and probe in NEED_SCANS:
        raise UserError(
            f"probe {probe} needs a scan in every layer, and this model is a hybrid. "
            "`probe perplexity` and `probe layers` work on its Mamba layers."
        )
    if config.is_damped and probe in NEED_SCANS:
        raise UserError(
            f"probe {probe} needs pairs that only decay and turn, and this model's pairs are "
            f"{config.dynamics}. Give a rotary or a non-rotary checkpoint."
        )


def suits(probe: str, config: ModelConfig) -> bool:
    """Whether a probe is sure to find something to measure. A user's mixer may have no scan."""
    if config.has_own_mixer or config.mixer == "attention":
        return False
    if probe in NEED_PHASE:
        return config.rotary_pairs > 0
    return not (probe in NEED_SCANS and (config.attention_layers or config.is_damped))


def lambada_source(data: Sequence[str] | None, encoding: str | None = None) -> Source:
    """The user's passages, or else the test set that lm-eval's lambada_openai reads."""
    if not data or list(data) == [LAMBADA]:
        return Source((LAMBADA,), "text", "default", "test")
    return default_to_held_out(Source(tuple(data), encoding=encoding))
