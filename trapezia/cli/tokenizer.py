"""Train a SentencePiece tokenizer that gives back any text exactly.

Example:
  trapezia tokenizer books/ --vocab_size 8192 --out books.model
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.source_flags import add_source_arguments, count_of, source_of
from trapezia.data.tokenizer_training import DEFAULT_SAMPLE_CHARACTERS, train_tokenizer


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_source_arguments(parser)
    add("--vocab_size", required=True, help="Ids, with the 256 bytes and 3 special tokens.")
    add("--out", required=True, help="The .model file to write.")
    add(
        "--sample_characters",
        default=DEFAULT_SAMPLE_CHARACTERS,
        help="Most characters to train on, drawn evenly from the first 100 times as many.",
    )


def run(args: Namespace) -> Result:
    out = Path(args.out).expanduser()
    vocab_size, characters = count_of(args, "vocab_size"), count_of(args, "sample_characters")
    summary = train_tokenizer(source_of(args), out, vocab_size, characters, args.skip_bad)
    shown = f"{out}: {summary['vocab_size']:,} ids, {summary['bytes_per_token']:.2f} bytes a token"
    return Result({"path": str(out), **summary}, [shown])
