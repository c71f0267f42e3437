"""Hide a puzzle's needles in a passage of the user's books, to make a prompt of an exact length.

A prompt is a pure function of the books, the tokenizer, the protocol and the item's name. So it is made only
when it is measured, and every model with that tokenizer reads the same one. Under another tokenizer it has
the same puzzle, in about the same passage.
"""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import Books
from trapezia.eval.recall.puzzles import TESTS, Puzzle

REACH = 48  # tokens over which a cut may move on, to fall between sentences
CUT_CONTEXT = 4  # tokens that are decoded on each side of a cut: enough for any one character
SENTENCE_END = re.compile(r"[.!?][\"'”’)]*\s*$")
MAX_DRAWS = 100


class Item(NamedTuple):
    """Which prompt to make."""

    task: str  # a key of TESTS
    length: int  # tokens in the prompt and in the room for its reply
    depth: int  # which of the haystack's equal bands holds the needles, from its start
    sample: int

    @property
    def name(self) -> str:
        return "/".join(map(str, self))


@dataclass(frozen=True)
class Prompt:
    puzzle: Puzzle
    tokens: np.ndarray  # (length − puzzle.reply_tokens,)
    endings: Sequence[Sequence[int]]  # the tokens of each of the puzzle's replies
    positions: Sequence[int]  # of each needle's first token


@dataclass(frozen=True)
class PromptProtocol:
    """The settings that bear on a prompt, besides its item. `RecallOptions` describes them."""

    depths: int
    hops: int
    seed: int
    remove_needles: bool


class PromptMaker:
    """Makes the prompt of any item. The books are joined end to end, so a passage may span several."""

    def __init__(self, books: Books, tokenizer: Tokenizer, protocol: PromptProtocol) -> None:
        self._text = np.concatenate([np.zeros(0, np.int32), *books.tokens], dtype=np.int32, casting="unsafe")
        self._source, self._tokenizer, self._protocol = books.name, tokenizer, protocol
        if string.digits not in tokenizer.decode(tokenizer.encode(string.digits)):
            raise UserError(
                f"The tokenizer {tokenizer.name} cannot write every digit, and the answers are numbers.",
                "Evaluate a model that was trained on text.",
            )

    def check(self, items: Sequence[Item]) -> None:
        """Refuse lengths that the books cannot fill, or that a puzzle overfills, before any is measured."""
        if (longest := max(item.length for item in items)) > len(self._text):
            raise UserError(
                f"{self._source} has {len(self._text):,} tokens in all, too few for a length of {longest:,}.",
                "Ask for shorter --lengths, or give more books.",
            )
        shortest = min(item.length for item in items)
        for item in items:
            if item.length == shortest:
                self.make(item)

    def make(self, item: Item) -> Prompt:
        protocol, tokenizer = self._protocol, self._tokenizer
        random = Random(f"{protocol.seed}/{item.name}/places")
        end = item.length + int(random.random() * (len(self._text) - item.length))
        end = self._find_cut(self._text, end, len(self._text))
        passage = self._text[end - item.length : end]
        puzzle = self._draw_puzzle(item, tokenizer.decode(passage))

        introduction = tokenizer.encode(puzzle.introduction)
        question = self._encode_after("text", puzzle.question)
        needles = [self._encode_after("text", f"\n{needle}\n") for needle in puzzle.needles]
        room = item.length - puzzle.reply_tokens - len(introduction) - len(question)
        if (shortfall := protocol.depths + sum(map(len, needles)) - room) > 0:
            raise UserError(
                f"A length of {item.length:,} is too short for the test {item.task}, whose own text takes "
                f"about {item.length + shortfall:,} tokens.",
                "Ask for longer --lengths, or leave it out of --tasks.",
            )
        if protocol.remove_needles:
            needles = []
        haystack = passage[-(room - sum(map(len, needles))) :]

        # The places are drawn apart from the needles, so the one that is asked for lies like any other.
        start, stop = (len(haystack) * edge // protocol.depths for edge in (item.depth, item.depth + 1))
        drawn = (start + int(random.random() * (stop - start)) for _ in needles)
        cuts = sorted(self._find_cut(haystack, place, stop) for place in drawn)
        first, *rest = np.split(haystack, cuts)
        parts: list[Sequence[int] | np.ndarray] = [introduction, first]
        positions = []
        for needle, following in zip(needles, rest, strict=True):
            positions.append(sum(map(len, parts)))
            parts += [needle, following]
        tokens = np.concatenate([np.asarray(part, np.int64) for part in (*parts, question)])
        endings = [self._encode_after(puzzle.question, f" {reply}") for reply in puzzle.replies]
        return Prompt(puzzle, tokens, endings, positions)

    def _draw_puzzle(self, item: Item, passage: str) -> Puzzle:
        random = Random(f"{self._protocol.seed}/{item.name}/puzzle")
        for _ in range(MAX_DRAWS):
            if not (puzzle := TESTS[item.task](random, self._protocol.hops)).occurs_in(passage):
                return puzzle
        raise UserError(
            f"{self._source} already holds the keys or numbers of every needle that was drawn.",
            "Give --data ordinary prose.",
        )

    def _encode_after(self, before: str, text: str) -> list[int]:
        """Tokenise text as it is after other text. SentencePiece would give it a space of its own."""
        head, whole, alone = self._tokenizer.encode_batch([before, before + text, text])
        return whole[len(head) :] if whole[: len(head)] == head else alone

    def _find_cut(self, tokens: np.ndarray, start: int, stop: int) -> int:
        """Find a place from `start` to `stop` between sentences, or else words, or else characters."""
        ranks = {}
        for cut in range(start, min(start + REACH, stop) + 1):
            begin = max(cut - CUT_CONTEXT, 0)
            before = self._tokenizer.decode(tokens[begin:cut])
            after = self._tokenizer.decode(tokens[begin : cut + CUT_CONTEXT])[len(before) :]
            ends_word = before[-1:].isspace() or after[:1].isspace()
            if ends_word and SENTENCE_END.search(before):
                return cut
            ranks[cut] = ends_word, not before.endswith("\ufffd")
        return max(ranks, key=ranks.__getitem__)
