"""Load an evaluator or an intervention of the user's, named as `FILE.py:name` or `module:name`.

Its code is part of what a result was measured with, so this module also fingerprints it, and tells a Slurm
submission what to copy. The name of an intervention may go on with options: `forget.py:faster,layers=0:2`.
"""

import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.models.imported_code import SourceFile, code_digests, imported_code

SNAPSHOT_VARIABLE = "TRAPEZIA_SNAPSHOT"  # names the copy of the code that a Slurm job runs
_FILE_MODULE_PREFIX = "trapezia_user_file_"
_REFERENCE = re.compile(r"(?P<place>.+\.py|\w[\w.]*):(?P<name>\w+)")


def is_user_code(text: str) -> bool:
    return _parse_reference(text) is not None


def code_file(text: str) -> str | None:
    """Return the FILE.py that the text names, or None for a module or for something built in."""
    reference = _parse_reference(text)
    return reference["place"] if reference and reference["place"].endswith(".py") else None


def load_attribute(text: str) -> Any:
    """Import the file or the module, and return what the text names in it."""
    reference = _parse_reference(text)
    assert reference is not None
    module = _import(reference["place"])
    if not hasattr(module, reference["name"]):
        raise UserError(f"{reference['place']} has nothing called {reference['name']}")
    return getattr(module, reference["name"])


def code_fingerprint(text: str) -> str | None:
    """Fingerprint the file and the user's modules that it imports. Return None for something built in."""
    module = _import_named(text)
    if module is None or (file := getattr(module, "__file__", None)) is None:
        return None
    source = vars(module).get("__source__") or Path(file).read_bytes()
    return fingerprint([source, *code_digests(module, itself=False)])


def user_modules(text: str) -> dict[str, SourceFile]:
    """List the user's modules that the code needs, by the names under which Python finds them."""
    files = imported_code(module) if (module := _import_named(text)) else {}
    return {name: file for name, file in files.items() if not name.startswith(_FILE_MODULE_PREFIX)}


def copy_in_snapshot(place: str, snapshot: Path) -> Path:
    """Return where a submission to Slurm keeps the FILE.py that its commands name."""
    return snapshot / "intervention-files" / fingerprint([place]) / Path(place).name


def _parse_reference(text: str) -> re.Match[str] | None:
    return _REFERENCE.fullmatch(text.split(",")[0].strip())


def _import_named(text: str) -> ModuleType | None:
    reference = _parse_reference(text)
    return _import(reference["place"]) if reference else None


def _import(place: str) -> ModuleType:
    if place.endswith(".py"):
        return _import_file(place)
    try:
        return importlib.import_module(place)
    except ImportError as error:
        raise UserError(f"{error}. Give the file's path, or put its folder on PYTHONPATH") from error


def _import_file(place: str) -> ModuleType:
    """Run a file as a module, once for each content. A Slurm job runs the copy in its snapshot."""
    path = Path(place).expanduser()
    snapshot = os.environ.get(SNAPSHOT_VARIABLE)
    copies = [copy_in_snapshot(place, Path(snapshot))] if snapshot else []
    if (file := next(filter(Path.is_file, [*copies, path]), None)) is None:
        raise UserError(f"there is no file {path}")
    source = file.read_bytes()
    name = _FILE_MODULE_PREFIX + fingerprint([str(path.resolve()), source])
    if name not in sys.modules:
        # importlib's cached bytecode would miss an edit that keeps the file's size within one second.
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(__file__=str(path), __source__=source)  # Its data still lies beside the original.
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"{path} raises {type(error).__name__}: {error}") from error
    return sys.modules[name]
