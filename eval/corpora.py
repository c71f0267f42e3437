"""Text to be scored: the paper's corpora, the user's own text, or the validation split of a prepared set."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from trapezia import console
from trapezia.config import read_yaml
from trapezia.data.dataset import Dataset
from trapezia.data.manifest import is_prepared, read_manifest
from trapezia.data.sources import PRESETS, Source, describe_source, is_local, read_documents, read_records
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.options import SourceOptions, default_to_held_out
from trapezia.runs import find_run

VALIDATION_CORPUS = "fineweb-edu"
VALIDATION_TOKENS = 10_000_000
# What lossy tokenizers lose: runs of white space, case, accents, compatibility forms and rare characters.
AWKWARD_TEXT = "A  b\t\tc\n\n   d\r\n İẞ café cafe\u0301 ﬁ ½ Ａ x\u00a0y 語 𓀀 🜁 z"


@dataclass(frozen=True)
class Corpus:
    """A source of text, and how to make a document of each of its records."""

    name: str | None  # None for the user's own text
    source: Source
    document: Callable[[Mapping[str, Any]], str] | None = None  # where a document is more than one field

    @property
    def place(self) -> str:
        return " ".join(self.source.locations)

    def texts(self) -> Iterator[str]:
        """Yield the documents that are not blank."""
        if self.document is None or self.source.text_field:
            yield from (document.text for document in read_documents(self.source))
            return
        for number, row in enumerate(read_records(self.source), start=1):
            try:
                text = self.document(row)
            except (KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{self.place}, record {number}, is not a {self.name} record "
                    f"({type(error).__name__}: {error}). For other text, leave --corpus out."
                ) from error
            if text.strip():
                yield text


def _join_problem_and_solution(row: Mapping[str, Any]) -> str:
    return "Problem: " + row["problem"] + "\nSolution:\n" + row["solution"]


def _join_evidence(row: Mapping[str, Any]) -> str:
    passages = [*row["entity_pages"]["wiki_context"], *row["search_results"]["search_context"]]
    return "\n\n".join(passage for passage in passages if passage and passage.strip())


CORPORA = {
    corpus.name: corpus
    for corpus in (
        Corpus("codeparrot", Source(("codeparrot/codeparrot-clean-valid",), "content")),
        Corpus("math-hard", Source(("lighteval/MATH-Hard",), split="train"), _join_problem_and_solution),
        Corpus(
            "triviaqa", Source(("mandarjoshi/trivia_qa",), subset="rc", split="validation"), _join_evidence
        ),
        Corpus("slimpajama", Source(("fla-hub/slimpajama-test",), "text")),
        Corpus(VALIDATION_CORPUS, Source(("fineweb-edu",))),
    )
}


def select_corpus(name: str | None, options: SourceOptions) -> Corpus:
    """Return the named preset, the text that `options.data` names, or with both a copy of the preset."""
    if name:
        return replace(CORPORA[name], source=options.resolve_source(CORPORA[name].source))
    source = options.resolve_source(Source(options.data))
    # The training corpus stands for its validation set: the whole of it is hundreds of billions of tokens.
    if source.locations == (VALIDATION_CORPUS,) and not is_local(source):
        return Corpus(VALIDATION_CORPUS, source)
    return Corpus(None, default_to_held_out(source))


def check_leading_held_out(corpus: Corpus, checkpoint: Path) -> None:
    """Refuse to score the training corpus's first documents if the run trained on any of them."""
    run = find_run(checkpoint)
    data = read_yaml(run.config, typed=True).get("data", {}) if run else {}
    scored = describe_source(corpus.source)["locations"]
    for path in filter(is_prepared, filter(None, [data.get("path"), *data.get("mix", ())])):
        manifest = read_manifest(Path(path))
        places = manifest.settings.get("locations", ())
        is_copy = any(place in scored or "fineweb" in place.lower() for place in places)
        # Only sets from the hub's own corpus, and those that were never searched for copies, keep them.
        is_spread = (
            manifest.validation_duplicates is not None and PRESETS[VALIDATION_CORPUS].repository not in places
        )
        # A set that `max_tokens` cut short holds out fewer of them than are scored.
        if is_copy and (is_spread or manifest.validation_tokens < VALIDATION_TOKENS):
            raise UserError(
                f"The first documents of {corpus.place} are training text in {path}. To score what that "
                f"set holds out, give only --data {path}."
            )


def find_prepared_folder(corpus: Corpus) -> Path | None:
    """Return the folder of the corpus if it is a prepared data set."""
    prepared = [place for place in corpus.source.locations if is_prepared(place)]
    if prepared and len(corpus.source.locations) > 1:
        raise UserError(
            f"{prepared[0]} is a prepared data set, which is evaluated alone. Give --data only that."
        )
    return Path(prepared[0]).expanduser() if prepared else None


def decode_validation_split(dataset: Dataset) -> Iterator[str]:
    """Turn a prepared set's validation split back into its documents."""
    tokens, tokenizer = dataset.read("validation", 0, dataset.tokens("validation")), dataset.tokenizer()
    documents = np.split(tokens, np.flatnonzero(tokens == dataset.eos_id) + 1)
    return map(tokenizer.decode, takewhile(len, documents))


def count_token_bytes(tokenizer: Tokenizer, dataset: Path) -> np.ndarray:
    """Count the bytes of each id, for a prepared set whose text is gone. All are 0 if the ids cannot tell."""
    sizes = np.array(tokenizer.token_bytes(range(tokenizer.vocab_size)))
    # SentencePiece puts a space before every text.
    if sizes[tokenizer.encode(AWKWARD_TEXT)].sum() - len(AWKWARD_TEXT.encode()) in (0, 1):
        return sizes
    console.warn(f"The tokenizer of {dataset} is lossy. For bits per byte, give --data the text itself.")
    return np.zeros_like(sizes)
