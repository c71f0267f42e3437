"""Kill a run again and again with SIGKILL, and compare it with one that was left alone.

Every third kill falls inside a save. The others come at a seeded moment of a seeded step.

    python benchmarks/kill_soak.py --data sets/web --out /tmp/soak --kills 30 --ranks 2
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trapezia.ranks import free_port
from trapezia.runs import RunFolder

INTERVAL = 4  # steps between checkpoints
OPENS_IN_A_SAVE = 25  # roughly; a later kill comes just before the save ends


def start(run: RunFolder, data: Path, steps: int, ranks: int, opens: int = 0) -> subprocess.Popen[bytes]:
    """With `opens`, the run dies inside its first save."""
    script = str(Path(__file__).with_name("die_in_save.py"))
    program = [sys.executable, *([script] if opens else ["-m", "trapezia"])]
    if ranks > 1:
        launcher = str(Path(sys.executable).with_name("deepspeed"))
        program = [launcher, f"--num_gpus={ranks}", f"--master_port={free_port()}"]
        program += [script] if opens else ["--module", "trapezia"]
    settings = {"config": "tiny", "data.path": data, "run_dir": run.path, "steps": steps}
    settings |= {"checkpoint.every": INTERVAL, "checkpoint.keep": 1, "validation.every": 3 * INTERVAL}
    command = [*program, "train", *(f"--{key}={value}" for key, value in settings.items())]
    variables = os.environ | {"OPENS_BEFORE_KILL": str(opens)}
    with log_of(run).open("ab") as log:
        return subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)


def log_of(run: RunFolder) -> Path:
    return run.path.with_suffix(".log")


def finish(process: subprocess.Popen[bytes], run: RunFolder, status: int = 0) -> None:
    try:
        if process.wait() != status:
            raise ended(process, run)
    finally:
        kill(process)


def ended(process: subprocess.Popen[bytes], run: RunFolder) -> SystemExit:
    last_lines = "\n".join(log_of(run).read_text(errors="replace").splitlines()[-60:])
    return SystemExit(f"{last_lines}\nFAILED: the run ended with status {process.returncode}")


def kill(process: subprocess.Popen[bytes]) -> None:
    """End the launcher and its ranks at once, as the loss of a node would."""
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        ranks = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        while any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
            time.sleep(0.01)


def check(holds: bool, fault: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {fault}")


def kill_in_a_step(process: subprocess.Popen[bytes], run: RunFolder, chance: random.Random) -> None:
    earlier, wanted = run.read_metrics(), chance.randint(1, 2 * INTERVAL)
    try:
        while len(new := [record for record in run.read_metrics() if record not in earlier]) < wanted:
            if process.poll() is not None:
                raise ended(process, run)
            time.sleep(0.001 if new else 0.02)
        time.sleep(chance.random() * min(record["seconds"] for record in new))
    finally:
        kill(process)


def soak(data: Path, out: Path, kills: int, ranks: int, seed: int) -> dict[str, int]:
    out.mkdir(parents=True)
    calm, killed = RunFolder(out / "calm"), RunFolder(out / "killed")
    steps, chance = INTERVAL * (2 * kills + 15), random.Random(seed)
    finish(start(calm, data, steps, ranks), calm)
    most_lost = cut_saves = 0
    for number in range(kills):
        if number % 3 == 1:
            opens = chance.randint(1, OPENS_IN_A_SAVE)
            finish(start(killed, data, steps, ranks, opens), killed, -signal.SIGKILL)
        else:
            kill_in_a_step(start(killed, data, steps, ranks), killed, chance)
        reached, saved = len(killed.read_metrics()), max(killed.checkpoint_steps(), default=0)
        inside = reached - saved >= INTERVAL and any(killed.path.glob("checkpoints/.*.tmp"))
        most_lost, cut_saves = max(most_lost, reached - saved), cut_saves + inside
        print(
            f"kill {number + 1}: at step {reached}, saved {saved}{', inside a save' * inside}",
            file=sys.stderr,
        )
        # Training goes on while a checkpoint is written, but never past the next one.
        check(0 <= reached - saved <= INTERVAL * (1 + inside), "more than the save under way was lost")
    finish(start(killed, data, steps, ranks), killed)

    losses, weights = zip(*(outcome(run, steps) for run in (calm, killed)), strict=True)
    check(losses[0] == losses[1], "metrics.jsonl does not hold the calm run's steps and losses, each once")
    check(weights[0] == weights[1], "the weights differ")
    check("damaged" not in log_of(killed).read_text(), "a kill damaged a checkpoint")
    return {"kills": kills, "inside_a_save": cut_saves, "steps": steps, "most_steps_lost": most_lost}


def outcome(run: RunFolder, steps: int) -> tuple[list[tuple[int, float]], bytes]:
    losses = [(record["step"], record["loss"]) for record in run.read_metrics()]
    return losses, (run.checkpoint(steps) / "model.safetensors").read_bytes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="A prepared data set.")
    parser.add_argument("--out", type=Path, required=True, help="A new folder for the two runs.")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(soak(**vars(parser.parse_args()))))
