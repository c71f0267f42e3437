"""A prepared set of made-up media documents, in a fraction of a second and without PyAV."""

from pathlib import Path

import numpy as np
import torch

from support.tiny_data import tiny_tokenizer
from trapezia.data.aperture.support import boxes, intervals
from trapezia.data.aperture.tokens import Tokens, in_order, pool
from trapezia.data.media.clips import Clip
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.writing import Annotated, write_media_dataset
from trapezia.data.tokenizer import load_tokenizer

RECIPE = MediaRecipe(time_pairs=2, time_periods=(2.0, 16.0), space_pairs=1, picture_tokens=6, sound_tokens=3)
PICTURE_FEATURES, SOUND_FEATURES = 12, 5
LABELS = ("the lantern", "a wooden boat", "seven apples")
LONGEST = 48  # No document has more tokens.


def tiny_clip(seed=0, pictures=6, sounds=3, recipe=RECIPE, level=0.0):
    """Each token is two pieces merged. `level` is added to the features."""
    draw = torch.Generator().manual_seed(seed)

    def merged(support, width):
        features = level + 0.3 * torch.randn(len(support), width, generator=draw)
        return in_order(pool(Tokens(features, support), torch.arange(len(support)) // 2, len(support) // 2))

    def spans(count):
        corners = torch.rand(2, 2 * count, 3, generator=draw, dtype=torch.float64).sort(0).values
        return *(corners * torch.tensor([8.0, 1.0, 1.0])), 0.5 + torch.rand(2 * count, generator=draw)

    picture = sound = None
    if pictures:
        picture = merged(boxes(recipe.bank(), *spans(pictures)), PICTURE_FEATURES)
    if sounds:
        start, end, mass = spans(sounds)
        sound = merged(intervals(recipe.bank(), start[:, 0], end[:, 0], mass), SOUND_FEATURES)
    return Clip(picture, sound)


def tiny_media_documents(tokenizer, count=40, seed=0, recipe=RECIPE):
    """A clip and then its label, which only the features tell. Five kinds take turns."""
    documents = []
    for number in range(count):
        label = (number + seed) % len(LABELS)
        question = np.array(tokenizer.encode("Her brother finds"))
        answer = np.array([*tokenizer.encode(LABELS[label]), tokenizer.eos_id])
        sizes = [[(6, 3)], [(4, 0)], [(0, 3)], [(2, 1), (3, 0)], []][number % 5]
        clips = [
            tiny_clip((seed * count + number) * 2 + i, *size, recipe, label - 1)
            for i, size in enumerate(sizes)
        ]
        parts = (question, *clips, answer) if number % 2 and clips else (*clips, np.append(question, answer))
        documents.append(Annotated(parts, {"label": LABELS[label]}))
    return documents


def tiny_media_dataset(folder, documents=40, seed=0, validation_documents=5, recipe=RECIPE) -> Path:
    """`folder`/media, with the tokenizer of `tiny_dataset`, so that the two can be mixed."""
    folder = Path(folder).absolute()
    tokenizer = load_tokenizer(tiny_tokenizer(folder))
    write_media_dataset(
        folder / "media",
        tiny_media_documents(tokenizer, documents, seed, recipe),
        tokenizer=tokenizer,
        recipe=recipe,
        picture_features=PICTURE_FEATURES,
        sound_features=SOUND_FEATURES,
        validation_documents=validation_documents,
    )
    return folder / "media"
