"""Validation is a list's first documents. Some orders of the list would make its loss misleading."""

import numpy as np

from trapezia import console
from trapezia.data.preparation.media_plan import Survey
from trapezia.data.preparation.request import Request
from trapezia.data.preparation.splits import split_sizes

LEAK_WORTH_A_WARNING = 0.1  # of the validation documents. One clip's may always lie across the boundary.


def validation_documents(request: Request, tokens: np.ndarray) -> int:
    if len(tokens) == 1:
        console.warn("The source is one document, which is left for training. There is no validation.")
        return 0
    ends = tokens.cumsum()
    held_out, _ = split_sizes(request, map(int, ends), int(ends[-1]))
    return int(ends.searchsorted(held_out, side="right"))


def warn_if_sorted(request: Request, found: Survey) -> None:
    """Sorted means that neighbours share their text at least half-way from chance to always."""
    texts = np.asarray(found.texts)[np.asarray(found.clips) != 0]
    if request.validation_tokens == 0 or len(texts) < 2:
        return
    chance = np.square(np.unique(texts, return_counts=True)[1] / len(texts)).sum()
    if (texts[1:] == texts[:-1]).mean() > (1 + chance) / 2:
        console.warn(
            f"{' '.join(request.source.locations)} is in order of its labels. Validation is the first "
            "documents, so it will hold only the first labels, and training may lack them. Shuffle the list."
        )


def warn_of_leaks(found: Survey, is_stored: np.ndarray, validation: int) -> None:
    """`is_stored` says which records became documents."""
    held_out, train = np.split(np.asarray(found.clips)[is_stored], [validation])
    leaked = np.count_nonzero(np.isin(held_out[held_out != 0], train))
    if leaked > LEAK_WORTH_A_WARNING * validation:
        console.warn(
            f"{leaked:,} of the {validation:,} validation documents have media that training has too. For "
            "a loss on unseen media, keep the documents about one clip together in the list."
        )
