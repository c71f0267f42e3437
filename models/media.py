"""Media tokens inside the model: their content joins the embeddings, and their position edits B and C.

A batch brings finished Aperture multipliers, so nothing here knows of supports or readouts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trapezia.errors import UserError
from trapezia.kernels.contract import ScanInputs
from trapezia.models.config import ModelConfig

AXES = 3  # time, y and x


class Media(NamedTuple):
    """The n media tokens among (b, l) input ids, in any order. The ids at their places are ignored."""

    row: Tensor  # (n,) int64
    place: Tensor  # (n,) int64
    is_sound: Tensor  # (n,) bool
    features: Tensor  # (n, F), padded with zeros where image and audio differ in width
    multipliers: Tensor  # (n, M, 2), real and imaginary parts
    mass: Tensor  # (n,)
    log_width: Tensor  # (n, AXES)

    @classmethod
    def from_rows(cls, rows: Sequence[Any] | None, device: torch.device | str = "cpu") -> "Media | None":
        """Convert a batch's arrays, or tensors on another device."""
        return None if rows is None else cls(*(torch.as_tensor(part, device=device) for part in rows))

    def within(self, span: slice) -> "Media":
        """Select the tokens in a span of places, and count their places from its start."""
        inside = (span.start <= self.place) & (self.place < span.stop)
        found = Media(*(part[inside] for part in self))
        return found._replace(place=found.place - span.start)


class Placement(NamedTuple):
    """What the mixers need to know of every position. Text has the multiplier 1 and the mass 1."""

    real: Tensor  # (b, l, M)
    imaginary: Tensor  # (b, l, M)
    mass: Tensor  # (b, l)


class MediaEmbedding(nn.Module):
    """Projects the features of image and audio tokens to the width of the residual stream."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.d_model
        self.picture_proj = nn.Linear(config.picture_features, width) if config.picture_features else None
        self.sound_proj = nn.Linear(config.sound_features, width) if config.sound_features else None
        self.width_proj = nn.Linear(AXES, width, bias=False) if config.readout == "width_feature" else None

    def forward(self, hidden: Tensor, media: Media | None) -> Tensor:
        """Put the media tokens in their places among (b, l, d_model) embeddings.

        Every projection runs even on no tokens: ZeRO needs the same weights used on every rank.
        """
        media = _no_media(self.config, hidden.device) if media is None else media
        content = hidden.new_zeros(len(media.row), hidden.shape[-1])
        for projection, own in ((self.picture_proj, ~media.is_sound), (self.sound_proj, media.is_sound)):
            if projection is not None:
                features = nn.functional.pad(
                    media.features, (0, projection.in_features - media.features.shape[1])
                )
                content = content + projection(features.to(projection.weight.dtype)) * own.unsqueeze(-1)
        if self.width_proj is not None:
            content = content + self.width_proj(media.log_width.to(self.width_proj.weight.dtype))
        return hidden.index_put((media.row, media.place), content)


def check_media(config: ModelConfig, media: Media, shape: Sequence[int]) -> None:
    """Refuse what would be cropped, dropped or read as blank. Values on a GPU are not waited for."""
    if not config.takes_media:
        raise UserError("This model was trained on text alone, and takes no media.")
    if len(media.row) == 0:
        return
    if media.multipliers.shape[1] != config.media_pairs:
        raise UserError(
            f"The media have {media.multipliers.shape[1]} frequencies, and the model reserves "
            f"{config.media_pairs} pairs for them."
        )
    if media.features.shape[1] not in (config.picture_features, config.sound_features):
        raise UserError(
            f"The media have {media.features.shape[1]} features, and the model takes "
            f"{config.picture_features} of an image and {config.sound_features} of audio."
        )
    if not media.row.is_cpu:
        return
    kinds = (
        ("image", config.picture_features, ~media.is_sound),
        ("audio", config.sound_features, media.is_sound),
    )
    for kind, features, present in kinds:
        if not features and present.any():
            raise UserError(f"The media have {kind} tokens, and the model was trained on none.")
    for index, size in zip((media.row, media.place), shape, strict=True):
        if index.min() < 0 or index.max() >= size:
            raise UserError(f"A media token lies outside input_ids, which is {tuple(shape)}.")


def make_placement(config: ModelConfig, media: Media | None, hidden: Tensor) -> Placement | None:
    """Spread the media tokens' multipliers and masses over the positions of (b, l, d_model) `hidden`.

    Text alone gives None, except while a model that takes media is trained.
    ZeRO sums the ranks' gradients in the order of their arrival, without their names, and that order
    follows the graph. So a rank without media must build the same graph as one with.
    """
    if media is None or len(media.row) == 0:
        if not (config.takes_media and torch.is_grad_enabled()):
            return None
        media = _no_media(config, hidden.device)
    shape, where = (*hidden.shape[:2], config.media_pairs), (media.row, media.place)
    real, imaginary = media.multipliers.to(hidden.dtype).unbind(-1)
    return Placement(
        hidden.new_ones(shape).index_put_(where, real),
        hidden.new_zeros(shape).index_put_(where, imaginary),
        hidden.new_ones(shape[:2]).index_put_(where, media.mass.to(hidden.dtype)),
    )


def multiplied(vectors: Tensor, placement: Placement) -> Tensor:
    """Multiply the last M pairs (i, i + N/2) of (b, l, ..., N) keys or queries, as complex numbers."""
    pairs = placement.real.shape[-1]
    shape = (*vectors.shape[:2], *[1] * (vectors.ndim - 3), pairs)
    real, imaginary = placement.real.view(shape), placement.imaginary.view(shape)
    sizes = [vectors.shape[-1] // 2 - pairs, pairs]
    first, x, second, y = vectors.split(2 * sizes, dim=-1)
    turned = (x * real - y * imaginary).to(x.dtype), (x * imaginary + y * real).to(x.dtype)
    return torch.cat([first, turned[0], second, turned[1]], dim=-1)


def placed(config: ModelConfig, inputs: ScanInputs, placement: Placement | None) -> ScanInputs:
    """Apply the media tokens' positions to a scan's B and C, and their masses to its Δ if the config says.

    The scan is linear in B and in C, so mean rotations give the mean interaction.
    """
    if config.media_pairs and not config.media_bias:
        half = config.d_state // 2
        biased = torch.arange(config.d_state, device=inputs.B.device) % half < half - config.media_pairs
        B_bias, C_bias = (None if bias is None else bias * biased for bias in (inputs.B_bias, inputs.C_bias))
        inputs = inputs._replace(B_bias=B_bias, C_bias=C_bias)
    if placement is None:
        return inputs
    if config.mass_scales_step:
        mass = placement.mass.unsqueeze(-1)
        inputs = inputs._replace(dt=inputs.dt * mass, log_decay=inputs.log_decay * mass)
    return inputs._replace(B=multiplied(inputs.B, placement), C=multiplied(inputs.C, placement))


def _no_media(config: ModelConfig, device: torch.device) -> Media:
    none = torch.zeros(0, device=device)
    return Media(
        none.long(),
        none.long(),
        none.bool(),
        none.view(0, 1),
        none.view(0, config.media_pairs, 2),
        none,
        none.view(0, AXES),
    )
