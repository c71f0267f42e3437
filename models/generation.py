"""Greedy and sampled continuations: one prefill, then a token at a time from the state."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.models.intervention import Intervention
from trapezia.models.language_model import LanguageModel
from trapezia.models.media import Media
from trapezia.models.state import ModelState, select_rows, stack_states
from trapezia.models.streaming import prefill


@dataclass(frozen=True)
class Sampling:
    """Draw at `temperature` from the `top_k` likeliest tokens (0: all) that make up `top_p`."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise UserError(f"temperature is {self.temperature}, and must be above 0 to sample.")
        if self.top_k < 0:
            raise UserError(f"top_k is {self.top_k}, and must not be negative.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, and must be above 0 and at most 1.")


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    stop_tokens: Collection[int] = (),
    min_new_tokens: int = 0,
    sampling: Sampling | None = None,
    vocab_size: int | None = None,
    intervention: Intervention | None = None,
    media: Sequence[Media | None] | None = None,
    read: Sequence[tuple[Tensor, ModelState]] | None = None,
) -> list[list[int]]:
    """Continue each prompt, and return its new tokens without the stop token. No `sampling` is greedy.

    No stop token is chosen before `min_new_tokens`, and no id from `vocab_size` (the model's, unpadded) on.
    `media` holds each prompt's own, in row 0. `read` is what `prefill` gave for each, if they have been read.

    Each prompt is read alone, with no padding, and draws from a stream keyed by the seed and its own
    tokens. So a prompt continues alike in any batch.
    """
    if any(len(prompt) == 0 for prompt in prompts):
        raise UserError("A prompt has no tokens. Give some text, or a BOS or EOS token to start from.")
    outputs: list[list[int]] = [[] for _ in prompts]
    if not prompts or max_new_tokens < 1:
        return outputs
    read = read or [
        prefill(model, torch.tensor([prompt]), intervention=intervention, media=own)
        for prompt, own in zip(prompts, media or [None] * len(prompts), strict=True)
    ]
    hidden, state = torch.cat([last for last, _ in read]), stack_states([state for _, state in read])
    generators = (
        [torch.Generator().manual_seed(prompt_seed(sampling.seed, prompt)) for prompt in prompts]
        if sampling
        else []
    )
    active = list(range(len(prompts)))

    for step in range(max_new_tokens):
        logits = model.logits(hidden)[:, : vocab_size or model.config.vocab_size].float()
        if not logits.isfinite().all():
            raise UserError("The model's logits are not finite. Try fp32, or another checkpoint.")
        if step < min_new_tokens:
            logits[:, list(stop_tokens)] = -math.inf
        chosen = (
            draw_tokens(logits, sampling, [generators[i] for i in active]) if sampling else logits.argmax(-1)
        )
        tokens = chosen.tolist()
        going = [row for row, token in enumerate(tokens) if token not in stop_tokens]
        for row in going:
            outputs[active[row]].append(tokens[row])
        if not going or step == max_new_tokens - 1:
            break
        if len(going) < len(active):
            active, state, chosen = [active[row] for row in going], select_rows(state, going), chosen[going]
        hidden, state = model.features(chosen.unsqueeze(1), state, intervention=intervention)
        hidden = hidden[:, 0]
    return outputs


def prompt_seed(seed: int, prompt: Sequence[int]) -> int:
    """Derive the seed of a prompt's own stream of random numbers."""
    digest = hashlib.sha256(repr((seed, *map(int, prompt))).encode()).digest()
    return int.from_bytes(digest[:4], "little")


def draw_tokens(logits: Tensor, sampling: Sampling, generators: Sequence[torch.Generator]) -> Tensor:
    """Sample one id from each row of (b, vocabulary) logits, with that row's generator."""
    ranked, ids = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = (ranked.double() / sampling.temperature).softmax(-1)
    likelier = probabilities.cumsum(-1) - probabilities
    cumulative = probabilities.masked_fill(likelier >= sampling.top_p, 0).cumsum(-1)
    uniform = torch.stack([torch.rand(1, generator=one, dtype=torch.float64) for one in generators])
    return ids.gather(-1, torch.searchsorted(cumulative, uniform.to(ids.device) * cumulative[:, -1:]))[:, 0]
