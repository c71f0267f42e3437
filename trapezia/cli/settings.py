"""The flags of the commands that take a training config."""

import argparse
from pathlib import Path
from typing import Any, get_origin

from jsonargparse import ArgumentParser, Namespace

from trapezia.config import list_settings
from trapezia.errors import UserError
from trapezia.models.config import check_trusted
from trapezia.runs import RunFolder
from trapezia.train.config import TrainConfig, load_config, preset_names


def add_config_flags(parser: ArgumentParser) -> None:
    """A flag for every key. Values stay text here, so that flags and YAML files are read by one rule."""
    presets = ", ".join(preset_names())
    parser.add_argument(
        "--config", help=f"A YAML file or a preset: {presets}. Unset, the config in --run_dir."
    )
    for name, key in list_settings(TrainConfig).items():
        arity: dict[str, Any] = {}
        if key.type is bool or name == "compile":
            arity = {"nargs": "?", "const": "true"}
        elif get_origin(key.type) is tuple:
            arity = {"nargs": "+"}
        default = f" Without a preset: {key.default_text}." if key.default_text else ""
        parser.add_argument(
            f"--{name}",
            default=argparse.SUPPRESS,
            metavar=name.split(".")[-1].upper(),
            help=(key.help + default).replace("%", "%%"),
            **arity,
        )


def config_of(args: Namespace) -> TrainConfig:
    given = {name: args[name] for name in list_settings(TrainConfig) if name in args}
    overrides = {name: " ".join(value) if isinstance(value, list) else value for name, value in given.items()}
    if args.config is not None:
        return load_config(args.config, overrides)
    if "run_dir" in overrides and (run := RunFolder(Path(overrides["run_dir"]).expanduser())).exists():
        config = load_config(run.config, {"trust_code": False, **overrides})  # a folder cannot trust itself
        check_trusted(config.model, run.path, config.trust_code or "model.mixer" in overrides)
        return config
    raise UserError(f"--config is missing. Give a YAML file or a preset: {', '.join(preset_names())}.")
