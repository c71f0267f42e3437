"""Make flags from a dataclass of settings and read them back, and the flags that several commands share."""

from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from jsonargparse import ArgumentParser, Namespace

from trapezia.config import Setting, build_config, list_settings, parse_value
from trapezia.eval.options import SubjectOptions

Options = TypeVar("Options")


def add_flags(parser: ArgumentParser, options_class: type, *names: str) -> None:
    """Add a flag for each setting of a dataclass, or for the named ones. `read_flags` reads them back."""
    settings = list_settings(options_class)
    add_settings(parser, (settings[name] for name in names or settings))


def add_settings(parser: ArgumentParser, settings: Iterable[Setting]) -> None:
    """Add a flag for each setting. Values stay text, so that flags and YAML files are typed by one rule."""
    for each in settings:
        parser.add_argument(f"--{each.key}", help=each.help, **_describe_flag(each))


def _describe_flag(setting: Setting) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a setting's type and default."""
    kind, default = setting.type, setting.default
    if get_origin(kind) in (Union, UnionType):
        kind = next(member for member in get_args(kind) if member is not NoneType)
    if kind is bool:
        return {"action": "store_true"}
    keywords: dict[str, Any] = {}
    if get_origin(kind) is tuple:
        keywords["nargs"], kind = "+", get_args(kind)[0]
    if get_origin(kind) is Literal:
        keywords["choices"] = [str(choice) for choice in get_args(kind)]
    if default is ...:
        return {**keywords, "required": True}
    return {**keywords, "default": list(default) or None if isinstance(default, tuple) else default}


def read_flags(options_class: type[Options], args: Namespace) -> Options:
    """Build the dataclass from the parsed flags. A setting that has no flag keeps its default."""
    settings = list_settings(cast(type, options_class))
    values = {
        key: parse_value(f"--{key}", each.type, args[key], **each.bounds)
        for key, each in settings.items()
        if args.get(key) is not None
    }
    return build_config(options_class, values)


def add_checkpoint_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", help="A run (its latest checkpoint), a checkpoint, or a model's folder or hub id."
    )


def add_checkpoint_flags(parser: ArgumentParser) -> None:
    """Add the checkpoint, and the flags that say how to load it."""
    add_checkpoint_argument(parser)
    add_flags(parser, SubjectOptions, "tokenizer")
    add_trust_flags(parser)


def add_trust_flags(parser: ArgumentParser) -> None:
    add_flags(parser, SubjectOptions, "trust_code", "allow_edited_mixer")


def add_compute_flags(parser: ArgumentParser) -> None:
    add_flags(parser, SubjectOptions, "precision", "backend", "device")
