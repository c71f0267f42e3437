"""Continue a prompt of text and media with a stored model. `models.generation` does the decoding."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trapezia.data.manifest import is_media_dataset
from trapezia.data.media.parts import MediaPart, guess_media_type, resolve_media_path
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval.media import LazyClip, LazyDocument, lay_out_document, read_first_documents, tokenise_parts
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pretrained import locate_checkpoint
from trapezia.eval.subject import Subject
from trapezia.eval.transformers_loading import open_any_subject
from trapezia.models.generation import Sampling
from trapezia.models.media import Media


class Continuation(NamedTuple):
    prompt: str
    text: str  # what the model added
    tokens: list[int]  # the ids of that text


def continue_prompt(
    checkpoint: str | Path,
    prompt: str = "",
    *,
    media: Sequence[str] = (),
    data: str | None = None,
    document: int = 0,
    max_new_tokens: int = 100,
    sampling: Sampling | None = None,
    options: SubjectOptions | None = None,
) -> Continuation:
    """Continue a prompt until the end-of-text token or `max_new_tokens`. No `sampling` is greedy.

    The model first reads document number `document` of `data` up to its last clip, then the `media` files,
    and then the prompt. With none of the three it starts a new document.
    """
    if max_new_tokens < 1:
        raise UserError(f"--max_new_tokens is {max_new_tokens}, and must be at least 1.")
    files = [MediaPart(guess_media_type(path), path) for path in map(resolve_media_path, media)]
    if document < 0 or (document and not data):
        raise UserError("--document counts the documents of --data, from 0.")

    subject = open_any_subject(locate_checkpoint(checkpoint), options or SubjectOptions(), str(checkpoint))
    tokenizer = subject.tokenizer
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    opening = _read_to_last_clip(data, document, subject) if data else []
    opening = [*opening, *tokenise_parts(files, tokenizer, "--media")]
    ids = tokenizer.encode(prompt) or (
        [] if opening or subject.start_token is None else [subject.start_token]
    )
    if unknown := sorted(symbol for symbol in set(prompt) if symbol.strip() and not tokenizer.encode(symbol)):
        raise UserError(
            f"The model's tokenizer cannot spell {' '.join(unknown[:10])}.", "Leave that out of the prompt."
        )
    fix = "Shorten the prompt, or lower --max_new_tokens."
    subject.check_length(len(ids) + max_new_tokens - 1, "The prompt with its continuation", fix)
    with subject.computing():
        row = lay_out_document(subject, [*opening, np.array(ids, np.int64)]) if opening else None
        [new] = subject.continue_prompts(
            [ids if row is None else row.inputs[0].tolist()],
            max_new_tokens=max_new_tokens,
            stop_tokens=end,
            sampling=sampling,
            **({} if row is None else {"media": [Media.from_rows(row.media)]}),
        )
    # Decoded alone, a SentencePiece continuation would lose its leading space.
    return Continuation(prompt, tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :], new)


def _read_to_last_clip(data: str, number: int, subject: Subject) -> LazyDocument:
    """Read one document of a list or of a prepared set, up to the end of its last clip."""
    source = Path(data).expanduser() if is_media_dataset(data) else Source((data,))
    documents = read_first_documents(source, subject, number + 1)
    if len(documents) <= number:
        raise UserError(f"--document is {number}, and {data} has only {len(documents):,}, from 0.")
    clips = [place for place, part in enumerate(documents[-1]) if isinstance(part, LazyClip)]
    if not clips:
        raise UserError(f"Document {number} of {data} has no media.", "Choose another --document.")
    return documents[-1][: clips[-1] + 1]
