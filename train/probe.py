"""The PG-19 probe during training: an ordinary evaluation of a checkpoint that was just saved."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from trapezia.console import log, warn
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import WindowProtocol, book_source, read_books
from trapezia.eval.job import Job
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pg19 import pg19_job
from trapezia.eval.runner import run_job
from trapezia.eval.subject import Subject, place_subject, read_subject
from trapezia.kernels.backends import FUSED
from trapezia.runs import RunFolder
from trapezia.stopping import Stopped, StopRequest
from trapezia.train.config import TrainConfig
from trapezia.train.distributed import DistContext


@dataclass
class Probe:
    """Measures the perplexity of long books on a run's checkpoints, with the ranks sharing the books."""

    job: Job[Any]
    options: SubjectOptions
    run: RunFolder
    dist: DistContext
    reads_ahead: bool
    _reading: dict[int, Future[Subject]] = field(default_factory=dict)

    def read_ahead(self, step: int) -> None:
        """Read and check a checkpoint in a thread, so that the devices do not wait for the disk."""
        if self.reads_ahead:
            reader = ThreadPoolExecutor(1)
            self._reading[step] = reader.submit(read_subject, self.run.checkpoint(step), self.options)
            reader.shutdown(wait=False)

    def is_reading(self) -> bool:
        return not all(subject.done() for subject in self._reading.values())

    def wait_for_reading(self) -> None:
        wait(self._reading.values())

    def measure(self, step: int, stop: StopRequest) -> dict[str, float]:
        """Evaluate a checkpoint, and return its perplexity by length on rank 0.

        A failure is only a warning. `Stopped` is raised on all ranks or on none.
        """
        found, stopped, fault = {}, None, None
        try:
            # Load a second model, since the ranks run unequal numbers of batches, which ZeRO 3 cannot.
            read = self._reading.pop(step, None)
            subject = read.result() if read else read_subject(self.run.checkpoint(step), self.options)
            subject = place_subject(subject, self.options)
            if result := run_job(self.job, subject, self.run.evaluation(step) / self.job.name, stop):
                found = result.summary["perplexity"]
                log(
                    f"Probe at step {step:,}: "
                    + ", ".join(f"{value:.2f} at {at}" for at, value in found.items())
                )
        except Stopped as error:
            stopped = error
        except Exception as error:  # The run goes on, and the checkpoint can be probed later.
            fault = f"{type(error).__name__}: {error}"
        for error_elsewhere in filter(None, self.dist.all_gather(stopped)):
            raise error_elsewhere
        if fault := next(filter(None, self.dist.all_gather(fault)), None):
            warn(f"The probe of step {step:,} failed, so its checkpoint is kept for another try: {fault}")
        return found


def open_probe(config: TrainConfig, tokenizer: Tokenizer, dist: DistContext) -> Probe:
    """Read the books and set the probe up, so that a mistake shows before training."""
    probe = config.probe
    try:
        protocol = WindowProtocol("probe", probe.lengths, books=probe.books)
        job = pg19_job(read_books(book_source([str(probe.data)]), tokenizer), protocol, config.batch.micro)
    except UserError as error:
        raise UserError(f"probe: {error}") from error
    # mamba-ssm's kernels carry no state, and ours have not yet been tried with one on this GPU.
    backend = "auto" if dist.device.type == "cuda" and config.backend in FUSED else config.backend
    # The checkpoints are this run's own, and resuming has checked the mixer's code.
    options = SubjectOptions(
        backend=backend,
        device=str(dist.device),
        precision=config.precision,
        trust_code=True,
        allow_edited_mixer=True,
    )
    # Building a mixer in a thread would draw from the generator that its dropout is using.
    return Probe(job, options, config.run_folder, dist, reads_ahead=config.model.mixer_spec.deterministic)
