"""A study's folder: its layout, and the record and the log that it keeps for each step."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from trapezia import console
from trapezia.errors import UserError
from trapezia.eval.results import RESULT_FILE
from trapezia.files import Format
from trapezia.runs import RunFolder
from trapezia.selection import SELECTION_FILE

DESCRIPTION = Format("trapezia.study", 1)
RECORD = Format("trapezia.step", 1)
HEADING = "=== "  # begins each attempt in a log
TAIL_BYTES = 1 << 16

State = Literal["waiting", "running", "stopped", "failed", "diverged", "finished"]


@dataclass(frozen=True)
class StudyFolder:
    """The paths in a study's folder. `path` is absolute, because commands and job scripts contain it."""

    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "StudyFolder":
        """Make the folder of a path as a user gives it."""
        return cls(Path(path).expanduser().absolute())

    @property
    def description(self) -> Path:
        """The list of steps, the settings of the data, and the digests of the inputs."""
        return self.path / "study.json"

    @property
    def sample(self) -> Path:
        return self.path / "text" / "train.jsonl"

    @property
    def held_out(self) -> Path:
        return self.path / "text" / "held-out.jsonl"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer.model"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def baselines(self) -> Path:
        """It has a folder of results for each pretrained model."""
        return self.path / "baselines"

    @property
    def private(self) -> Path:
        """The folder of settings that may be secret. Only their owner can read its files."""
        return self.path / "private"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def records(self) -> Path:
        return self.path / "steps"

    @property
    def submissions(self) -> Path:
        """It has a folder for each submission to Slurm, with the job scripts and a copy of the code."""
        return self.path / "slurm"

    @property
    def dry_run(self) -> Path:
        return self.path / "dry-run"

    @property
    def smoke(self) -> "StudyFolder":
        """The smoke test's own data, runs and report."""
        return StudyFolder(self.path / "smoke")

    @property
    def variables(self) -> dict[str, str]:
        """The environment of every step. It lets steps replace the study's results and share a backend."""
        return {"TRAPEZIA_STUDY": str(self.path)}

    def record(self, step_name: str) -> Path:
        return self.records / f"{step_name}.json"

    def is_data_marker(self, output: Path) -> bool:
        """Whether the step with this output completes the data that the study's runs train on."""
        return output.parent == self.data


def expand_studies(
    paths: Sequence[str | Path], evaluations: Sequence[str] | None = None, *, needs_every_run: bool = False
) -> tuple[list[Path], Sequence[str] | None]:
    """Replace each study's folder by what its own report reads, as far as that exists yet.

    A report that selects among the runs and then tests `needs_every_run`, though it may lack a tuned arm.

    Returns:
        The arguments of `compare_runs`: the runs, and the names of the results to read. Those are
        `evaluations` if given, or else the studies' own if every path is a study.
    """
    runs: list[Path] = []
    names: list[list[str]] = []
    for path in map(Path, paths):
        folder = StudyFolder.at(path)
        if not folder.description.is_file():
            runs.append(path)
            continue
        description = DESCRIPTION.read(folder.description)
        words = _get_report_command(description)
        # The folder may have been moved or copied since.
        listed = map(Path, takewhile(lambda word: word != "--out", words))
        own = [folder.path / each.relative_to(description["folder"]) for each in listed if each.is_absolute()]
        begun = [each for each in own if each.is_file() or RunFolder(each).exists() or _has_results(each)]
        if not begun:
            problem = f"The study in {path} has no run to report yet."
            raise UserError(problem, f"See how far it is with `trapezia status {path}`.")
        waiting = [each for each in own if each not in begun and each.name != SELECTION_FILE]
        if needs_every_run and waiting:
            problem = f"{waiting[0]} has not begun, and testing now could look at the test set twice."
            raise UserError(problem, "Finish the study, or pass --unfinished.")
        if len(begun) < len(own):
            console.log(
                f"{path}: {len(own) - len(begun):,} runs or tuned arms are not ready, and are left out."
            )
        runs += begun
        if "--evaluations" in words:
            names.append(_get_values(words, "--evaluations"))
    if evaluations is None and names and len(names) == len(paths):
        evaluations = [name for own in names for name in own]
    return runs, evaluations


