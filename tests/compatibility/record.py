"""Record what the installed trapezia stores, for the tests that hold later versions to it.

    python tests/compatibility/record.py text tests/compatibility/released/VERSION/text

Run it when a release changes a format, and never edit what it wrote.

A kit, one of `KITS`, is a folder of files as the commands left them, with `expected.json`, which says
what the same version then did with them. Logs, drawings and the host's name are taken out. The folder's own
path becomes $HERE, for which the tests put in that of their copy.
"""

import argparse
import io
import json
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import wave
from contextlib import chdir, redirect_stdout
from pathlib import Path

from trapezia.cli.main import main
from trapezia.runs import RunFolder
from trapezia.stopping import STOPPED_STATUS

HERE = "$HERE"
HOLD_PATHS = (".json", ".yaml")
LEFT_OUT = ("*.log", "report-figures", "report.md", "report.csv")
STOP_AT = 4
# The plain back end, so that the results count as finished on a machine with a GPU or with no compiler.
PORTABLE = "--device cpu --backend chunked"

RUN = """\
extends: tiny
steps: 8
device: cpu
backend: chunked
peak_tflops: 1
model: {d_model: 8, n_layers: 1, d_mlp: 16, d_state: 8, head_dim: 8, mimo_rank: 2}
data.context: 24
batch: {size: 4, micro: 2}
validation: {every: 4, tokens: 128}
"""
STUDY = """\
data: {sources: [text/train], vocab_size: 288, validation_tokens: 128, books: text/test}
train: {extends: run.yaml}
arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}
evaluations:
  pg19: {command: eval pg19, lengths: [64, 128], scored: 16, device: cpu, backend: chunked}
"""
SWEEP = """\
data: {sources: [text/train], vocab_size: 288, validation_tokens: 128, books: text/test}
train: {extends: run.yaml}
seeds: [1, 2]
trunk: {steps: 4, optimizer.schedule: constant}
arms:
  plain: {}
  clipped: {optimizer.clip: 0.1, tune: {optimizer.lr: [0.003, 0.01]}}
primary: {evaluation: pg19, measure: perplexity/64}
evaluations:
  pg19: {command: eval pg19, lengths: [64], scored: 16, device: cpu, backend: chunked}
"""


def text_kit():
    """A finished study, more evaluations of one of its runs, and two runs that stopped midway."""
    _write_books(Path("text/train"), count=4, seed=0)
    _write_books(Path("text/test"), count=2, seed=1)
    Path("run.yaml").write_text(RUN)
    Path("study.yaml").write_text(STUDY)
    plain, rotary = (f"study/runs/{arm}/seed-42" for arm in ("non-rotary", "rotary"))
    books = f"--data text/test {PORTABLE}"
    finished = [
        "study --config study.yaml --out study",
        f"train --run_dir {rotary}",
        f"eval pg19 {rotary} {books} --lengths 64 128 --scored 16",
        f"eval pg19 {rotary} {books} --lengths 64 --scored 16 --intervention reversal --limit 2",
        f"eval corpus {rotary} --data study/data --length 32 --bin 16 {PORTABLE}",
        f"probe perplexity {rotary} {books} --lengths 128 --scored 16 --conditions removal shuffle",
    ]
    for line in finished:
        _run(line)
    for state in Path("study").glob("runs/*/*/checkpoints/*/deepspeed"):
        shutil.rmtree(state)  # as the docs allow once a run is finished

    train = "train --config run.yaml --run_dir"
    stopped = {
        "two-ranks": f"{train} two-ranks --data.path study/data --data.reset_documents",
        "parity": f"{train} parity --task.name parity --task.validation_samples 8 --model.vocab_multiple 1",
    }
    _stop_midway(stopped["two-ranks"], ranks=2)
    _stop_midway(stopped["parity"], ranks=1)
    finished.append(f"eval tracking parity --lengths 8 --samples 8 {PORTABLE}")
    _run(finished[-1])
    fresh = [
        "verify study/data",
        "prepare text/train --tokenizer study/tokenizer.model --validation_tokens 128 --out again",
        f"eval pg19 {plain} {books} --lengths 96 --scored 16 --out again",
        f"compare {plain} {rotary}",
    ]
    return finished, stopped, fresh


def media_kit():
    """A set of images and sounds, a run on it and on text that stopped midway, and its evaluations."""
    _write_books(Path("text"), count=2, seed=0)
    _write_clips(Path("clips"), count=6)
    Path("run.yaml").write_text(RUN)
    recipe = {"time_pairs": 2, "space_pairs": 1, "picture_size": 8, "patch": 2, "mels": 4, "sound_frames": 2}
    recipe |= {"picture_tokens": 4, "sound_tokens": 3}
    flags = " ".join(f"--media.{name} {value}" for name, value in recipe.items())
    prepare = "--tokenizer text.model --workers 1 --validation_tokens 40"
    _run("tokenizer text --vocab_size 288 --out text.model")
    _run(f"prepare text {prepare} --out sets/text")
    _run(f"prepare clips/documents.jsonl {prepare} --out sets/clips {flags}")
    mix = "'{sets/clips: 3, sets/text: 1}'"
    stopped = {"run": f"train --config run.yaml --run_dir run --data.mix {mix} --model.d_state 16"}
    _stop_midway(stopped["run"], ranks=1)
    finished = [
        f"eval corpus run --data sets/clips {PORTABLE}",
        f"eval choice run --data clips/questions.jsonl {PORTABLE}",
    ]
    for line in finished:
        _run(line)
    return finished, stopped, ["verify sets/clips", *(f"{line} --out again" for line in finished)]


