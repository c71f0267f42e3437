"""The executor that runs a study's steps on this machine."""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from trapezia import console
from trapezia.errors import UserError
from trapezia.stopping import STOPPED_STATUS, Stopped, StopRequest, stop_requests
from trapezia.study import launching, logs
from trapezia.study.folder import StudyFolder
from trapezia.study.launching import Lane
from trapezia.study.steps import (
    Record,
    State,
    Step,
    divergence_of,
    due_steps,
    update_record,
    write_record,
)

POLL_SECONDS = 0.1
CTRL_C = "Ctrl-C"
SETTLED = ("finished", "diverged")  # The steps that need such a one may start.


@dataclass
class Attempt:
    step: Step
    lane: Lane
    log: Path
    process: psutil.Popen
    started: float = field(default_factory=time.monotonic)
    shown_at: float = field(default_factory=time.monotonic)
    shown: str = ""
    asked_to_stop: bool = False


def run_here(steps: Sequence[Step], folder: StudyFolder, parallel: int = 1) -> list[Step]:
    """Run what is due, and return it. A failure holds up only the steps that need the failed one."""
    due = due_steps(steps, folder)
    if len(due) < len(steps):
        console.log(f"{len(steps) - len(due)} of {len(steps)} steps are already finished.")
    for step in due:
        record = Record(key=step.key(folder), stamps=step.stamps, log=_log(step, folder).name)
        write_record(folder.record(step.name), record)
    with stop_requests() as stop, _stopping_on_interrupts(stop):
        states = _run(due, folder, launching.lanes(parallel, launching.visible_gpus()), stop)
    if failed := [step for step in due if states[step.name] == "failed"]:
        log, others = _log(failed[0], folder), "".join(f", {step.name}" for step in failed[1:])
        raise UserError(f"{failed[0].name}{others} failed: {logs.complaint(log)}\nThe log is {log}.")
    if any(state not in SETTLED for state in states.values()):
        raise KeyboardInterrupt if stop.received == CTRL_C else Stopped("The study was stopped.")
    return due


def _run(due: list[Step], folder: StudyFolder, free: list[Lane], stop: StopRequest) -> dict[str, State]:
    states: dict[str, State] = dict.fromkeys((step.name for step in due), "waiting")
    running: list[Attempt] = []

    def is_ready(step: Step) -> bool:
        return states[step.name] == "waiting" and all(
            states.get(name, "finished") in SETTLED for name in step.needs
        )

    try:
        while True:
            while free and not stop.reason() and (step := next(filter(is_ready, due), None)):
                states[step.name] = "running"
                number = sum(state != "waiting" for state in states.values())
                console.log(f"[{number}/{len(due)}] {step.name}")
                if ending := _ending_without_start(step, folder):
                    states[step.name] = ending
                    update_record(folder.record(step.name), state=ending)
                else:
                    running.append(_start(step, free.pop(0), folder))
            if not running:
                return states
            time.sleep(POLL_SECONDS)
            for attempt in list(running):
                if attempt.process.poll() is None:
                    _attend(attempt, stop)
                    continue
                running.remove(attempt)
                free.append(attempt.lane)
                states[attempt.step.name] = _conclude(attempt, folder)
                if states[attempt.step.name] == "stopped":
                    stop.received = stop.received or "a step"
    finally:
        for attempt in running:
            attempt.asked_to_stop = True
            launching.kill(attempt.process)
        for attempt in running:
            _conclude(attempt, folder)


def _log(step: Step, folder: StudyFolder) -> Path:
    return folder.logs / f"{step.name}.log"


def _ending_without_start(step: Step, folder: StudyFolder) -> State | None:
    if divergence_of(step.command):
        console.log(f"    {step.name}: skipped, since its run has diverged")
        return "diverged"
    if step.trains and step.stamps:  # A job runs a copy of the user's mixer, and this step the file itself.
        from trapezia.study.changes import check_mixer_files

        return None if _passes(partial(check_mixer_files, step), _log(step, folder)) else "failed"
    return None


def _start(step: Step, lane: Lane, folder: StudyFolder) -> Attempt:
    me = psutil.Process()
    owner = {"host": socket.gethostname(), "pid": me.pid, "start": me.create_time()}
    update_record(folder.record(step.name), state="running", process=owner)
    log = _log(step, folder)
    return Attempt(step, lane, log, launching.start(step, lane, log, folder.variables))


def _attend(attempt: Attempt, stop: StopRequest) -> None:
    """Pass a stop on, and show the log's latest line now and then."""
    if stop.reason() and not attempt.asked_to_stop:
        attempt.asked_to_stop = True
        console.log(f"Stopping {attempt.step.name} once it has saved. Ctrl-C now ends it at once.")
        launching.ask_to_stop(attempt.process)
    if time.monotonic() - attempt.shown_at >= console.PLAIN_INTERVAL_SECONDS:
        attempt.shown_at = time.monotonic()
        # DeepSpeed's own lines begin with a bracket.
        lines = [line for line in logs.last_attempt(attempt.log) if not line.startswith("[")]
        latest = "".join(lines[-1:]).strip()
        if latest and latest != attempt.shown:
            attempt.shown = latest
            console.log(f"    {attempt.step.name}: {latest}")


def _conclude(attempt: Attempt, folder: StudyFolder) -> State:
    step, status = attempt.step, attempt.process.returncode
    launching.kill(attempt.process)  # whatever the step left behind
    state: State = "stopped" if status == STOPPED_STATUS or attempt.asked_to_stop else "failed"
    # The launcher can exit with 0 when it was killed, so the status alone proves nothing.
    if Path(step.output).exists() and (status == 0 or (step.stops and status == STOPPED_STATUS)):
        state = _checked(attempt, folder) if step.makes_data(folder) else "finished"
    if step.trains and (reason := divergence_of(step.command)):
        state = "diverged"
        console.warn(f"{step.name} has diverged, and the study goes on without it. {reason}")
    update_record(folder.record(step.name), state=state, process=None)
    if not step.summary:  # The report is shown whole, with its warnings.
        for line in dict.fromkeys(logs.last_attempt(attempt.log)):
            if line.startswith("warning: "):
                console.log(f"    {step.name}: {line}")
    console.log(f"    {step.name}: {state} after {console.duration(time.monotonic() - attempt.started)}")
    return state


def _checked(attempt: Attempt, folder: StudyFolder) -> State:
    """Data that must not be trained on fails the step that made it."""
    from trapezia.study.opening import check_prepared

    return "finished" if _passes(partial(check_prepared, folder), attempt.log) else "failed"


def _passes(check: Callable[[], None], log: Path) -> bool:
    try:
        check()
    except UserError as error:
        logs.begin_attempt(log, "the study's checks")
        with log.open("a", encoding="utf-8") as file:
            print(f"error: {error}", file=file)
        return False
    return True


@contextmanager
def _stopping_on_interrupts(stop: StopRequest) -> Iterator[None]:
    """Ctrl-C and a closed terminal ask the steps to save. Ctrl-C during a stop ends them."""

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and stop.received:
            raise KeyboardInterrupt
        stop.received = CTRL_C

    is_main = threading.current_thread() is threading.main_thread()
    # Under nohup, or in a script's background, these are ignored and stay so.
    numbers = [n for n in (signal.SIGINT, signal.SIGHUP) if is_main and signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
