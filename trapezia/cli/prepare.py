"""Turn text, or lists of media and text, into token shards. Running the same command again continues it.

Examples:
  trapezia prepare books/ --tokenizer books.model --out sets/books
  trapezia prepare fineweb-edu --tokenizer meta-llama/Llama-3.1-8B --max_tokens 100.001B --out sets/edu
  trapezia prepare clips.jsonl --tokenizer books.model --out sets/clips --media.picture_tokens 64
"""

import re
from dataclasses import asdict
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.media_flags import add_recipe_arguments, recipe_changes, recipe_of
from trapezia.cli.source_flags import add_source_arguments, count_of, source_of
from trapezia.data.local_files import make_absolute
from trapezia.data.manifest import TOKEN_TYPES, Manifest
from trapezia.data.media.documents import lists_media
from trapezia.data.media.pinning import pin_encoders
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.preparation.plan import was_begun_with_media
from trapezia.data.preparation.prepare import prepare, prepare_part
from trapezia.data.preparation.request import Request
from trapezia.data.sources import stage
from trapezia.errors import UserError
from trapezia.tables import Table

MOST_WORKERS = 1024
COUNTS = (
    "documents",
    "tokens",
    "train_tokens",
    "validation_tokens",
    "validation_duplicates",
    "skipped_blank",
    "skipped_bad",
    "shards",
)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_source_arguments(parser)
    add("--tokenizer", required=True, help="A .model or tokenizer.json file, a folder, or a hub model.")
    add("--out", required=True, help="The folder to write.")
    add(
        "--validation_tokens",
        help="About how many to hold out, from all sources. By default a hundredth, at most 10M.",
    )
    add("--max_tokens", help="So many training tokens, such as 100B, shared by the sources' sizes.")
    add("--bos", action="store_true", help="Put BOS before each document. EOS always follows it.")
    add("--eos_token", help="The spelling of the token that ends a document, if not the tokenizer's EOS.")
    add_workers_argument(parser)
    add("--part", help="I/N, with I from 0: do one of N parts. The same command without it joins them.")
    add(
        "--adopt",
        choices=tuple(TOKEN_TYPES),
        help="The sources are flat files of such ids: use them in place.",
    )
    add("--stage", action="store_true", help="Only download what the command needs under HF_HUB_OFFLINE=1.")
    add(
        "--with_media",
        action="store_true",
        help="Take the media that records name, even beside a text column.",
    )
    add_recipe_arguments(parser)


def add_workers_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, help="Cores to use. By default all that this process may.")


def workers_of(args: Namespace) -> int | None:
    if args.workers is not None and not 1 <= args.workers <= MOST_WORKERS:
        raise UserError(f"--workers is {args.workers}, and must be from 1 to {MOST_WORKERS}.")
    return args.workers


def run(args: Namespace) -> Result:
    sizes = {
        flag: count_of(args, flag) for flag in ("validation_tokens", "max_tokens") if args[flag] is not None
    }
    out, workers = make_absolute(args.out), workers_of(args)
    request = Request(
        source=source_of(args),
        tokenizer=args.tokenizer,
        validation_tokens=sizes.get("validation_tokens"),
        max_tokens=sizes.get("max_tokens"),
        bos=args.bos,
        eos_token=args.eos_token,
        skip_bad=args.skip_bad,
        adopt=args.adopt,
        media=_recipe(args, out),
    )
    if args.stage:
        stage(request.source, request.budget, request.load_tokenizer())
        return Result({"staged": True}, ["The source and the tokenizer are staged."])
    if args.part is None:
        return summary(out, prepare(request, out, workers))
    index, parts = _parse_part(args.part)
    tokens = prepare_part(request, out, index, parts, workers)
    shown = f"Part {args.part} is done. When all are, run the same command without --part."
    return Result({"path": str(out), "part": index, "parts": parts, "tokens": tokens}, [shown])


def _recipe(args: Namespace, out: Path) -> MediaRecipe | None:
    """None if the source is text."""
    is_asked = args.with_media or recipe_changes(args) or was_begun_with_media(out)
    return (
        pin_encoders(recipe_of(args))
        if is_asked or (not args.adopt and lists_media(source_of(args)))
        else None
    )


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--part is {text}, and should be I/N with I from 0 to N - 1, such as 0/4.")
    return int(match[1]), int(match[2])


def summary(out: Path, manifest: Manifest) -> Result:
    stored = asdict(manifest)
    del stored["settings"], stored["files_fingerprint"]
    data = stored | {
        "path": str(out),
        "fingerprint": manifest.fingerprint,
        "train_tokens": manifest.tokens - manifest.validation_tokens,
        "media_tokens": stored.get("media_tokens", 0),
        "shards": len(manifest.shards),
    }
    rows = [(name.replace("_", " "), f"{data[name]:,}") for name in COUNTS if data[name] is not None]
    if data["media_tokens"]:
        rows.insert(2, ("of which media", f"{data['media_tokens']:,}"))
    rows += [
        ("ids", f"{manifest.vocab_size:,}, as {manifest.dtype}"),
        ("BOS, EOS", f"{'none' if manifest.bos_id is None else manifest.bos_id}, {manifest.eos_id}"),
    ]
    return Result(data, [Table("", ("data set", str(out)), rows)])
