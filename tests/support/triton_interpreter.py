"""Run Triton kernels on CPU tensors: `with interpreted(): ...`.

TRITON_INTERPRET=1 is read when a kernel is defined, so it would stick to every module imported under
it. Here kernels stay compilable, and only their launches are diverted. The interpreter is also brought
closer to a GPU: bf16 is computed and rounded correctly, fp32 products lose what TF32 loses, an access
outside the launch's tensors is an error, and `new_empty` holds NaN.
"""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from trapezia.kernels.triton.interpreter import REPLACEMENTS

_BUILDER = SimpleNamespace(**vars(InterpreterBuilder))  # its methods before any patch
_allocations = []  # the address ranges of the running launch's tensors


@contextmanager
def interpreted():
    """Interpret every launch. An autotuned kernel takes its first configuration."""
    builder = interpreter.interpreter_builder
    patches = [
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        patch.dict(vars(triton.knobs.runtime), interpret=False),
        patch.object(JITFunction, "run", _launch),
        patch.object(JITFunction, "__call__", lambda self, *args, **kw: _python(self.fn)(*args, **kw)),
        patch.object(JITFunction, "__get__", _as_method, create=True),
        patch.object(Autotuner, "run", _launch_first_configuration),
        patch.multiple(interpreter, **REPLACEMENTS),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.multiple(InterpreterBuilder, create=True, **_CORRECTIONS),
    ]
    with ExitStack() as stack:
        for change in patches:
            stack.enter_context(change)
        stack.enter_context(_poisoned_allocations())
        yield


def _poisoned_allocations():
    new_empty = torch.Tensor.new_empty

    def poisoned(like, *args, **kwargs):
        tensor = new_empty(like, *args, **kwargs)
        return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

    return patch.object(torch.Tensor, "new_empty", poisoned)


@cache
def _python(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _as_method(kernel, instance, owner=None):
    return partial(kernel, instance) if isinstance(instance, tl.tensor) else kernel


def _launch(kernel, *args, grid, warmup, **kwargs):
    storages = [tensor.untyped_storage() for tensor in _tensors((*args, *kwargs.values()))]
    _allocations[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    # Masked lanes may overflow, as they do silently on a GPU.
    with patch.dict(vars(triton.knobs.runtime), interpret=True), np.errstate(all="ignore"):
        interpreter.GridExecutor(_python(kernel.fn), kernel.arg_names, grid)(*args, **kwargs)


def _tensors(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    value = value.base if isinstance(value, interpreter.TensorDescriptor) else value
    return [value] if hasattr(value, "untyped_storage") else []


def _launch_first_configuration(tuner, *args, **kwargs):
    config = tuner.configs[0]
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _widen(handle):
    """The interpreter holds bf16 as the bits of a uint16."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(values):
    values = np.array(values, dtype=np.float32, ndmin=1)
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _cast(builder, source, target, rounding=None):
    source = _widen(source)
    return (
        _to_bf16(source.data) if target.scalar == tl.bfloat16 else _BUILDER.cast_impl(builder, source, target)
    )


def _in_fp32(method):
    def corrected(builder, *args):
        if not any(isinstance(arg, TensorHandle) and arg.dtype.scalar == tl.bfloat16 for arg in args):
            return method(builder, *args)
        result = method(builder, *(_widen(arg) if isinstance(arg, TensorHandle) else arg for arg in args))
        return result if result.data.dtype == bool else _to_bf16(result.data)

    return corrected


def _dot(builder, a, b, total, precision, imprecise):
    def tf32(values):
        return (values.view(np.uint32) & 0xFFFFE000).view(np.float32)

    left, right = _widen(a).data, _widen(b).data
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        left, right = tf32(left), tf32(right)
    elif a.dtype.scalar == tl.float32 and precision.name == "TF32x3":
        left, right = (tf32(values) + tf32(values - tf32(values)) for values in (left, right))
    return TensorHandle(np.matmul(left, right, dtype=total.data.dtype) + total.data, total.dtype.scalar)


def _check_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        assert any(start <= low and high < end for start, end in _allocations), "access out of bounds"


def _load(builder, pointers, mask, *args, **kwargs):
    _check_bounds(pointers, mask)
    return _BUILDER.create_masked_load(builder, pointers, mask, *args, **kwargs)


def _store(builder, pointers, values, mask, *args):
    _check_bounds(pointers, mask)
    return _BUILDER.create_masked_store(builder, pointers, values, mask, *args)


_CORRECTIONS = {
    **{
        name: _in_fp32(getattr(_BUILDER, name))
        for name in ("binary_op", "unary_op", "ternary_op", "create_fma")
    },
    "get_bf16": lambda builder, value: _to_bf16(value),
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "create_dot": _dot,
    "create_masked_load": _load,
    "create_masked_store": _store,
}
