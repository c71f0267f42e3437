"""A small study's commands, as a job would run them, with one file operation failing at a time."""

import errno
import json
import shutil
import traceback
from itertools import cycle

import pytest

from support.failing_files import FailingFiles
from support.tiny_checkpoints import prose
from support.tiny_data import tiny_documents, write_jsonl
from trapezia.cli.main import main
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps

pytestmark = pytest.mark.slow

PASSING = errno.ESHUTDOWN, errno.EIO, errno.ESTALE, errno.ENODEV, errno.ETIMEDOUT
RESULTS = "tokens-*.bin", "model.safetensors", "records.jsonl"


def small_study(place):
    """Its commands, in order. The run stops once, so that it also resumes."""
    for seed in range(2):
        write_jsonl(place / f"text/{seed}.jsonl", tiny_documents(20, seed))
    write_jsonl(place / "books/test.jsonl", [prose(200)])
    train = {"steps": 2, "checkpoint": {"every": 1, "keep": 1}, "batch": {"size": 2, "micro": 2}}
    train |= {"extends": "tiny", "data.context": 16, "validation.tokens": 32, "model.n_layers": 1}
    settings = {
        "data": {"sources": [f"{place}/text/*.jsonl"], "books": str(place / "books"), "hold_out": 0},
        "data.vocab_size": 400,
        "data.validation_tokens": 128,
        "train": {**train, "backend": "chunked", "device": "cpu", "peak_tflops": 1, "ranks": 1},
        "arms": {"rotary": {}},
        "evaluations.pg19": {"command": "eval pg19", "lengths": [128], "backend": "chunked"},
    }
    (place / "study.yaml").write_text(json.dumps({"extends": "tiny", **settings}))
    folder = StudyFolder(place / "study")
    commands = []
    for step in plan_steps(load_study(str(place / "study.yaml")), folder):
        commands += [[*step.command, "--stop_at", "1"]] * step.trains + [list(step.command)]
    return commands


def status_of(command):
    try:
        return main(command)
    except Exception:  # Python exits with 1, and the job is tried again.
        traceback.print_exc()
        return 1


def restore(saved, place):
    shutil.rmtree(place, ignore_errors=True)
    shutil.copytree(saved, place)


def results_in(place):
    files = [
        path for name in RESULTS for path in place.rglob(name) if "/." not in str(path.relative_to(place))
    ]
    return {path: path.read_bytes() for path in files}


def test_no_passing_error_ends_a_study_or_changes_a_result(tmp_path, monkeypatch, capfd):
    place, before, after = (tmp_path / name for name in ("disk", "before", "after"))
    commands = small_study(place)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    errors, tried, wrong = cycle(PASSING), set(), []
    for command in commands:
        restore(place, before)
        with FailingFiles(place, 0).installed() as undisturbed:
            success = status_of(command)
        assert success in (0, 75), capfd.readouterr().err
        restore(place, after)
        results = results_in(place)
        for kind in [kind for kind in undisturbed.seen if kind not in tried]:
            restore(before, place)
            capfd.readouterr()
            with FailingFiles(place, next(errors), kind).installed() as files:
                status = status_of(command)
            if status == 69 and kind[0] in ("replace", "rename", "fsync"):  # Slurm would try again.
                status = status_of(command)
            if status != 69 and (status != success or results_in(place) != results):
                wrong.append(f"{kind} in {command[0]} gave {status}: {capfd.readouterr().err[-500:]}")
            tried |= {kind} & files.seen.keys()
        restore(after, place)

    assert not wrong, "\n".join(wrong)
    assert len(tried) > 150 and {"open", "read", "write", "stat", "fsync", "replace"} <= {
        kind[0] for kind in tried
    }
