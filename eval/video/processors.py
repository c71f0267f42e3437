"""Prepare a clip and its prompt as each family's own processor does, from the model's own settings.

transformers' video processors need torchvision, and decode files themselves. These need neither, and
tests/eval/video/record_processors.py holds them to the real ones.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trapezia.data.media.sampling import Timeline, Video, read_frames, read_timeline
from trapezia.errors import UserError
from trapezia.eval.video.options import VideoOptions
from trapezia.files import read_json

Layout = dict[str, Any]  # what the prompt needs to know of a prepared clip, as JSON values

FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers, which the settings use
FIRST_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


class Processor(ABC):
    """Turns a video into the vision tower's inputs, and a question about it into the decoder's."""

    modality: str  # "image" or "video": the model's name for these features
    defaults: dict[str, Any]  # the settings that a model's files may leave out
    template: str  # of a chat

    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        from transformers.video_processing_utils import VideoProcessorMixin

        self.config, self.tokenizer = config, tokenizer
        stored, _ = VideoProcessorMixin.get_video_processor_dict(folder)
        given = {name: value for name, value in stored.items() if value is not None}
        self.settings = {"rescale_factor": 1 / 255, **self.defaults, **given}
        steps = [name for name in ("do_resize", "do_rescale", "do_normalize") if not given.get(name, True)]
        if odd := steps + ["resample"] * (self.settings["resample"] not in FILTERS):
            raise UserError(
                f"The processor in {folder} has {odd[0]} {given[odd[0]]}, which is not supported."
            )

    @abstractmethod
    def prepare_video(self, video: Video, options: VideoOptions) -> tuple[dict[str, Tensor], Layout]:
        """Return the arguments of the model's `get_image_features` or `get_video_features`, and a layout."""

    @abstractmethod
    def write_prompt(self, layout: Layout, text: str) -> str:
        """Write one user's turn, of the clip and then the text, and the opening of the reply."""

    def describe_inputs(self, ids: Tensor, layout: Layout) -> dict[str, Tensor]:
        """Return what the model needs beside a prompt's (1, l) ids and its features."""
        return {}

    def _apply_template(self, text: str) -> str:
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": text}]}
        return self.tokenizer.apply_chat_template(
            [turn], chat_template=self.template, tokenize=False, add_generation_prompt=True
        )

    def _resize(self, pixels: np.ndarray, *sizes: tuple[int, int]) -> Tensor:
        """Resize (height, width, 3) pixels to each size in turn, in uint8 as torchvision does: (3, h, w)."""
        frame, mode = torch.from_numpy(pixels).permute(2, 0, 1)[None], FILTERS[self.settings["resample"]]
        if mode == "lanczos" and torch.__version__ < "2.12":
            raise UserError("This model's frames are resized by Lanczos, which needs torch 2.12. Upgrade it.")
        for size in sizes:
            frame = torch.nn.functional.interpolate(frame, size, mode=mode, antialias=True)
        return frame[0]

    def _normalise(self, frames: Iterable[Tensor], video: Video) -> Tensor:
        """Stack frames as (frames, 3, h, w) floats, in the order in which they are shown."""
        stacked = torch.stack(list(frames)[:: -1 if video.reverse else 1]).float()
        mean, deviation = (
            (torch.tensor(self.settings[name]) * (1 / self.settings["rescale_factor"])).view(-1, 1, 1)
            for name in ("image_mean", "image_std")
        )
        return stacked.sub_(mean).div_(deviation)


