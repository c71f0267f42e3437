"""Measure a job's items on every rank, and gather them into a result.

Batches are dealt to the ranks in turn. No rank waits for another: once the first has done its share
it measures whatever is still missing, from the far end, and writes the result. So a rank that is slow,
dead or left without items costs time at worst, and no collective or time-out is needed.
"""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from trapezia import console
from trapezia.errors import UserError
from trapezia.eval import results
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Item, Job
from trapezia.eval.measures import measures_to_json
from trapezia.eval.results import Evaluation, Record, Settings
from trapezia.eval.subject import Subject
from trapezia.eval.user_code import code_fingerprint
from trapezia.files import atomic_file, glob_paths
from trapezia.ranks import current_ranks
from trapezia.stopping import StopRequest

JOURNALS_FOLDER = "unfinished"

# What a job may do with the folder that it is given, if that is taken:
#   named      replace the result there, which is set aside
#   shared     replace only the same variant, and otherwise go beside it
#   protected  replace nothing, and refuse
#   reserved   go beside it, even while it is empty
Claim = Literal["named", "shared", "protected", "reserved"]


class Journal:
    """The records of an unfinished evaluation, which all its ranks and attempts share.

    Each process appends to a file of its own, so nothing is locked, and a line that a kill cut short is
    never continued. A line that does not parse is skipped, and its item is measured again.
    """

    def __init__(self, folder: Path, key: str, rank: int) -> None:
        self.records: dict[str, Record] = {}
        self._folder = folder / JOURNALS_FOLDER / key
        self._own = self._folder / f"rank-{rank}-{secrets.token_hex(4)}.jsonl"
        self._bytes_read: dict[Path, int] = {}

    def refresh(self) -> None:
        """Read what the other processes have written since the last call."""
        with suppress(OSError):  # The first rank removes the files once the result is written.
            for path in glob_paths("*.jsonl", self._folder):
                if path != self._own:
                    self._read_new_lines(path)

    def append(self, records: Iterable[Record]) -> None:
        lines = [json.dumps(record) + "\n" for record in records]
        self._folder.mkdir(parents=True, exist_ok=True)
        # Network file systems promise to show other nodes a file's contents only once it is closed.
        with self._own.open("a", encoding="ascii") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        self._add_lines(lines)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):  # Other settings have unfinished work here.
            self._folder.parent.rmdir()

    def _read_new_lines(self, path: Path) -> None:
        offset = self._bytes_read.get(path, 0)
        with path.open("rb") as file:
            file.seek(offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read[path] = offset + len(whole_lines) + len(newline)
        self._add_lines(whole_lines.splitlines())

    def _add_lines(self, lines: Iterable[str | bytes]) -> None:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                self.records.setdefault(record["item"], record)


def run_job(
    job: Job[Item],
    subject: Subject,
    folder: Path,
    stop: StopRequest | None = None,
    *,
    claim: Claim = "named",
    evaluator: Evaluator[Any] | None = None,
) -> Evaluation | None:
    """Finish the job in `folder`, from wherever it stands. Ranks other than the first return None.

    If `evaluator` is given, its title and measures are stored with the result, for reports to read.
    """
    settings = _gather_settings(job, subject)
    if not job.batches:
        raise UserError(f"{job.data['source']} gives {job.evaluator} nothing to evaluate.")
    ranks, destination = current_ranks(), _choose_destination(folder, settings, claim)
    journal = Journal(folder, settings.key, ranks.rank)
    if not ranks.is_first:
        _measure_share(job, subject, folder, settings, journal, stop)
        return None

    if (present := results.read_settings(destination)) and present.key == settings.key:
        console.log(f"{destination} is already finished.")
        journal.remove()
        return results.read_result(destination)
    _check_writable(folder)
    for place in (folder, destination):  # A result with these settings may have been set aside.
        if results.is_finished(earlier := place / results.EARLIER_FOLDER / settings.key):
            journal.records |= {record["item"]: record for record in results.read_result(earlier).records}
    records = _measure_all(job, subject, journal, stop)
    # Chosen again, since another evaluation may have finished meanwhile.
    evaluation = _publish(job, settings, records, _choose_destination(folder, settings, claim), evaluator)
    journal.remove()
    with suppress(OSError):
        folder.rmdir()  # if it held only the journal
    return evaluation


def _choose_destination(folder: Path, settings: Settings, claim: Claim) -> Path:
    if claim == "named":
        return folder
    present, beside = results.read_settings(folder), results.variant_folder(folder, settings)
    if present and present.key == settings.key:
        return folder
    if claim == "protected":
        if present:
            raise UserError(
                f"{folder} holds a study's result, on other data or settings. Leave out --name and --out, "
                "or name another folder."
            )
        return folder
    is_taken = present.variant != settings.variant if present else results.is_finished(beside)
    return beside if is_taken or claim == "reserved" else folder


def _gather_settings(job: Job[Item], subject: Subject) -> Settings:
    return Settings(
        evaluator=job.evaluator,
        protocol=json.loads(json.dumps(job.protocol)),
        data=job.data,
        tokenizer=subject.tokenizer.fingerprint,
        precision=subject.precision,
        backend=subject.backend,
        model=subject.provenance,
        intervention=subject.intervention_text,
        intervention_code=code_fingerprint(subject.intervention_text or ""),
        limit=job.limit,
    )


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written: {error.strerror}. Name another folder with --out."
        ) from error


