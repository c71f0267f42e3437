"""What applying Aperture's readout adds to a training step.

    python benchmarks/readout.py

A step here is the forward and backward pass of a few layers of the 187M shape, on a batch that is mostly
media. It leaves out the head's vocabulary and the optimiser, which would only make the share smaller. The
readout has two parts: the sampler turns supports into multipliers, and each layer multiplies B and C.

Whole steps with and without the multiplication differ by less than a shared machine's noise. So each part
is also timed alone, in turn with the steps, and the share is the median of the rounds' ratios.
"""

import argparse
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
import torch

from trapezia.data.aperture.readouts import log_width, read
from trapezia.data.aperture.support import boxes, concatenate
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.clips import Clip, lay_out
from trapezia.data.media.recipe import MediaRecipe
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.models import language_model
from trapezia.models.backend import DTYPES, choose_backend
from trapezia.models.config import ModelConfig
from trapezia.models.initialise import build_model
from trapezia.models.loading import resolve_device
from trapezia.models.media import Media, make_placement, multiplied
from trapezia.readouts import READOUTS
from trapezia.tables import Table

FEATURES, VOCABULARY, TEXT_TOKENS = 768, 256, 32


def made_up_clip(recipe: MediaRecipe, tokens: int) -> Clip:
    lower, upper = torch.rand(2, tokens, 3, dtype=torch.float64).sort(0).values
    return Clip(Tokens(torch.randn(tokens, FEATURES), boxes(recipe.bank(), lower, upper)))


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """CPU time on a CPU, which other processes disturb least."""
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    started = clock()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--readout", choices=READOUTS, default="exact")
    parser.add_argument("--device")
    args = parser.parse_args()

    torch.manual_seed(0)
    keep_freed_memory()
    recipe, device = MediaRecipe(), resolve_device(args.device)
    dtype = DTYPES["bf16" if device.type == "cuda" else "fp32"]
    config = ModelConfig(
        vocab_size=VOCABULARY,
        n_layers=args.layers,
        media_pairs=recipe.pairs,
        picture_features=FEATURES,
        readout=args.readout,
    )
    backend = choose_backend(config, "auto", device, dtype, training=True, resets=True)
    model = build_model(config, 0, backend).to(device)

    size = recipe.picture_tokens
    clips = [made_up_clip(recipe, size) for _ in range(args.context // (size + TEXT_TOKENS))]
    text = np.arange(args.context - size * len(clips)) % VOCABULARY
    row = lay_out([*clips, text], args.readout)
    inputs, targets = (torch.from_numpy(each).to(device) for each in (row.inputs, row.targets))
    media = Media.from_rows(row.media, device)
    support = concatenate([clip.picture.support for clip in clips])
    keys = torch.randn(1, args.context, config.n_groups, config.rank, config.d_state, device=device)
    keys, hidden = keys.to(dtype).requires_grad_(), torch.zeros(1, args.context, 1, device=device)

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(inputs, targets=targets, media=media).loss
        loss.backward()

    def step_without() -> None:
        with patch.object(language_model, "placement_of", lambda *_: None):
            step()

    def reading() -> object:
        return torch.view_as_real(read(support, args.readout)).float(), log_width(support).float()

    def multiplying() -> None:
        placement = make_placement(config, media, hidden)
        for _ in range(2 * args.layers):  # B and C
            torch.autograd.grad(multiplied(keys, placement), keys, keys.detach())

    works = step_without, step, reading, multiplying
    _warm_up, *rounds = ([seconds(work, device) for work in works] for _ in range(args.rounds + 1))
    without, whole, data, model_side = np.array(rounds).T
    shares = {
        "the sampler's readout": data / without,
        "the model's multiplication": model_side / without,
        "both": (data + model_side) / without,
        "both, from whole steps": (data + whole) / without - 1,
    }
    rows = [[name, *(f"{f(each):+.2%}" for f in (np.median, min, max))] for name, each in shares.items()]
    note = (
        f"A step without it takes {np.median(without):.3f} s: {args.layers} layers, "
        f"{size * len(clips):,} media tokens of {args.context:,}, the {backend} scan on {device}."
    )
    print(
        Table(
            f"What the {args.readout} readout adds to a step", ("part", "median", "least", "most"), rows, note
        )
    )


if __name__ == "__main__":
    main()
