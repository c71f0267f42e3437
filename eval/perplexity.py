"""Perplexity and bits per byte, pooled over targets."""

import math
import sys
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError

LARGEST_EXPONENT = math.log(sys.float_info.max)
# What lossy tokenizers lose: runs of white space, case, accents, compatibility forms and rare characters.
AWKWARD_TEXT = "A  b\t\tc\n\n   d\r\n İẞ café cafe\u0301 ﬁ ½ Ａ x\u00a0y 語 𓀀 🜁 z"


def perplexity(nll: float, tokens: int) -> float:
    if nll / tokens > LARGEST_EXPONENT:
        raise UserError(
            f"A loss of {nll / tokens:.4g} a token has no finite perplexity: the model has diverged."
        )
    return math.exp(nll / tokens)


def bits_per_byte(nll: float, size: int) -> float | None:
    """None where the targets stand for no text, or for text of unknown size."""
    return nll / size / math.log(2) if size else None


def stored_token_sizes(tokenizer: Tokenizer, dataset: Path) -> np.ndarray:
    """The bytes of each id in a prepared set, whose text is gone. All 0 if the ids cannot tell."""
    sizes = np.array(tokenizer.token_bytes(range(tokenizer.vocab_size)))
    # SentencePiece puts a space before every text.
    if sizes[tokenizer.encode(AWKWARD_TEXT)].sum() - len(AWKWARD_TEXT.encode()) in (0, 1):
        return sizes
    console.warn(f"The tokenizer of {dataset} is lossy. For bits per byte, give --data the text itself.")
    return np.zeros_like(sizes)


def cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
