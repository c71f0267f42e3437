"""torch's Muon in a plain loop, in which every projection is a parameter of its own."""

import pytest
import torch
from safetensors.torch import load
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from support.training import column, final_weights
from trapezia.data.dataset import open_dataset
from trapezia.data.sampler import Sampler
from trapezia.models.initialise import build_model
from trapezia.runs import RunFolder
from trapezia.train.config import load_config

MUON = {"optimizer.name": "muon", "optimizer.lr": 3e-3, "optimizer.eps": 1e-5, "steps": 4, "batch.micro": 4}
# The rows of `tiny`: z, x, B, C, Δ, the decay rate, λ and the angles; and the MLP's value and gate.
ROWS = {"in_proj": [128, 128, 64, 64, 4, 4, 4, 8], "out_proj": [64], "fc1": [128, 128], "fc2": [64]}


def train_plainly(run, data):
    """Return the losses, the first weights and the last, at the run's rates."""
    config = load_config(RunFolder(run).config)
    model, sampler = build_model(config.model, 42), Sampler([open_dataset(data)], context=32, seed=42)
    first = {name: weight.detach() for name, weight in model.named_parameters()}
    parts = {
        name: [part.clone().requires_grad_() for part in weight.split(ROWS.get(name.split(".")[-2], 10**6))]
        for name, weight in first.items()
    }
    matrices = [part for name in parts if name.split(".")[-2] in ROWS for part in parts[name]]
    rest = [
        {"params": parts[name], "weight_decay": 0.1 * ("mimo" in name)}
        for name in parts
        if name.split(".")[-2] not in ROWS
    ]
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, betas=(0.9, 0.95), eps=1e-5),
    )
    losses = []
    for step, lr in enumerate(column(run, "lr")):
        batch = sampler.batch(range(8 * step, 8 * step + 8))
        weights = {name: torch.cat(each) for name, each in parts.items()}
        logits = functional_call(model, weights, torch.from_numpy(batch.inputs)).logits
        loss = cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten())
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_([part for each in parts.values() for part in each], 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
    return losses, first, {name: torch.cat(each).detach() for name, each in parts.items()}


def check_against_torch(run, data):
    losses, first, last = train_plainly(run, data)
    assert max(column(run, "grad_norm")) > 1, "clipping was never tried"
    weights = load(final_weights(run))
    errors = {name: (weights[name] - last[name]).norm() / (last[name] - first[name]).norm() for name in last}
    # torch orthogonalises in bf16, where one rounding is 0.4%.
    assert column(run, "loss") == pytest.approx(losses, abs=1e-4)
    assert max(errors.values()) < 0.03, errors
