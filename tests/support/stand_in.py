"""Scripted steps, which try the real executors without the cost of training. See stand_in_site/."""

import json
import time
from dataclasses import replace
from pathlib import Path

from trapezia.study.folder import StudyFolder
from trapezia.study.steps import Step, parse_action

SITE = Path(__file__).with_name("stand_in_site")


def study_folder(path):
    folder = StudyFolder(path)
    folder.logs.mkdir(parents=True)
    return folder


def scripted(folder, name, *attempts, **fields):
    out = folder.path / name
    return Step(name, ["stand-in", "--out", str(out), *(attempts or ["save,0"])], str(out), **fields)


def posing_as(step, *words):
    """A scripted step that the executors take for the command `words`."""
    return replace(step, command=[*words, "--play", *step.command], action=parse_action(words))


def attempts_of(step):
    """What each attempt noted at its start: its environment, `pid`, `child`, `time` and `cwd`."""
    notes = Path(step.output).with_suffix(".attempts")
    return [json.loads(line) for line in notes.read_text().split("\n")[:-1]] if notes.exists() else []


def release(step):
    Path(step.output).with_suffix(".go").touch()


def wait_for(condition, seconds=300, explain=lambda: "", pause=0.2):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(pause)
    return value
