import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from support.processes import is_gone
from support.stand_in import SITE, attempts_of, posing_as, release, scripted, study_folder, wait_for
from trapezia.errors import UserError
from trapezia.runs import DIVERGED, RunFolder
from trapezia.stopping import Stopped
from trapezia.study.config import load_study
from trapezia.study.folder import Record, StudyFolder, progress_path, write_record
from trapezia.study.local import (
    Lane,
    ask_to_stop,
    divide_machine,
    kill_process,
    make_launch_command,
    run_steps,
    run_study,
    start_process,
)
from trapezia.study.status import read_statuses
from trapezia.study.steps import Step, Train, find_due_steps


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SITE))
    return study_folder(tmp_path / "study")


def names(steps):
    return [step.name for step in steps]


def states(steps, folder):
    return [each.state for each in read_statuses(steps, folder, {})]


def once(condition, action):
    thread = threading.Thread(target=lambda: (wait_for(condition, 60, pause=0.02), action()), daemon=True)
    thread.start()
    return thread


def test_only_what_is_missing_or_changed_runs_again(folder, tmp_path):
    data, one, two = scripted(folder, "data"), *(scripted(folder, name, needs=["data"]) for name in "ab")
    report = scripted(folder, "report", needs=["a", "b"], summary=True)
    steps = [data, one, two, report]
    assert names(run_steps(steps, folder)) == ["data", "a", "b", "report"]
    assert run_steps(steps, folder) == []

    changed = replace(two, command=[*two.command, "0"])
    assert names(find_due_steps([data, one, changed, report], folder)) == ["b", "report"]
    assert names(find_due_steps([data, one, replace(report, needs=["a"])], folder)) == ["report"]
    shutil.rmtree(data.output)
    assert states(steps, folder) == ["not needed", "finished", "finished", "finished"]
    shutil.rmtree(one.output)
    assert names(find_due_steps(steps, folder)) == ["data", "a", "report"]


def test_a_study_that_is_moved_stays_finished(folder, tmp_path):
    run_steps([scripted(folder, "only")], folder)
    moved = StudyFolder(folder.path.rename(tmp_path / "moved"))
    assert find_due_steps([scripted(moved, "only")], moved) == []


def test_a_failure_names_its_cause_and_holds_up_only_its_dependents(folder):
    steps = [
        scripted(folder, "bad", "2", "save,0"),
        scripted(folder, "after", needs=["bad"]),
        scripted(folder, "other"),
    ]
    with pytest.raises(UserError, match=r"bad failed: scripted status 2\nThe log is .*bad\.log"):
        run_steps(steps, folder)
    assert states(steps, folder) == ["failed", "waiting", "finished"]
    assert names(run_steps(steps, folder)) == ["bad", "after"]


def test_exit_status_zero_without_the_output_is_a_failure(folder):
    with pytest.raises(UserError, match="empty failed"):
        run_steps([scripted(folder, "empty", "0")], folder)


def test_a_stopped_step_stops_the_study_unless_stopping_is_its_purpose(folder):
    steps = [
        scripted(folder, "meant", "save,75", stops=True),
        scripted(folder, "cut", "save,75"),
        scripted(folder, "next"),
    ]
    with pytest.raises(Stopped):
        run_steps(steps, folder)
    assert states(steps, folder) == ["finished", "stopped", "waiting"]


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Stopped)])
def test_a_signal_lets_the_step_save_and_leaves_no_process(folder, number, error):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background job
    step = scripted(folder, "long", "spawn,wait,save,75")
    once(lambda: attempts_of(step), lambda: os.kill(os.getpid(), number))
    with pytest.raises(error):
        run_steps([step], folder)
    signal.signal(signal.SIGINT, previous)
    assert Path(step.output, "saved-0").exists() and states([step], folder) == ["stopped"]
    wait_for(lambda: is_gone(attempts_of(step)[0]["child"]), 10)


