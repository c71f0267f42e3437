"""The manual's example mixer as a file, and mixers that do all that a user's may."""

import sys
from contextlib import contextmanager

import pytest

from support.manual import example

AWKWARD = '''
from dataclasses import dataclass

import torch
from torch import nn

from trapezia.models.mamba2 import Mamba2
from trapezia.models.mamba3 import Mamba3
from trapezia.ranks import current_ranks

SCALE = torch.tensor(0.5)


@dataclass
class Sums:
    parts: dict
    nothing: None = None


class Summing(nn.Module):
    """Weights set in the constructor, tied weights, both kinds of buffer, and a nested state."""

    def __init__(self, config, dropout=0.0):
        super().__init__()
        self.first, self.again, self.last = (nn.Linear(config.d_model, config.d_model) for _ in range(3))
        self.again.weight = self.first.weight
        nn.init.eye_(self.last.weight)
        self.gain = nn.Parameter(torch.randn(2, config.d_model))
        self.register_buffer("shift", torch.randn(config.d_model))
        self.register_buffer("ramp", torch.linspace(0, SCALE.item(), config.d_model), persistent=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden, state, resets, scan):
        sums = self.again(self.first(hidden)).cumsum(1) + (state.parts["sums"][0] if state else 0)
        mixed = self.dropout(sums.tanh()) * self.gain.sum(0) + self.shift + self.ramp
        return self.last(mixed), Sums({"sums": [sums[:, -1:], "label"]})


class Growing(nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, hidden, state, resets, scan):
        return hidden, hidden if state is None else torch.cat([state, hidden], 1)


class Fickle(nn.Module):
    """Uses its layers in an order, or else uses the one, that depends on the rank."""

    def __init__(self, config, both=True):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(config.d_model, config.d_model) for _ in range(2))
        self.order = [0, 1][:: -1 if current_ranks().rank else 1][: 1 + both]

    def forward(self, hidden, state, resets, scan, placement=None):
        return sum(self.layers[number](hidden) for number in self.order), None


class Skipless(Mamba3):
    def __init__(self, config):
        super().__init__(config)
        nn.init.zeros_(self.D)


class Second(Mamba2):
    pass
'''


@contextmanager
def working_among_mixers(folder):
    """Work in a folder that holds my_mixers.py and lab/awkward.py, and forget them afterwards."""
    (folder / "lab").mkdir(exist_ok=True)
    (folder / "lab" / "__init__.py").touch()
    (folder / "lab" / "awkward.py").write_text(AWKWARD)
    (folder / "my_mixers.py").write_text(example("my_mixers.py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        try:
            yield folder
        finally:
            forget_mixers()


def forget_mixers():
    for name in ("my_mixers", "lab", "lab.awkward"):
        sys.modules.pop(name, None)
