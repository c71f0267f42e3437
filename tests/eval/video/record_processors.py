"""Record what transformers' own processors make of some clips, in processors.json for the tests.

    python tests/eval/video/record_processors.py

It needs torchvision and num2words, which trapezia does not. The models are the tests' tiny ones.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("processors.json")
QUESTION = "What does the river do?"
# The family, the clip's (frames, fps, height, width), and the options.
CASES = [
    ("smolvlm", (40, 4, 36, 50), {"frames": 3}),  # so long that it loses a second at each end
    ("smolvlm", (27, 8, 50, 30), {"frames": 16}),  # so short that it gives fewer frames
    ("smolvlm", (150, 2, 16, 16), {"frames": 121, "fps": 2}),
    ("qwen2_5_vl", (27, 8, 130, 200), {"frames": 6}),
    ("qwen2_5_vl", (40, 4, 36, 50), {"frames": 8, "fps": 0.65}),
    ("qwen2_5_vl", (9, 4, 200, 130), {"frames": 3, "max_pixels": 84 * 84}),
    ("qwen2_5_omni", (9, 4, 36, 50), {"frames": 2}),
    ("qwen2_5_omni", (40, 4, 200, 130), {"frames": 4, "fps": 1, "max_pixels": 84 * 84}),
]


def make_frames(count, height, width):
    return np.random.default_rng(count).integers(0, 256, (count, height, width, 3), np.uint8)


def digest(tensor):
    return f"{list(tensor.shape)} {hashlib.sha256(tensor.contiguous().numpy().tobytes()).hexdigest()[:16]}"


def run_processor(processor, video, frames, fps=None, max_pixels=None, **settings):
    """Give a real processor a video or its path, with the arguments that our options stand for."""
    if "Smol" in type(processor).__name__:
        settings |= {"num_frames": frames, "fps": fps or 1}
    else:
        settings |= {"fps": fps, "max_frames": frames} if fps else {"num_frames": frames}
    if max_pixels:
        least = min(processor.video_processor.size.shortest_edge, max_pixels)
        least = max_pixels if "Omni" in type(processor).__name__ else least
        settings["size"] = {"shortest_edge": least, "longest_edge": max_pixels}
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=[text], videos=[video], do_sample_frames=True, return_tensors="pt", **settings)


def main():
    sys.path.insert(0, str(Path(__file__).parents[2]))
    import transformers

    from support.video_models import tiny_video_model

    records = []
    for family, (count, rate, height, width), options in CASES:
        with tempfile.TemporaryDirectory() as folder:
            processor = transformers.AutoProcessor.from_pretrained(tiny_video_model(Path(folder), family))
        metadata = {"total_num_frames": count, "fps": rate, "duration": count / rate}
        inputs = run_processor(
            processor, make_frames(count, height, width), **options, video_metadata=[metadata]
        )
        inputs.pop("pixel_attention_mask", None)  # all ones, since no frame is padded
        records.append({name: digest(value) for name, value in inputs.items()})
    RECORD.write_text(
        json.dumps({"transformers": transformers.__version__, "cases": records}, indent=2) + "\n"
    )


if __name__ == "__main__":
    main()
