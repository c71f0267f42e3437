"""Read settings from YAML files and flags into frozen dataclasses.

A training run, a study and a Slurm site are all loaded in the same three stages:

1. `Presets.read_layers` reads a YAML file, after the files that it `extends`.
2. `parse_settings` turns each layer, nested or dotted, into typed values by dotted key.
3. `build_config` makes the dataclass of the merged values.

A dataclass declares each key with `trapezia.settings.setting`, and `list_settings` lists them.
pydantic checks the types and bounds. It is imported on first use, so that `--help` does not wait for it.
"""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import cache, partial, reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from trapezia.errors import UserError
from trapezia.settings import describe_bounds, get_bounds

Config = TypeVar("Config")
Layer = tuple[Path, dict[str, Any]]  # a file and the settings in it

MAX_DEPTH = 32
MAX_CHARACTERS = 1_000_000  # of a file, and of its values once every alias is written out
BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
TYPE_NAMES = {  # in the singular and the plural
    int: ("a whole number", "whole numbers"),
    float: ("a finite number", "finite numbers"),
    bool: ("true or false", "truth values"),
    str: ("text", "texts"),
    Path: ("a path", "paths"),
}


# Keys


@dataclass(frozen=True)
class Setting:
    """One key of a config, as the command line and the manual show it."""

    key: str  # dotted, such as optimizer.lr
    type: Any
    default: Any = ...  # `...` if the key is required
    help: str = ""
    bounds: Mapping[str, float] = field(default_factory=dict)  # on a list or a mapping, of each value in it

    @property
    def choices(self) -> tuple[Any, ...]:
        """The values that the key may take, if its type lists them."""
        kind, _ = _split_optional(self.type)
        return get_args(kind) if get_origin(kind) is Literal else ()

    @property
    def type_text(self) -> str:
        """The type in words, such as "a list of 2 finite numbers"."""
        return _describe_type(self.type)

    @property
    def bounds_text(self) -> str:
        """The bounds in words, such as "from 0 to 1". Empty if there are none."""
        return describe_bounds(self.bounds)

    @property
    def default_text(self) -> str:
        """The default as YAML would give it. Empty if the key is unset or empty by default."""
        if self.default in (None, ..., (), {}):
            return ""
        return self.default if isinstance(self.default, str) else json.dumps(self.default, default=str)


@cache
def list_settings(config_class: type) -> dict[str, Setting]:
    """Return every key of a dataclass and of the dataclasses within it, in the order of their fields.

    A field is a key if it was declared with `setting`.
    """
    types = get_type_hints(config_class, include_extras=True)
    settings = {}
    for each in fields(config_class):
        name, kind = each.name, types[each.name]
        if isinstance(kind, type) and is_dataclass(kind):
            for key, inner in list_settings(kind).items():
                settings[f"{name}.{key}"] = replace(inner, key=f"{name}.{key}")
        elif text := each.metadata.get("description"):
            default = each.default if each.default_factory is MISSING else each.default_factory()
            settings[name] = Setting(
                name, kind, ... if default is MISSING else default, text, get_bounds(each)
            )
    return settings


def flatten_config(config: Any) -> dict[str, Any]:
    """Return the value of every key of a config, by dotted key."""
    return {key: reduce(getattr, key.split("."), config) for key in list_settings(config.__class__)}


