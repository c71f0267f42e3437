"""The families of video models: where a prompt's clips lie, and which axis turns each rotary pair.

To add one, subclass `Family` and give it a line in `FAMILIES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.eval.video.processors import Processor, QwenOmniProcessor, QwenProcessor, SmolVLMProcessor


class VisualSpan(NamedTuple):
    """The visual tokens of one clip or image, which are compressed together."""

    columns: Tensor  # (frames × height × width,), their places in the prompt, in that order
    height: int  # of a frame, in tokens
    width: int


class Family(ABC):
    """What Aperture needs to know of an architecture. It is made from the model's config."""

    decoder: str  # the attribute that holds the text decoder, whose `rotary_emb` gives (cos, sin)
    axes: int  # of the position ids
    loader = "AutoModelForImageTextToText"  # the class of transformers that reads it
    processor: type[Processor] | None = None  # Only evaluators need one.

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def find_spans(self, ids: Tensor, positions: Tensor) -> Iterator[VisualSpan]:
        """Find the clips of one prompt, from its (l,) token ids and (axes, l) position ids."""

    def make_bank(self, rotary: Any) -> Tensor:
        """Return the (pairs, axes) radians by which one position id turns each pair."""
        return rotary.inv_freq.double()[:, None]

    def count_ids_per_step(self, fps: float) -> float:
        """Count the position ids between successive tokens in time, at a frame rate."""
        raise UserError(
            f"The position ids of {self.config.model_type} count tokens and not seconds, so it has no "
            "temporal pairs. Name a model with M-RoPE, such as Qwen2.5-VL or Qwen2.5-Omni."
        )

    def make_rotary(self) -> Any:
        """Build the decoder's rotary embedding without any weights, if `count_ids_per_step` is defined."""
        raise NotImplementedError


class Idefics3(Family):
    """A Llama decoder with one axis. Each frame is a square of tokens, with text between the frames."""

    decoder, axes = "text_model", 1

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if (kind := config.text_config.model_type) != "llama":
            raise UserError(f"This {config.model_type} has a {kind} decoder, and only llama's is supported.")

    def find_spans(self, ids: Tensor, positions: Tensor) -> Iterator[VisualSpan]:
        vision = self.config.vision_config
        side = vision.image_size // vision.patch_size // self.config.scale_factor
        frames = (ids == self.config.image_token_id).nonzero().view(-1, side * side)
        # One token announces every frame of a video, and a token of its own each tile of a split image.
        counts = ids[frames[:, 0] - 1].unique_consecutive(return_counts=True)[1]
        for clip in frames.split(counts.tolist()):
            yield VisualSpan(clip.flatten(), side, side)


class SmolVLM(Idefics3):
    processor = SmolVLMProcessor


class QwenVL(Family):
    """M-RoPE: sections of the pairs read time, height and width. A clip's tokens lie together."""

    decoder, axes = "language_model", 3
    processor: type[Processor] = QwenProcessor

    def find_spans(self, ids: Tensor, positions: Tensor) -> Iterator[VisualSpan]:
        columns = ((ids == self.config.video_token_id) | (ids == self.config.image_token_id)).nonzero()[:, 0]
        ends = (columns.diff() > 1).nonzero()[:, 0] + 1
        for clip in columns.tensor_split(ends.tolist()) if len(columns) else ():
            height, width = (len(along.unique()) for along in positions[1:, clip])
            if len(clip) % (height * width):
                raise UserError(
                    "The position ids of a clip do not form a grid.",
                    "Give the model all that its processor returns, with the attention mask and token types.",
                )
            yield VisualSpan(clip, height, width)

    def make_bank(self, rotary: Any) -> Tensor:
        axis = torch.arange(self.axes).repeat_interleave(torch.tensor(rotary.mrope_section))
        return super().make_bank(rotary) * torch.eye(self.axes)[axis].to(rotary.inv_freq.device)

    def count_ids_per_step(self, fps: float) -> float:
        vision = self.config.vision_config
        return vision.tokens_per_second * vision.temporal_patch_size / fps

    def make_rotary(self) -> Any:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding

        return Qwen2_5_VLRotaryEmbedding(self.config.text_config)


class QwenOmni(QwenVL):
    """The thinker of Qwen2.5-Omni, which has a faster clock."""

    loader, processor = "Qwen2_5OmniThinkerForConditionalGeneration", QwenOmniProcessor

    def __init__(self, config: Any) -> None:
        super().__init__(getattr(config, "thinker_config", config))

    def count_ids_per_step(self, fps: float) -> float:
        return self.config.position_id_per_seconds * self.config.vision_config.temporal_patch_size / fps


# By the `model_type` of a config.
FAMILIES: dict[str, type[Family]] = {
    "smolvlm": SmolVLM,
    "idefics3": Idefics3,
    "qwen2_5_vl": QwenVL,
    "qwen2_5_omni": QwenOmni,
    "qwen2_5_omni_thinker": QwenOmni,
}


def find_family(model_type: object, name: str) -> type[Family]:
    """Look a family up. `name` is what the user calls the model."""
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"{name} is a {model_type} model, and the video models that trapezia knows are "
            f"{', '.join(FAMILIES)}.",
            "To add a family, see docs/how-to/compress-a-video-model.md.",
        )
    return FAMILIES[model_type]