def list_study_baselines(paths: Sequence[str | Path]) -> list[Path]:
    """List the baselines of those paths that are studies, as far as they have a result yet."""
    found = []
    for folder in map(StudyFolder.at, paths):
        if folder.description.is_file():
            listed = read_report_flag(folder.path, "--baselines")
            found += [folder.baselines / Path(each).name for each in listed]
    return [each for each in found if _has_results(each)]


def _has_results(baseline: Path) -> bool:
    return any(baseline.glob(f"*/{RESULT_FILE}"))


def read_report_flag(path: str | Path, flag: str) -> list[str]:
    """Read the values of a flag of a study's own report. The list is empty if it lacks the flag."""
    return _get_values(_get_report_command(DESCRIPTION.read(StudyFolder.at(path).description)), flag)


def _get_report_command(description: Mapping[str, Any]) -> list[str]:
    return [word for step in description["steps"] if step["name"] == "report" for word in step["command"]]


def _get_values(words: Sequence[str], flag: str) -> list[str]:
    rest = words[words.index(flag) + 1 :] if flag in words else []
    return list(takewhile(lambda word: not word.startswith("--"), rest))


# Records


@dataclass(frozen=True)
class Record:
    """How far a step has come, whether it runs on this machine or on Slurm."""

    state: State = "waiting"
    key: str = ""  # `Step.key` when the step was started or submitted
    log: str | None = None  # a file name in the folder of logs
    job: str | None = None  # the Slurm job's id
    job_name: str | None = None  # tells that job from a later one with the same id
    process: dict[str, Any] | None = None  # the host, pid and start time of the local executor
    fruitless: int = 0  # attempts in a row that saved nothing
    stamps: Mapping[str, str] = field(default_factory=dict)  # `Step.stamps` at the time of `key`
    finished_as: str = (
        ""  # for a step that follows a selection, the key of the candidate that it last finished
    )


def read_record(path: Path) -> Record:
    """Read a step's record. A step that has none is waiting."""
    stored = RECORD.read(path) if path.is_file() else {}
    return Record(**{each.name: stored[each.name] for each in fields(Record) if each.name in stored})


def write_record(path: Path, record: Record) -> None:
    RECORD.write(path, asdict(record))


def update_record(path: Path, **changes: Any) -> None:
    write_record(path, replace(read_record(path), **changes))


def progress_path(record: Path) -> Path:
    """Name the file beside a step's record in which the running command publishes its progress."""
    return record.with_suffix(".progress")


# Logs


def format_heading(title: str) -> str:
    """Make the line that opens an attempt. A step's log holds all its attempts."""
    return f"{HEADING}{datetime.now():%Y-%m-%d %H:%M:%S} {title}"


def begin_attempt(log: Path, title: str, *, private: bool = False) -> None:
    """Add a heading to a log. Only its owner can read a `private` one, since libraries may print secrets."""
    if private:
        log.touch()
        log.chmod(0o600)
    with log.open("a", encoding="utf-8") as file:
        print(format_heading(title), file=file)


def read_last_lines(path: Path) -> list[str]:
    """Read the end of a text file, without a last line that is still being written."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        lines = file.read().decode(errors="replace").split("\n")[:-1]
    return lines[1:] if start else lines


def read_last_attempt(log: Path) -> list[str]:
    """Read the lines under a log's last heading."""
    lines = read_last_lines(log)
    starts = [index for index, line in enumerate(lines) if line.startswith(HEADING)]
    return lines[starts[-1] + 1 :] if starts else lines


def last_error(log: Path) -> str:
    """Pick the line of a log that best says why the last attempt failed."""
    lines = [line.strip() for line in read_last_attempt(log) if line.strip()]
    refusals = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    exceptions = [line for line in lines if "Error: " in line]
    return (refusals or exceptions or lines[-1:] or ["It wrote nothing."])[0]
