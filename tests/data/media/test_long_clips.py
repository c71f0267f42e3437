import json
import subprocess
import sys

import numpy as np
import pytest

from support.media_files import noise, writing

# Run apart, since a process's peak never falls. Ten minutes are 92,000 tokens, or 300 MB uncompressed.
SCRIPT = """
import json, re, sys
from pathlib import Path
from trapezia.data.media.encoding import Encoder, MediaPart, MediaRecipe

for seconds in (60, 600):
    clip = Encoder(MediaRecipe()).encode(MediaPart("video", Path(sys.argv[1]), end=seconds))
    peak = int(re.findall(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    masses = [tokens.support.mass.sum().item() for tokens in (clip.picture, clip.sound)]
    print(json.dumps([peak, len(clip), *masses]))
"""


@pytest.mark.slow
def test_memory_is_flat_from_one_minute_to_ten(tmp_path):
    with writing(path := tmp_path / "a.mkv") as writer:
        writer.video([noise(seed) for seed in range(1200)], fps=2)
        writer.sound((0, np.random.default_rng(0).uniform(-0.5, 0.5, 600 * 16_000).astype(np.float32)))
    output = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True, check=True)
    (short_peak, *short), (long_peak, *long) = map(json.loads, output.stdout.splitlines())
    assert short == pytest.approx([192, 60 * 2 * 64, 60 * 25])
    assert long == pytest.approx([192, 600 * 2 * 64, 600 * 25])
    assert long_peak - short_peak < 30e6
