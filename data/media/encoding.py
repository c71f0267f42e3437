"""A media file as tokens, compressed as it is decoded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from trapezia.data.aperture.streaming import Compressor
from trapezia.data.aperture.support import boxes, intervals
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.clips import Clip
from trapezia.data.media.demuxing import open_recording
from trapezia.data.media.features import log_mels, pixel_patches
from trapezia.data.media.frozen import dinov2_patches, whisper_frames
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.pictures import Frame, FrameSampler, Scaler
from trapezia.data.media.pinning import locate_encoder
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.sound import RATE, AudioChunk, Excerpter
from trapezia.errors import UserError, require

BLOCK_TOKENS = 1024  # of the picture, rounded up to whole frames


class Encoder:
    """Loads the recipe's frozen models once. `.recipe` has their exact versions: store that one."""

    def __init__(self, recipe: MediaRecipe) -> None:
        require("av", "media")
        if recipe.picture_encoder:
            folder, name = locate_encoder(recipe.picture_encoder)
            self._picture = dinov2_patches(folder, name, recipe.picture_size)
            recipe = replace(recipe, picture_encoder=name)
        else:
            self._picture = pixel_patches(recipe.picture_size, recipe.patch)
        if recipe.sound_encoder:
            folder, name = locate_encoder(recipe.sound_encoder)
            self._sound = whisper_frames(folder, name)
            recipe = replace(recipe, sound_encoder=name)
        else:
            self._sound = log_mels(recipe.mels, recipe.sound_frames)
        self.recipe = recipe
        self.picture_features, self.sound_features = self._picture.count, self._sound.count
        self._bank = torch.tensor(recipe.bank(), dtype=torch.float64)

    def encode(self, part: MediaPart, check: Callable[[], None] = lambda: None) -> Clip:
        """`check` is called between blocks, and may raise to stop."""
        budgets = {False: self.recipe.picture_tokens, True: self.recipe.sound_tokens}
        compressors: dict[bool, Compressor] = {}
        for is_sound, tokens in self.blocks(part):
            check()
            if is_sound not in compressors:
                compressors[is_sound] = Compressor(self.recipe.policy, budgets[is_sound])
            compressors[is_sound].add(tokens)
        finished = {is_sound: compressor.finish() for is_sound, compressor in compressors.items()}
        return Clip(picture=finished.get(False), sound=finished.get(True))

    def blocks(self, part: MediaPart) -> Iterator[tuple[bool, Tokens]]:
        """The uncompressed tokens as (is_sound, block). The blocks of each kind are in time order."""
        pictures: list[Frame] = []
        for piece in self.pieces(part):
            if isinstance(piece, AudioChunk):
                if not np.abs(piece.padded).max() < 1e12:  # also where its power would overflow
                    raise UserError(f"{part.path} has sound samples that are not finite. Re-encode it.")
                yield True, self._sound_tokens(piece)
                continue
            pictures.append(piece)
            if len(pictures) * self._picture.side**2 >= BLOCK_TOKENS:
                yield False, self._picture_tokens(pictures)
                pictures = []
        if pictures:
            yield False, self._picture_tokens(pictures)

    def pieces(self, part: MediaPart) -> Iterator[Frame | AudioChunk]:
        """The pixels and samples that the features are made from."""
        if part.type == "audio" and not self.recipe.sound_tokens:
            raise UserError(f"{part.path} is audio, and media.sound_tokens is 0, which leaves sound out.")
        is_empty = True
        for piece in self._decoded(part):
            is_empty = False
            yield piece
        if is_empty and (part.start or part.end):
            span = f"from {part.span[0]:g} s" + ("" if part.end is None else f" to {part.end:g} s")
            raise UserError(f"{part.path} has nothing {span}. Check the part's start and end.")
        if is_empty:
            raise UserError(f"{part.path} holds nothing that can be decoded. Copy it again, or re-encode it.")

    def _decoded(self, part: MediaPart) -> Iterator[Frame | AudioChunk]:
        length = part.span[1] - part.span[0]
        scaler = Scaler(self._picture.size)
        sampler = FrameSampler(scaler, self.recipe.fps, length)
        excerpter = Excerpter(length, self._sound.excerpt)
        with open_recording(part, with_sound=self.recipe.sound_tokens > 0) as recording:
            for timed in recording.frames():
                if part.type == "image":
                    yield Frame(scaler(timed.frame), 0.0, 0.0)
                    return
                yield from (excerpter if timed.is_sound else sampler).add(timed)
            yield from sampler.finish()
            yield from excerpter.finish()

    def _picture_tokens(self, pictures: Sequence[Frame]) -> Tokens:
        features = self._picture.of(np.stack([picture.pixels for picture in pictures]))
        times = torch.tensor([(picture.start, picture.end) for picture in pictures], dtype=torch.float64)
        edges = torch.arange(self._picture.side + 1, dtype=torch.float64) / self._picture.side
        lower = torch.cartesian_prod(times[:, 0], edges[:-1], edges[:-1])
        upper = torch.cartesian_prod(times[:, 1], edges[1:], edges[1:])
        seconds = upper[:, 0] - lower[:, 0]
        mass = torch.where(seconds == 0, 1.0, seconds * self.recipe.fps)  # Only an image takes no time.
        return Tokens(features.flatten(0, 1), boxes(self._bank, lower, upper, mass))

    def _sound_tokens(self, excerpt: AudioChunk) -> Tokens:
        features, stride = self._sound.of(excerpt), self._sound.stride
        edges = (torch.arange(len(features) + 1, dtype=torch.float64) * stride).clamp(
            max=len(excerpt.samples)
        )
        times = excerpt.start + edges / RATE
        return Tokens(features, intervals(self._bank, times[:-1], times[1:], edges.diff() / stride))
