"""The study's corpora: where each is, and what a document of it is. Imports no torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trapezia.config import read_yaml
from trapezia.data.sources import PRESETS, Source, describe_source, is_local, read_documents, read_records
from trapezia.errors import UserError
from trapezia.eval.options import held_out, source_of
from trapezia.runs import run_of

VALIDATION_CORPUS = "fineweb-edu"
VALIDATION_TOKENS = 10_000_000


@dataclass(frozen=True)
class Corpus:
    name: str | None  # None for the user's own text
    source: Source
    document: Callable[[Mapping[str, Any]], str] | None = None  # where a document is more than one field

    @property
    def place(self) -> str:
        return " ".join(self.source.locations)

    def texts(self) -> Iterator[str]:
        """The documents that are not blank."""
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


def _problem_and_solution(row: Mapping[str, Any]) -> str:
    return "Problem: " + row["problem"] + "\nSolution:\n" + row["solution"]


def _evidence(row: Mapping[str, Any]) -> str:
    passages = [*row["entity_pages"]["wiki_context"], *row["search_results"]["search_context"]]
    return "\n\n".join(passage for passage in passages if passage and passage.strip())


CORPORA = {
    corpus.name: corpus
    for corpus in (
        Corpus("codeparrot", Source(("codeparrot/codeparrot-clean-valid",), "content")),
        Corpus("math-hard", Source(("lighteval/MATH-Hard",), split="train"), _problem_and_solution),
        Corpus("triviaqa", Source(("mandarjoshi/trivia_qa",), subset="rc", split="validation"), _evidence),
        Corpus("slimpajama", Source(("fla-hub/slimpajama-test",), "text")),
        Corpus(VALIDATION_CORPUS, Source(("fineweb-edu",))),
    )
}


def corpus_of(flags: Mapping[str, Any]) -> Corpus:
    """The preset that --corpus names, the text that --data names, or with both a copy of the preset."""
    if name := flags.get("corpus"):
        return replace(CORPORA[name], source=source_of(flags, CORPORA[name].source))
    if not flags.get("data"):
        raise UserError(
            f"Name the text with --data, or with --corpus one of: {', '.join(map(str, CORPORA))}."
        )
    source = source_of(flags, Source(tuple(flags["data"])))
    # The training corpus stands for its validation set: the whole of it is hundreds of billions of tokens.
    is_training_corpus = source.locations == (VALIDATION_CORPUS,) and not is_local(source)
    return Corpus(VALIDATION_CORPUS, source) if is_training_corpus else Corpus(None, held_out(source))


def check_leading_held_out(corpus: Corpus, checkpoint: Path) -> None:
    """Refuse the training corpus's first documents to a run that trained on them, in a copy of its own."""
    from trapezia.data.dataset import is_prepared
    from trapezia.data.manifest import read_manifest

    run = run_of(checkpoint)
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
        if is_copy and is_spread:
            raise UserError(
                f"The first documents of {corpus.place} are training text in {path}. To score what that "
                f"set holds out, give only --data {path}."
            )


def prepared_folder(corpus: Corpus) -> Path | None:
    """The prepared data set that the corpus names, if that is what it is."""
    from trapezia.data.dataset import is_prepared

    prepared = [place for place in corpus.source.locations if is_prepared(place)]
    if prepared and len(corpus.source.locations) > 1:
        raise UserError(
            f"{prepared[0]} is a prepared data set, which is evaluated alone. Give --data only that."
        )
    return Path(prepared[0]).expanduser() if prepared else None
