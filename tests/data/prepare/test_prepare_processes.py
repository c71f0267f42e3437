"""`prepare` as real processes, which are killed, signalled and run side by side."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from support.mock_hub import running_hub
from support.prepared import plain_ids, snapshot, stored_ids
from support.processes import assert_ended
from support.tiny_data import tiny_documents, tiny_tokenizer, write_jsonl

pytestmark = pytest.mark.slow

# Workers import this file too, so every process saves often and retries soon.
PROGRAM = """
import sys
from trapezia.cli.main import main
from trapezia.data import hub
from trapezia.data.prepare import shards, text

shards.SAVE_SECONDS, text.BATCH_CHARACTERS, hub.FIRST_WAIT_SECONDS = 0.02, 20_000, 0.01
if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    (folder / "program.py").write_text(PROGRAM)
    tiny_tokenizer(folder)
    for number in range(4):
        write_jsonl(folder / f"text/train-{number}.jsonl", [*tiny_documents(700, number), ""])
    return folder


@pytest.fixture(scope="module")
def clean(work):
    assert start(work, "clean").wait() == 0
    return snapshot(work / "clean")


def start(work, out, *flags, source="text", environment=None):
    words = [sys.executable, "program.py", "prepare", source, "--tokenizer", "tiny.model", "--out", out]
    words += ["--workers", "2", *map(str, flags)]
    return subprocess.Popen(words, cwd=work, env=os.environ | (environment or {}), start_new_session=True)


def wait_for_bytes(process, folder, size):
    """False if the process ended first."""
    while process.poll() is None:
        with suppress(FileNotFoundError):
            if sum(path.stat().st_size for path in folder.glob("*.bin")) >= size:
                return True
        time.sleep(0.002)
    return False


@pytest.mark.parametrize("flags", [(), ("--max_tokens", 900_000)])
def test_kills_at_random_moments_change_no_byte(work, tmp_path, flags):
    assert start(work, tmp_path / "clean", *flags).wait() == 0
    total = sum(path.stat().st_size for path in tmp_path.glob("clean/*.bin"))
    draw, kills = random.Random(len(flags)), 0
    for size in [0, *sorted(draw.sample(range(total), 6)), total]:
        process = start(work, tmp_path / "out", *flags)
        if wait_for_bytes(process, tmp_path / "out", size):
            workers = psutil.Process(process.pid).children()
            # Every other time only the parent is killed, and the workers must follow it.
            (os.kill if kills % 2 else os.killpg)(process.pid, signal.SIGKILL)
            assert_ended(workers)
        assert process.wait() in (0, -signal.SIGKILL)
        kills += process.returncode != 0
    assert start(work, tmp_path / "out", *flags).wait() == 0 and kills >= 5
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.kill, signal.SIGUSR1, 75), (os.killpg, signal.SIGTERM, 75), (os.killpg, signal.SIGINT, 130)],
)
def test_a_signal_saves_all_that_was_written_and_leaves_no_worker(
    work, clean, tmp_path, capfd, send, number, status
):
    process = start(work, tmp_path)
    assert wait_for_bytes(process, tmp_path, 200_000)
    workers = psutil.Process(process.pid).children()
    send(process.pid, number)
    assert process.wait() == status and len(workers) >= 2
    assert_ended(workers)
    assert "Traceback" not in capfd.readouterr().err
    saved = sum(json.loads(path.read_text())["size"] for path in tmp_path.glob("unfinished/*/progress.json"))
    assert saved == sum(path.stat().st_size for path in tmp_path.glob("*.bin")) >= 200_000
    assert start(work, tmp_path).wait() == 0 and snapshot(tmp_path) == clean


def test_parts_that_start_at_once_share_one_folder(work, clean, tmp_path):
    parts = [start(work, tmp_path / "out", "--part", f"{index}/3") for index in range(3)]
    assert [part.wait() for part in parts] == [0, 0, 0]
    assert start(work, tmp_path / "out").wait() == 0 and snapshot(tmp_path / "out") == clean


def test_workers_stream_from_a_troubled_hub_and_read_staged_files_offline(work, clean, tmp_path):
    draw, expected = random.Random(0), stored_ids(work / "clean")
    with running_hub() as hub:
        hub.publish("mock/text", {path.name: path.read_bytes() for path in work.glob("text/*")})
        hub.trouble = lambda method, path: (
            draw.choice(["429", "cut", None]) if path.endswith(".jsonl") else None
        )
        online = hub.environment(tmp_path / "home")
        assert start(work, tmp_path / "streamed", source="mock/text", environment=online).wait() == 0
        assert stored_ids(tmp_path / "streamed") == expected
        assert {"429", "cut"} <= {fault for _, _, fault in hub.log}
        hub.trouble = lambda method, path: None
        assert (
            start(work, tmp_path / "offline", "--stage", source="mock/text", environment=online).wait() == 0
        )
        hub.log.clear()
        offline = online | {"HF_HUB_OFFLINE": "1"}
        assert start(work, tmp_path / "offline", source="mock/text", environment=offline).wait() == 0
        assert not hub.log and snapshot(tmp_path / "offline") == snapshot(tmp_path / "streamed")


def test_a_text_file_longer_than_a_piece_gives_its_plain_ids(work, tmp_path):
    text = " ".join(tiny_documents(4200))
    assert len(text) > 1 << 22
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    assert start(work, tmp_path / "out", "--validation_tokens", 0, source=tmp_path / "long.txt").wait() == 0
    assert stored_ids(tmp_path / "out") == plain_ids(work / "tiny.model", [text])
