"""Read a study's steps as the command line would, to hold their words to their typed actions."""

from trapezia.cli.main import parse
from trapezia.cli.train import parse_config


def parse_flags(step):
    """Parse a step's words with its command's own parser."""
    return parse([step.private.get(word, word) for word in step.command])[1]


def parse_training(step):
    """Return the config that `trapezia train` makes of a step's words."""
    return parse_config(parse_flags(step))
