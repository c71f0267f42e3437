"""Start the supervisor. Until it is loaded nothing can requeue the job, so a failing disk is waited for."""

import importlib
import os
import time
from contextlib import suppress

PAUSES_SECONDS = (1, 10, 60, 120)

if __name__ == "__main__":
    for pause in PAUSES_SECONDS:
        with suppress(OSError):
            importlib.import_module("trapezia.slurm.supervisor")
            break
        time.sleep(pause)
    from trapezia.slurm.supervisor import main

    # Python's own exit gives status 120 if the log cannot be flushed, which would fail a finished job.
    os._exit(main())