def sweep_kit():
    """A tuned study with a primary measure and a trunk, and a stack that stopped midway."""
    _write_books(Path("text/train"), count=4, seed=0)
    _write_books(Path("text/test"), count=2, seed=1)
    Path("run.yaml").write_text(RUN)
    Path("study.yaml").write_text(SWEEP)
    finished = ["study --config study.yaml --out study"]
    _run(finished[0])
    for state in list(Path("study").rglob("deepspeed")):
        shutil.rmtree(state)

    task = "--steps 8 --task.validation_samples 8 --batch.size 4 --batch.micro 4 --optimizer.cooldown_steps 2"
    model = "--model.d_model 8 --model.d_state 8 --model.head_dim 8 --device cpu --peak_tflops 1"
    _run(f"stack --config mod3 {task} {model} --seeds 1 --out stack --stop_at {STOP_AT}", STOPPED_STATUS)
    return finished, {"stack/seed-1": "train --run_dir stack/seed-1"}, ["compare study"]


KITS = {"text": text_kit, "media": media_kit, "sweep": sweep_kit}


def record_kit(make, out):
    """`make` fills the working folder, and returns the commands to try on it.

    They are those that are finished, those that resume each stopped run, and others that read the files.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "kit"
        folder.mkdir()
        with chdir(folder):
            finished, stopped, fresh = make()
            shutil.copytree(folder, out, ignore=shutil.ignore_patterns(*LEFT_OUT))
            for drawing in (*out.rglob("*.html"), *out.rglob("*.svg")):
                drawing.write_text("")  # They are large, and only that they exist counts.
            expected = {"finished": {line: _run(line) for line in finished}, "fresh": {}, "stopped": {}}
            for line in fresh:
                expected["fresh"][line] = _run(line)
                shutil.rmtree("again", ignore_errors=True)
            for name, line in stopped.items():
                _run(line)
                expected["stopped"][name] = {"command": line, "steps": learning_curve(Path(name))}
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    _make_anonymous(out, folder)


def learning_curve(run):
    names = ("step", "tokens", "lr", "loss", "grad_norm", "validation_loss")
    return [{name: each[name] for name in names if name in each} for each in RunFolder(run).read_metrics()]


def _run(line, status=0):
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*shlex.split(line), "--json"]) == status, line
    return json.loads(printed.getvalue() or "null")


def _stop_midway(line, ranks):
    line += f" --stop_at {STOP_AT}"
    if ranks == 1:
        _run(line, STOPPED_STATUS)
        return
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", f"--master_port={port}"]
    done = subprocess.run([*launcher, "--module", "trapezia", *shlex.split(line)])
    assert done.returncode == STOPPED_STATUS, line


def _write_books(folder, count, seed):
    draw = random.Random(seed)
    parts = (
        ("The pilot", "A keeper", "The tide", "Her brother", "The old ferry"),
        ("crossed", "watched", "measured", "left", "circled"),
        ("the harbour", "the north wall", "a sandbank", "the river mouth"),
        ("at dawn.", "twice.", "in the rain.", "before the bell rang.\n"),
    )
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"{number}.txt").write_text(" ".join(draw.choice(part) for part in parts * 12))


def _write_clips(folder, count):
    draw, documents, questions = random.Random(0), [], []
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.ppm").write_bytes(b"P6\n8 8\n255\n" + draw.randbytes(8 * 8 * 3))
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", ""))
            sound.writeframes(draw.randbytes(1200))
        parts = [{"type": "image", "path": f"{number}.ppm"}, {"type": "audio", "path": f"{number}.wav"}]
        documents.append({"content": [*parts, {"type": "text", "text": "The tide left."}]})
        questions.append({"content": parts, "question": "When?", "candidates": ["now", "no"], "answer": "no"})
    for name, records in (("documents", documents), ("questions", questions[:2])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def _make_anonymous(out, folder):
    for path in filter(Path.is_file, out.rglob("*")):
        if path.suffix in HOLD_PATHS:
            text = path.read_text().replace(str(folder), HERE)
            path.write_text(text.replace(json.dumps(socket.gethostname()), '"host"'))
        for private in (folder.parent, Path.home(), Path(sys.prefix), Path.cwd()):
            assert bytes(private) not in path.read_bytes(), (path, private)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=KITS)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    record_kit(KITS[args.what], args.out.absolute())
