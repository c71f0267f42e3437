"""How the kernels cut up a scan. Nothing is autotuned, so a run repeats bit for bit.

A chunk is the tokens whose ranks fill one tile's rows. A segment is the tokens between two snapshots of
the state. A span is the segments that one program walks through.
"""

from functools import cache
from typing import NamedTuple

import torch

from trapezia.kernels.contract import ScanShape

SEGMENT = 256
CHUNK_ROWS = (64, 32, 16)
# GPUs with this much multiply straight from shared memory. The others hold both operands in registers.
HOPPER_SHARED_MEMORY = 227 * 1024
MAX_SPANS = 32  # each span adds up all those before it
SMALLEST_TILE = 16  # what a tensor core multiplies


class Device(NamedTuple):
    processors: int
    shared_memory: int  # bytes that one program may use


class Tiling(NamedTuple):
    """The kernels' compile-time constants, which they call `T`. None depends on the batch or the length."""

    H: int
    P: int
    N: int
    G: int
    R: int
    M: int
    ROWS: int  # TOKENS × RANKS
    TOKENS: int
    RANKS: int  # R, P, N/2 and M, each padded to a power of two
    CHANNELS: int
    HALF: int
    PAIRS: int  # 0, HALF/2 or HALF
    SEGMENT: int
    EXACT: bool  # fp32 inputs
    WARPS: int


def padded(size: int, smallest: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), smallest)


def segment_count(length: int) -> int:
    return (length + SEGMENT - 1) // SEGMENT


@cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(processors=1, shared_memory=HOPPER_SHARED_MEMORY)  # the interpreter
    from triton.runtime import driver

    properties = driver.active.utils.get_device_properties(device.index)
    return Device(properties["multiprocessor_count"], properties["max_shared_mem"])


def choose_tiling(shape: ScanShape, dtype: torch.dtype, device: Device) -> Tiling:
    """Choose the tallest chunk of which two programs fit in a processor: one works while the other waits."""
    _, _, H, P, N, G, R, M = shape
    ranks, channels, half = padded(R), padded(P, SMALLEST_TILE), padded(N // 2, SMALLEST_TILE)
    pairs, state, exact = padded(M, half // 2) if M else 0, channels * 2 * half, dtype == torch.float32

    def shared_memory(rows: int) -> int:
        """About what the state, q, k, v and the read's gradient take."""
        return dtype.itemsize * (state + 2 * rows * (2 * half + channels)) + 4096

    large = state > 64 * 128
    short_of_registers = exact or large or device.shared_memory < HOPPER_SHARED_MEMORY
    heights = CHUNK_ROWS[1:] if short_of_registers else CHUNK_ROWS
    rows = next((rows for rows in heights if 2 * shared_memory(rows) <= device.shared_memory), heights[-1])
    warps = 8 if large else 4
    return Tiling(H, P, N, G, R, M, rows, rows // ranks, ranks, channels, half, pairs, SEGMENT, exact, warps)


def cut_into_spans(shape: ScanShape, device: Device) -> tuple[int, int]:
    """Return the number of spans, and the tokens in each."""
    programs, segments = shape.batch * shape.heads, segment_count(shape.length)
    # A processor holds two programs. Spans cost an extra pass, so they must at least double the number.
    wanted = min(max(2 * device.processors // programs, 1), MAX_SPANS)
    size = -(-segments // wanted)
    return -(-segments // size), size * SEGMENT
