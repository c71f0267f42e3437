"""Nested dataclasses as flat, typed, dotted keys."""

import difflib
import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from trapezia.config import parse_yaml, read_yaml
from trapezia.errors import UserError

WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NOUNS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text (quote it)"}


@dataclass(frozen=True)
class Key:
    kind: Any
    description: str


@cache
def keys_of(section: type) -> dict[str, Key]:
    """Every dotted key under a dataclass. A field is a key if the docstring's `Args:` describe it."""
    described = dict(re.findall(r"^    (\w+): (.+)$", inspect.getdoc(section) or "", re.MULTILINE))
    keys: dict[str, Key] = {}
    for name, kind in get_type_hints(section).items():
        if isinstance(kind, type) and is_dataclass(kind):
            keys |= {f"{name}.{inner}": key for inner, key in keys_of(kind).items()}
        elif name in described:
            keys[name] = Key(kind, described[name])
    return keys


def flatten(section: type, tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested or dotted settings as typed values by dotted key. An unknown key is an error."""
    keys = keys_of(section)
    values: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in keys:
            found = {key: coerce(key, keys[key].kind, value)}
        elif not any(known.startswith(f"{key}.") for known in keys):
            raise UserError(f"{key} is not a setting. {_suggestion(key, list(keys))}")
        elif isinstance(value, Mapping | None):
            found = flatten(section, value or {}, f"{key}.")
        else:
            inner = ", ".join(known for known in keys if known.startswith(f"{key}."))
            raise UserError(f"{key} is a section and takes no value. Set one of: {inner}.")
        if repeated := sorted(found.keys() & values.keys()):
            raise UserError(f"{repeated[0]} is set twice. Keep one.")
        values |= found
    return values


def build(section: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """The dataclass that typed, dotted values describe."""
    arguments = {}
    for field in fields(section):
        key = prefix + field.name
        if is_dataclass(field.type):
            arguments[field.name] = build(field.type, values, f"{key}.")
        elif key in values:
            arguments[field.name] = values[key]
    return section(**arguments)


def coerce(key: str, kind: Any, value: Any) -> Any:
    """A value from YAML or from the command line, as the key's type."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # `Literal[...] | None` is the second
        [required] = (option for option in inner if option is not NoneType)
        return None if value in (None, "null") else coerce(key, required, value)
    if origin is Literal:
        word = str(value).lower()
        for choice in inner:
            if word == str(choice) or WORDS.get(word) is choice:
                return choice
        raise UserError(f"{key} is {value}, and must be one of: {', '.join(map(str, inner)).lower()}.")
    if origin is tuple:
        return _as_tuple(key, inner, value)
    if origin is dict:
        return _as_dict(key, inner[1], value)
    with suppress(ValueError, KeyError, OverflowError):
        if kind is Any:  # DeepSpeed's sizes are written 5e8, and a user's own code needs 1.0 to stay a float.
            return _with_numbers(value, whole_floats=key.startswith("model.mixer_options"))
        return _as_scalar(kind, value)
    raise UserError(f"{key} is {'empty' if value is None else repr(value)}, and must be {NOUNS[kind]}.")


def _as_scalar(kind: type, value: Any) -> Any:
    if kind is bool:
        return WORDS[str(value).lower()]
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise ValueError(value)
    if kind is str:
        return str(value)
    with suppress(ValueError):
        return kind(int(str(value)))
    number = float(str(value))
    if not math.isfinite(number) or kind(number) != number:
        raise ValueError(value)
    return kind(number)


def _with_numbers(value: Any, *, whole_floats: bool) -> Any:
    """A value of no stated type, with its numerals as numbers."""
    if isinstance(value, Mapping):
        return {name: _with_numbers(item, whole_floats=whole_floats) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, whole_floats=whole_floats) for item in value]
    is_float = whole_floats and not str(value).lstrip("+-").isdecimal()
    for kind in (float,) if is_float else (int, float):
        with suppress(ValueError):
            return _as_scalar(kind, value)
    return value


def _as_tuple(key: str, kinds: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        value = re.findall(r"[^\s,\[\]]+", str(value))
    if kinds[-1] is not Ellipsis and len(value) != len(kinds):
        raise UserError(f"{key} is {value}, and must be a list of {len(kinds)} values.")
    return tuple(coerce(key, kinds[0], item) for item in value)


def _as_dict(key: str, kind: Any, value: Any) -> dict[str, Any]:
    """A mapping, given as such, as YAML text in braces, or as the path of a YAML or JSON file."""
    if isinstance(value, str | Path):
        inline = str(value).lstrip().startswith("{")
        value = parse_yaml(str(value), key) if inline else read_yaml(Path(value).expanduser())
    if not isinstance(value, Mapping | None):
        raise UserError(f"{key} is {value!r}, and must be a mapping or the path of a file that holds one.")
    return {str(name): coerce(f"{key}[{name}]", kind, item) for name, item in (value or {}).items()}


def _suggestion(key: str, known: list[str]) -> str:
    same_name = [name for name in known if name.split(".")[-1] == key.split(".")[-1].lower()]
    close = same_name or difflib.get_close_matches(key.lower(), known, n=1)
    return f"Did you mean {' or '.join(close)}?" if close else "`trapezia train --help` lists them."
