"""Read a study's steps as the command line would, run them quickly, and write a study that needs tuning."""

import json
import subprocess
from contextlib import redirect_stderr, redirect_stdout

import psutil

from support.tiny_data import tiny_dataset, tiny_documents, write_jsonl
from support.training import SHORT
from trapezia.cli.main import main, parse
from trapezia.cli.train import parse_config
from trapezia.study import local
from trapezia.study.folder import begin_attempt

# With an eps of 1, Adam's steps are about a hundred times smaller, so that arm wants a larger rate.
PLANTED = {"plain": "lr=0.01", "damped": "lr=1.0"}
# A run of a state-tracking task that takes a moment.
STACKED = {
    "steps": 4,
    "batch.size": 8,
    "optimizer.cooldown_steps": 1,
    "task.first_length": 6,
    "task.last_length": 6,
    "task.test_length": 8,
    "task.validation_samples": 32,
    "model.d_model": 16,
    "model.d_state": 16,
    "model.head_dim": 16,
}


def parse_flags(step):
    """Parse a step's words with its command's own parser."""
    return parse([step.private.get(word, word) for word in step.command])[1]


def parse_training(step):
    """Return the config that `trapezia train` makes of a step's words."""
    return parse_config(parse_flags(step))


def run_steps_in_process(monkeypatch):
    """Have the local executor run each step's real command here, which saves importing torch every time."""

    def start(step, _lane, log, shared):
        begin_attempt(log, step.command_line)
        with (
            monkeypatch.context() as patch,
            log.open("a") as file,
            redirect_stdout(file),
            redirect_stderr(file),
        ):
            for name, value in shared.items():
                patch.setenv(name, value)
            status = main(step.command)
        return psutil.Popen(["sh", "-c", f"exit {status}"], stdin=subprocess.PIPE, start_new_session=True)

    monkeypatch.setattr(local, "start_process", start)
    monkeypatch.setattr(local, "POLL_SECONDS", 0.005)


def write_study(folder, **sections):
    """Write a study of two seeds on a tiny set, with one evaluation, and return its file."""
    books = write_jsonl(folder / "books.jsonl", tiny_documents(2, seed=1))
    model = {"d_model": 32, "n_layers": 1, "d_mlp": 32, "d_state": 16, "head_dim": 16, "mimo_rank": 1}
    train = {"extends": "tiny", **SHORT, "model": model, "backend": "chunked", "validation.every": 0}
    study = {
        "seeds": [1, 2],
        "train": train | {"data.path": str(tiny_dataset(folder, 40))} | sections.pop("train", {}),
        "evaluations": {"books": {"command": "eval pg19", "data": str(books), "lengths": [128], "limit": 2}},
    }
    path = folder / "study.yaml"
    path.write_text(json.dumps(study | sections))
    return path


def write_planted_study(folder, rates):
    """Write a study whose arms are best at the rates of `PLANTED`."""
    return write_study(
        folder,
        train={"optimizer": {"min_lr": 0, "weight_decay": 0}},
        arms={"plain": {}, "damped": {"optimizer.eps": 1}},
        tune={"optimizer.lr": rates},
    )


def write_stacked_study(folder):
    """Write a study that tunes one arm's rate on two seeds, with one further seed, all in stacks."""
    study = {"seeds": [1, 2, 3], "tuning_seeds": 2, "stack": True, "train": {"extends": "parity", **STACKED}}
    path = folder / "study.yaml"
    path.write_text(json.dumps(study | {"arms": {"a": {}}, "tune": {"optimizer.lr": [1e-3, 1e-2]}}))
    return path


def list_under_runs(out, name):
    """The runs of a study's folder that hold a file that matches `name`, as ARM/[CANDIDATE/]seed-N."""
    runs = [path for path in (out / "runs").rglob("seed-*") if any(path.glob(name))]
    return sorted(str(path.relative_to(out / "runs")) for path in runs)
