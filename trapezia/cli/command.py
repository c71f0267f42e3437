"""A command is its flags, one call of the library, and a result to print."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from trapezia.tables import Table


@dataclass(frozen=True)
class Result:
    """What a command prints, and its exit status."""

    data: Mapping[str, Any]  # printed with --json
    shown: Sequence[Table | str]  # printed otherwise
    status: int = 0


@dataclass(frozen=True)
class Command:
    """A subcommand of `trapezia`. The `command` decorator makes one."""

    add_flags: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], Result]
    description: str | None  # for --help, ending with an example


def command(
    add_flags: Callable[[ArgumentParser], None],
) -> Callable[[Callable[[Namespace], Result]], Command]:
    """Make a command of a function, whose docstring is its help. It imports torch only when it runs."""
    return lambda run: Command(add_flags, run, inspect.getdoc(run))
