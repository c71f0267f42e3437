"""Text that is cut in bytes, so that models with different tokenizers score the very same bytes.

Windows that are cut in tokens begin and end elsewhere under each tokenizer. A passage is cut before any
tokenizer sees it, at the ends of words, where tokenizers cut too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trapezia.errors import UserError
from trapezia.eval.measures import Sample, column, hash_items
from trapezia.eval.results import Evaluation, Record

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

Unit = Literal["tokens", "bytes"]

UNIT_HELP = "What lengths count. In bytes, any two tokenizers score the same text."
FEWEST_BYTES = 16  # in a passage, so that it holds a whole character wherever it is cut
LONGEST_WORD = 32  # bytes that a cut moves back in search of a word's end
EXTRA_TOKENS = 2  # beyond one a byte: a document's start, and the space that SentencePiece adds


@dataclass(frozen=True)
class Passage:
    """Text to score, after some context. Without any, it is read as the start of a document."""

    context: str
    target: str

    def encode(self, subject: Subject) -> tuple[list[int], int]:
        """Return the passage's ids, and how many at their end spell the target."""
        tokenizer = subject.tokenizer
        context, whole = tokenizer.encode_batch([self.context, self.context + self.target])
        # A token that spans the cut would hold unscored bytes, so then the target is tokenised alone.
        target = whole[len(context) :] if whole[: len(context)] == context else tokenizer.encode(self.target)
        if not context:
            if subject.start_token is None:
                raise UserError(
                    f"The tokenizer {tokenizer.name} has no EOS or BOS token to begin a text with."
                )
            context = [subject.start_token]
        return context + target, len(target)


def is_cut_in_bytes(evaluation: Evaluation) -> bool:
    return evaluation.protocol.get("unit") == "bytes"


def cut_window(window: bytes, scored: int) -> Passage:
    """Make a passage of some bytes of a UTF-8 text, whose target is about the last `scored` of them."""
    raw = window.decode(errors="ignore").encode()  # without the parts of characters at its edges
    end = _find_cut(raw, len(raw) - 1)
    start = _find_cut(raw, max(end - scored, 0))
    return Passage(raw[:start].decode(), raw[start:end].decode())


def cut_document(text: str, length: int) -> Iterator[tuple[int, Passage]]:
    """Cut a whole text into passages of at most `length` bytes, and yield each with its offset in bytes."""
    raw, start = text.encode(), 0
    while start < len(raw):
        rest = raw[start : start + length + 1]
        size = len(rest) if len(rest) <= length else _find_cut(rest, length)
        yield start, Passage("", rest[:size].decode())
        start += size


def _find_cut(raw: bytes, at: int) -> int:
    """Find the last space after a word at or shortly before an offset, or else the start of a character."""
    for index in range(at, max(at - LONGEST_WORD, at // 2), -1):
        if raw[index] == ord(" ") and not raw[index - 1 : index].isspace():
            return index
    while raw[at] >> 6 == 0b10:
        at -= 1
    return at


def find_overlong(subject: Subject, passages: Iterable[Passage], length: int) -> int | None:
    """Return the tokens of the first passage that the model cannot read. Each has at most `length` bytes."""
    if subject.fits(length + EXTRA_TOKENS):
        return None
    counts = (len(passage.encode(subject)[0]) - 1 for passage in passages)
    return next((count for count in counts if not subject.fits(count)), None)


def measure_passages(subject: Subject, passages: Sequence[Passage]) -> list[Record]:
    """Score each passage's target, from a zero state."""
    rows, counts = zip(*(passage.encode(subject) for passage in passages), strict=True)
    return [
        {
            "nll": float(scores.nll.sum()),
            "tokens": len(scores.nll),
            "bytes": len(passage.target.encode()),
            "input_tokens": len(row) - 1,
        }
        for passage, row, scores in zip(passages, rows, subject.score_ends(rows, counts), strict=True)
    ]


def sample_bits(records: Sequence[Record], document: str) -> Sample:
    """Gather the bits and bytes of passages. Those with one value in the field `document` are one unit."""
    items, bits = hash_items(records, "bytes"), column(records, "nll") / math.log(2)
    return Sample(items, [bits], column(records, "bytes"), [record[document] for record in records])
