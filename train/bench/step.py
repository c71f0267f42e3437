"""Time a whole training step of each arm: forward, loss, backward, clipping and AdamW, on one device."""

from collections.abc import Callable
from functools import partial

import torch

from trapezia.models.config import ModelConfig
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.models.initialise import build_model
from trapezia.train.bench.machine import Machine
from trapezia.train.bench.options import Options
from trapezia.train.bench.trials import Case, Measurement, Trial, run_trials, usable_backends
from trapezia.train.bench.variants import arms, model_name, scan_bytes_per_token
from trapezia.train.config import TrainConfig, compiles

# Small enough that the weights, and so the work, stay as they began.
LEARNING_RATE = 1e-6


def measure_step(config: TrainConfig, batch: int, machine: Machine, options: Options) -> list[Measurement]:
    backends = usable_backends(
        options, config.model, machine, training=True, checkpointing=config.activation_checkpointing
    )
    trials, skipped = [], []
    for arm in arms(config.model):
        step = None
        for backend in backends:
            case = Case("step", backend, batch, config.data.context, model_name(arm), arm.rotary_pairs > 0)
            if reason := machine.shortage(_bytes_needed(config, case)):
                skipped.append(Measurement(case, note=reason))
                continue
            step = step or _trainer(config, arm, batch, machine)
            flops = case.tokens * training_flops_per_token(arm, config.data.context)
            trials.append(Trial(case, partial(step, backend), flops))
    return run_trials("step", trials, machine, options) + skipped


def _trainer(config: TrainConfig, arm: ModelConfig, batch: int, machine: Machine) -> Callable[[str], None]:
    """A function that takes one step on a given back end."""
    model = build_model(arm, config.seed).to(machine.device)
    model.activation_checkpointing = config.activation_checkpointing
    if compiles(config, machine.device.type):
        model.compile_blocks(dynamic=False)
    inputs, targets = torch.randint(arm.vocab_size, (2, batch, config.data.context), device=machine.device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    def step(backend: str) -> None:
        model.backend = backend
        with machine.autocast():
            loss = model(inputs, targets=targets).loss
        (loss / targets.numel()).backward()
        update()

    # The first update allocates Adam's moments, which would count towards one trial's peak alone.
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    update()
    return step


def _bytes_needed(config: TrainConfig, case: Case) -> float:
    """Both arms' weights and moments, one's gradients, and its activations."""
    model = config.model
    layers = 1 if config.activation_checkpointing else model.n_layers
    activations = layers * case.tokens * scan_bytes_per_token(model, case.backend)
    return (12 * len(arms(model)) + 4) * parameter_count(model) + activations
