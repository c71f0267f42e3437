"""The commands for data: tokenizer, prepare, verify, aperture compress and aperture streams."""

import re
from collections.abc import Collection
from dataclasses import asdict, fields
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result, command
from trapezia.data import prepare as preparation
from trapezia.data.manifest import TOKEN_TYPES, Manifest
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.stream_tasks import TASKS, TEST_STREAMS, TRAIN_STREAMS, StreamFolder, StreamRequest
from trapezia.data.prepare.request import BUDGET_FIELDS, Request
from trapezia.data.sampler import verify_set
from trapezia.data.sources import Source, make_absolute
from trapezia.data.tokenizer_training import DEFAULT_SAMPLE_CHARACTERS, train_tokenizer
from trapezia.errors import UserError
from trapezia.stopping import stop_requests
from trapezia.tables import Table

MAX_WORKERS = 1024
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
COUNTS_SHOWN = (
    "documents",
    "tokens",
    "train_tokens",
    "validation_tokens",
    "validation_duplicates",
    "skipped_blank",
    "skipped_bad",
    "shards",
)


def _add_tokenizer_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_source_flags(parser)
    add("--vocab_size", required=True, help="The number of ids, counting 256 bytes and 3 special tokens.")
    add("--out", required=True, help="The .model file to write.")
    add(
        "--sample_characters",
        default=DEFAULT_SAMPLE_CHARACTERS,
        help="The most characters to train on. They are drawn evenly from the first 100 times as many.",
    )


@command(_add_tokenizer_flags)
def tokenizer(args: Namespace) -> Result:
    """Train a SentencePiece tokenizer that gives back any text exactly.

    Example:
      trapezia tokenizer books/ --vocab_size 8192 --out books.model
    """
    out = Path(args.out).expanduser()
    vocab_size, characters = parse_count(args, "vocab_size"), parse_count(args, "sample_characters")
    summary = train_tokenizer(_parse_source(args), out, vocab_size, characters, args.skip_bad)
    shown = f"{out}: {summary['vocab_size']:,} ids, {summary['bytes_per_token']:.2f} bytes a token"
    return Result({"path": str(out), **summary}, [shown])


def _add_prepare_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_source_flags(parser)
    add("--tokenizer", required=True, help="A .model or tokenizer.json file, a folder, or a hub model.")
    add("--out", required=True, help="The folder to write.")
    add(
        "--validation_tokens",
        help="About how many tokens to hold out, from all sources. By default a hundredth, at most 10M.",
    )
    add("--max_tokens", help="The number of training tokens, such as 100B. Sources share it by their sizes.")
    add("--bos", action="store_true", help="Put BOS before each document. EOS always follows it.")
    add("--eos_token", help="The spelling of the token that ends a document, if not the tokenizer's EOS.")
    _add_workers_flag(parser)
    add("--part", help="Do part I/N of the work, with I from 0. The same command without it joins the parts.")
    add(
        "--adopt",
        choices=tuple(TOKEN_TYPES),
        help="The sources are flat files of token ids of this type. Use them where they are.",
    )
    add("--stage", action="store_true", help="Only download what the command needs under HF_HUB_OFFLINE=1.")
    add(
        "--with_media",
        action="store_true",
        help="Take the media that records name, even if they also have a text column.",
    )
    add_recipe_flags(parser)


