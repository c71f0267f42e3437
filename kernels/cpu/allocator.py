"""Have the C allocator reuse the memory of freed tensors."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for its settings
_NEVER = -1
# Larger blocks still go straight back to the system, which bounds the waste. Before 2.35, glibc
# accepts only the second.
_LARGEST_REUSED = (2**30, 2**25)


def keep_freed_memory() -> None:
    """Speed up a process that computes on the CPU. This does nothing if the user has tuned the allocator.

    By default glibc hands a freed tensor's pages back, and the next step faults each one in again.
    Called before the first tensor is made, it also gets large tensors huge pages, for 512 times fewer faults.
    """
    tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it once
    mallopt = ctypes.CDLL(None).mallopt
    if any(mallopt(_MMAP_THRESHOLD, size) for size in _LARGEST_REUSED):
        mallopt(_TRIM_THRESHOLD, _NEVER)
