"""Time prefill and decoding, from a state that has read little and from one that has read much."""

from functools import partial

import torch
from torch import Tensor

from trapezia.console import progress
from trapezia.models.config import ModelConfig
from trapezia.models.costs import training_flops_per_token
from trapezia.models.initialise import build_model
from trapezia.models.language_model import LanguageModel
from trapezia.models.state import ModelState
from trapezia.models.streaming import PIECE_TOKENS, prefill
from trapezia.train.bench.machine import Machine
from trapezia.train.bench.options import Options
from trapezia.train.bench.trials import Case, Measurement, Trial, run_trials, usable_backends
from trapezia.train.bench.variants import model_name

SHORT_PROMPT = 100


def measure_inference(config: ModelConfig, machine: Machine, options: Options) -> list[Measurement]:
    if not (backends := usable_backends(options, config, machine, training=False)):
        return []
    model = build_model(config, seed=0, backend=backends[0]).to(machine.device).eval()
    # As in generation, one context spans all calls: autocast keeps its copies of the weights until it ends.
    with torch.no_grad(), machine.autocast():
        return run_trials("inference", _trials(model, backends, options), machine, options)


def _trials(model: LanguageModel, backends: list[str], options: Options) -> list[Trial]:
    config = model.config

    def tokens(length: int) -> Tensor:
        return torch.randint(config.vocab_size, (1, length), device=model.device)

    def next_logits(backend: str, input_ids: Tensor, state: ModelState | None) -> Tensor:
        model.backend = backend
        return model.logits(prefill(model, input_ids, state)[0])

    states = {after: _read(model, tokens(after)) for after in sorted({SHORT_PROMPT, max(options.lengths)})}
    head = 2 * config.padded_vocab_size * config.d_model  # which only the last token reaches

    def flops(length: int, after: int) -> int:
        # Attention's mean token sees half of the context, and here all that came before too.
        return length * (training_flops_per_token(config, 2 * after + length) // 3 - head) + head

    return [
        Trial(
            Case(task, backend, 1, length, model_name(config), config.rotary_pairs > 0, after),
            partial(next_logits, backend, tokens(length), state),
            flops(length, after),
        )
        for task, length in (("prefill", min(PIECE_TOKENS, *options.lengths)), ("decode", 1))
        for backend in backends
        for after, state in states.items()
    ]


def _read(model: LanguageModel, prompt: Tensor) -> ModelState | None:
    state = None
    with progress("inference, reading a prompt", prompt.shape[1]) as bar:
        for piece in prompt.split(PIECE_TOKENS, 1):
            _, state = prefill(model, piece, state)
            bar.advance(piece.shape[1])
    return state