@command(_add_prepare_flags)
def prepare(args: Namespace) -> Result:
    """Turn text, or lists of media and text, into token shards. Running the same command again continues it.

    Examples:
      trapezia prepare books/ --tokenizer books.model --out sets/books
      trapezia prepare fineweb-edu --tokenizer meta-llama/Llama-3.1-8B --max_tokens 100.001B --out sets/edu
      trapezia prepare clips.jsonl --tokenizer books.model --out sets/clips --media.picture_tokens 64
    """
    sizes = {
        flag: parse_count(args, flag)
        for flag in ("validation_tokens", "max_tokens")
        if args[flag] is not None
    }
    out, workers = make_absolute(args.out), _parse_workers(args)
    request = Request(
        source=_parse_source(args),
        tokenizer=args.tokenizer,
        validation_tokens=sizes.get("validation_tokens"),
        max_tokens=sizes.get("max_tokens"),
        bos=args.bos,
        eos_token=args.eos_token,
        skip_bad=args.skip_bad,
        adopt=args.adopt,
        media=parse_recipe(args) if args.with_media or parse_recipe_changes(args) else None,
    )
    if args.stage:
        preparation.stage_request(request, out)
        return Result({"staged": True}, ["The source and the tokenizer are staged."])
    if args.part is None:
        return _summarise(out, preparation.prepare(request, out, workers))
    index, parts = _parse_part(args.part)
    tokens = preparation.prepare_part(request, out, index, parts, workers)
    shown = f"Part {args.part} is done. When all are, run the same command without --part."
    return Result({"path": str(out), "part": index, "parts": parts, "tokens": tokens}, [shown])


def _add_verify_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", help="A folder that `trapezia prepare` wrote.")


@command(_add_verify_flags)
def verify(args: Namespace) -> Result:
    """Check a prepared data set's shards and tokenizer against its manifest.

    Example:
      trapezia verify sets/edu
    """
    dataset = verify_set(args.folder)
    shards, tokens = len(dataset.manifest.shards), dataset.manifest.tokens
    data = {"path": str(dataset.path), "shards": shards, "tokens": tokens, "fingerprint": dataset.fingerprint}
    return Result(data, [f"{dataset.path} is intact: {tokens:,} tokens in {shards:,} shard(s)."])


def _add_compress_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", help="A prepared media set. Settings that are not given stay as they are.")
    parser.add_argument("--out", required=True, help="The folder to write.")
    add_recipe_flags(parser, BUDGET_FIELDS, show_defaults=False)
    _add_workers_flag(parser)


@command(_add_compress_flags)
def aperture_compress(args: Namespace) -> Result:
    """Compress a prepared media set to a smaller budget, without the media. The same command continues it.

    Example:
      trapezia aperture compress sets/clips --out sets/clips-32 --media.picture_tokens 32
    """
    from trapezia.data.prepare.compression import compress_dataset

    out = make_absolute(args.out)
    return _summarise(
        out, compress_dataset(args.folder, out, parse_recipe_changes(args), _parse_workers(args))
    )


def _add_streams_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("task", choices=tuple(TASKS), help="The task.")
    add("--out", required=True, help="The folder to write. Train on the set `train` within it.")
    add("--clips", nargs="+", default=[], help="Videos for the training and validation streams.")
    add("--held_out_clips", nargs="+", default=[], help="Videos of other footage, for the test streams.")
    add("--train_streams", type=int, default=TRAIN_STREAMS, help="The number of streams to train on.")
    add("--test_streams", type=int, default=TEST_STREAMS, help="The number in each test, and in validation.")


@command(_add_streams_flags)
def aperture_streams(args: Namespace) -> Result:
    """Make streams with a planted event and the text that dates it, as prepared sets to train and test on.

    `onset` cuts windows from your videos and compresses them eightfold; `rate` samples synthetic signals.

    Example:
      trapezia aperture streams onset --clips a.mp4 b.mp4 --held_out_clips c.mp4 --out sets/onset
    """
    task, folder = TASKS[args.task], StreamFolder(Path(args.out).expanduser())
    request = StreamRequest(task, args.clips, args.held_out_clips, args.train_streams, args.test_streams)
    request.check("--")
    with stop_requests() as stop:
        from trapezia.data.media.streams import make_streams

        make_streams(request, folder, stop)
    tests = {name: str(folder.test(name)) for name in task.tests}
    shown = f"{folder.train} has {request.train_streams:,} streams to train on. Tests: {', '.join(tests)}."
    return Result({"task": task.name, "train": str(folder.train), "tests": tests}, [shown])


