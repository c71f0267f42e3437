"""What a submitted job waits for, with a stand-in for Slurm's commands."""

from dataclasses import replace
from pathlib import Path

import pytest

from support.stand_in import scripted, study_folder
from trapezia.errors import UserError
from trapezia.slurm import client
from trapezia.slurm.site import Site
from trapezia.slurm.submit import submit_steps
from trapezia.study.folder import update_record


@pytest.fixture
def folder(tmp_path):
    return study_folder(tmp_path / "study")


@pytest.fixture
def submitted(monkeypatch):
    """The words of each sbatch. Jobs are numbered from 1."""
    found = []

    def call(*words, **_):
        if words[0] != "sbatch":
            return ""
        found.append(words)
        return str(len(found))

    monkeypatch.setattr(client, "call", call)
    return found


def test_an_array_waits_for_what_any_of_its_steps_needs(folder, submitted):
    steps = [
        scripted(folder, "data"),
        scripted(folder, "run"),
        scripted(folder, "books", needs=["run"], array="evaluate"),
        scripted(folder, "validation", needs=["run", "data"], array="evaluate"),
    ]
    submit_steps(steps, Site(), folder)
    assert "--dependency=afterok:2:1" in submitted[-1]


def test_a_running_report_is_not_taken_to_cover_an_evaluation_that_has_changed(
    folder, submitted, monkeypatch
):
    books, report = scripted(folder, "books"), scripted(folder, "report", needs=["books"], summary=True)
    jobs = submit_steps([books, report], Site(), folder)
    Path(books.output).mkdir()
    update_record(folder.record("books"), state="finished")
    running = {"id": jobs["report"], "Name": "report", "State": "RUNNING", "Reason": "None"}
    monkeypatch.setattr(client, "squeue", lambda *_: [running])

    assert submit_steps([books, report], Site(), folder) == {}
    with pytest.raises(UserError, match="report is running as job 2"):
        submit_steps([replace(books, command=[*books.command, "0"]), report], Site(), folder)
    assert len(submitted) == 2


def test_an_edited_file_replaces_a_pending_job_and_is_refused_for_a_running_one(
    folder, submitted, monkeypatch
):
    books = scripted(folder, "books", stamps={"books": "content:first"})
    job = {"id": submit_steps([books], Site(), folder)["books"], "Name": "books", "Reason": "None"}
    monkeypatch.setattr(client, "squeue", lambda *_: [job])
    edited = replace(books, stamps={"books": "content:second"})

    job["State"] = "RUNNING"
    assert submit_steps([books], Site(), folder) == {}
    with pytest.raises(UserError, match="books is running as job 1 with other settings or files"):
        submit_steps([edited], Site(), folder)
    job["State"] = "PENDING"
    assert submit_steps([edited], Site(), folder) == {"books": "2"}