def _measure_all(
    job: Job[Item], subject: Subject, journal: Journal, stop: StopRequest | None
) -> list[Record]:
    """Measure the first rank's share, and then whatever the others have not. Return every record."""
    world_size = current_ranks().world_size
    names = [name for batch in job.batches for name in batch]
    if len(set(names)) != len(names):
        raise ValueError(f"The items of {job.evaluator} do not have unique names.")
    others = [batch for index, batch in enumerate(job.batches) if index % world_size]
    journal.refresh()
    if journal.records:
        console.log(f"Continuing from {len(journal.records):,} of {len(names):,} items.")
    with console.progress(job.evaluator, len(names), len(journal.records)) as progress:
        for batch in [*job.batches[::world_size], *reversed(others)]:
            if batch.keys() <= journal.records.keys():
                continue
            journal.append(_measure_batch(job, subject, batch, journal, stop))
            journal.refresh()
            progress.advance(len(journal.records) - progress.done)
    return [journal.records[name] for name in names]


def _measure_share(
    job: Job[Item],
    subject: Subject,
    folder: Path,
    settings: Settings,
    journal: Journal,
    stop: StopRequest | None,
) -> None:
    """Measure this rank's share, unless the first rank gets there first."""
    ranks = current_ranks()
    for batch in job.batches[ranks.rank :: ranks.world_size]:
        if batch.keys() <= journal.records.keys():
            continue
        if results.has_result(folder, settings):
            break
        journal.refresh()
        records = _measure_batch(job, subject, batch, journal, stop)
        try:
            journal.append(records)
        except OSError:
            if not results.has_result(folder, settings):
                raise
    if results.has_result(folder, settings):
        journal.remove()


def _measure_batch(
    job: Job[Item], subject: Subject, batch: Mapping[str, Item], journal: Journal, stop: StopRequest | None
) -> list[Record]:
    """Measure those items of the batch that the journal lacks."""
    names = [name for name in batch if name not in journal.records]
    if not names:
        return []
    if stop is not None:
        stop.check()
    try:
        with subject.computing():
            measured = job.measure(subject, [batch[name] for name in names])
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The device ran out of memory on a batch of {len(names)}. "
            "Run the command with a smaller --batch_size; finished items are kept."
        ) from error
    records = [{"item": name, **record} for name, record in zip(names, measured, strict=True)]
    for record in records:
        try:
            json.dumps(record, allow_nan=False)
        except ValueError as error:
            raise subject.not_finite(f"item {record['item']}") from error
    return records


def _publish(
    job: Job[Item], settings: Settings, records: list[Record], folder: Path, evaluator: Evaluator[Any] | None
) -> Evaluation:
    """Summarise the records and write the result. One with other settings in the folder is set aside."""
    with tempfile.TemporaryDirectory() as scratch:
        summary = job.summarise(records, Path(scratch))
        files = {
            str(path.relative_to(scratch)): path.read_bytes()
            for path in sorted(Path(scratch).rglob("*"))
            if path.is_file()
        }
    caveats = []
    if settings.intervention:
        caveats.append(f"Under the intervention {settings.intervention}.")
    if settings.limit is not None:
        caveats.append(f"Cut short by --limit {settings.limit}: not the full protocol.")
    evaluation = Evaluation(
        **vars(settings),
        summary=json.loads(json.dumps({**summary.data, "limit": settings.limit})),
        records=records,
        folder=folder,
        tables=[replace(table, note="\n".join([table.note, *caveats]).strip()) for table in summary.tables],
        figures=list(summary.figures),
        files=[name for name in files if name not in summary.figures],
    )
    if evaluator is not None:
        measures = measures_to_json(evaluator.measures(evaluation))
        evaluation = replace(evaluation, title=evaluator.get_title(evaluation), measures=measures)
    if results.is_finished(folder) and (present := results.read_result(folder)).key != settings.key:
        console.warn(
            f"{folder} held a result with other settings, which is now {results.set_aside(present)}."
        )
    for name, content in files.items():
        with atomic_file(folder / name) as draft:
            draft.write_bytes(content)
    results.write_result(evaluation)
    return evaluation