def parse_settings(config_class: type, tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested or dotted settings into typed values by dotted key. An unknown key is an error.

    Messages put `prefix` before each key, for a dataclass that is a section of a larger file.
    """
    settings = list_settings(config_class)
    values: dict[str, Any] = {}

    def visit(key: str, value: Any) -> None:
        inner_keys = [prefix + known for known in settings if known.startswith(f"{key}.")]
        if key in values:
            raise UserError(f"{prefix}{key} is set twice. Keep one.")
        if not inner_keys:
            check_known(key, settings, prefix)
            values[key] = parse_value(prefix + key, settings[key].type, value, **settings[key].bounds)
        elif isinstance(value, Mapping | None):
            for name, item in (value or {}).items():
                visit(f"{key}.{name}", item)
        else:
            raise UserError(
                f"{prefix}{key} is a section and takes no value. Set one of: {', '.join(inner_keys)}."
            )

    for name, value in tree.items():
        visit(str(name), value)
    return values


def build_config(config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """Make a dataclass of the values that `parse_settings` returns. Other keys keep their defaults."""
    arguments = {key: value for key, value in values.items() if "." not in key}
    for name, kind in get_type_hints(config_class).items():
        if isinstance(kind, type) and is_dataclass(kind):
            section = {key.partition(".")[2]: values[key] for key in values if key.startswith(f"{name}.")}
            arguments[name] = build_config(kind, section)
    return config_class(**arguments)


def check_known(key: str, known: Collection[str], prefix: str = "") -> None:
    """Refuse a key that is not among the known ones, and suggest what may have been meant."""
    if key in known:
        return
    same_name = [name for name in known if name.split(".")[-1] == key.split(".")[-1].lower()]
    if close := same_name or difflib.get_close_matches(key.lower(), known, n=1):
        advice = f"Did you mean {' or '.join(prefix + name for name in close)}?"
    else:
        section = key[: key.rfind(".") + 1]
        nearby = [name for name in known if name.startswith(section)]
        names = [name.removeprefix(section) for name in nearby] or known
        advice = f"Choose from: {', '.join(dict.fromkeys(name.split('.')[0] for name in names))}."
    raise UserError(f"{prefix}{key} is not a setting. {advice}")


# Values


def parse_value(key: str, kind: Any, value: Any, **bounds: float) -> Any:
    """Convert one value, from YAML or from a flag, to its type, and check its bounds.

    A list may be one text, such as "0.9 0.99" or "[0.9,0.99]". A mapping may be YAML in braces, or the path
    of a YAML or JSON file.
    """
    from pydantic import ValidationError

    kind, is_optional = _split_optional(kind)
    if is_optional and value in (None, "null"):
        return None
    if get_origin(kind) is tuple and not isinstance(value, list | tuple):
        value = _read_list(value, get_args(kind)[0])
    elif get_origin(kind) is dict:
        value = _read_mapping(key, value)
    try:
        return _make_adapter(kind, **bounds).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
    if problem["type"].startswith(("greater_than", "less_than")):
        subject = "each value in it " if problem["loc"] else ""
        raise UserError(f"{key} is {value}, and {subject}must be {describe_bounds(bounds)}.")
    advice = " Put it in quotes." if kind is str and value is not None else ""
    shown = "empty" if value in (None, "") else value
    raise UserError(f"{key} is {shown}, and must be {_describe_type(kind)}.{advice}")


@cache
def _make_adapter(kind: Any, **bounds: float) -> Any:
    """Make pydantic's validator for a type, extended to the ways in which people write numbers and words."""
    from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

    limits: dict[str, Any] = bounds
    scalars = {
        int: (Field(**limits), BeforeValidator(_read_number)),
        float: (Field(allow_inf_nan=False, **limits), BeforeValidator(_read_number)),
        str: (Field(coerce_numbers_to_str=True), BeforeValidator(_read_path)),
        Any: (BeforeValidator(_read_numerals),),
    }

    def annotate(kind: Any) -> Any:
        origin, inner = get_origin(kind), get_args(kind)
        if origin is Annotated:  # with functions that convert the value further
            return Annotated[annotate(inner[0]), *map(AfterValidator, inner[1:])]
        if origin is Literal:
            return Annotated[kind, BeforeValidator(partial(_read_choice, inner))]
        if origin in (tuple, dict):
            return origin[tuple(map(annotate, inner))]
        return Annotated[kind, *scalars[kind]] if kind in scalars else kind

    return TypeAdapter(annotate(kind))


def _read_number(value: Any) -> Any:
    """pydantic would take true for 1, and would refuse 1e5 as a whole number."""
    if isinstance(value, bool):
        raise ValueError(value)
    with suppress(ValueError):
        return int(str(value))
    number = float(str(value))
    return int(number) if number.is_integer() else number


def _read_numerals(value: Any) -> Any:
    """Turn the numerals in a value of no stated type into numbers. 1.0 stays a float."""
    if isinstance(value, Mapping):
        return {name: _read_numerals(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_read_numerals(item) for item in value]
    if isinstance(value, str):
        with suppress(ValueError):
            number = int(value) if value.lstrip("+-").isdecimal() else float(value)
            return number if abs(number) < math.inf else value
    return value


def _read_path(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _read_choice(choices: Sequence[Any], value: Any) -> Any:
    word = str(value).lower()
    for choice in choices:
        if word == str(choice).lower() or BOOLEAN_WORDS.get(word, ...) is choice:
            return choice
    raise ValueError(value)


def _read_list(value: Any, item_type: Any) -> list[Any]:
    if value is None:
        return []
    # In a list of texts, such as paths or shell lines, spaces and commas are part of the item.
    return [value] if item_type is str else re.findall(r"[^\s,\[\]]+", str(value))


def _read_mapping(key: str, value: Any) -> Any:
    if isinstance(value, str | Path):
        is_inline = str(value).lstrip().startswith("{")
        value = parse_yaml(str(value), key) if is_inline else read_yaml(Path(value).expanduser())
    if isinstance(value, Mapping | None):
        return {str(name): item for name, item in (value or {}).items()}
    return value


def _split_optional(kind: Any) -> tuple[Any, bool]:
    """Return the type less its `| None`, and whether it had one."""
    options = get_args(kind) if get_origin(kind) in (UnionType, Union) else (kind,)
    required = [option for option in options if option is not NoneType]
    return reduce(lambda first, second: first | second, required), NoneType in options


def _describe_type(kind: Any) -> str:
    kind, _ = _split_optional(kind)
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of: {', '.join(map(str, inner)).lower()}"
    if origin is tuple:
        count = "" if inner[-1] is ... else f"{len(inner)} "
        items = (
            TYPE_NAMES[inner[0]][1] if inner[0] in TYPE_NAMES else f"values, each {_describe_type(inner[0])}"
        )
        return f"a list of {count}{items}"
    if origin is dict:
        values = f" to {TYPE_NAMES[inner[1]][1]}" if inner[1] in TYPE_NAMES else ""
        return f"a mapping{values}, or the path of a file that holds one"
    if origin in (UnionType, Union):
        return " or ".join(map(_describe_type, inner))
    return TYPE_NAMES[kind][0] if kind in TYPE_NAMES else "a value"


# Presets and `extends`


@dataclass(frozen=True)
class Presets:
    """A folder of YAML files that may be named in place of a path."""

    folder: Path
    noun: str  # what messages call one of them

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.yaml"))

    def read_layers(self, source: str | Path) -> list[Layer]:
        """Read a preset or a file and all that it `extends`. The base comes first, and `source` last."""
        layers: list[Layer] = []
        path = self._locate(str(source), Path())
        while True:
            if any(path.resolve() == seen.resolve() for seen, _ in layers):
                raise UserError(f"{path} extends itself, directly or through other files.")
            tree = read_yaml(path)
            layers.insert(0, (path, tree))
            if (base := tree.pop("extends", None)) is None:
                return layers
            with name_file_in_errors(path):
                path = self._locate(str(base), path.parent)

    def _locate(self, source: str, folder: Path) -> Path:
        if source.lower() in self.names():
            return self.folder / f"{source.lower()}.yaml"
        path = folder / Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"{path} is neither a YAML file nor a {self.noun} ({', '.join(self.names())}).")
        return path


@contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    """Put the file's name before the message of any `UserError` in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


# YAML, with limits on what a small file can expand to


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
    """Parse a YAML mapping. Its numbers stay text, unless `typed` says that trapezia itself wrote them."""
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
    """Read the mapping in a YAML or JSON file, in any Unicode encoding."""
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
