"""All that the loop knows of its data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trapezia.data.batch import BatchSource
    from trapezia.data.media.recipe import MediaRecipe
    from trapezia.data.tokenizer import Tokenizer
    from trapezia.train.engine import Engine


@dataclass(frozen=True)
class Feed:
    """A source of batches, and how to judge a model that was trained on them.

    Args:
        batches: Gives any samples of the run by their global index.
        fingerprint: Changes whenever the batches would. A run resumes only on its own.
        vocab_size: Ids that the batches may hold.
        tokenizer: Is saved with every checkpoint.
        validate: Is called on all ranks, and gives them the same figures for the step's record.
        recipe: How the media in the batches were made, or None if they hold none.
        picture_features: Features of their picture tokens.
        sound_features: Features of their sound tokens.
        reshuffle: Gives the batches in the order of a given number, counted from a given sample.
        order: The fields of the run's `DataOrder`, to save with every checkpoint.
    """

    batches: BatchSource
    fingerprint: str
    vocab_size: int
    tokenizer: Tokenizer | None = None
    validate: Callable[[Engine], Mapping[str, float]] | None = None
    recipe: MediaRecipe | None = None
    picture_features: int = 0
    sound_features: int = 0
    reshuffle: Callable[[int, int], BatchSource] | None = None
    order: Mapping[str, Any] | None = None
