"""The measurements of scripts/gpu_check.sh. Each prints its figures.

With TRAPEZIA_REHEARSAL=1 they run tiny on a CPU, where the figures mean nothing.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
import triton

from trapezia.kernels import upstream
from trapezia.kernels.conformance import relative_error
from trapezia.kernels.triton import tiling
from trapezia.kernels.triton.assembler import find_assembler
from trapezia.models.backend import choose_backend, make_scan, scan_shape
from trapezia.models.config import ModelConfig
from trapezia.models.costs import training_flops_per_token
from trapezia.models.initialise import build_model
from trapezia.models.trial import LONG, Workload, time_scan, training_pass
from trapezia.runs import RunFolder
from trapezia.train.config import load_config

REHEARSAL = os.environ.get("TRAPEZIA_REHEARSAL") == "1"
if REHEARSAL:
    MODEL = ModelConfig(vocab_size=64, d_model=8, n_layers=1, d_mlp=0, d_state=16, head_dim=16)
    LAYER, BACKEND = Workload(MODEL, torch.device("cpu"), torch.float32, batch=1, length=4), "cpu"
    SHAPES, SPANS = [(1, 16, 4, 1)], [1]
else:
    MODEL = ModelConfig(vocab_size=128_256)
    LAYER, BACKEND = Workload(MODEL, torch.device("cuda", 0), torch.bfloat16, batch=8, length=2048), "triton"
    # Rank, rows of a chunk, warps and pipeline stages.
    SHAPES, SPANS = list(itertools.product((4, 1), (64, 32), (4, 8), (1, 2))), [1, 2, 4]
COMPILE_SECONDS = 170
PROFILED_KERNELS = 16


def machine() -> None:
    print("Python", sys.version.split()[0], "torch", torch.__version__, "Triton", triton.__version__)
    if not (REHEARSAL or torch.cuda.is_available()):
        sys.exit("error: torch sees no CUDA device. Run this on a GPU machine, or pass --rehearse.")
    major, minor = (9, 0) if REHEARSAL else torch.cuda.get_device_capability()
    print(find_assembler(10 * major + minor))
    print("No GPU" if REHEARSAL else torch.cuda.get_device_properties(0), "and", os.cpu_count(), "cores")


def step() -> None:
    """The model's forward and backward pass, eager and compiled, and where its time goes."""
    model, device = build_model(MODEL, 0, BACKEND).to(LAYER.device), LAYER.device
    ids = torch.randint(MODEL.vocab_size, (LAYER.batch, LAYER.length), device=device)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)

    def work() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=not REHEARSAL):
            loss = model(ids, targets=ids, final_state=False, grads_in_place=True).loss
        loss.backward()
        return loss.detach() / ids.numel()

    for mode in ("eager", "compiled"):
        if mode == "compiled":
            model.compile_blocks(dynamic=False)
        first, loss = _timed(work), work().item()
        seconds = _timed(work, 10)
        rate = ids.numel() * training_flops_per_token(MODEL, LAYER.length) / seconds
        print(f"{mode}: {1000 * seconds:.1f} ms, {rate / 1e12:.0f} TFLOP/s, loss {loss:.4f}", end="")
        print(f"; the first pass took {first:.0f} s")
        for name, milliseconds in _by_kernel(work).most_common(PROFILED_KERNELS):
            print(f"  {milliseconds:7.2f} ms  {name[:70]}")


def walks(*shape: str) -> None:
    """One pass of the layer's scan, for a profiler to watch. A `SHAPES` entry changes how it is compiled."""
    with _reshaped(*map(int, shape)) if shape else nullcontext(LAYER) as layer:
        _timed(training_pass(make_scan(layer.config, "triton"), layer))


def short_scans() -> None:
    """For a sanitizer to watch: a ragged length, in spans, with resets."""
    layer = replace(LAYER, batch=1, length=min(LAYER.length, LONG), resets=True)
    _timed(training_pass(make_scan(MODEL, "triton"), layer))


