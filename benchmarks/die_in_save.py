"""`trapezia`, which SIGKILLs its process group inside its first save. `kill_soak.py` starts it.

A save of a small model can end before a kill from outside has been aimed at it. This one comes as the
checkpoint's files are opened for the OPENS_BEFORE_KILL-th time, or else just before it is put in place.
"""

import os
import re
import runpy
import signal
import sys
from typing import Any

DRAFT = re.compile(r"/checkpoints/\.\w+\.tmp(?P<within>/.*)?$")


def kill_after(opens: int) -> None:
    saving = False  # A checkpoint that is being deleted has a draft's name too.

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal opens, saving
        if event in ("os.mkdir", "open", "os.rename") and (draft := DRAFT.search(str(arguments[0]))):
            saving |= event == "os.mkdir"
            opens -= saving and event == "open"
            if opens == 0 or (event == "os.rename" and not draft["within"]):
                os.killpg(0, signal.SIGKILL)

    sys.addaudithook(watch)


if __name__ == "__main__":
    if os.getsid(0) != os.getpgid(0) or "OPENS_BEFORE_KILL" not in os.environ:
        raise SystemExit("Run kill_soak.py, which gives this program a process group of its own to kill.")
    kill_after(int(os.environ["OPENS_BEFORE_KILL"]))
    runpy.run_module("trapezia", run_name="__main__")
