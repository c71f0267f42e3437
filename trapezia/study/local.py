"""Run a study on this machine, each step as a process of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from trapezia import console
from trapezia.errors import UserError
from trapezia.files import read_json
from trapezia.ranks import free_port
from trapezia.stopping import CTRL_C, STOPPED_STATUS, Stopped, StopRequest, stop_requests, stop_with_terminal
from trapezia.study.config import Study
from trapezia.study.folder import (
    State,
    StudyFolder,
    begin_attempt,
    last_error,
    progress_path,
    read_last_attempt,
    read_record,
    update_record,
    write_record,
)
from trapezia.study.inputs import check_mixer_files
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import check_prepared_data, open_study
from trapezia.study.status import Projection, project_smoke_runs
from trapezia.study.steps import (
    Step,
    find_divergence,
    find_divergences,
    find_due_steps,
    is_finished,
    make_waiting_record,
    resolve_step,
)
from trapezia.study.trunks import inherit_divergence

POLL_SECONDS = 0.1
SETTLED = ("finished", "diverged")  # The steps that need such a step may start.
# The shell becomes the step, and leaves a guard in its process group. The guard waits for the end of a pipe
# that only the executor holds, which comes however the executor dies, and then kills the group.
GUARDED = ["/bin/sh", "-c", 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-', "step"]


@dataclass(frozen=True)
class StudyResult:
    """What `run_study` did and found."""

    folder: StudyFolder
    ran: list[str]  # the names of the steps that were due
    report: Path  # the HTML file, beside which lie its .md, .csv and .json
    report_data: dict[str, Any] = field(repr=False)  # what the .json holds
    projections: list[Projection]  # from the smoke test, if there was one


def _refuse_submitted_steps(steps: Sequence[Step], folder: StudyFolder) -> None:
    for step in find_due_steps(steps, folder):
        if job := read_record(folder.record(step.name)).job:
            raise UserError(
                f"{step.name} was submitted to Slurm as job {job}, which may still be in the queue.",
                "Pass check_jobs=trapezia.slurm.submit.require_no_jobs to ask Slurm.",
            )


def run_study(
    study: Study,
    out: str | Path,
    *,
    smoke_only: bool = False,
    check_jobs: Callable[[Sequence[Step], StudyFolder], None] = _refuse_submitted_steps,
) -> StudyResult:
    """Run whatever is left of a study in the folder `out`, from text to report.

    Args:
        study: As `load_study` returns it.
        out: The study's folder, which is made if it is missing.
        smoke_only: Run only the smoke test.
        check_jobs: Raises if Slurm may be running some of the steps. By default, any unfinished step that
            was ever submitted is refused.

    Raises:
        UserError: If the study does not suit the folder, or a step has failed.
        Stopped: If a signal or the deadline stopped it. The same call continues it.
    """
    folder = StudyFolder.at(out)
    steps = plan_steps(study, folder, smoke_only=smoke_only)
    check_jobs(steps, folder)
    with open_study(study, steps, folder):
        ran = run_steps(steps, folder, study.parallel)
    report = Path(steps[-1].output)
    data = read_json(path) if (path := report.with_suffix(".json")).is_file() else {}
    return StudyResult(folder, [step.name for step in ran], report, data, project_smoke_runs(steps))


def run_steps(steps: Sequence[Step], folder: StudyFolder, parallel: int = 1) -> list[Step]:
    """Run the steps that are due, and return them. A failure holds up only the steps that need it."""
    due = find_due_steps(steps, folder)
    if len(due) < len(steps):
        console.log(f"{len(steps) - len(due)} of {len(steps)} steps are already finished.")
    for step in due:
        record = make_waiting_record(step, folder, log=_log_path(step, folder).name)
        write_record(folder.record(step.name), record)
    with stop_requests() as stop, stop_with_terminal(stop):
        states = _Executor(due, folder, divide_machine(parallel, list_visible_gpus()), stop).run()
    if failed := [step for step in due if states[step.name] == "failed"]:
        names, log = ", ".join(step.name for step in failed), _log_path(failed[0], folder)
        raise UserError(f"{names} failed: {last_error(log)}\nThe log is {log}.")
    if any(state not in SETTLED for state in states.values()):
        raise KeyboardInterrupt if stop.received == CTRL_C else Stopped("The study was stopped.")
    return due


def _log_path(step: Step, folder: StudyFolder) -> Path:
    return folder.logs / f"{step.name}.log"


# Processes


@dataclass(frozen=True)
class Lane:
    """The share of the machine that one step gets."""

    gpus: Sequence[str]
    cores: int


def list_visible_gpus() -> list[str]:
    """List this machine's GPUs as CUDA_VISIBLE_DEVICES names them."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def divide_machine(count: int, gpus: Sequence[str]) -> list[Lane]:
    """Divide the machine into equal lanes. With fewer GPUs than lanes, the lanes take them in turn."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = max(1, len(gpus) // count)
    starts = [index * share % max(1, len(gpus)) for index in range(count)]
    return [Lane(gpus[start : start + share], max(1, cores // count)) for start in starts]


def _count_ranks(lane: Lane, step: Step) -> int:
    """Choose the most ranks that fit the lane and divide the step's own number, and so its batch."""
    wanted, room = step.ranks or 1, len(lane.gpus) or max(2, lane.cores)
    return max(count for count in range(1, room + 1) if wanted % count == 0)


