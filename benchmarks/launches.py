"""Count the kernel launches and the memory traffic of one training pass on CUDA, without a GPU.

    python benchmarks/launches.py --config 187m [--kernels]

The real model runs on fake tensors, with the engine's options. Compiled blocks go through Dynamo and
AOTAutograd, and then through Inductor's scheduler for an H100, which gives the fused kernels and the bytes of
each. The scan and the loss run their real launch code. Nothing is timed.

A CPU build of torch has no autograd on CUDA, so the tracing is done on the CPU, and each graph then moves to
CUDA. A norm is therefore traced in pieces, which counts a little too much.
"""

import argparse
import copy
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._guards import tracing
from torch._inductor import compile_fx, ir
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from trapezia.kernels import cross_entropy, fused
from trapezia.kernels import scan as scan_module
from trapezia.kernels.triton import call, tiling
from trapezia.models.language_model import LanguageModel
from trapezia.train.config import TrainConfig, load_config, should_compile

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)
PROPERTIES = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
PRODUCTS = ("mm", "addmm", "addmm_", "bmm")
NO_KERNEL = ("detach", "_unsafe_view", "empty", "empty_like", "new_empty", "empty_strided", "promote_types")
ONLY_WRITE = ("zeros_like", "new_zeros", "ones_like", "new_full", "zero_", "fill_")
# Operators that are several kernels on CUDA. The first two sort their indices.
LAUNCHES = {"index_put_": 10, "embedding_dense_backward": 10, "_fused_rms_norm_backward": 2}
# Every scan kernel is handed all the inputs. These are the large ones that each reads.
SCAN_READS = {
    "sum_phases": "dt frequency",
    "fill_tables": "dt log_decay trapezoid frequency",
    "scan_forward": "x B C z",
    "summarise_spans": "x B",
    "query_gradients": "x B C z",
    "key_gradients": "x B C",
    "sum_heads": "B C",
    "token_gradients": "dt trapezoid frequency",
}


