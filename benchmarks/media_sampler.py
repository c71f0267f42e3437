"""The sampler on a media set of very many tiny documents, and on a sparse one far larger than memory.

python benchmarks/media_sampler.py
"""

import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch

from trapezia.data.aperture.support import intervals
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.batch import step_indices
from trapezia.data.manifest import MediaShard
from trapezia.data.media.clips import Clip, Codec
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.records import INDEX_ROW, Layout, shard_name
from trapezia.data.media.writing import finish_dataset, write_media_dataset
from trapezia.data.sampler import Sampler, open_set
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.data.tokenizer_training import train_sentencepiece

RECIPE = MediaRecipe()


def throughput(folder: Path, tokenizer: Tokenizer, count: int, media: int, width: int, context: int) -> None:
    """Batches of 64 documents, each of `media` tokens and three of text."""
    edges = torch.arange(media + 1.0)
    clip = Clip(Tokens(torch.randn(media, width), intervals(RECIPE.bank(), edges[:-1], edges[1:])))
    documents = [(clip, np.array([5, 6, 2]))] * count
    write_media_dataset(folder, documents, tokenizer=tokenizer, recipe=RECIPE, picture_features=width)
    sampler, rows, steps = (
        Sampler([open_set(folder)], context=context, seed=0),
        64 // (context // (media + 2)),
        50,
    )
    started = time.process_time()
    for step in range(steps):
        sampler.batch(step_indices(step, rows))
        sampler.target_count(step_indices(step, rows))
    seconds = (time.process_time() - started) / (steps * 64)
    print(f"{media} media tokens of {width} features: {seconds * 1e6:,.0f} CPU µs a document")


def start_up(folder: Path, tokenizer: Tokenizer, shard_count: int = 500, documents: int = 4000) -> None:
    layout = Layout(RECIPE.pairs, 768, 320)
    index = np.array([(220, 128, 64, 28, 50)], INDEX_ROW).repeat(shard_count * documents)
    size = documents * int(layout.record_sizes(index[:1])[0])
    shards = [
        MediaShard(shard_name(number), 220 * documents, "", documents, size) for number in range(shard_count)
    ]
    folder.mkdir()
    for shard in shards:
        (folder / shard.path).touch()
        os.truncate(folder / shard.path, size)
    finish_dataset(folder, shards, index, Codec(RECIPE, layout, 0), tokenizer, 0, {"settings": {}})
    tracemalloc.start()
    started = time.process_time()
    sampler = Sampler([open_set(folder)], context=2048, seed=0)
    sampler.target_count(step_indices(190_000, 256))
    seconds, (held, peak) = time.process_time() - started, tracemalloc.get_traced_memory()
    print(
        f"{len(index):,} documents in {size * shard_count / 1e12:.1f} TB, open and locate step 190,000: "
        f"{seconds:.1f} CPU s, {held / 1e6:.0f} MB held, {peak / 1e6:.0f} MB at most"
    )


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "tiny.model")
        model.write_bytes(train_sentencepiece(["the quick brown fox jumps over a lazy dog " * 9], 290))
        tokenizer = load_tokenizer(model)
        throughput(Path(scratch, "tiny"), tokenizer, 2000, media=12, width=4, context=14)
        throughput(Path(scratch, "clips"), tokenizer, 256, media=126, width=768, context=2048)
        start_up(Path(scratch, "sparse"), tokenizer)


if __name__ == "__main__":
    main()
