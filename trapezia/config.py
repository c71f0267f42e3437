"""The one reader of settings in YAML or JSON, which bounds what a small file can expand to."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from trapezia.errors import UserError

MAX_DEPTH = 32
MAX_CHARACTERS = 1_000_000  # of a file, and of its values once every alias is written out


class _BeyondLimit(yaml.MarkedYAMLError):
    """Valid YAML that is too deep or too large."""


class _Loader(yaml.SafeLoader):
    """Measures each value before it is built, and refuses a repeated key where PyYAML would keep the last."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}  # a finished node's characters and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()

        def require(holds: bool, problem: str) -> None:
            if not holds:
                raise _BeyondLimit(problem=problem, problem_mark=event.start_mark)

        too_deep = f"settings are nested more than {MAX_DEPTH} levels deep. Flatten them"
        require(self.depth <= MAX_DEPTH, too_deep)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            require(node in self.extents, f"*{event.anchor} lies within the value that it names. Remove it")
        else:
            self.extents[node] = self._measure(node)
        characters, levels = self.extents[node]
        require(self.depth + levels <= MAX_DEPTH, too_deep)
        require(
            characters <= MAX_CHARACTERS,
            f"aliases expand to more than {MAX_CHARACTERS:,} characters. Use fewer",
        )
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_unique([key for key, _ in node.value])
            children = [each for pair in node.value for each in pair]
        extents = [self.extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((levels for _, levels in extents), default=0)


def _check_unique(keys: list[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)


class _TextLoader(_Loader):
    """YAML 1.1 would read 010 as 8, 1.10 as 1.1 and 3e-3 as text. Each key's own type decides instead."""


for _tag in ("int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(text: str, origin: str, *, typed: bool = False) -> dict[str, Any]:
    """A mapping whose numbers are left as text, unless `typed` says that trapezia itself wrote them."""
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(?:^|(?<=:))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text)
    if text.lstrip().startswith("{"):
        text = text.expandtabs()  # JSON may be indented with tabs, and YAML may not.
    try:
        tree = yaml.load(text, _Loader if typed else _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if r"'\t'" in str(error.problem) else error.problem
        verdict = "is refused" if isinstance(error, _BeyondLimit) else "is not valid YAML"
        raise UserError(f"{origin}{line} {verdict}: {problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from error
    if not isinstance(tree, dict | None):
        raise UserError(f"{origin} should hold `key: value` lines, not a {type(tree).__name__}.")
    return tree or {}


def read_yaml(path: Path, *, typed: bool = False) -> dict[str, Any]:
    """The mapping in a YAML or JSON file, in any Unicode encoding."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_CHARACTERS:
        raise UserError(f"{path} has more than {MAX_CHARACTERS:,} bytes, too many for a file of settings.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = 1 + content.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: it is not valid Unicode. Save it as UTF-8.") from error
    if not text.strip():
        raise UserError(f"{path} is empty.")
    return parse_yaml(text, str(path), typed=typed)
