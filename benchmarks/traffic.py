"""Count the bytes that a rank sends in one training step, at the collectives of real ranks.

    deepspeed --num_gpus 2 benchmarks/traffic.py --config 187m --data.path sets/web \\
        --data.context 64 --batch.size 2

It takes the flags of `trapezia train`. The traffic does not depend on the context or the batch, so both may
be small. Each collective is counted as a ring sends it, and the total is given beside one all-reduce of the
gradients.
"""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trapezia.cli.main import main
from trapezia.ranks import current_ranks
from trapezia.train.loop import Loop

# For each operator: which argument holds the whole payload, and how often that goes round the ring.
RINGS = {
    "allreduce_": (0, 2),
    "allreduce_coalesced_": (0, 2),
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"), (0, 1)),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_"), (1, 1)),
    **dict.fromkeys(("reduce_", "broadcast_", "barrier"), (0, 1)),
}


class Traffic(TorchDispatchMode):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.share = (ranks - 1) / ranks
        self.sent: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "c10d":
            name = function.overloadpacket.__name__
            place, rounds = RINGS[name]
            payload = sum(tensor.nbytes for tensor in tree_leaves(args[place]))
            self.sent[name.strip("_")] += round(rounds * self.share * payload)
        return function(*args, **(kwargs or {}))


def count(flags: list[str], run_dir: Path) -> dict[str, Any]:
    traffic, train_step, facts = Traffic(current_ranks().world_size), Loop.train_step, {}

    def counted(loop: Loop, step: int, *arguments: Any) -> Any:
        facts.update(zero_stage=loop.engine.stage)
        weights = loop.engine.model.parameters()
        facts.update(parameters=sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights))
        with traffic if step == 2 else nullcontext():
            return train_step(loop, step, *arguments)

    with patch.object(Loop, "train_step", counted), redirect_stdout(sys.stderr):
        if status := main(["train", *flags, f"--run_dir={run_dir}", "--steps=2", "--validation.tokens=0"]):
            raise SystemExit(status)
    all_reduce = 2 * traffic.share * 4 * facts["parameters"]
    return {**facts, "bytes_sent": dict(traffic.sent), "ratio": traffic.sent.total() / all_reduce}


if __name__ == "__main__":
    if current_ranks().world_size < 2:
        raise SystemExit(__doc__)
    # One folder for all ranks, so that they must be on one machine.
    folder = Path(tempfile.gettempdir(), f"trapezia-traffic-{os.getppid()}")
    try:
        figures = count([flag for flag in sys.argv[1:] if not flag.startswith("--local_rank")], folder)
    finally:
        if current_ranks().is_first:
            shutil.rmtree(folder, ignore_errors=True)
    if current_ranks().is_first:
        print(json.dumps(figures))
