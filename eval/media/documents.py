"""Media documents to score or to continue: those that files list, or a prepared set's validation split."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.decoding import BadRecord
from trapezia.data.media.clips import Clip
from trapezia.data.media.dataset import MediaDataset, open_media_dataset
from trapezia.data.media.documents import Entry, list_quietly, read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.reading import Reader
from trapezia.data.sources import Source
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.job import spread
from trapezia.eval.media.clips import LazyClip, LazyDocument, clip_in_file, fitted, recipe_of
from trapezia.eval.media.recipes import check_same_media
from trapezia.eval.perplexity import stored_token_sizes
from trapezia.eval.results import fingerprint
from trapezia.eval.subject import Subject

Choose = Callable[[range], Sequence[int]]


def tokenised(
    parts: Iterable[str | MediaPart], tokenizer: Tokenizer, where: str
) -> list[np.ndarray | LazyClip]:
    """Each text on its own, as `prepare` does."""
    return [
        np.array(tokenizer.encode(part), np.int64) if isinstance(part, str) else clip_in_file(part, where)
        for part in parts
    ]


@dataclass(frozen=True)
class Document:
    parts: LazyDocument
    size: int  # bytes of the text that is scored, which is all but a first token


def documents_of(data: Path | Source, subject: Subject, limit: int | None) -> list[LazyDocument]:
    """The first `limit`. A path is a prepared set."""
    found = _read(data, subject, lambda numbers: numbers[:limit])
    return [document.parts for document in found.values()]


def scored_documents(data: Path | Source, subject: Subject, limit: int | None) -> dict[int, Document]:
    """At most `limit` from all over the data, by their number."""
    return _read(data, subject, partial(spread, limit=limit))


def _read(data: Path | Source, subject: Subject, choose: Choose) -> dict[int, Document]:
    count, read = _prepared(data, subject) if isinstance(data, Path) else _listed(data, subject)
    numbers, documents = choose(range(count)), {}
    with console.progress("reading documents", len(numbers)) as progress:
        for number in numbers:
            documents[number] = read(number)
            progress.advance()
    return documents


def _listed(source: Source, subject: Subject) -> tuple[int, Callable[[int], Document]]:
    """Those that are not blank, each with EOS after it."""
    recipe_of(subject)
    tokenizer = subject.tokenizer
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
    listed = read_media_documents(list_quietly(source), source.text_field, Reader(source.encoding))
    entries = [entry for entry in listed if isinstance(entry, BadRecord) or entry.parts]

    def read(number: int) -> Document:
        entry = _checked(entries[number])
        texts = tokenizer.encode_with_bytes([part for part in entry.parts if isinstance(part, str)])
        size = _scored_bytes([sizes for _, sizes in texts], opens_with_text=isinstance(entry.parts[0], str))
        return Document([*tokenised(entry.parts, tokenizer, entry.where), end], size)

    return len(entries), read


def _prepared(folder: Path, subject: Subject) -> tuple[int, Callable[[int], Document]]:
    """Only their text stays in memory."""
    dataset = open_media_dataset(folder)
    _check_fit(dataset, subject)
    if dataset.tokenizer().fingerprint != subject.tokenizer.fingerprint:
        raise UserError(
            f"{folder} was prepared with another tokenizer than the model's. Give --data its list of media."
        )
    if not (count := dataset.documents("validation")):
        raise UserError(
            f"{folder} has no validation documents. Prepare it with --validation_tokens, or give --data a "
            "list of media."
        )
    sizes = stored_token_sizes(subject.tokenizer, folder)

    def read(number: int) -> Document:
        parts = _deferred(dataset, number)
        texts = [sizes[part] for part in parts if isinstance(part, np.ndarray)]
        return Document(parts, _scored_bytes(texts, opens_with_text=isinstance(parts[0], np.ndarray)))

    return count, read


def _scored_bytes(texts: Sequence[np.ndarray], *, opens_with_text: bool) -> int:
    return int(sum(sizes.sum() for sizes in texts) - (texts[0][:1].sum() if opens_with_text else 0))


def _checked(entry: Entry | BadRecord) -> Entry:
    if isinstance(entry, BadRecord):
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
