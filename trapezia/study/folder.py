"""The layout of a study's folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def description(self) -> Path:
        """The steps, and the settings of the data."""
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
    def private(self) -> Path:
        """Holds settings that may be secret, in files that only their owner can read."""
        return self.path / "private"

    @property
    def variables(self) -> dict[str, str]:
        """For every step. Only a step may replace the study's results, and all runs share a back end."""
        return {"TRAPEZIA_STUDY": str(self.path)}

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
        """A folder for each submission to Slurm, with its job scripts and its copy of the code."""
        return self.path / "slurm"

    @property
    def dry_run(self) -> Path:
        return self.path / "dry-run"

    @property
    def smoke(self) -> "StudyFolder":
        """Holds the smoke test's data, runs and report."""
        return StudyFolder(self.path / "smoke")

    def is_data_mark(self, output: Path) -> bool:
        """Whether a step with this output finishes the data that the study's runs train on."""
        return output.parent == self.data

    def record(self, step_name: str) -> Path:
        return self.records / f"{step_name}.json"
