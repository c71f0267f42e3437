"""Check a prepared data set's shards and tokenizer against its manifest.

Example:
  trapezia verify sets/edu
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.data.dataset import verify_dataset
from trapezia.data.media.dataset import is_media_dataset, verify_media_dataset


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", help="A folder that `trapezia prepare` wrote.")


def run(args: Namespace) -> Result:
    folder = Path(args.folder).expanduser()
    dataset = verify_media_dataset(folder) if is_media_dataset(folder) else verify_dataset(folder)
    shards, tokens = len(dataset.manifest.shards), dataset.manifest.tokens
    data = {"path": str(dataset.path), "shards": shards, "tokens": tokens, "fingerprint": dataset.fingerprint}
    return Result(data, [f"{dataset.path} is intact: {tokens:,} tokens in {shards:,} shard(s)."])
