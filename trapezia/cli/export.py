"""Write a checkpoint in mamba-ssm's official format, or as a folder that transformers loads.

Example:
  trapezia export runs/rotary --format transformers --out exported/rotary
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia import console
from trapezia.cli.command import Result
from trapezia.cli.flags import add_checkpoint_flags


def configure(parser: ArgumentParser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument("--out", required=True, help="A new or empty folder.")
    parser.add_argument(
        "--format", choices=("official", "transformers"), default="official", help="The layout."
    )


def run(args: Namespace) -> Result:
    from trapezia.data.tokenizer import has_tokenizer
    from trapezia.eval.export import export
    from trapezia.eval.subject import stored_recipe, tokenizer_for
    from trapezia.models.checkpoint import read_model
    from trapezia.models.loading import locate

    checkpoint, out = locate(args.checkpoint), Path(args.out).expanduser()
    stored, tokenizer = read_model(checkpoint, args.trust_code, args.allow_edited_mixer), None
    if args.tokenizer or has_tokenizer(checkpoint):
        tokenizer = tokenizer_for(checkpoint, stored.config, args.tokenizer, args.checkpoint)
    else:
        console.warn(f"{args.checkpoint} holds no tokenizer, so neither will {out}. --tokenizer adds one.")
    export(stored, tokenizer, out, args.format, stored_recipe(checkpoint, stored.config))
    return Result({"folder": str(out), "format": args.format}, [f"Wrote {out}"])
