"""Plays `python -m trapezia stand-in --out FOLDER ATTEMPT...`, a step whose every attempt is scripted.

An attempt is actions joined by commas: `save` adds a file to FOLDER, `wait` blocks until USR1 or TERM,
`hang` ignores them, `spawn` leaves a child behind, `hold` blocks until FOLDER.go exists, and a number is
the exit status. The last attempt repeats. Each start is noted in FOLDER.attempts. Further Slurm tasks
only wait to be killed.

After `evict`, the job's supervisor can no longer use any file beside FOLDER, like an evicted Lustre client.
"""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path


def eviction_note():
    return Path(f"evicted-{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}").absolute()


def fail_once_evicted(event, arguments):
    if event in ("open", "os.mkdir", "os.rename", "os.scandir") and (note := eviction_note()).exists():
        path = str(arguments[0])
        if path != str(note) and path.startswith(note.read_text()):
            raise OSError(errno.ESHUTDOWN, os.strerror(errno.ESHUTDOWN), path)


def play(folder, attempts):
    if os.environ.get("SLURM_PROCID", "0") != "0":
        time.sleep(600)
    signals = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    notes = folder.with_suffix(".attempts")
    done = len(notes.read_text().splitlines()) if notes.exists() else 0
    actions = attempts[min(done, len(attempts) - 1)].split(",")
    child = subprocess.Popen(["sleep", "600"]).pid if "spawn" in actions else None
    with notes.open("a") as file:
        note = {"pid": os.getpid(), "child": child, "time": time.time(), "cwd": str(Path.cwd())}
        print(json.dumps({**note, **os.environ}), file=file)
    waits = {"wait": lambda: signals, "hang": lambda: False, "hold": folder.with_suffix(".go").exists}
    for action in actions:
        while not waits.get(action, lambda: True)():
            time.sleep(0.05)
        if action == "save":
            folder.mkdir(exist_ok=True)
            (folder / f"saved-{done}").touch()
        elif action == "evict":
            eviction_note().write_text(str(folder.parent))
        elif action.isdecimal():
            print(f"error: scripted status {action}" if action != "0" else "done", flush=True)
            os._exit(int(action))


if "trapezia.slurm" in sys.orig_argv and any("evict" in word.split(",") for word in sys.orig_argv):
    sys.addaudithook(fail_once_evicted)
if "trapezia" in sys.orig_argv[:4] and "stand-in" in sys.orig_argv:  # not in a launcher
    words = list(
        takewhile(lambda word: word[:2] != "--", sys.orig_argv[sys.orig_argv.index("stand-in") + 2 :])
    )
    play(Path(words[0]), words[1:])
