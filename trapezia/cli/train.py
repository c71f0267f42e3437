"""Pretrain one model. Running the same command again resumes it.

Without a launcher it is one rank. Under `deepspeed` or `srun` the ranks share each batch.

Example:
  trapezia train --config tiny --data.path sets/web --run_dir runs/tiny
  deepspeed --num_gpus 8 --module trapezia train --config 187m --data.path sets/web --run_dir runs/rotary
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.settings import add_config_flags, config_of
from trapezia.runs import RunFolder
from trapezia.stopping import stop_requests
from trapezia.tables import Table

SHOWN = {
    "step": ("steps", ","),
    "tokens": ("tokens", ","),
    "loss": ("last loss", ".4f"),
    "validation_perplexity": ("validation perplexity", ",.3f"),
    "skipped_steps": ("skipped steps", ","),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "backend": ("scan back end", ""),
    "checkpoint": ("checkpoint", ""),
}


def configure(parser: ArgumentParser) -> None:
    add_config_flags(parser)


def run(args: Namespace) -> Result:
    config = config_of(args)
    # Before the imports, which take long enough on a cluster for a signal to arrive.
    with stop_requests() as stop:
        from trapezia.train.launch import train

        summary = train(config, stop)
    folder = RunFolder(Path(str(config.run_dir)).expanduser())
    data = {"run_dir": str(folder.path), "checkpoint": str(folder.checkpoint(summary["step"])), **summary}
    rows = [
        [label, format(data[key], style)] for key, (label, style) in SHOWN.items() if data[key] is not None
    ]
    return Result(data, [Table(f"{folder.path} is finished", ("figure", "value"), rows)])
