"""Keep the visual features of clips on disk, up to a size. Those that were used longest ago go first.

Ranks and jobs share the folder without locks, since a file appears whole and any may be missing. The cache
only saves time, so a damaged file is computed again, and a folder that cannot be written gives a warning.
"""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trapezia import console
from trapezia.eval.downloads import cache_folder
from trapezia.eval.video.processors import Layout
from trapezia.files import atomic_file

ABANDONED_SECONDS = 3600  # A draft this old was left by a process that was killed.


@dataclass(frozen=True)
class EncodedClip:
    """What the vision tower made of a clip."""

    features: Tensor  # (tokens, the decoder's width), on the CPU
    layout: Layout
    groups: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # by policy and budget; not stored


def read_features(key: str) -> EncodedClip | None:
    """Return the clip that was stored under a key, if it is still there and can be read."""
    path = _locate(key)
    # It is marked as used first, or it may be the very file that another rank deletes to make room.
    with suppress(OSError):  # The folder may be someone else's.
        os.utime(path)
    try:
        with safe_open(path, "pt") as stored:
            return EncodedClip(stored.get_tensor("features").clone(), json.loads(stored.metadata()["layout"]))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None


def write_features(key: str, clip: EncodedClip, max_bytes: float) -> None:
    """Store a clip, after making room for it within `max_bytes`."""
    path = _locate(key)
    if clip.features.nbytes > max_bytes:
        return
    try:
        _trim(path.parent, max_bytes - clip.features.nbytes)
        with atomic_file(path) as draft:
            save_file({"features": clip.features.contiguous()}, draft, {"layout": json.dumps(clip.layout)})
    except (OSError, SafetensorError):
        _warn_once(path.parent)


def _locate(key: str) -> Path:
    return cache_folder("video-features") / f"{key}.safetensors"


def _trim(folder: Path, max_bytes: float) -> None:
    files = []
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # Another rank is trimming too.
            status = path.stat()
            if path.suffix == ".safetensors":
                files.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".tmp" and time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(files, reverse=True):
        if (max_bytes := max_bytes - size) < 0:
            path.unlink(missing_ok=True)


@cache
def _warn_once(folder: Path) -> None:
    console.warn(f"Visual features cannot be written to {folder}, so they will be computed again each time.")
