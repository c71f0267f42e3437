"""A researcher's own intervention, named as `FILE.py:function` or `module:function`."""

import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.models.imported_code import SourceFile, code_digests, imported_code
from trapezia.models.intervention import Intervention

SNAPSHOT_VARIABLE = "TRAPEZIA_SNAPSHOT"  # the copy of the code that a Slurm job runs
_FILE_MODULE = "trapezia_intervention_"
_NAME = re.compile(r"(?P<place>.+\.py|\w[\w.]*):(?P<function>\w+)")


def is_own(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def load_own(name: str) -> Intervention:
    place, _, function = name.rpartition(":")
    found = getattr(_module(place), function, None)
    if not callable(found):
        raise UserError(f"{place} has no function called {function}")
    return found


def code_fingerprint(text: str) -> str | None:
    """Of an intervention's file and the user's modules that it imports. None if it is built in."""
    module = _module_of(text)
    if (file := getattr(module, "__file__", None)) is None or module is None:
        return None
    source = vars(module).get("__source__") or Path(file).read_bytes()
    return fingerprint([source, *code_digests(module, itself=False)])


def own_modules(text: str) -> dict[str, SourceFile]:
    """The user's modules that an intervention needs, by the names under which Python finds them."""
    files = imported_code(module) if (module := _module_of(text)) else {}
    return {name: file for name, file in files.items() if not name.startswith(_FILE_MODULE)}


def copy_in_snapshot(place: str, snapshot: Path) -> Path:
    """Where a submission to Slurm keeps the FILE.py that its commands name."""
    return snapshot / "intervention-files" / fingerprint([place]) / Path(place).name


def _module_of(text: str) -> ModuleType | None:
    name = text.split(",")[0].strip()
    return _module(name.rpartition(":")[0]) if is_own(name) else None


def _module(place: str) -> ModuleType:
    if not place.endswith(".py"):
        try:
            return importlib.import_module(place)
        except ImportError as error:
            raise UserError(f"{error}. Give the file's path, or put its folder on PYTHONPATH") from error
    path = Path(place).expanduser()
    snapshot = os.environ.get(SNAPSHOT_VARIABLE)
    copies = [copy_in_snapshot(place, Path(snapshot))] if snapshot else []
    if (file := next(filter(Path.is_file, [*copies, path]), None)) is None:
        raise UserError(f"there is no file {path}")
    source = file.read_bytes()
    name = f"{_FILE_MODULE}{fingerprint([str(path.resolve()), source])}"
    if name not in sys.modules:
        # Not imported: cached bytecode misses an edit that keeps the file's size within one second.
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(__file__=str(path), __source__=source)  # Its data still lies beside the original.
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"{path} raises {type(error).__name__}: {error}") from error
    return sys.modules[name]
