# mypy: allow-untyped-defs
"""All that differs between a GPU and Triton's interpreter. Only the sine and cosine change a value."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

if triton.knobs.runtime.interpret:
    from trapezia.kernels.triton.interpreter import prepare_interpreter

    prepare_interpreter()


@triton.constexpr_function
def _compiling():
    return not triton.knobs.runtime.interpret


@triton.jit
def settled(tile):
    """A copy that the compiler cannot see through, and that costs no instruction.

    Triton would carry each tensor that went into the tile through shared memory to the tensor cores'
    layout, and do the arithmetic there. This way only the finished tile makes the trip.
    """
    if _compiling():
        PACK: tl.constexpr = 32 // tile.dtype.primitive_bitwidth
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, PACK)
    return tile


@triton.jit
def hidden(start, TOKENS: tl.constexpr):
    """A chunk's start, hidden from the compiler, which would keep a 64-bit counter for every address."""
    return settled(start // TOKENS) * TOKENS


@triton.jit
def prefetch(pointers):
    """Start bringing these addresses into L2. Pipelining the loads would need twice the shared memory."""
    if _compiling():
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)
    else:
        tl.load(pointers)  # so that the tests check the addresses


@triton.jit
def cos_and_sin(angle):
    """Of an angle in [0, 2π], where the GPU's one-instruction versions are good to about 1e-6."""
    if _compiling():
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return cos, sin
