"""Documents whose clips are read only when they are scored, from a file or from a prepared set."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from trapezia.data.batch import Batch
from trapezia.data.digests import compute_digests
from trapezia.data.media.clips import Clip, lay_out
from trapezia.data.media.parts import MediaPart, explain_read_error
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError
from trapezia.eval.subject import Subject

if TYPE_CHECKING:
    from trapezia.data.media.encoding import Encoder

REMEMBERED_CLIPS = 16  # neighbouring items often ask about one clip


@dataclass(frozen=True)
class LazyClip:
    """Equal to another of the same media."""

    kind: str  # what can stand in for it in a shuffle
    origin: str  # a fingerprint of the file, or of the stored tokens
    span: tuple[float, float] | None = None  # of a file
    read: Callable[[Subject], Clip] = field(compare=False, kw_only=True)


LazyDocument = Sequence[np.ndarray | LazyClip]


def clip_in_file(part: MediaPart, where: str) -> LazyClip:
    """`where` is what named the file. A file that is missing shows now, and not when its turn comes."""
    try:
        origin = _origin(part)
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error
    return LazyClip(part.type, origin, part.span, read=partial(_from_file, part, origin, where))


def recipe_of(subject: Subject) -> MediaRecipe:
    if subject.recipe is None:
        raise UserError(
            f"{subject.provenance['source']} was trained on text alone, and takes no media. "
            "`trapezia train --init_from` can go on from it with a media set."
        )
    return subject.recipe


def laid_out(subject: Subject, document: LazyDocument) -> Batch:
    parts = [part.read(subject) if isinstance(part, LazyClip) else part for part in document]
    return lay_out(parts, subject.model.config.readout)


def clips_in(document: LazyDocument) -> list[LazyClip]:
    return [part for part in document if isinstance(part, LazyClip)]


def contents(documents: Iterable[LazyDocument]) -> Iterator[str]:
    """What a fingerprint of the documents covers."""
    for document in documents:
        yield repr(
            [
                (part.kind, part.origin, part.span) if isinstance(part, LazyClip) else part.tolist()
                for part in document
            ]
        )


def with_clips_shuffled(documents: Sequence[LazyDocument]) -> list[LazyDocument]:
    """Put another clip of its kind in every clip's place: the same one for any model."""
    clips = dict.fromkeys(clip for document in documents for clip in clips_in(document))
    others: dict[LazyClip, LazyClip] = {}
    for kind in {clip.kind for clip in clips}:
        ring = [clip for clip in clips if clip.kind == kind]
        if len(ring) < 2:
            raise UserError(
                f"--shuffle_media needs two different clips of each kind, and has one of {kind}. Score more "
                "of them, or leave the flag out."
            )
        ring = [ring[index] for index in np.random.default_rng(0).permutation(len(ring))]
        others |= zip(ring, ring[1:] + ring[:1], strict=True)
    return [[others[part] if isinstance(part, LazyClip) else part for part in each] for each in documents]


def fitted(clip: Clip, subject: Subject, name: str) -> Clip:
    """The clip, less the picture or the sound if the model was trained without any."""
    config, source = subject.model.config, subject.provenance["source"]
    kept = {}
    for stream, wanted in (("picture", config.picture_features), ("sound", config.sound_features)):
        if (tokens := getattr(clip, stream)) and wanted:
            if (found := tokens.features.shape[1]) != wanted:
                raise UserError(f"{name} has {found:,} {stream} features, and {source} takes {wanted:,}.")
            kept[stream] = tokens
    if not kept:
        raise UserError(
            f"{name} has only {'a picture' if clip.picture else 'sound'}, and {source} takes none."
        )
    return Clip(**kept)


def _from_file(part: MediaPart, origin: str, where: str, subject: Subject) -> Clip:
    recipe = recipe_of(subject)
    if not subject.model.config.sound_features and part.type == "video":
        recipe = replace(recipe, sound_tokens=0)
    try:
        # The features must be those of `prepare`, whatever the model's precision.
        with torch.autocast(subject.model.device.type, enabled=False):
            return fitted(_encoded(recipe, part, origin), subject, str(part.path))
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error


@lru_cache(maxsize=REMEMBERED_CLIPS)
def _encoded(recipe: MediaRecipe, part: MediaPart, _fingerprint: str) -> Clip:
    return _encoder(recipe).encode(part)


@lru_cache(maxsize=2)
def _encoder(recipe: MediaRecipe) -> "Encoder":
    from trapezia.data.media.encoding import Encoder

    return Encoder(recipe)


def _origin(part: MediaPart) -> str:
    """The `fingerprint` of the file's bytes, from a cached digest: a benchmark is many gigabytes."""
    part.check_file()
    try:
        [digest] = compute_digests([part.path]).values()
    except OSError as error:
        raise explain_read_error(part.path, error) from error
    return hashlib.sha256(bytes.fromhex(digest)).hexdigest()[:16]
