"""Compress a clip as `prepare` would, and remember which token each source token went to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trapezia.console import duration, progress
from trapezia.data.aperture.streaming import Compressor
from trapezia.data.aperture.support import Support
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.pictures import Frame
from trapezia.data.media.sound import RATE

FRAMES = 4  # that are drawn
PEAKS_A_SECOND = 50


@dataclass(frozen=True)
class Trace:
    """A picture or a sound. A moment is a frame, or one source token of sound, which has a side of 1."""

    support: Support  # of the compressed tokens
    owners: np.ndarray  # (moments, side, side), the token that holds each source token; −1 if evicted
    times: np.ndarray  # (moments, 2), start and end

    def record(self) -> dict[str, Any]:
        names = ("mass", "centre", "lower", "upper")
        values = zip(*(getattr(self.support, name).tolist() for name in names), strict=True)
        return {
            "source_tokens": self.owners.size,
            "tokens": len(self.support),
            "supports": [dict(zip(names, each, strict=True)) for each in values],
        }


@dataclass(frozen=True)
class Backdrop:
    frames: dict[int, Frame]  # by moment
    peaks: np.ndarray  # (n, 2), a time and the sound's greatest amplitude near it


def trace(encoder: Encoder, part: MediaPart) -> dict[str, Trace]:
    """Under "picture" and "sound", whichever the clip has."""
    recipe = encoder.recipe
    budgets = {"picture": recipe.picture_tokens, "sound": recipe.sound_tokens}
    compressors: dict[str, Compressor] = {}
    times: dict[str, list[np.ndarray]] = {"picture": [], "sound": []}
    sides = {}
    with progress("Source tokens", None) as bar:
        for is_sound, tokens in encoder.blocks(part):
            kind, support = "sound" if is_sound else "picture", tokens.support
            if kind not in compressors:
                compressors[kind] = Compressor(recipe.policy, budgets[kind], trace=True)
                sides[kind] = 1 if is_sound else round(1 / float(support.width[0, 1]))
            compressors[kind].add(tokens)
            moments = support[:: sides[kind] ** 2]
            times[kind].append(np.stack([moments.lower[:, 0].numpy(), moments.upper[:, 0].numpy()], 1))
            bar.advance(len(tokens), f"at {duration(times[kind][-1][-1, 1])}")
    return {
        kind: Trace(
            compressors[kind].finish().support,
            compressors[kind].membership().view(-1, sides[kind], sides[kind]).numpy(),
            np.concatenate(times[kind]),
        )
        for kind in budgets
        if kind in compressors
    }


def backdrop_of(encoder: Encoder, part: MediaPart, traces: dict[str, Trace]) -> Backdrop:
    """Decodes again, since which frames are evenly spread is known only at the end."""
    count = len(traces["picture"].times) if "picture" in traces else 0
    wanted = {int((i + 0.5) * count / FRAMES) for i in range(FRAMES)}
    frames, peaks, moment = {}, [np.zeros((0, 2))], 0
    with progress("Frames decoded again", count or None) as bar:
        for piece in encoder.pieces(part):
            if isinstance(piece, Frame):
                if moment in wanted:
                    frames[moment] = piece
                moment += 1
                bar.advance()
            else:
                starts = np.arange(0, len(piece.samples), RATE // PEAKS_A_SECOND)
                loudest = np.maximum.reduceat(np.abs(piece.samples), starts)
                peaks.append(np.stack([piece.start + starts / RATE, loudest], 1))
    return Backdrop(frames, np.concatenate(peaks))
