"""Made-up text, a tokenizer and a prepared data set, in a fraction of a second."""

import json
import random
from functools import cache
from pathlib import Path

from trapezia.data.prepare import prepare
from trapezia.data.prepare.request import Request
from trapezia.data.sources import Source
from trapezia.data.tokenizer_training import train_sentencepiece

VOCAB_SIZE = 384
WORDS = (
    "The miller,A heron,Our neighbour,The old clock,Every sailor,That quiet child,Her brother,The captain",
    "watches,carries,remembers,follows,paints,mends,finds,weighs",
    "the lantern,a wooden boat,seven apples,the morning tide,an empty basket,the garden gate,a long letter",
    "by the river.,before dawn.,without a word.,in the rain.,near the café.,once again!,until winter.\n",
)


def tiny_documents(count=120, seed=0, sentences=(5, 40)):
    """Sentences from a small grammar, which a tiny model can learn."""
    draw = random.Random(seed)
    slots = [words.split(",") for words in WORDS]
    return [
        " ".join(draw.choice(slot) for _ in range(draw.randint(*sentences)) for slot in slots)
        for _ in range(count)
    ]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return path


@cache
def _model():
    return train_sentencepiece(tiny_documents(), VOCAB_SIZE)


def tiny_tokenizer(folder) -> Path:
    """A SentencePiece model of `VOCAB_SIZE` ids, with BOS 1 and EOS 2."""
    path = Path(folder, "tiny.model")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_model())
    return path


def tiny_dataset(folder, documents=120, seed=0, validation_tokens=2000) -> Path:
    """`folder`/dataset, with about 450 tokens a document. Its text and tokenizer lie beside it."""
    folder = Path(folder).absolute()
    text = write_jsonl(folder / "tiny.jsonl", tiny_documents(documents, seed))
    request = Request(Source((str(text),)), str(tiny_tokenizer(folder)), validation_tokens)
    prepare(request, folder / "dataset", workers=1)
    return folder / "dataset"
