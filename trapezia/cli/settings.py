"""The flags of the commands that take a training config."""

import argparse
from pathlib import Path
from typing import Any, get_origin

from jsonargparse import ArgumentParser, Namespace

from trapezia.errors import UserError
from trapezia.models.config import check_trusted
from trapezia.runs import RunFolder
from trapezia.train.config import TrainConfig, load_config, preset_names, to_flat
from trapezia.train.schema import keys_of


def add_config_flags(parser: ArgumentParser) -> None:
    """A flag for every key. Values stay text here, so that flags and YAML files are read by one rule."""
    presets = ", ".join(preset_names())
    parser.add_argument(
        "--config", help=f"A YAML file or a preset: {presets}. Unset, the config in --run_dir."
    )
    defaults = to_flat(TrainConfig())
    for name, key in keys_of(TrainConfig).items():
        arity: dict[str, Any] = {}
        if key.kind is bool or name == "compile":
            arity = {"nargs": "?", "const": "true"}
        elif get_origin(key.kind) is tuple:
            arity = {"nargs": "+"}
        default = "" if defaults[name] in (None, {}) else f" Without a preset: {defaults[name]}."
        parser.add_argument(
            f"--{name}",
            default=argparse.SUPPRESS,
            metavar=name.split(".")[-1].upper(),
            help=(key.description + default).replace("%", "%%"),
            **arity,
        )


def config_of(args: Namespace) -> TrainConfig:
    given = {name: args[name] for name in keys_of(TrainConfig) if name in args}
    overrides = {name: " ".join(value) if isinstance(value, list) else value for name, value in given.items()}
    if args.config is not None:
        return load_config(args.config, overrides)
    if "run_dir" in overrides and (run := RunFolder(Path(overrides["run_dir"]).expanduser())).exists():
        config = load_config(run.config, {"trust_code": False, **overrides})  # a folder cannot trust itself
        check_trusted(config.model, run.path, config.trust_code or "model.mixer" in overrides)
        return config
    raise UserError(f"--config is missing. Give a YAML file or a preset: {', '.join(preset_names())}.")
