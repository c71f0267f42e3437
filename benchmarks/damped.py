"""The fused 2×2 scan against a torch loop over tokens and the parallel torch path, forward plus backward.

python benchmarks/damped.py [--batch 256] [--length 160]
"""

import argparse
import time

import torch

from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.kernels.damped import pairs
from trapezia.kernels.damped.pairs import fused
from trapezia.kernels.damped.scan import underdamped

HEADS, HEAD_DIM, PAIRS = 2, 64, 16  # the paper's state-tracking layer


def example(batch: int, length: int) -> pairs.PairInputs:
    tokens = batch, length, HEADS
    decay, dt, frequency = torch.rand(*tokens, 1), torch.rand(*tokens, 1), torch.randn(*tokens, PAIRS)
    sizes = [(*tokens, 1, 2, PAIRS)] * 2 + [(*tokens, 1, HEAD_DIM), (batch, HEADS, 2, PAIRS, HEAD_DIM)]
    tensors = underdamped(decay, dt, frequency), *map(torch.randn, sizes)
    return pairs.PairInputs(*(tensor.requires_grad_() for tensor in tensors))


def seconds(recurrence: pairs.Recurrence, inputs: pairs.PairInputs) -> float:
    started = time.perf_counter()
    reads, state = recurrence(inputs)
    torch.autograd.grad([reads, state], inputs, [reads.detach(), state.detach()])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--length", type=int, default=160)
    args = parser.parse_args()
    keep_freed_memory()
    inputs = example(args.batch, args.length)
    paths = {"fused": fused, "parallel": pairs.parallel, "loop": pairs.sequential}
    rounds = [{name: seconds(path, inputs) for name, path in paths.items()} for _ in range(3)]
    best = {name: min(times[name] for times in rounds) for name in paths}
    for name, taken in best.items():
        print(f"{name:10}{taken * 1e3:9.1f} ms{taken / best['fused']:7.1f}× the fused time")


if __name__ == "__main__":
    main()