def make_launch_command(lane: Lane, step: Step) -> tuple[list[str], dict[str, str]]:
    """Return the words that start a step in a lane, and the variables to add to its environment."""
    ranks = _count_ranks(lane, step)
    gpus = lane.gpus[:ranks] if step.ranks else []
    # PYTHONSAFEPATH: a folder called trapezia in the working directory must not shadow the package.
    variables = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
    if "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(max(1, lane.cores // ranks))
    if gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # The launcher cannot address a GPU by its UUID, as a MIG slice must be and some schedulers do.
    by_index = bool(gpus) and gpus[0].isdecimal()
    direct = [sys.executable, "-m", "trapezia", *step.command]
    if ranks == 1 and not (step.trains and by_index):
        return direct, variables
    script = shutil.which("deepspeed", path=sysconfig.get_path("scripts"))
    launcher = [sys.executable, script] if script else [sys.executable, "-m", "deepspeed.launcher.runner"]
    # Given a count, the launcher ignores CUDA_VISIBLE_DEVICES. Left alone, it reads /job/hostfile.
    options = ["--hostfile", os.devnull, "--master_port", str(free_port()), "--log_level", "error"]
    count = [] if by_index else ["--num_gpus", str(ranks)]
    program = ["--module", "trapezia", *step.command]
    if gpus and not by_index:  # It then writes indices into the variable, so each rank gets it back.
        program = ["--no_python", "--no_local_rank", "env", f"CUDA_VISIBLE_DEVICES={','.join(gpus)}", *direct]
    return [*launcher, *options, *count, *program], variables


