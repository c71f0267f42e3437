"""Media documents to score or to continue: those that files list, or a prepared set's validation split."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.decoding import Bad
from trapezia.data.media.clips import Clip
from trapezia.data.media.dataset import MediaDataset, open_media_dataset
from trapezia.data.media.documents import Entry, list_quietly, read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.reading import Reader
from trapezia.data.sources import Source
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.media.clips import LazyClip, LazyDocument, clip_in_file, fitted, recipe_of
from trapezia.eval.media.recipes import check_same_media
from trapezia.eval.results import fingerprint
from trapezia.eval.subject import Subject


def tokenised(
    parts: Iterable[str | MediaPart], tokenizer: Tokenizer, where: str
) -> list[np.ndarray | LazyClip]:
    """Each text on its own, as `prepare` does."""
    return [
        np.array(tokenizer.encode(part), np.int64) if isinstance(part, str) else clip_in_file(part, where)
        for part in parts
    ]


def documents_of(data: Path | Source, subject: Subject, limit: int | None) -> list[LazyDocument]:
    """The first `limit`. A path is a prepared set."""
    return _prepared(data, subject, limit) if isinstance(data, Path) else _listed(data, subject, limit)


def _listed(source: Source, subject: Subject, limit: int | None) -> list[LazyDocument]:
    """Those that are not blank, each with EOS after it."""
    recipe_of(subject)
    tokenizer = subject.tokenizer
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
    entries = read_media_documents(list_quietly(source), source.text_field, Reader(source.encoding))
    documents: list[LazyDocument] = []
    with console.progress("listing documents", None) as progress:
        for entry in islice((each for each in map(_checked, entries) if each.parts), limit):
            documents.append([*tokenised(entry.parts, tokenizer, entry.where), end])
            progress.advance()
    return documents


def _prepared(folder: Path, subject: Subject, limit: int | None) -> list[LazyDocument]:
    """Only their text stays in memory."""
    dataset = open_media_dataset(folder)
    _check_fit(dataset, subject)
    if dataset.tokenizer().fingerprint != subject.tokenizer.fingerprint:
        raise UserError(
            f"{folder} was prepared with another tokenizer than the model's. Give --data its list of media."
        )
    if not (indices := range(dataset.documents("validation"))[:limit]):
        raise UserError(
            f"{folder} has no validation documents. Prepare it with --validation_tokens, or give --data a "
            "list of media."
        )
    documents = []
    with console.progress("reading documents", len(indices)) as progress:
        for index in indices:
            documents.append(_deferred(dataset, index))
            progress.advance()
    return documents


def _checked(entry: Entry | Bad) -> Entry:
    if isinstance(entry, Bad):
        raise UserError(f"{entry.cause}.")
    return entry


def _check_fit(dataset: MediaDataset, subject: Subject) -> None:
    check_same_media(subject.provenance["source"], recipe_of(subject), dataset.path, dataset.recipe)


def _deferred(dataset: MediaDataset, index: int) -> LazyDocument:
    def read(place: int, subject: Subject) -> Clip:
        _check_fit(dataset, subject)
        clip = dataset.read("validation", index)[place]
        assert isinstance(clip, Clip)
        return fitted(clip, subject, f"Validation document {index} of {dataset.path}")

    return [
        LazyClip(*_identity(part), read=partial(read, place)) if isinstance(part, Clip) else part
        for place, part in enumerate(dataset.read("validation", index))
    ]


def _identity(clip: Clip) -> tuple[str, str]:
    """Its kind, and a fingerprint of its tokens."""
    streams = {name: tokens for name, tokens in vars(clip).items() if tokens}
    tensors = (each for tokens in streams.values() for each in (tokens.features, tokens.support.moments))
    return " with ".join(streams), fingerprint(tensor.numpy().tobytes() for tensor in tensors)
