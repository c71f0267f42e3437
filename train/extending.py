"""Finding a preset or a YAML file, and the files that it `extends`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.config import read_yaml
from trapezia.errors import UserError

Layer = tuple[Path, dict[str, Any]]


@dataclass(frozen=True)
class Presets:
    folder: Path
    noun: str  # what messages call one

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.yaml"))

    def layers(self, source: str | Path) -> list[Layer]:
        """The settings of a preset or a file, after those of the files that it extends."""
        return self._layers(self._locate(str(source), Path()), [])

    def _locate(self, source: str, folder: Path) -> Path:
        if source.lower() in self.names():
            return self.folder / f"{source.lower()}.yaml"
        path = folder / Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"{path} is neither a YAML file nor a {self.noun} ({', '.join(self.names())}).")
        return path

    def _layers(self, path: Path, extended_by: Sequence[Path]) -> list[Layer]:
        if path.resolve() in extended_by:
            raise UserError(f"{path} extends itself, directly or through other files.")
        tree = read_yaml(path)
        if (base := tree.pop("extends", None)) is None:
            return [(path, tree)]
        with blaming(path):
            parent = self._locate(str(base), path.parent)
        return [*self._layers(parent, [*extended_by, path.resolve()]), (path, tree)]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file in any complaint about its settings."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
