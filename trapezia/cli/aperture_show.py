"""Compress one video, recording or image as `prepare` would, and draw which parts each token covers.

Example:
  trapezia aperture show kitchen.mp4 --media.picture_tokens 24 --out kitchen.png
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.media_flags import add_recipe_arguments, recipe_of
from trapezia.data.media.parts import MediaPart, guess_media_type, resolve_media_path
from trapezia.errors import UserError
from trapezia.tables import Table

SUFFIXES = (".png", ".svg", ".pdf")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("clip", help="A local video, audio or image file.")
    parser.add_argument("--out", help="The figure: .png, .svg or .pdf. By default NAME-tokens.png, here.")
    parser.add_argument("--start", type=float, help="Seconds into the file at which the clip starts.")
    parser.add_argument("--end", type=float, help="Seconds into the file at which it ends.")
    add_recipe_arguments(parser)


def run(args: Namespace) -> Result:
    recipe, path = recipe_of(args), resolve_media_path(args.clip)
    part = MediaPart(guess_media_type(path), path, args.start, args.end)
    part.check_file()
    out = Path(args.out or f"{path.stem}-tokens.png").expanduser()
    if out.suffix.lower() not in SUFFIXES or out.is_dir():
        raise UserError(f"--out is {out}, and must name a file that ends in one of {', '.join(SUFFIXES)}.")
    if out.exists() and out.samefile(path):
        raise UserError(f"--out is the clip itself, {out}. Name another file.")

    from trapezia.data.media.encoding import Encoder
    from trapezia.eval.footprints.figure import draw
    from trapezia.eval.footprints.tracing import backdrop_of, trace

    encoder = Encoder(recipe)
    traces = trace(encoder, part)
    title = f"{path.name}, by {recipe.policy}"
    draw(out, title, traces, backdrop_of(encoder, part, traces))
    records = {kind: each.record() for kind, each in traces.items()}
    rows = [
        (kind, f"{r['source_tokens']:,}", f"{r['tokens']:,}", f"{r['source_tokens'] / r['tokens']:,.1f}x")
        for kind, r in records.items()
    ]
    table = Table(title, ("Stream", "Source tokens", "Tokens", "Compression"), rows, f"Drawn in {out}")
    return Result({"figure": str(out), "policy": recipe.policy, **records}, [table])