def start_process(step: Step, lane: Lane, log: Path, shared: Mapping[str, str] | None = None) -> psutil.Popen:
    """Start a step in a session of its own, so that Ctrl-C reaches only us, and its group can be ended whole.

    `shared` holds the variables that the study adds to its environment.
    """
    words, variables = make_launch_command(lane, step)
    begin_attempt(log, step.command_line, private=bool(step.private))
    with log.open("ab") as file:
        return psutil.Popen(
            [*GUARDED, *words],
            env={**os.environ, **(shared or {}), **variables},
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


def ask_to_stop(process: psutil.Popen) -> None:
    """Signal the ranks themselves: the launcher forwards nothing, and would not wait for their save."""
    with suppress(psutil.Error):
        if "--master_port" not in process.cmdline():
            process.terminate()
            return
        ranks = [rank for child in process.children() for rank in child.children() if _is_rank(rank)]
        if not ranks:
            kill_process(process)
        for rank in ranks:
            rank.terminate()


def kill_process(process: psutil.Popen) -> None:
    """End a step at once, with every process that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    process.stdin.close()


def _is_rank(process: psutil.Process) -> bool:
    return "LOCAL_RANK" in process.environ()


# The executor


@dataclass
class _RunningStep:
    step: Step
    lane: Lane
    log: Path
    process: psutil.Popen
    started: float = field(default_factory=time.monotonic)
    shown_at: float = field(default_factory=time.monotonic)
    shown_line: str = ""
    asked_to_stop: bool = False


class _Executor:
    """Starts each step as soon as those that it needs are settled and a lane is free."""

    def __init__(self, steps: Sequence[Step], folder: StudyFolder, lanes: list[Lane], stop: StopRequest):
        self.steps, self.folder, self.free_lanes, self.stop = steps, folder, lanes, stop
        self.states: dict[str, State] = dict.fromkeys((step.name for step in steps), "waiting")
        self.running: list[_RunningStep] = []
        self.following = {step.name for step in steps if step.candidates}  # They follow a selection.

    def run(self) -> dict[str, State]:
        """Run until no step is running and none can start, and return the state of each."""
        try:
            while True:
                while self.free_lanes and not self.stop.reason() and (step := self._find_ready_step()):
                    self._start(step)
                if not self.running:
                    return self.states
                time.sleep(POLL_SECONDS)
                for running in list(self.running):
                    if running.process.poll() is None:
                        self._watch(running)
                    else:
                        self._finish(running)
        finally:
            for running in self.running:
                running.asked_to_stop = True
                kill_process(running.process)
            for running in list(self.running):
                self._finish(running)

    def _find_ready_step(self) -> Step | None:
        for step in self.steps:
            is_unblocked = all(self.states.get(name, "finished") in SETTLED for name in step.needs)
            if self.states[step.name] == "waiting" and is_unblocked:
                return step
        return None

    def _set_state(self, step: Step, state: State, process: dict[str, Any] | None = None) -> None:
        self.states[step.name] = state
        key = step.key(self.folder) if state == "finished" and step.name in self.following else ""
        update_record(self.folder.record(step.name), state=state, process=process, finished_as=key)

    def _start(self, planned: Step) -> None:
        step = resolve_step(planned)
        number = 1 + sum(state != "waiting" for state in self.states.values())
        console.log(f"[{number}/{len(self.steps)}] {step.name}")
        log = _log_path(step, self.folder)
        inherit_divergence(step.action)
        if planned.candidates and is_finished(planned, self.folder):
            console.log(f"    {step.name}: already finished for the chosen candidate")
            self._set_state(step, "finished")
        elif find_divergences([step]):
            console.log(f"    {step.name}: skipped, since its run has diverged")
            self._set_state(step, "diverged")
        # Unlike a Slurm job, which has a copy, this step would run the user's mixer as it is now.
        elif step.trains and not _passes_check(lambda: check_mixer_files(step), log):
            self._set_state(step, "failed")
        else:
            me, lane = psutil.Process(), self.free_lanes.pop(0)
            self._set_state(
                step, "running", {"host": socket.gethostname(), "pid": me.pid, "start": me.create_time()}
            )
            progress = {console.PROGRESS_VARIABLE: str(progress_path(self.folder.record(step.name)))}
            process = start_process(step, lane, log, self.folder.variables | progress)
            self.running.append(_RunningStep(step, lane, log, process))

    def _watch(self, running: _RunningStep) -> None:
        """Pass a stop on, and show the latest line of the log now and then."""
        name = running.step.name
        if self.stop.reason() and not running.asked_to_stop:
            running.asked_to_stop = True
            console.log(f"Stopping {name} once it has saved. Ctrl-C now ends it at once.")
            ask_to_stop(running.process)
        if time.monotonic() - running.shown_at >= console.PLAIN_INTERVAL_SECONDS:
            running.shown_at = time.monotonic()
            # DeepSpeed's own lines begin with a bracket.
            lines = [line for line in read_last_attempt(running.log) if not line.startswith("[")]
            latest = "".join(lines[-1:]).strip()
            if latest and latest != running.shown_line:
                running.shown_line = latest
                console.log(f"    {name}: {latest}")

    def _finish(self, running: _RunningStep) -> None:
        """Record how a step's process ended, and free its lane."""
        self.running.remove(running)
        self.free_lanes.append(running.lane)
        step, status = running.step, running.process.returncode
        kill_process(running.process)  # whatever the step left behind

        state: State = "stopped" if status == STOPPED_STATUS or running.asked_to_stop else "failed"
        # The launcher can exit with 0 when it was killed, so the status alone proves nothing.
        if Path(step.output).exists() and (status == 0 or (step.stops and status == STOPPED_STATUS)):
            state = "finished"
            # Data that must not be trained on fails the step that made it.
            if step.makes_data(self.folder) and not _passes_check(
                lambda: check_prepared_data(self.folder), running.log
            ):
                state = "failed"
        if step.trains and (reason := find_divergence(step.action)):
            state = "diverged"
            console.warn(f"{step.name} has diverged, and the study goes on without it. {reason}")
        self._set_state(step, state)
        if state == "stopped":
            self.stop.received = self.stop.received or "a step"

        for line in dict.fromkeys(read_last_attempt(running.log)):
            if line.startswith("warning: "):
                console.log(f"    {step.name}: {line}")
        console.log(f"    {step.name}: {state} after {console.duration(time.monotonic() - running.started)}")


def _passes_check(check: Callable[[], None], log: Path) -> bool:
    """Run one of the study's checks, and write a refusal to the step's log as if it were the step's own."""
    try:
        check()
    except UserError as error:
        begin_attempt(log, "the study's checks")
        with log.open("a", encoding="utf-8") as file:
            print(f"error: {error}", file=file)
        return False
    return True
