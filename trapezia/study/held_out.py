"""Make sure that what a study scores as held out is not what it trains on.

A copy of a whole file shows at once, by its digest. Documents are looked for among the training tokens
themselves, whatever source or format they came from, as soon as those are prepared.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trapezia import console
from trapezia.data.dataset import Dataset, open_dataset
from trapezia.data.manifest import is_media_dataset, is_prepared
from trapezia.data.media.documents import lists_media
from trapezia.data.overlap import find_documents
from trapezia.data.sources import describe_source, is_local
from trapezia.errors import UserError
from trapezia.eval.books import book_source
from trapezia.eval.corpora import (
    VALIDATION_CORPUS,
    VALIDATION_TOKENS,
    Corpus,
    decode_validation_split,
    find_prepared_folder,
)
from trapezia.eval.downloads import cache_folder
from trapezia.eval.results import fingerprint
from trapezia.study.folder import StudyFolder
from trapezia.study.inputs import Digests, InputReader
from trapezia.study.steps import Evaluate, ReadText, Step, Train

# Whole files


def check_files(
    steps: Sequence[Step], due: Sequence[Step], inputs: Mapping[str, Digests], folder: StudyFolder
) -> None:
    """Refuse to score a file that the study's sources hold under any name. A stored result gets a warning.

    `inputs` are the digests that `check_fixed_inputs` returned.
    """
    sources = {
        digest: path
        for step in steps
        if step.makes_data(folder) and isinstance(step.action, ReadText)
        for place in step.action.source.locations
        for path, digest in inputs.get(f"data.sources {place}", {}).items()
    }
    if not sources:
        return
    trainings = [step.action for step in steps if isinstance(step.action, Train)]
    runs = {training.run for training in trainings if str(folder.data) in training.config.data.weights}
    reader = InputReader(folder)

    def find_copy(among: Sequence[Step]) -> UserError | None:
        for step in among:
            if not (step.held_out and isinstance(step.action, Train | Evaluate) and step.action.run in runs):
                continue
            files = _digest_scored_files(step.action, reader)
            copies = [
                path for path, digest in files.items() if digest in sources and Path(path).stat().st_size
            ]
            if copies:
                twin = sources[files[copies[0]]]
                example = twin if twin == copies[0] else f"{copies[0]} (as {twin})"
                cause = f"data.sources includes {len(copies):,} of its files, such as {example}"
                return _make_error(_name_setting(step.action), cause)
        return None

    if error := find_copy(due):
        raise error
    if error := find_copy(steps):
        console.warn(str(error))


def _digest_scored_files(action: Train | Evaluate, reader: InputReader) -> Digests:
    if isinstance(action, Train):
        return reader.digest_place(action.config.probe.data) if action.config.probe.data else {}
    files: dict[str, str] = {}
    for place in action.evaluator.scored_inputs(action.options):
        files |= reader.digest_place(place)
    files |= reader.digest_linked_files(action)
    return {path: digest for path, digest in files.items() if action.evaluator.is_scored(Path(path))}


def _name_setting(action: Train | Evaluate) -> str:
    return "train.probe.data" if isinstance(action, Train) else f"evaluations.{action.flags['name']}"


def _make_error(key: str, cause: str) -> UserError:
    hint = "Take them out of the one or the other."
    if key.startswith("evaluations."):
        hint += f" To score training text on purpose, set {key}.held_out=false."
    return UserError(f"{key} is not held out: {cause}.", hint)


# Documents


@dataclass(frozen=True)
class ScoredText:
    """Text that is scored as held out, and a prepared set that the model is trained on."""

    key: str  # the study's setting
    corpus: Corpus
    training_set: str


def check_documents(steps: Sequence[Step], due: Sequence[Step], folder: StudyFolder) -> None:
    """Refuse if a step that is due scores a document of its run's training set, where that is prepared."""
    reader = InputReader(folder)
    for scored in dict.fromkeys(_list_scored_text(steps, due, folder)):
        if not is_prepared(scored.training_set) or is_media_dataset(scored.training_set):
            continue
        dataset, corpus = open_dataset(scored.training_set), scored.corpus
        if not _may_overlap(corpus, dataset):
            continue
        # A search that found nothing is remembered, since it reads every training token.
        digests = [
            digest for place in corpus.source.locations for digest in reader.digest_place(place).values()
        ]
        described = json.dumps([corpus.name, describe_source(corpus.source)])
        cleared = cache_folder("held-out") / fingerprint([dataset.fingerprint, described, *digests])
        if cleared.exists():
            continue
        if found := find_documents(_read_texts(corpus, dataset), dataset):
            raise _make_error(
                scored.key,
                f"{dataset.path} has {len(found):,} of the documents of {corpus.place} among its training "
                f"tokens, such as the one that begins {next(iter(found.values()))!r}",
            )
        with suppress(OSError):
            cleared.parent.mkdir(parents=True, exist_ok=True)
            cleared.touch()


def _list_scored_text(
    steps: Sequence[Step], due: Sequence[Step], folder: StudyFolder
) -> Iterator[ScoredText]:
    trainings = {step.action.run: step.action for step in steps if isinstance(step.action, Train)}
    for step in due:
        action = step.action
        if not step.held_out or step.is_smoke(folder) or not isinstance(action, Train | Evaluate):
            continue
        if isinstance(action, Evaluate):
            corpus = action.evaluator.documents(action.options)
        else:
            books = action.config.probe.data
            corpus = Corpus(None, book_source([books])) if books else None
        if corpus:
            for training_set in trainings[action.run].config.data.weights:
                yield ScoredText(_name_setting(action), corpus, training_set)


def _may_overlap(corpus: Corpus, dataset: Dataset) -> bool:
    """Text on the hub is downloaded for the search only if the set was prepared from the same repository."""
    if prepared := find_prepared_folder(corpus):  # `prepare` keeps a set's own splits apart.
        return not is_media_dataset(prepared) and open_dataset(prepared).fingerprint != dataset.fingerprint
    if is_local(corpus.source):
        return not lists_media(corpus.source)
    trained_on = dataset.manifest.settings.get("locations", ())
    return not set(describe_source(corpus.source)["locations"]).isdisjoint(trained_on)


def _read_texts(corpus: Corpus, dataset: Dataset) -> Iterator[str]:
    if prepared := find_prepared_folder(corpus):
        yield from decode_validation_split(open_dataset(prepared))
    elif corpus.name == VALIDATION_CORPUS:  # Only its first documents are scored.
        room, tokenizer = VALIDATION_TOKENS, dataset.tokenizer()
        for text in corpus.texts():
            if (room := room - len(tokenizer.encode(text)) - 1) < 0:
                return
            yield text
    else:
        yield from corpus.texts()