def compile_all() -> None:
    """Fill Triton's cache for the rest of the stage, on all cores."""
    jobs = [["upstream_siso"], ["walks"], ["short_scans"], *(["walks", *map(str, shape)] for shape in SHAPES)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        for job, outcome in zip(jobs, pool.map(_in_a_child, jobs), strict=True):
            print(*job, outcome)


def sweep() -> None:
    """The scan's time at each shape, and each walk's. One that does not fit the GPU is a finding too."""
    print(
        "rank rows warps stages spans: ms; difference from the default's results; ms of the longest kernels"
    )
    for rank, *shape in SHAPES:
        scan = make_scan(MODEL, "triton")
        wanted = _results(replace(LAYER, config=replace(MODEL, mimo_rank=rank)))
        for spans in SPANS if shape == [64, 4, 1] else SPANS[:1]:
            print(f"{rank:4} {shape[0]:4} {shape[1]:5} {shape[2]:6} {spans:5}: ", end="")
            try:
                with _reshaped(rank, *shape, spans) as layer:
                    difference = max(map(relative_error, _results(layer), (t.double() for t in wanted)))
                    work = training_pass(scan, layer)
                    longest = ", ".join(f"{n[:16]} {ms:.2f}" for n, ms in _by_kernel(work).most_common(4))
                    print(f"{1000 * time_scan(scan, layer):.2f}; {difference:.0e}; {longest}")
            except triton.TritonError as error:
                if REHEARSAL:
                    raise
                print(type(error).__name__, str(error).strip().splitlines()[-1])


def upstream_siso() -> None:
    """Upstream's SISO kernels beside ours. They are pure Triton, so its source is enough."""
    if source := os.environ.get("UPSTREAM_SOURCE"):  # skips its __init__, which loads a CUDA extension
        sys.modules["mamba_ssm"] = ModuleType("mamba_ssm")
        sys.modules["mamba_ssm"].__path__ = [f"{source}/mamba_ssm"]
    layer = replace(LAYER, config=replace(MODEL, mimo_rank=1))
    if reason := upstream.unavailable(scan_shape(layer.config)):
        print(f"Not timed: {reason}.")
        sys.exit(1 if source else 0)
    print("Upstream's SISO kernels can be imported.")
    for backend in (BACKEND,) if REHEARSAL else ("triton", "mamba_ssm"):
        print(f"{backend}: {1000 * time_scan(make_scan(layer.config, backend), layer):.2f} ms")


def compile_ahead() -> None:
    """The kernels of the 444M model's training and of inference, by way of their trials."""
    larger = MODEL if REHEARSAL else load_config("444m").model
    choose = partial(choose_backend, requested="auto", device=LAYER.device, dtype=LAYER.dtype)
    with ThreadPoolExecutor(1 if REHEARSAL else 2) as pool:
        for job in pool.submit(choose, larger, training=True), pool.submit(choose, MODEL, training=False):
            job.result()


def long_scan() -> None:
    layer = replace(LAYER, batch=1, length=32 * LAYER.length)
    seconds = time_scan(make_scan(MODEL, BACKEND), layer)
    print(f"A layer's scan of one sequence of {layer.length:,} tokens: {1000 * seconds:.2f} ms")


def speed(run: str) -> None:
    """What a run logged, but for its first steps, which compile."""
    records = RunFolder(Path(run)).read_metrics()
    later = records[min(2, len(records) - 1) :]
    mfu, tokens = (statistics.median(each[key] for each in later) for key in ("mfu", "tokens_per_second"))
    print(f"{len(records)} steps: median {mfu:.1%} MFU and {tokens:,.0f} tokens/s", end="")
    print(f", {records[-1]['memory_bytes'] / 1e9:.1f} GB, last loss {records[-1]['loss']:.4f}")


def compare(whole: str, resumed: str, chunked: str) -> None:
    runs = [RunFolder(Path(run)) for run in (whole, resumed, chunked)]
    weights = [run.checkpoint(run.checkpoint_steps()[-1]) / "model.safetensors" for run in runs[:2]]
    same = weights[0].read_bytes() == weights[1].read_bytes()
    print("The resumed run's weights", "have the same bits." if same else "DIFFER from the whole run's.")
    pairs = list(zip(runs[0].read_metrics(), runs[2].read_metrics(), strict=False))
    for fused, plain in pairs[:: max(len(pairs) // 10, 1)]:
        print(f"step {fused['step']:3}: loss {fused['loss']:.4f}, and {plain['loss']:.4f} on chunked")
    # Later on, rounding alone lets two runs drift apart.
    if not same or abs(pairs[0][0]["loss"] - pairs[0][1]["loss"]) > 0.02:
        sys.exit(1)


@contextmanager
def _reshaped(rank: int, rows: int, warps: int, stages: int, spans: int = 1) -> Iterator[Workload]:
    """The layer at this rank, with the walks compiled and launched otherwise than by default."""
    from trapezia.kernels.triton.call import Call

    choose, size = tiling.choose_tiling, -(-tiling.segment_count(LAYER.length) // spans)

    def chosen(*arguments: object) -> tiling.Tiling:
        return choose(*arguments)._replace(ROWS=rows, TOKENS=rows // rank, WARPS=warps)

    def walk(call: Call, kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: object) -> None:
        kernel[grid](call.views, *arguments, call.T, num_warps=warps, num_stages=stages)

    with (
        patch.object(tiling, "choose_tiling", chosen),
        patch.object(tiling, "cut_into_spans", lambda *_: (spans, size * tiling.SEGMENT)),
        patch.object(Call, "walk", walk),
    ):
        yield replace(LAYER, config=replace(MODEL, mimo_rank=rank))


def _results(layer: Workload) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(0)
    return training_pass(make_scan(layer.config, "triton"), layer)()


def _timed(work: Callable[[], object], calls: int = 1) -> float:
    wait = torch.get_device_module(LAYER.device).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - started) / calls


def _by_kernel(work: Callable[[], object]) -> Counter[str]:
    """Milliseconds of one call, by the name of the kernel."""
    kind = LAYER.device.type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        _timed(work)
    times: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type.name == kind:
            times[event.name] += event.time_range.elapsed_us() / 1000
    return times


def _in_a_child(words: list[str]) -> str:
    started, command = time.monotonic(), [sys.executable, __file__, *words]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=COMPILE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return "is not finished"
    if done.returncode:
        return f"FAILED: {(done.stdout + done.stderr).strip().splitlines()[-1:]}"
    return f"took {time.monotonic() - started:.0f} s"


if __name__ == "__main__":
    jobs = [machine, step, walks, short_scans, compile_all, sweep, upstream_siso]
    jobs += [compile_ahead, long_scan, speed, compare]
    by_name = {job.__name__: job for job in jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=by_name)
    parser.add_argument("arguments", nargs="*")
    args = parser.parse_args()
    by_name[args.job](*args.arguments)