class SmolVLMProcessor(Processor):
    """Square frames, each announced by its time."""

    modality = "image"

    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        from transformers.models.smolvlm import processing_smolvlm

        self.defaults = {"resample": 1, "image_mean": 0.5, "image_std": 0.5, "fps": 1}
        self.defaults["max_image_size"] = {"longest_edge": 364}
        super().__init__(folder, config, tokenizer)
        self._words, self.template = processing_smolvlm, processing_smolvlm.DEFAULT_CHAT_TEMPLATE

    def prepare_video(self, video: Video, options: VideoOptions) -> tuple[dict[str, Tensor], Layout]:
        if options.max_pixels is not None:
            raise UserError("SmolVLM2's frames have one size. Leave --max_pixels out.")
        timeline, side = read_timeline(video), self.settings["max_image_size"]["longest_edge"]
        numbers = self._choose_frames(timeline, options)
        frames = (
            self._resize(pixels, self._choose_first_size(*pixels.shape[:2]), (side, side))
            for pixels in read_frames(video, timeline, numbers)
        )
        seconds = [int(number / timeline.rate) for number in numbers]
        layout = {"seconds": seconds, "duration": int(timeline.duration)}
        return {"pixel_values": self._normalise(frames, video)[None]}, layout

    def write_prompt(self, layout: Layout, text: str) -> str:
        words, vision, seconds = self._words, self.config.vision_config, layout["seconds"]
        tokens = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        frame = words.get_image_prompt_string(
            0, 0, tokens, "<fake_token_around_image>", "<image>", "<global-img>"
        )
        clip = words.DEFAULT_VIDEO_INTRO.format(
            frame_count=_spell_number(len(seconds)), video_duration=timedelta(seconds=layout["duration"])
        )
        for second in seconds:
            clip += (
                words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{second // 60:02}:{second % 60:02}") + frame
            )
        return self._apply_template(text).replace("<video>", clip + words.DEFAULT_MEDIA_OUTTRO, 1)

    def _choose_frames(self, timeline: Timeline, options: VideoOptions) -> list[int]:
        """Spread the frames evenly, and leave out the first and the last second of a long clip."""
        fps = options.fps or self.settings.get("video_sampling", self.settings)["fps"]
        count = max(min(round(fps * timeline.duration), options.frames), 1)
        first, last = int(timeline.rate), min(int(timeline.count - timeline.rate), timeline.count - 1)
        if timeline.duration - 2 <= options.frames * fps or first >= last:
            first, last = 0, timeline.count - 1
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def _choose_first_size(self, height: int, width: int) -> tuple[int, int]:
        """A frame is resized twice: first to the longest edge of an image, with its shape kept."""
        size = self.settings.get("size") or self.settings.get("video_sampling", {}).get("video_size")
        longer = min(size["longest_edge"] if size else 4 * 364, 4096)
        shorter = int(longer / (width / height) if width >= height else longer * (width / height))
        shorter = max(shorter + shorter % 2, 1)
        return (shorter, longer) if width >= height else (longer, shorter)


class QwenProcessor(Processor):
    """Frames near their own size, cut into patches that each span two frames."""

    modality = "video"

    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

        self.defaults = {"resample": 3, "image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
        self.defaults |= {
            "min_frames": 4,
            "size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
        }
        super().__init__(folder, config, tokenizer)
        if self.settings.get("cap_pixels_per_frame"):
            raise UserError(f"The processor in {folder} has cap_pixels_per_frame. Use --max_pixels instead.")
        # The tokenizer has read chat_template.jinja, which newer models have in place of this file.
        self.template, older = tokenizer.chat_template, folder / "chat_template.json"
        if older.is_file() and not older.with_suffix(".jinja").is_file():
            self.template = read_json(older).get("chat_template", "")
        if not self.template:
            raise UserError(f"{folder} has no chat template. Copy or download the whole model again.")

    def prepare_video(self, video: Video, options: VideoOptions) -> tuple[dict[str, Tensor], Layout]:
        timeline, frames = read_timeline(video), []
        numbers, size = self._choose_frames(timeline, options), None
        for pixels in read_frames(video, timeline, numbers):
            size = size or self._choose_size(video, pixels, options)  # A file may change its own.
            frames.append(self._resize(pixels, size))
        patches, grid = self._cut_patches(self._normalise(frames, video))
        fps = self._get_clock_rate(len(numbers) / timeline.count * timeline.rate, options)
        layout = {"grid": grid, "seconds": self.config.vision_config.temporal_patch_size / fps}
        return {"pixel_values_videos": patches, "video_grid_thw": torch.tensor([grid])}, layout

    def write_prompt(self, layout: Layout, text: str) -> str:
        token = self.tokenizer.convert_ids_to_tokens(self.config.video_token_id)
        count = math.prod(layout["grid"]) // self.config.vision_config.spatial_merge_size**2
        return self._apply_template(text).replace(token, token * count, 1)

    def describe_inputs(self, ids: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {
            "video_grid_thw": torch.tensor([layout["grid"]]),
            "second_per_grid_ts": torch.tensor([layout["seconds"]]),
            "mm_token_type_ids": 2 * (ids == self.config.video_token_id),
        }

    def _get_clock_rate(self, sampled_fps: float, options: VideoOptions) -> float:
        """Return the frame rate that the position ids assume."""
        return sampled_fps

    def _get_area_limits(self) -> tuple[int, int]:
        size = self.settings["size"]
        least = self.settings.get("min_pixels") or size["shortest_edge"]
        return least, self.settings.get("max_pixels") or size["longest_edge"]

    def _choose_frames(self, timeline: Timeline, options: VideoOptions) -> list[int]:
        """Spread whole pairs of frames evenly. A clip with too few gives all that it has."""
        depth, total = self.config.vision_config.temporal_patch_size, timeline.count
        wanted = round(options.frames / depth) * depth
        if options.fps is not None:
            wanted = int(
                min(max(timeline.duration * options.fps, self.settings["min_frames"]), options.frames)
            )
        count = min(max(min(wanted, total) // depth * depth, depth), total)
        return torch.arange(0, total, total / count).int()[:count].tolist()

    def _choose_size(self, video: Video, pixels: np.ndarray, options: VideoOptions) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        vision, (least, most) = self.config.vision_config, self._get_area_limits()
        most, (height, width) = options.max_pixels or most, pixels.shape[:2]
        try:
            return smart_resize(
                height, width, vision.patch_size * vision.spatial_merge_size, min(least, most), most
            )
        except ValueError as error:
            raise UserError(
                f"{video.path} has frames of {width} × {height}, which are too narrow."
            ) from error

    def _cut_patches(self, frames: Tensor) -> tuple[Tensor, list[int]]:
        """Cut (frames, 3, h, w) into flat patches, those of one token together, and give their grid."""
        vision = self.config.vision_config
        depth, side, merge = vision.temporal_patch_size, vision.patch_size, vision.spatial_merge_size
        frames = torch.cat([frames, *[frames[-1:]] * (-len(frames) % depth)])
        grid = [len(frames) // depth, frames.shape[2] // side, frames.shape[3] // side]
        for axis, parts in (3, (merge, side)), (2, (merge, side)), (0, (depth,)):
            frames = frames.unflatten(axis, (-1, *parts))
        # From (t, frame, colour, y, dy, row, x, dx, column) to (t, y, x, dy, dx, colour, frame, row, column).
        return frames.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).flatten(5).flatten(0, 4), grid


class QwenOmniProcessor(QwenProcessor):
    """As Qwen2.5-VL's, with limits and a clock that do not follow the model's files or the clip."""

    def describe_inputs(self, ids: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {
            "video_grid_thw": torch.tensor([layout["grid"]]),
            "video_second_per_grid": torch.tensor([layout["seconds"]]),
        }

    def _get_clock_rate(self, sampled_fps: float, options: VideoOptions) -> float:
        return options.fps or 2.0

    def _get_area_limits(self) -> tuple[int, int]:
        return self.defaults["size"]["shortest_edge"], self.defaults["size"]["longest_edge"]


def _spell_number(number: int) -> str:
    """Spell a number below 1,000 as SmolVLM2's prompts do: "one hundred and twenty-eight"."""
    for unit, joint in (100, " and "), (10, "-"):
        if number >= max(unit, 20):
            count, rest = divmod(number, unit)
            head = f"{_spell_number(count)} hundred" if unit == 100 else TENS.split()[count - 2]
            return head + (joint + _spell_number(rest) if rest else "")
    return FIRST_NUMBERS.split()[number]
