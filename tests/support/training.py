"""Short training runs, in this process or on launched ranks, and what they leave behind."""

import json
import subprocess
import sys
from pathlib import Path

from trapezia.ranks import free_port
from trapezia.runs import RunFolder

SHORT = {
    "steps": 8,
    "data.context": 32,
    "checkpoint.every": 4,
    "validation.every": 4,
    "validation.tokens": 300,
    "peak_tflops": 1,
    "device": "cpu",
}
PAPERS_RATE = {"optimizer.lr": 3e-3}
# Adam magnifies the rounding of a gradient near zero by up to rate / eps. On masked batches, the usual eps
# can move fp32 losses 1e-5 from float64's, depending on the processor. This one keeps them within 1e-6.
STEADY = PAPERS_RATE | {"optimizer.eps": 1e-5}
SCRIPTED = Path(__file__).with_name("scripted_ranks.py")


def train_words(data, run, settings=None):
    """The arguments of an eight-step run. A setting of None is left out."""
    values = {"config": "tiny", "data.path": data, "run_dir": run, **SHORT, **(settings or {})}
    return ["train", *(f"--{key}={value}" for key, value in values.items() if value is not None)]


def media_words(weights, run, settings=None):
    """The same on a mix of sets, with room for any of `tiny_media`'s documents."""
    mix = json.dumps({str(path): weight for path, weight in weights.items()})
    return train_words(None, run, {"data.mix": mix, "data.context": 48, **(settings or {})})


def column(run, name):
    return [record.get(name) for record in RunFolder(Path(run)).read_metrics()]


def final_weights(run):
    """The bytes of the last checkpoint's weights."""
    folder = RunFolder(Path(run))
    return (folder.checkpoint(folder.checkpoint_steps()[-1]) / "model.safetensors").read_bytes()


def launcher(*flags, port=None):
    """The `deepspeed` command, on this machine's loopback."""
    program = Path(sys.executable).with_name("deepspeed")
    return [str(program), "--master_addr=127.0.0.1", f"--master_port={port or free_port()}", *flags]


def run_script(folder, scenes, launchers=None):
    """Play `{name: (words, faults)}` in one pair of ranks, and return each scene's outcome by rank."""
    folder.mkdir(parents=True)
    (folder / "script.json").write_text(json.dumps(scenes))
    with (folder / "log").open("w") as log:
        nodes = [
            subprocess.Popen([*command, str(SCRIPTED), str(folder)], stdout=log, stderr=log)
            for command in launchers or [launcher("--num_gpus=2")]
        ]
        try:
            statuses = [node.wait(timeout=800) for node in nodes]
        finally:
            for node in nodes:
                node.kill()
    assert not any(statuses), (folder / "log").read_text()
    by_rank = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return {name: [outcomes[name] for outcomes in by_rank] for name in scenes}
