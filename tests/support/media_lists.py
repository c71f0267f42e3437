"""A folder of tiny media files, and a list of documents about them."""

import json

from support.media_files import noise, tone, write_sound, write_video
from support.tiny_data import tiny_tokenizer

FLAGS = (
    "--media.picture_size",
    32,
    "--media.patch",
    8,
    "--media.picture_tokens",
    12,
    "--media.sound_tokens",
    4,
)


def media_list(folder, clips=6):
    """Clips with sound, a recording, a line of text and a blank line. The tokenizer lies beside the list."""
    tiny_tokenizer(folder)
    records = []
    for number in range(clips):
        frames = [noise(10 * number + frame) for frame in range(3)]
        write_video(folder / f"{number}.mkv", frames, tone(0.5, 200 + 50 * number), fps=2)
        parts = [
            {"type": "video", "path": f"{number}.mkv"},
            {"type": "text", "text": f"seven apples {number}"},
        ]
        records.append({"content": parts, "id": number})
    write_sound(folder / "tone.wav", tone(0.5))
    records.append({"content": ["A heron", {"type": "audio", "audio": "tone.wav"}]})
    records += [{"text": "The miller mends"}, {"text": " "}]
    (folder / "list.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "list.jsonl"
