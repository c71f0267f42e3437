"""Import a user's own mixer, named as `module:Class`, and identify its code.

Whoever holds a `ModelConfig` that names one has agreed to run it: one that is read from a checkpoint or
a run's folder must first pass `config.check_trusted`.
"""

import hashlib
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from trapezia.errors import UserError
from trapezia.models.imported_code import SourceFile, imported_code


def mixer_class(name: str) -> type[nn.Module]:
    module, _, attribute = name.partition(":")
    found = getattr(mixer_module(name), attribute, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"model.mixer is {name}, and {module} has no torch.nn.Module called {attribute}.")
    return found


def mixer_files(name: str) -> dict[str, SourceFile]:
    """List a mixer's module and the user's modules that it imports, as this process imported them."""
    return imported_code(mixer_module(name))


def mixer_code(name: str) -> dict[str, str]:
    """Compute a digest of each of `mixer_files`, by module. Checkpoints store this."""
    return {module: file.digest for module, file in mixer_files(name).items()}


def mixer_digest(name: str) -> str:
    """Compute one digest of all of a mixer's code. It does not depend on where the files lie."""
    return hashlib.sha256(json.dumps(mixer_code(name), sort_keys=True).encode()).hexdigest()[:16]


def edited_modules(name: str, earlier: dict[str, str]) -> list[str]:
    """List the modules that were edited, added or dropped since `mixer_code` gave `earlier`."""
    return sorted({module for module, _ in mixer_code(name).items() ^ earlier.items()})


def mixer_module(name: str) -> ModuleType:
    """Import a mixer's module from Python's path, or else from the working directory."""
    module = name.partition(":")[0]
    if module not in sys.modules and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that nothing there shadows a library
    try:
        with torch.device("cpu"):
            imported = importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UserError(
                f"model.mixer is {name}, and there is no module {module} in {Path.cwd()} or on Python's "
                "path. Run from its folder, or put that on PYTHONPATH."
            ) from error
        raise UserError(
            f"model.mixer is {name}, and importing {module} raises {type(error).__name__}: {error}"
        ) from error
    imported_code(imported)  # read now, before anyone edits the files
    return imported
