"""Media documents to score or to continue, from a list of files or from a prepared set's validation split.

Their text is tokenised at once. Their clips are large, so each is read only when its turn comes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from trapezia import console
from trapezia.data.batch import Batch
from trapezia.data.formats import BadRecord
from trapezia.data.media.clips import Clip, lay_out
from trapezia.data.media.dataset import MediaDataset, open_media_dataset
from trapezia.data.media.documents import read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.sampling import fingerprint_media
from trapezia.data.readers import Reader
from trapezia.data.sources import Source, list_quietly
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.corpora import count_token_bytes
from trapezia.eval.job import spread
from trapezia.eval.results import fingerprint
from trapezia.eval.subject import Subject, check_same_media

if TYPE_CHECKING:
    from trapezia.data.media.encoding import Encoder

CACHED_CLIPS = 16  # neighbouring items often ask about one clip

T = TypeVar("T")
Choose = Callable[[range], Sequence[int]]  # picks the numbers of some documents


@dataclass(frozen=True)
class LazyClip:
    """A clip that `read` decodes for a model. It equals any other of the same media."""

    kind: str  # what can stand in for it in a shuffle
    origin: str  # a fingerprint of the file, or of the stored tokens
    span: tuple[float, float] | None = None  # of a file
    read: Callable[[Subject], Clip] = field(compare=False, kw_only=True)


LazyDocument = Sequence[np.ndarray | LazyClip]


def defer_clip(part: MediaPart, where: str) -> LazyClip:
    """Check a file now, and read it later. `where` is the place that names it, for messages."""
    try:
        [origin] = fingerprint_media([part])
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error
    return LazyClip(part.type, origin, part.span, read=partial(_read_file, part, origin, where))


def require_recipe(subject: Subject) -> MediaRecipe:
    if subject.recipe is None:
        raise UserError(
            f"{subject.provenance['source']} was trained on text alone, and takes no media. "
            "`trapezia train --init_from` can go on from it with a media set."
        )
    return subject.recipe


def lay_out_document(subject: Subject, document: LazyDocument) -> Batch:
    """Read a document's clips, and lay it out as a batch of one row."""
    parts = [part.read(subject) if isinstance(part, LazyClip) else part for part in document]
    return lay_out(parts, subject.model.config.readout)


def list_clips(document: LazyDocument) -> list[LazyClip]:
    return [part for part in document if isinstance(part, LazyClip)]


def describe_documents(documents: Iterable[LazyDocument]) -> Iterator[str]:
    """Yield a text for each document that identifies its contents, for a fingerprint."""
    for document in documents:
        yield repr(
            [
                (part.kind, part.origin, part.span) if isinstance(part, LazyClip) else part.tolist()
                for part in document
            ]
        )


def shuffle_clips(documents: Sequence[LazyDocument]) -> list[LazyDocument]:
    """Put another clip of its kind in every clip's place: the same one for any model."""
    clips = dict.fromkeys(clip for document in documents for clip in list_clips(document))
    others: dict[LazyClip, LazyClip] = {}
    for kind in {clip.kind for clip in clips}:
        others |= pair_with_others([clip for clip in clips if clip.kind == kind], kind)
    return [[others[part] if isinstance(part, LazyClip) else part for part in each] for each in documents]


def pair_with_others(clips: Sequence[T], kind: str) -> dict[T, T]:
    """Give each of some different clips another of them, along one random ring."""
    if len(clips) < 2:
        raise UserError(
            f"--shuffle_media needs two different clips of each kind, and has one of {kind}. Score more "
            "of them, or leave the flag out."
        )
    ring = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
    return dict(zip(ring, ring[1:] + ring[:1], strict=True))


def fit_clip(clip: Clip, subject: Subject, name: str) -> Clip:
    """Drop the clip's images or audio if the model was trained without any, and check the rest."""
    config, source = subject.model.config, subject.provenance["source"]
    kept = {}
    for stream, wanted in (("picture", config.picture_features), ("sound", config.sound_features)):
        if (tokens := getattr(clip, stream)) and wanted:
            if (found := tokens.features.shape[1]) != wanted:
                raise UserError(f"{name} has {found:,} {stream} features, and {source} takes {wanted:,}.")
            kept[stream] = tokens
    if not kept:
        raise UserError(f"{name} has only {'images' if clip.picture else 'audio'}, and {source} takes none.")
    return Clip(**kept)


def _read_file(part: MediaPart, origin: str, where: str, subject: Subject) -> Clip:
    recipe = require_recipe(subject)
    if not subject.model.config.sound_features and part.type == "video":
        recipe = replace(recipe, sound_tokens=0)
    try:
        # The features must be those of `prepare`, whatever the model's precision.
        with torch.autocast(subject.model.device.type, enabled=False):
            return fit_clip(_encode(recipe, part, origin), subject, str(part.path))
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error


