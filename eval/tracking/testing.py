"""Test the selected checkpoints, and only those."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from trapezia import console
from trapezia.data.tasks import TASKS
from trapezia.eval.options import SubjectOptions, tracking_samples
from trapezia.eval.probes.options import suits
from trapezia.eval.results import Evaluation
from trapezia.eval.runner import run_job
from trapezia.eval.subject import open_subject
from trapezia.eval.tracking.accuracy import tracking_job
from trapezia.eval.tracking.pairs import pairs_job, turns
from trapezia.eval.tracking.selection import Choice
from trapezia.stopping import StopRequest


@dataclass(frozen=True)
class Tested:
    choice: Choice
    tests: Sequence[Evaluation]  # a seed each
    pairs: Sequence[Evaluation]  # likewise, where the model turns and the task is to count

    @property
    def length(self) -> int:
        return self.choice.config["task.test_length"]

    def by_seed(self, length: int) -> list[float]:
        return [test.summary["scaled_accuracy"][str(length)] for test in self.tests]

    @property
    def by_length(self) -> dict[int, float]:
        """Scaled accuracy, as the mean over the seeds."""
        lengths = self.tests[0].summary["scaled_accuracy"] if self.tests else ()
        return {int(n): mean(self.by_seed(int(n))) for n in lengths}

    @property
    def score(self) -> float | None:
        """None if every rate diverged."""
        return self.by_length.get(self.length)


def put_to_test(choice: Choice, samples: int, options: SubjectOptions, stop: StopRequest) -> Tested:
    """Results are stored with their checkpoints, so asking again looks at nothing new."""
    task, tests, pairs = TASKS[choice.task], [], []
    for candidate in choice.chosen:
        console.log(f"{choice.model} on {choice.task}: {candidate.run.path}, step {candidate.step:,}")
        subject = open_subject(candidate.run.checkpoint(candidate.step).resolve(), options)
        folder = candidate.run.evaluation(candidate.step)
        job = tracking_job(task, "test", tracking_samples(candidate.config["task.test_length"], samples))
        tests.append(run_job(job, subject, folder / job.name, stop, claim="shared"))
        config = subject.model.config
        if suits("pairs", config) and turns(config) and task.name != "arithmetic":
            probe = pairs_job(task, subject)
            pairs.append(run_job(probe, subject, folder / probe.name, stop, claim="shared"))
    return Tested(choice, [*filter(None, tests)], [*filter(None, pairs)])