def _summarise(out: Path, manifest: Manifest) -> Result:
    stored = asdict(manifest)
    del stored["settings"], stored["files_fingerprint"]
    data = stored | {
        "path": str(out),
        "fingerprint": manifest.fingerprint,
        "train_tokens": manifest.tokens - manifest.validation_tokens,
        "media_tokens": stored.get("media_tokens", 0),
        "shards": len(manifest.shards),
    }
    rows = [(name.replace("_", " "), f"{data[name]:,}") for name in COUNTS_SHOWN if data[name] is not None]
    if data["media_tokens"]:
        rows.insert(2, ("of which media", f"{data['media_tokens']:,}"))
    rows += [
        ("ids", f"{manifest.vocab_size:,}, as {manifest.dtype}"),
        ("BOS, EOS", f"{'none' if manifest.bos_id is None else manifest.bos_id}, {manifest.eos_id}"),
    ]
    return Result(data, [Table("", ("data set", str(out)), rows)])


# Flags that these commands share


def _add_source_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", help="Files, folders, globs, hub data sets (OWNER/NAME), or fineweb-edu.")
    add("--text_field", help="The column that holds a record's text, if it is not `text`.")
    add("--subset", help="The subset of a hub data set.")
    add("--split", help="The split of a hub data set, if it is not `train`.")
    add("--revision", help="The branch, tag or commit of a hub data set.")
    add("--encoding", help="The encoding of the files, if it is not UTF-8.")
    add("--skip_bad", action="store_true", help="Count broken records and files instead of stopping.")


def _parse_source(args: Namespace) -> Source:
    return Source(tuple(args.sources), args.text_field, args.subset, args.split, args.revision, args.encoding)


def _add_workers_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=int, help="The number of cores to use. By default, all that it may."
    )


def _parse_workers(args: Namespace) -> int | None:
    if args.workers is not None and not 1 <= args.workers <= MAX_WORKERS:
        raise UserError(f"--workers is {args.workers}, and must be from 1 to {MAX_WORKERS}.")
    return args.workers


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--part is {text}, and should be I/N with I from 0 to N - 1, such as 0/4.")
    return int(match[1]), int(match[2])


def parse_count(args: Namespace, flag: str) -> int:
    """Read a whole number as people write it: 10000000, 10_000_000, 10,000,000, 1e7 or 10M."""
    plain = re.sub(r"[_,](?=\d{3}(?!\d))", "", str(args[flag]).strip().lower())
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d{1,2})?)([kmbt]?)", plain):
        value = Decimal(match[1]) * MULTIPLES[match[2]]
        if value == int(value) and value < 2**62:
            return int(value)
    raise UserError(f"--{flag} is {args[flag]}, and should be a count such as 5000, 10M or 1e9.")


def add_recipe_flags(
    parser: ArgumentParser, names: Collection[str] | None = None, show_defaults: bool = True
) -> None:
    """Add a --media.NAME flag for each of the named settings of `MediaRecipe`, or for all of them.

    A flag that is not given parses as None, so that it can be told from one that is given its default.
    """
    for setting in fields(MediaRecipe):
        name, default, description = setting.name, setting.default, setting.metadata["description"]
        if names is not None and name not in names:
            continue
        form: dict[str, Any] = {"type": str if default is None else type(default)}
        if isinstance(default, tuple):
            form, default = {"type": float, "nargs": 2}, " ".join(f"{period:g}" for period in default)
        elif get_origin(setting.type) is Literal:
            form = {"choices": get_args(setting.type)}
        usual = f" By default {default}." if show_defaults and default is not None else ""
        parser.add_argument(f"--media.{name}", metavar=name.upper(), help=description + usual, **form)


def parse_recipe_changes(args: Namespace) -> dict[str, Any]:
    """Return the --media flags that were given, by the name of their setting."""
    given = {setting.name: args.get(f"media.{setting.name}") for setting in fields(MediaRecipe)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None}


def parse_recipe(args: Namespace) -> MediaRecipe:
    """Return the default recipe, changed by the --media flags that were given."""
    return MediaRecipe(**parse_recipe_changes(args))
