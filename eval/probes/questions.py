"""The questions of `probe layers`: LAMBADA and Relations, each as a prompt and an answer."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data.sources import Source, describe_source, read_documents
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.downloads import cache_folder, download_json
from trapezia.eval.job import spread, spread_over
from trapezia.eval.results import fingerprint
from trapezia.files import glob_paths, read_json

MAX_PROMPT_TOKENS = 2048  # tokens; a longer one keeps its end, as in lm-eval

RELATIONS_COMMIT = "1b9ec3cf2b8368e42bde7e80fcef384312a6ec07"
RELATIONS_URL = f"https://raw.githubusercontent.com/evandez/relations/{RELATIONS_COMMIT}/data/factual"
RELATIONS = (
    "company_hq",
    "country_capital_city",
    "person_occupation",
    "person_plays_pro_sport",
    "product_by_company",
)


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
        """Judge a prediction, given as the likeliest token in the place of each token of the answer."""
        if self.object is None:
            return list(predicted) == list(self.answer)
        # The embedding's spare rows stand for no text.
        guess = _normalise(tokenizer.decode(predicted[:1])) if predicted[0] < tokenizer.vocab_size else ""
        return bool(guess) and _normalise(self.object).startswith(guess)


@dataclass(frozen=True)
class Questions:
    items: Sequence[Question]
    data: dict[str, Any]  # source, fingerprint


def lambada_questions(source: Source, tokenizer: Tokenizer, limit: int | None = None) -> Questions:
    """Make a question of each passage, whose answer is its last word."""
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
    if long := sum(len(item.prompt) == MAX_PROMPT_TOKENS for item in items):
        console.warn(f"{long:,} passages are cut to their last {MAX_PROMPT_TOKENS:,} tokens.")
    return Questions(items, {"source": describe_source(source), "fingerprint": fingerprint(passages)})


def relation_questions(
    locations: Sequence[str] | None, tokenizer: Tokenizer, limit: int | None = None
) -> Questions:
    """Make a question of each fact. Under a limit the relations take turns, so that each is represented."""
    facts = read_relations(locations)
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    items = []
    relations = [list(own) for _, own in groupby(facts, lambda fact: fact.relation)]
    for fact in sorted(spread_over(relations, limit), key=lambda fact: fact.index):
        prompt, answer = _encode(tokenizer, fact.prompt, f" {fact.object}")
        name = f"relations/{fact.relation}/{fact.index}"
        items.append(Question(name, "relations", start + prompt, answer, fact.object))
    texts = (text for fact in facts for text in (fact.relation, fact.prompt, fact.object))
    return Questions(items, {"source": locations or RELATIONS_URL, "fingerprint": fingerprint(texts)})


def _encode(tokenizer: Tokenizer, prompt: str, answer: str) -> tuple[list[int], list[int]]:
    """Encode a prompt, and its answer in place: alone, SentencePiece would give that a second space."""
    head, whole = list(tokenizer.encode(prompt)), list(tokenizer.encode(prompt + answer))
    tail = whole[len(head) :] if whole[: len(head)] == head else list(tokenizer.encode(answer))
    if not head or not tail:
        raise UserError(
            f"The tokenizer gives no tokens for a part of {(prompt + answer)[-60:]!r}. Remove it."
        )
    return head[-MAX_PROMPT_TOKENS:], tail


def _normalise(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


# The files of the Relations data set (Hernandez et al., arXiv:2308.09124)


@dataclass(frozen=True)
class Fact:
    relation: str  # the name of its file
    index: int  # among the file's samples
    prompt: str  # the first template, with the subject filled in
    object: str


def stage_relations() -> None:
    for path in _staged_files():
        download_json(f"{RELATIONS_URL}/{path.name}", path, "give the files with --relations")


def relations_staged() -> bool:
    return all(path.is_file() for path in _staged_files())


def read_relations(locations: Sequence[str] | None) -> list[Fact]:
    """Read the facts in these files, folders or globs, or else in the paper's five relations."""
    if not locations:
        stage_relations()
    paths = (
        [path for location in locations for path in _find_files(location)] if locations else _staged_files()
    )
    by_name: dict[str, Path] = {}
    for path in paths:
        if not (first := by_name.setdefault(path.stem, path)).samefile(path):
            raise UserError(f"{first} and {path} name the same relation. Rename one, or leave it out.")
    return [fact for _, path in sorted(by_name.items()) for fact in _read_facts(path)]


def _staged_files() -> list[Path]:
    return [cache_folder("relations") / RELATIONS_COMMIT / f"{name}.json" for name in RELATIONS]


def _find_files(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if path.is_dir():
        found = [file for file in path.iterdir() if file.suffix.lower() == ".json" and file.name[0] != "."]
    else:
        found = [path] if path.exists() else glob_paths(str(path))
    if not found:
        raise UserError(f"--relations {location} names no JSON file. Give the files, or their folder.")
    return found


def _read_facts(path: Path) -> Iterator[Fact]:
    fields = read_json(path)
    templates, samples = fields.get("prompt_templates"), fields.get("samples")
    template = templates[0] if isinstance(templates, list) and templates else None
    if not isinstance(template, str) or "{}" not in template:
        raise UserError(f"{path} needs prompt_templates, a list whose first text has {{}} for the subject.")
    if not isinstance(samples, list) or not samples:
        raise UserError(f"{path} needs samples, a list of objects with a subject and an object.")
    for index, sample in enumerate(samples):
        subject, answer = _get_text(sample, "subject"), _get_text(sample, "object")
        if not subject or not answer:
            raise UserError(f"Sample {index + 1} of {path} needs a subject and an object, both as text.")
        yield Fact(path.stem, index, template.replace("{}", subject).rstrip(), answer)


def _get_text(sample: Any, key: str) -> str:
    """Return a sample's field as text, which is empty if it is missing. A year may be a number."""
    value = sample.get(key) if isinstance(sample, dict) else None
    return str(value).strip() if type(value) in (str, int) else ""
