"""What the probes cost, as ratios of CPU time within one run on one thread, with random weights.

Example:
  python benchmarks/probes.py --model 187m --layers 1
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trapezia.eval.interventions import parse_intervention
from trapezia.eval.probes.perplexity import choose_conditions, window_losses
from trapezia.eval.probes.state import time_means
from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.models.backend import choose_backend
from trapezia.models.config import ModelConfig
from trapezia.models.initialise import build_model
from trapezia.models.intervention import Site
from trapezia.models.language_model import LanguageModel
from trapezia.models.streaming import PIECE_TOKENS, prefill
from trapezia.tables import Table

MODELS = {
    "small": {"d_model": 128, "d_mlp": 256, "d_state": 32, "head_dim": 32, "mimo_rank": 2},
    "187m": {},
    "187m-siso": {"d_mlp": 1536, "mimo_rank": 1},
}
VOCAB_SIZE = 2048
STEPPED_TOKENS = 256
REPEATS = 5


def least_seconds(works: dict[str, Callable[[], object]], repeats: int = REPEATS) -> dict[str, float]:
    """The works take turns, so that a busy spell of the machine falls on all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            started = time.process_time()
            work()
            seconds[name].append(time.process_time() - started)
    return {name: min(found) for name, found in seconds.items()}


def stepped_means(model: LanguageModel, tokens: Tensor) -> Tensor:
    """The baseline: decode a token at a time, and take the statistics from the states themselves."""
    totals = torch.zeros(2, model.config.n_layers, model.config.n_heads)

    def watch(
        scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        y, after = scan(inputs, state)
        now = after.ssm[0].flatten(1)
        past = 0 * now if state is None else inputs.log_decay[0].exp().T * state.ssm[0].flatten(1)
        update = now - past
        totals[0, site.layer] += (past * update).sum(1) / (past.norm(dim=1) * update.norm(dim=1) + 1e-12)
        totals[1, site.layer] += now.norm(dim=1) ** 2
        return y, after

    state = None
    for token in tokens.split(1, dim=1):
        _, state = model.features(token, state, intervention=watch)
    return totals / tokens.shape[1]


def state_memory(model: LanguageModel, tokens: Tensor) -> list[list[str]]:
    """Must run first, since the peak only rises."""
    rows = []
    for length in (tokens.shape[1] // 8, tokens.shape[1]):
        time_means(model, tokens[:, :length], [length], 0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        rows.append([f"state statistics, peak memory at {length:,} tokens", f"{peak / 2**20:,.0f} MiB"])
    return rows


def state_speed(model: LanguageModel, tokens: Tensor) -> list[list[str]]:
    short, piece = tokens[:, :STEPPED_TOKENS], tokens[:, :PIECE_TOKENS]
    found = time_means(model, short, [STEPPED_TOKENS], 0)[0, :, 0].float()
    torch.testing.assert_close(found, stepped_means(model, short), rtol=1e-3, atol=1e-4)
    seconds = least_seconds(
        {
            "stepped": partial(stepped_means, model, short),
            "streamed": partial(time_means, model, piece, [PIECE_TOKENS], 0),
            "native": partial(prefill, model, piece),
        }
    )
    speed_up = seconds["stepped"] / STEPPED_TOKENS / (seconds["streamed"] / PIECE_TOKENS)
    return [
        ["state statistics, times as fast as stepping", f"{speed_up:.1f}"],
        ["state statistics, in native passes", f"{seconds['streamed'] / seconds['native']:.2f}"],
    ]


def intervention_speed(model: LanguageModel, tokens: Tensor) -> list[list[str]]:
    run = partial(prefill, model, tokens[:, :PIECE_TOKENS])
    names = ("removal", "reversal", "shuffle", "decay")
    changed = {name: partial(run, intervention=parse_intervention(name, model.config)) for name in names}
    seconds = least_seconds({"native": run, **changed})
    return [[f"{name}, in native passes", f"{seconds[name] / seconds['native']:.2f}"] for name in names]


def tail_speed(model: LanguageModel, tokens: Tensor) -> list[list[str]]:
    conditions = choose_conditions(["tail_b", "tail_c", "tail_both"], model.config)
    run = partial(window_losses, model, tokens, scored=100)
    seconds = least_seconds({"native": partial(run, {"native": None}), "tails": partial(run, conditions)}, 2)
    label = f"native and the three tails at {tokens.shape[1]:,} tokens, in native passes"
    return [[label, f"{seconds['tails'] / seconds['native']:.2f}"]]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="small", help="The shape of a layer.")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--length", type=int, default=64_000, help=f"At least {PIECE_TOKENS}.")
    parser.add_argument("--backend", default="cpu")
    args = parser.parse_args()

    torch.set_num_threads(1)
    config = ModelConfig(vocab_size=VOCAB_SIZE, n_layers=args.layers, **MODELS[args.model])
    model = build_model(config, 0, choose_backend(config, args.backend, "cpu", torch.float32, training=False))
    tokens = torch.randint(VOCAB_SIZE, (1, max(args.length, PIECE_TOKENS)))
    parts = (state_memory, state_speed, intervention_speed, tail_speed)
    rows = [row for part in parts for row in part(model, tokens)]
    print(Table(f"{args.model}, {args.layers} layers, {model.backend} backend", ["measure", "value"], rows))


if __name__ == "__main__":
    main()
