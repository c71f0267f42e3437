"""`trapezia bench`: time the scan, a training step, inference and the loss for one training config."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trapezia.console import log, progress
from trapezia.errors import UserError
from trapezia.kernels.backends import check_name
from trapezia.kernels.cross_entropy import linear_cross_entropy
from trapezia.models.config import ModelConfig
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.models.initialise import build_model
from trapezia.models.language_model import LanguageModel
from trapezia.models.state import ModelState
from trapezia.models.streaming import PIECE_TOKENS, prefill
from trapezia.peak_memory import peak_bytes
from trapezia.train.bench.measure import Machine, Work, measure_machine
from trapezia.train.bench.options import PARTS, Options
from trapezia.train.bench.scan import measure_scan
from trapezia.train.bench.trials import (
    Case,
    Measurement,
    Report,
    Trial,
    find_usable_backends,
    list_arms,
    name_model,
    run_trials,
    scan_bytes_per_token,
)
from trapezia.train.config import TrainConfig, should_compile
from trapezia.train.optim import build_optimizer

STAND_IN_VOCABULARY = 4096  # for a config that leaves its vocabulary to the data
LEARNING_RATE = 1e-6  # so small that the weights, and so the work, stay as they began
SHORT_PROMPT = 100  # tokens


def run_benchmarks(
    config: TrainConfig, parts: Collection[str], device: torch.device, options: Options
) -> Report:
    """Run the chosen `parts` of the benchmark on one device."""
    for backend in options.backends:
        check_name(backend)
    if "scan" in parts and (config.model.has_own_mixer or not config.model.mixer_spec.scans):
        if not (parts := [part for part in parts if part != "scan"]):
            raise UserError(
                f"The {config.model.mixer} mixer has no scan to time by itself. Choose other --parts."
            )
        log(f"Leaving out the scan: the {config.model.mixer} mixer has none to time by itself.")
    model = replace(config.model, vocab_size=config.model.vocab_size or STAND_IN_VOCABULARY)
    config = replace(config, model=model)
    batch = options.batch or (config.batch.micro if device.type == "cuda" else 1)
    machine = measure_machine(device, config.precision)
    measure: dict[str, Callable[[], list[Measurement]]] = {
        "scan": lambda: measure_scan(model, batch * config.data.context, machine, options),
        "step": lambda: measure_step(config, batch, machine, options),
        "inference": lambda: measure_inference(model, machine, options),
        "loss": lambda: measure_loss(config, batch, machine, options),
    }
    return Report(machine, {part: measure[part]() for part in PARTS if part in parts})


# The training step


def measure_step(config: TrainConfig, batch: int, machine: Machine, options: Options) -> list[Measurement]:
    """Time a whole step of each arm on one device: forward, loss, backward, clipping and the update."""
    backends = find_usable_backends(
        options, config.model, machine, training=True, checkpointing=config.activation_checkpointing
    )
    trials, skipped = [], []
    for arm in list_arms(config.model):
        step = None
        for backend in backends:
            case = Case("step", backend, batch, config.data.context, name_model(arm), arm.rotary_pairs > 0)
            if reason := machine.explain_shortage(_estimate_step_bytes(config, case)):
                skipped.append(Measurement(case, note=reason))
                continue
            step = step or _make_step(config, arm, batch, machine)
            flops = case.tokens * training_flops_per_token(arm, config.data.context)
            trials.append(Trial(case, partial(step, backend), flops))
    return run_trials("step", trials, machine, options) + skipped


def _make_step(config: TrainConfig, arm: ModelConfig, batch: int, machine: Machine) -> Callable[[str], None]:
    """Make a function that takes one step on a given backend."""
    model = build_model(arm, config.seed).to(machine.device)
    model.activation_checkpointing = config.activation_checkpointing
    if should_compile(config, machine.device.type):
        model.compile_blocks(dynamic=False)
    inputs, targets = torch.randint(arm.vocab_size, (2, batch, config.data.context), device=machine.device)
    optimizer = build_optimizer(model, replace(config.optimizer, lr=LEARNING_RATE, min_lr=0.0))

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

    # The first update allocates the optimiser's state, which would count towards one trial's peak alone.
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    update()
    return step


def _estimate_step_bytes(config: TrainConfig, case: Case) -> float:
    """Estimate the bytes of both arms' weights and moments, and of one arm's gradients and activations."""
    model = config.model
    layers = 1 if config.activation_checkpointing else model.n_layers
    activations = layers * case.tokens * scan_bytes_per_token(model, case.backend)
    return (12 * len(list_arms(model)) + 4) * parameter_count(model) + activations


# Inference


def measure_inference(config: ModelConfig, machine: Machine, options: Options) -> list[Measurement]:
    """Time prefill and decoding, after a short prompt and after a long one."""
    if not (backends := find_usable_backends(options, config, machine, training=False)):
        return []
    model = build_model(config, seed=0, backend=backends[0]).to(machine.device).eval()
    # As in generation, one context spans all calls: autocast keeps its copies of the weights until it ends.
    with torch.no_grad(), machine.autocast():
        return run_trials("inference", _make_inference_trials(model, backends, options), machine, options)


def _make_inference_trials(model: LanguageModel, backends: list[str], options: Options) -> list[Trial]:
    config = model.config

    def tokens(length: int) -> Tensor:
        return torch.randint(config.vocab_size, (1, length), device=model.device)

    def next_logits(backend: str, input_ids: Tensor, state: ModelState | None) -> Tensor:
        model.backend = backend
        return model.logits(prefill(model, input_ids, state)[0])

    states = {
        after: _read_prompt(model, tokens(after)) for after in sorted({SHORT_PROMPT, max(options.lengths)})
    }
    head = 2 * config.padded_vocab_size * config.d_model  # which only the last token reaches

    def flops(length: int, after: int) -> int:
        # Attention's mean token sees half of the context, and here all that came before too.
        return length * (training_flops_per_token(config, 2 * after + length) // 3 - head) + head

    return [
        Trial(
            Case(task, backend, 1, length, name_model(config), config.rotary_pairs > 0, after),
            partial(next_logits, backend, tokens(length), state),
            flops(length, after),
        )
        for task, length in (("prefill", min(PIECE_TOKENS, *options.lengths)), ("decode", 1))
        for backend in backends
        for after, state in states.items()
    ]


def _read_prompt(model: LanguageModel, prompt: Tensor) -> ModelState | None:
    state = None
    with progress("inference, reading a prompt", prompt.shape[1]) as bar:
        for piece in prompt.split(PIECE_TOKENS, 1):
            _, state = prefill(model, piece, state)
            bar.advance(piece.shape[1])
    return state


# The loss


def plain_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(linear(hidden, weight).float(), targets, reduction="sum")


LOSSES = {"trapezia": linear_cross_entropy, "plain": plain_cross_entropy}


def measure_loss(config: TrainConfig, batch: int, machine: Machine, options: Options) -> list[Measurement]:
    """Measure the output head and its loss, against the plain version that holds every logit."""
    model, meta = config.model, torch.device("meta")

    def counted_peak(case: Case) -> int:
        return peak_bytes(_make_loss_work(case, model, machine, meta), meta)

    trials, untimed = [], []
    for name in LOSSES:
        case = Case("forward+backward", name, batch, config.data.context)
        if reason := machine.explain_shortage(counted_peak(case)):
            untimed.append(Measurement(case, note=reason))
        else:
            flops = 6 * case.tokens * model.padded_vocab_size * model.d_model
            trials.append(Trial(case, _make_loss_work(case, model, machine, machine.device), flops))
        # A CPU is timed on a smaller batch, and may well lack the memory for the real one.
        if batch != config.batch.micro and machine.device.type == "cpu" and machine.precision == "fp32":
            case = replace(case, batch=config.batch.micro)
            untimed.append(Measurement(case, peak_bytes=counted_peak(case), note="counted, not run"))
    return run_trials("loss", trials, machine, options) + untimed


def _make_loss_work(case: Case, config: ModelConfig, machine: Machine, device: torch.device) -> Work:
    hidden = torch.randn(case.tokens, config.d_model, device=device).requires_grad_()
    weight = torch.randn(config.padded_vocab_size, config.d_model, device=device).mul_(0.02).requires_grad_()
    targets = torch.randint(config.vocab_size, (case.tokens,), device=device)

    def work() -> None:
        with machine.autocast():
            loss = LOSSES[case.backend](hidden, weight, targets)
        torch.autograd.grad(loss, (hidden, weight))

    return work
