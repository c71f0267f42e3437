"""The --media.* arguments, one for each field of the recipe."""

import re
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any, get_args

from jsonargparse import ArgumentParser, Namespace

from trapezia.data.media.recipe import MediaRecipe, Policy

RECIPE_FIELDS = tuple(field.name for field in fields(MediaRecipe))
BUDGET_FIELDS = ("policy", "picture_tokens", "sound_tokens")  # These can change without the media.


def add_recipe_arguments(
    parser: ArgumentParser, names: Collection[str] = RECIPE_FIELDS, show_defaults: bool = True
) -> None:
    """A flag that is not given parses as None, so that it can be told from its default."""
    meanings = dict(re.findall(r"^ +(\w+): (.+)$", MediaRecipe.__doc__ or "", re.MULTILINE))
    for name in names:
        default = getattr(MediaRecipe, name)
        form: dict[str, Any] = {"type": str if default is None else type(default)}
        if isinstance(default, tuple):
            form, default = {"type": float, "nargs": 2}, " ".join(f"{period:g}" for period in default)
        elif name == "policy":
            form = {"choices": get_args(Policy)}
        usual = f" By default {default}." if show_defaults and default is not None else ""
        parser.add_argument(f"--media.{name}", metavar=name.upper(), help=meanings[name] + usual, **form)


def recipe_changes(args: Namespace) -> dict[str, Any]:
    """The fields that were given."""
    given = {name: args.get(f"media.{name}") for name in RECIPE_FIELDS}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None}


def recipe_of(args: Namespace, base: MediaRecipe | None = None) -> MediaRecipe:
    return replace(base or MediaRecipe(), **recipe_changes(args))
