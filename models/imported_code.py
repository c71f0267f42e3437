"""Find the user's own code behind a module, as this process imported it.

Imports are followed in the source, so that those inside functions count before they have run, and the
answer does not depend on what else the process has imported. Installed libraries are left out.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from trapezia.errors import UserError

LIBRARIES = {"trapezia", "torch", "triton", "numpy", "mamba_ssm"}  # even where they run from a checkout


@dataclass(frozen=True)
class SourceFile:
    path: Path
    content: bytes
    imports: tuple[str, ...]  # absolute names, some of which may be attributes and not modules
    spec: ModuleSpec | None  # None if not yet imported. Reloading a module gives it a new one.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content.replace(b"\r\n", b"\n")).hexdigest()[:16]

    @property
    def text(self) -> str:
        """The source, with a final newline; empty for a compiled module."""
        text = decode_source(self.content) if self.path.suffix == ".py" else ""
        return text if text.endswith("\n") or not text else text + "\n"


# By the module whose imports were followed.
_remembered: dict[str, dict[str, SourceFile]] = {}


def imported_code(module: ModuleType) -> dict[str, SourceFile]:
    """List the module and the user's modules that it imports. Later edits show only after a reload."""
    files = _remembered.get(module.__name__, {})
    current = {name: file for name, file in files.items() if _is_current(name, file)}
    if not files or len(current) < len(files):
        files = _remembered[module.__name__] = _follow_imports(module, current)
    return dict(files)


def code_digests(module: ModuleType, *, itself: bool = True) -> list[str]:
    """Compute a digest of each file of `imported_code`, whatever the module is called."""
    files = imported_code(module)
    own = files.pop(module.__name__, None)
    return [file.digest for file in (own if itself else None, *files.values()) if file]


def _is_current(name: str, file: SourceFile) -> bool:
    if (module := sys.modules.get(name)) is None or module.__spec__ is file.spec:
        return True
    return file.spec is None and not _differs_from(module, file)  # a function has imported it since


def _follow_imports(module: ModuleType, known: dict[str, SourceFile]) -> dict[str, SourceFile]:
    package = module.__name__.partition(".")[0]
    files: dict[str, SourceFile] = {}
    waiting, seen = _with_parents(module.__name__), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        if (top in LIBRARIES and name != module.__name__) or (path := _find_path(name)) is None:
            continue
        if top == package or not _is_installed(path):
            files[name] = known[name] if name in known and name in sys.modules else _read(name, path)
            waiting += [each for imported in files[name].imports for each in _with_parents(imported)]
    return dict(sorted(files.items()))


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _find_path(name: str) -> Path | None:
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        spec = _find_spec(name)
        file = spec.origin if spec and spec.has_location else None
    return Path(file) if isinstance(file, str) and Path(file).is_file() else None


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module's spec without importing its packages, as `importlib.util.find_spec` would."""
    parent, _, last = name.rpartition(".")
    with suppress(ValueError, ImportError):
        if not parent or name in sys.modules:
            return find_spec(name)
        if (package := _find_spec(parent)) and package.submodule_search_locations:
            return PathFinder.find_spec(last, list(package.submodule_search_locations))
    return None


def _is_installed(path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _read(name: str, path: Path) -> SourceFile:
    module = sys.modules.get(name)
    content, imports = path.read_bytes(), set()
    if path.suffix == ".py":
        with suppress(SyntaxError):  # Python reports it, if the module is ever imported
            imports = set(_named_imports(ast.parse(content), name, is_package=path.stem == "__init__"))
    file = SourceFile(path, content, tuple(sorted(imports)), module.__spec__ if module else None)
    if module and _differs_from(module, file):
        raise UserError(
            f"{path} was edited after this process imported it. Restart Python, or reload {name}."
        )
    return file


def _named_imports(tree: ast.AST, name: str, *, is_package: bool) -> Iterator[str]:
    package = name if is_package else name.rpartition(".")[0]
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative import outside any package
            match node:
                case ast.Import(names=names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module=module, names=names, level=level):
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in names)
                case ast.Call(func=function, args=[ast.Constant(value=str(target)), *_]):
                    if ast.unparse(function).endswith(("import_module", "__import__")):
                        yield resolve_name(target, package)


def _differs_from(module: ModuleType, file: SourceFile) -> bool:
    """Whether the module runs other functions than its file now holds, as after an edit in a notebook."""
    if type(module.__loader__) is not SourceFileLoader:  # an import hook may rewrite the code
        return False
    try:
        compiled = list(_code_within(compile(file.content, file.path, "exec", dont_inherit=True)))
    except SyntaxError:
        return True
    classes = [value for value in vars(module).values() if inspect.isclass(value)]
    values = [value for owner in (module, *classes) for value in vars(owner).values()]
    running = [inspect.unwrap(value) for value in values if isinstance(value, FunctionType)]
    names = {code.co_name for code in compiled}  # reloading leaves deleted functions behind
    return any(
        code.co_filename == str(file.path) and code.co_name in names and code not in compiled
        for code in (function.__code__ for function in running if isinstance(function, FunctionType))
    )


def _code_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_within(constant)