@lru_cache(maxsize=CACHED_CLIPS)
def _encode(recipe: MediaRecipe, part: MediaPart, _fingerprint: str) -> Clip:
    return _make_encoder(recipe).encode(part)


@lru_cache(maxsize=2)
def _make_encoder(recipe: MediaRecipe) -> "Encoder":
    from trapezia.data.media.encoding import Encoder

    return Encoder(recipe)


# Reading documents


def tokenise_parts(
    parts: Iterable[str | MediaPart], tokenizer: Tokenizer, where: str
) -> list[np.ndarray | LazyClip]:
    """Tokenise each text on its own, as `prepare` does, and leave the media for later."""
    return [
        np.array(tokenizer.encode(part), np.int64) if isinstance(part, str) else defer_clip(part, where)
        for part in parts
    ]


@dataclass(frozen=True)
class Document:
    """A media document whose text is to be scored."""

    parts: LazyDocument
    size: int  # bytes of the text that is scored, which is all but a first token


def read_first_documents(data: Path | Source, subject: Subject, limit: int | None) -> list[LazyDocument]:
    """Read the first `limit` documents of a list of media, or of the prepared set that a path names."""
    found = _read_documents(data, subject, lambda numbers: numbers[:limit])
    return [document.parts for document in found.values()]


def sample_documents(data: Path | Source, subject: Subject, limit: int | None) -> dict[int, Document]:
    """Read at most `limit` documents from all over the data, by their number."""
    return _read_documents(data, subject, partial(spread, limit=limit))


def _read_documents(data: Path | Source, subject: Subject, choose: Choose) -> dict[int, Document]:
    count, read = _open_prepared(data, subject) if isinstance(data, Path) else _open_list(data, subject)
    numbers, documents = choose(range(count)), {}
    with console.progress("reading documents", len(numbers)) as progress:
        for number in numbers:
            documents[number] = read(number)
            progress.advance()
    return documents


def _open_list(source: Source, subject: Subject) -> tuple[int, Callable[[int], Document]]:
    """Count the documents that are not blank, and return a function that reads one, with EOS after it."""
    require_recipe(subject)
    tokenizer = subject.tokenizer
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
    listed = read_media_documents(list_quietly(source), source.text_field, Reader(source.encoding))
    entries = [entry for entry in listed if isinstance(entry, BadRecord) or entry.parts]

    def read(number: int) -> Document:
        entry = entries[number]
        if isinstance(entry, BadRecord):
            raise UserError(f"{entry.cause}.")
        texts = tokenizer.encode_with_bytes([part for part in entry.parts if isinstance(part, str)])
        size = _count_scored_bytes(
            [sizes for _, sizes in texts], opens_with_text=isinstance(entry.parts[0], str)
        )
        return Document([*tokenise_parts(entry.parts, tokenizer, entry.where), end], size)

    return len(entries), read


def _open_prepared(folder: Path, subject: Subject) -> tuple[int, Callable[[int], Document]]:
    """Count the validation documents, and return a function that reads one. Only its text stays in memory."""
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
    sizes = count_token_bytes(subject.tokenizer, folder)

    def read(number: int) -> Document:
        parts = _defer_document(dataset, number)
        texts = [sizes[part] for part in parts if isinstance(part, np.ndarray)]
        return Document(parts, _count_scored_bytes(texts, opens_with_text=isinstance(parts[0], np.ndarray)))

    return count, read


def _count_scored_bytes(texts: Sequence[np.ndarray], *, opens_with_text: bool) -> int:
    return int(sum(sizes.sum() for sizes in texts) - (texts[0][:1].sum() if opens_with_text else 0))


def _check_fit(dataset: MediaDataset, subject: Subject) -> None:
    check_same_media(subject.provenance["source"], require_recipe(subject), dataset.path, dataset.recipe)


def _defer_document(dataset: MediaDataset, index: int) -> LazyDocument:
    def read(place: int, subject: Subject) -> Clip:
        _check_fit(dataset, subject)
        clip = dataset.read("validation", index)[place]
        assert isinstance(clip, Clip)
        return fit_clip(clip, subject, f"Validation document {index} of {dataset.path}")

    return [
        LazyClip(*_identify_clip(part), read=partial(read, place)) if isinstance(part, Clip) else part
        for place, part in enumerate(dataset.read("validation", index))
    ]


def _identify_clip(clip: Clip) -> tuple[str, str]:
    """Return a clip's kind, and a fingerprint of its tokens."""
    streams = {name: tokens for name, tokens in vars(clip).items() if tokens}
    tensors = (each for tokens in streams.values() for each in (tokens.features, tokens.support.moments))
    return " with ".join(streams), fingerprint(tensor.numpy().tobytes() for tensor in tensors)