def test_ctrl_c_during_a_stop_ends_a_step_that_does_not_listen(folder):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    step = scripted(folder, "deaf", "hang")

    def stop_then_interrupt():
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

    once(lambda: attempts_of(step), stop_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_steps([step], folder)
    signal.signal(signal.SIGINT, previous)
    assert is_gone(attempts_of(step)[0]["pid"]) and states([step], folder) == ["stopped"]


def test_parallel_steps_run_side_by_side(folder):
    steps = [scripted(folder, name, "hold,save,0") for name in "ab"]
    seen = []
    once(
        lambda: all(map(attempts_of, steps)),
        lambda: (seen.extend(states(steps, folder)), [*map(release, steps)]),
    )
    assert names(run_steps(steps, folder, parallel=2)) == ["a", "b"] and seen == ["running", "running"]


def test_lanes_divide_the_gpus_or_take_turns():
    assert [lane.gpus for lane in divide_machine(2, list("2357"))] == [["2", "3"], ["5", "7"]]
    assert [lane.gpus for lane in divide_machine(3, list("01"))] == [["0"], ["1"], ["0"]]


def test_the_launcher_gets_the_lane_s_gpus_and_a_count_that_divides_the_batch():
    step = Step("train", ["train"], "", ranks=16, action=Train("tiny", {}))
    words, variables = make_launch_command(Lane(list("234567"), 12), step)
    assert variables["CUDA_VISIBLE_DEVICES"] == "2,3,4,5"
    assert words[1].endswith("deepspeed") and "--num_gpus" not in words

    words, variables = make_launch_command(Lane([], 1), step)
    assert words[words.index("--num_gpus") + 1] == "2" and "CUDA_VISIBLE_DEVICES" not in variables


@pytest.mark.slow
def test_gpus_named_by_uuid_reach_the_ranks_which_can_be_asked_to_stop(folder):
    step = scripted(folder, "train", "wait,save,75", ranks=2)
    log = folder.logs / "train.log"
    process = start_process(step, Lane(["GPU-8932f937", "GPU-52a3a85d"], 2), log)
    try:
        wait_for(lambda: len(attempts_of(step)) == 2 or process.poll() is not None, explain=log.read_text)
        seen = sorted((each["LOCAL_RANK"], each["CUDA_VISIBLE_DEVICES"]) for each in attempts_of(step))
        assert seen == [(rank, "GPU-8932f937,GPU-52a3a85d") for rank in "01"], log.read_text()
        ask_to_stop(process)
        assert process.wait(120) == 75 and any(Path(step.output).iterdir())
    finally:
        kill_process(process)


def test_a_diverged_run_is_neither_evaluated_nor_trained_again_and_holds_up_nothing(folder):
    run = RunFolder(folder.runs / "hot")
    train = scripted(folder, "train", "hold,2")
    train = posing_as(train, "train", "--run_dir", str(run.path))
    score = scripted(folder, "score", needs=["train"])
    score = posing_as(score, "eval", "pg19", str(run.path))
    steps = [train, score, scripted(folder, "report", needs=["train", "score"], summary=True)]
    reason = {"step": 7, "reason": "It blew up."}
    once(lambda: attempts_of(train), lambda: (DIVERGED.write(run.diverged, reason), release(train)))

    run_steps(steps, folder)
    assert [len(attempts_of(step)) for step in steps] == [1, 0, 1]
    assert states(steps, folder) == ["diverged", "skipped", "finished"]
    assert run_steps(steps, folder) == []
    shutil.rmtree(run.path)
    assert states(steps, folder) == ["waiting"] * 3


def test_every_step_is_told_which_study_it_belongs_to(folder):
    steps = [scripted(folder, name) for name in "ab"]
    run_steps(steps, folder)
    told = {attempts_of(step)[0]["TRAPEZIA_STUDY"] for step in steps}
    assert told == {str(folder.path)}
    assert attempts_of(steps[1])[0]["TRAPEZIA_PROGRESS"] == str(progress_path(folder.record("b")))


def test_the_library_does_not_run_a_step_that_slurm_may_hold(folder):
    write_record(folder.record("report"), Record(job="77", job_name="report"))
    with pytest.raises(UserError, match="report was submitted to Slurm as job 77"):
        run_study(load_study("tiny"), folder.path)


def test_steps_end_with_a_study_that_is_killed_outright_and_it_continues(folder):
    step = scripted(folder, "long", "spawn,hang", "save,0")
    program = "import pickle, sys, trapezia.study.local as m; m.run_steps(*pickle.load(sys.stdin.buffer))"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as study:
        study.stdin.write(pickle.dumps(([step], folder)))
        study.stdin.close()
        try:
            (attempt,) = wait_for(lambda: attempts_of(step), 60)
        finally:
            study.kill()
    wait_for(lambda: is_gone(attempt["pid"]) and is_gone(attempt["child"]), 10)
    assert states([step], folder) == ["stopped"]
    assert names(run_steps([step], folder)) == ["long"]
