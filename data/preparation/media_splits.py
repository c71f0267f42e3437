"""Choosing validation among media documents. All that ask about one clip go to the same split."""

import numpy as np

from trapezia import console
from trapezia.data.preparation.media_plan import Survey
from trapezia.data.preparation.request import Request
from trapezia.data.preparation.splits import validation_goal


def split_documents(
    request: Request, found: Survey, is_stored: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the validation documents, and a mask of those for training, which has no copy of them.

    `is_stored` says which records became documents. They are drawn in the order of their digests, which is
    as good as a shuffle, and is the same for the same list under any recipe.
    """
    texts, clips, sources = (np.asarray(each)[is_stored] for each in (found.texts, found.clips, found.groups))
    contents, is_original = texts ^ clips, np.zeros(len(tokens), bool)
    is_original[np.unique(contents, return_index=True)[1]] = True
    goal = validation_goal(request, int(tokens.sum()))
    # A clip that most documents share cannot be held out, so those go one by one.
    _, same_clip = np.unique(clips, return_inverse=True)
    is_common = np.bincount(same_clip, is_original)[same_clip] > is_original.sum() / 2
    keys = np.where(is_common | (clips == 0), contents, clips)
    _, firsts, bundles = np.unique(keys, return_index=True, return_inverse=True)
    ranks = _draw(
        goal, np.bincount(bundles, tokens * is_original), np.bincount(bundles, is_original), sources[firsts]
    )[bundles]
    held = np.flatnonzero((ranks >= 0) & is_original)
    held, is_kept = held[np.argsort(ranks[held], kind="stable")], ranks < 0
    if goal and not len(held):
        console.warn(
            "No source has two different documents, so all are left for training. There is no validation."
        )
    if shared := np.count_nonzero(np.isin(clips[held], clips[is_kept & (clips != 0)])):
        console.warn(
            f"Most documents have the same media, so {shared:,} in validation share it with training."
        )
    return held, is_kept


def _draw(goal: int, tokens: np.ndarray, documents: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """For each bundle of documents, its place in validation or -1. Each source gives one, and keeps one."""
    ranks, left = np.full(len(tokens), -1), np.bincount(sources)
    # A bundle that is larger than the whole split comes last.
    order = np.argsort(
        np.maximum(documents, goal * documents.sum() / tokens.sum()).clip(min=1), kind="stable"
    )
    leaders = order[np.sort(np.unique(sources[order], return_index=True)[1])]
    held = 0
    for place, bundle in enumerate(np.append(leaders, order[~np.isin(order, leaders)]) if goal else ()):
        if held >= goal and place >= len(leaders):
            break
        if left[sources[bundle]] > 1:
            left[sources[bundle]] -= 1
            ranks[bundle], held = place, held + tokens[bundle]
    return ranks
