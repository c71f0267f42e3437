"""A shortened demo, through the real launcher, with a Ctrl-C in the middle."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from support.stand_in import wait_for
from support.training import column

pytestmark = pytest.mark.slow

STEPS = 150
SHORTER = (
    *(f"train.steps={STEPS}", "train.data.context=64", "train.validation.tokens=8192"),
    *("data.validation_tokens=8192", "data.hold_out=3", "evaluations.held-out.lengths=[256]"),
)


def test_the_demo_survives_ctrl_c_and_both_arms_learn(cli, tmp_path):
    words = "demo", "--out", str(tmp_path), "--set", *SHORTER
    first = tmp_path / "runs/non-rotary/seed-42"
    demo = subprocess.Popen(
        [sys.executable, "-m", "trapezia", *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored in a background job
    )
    try:
        wait_for(lambda: demo.poll() is not None or column(first, "step"), 600, pause=0.05)
        descendants = psutil.Process(demo.pid).children(recursive=True)
        assert any("deepspeed.launcher.launch" in process.cmdline() for process in descendants)
    finally:
        demo.send_signal(signal.SIGINT)
        demo.wait()
    assert demo.returncode == 130 and psutil.wait_procs(descendants, timeout=10)[1] == []

    result = cli(*words, "--json").json
    assert result["ran"][0] == "train-non-rotary-seed-42"
    starts = json.loads((first / "run.json").read_text())["attempts"]
    assert [start["ranks"] for start in starts] == [2, 2] and 0 < starts[1]["from_step"] < STEPS
    assert column(first, "step") == list(range(1, STEPS + 1))
    assert len(result["validation_perplexity"]) == 2
    assert max(result["validation_perplexity"].values()) < result["unigram_perplexity"] / 2

    again = cli(*words)
    assert "7 of 7 steps are already finished" in again.err
    assert all(text in again.out for text in ("unigram", "perplexity at 256", result["report"]))
