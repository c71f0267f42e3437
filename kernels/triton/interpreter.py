"""What Triton's interpreter needs to run these kernels on a CPU, under TRITON_INTERPRET=1.

It is exact in fp32. Its bf16 arithmetic is wrong, so a run in bf16 fails its start-up trial.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_patch_language = interpreter._patch_lang
_patch_tensor = interpreter._patch_lang_tensor
_scalar_dtype = cache(interpreter._get_np_dtype)


def _patch_tensor_for_new_numpy(tensor: Any, scope: Any) -> None:
    """A loop's bound is an array of one element, which numpy 2.4 no longer turns into an int."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_whole_language(_: Any) -> Any:
    """Once a launch. Triton does it at every call of a helper, which is slow, and never undoes those."""
    return _patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


def _numpy_dtype(dtype: Any) -> Any:
    """Triton builds its table of types anew for every operation."""
    return _scalar_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


REPLACEMENTS = {
    "_patch_lang_tensor": _patch_tensor_for_new_numpy,
    "_patch_lang": _patch_whole_language,
    "_get_np_dtype": _numpy_dtype,
}


def prepare_interpreter() -> None:
    vars(interpreter).update(REPLACEMENTS)
    # Half the time would go on tests for overflow, whose results only a debug build looks at.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
