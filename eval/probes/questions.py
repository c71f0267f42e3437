"""LAMBADA and Relations, as a prompt and an answer each."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from trapezia import console
from trapezia.data.sources import Source, describe_source, read_documents
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.job import spread, spread_over
from trapezia.eval.probes.relations import URL, read_relations
from trapezia.eval.results import fingerprint

LONGEST_PROMPT = 2048  # tokens; a longer one keeps its end, as in lm-eval


@dataclass(frozen=True)
class Question:
    name: str
    task: str
    prompt: Sequence[int]
    answer: Sequence[int]
    object: str | None = None  # if set, any start of it is right; otherwise only the answer's tokens are

    @property
    def inputs(self) -> list[int]:
        return [*self.prompt, *self.answer[:-1]]

    def is_answered_by(self, predicted: Sequence[int], tokenizer: Tokenizer) -> bool:
        """`predicted` is the likeliest token in the place of each of the answer's."""
        if self.object is None:
            return list(predicted) == list(self.answer)
        # The embedding's spare rows stand for no text.
        guess = _normalised(tokenizer.decode(predicted[:1])) if predicted[0] < tokenizer.vocab_size else ""
        return bool(guess) and _normalised(self.object).startswith(guess)


@dataclass(frozen=True)
class Questions:
    items: Sequence[Question]
    data: dict[str, Any]  # source, fingerprint


def lambada_questions(source: Source, tokenizer: Tokenizer, limit: int | None = None) -> Questions:
    passages = [document.text.rstrip() for document in read_documents(source)]
    items = []
    for index, passage in spread(list(enumerate(passages)), limit):
        prompt = passage.rpartition(" ")[0].rstrip()
        if not prompt:
            raise UserError(
                f"Passage {index + 1} of {' '.join(source.locations)} has no space to split a last word at. "
                "Give one passage a record, in the field text."
            )
        tokens = _encode(tokenizer, prompt, passage[len(prompt) :])
        items.append(Question(f"lambada/{index}", "lambada", *tokens))
    if not items:
        raise UserError(f"{' '.join(source.locations)} holds no passage.")
    if long := sum(len(item.prompt) == LONGEST_PROMPT for item in items):
        console.warn(f"{long:,} passages are cut to their last {LONGEST_PROMPT:,} tokens.")
    return Questions(items, {"source": describe_source(source), "fingerprint": fingerprint(passages)})


def relation_questions(
    locations: Sequence[str] | None, tokenizer: Tokenizer, limit: int | None = None
) -> Questions:
    """With a limit, the relations take turns, so that each is represented."""
    facts = read_relations(locations)
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    items = []
    relations = [list(own) for _, own in groupby(facts, lambda fact: fact.relation)]
    for fact in sorted(spread_over(relations, limit), key=lambda fact: fact.index):
        prompt, answer = _encode(tokenizer, fact.prompt, f" {fact.object}")
        name = f"relations/{fact.relation}/{fact.index}"
        items.append(Question(name, "relations", start + prompt, answer, fact.object))
    texts = (text for fact in facts for text in (fact.relation, fact.prompt, fact.object))
    return Questions(items, {"source": locations or URL, "fingerprint": fingerprint(texts)})


def _encode(tokenizer: Tokenizer, prompt: str, answer: str) -> tuple[list[int], list[int]]:
    """The answer is encoded in its place, since SentencePiece would give it a second space by itself."""
    head, whole = list(tokenizer.encode(prompt)), list(tokenizer.encode(prompt + answer))
    tail = whole[len(head) :] if whole[: len(head)] == head else list(tokenizer.encode(answer))
    if not head or not tail:
        raise UserError(
            f"The tokenizer gives no tokens for a part of {(prompt + answer)[-60:]!r}. Remove it."
        )
    return head[-LONGEST_PROMPT:], tail


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()
