"""`prepare` on media as real processes, which crash, and are killed and interrupted."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.media_lists import FLAGS, media_list
from support.prepared import snapshot
from support.processes import assert_ended
from trapezia.cli.main import main
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.prepare import compression, media

pytestmark = pytest.mark.slow

# Workers import this file too. $TROUBLE is what befalls the one that opens 3.mkv.
PROGRAM = """
import os, pathlib, resource, signal, sys, time
from trapezia.cli.main import main
from trapezia.data.media.encoding import Encoder

def troubled(self, part, check, encode=Encoder.encode):
    if part.path.name == "3.mkv" and os.environ["TROUBLE"] == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    while part.path.name == "3.mkv" and os.environ["TROUBLE"] == "long":
        pathlib.Path("waiting").touch()
        time.sleep(0.05)
        check()
    return encode(self, part, check)

Encoder.encode = troubled
if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    media_list(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def words(out, *flags):
    return ["prepare", "list.jsonl", "--tokenizer", "tiny.model", "--out", out, *map(str, (*FLAGS, *flags))]


def start(trouble, *flags):
    command = [sys.executable, "program.py", *words("out", *flags)]
    return subprocess.Popen(command, env=os.environ | {"TROUBLE": trouble}, start_new_session=True)


def test_a_file_that_crashes_the_decoder_is_named_and_can_be_skipped(work, capfd):
    assert start("crash", "--workers", 1).wait() == 2
    assert f"list.jsonl, line 4: {work / '3.mkv'} crashed the decoder (SIGSEGV)" in capfd.readouterr().err
    assert start("crash", "--workers", 1, "--skip_bad").wait() == 0
    manifest = json.loads((work / "out/manifest.json").read_text())
    assert (manifest["documents"], manifest["skipped_bad"]) == (7, 1)


def test_ctrl_c_and_a_kill_in_a_long_clip_leave_no_worker_and_change_no_byte(work, capfd, monkeypatch):
    for send, number, status, count in [(os.killpg, signal.SIGINT, 130, 2), (os.kill, signal.SIGKILL, -9, 1)]:
        process = start("long", "--workers", count)
        while not (work / "waiting").exists():
            assert process.poll() is None
            time.sleep(0.02)
        children = psutil.Process(process.pid).children()
        send(process.pid, number)
        assert process.wait() == status and len(children) >= count
        assert_ended(children, seconds=10)
        (work / "waiting").unlink()
    assert "Traceback" not in capfd.readouterr().err
    assert main(words("out", "--workers", 2)) == 0
    monkeypatch.setattr(media.MediaEncoder, "needs_processes", lambda *_: False)
    assert main(words("clean")) == 0
    assert snapshot(work / "out") == snapshot(work / "clean")


def test_compression_in_processes_gives_the_same_bytes(work, monkeypatch):
    monkeypatch.setattr(media.MediaEncoder, "needs_processes", lambda *_: False)
    assert main(words("out")) == 0
    compression.compress_dataset(work / "out", work / "here", {"picture_tokens": 3}, 1)
    monkeypatch.setattr(compression, "TOKENS_WORTH_PROCESSES", 0)
    compression.compress_dataset(work / "out", work / "there", {"picture_tokens": 3}, 2)
    assert snapshot(work / "here") == snapshot(work / "there")
    assert open_media_dataset(work / "there").manifest.media_tokens == 6 * 7 + 4
