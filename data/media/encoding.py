"""Turn a media file into tokens: decode it, compute features, and compress them to the recipe's budget.

Each step streams into the next, so memory does not grow with a clip's length.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from trapezia.data.aperture.streaming import Compressor
from trapezia.data.aperture.support import boxes, intervals
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.clips import Clip
from trapezia.data.media.decoding import RATE, AudioChunk, Frame, decode_part
from trapezia.data.media.features import build_log_mels, build_pixel_patches, load_dinov2, load_whisper
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe, locate_encoder
from trapezia.errors import UserError, require

BLOCK_TOKENS = 1024  # Video is passed on in blocks of this size, rounded up to whole frames.


class Encoder:
    """Encodes media parts by one recipe, and loads its frozen models once.

    `.recipe` names the exact versions of those models, so that is the recipe to store.
    """

    def __init__(self, recipe: MediaRecipe) -> None:
        require("av", "media")
        if recipe.picture_encoder:
            folder, name = locate_encoder(recipe.picture_encoder)
            self._image = load_dinov2(folder, name, recipe.picture_size)
            recipe = replace(recipe, picture_encoder=name)
        else:
            self._image = build_pixel_patches(recipe.picture_size, recipe.patch)
        if recipe.sound_encoder:
            folder, name = locate_encoder(recipe.sound_encoder)
            self._audio = load_whisper(folder, name)
            recipe = replace(recipe, sound_encoder=name)
        else:
            self._audio = build_log_mels(recipe.mels, recipe.sound_frames)
        self.recipe = recipe
        self.picture_features, self.sound_features = self._image.width, self._audio.width
        self._bank = torch.tensor(recipe.bank(), dtype=torch.float64)

    def encode(self, part: MediaPart, check: Callable[[], None] = lambda: None) -> Clip:
        """Return a part's compressed tokens. `check` is called between blocks, and may raise to stop."""
        budgets = {False: self.recipe.picture_tokens, True: self.recipe.sound_tokens}
        compressors: dict[bool, Compressor] = {}
        for is_audio, tokens in self.blocks(part):
            check()
            if is_audio not in compressors:
                compressors[is_audio] = Compressor(self.recipe.policy, budgets[is_audio])
            compressors[is_audio].add(tokens)
        finished = {is_audio: compressor.finish() for is_audio, compressor in compressors.items()}
        return Clip(picture=finished.get(False), sound=finished.get(True))

    def blocks(self, part: MediaPart) -> Iterator[tuple[bool, Tokens]]:
        """Yield a part's uncompressed tokens as (is_audio, block). Each kind comes in time order."""
        frames: list[Frame] = []
        for piece in self.pieces(part):
            if isinstance(piece, AudioChunk):
                if not np.abs(piece.padded).max() < 1e12:  # Beyond this, its power would overflow.
                    raise UserError(f"{part.path} has audio samples that are not finite.", "Re-encode it.")
                yield True, self._tokenize_audio(piece)
                continue
            frames.append(piece)
            if len(frames) * self._image.side**2 >= BLOCK_TOKENS:
                yield False, self._tokenize_frames(frames)
                frames = []
        if frames:
            yield False, self._tokenize_frames(frames)

    def pieces(self, part: MediaPart) -> Iterator[Frame | AudioChunk]:
        """Yield the pixels and samples that a part's features are made from. An empty part is refused."""
        with_audio = self.recipe.sound_tokens > 0
        if part.type == "audio" and not with_audio:
            raise UserError(f"{part.path} is audio, and media.sound_tokens is 0, which leaves audio out.")
        is_empty = True
        for piece in decode_part(
            part, self._image.size, self.recipe.fps, self._audio.chunk_samples, with_audio
        ):
            is_empty = False
            yield piece
        if is_empty and (part.start or part.end):
            span = f"from {part.span[0]:g} s" + ("" if part.end is None else f" to {part.end:g} s")
            raise UserError(f"{part.path} has nothing {span}.", "Check the part's start and end.")
        if is_empty:
            raise UserError(
                f"{part.path} holds nothing that can be decoded.", "Copy it again, or re-encode it."
            )

    def _tokenize_frames(self, frames: Sequence[Frame]) -> Tokens:
        """Return frames × side² tokens. Each covers its patch's box in (time, y, x)."""
        features = self._image.compute(np.stack([frame.pixels for frame in frames]))
        times = torch.tensor([(frame.start, frame.end) for frame in frames], dtype=torch.float64)
        edges = torch.arange(self._image.side + 1, dtype=torch.float64) / self._image.side
        lower = torch.cartesian_prod(times[:, 0], edges[:-1], edges[:-1])
        upper = torch.cartesian_prod(times[:, 1], edges[1:], edges[1:])
        seconds = upper[:, 0] - lower[:, 0]
        mass = torch.where(seconds == 0, 1.0, seconds * self.recipe.fps)  # Only an image takes no time.
        return Tokens(features.flatten(0, 1), boxes(self._bank, lower, upper, mass))

    def _tokenize_audio(self, chunk: AudioChunk) -> Tokens:
        """Return a token for each stride. Each covers its interval, and a short last one has less mass."""
        features, stride = self._audio.compute(chunk), self._audio.stride
        edges = (torch.arange(len(features) + 1, dtype=torch.float64) * stride).clamp(max=len(chunk.samples))
        times = chunk.start + edges / RATE
        return Tokens(features, intervals(self._bank, times[:-1], times[1:], edges.diff() / stride))
