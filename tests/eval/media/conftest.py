from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from support.media_files import noise, tone, write_sound, write_video
from support.tiny_checkpoints import Checkpoint, tiny_checkpoint
from trapezia.data.media.clips import lay_out
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.recipe import MediaRecipe
from trapezia.models.media import Media

RECIPE = MediaRecipe(
    time_pairs=2, space_pairs=1, picture_size=8, patch=4, mels=8, picture_tokens=5, sound_tokens=3
)


@dataclass
class MediaCheckpoint(Checkpoint):
    encoder: Encoder

    def encoded(self, parts):
        return [
            np.array(self.tokenizer.encode(p)) if isinstance(p, str) else self.encoder.encode(p)
            for p in parts
        ]

    @torch.no_grad()
    def logits(self, document):
        """Of one plain forward pass over the whole document, with its targets."""
        row = lay_out(document, self.model.config.readout)
        logits = self.model(torch.from_numpy(row.inputs), media=Media.from_rows(row.media)).logits[0]
        return logits.double(), torch.from_numpy(row.targets[0])

    def text_nll(self, document):
        return torch.nn.functional.cross_entropy(*self.logits(document), reduction="sum").item()


@pytest.fixture(scope="session")
def media_checkpoint():
    def make(folder: Path, seed=0, recipe=RECIPE, **overrides):
        encoder = Encoder(recipe)
        sizes = {"picture_features": encoder.picture_features, "sound_features": encoder.sound_features}
        saved = tiny_checkpoint(folder, seed, media_pairs=recipe.pairs, readout="rms", **sizes | overrides)
        recipe.save(folder)
        return MediaCheckpoint(**vars(saved), encoder=encoder)

    return make


@pytest.fixture(scope="session")
def checkpoint(media_checkpoint, tmp_path_factory):
    return media_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """0.mkv to 2.mkv, of two seconds with sound, and tone.wav."""
    folder = tmp_path_factory.mktemp("clips")
    for number in range(3):
        frames = [noise(10 * number + frame, 8, 8) for frame in range(4)]
        write_video(folder / f"{number}.mkv", frames, tone(2, 300 * (number + 1)), fps=2)
    write_sound(folder / "tone.wav", tone(1))
    return folder


@pytest.fixture(autouse=True)
def _results_in_a_folder_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