def bytes_of(*trees: Any) -> int:
    """A broadcast axis counts once."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)}.values()
    return sum(
        t.element_size() * math.prod(size for size, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )


class Ledger(TorchDispatchMode):
    """Launches and bytes by (part, kernel)."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[tuple[str, str]] = Counter()
        self.moved: Counter[tuple[str, str]] = Counter()
        self.graphs = 0
        self._part: str | None = "eager"  # None while torch's operations stand for kernels already booked

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would leave the blocks uncompiled while this is active.

    def book(self, part: str, kernel: str, moved: int) -> None:
        key = "products" if kernel in PRODUCTS else part, kernel
        self.launches[key] += LAUNCHES.get(kernel, 1)
        self.moved[key] += moved

    @contextmanager
    def inside(self, part: str | None) -> Iterator[None]:
        before, self._part = self._part, part
        try:
            yield
        finally:
            self._part = before

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if function.namespace == "trapezia":
            with self, self.inside("scan"):
                return (fused._forward if name == "scan" else fused._backward)(*args)
        out = function(*args, **(kwargs or {}))
        if self._part and function.namespace == "aten" and not function.is_view and name not in NO_KERNEL:
            if name in ("embedding", "index_put_"):  # Only the rows that are named move.
                moved = 2 * bytes_of(out) if name == "embedding" else 3 * bytes_of(args[2])
            else:
                moved = bytes_of(out) + (0 if name in ONLY_WRITE else bytes_of(args[name == "copy_" :]))
            self.book(self._part, name, moved)
        return out

    def launch_scan(self, scan: call.Call, kernel: Any, grid: Any, *args: Any, warps: int = 4) -> None:
        inputs = [getattr(scan.inputs, name) for name in SCAN_READS[kernel.__name__].split()]
        if kernel.__name__ == "token_gradients":  # It is handed the keys' tiles, and does not read them.
            args = tuple(each._replace(k=None, x=None) if hasattr(each, "k") else each for each in args)
        self.book("scan", kernel.__name__, bytes_of(inputs, args))

    def launch_softmax(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.book("loss", "softmax", 3 * bytes_of(logits))  # two reads and a write
        return logits.new_empty(len(logits), dtype=torch.float32)

    def schedule(self, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        """Stand in for Inductor's last stage: fuse as it would, and book the kernels at every call."""
        self.graphs += 1
        kernels = fuse(on_cuda(graph), is_backward=options.get("is_backward", False))

        def run(args: list[Any]) -> Any:
            for name, moved in kernels:
                if name:
                    self.book("compiled", name, moved)
            with self.inside(None):
                return graph(*args)

        run._boxed_call = True
        return run


def on_cuda(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    moved = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in moved.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    moved.recompile()
    return moved


def fuse(graph: torch.fx.GraphModule, *, is_backward: bool) -> list[tuple[str | None, int]]:
    """The name and the bytes of each kernel that Inductor makes of a graph."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with unset_fake_temporarily(), _disable_current_modes(), tracing(None), mode, torch.no_grad():
        given = (node.meta["val"] for node in graph.graph.find_nodes(op="placeholder"))
        inputs = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=CUDA) for t in given]
        with V.set_fake_mode(mode), DebugContext():
            compile_fx.view_to_reshape(graph)
            FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*inputs)
            compile_fx.record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference=False)
            lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env, is_backward=is_backward)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), unset_fake_temporarily():
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                lowering._update_scheduler()
                nodes = [n for n in lowering.scheduler.nodes if not isinstance(n, NopKernelSchedulerNode)]
                return [(_name_of(node), node.get_read_write_buffers_sizes()) for node in nodes]


def _name_of(node: Any) -> str | None:
    """None for what launches nothing, and for the scan, which is booked as it runs."""
    if not isinstance(node, ExternKernelSchedulerNode):
        origins = (origin for part in node.get_nodes() for origin in part.node.get_origins())
        names = {str(origin.meta.get("original_aten", ".")).split(".")[1] for origin in origins}
        return " ".join([node.get_first_name(), *sorted(names)])[:100]
    operator = getattr(node.node, "op_overload", None)
    if isinstance(node.node, ir.MultiOutput) or operator is None or operator.namespace == "trapezia":
        return None
    return operator.overloadpacket.__name__


@contextmanager
def pretending_cuda(ledger: Ledger, model: LanguageModel) -> Iterator[None]:
    tables = [model.lm_head.weight.grad, model.backbone.embedding.weight.grad]
    stand_ins = [
        patch.object(call.Call, "launch", lambda *args, **options: ledger.launch_scan(*args, **options)),
        patch.object(tiling, "describe", lambda _: tiling.Device(H100.multi_processor_count, 227 * 1024)),
        patch.object(scan_module, "unsupported", lambda *_: None),
        patch.object(cross_entropy, "replace_by_gradient", ledger.launch_softmax),
        patch.dict(cross_entropy.CHUNK_ROWS, cpu=cross_entropy.CHUNK_ROWS["cuda"]),
        # The code that adds to these two asks for their device.
        patch.object(FakeTensor, "is_cuda", property(lambda t: any(t is table for table in tables))),
        patch.object(torch.cuda, "get_device_properties", lambda *_: H100),
        patch.object(torch.cuda, "get_device_capability", lambda *_: (H100.major, H100.minor)),
        patch.object(DeviceProperties, "create", lambda _: PROPERTIES),
        patch("torch._inductor.scheduler.has_triton", lambda: True),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        yield


def trace(config: TrainConfig) -> Ledger:
    ledger, options = Ledger(), {"deterministic": True}

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        return compile_fx.compile_fx(graph, inputs, ledger.schedule, config_patches=options)

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        model = LanguageModel(config.model, "triton")
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        ids = torch.zeros(config.batch.micro, config.data.context, dtype=torch.int64)
    resets = ids.bool() if config.data.reset_documents else None
    if should_compile(config, "cuda"):
        model.compile_blocks(backend=backend, dynamic=False, fullgraph=True)  # A graph break would raise.
    with pretending_cuda(ledger, model), torch._inductor.config.patch(options):
        for counting in (nullcontext(), ledger):  # The first pass compiles.
            ledger.launches.clear()
            ledger.moved.clear()
            with counting:
                with torch.autocast("cpu", torch.bfloat16):
                    output = model(ids, resets=resets, targets=ids, final_state=False, grads_in_place=True)
                output.loss.backward()
    return ledger


def summarise(ledger: Ledger) -> dict[str, Any]:
    parts: dict[str, dict[str, float]] = {}
    for key, launches in ledger.launches.items():
        part = parts.setdefault(key[0], {"launches": 0, "gigabytes": 0.0})
        part["launches"] += launches
        part["gigabytes"] += ledger.moved[key] / 1e9
    outside = sum(part["gigabytes"] for name, part in parts.items() if name != "products")
    totals = {"launches": ledger.launches.total(), "gigabytes_outside_products": outside}
    return {**totals, "graphs": ledger.graphs, "parts": parts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="187m", help="A preset or a YAML file.")
    parser.add_argument("--kernels", action="store_true", help="List every kernel too.")
    args = parser.parse_args()
    found = trace(load_config(args.config))
    for key, moved in found.moved.most_common() if args.kernels else []:
        print(f"{found.launches[key]:5} {moved / 1e9:7.2f} GB  {key[0]:9} {key[1]}")
    print(json.dumps(summarise(found), indent=2))
