"""One scan back end for all the runs of a study, although `auto` goes by a clock.

The first run to choose stores its choice in the study's folder, and the others take it. It chooses among
the back ends that suit every run, so the study lists what each asks of the scan.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from trapezia.console import log, warn
from trapezia.errors import UserError
from trapezia.files import Format, draft_path, publish
from trapezia.models.backend import CANDIDATES, DTYPES
from trapezia.models.backend import explain_unfit as unfit
from trapezia.models.config import ModelConfig
from trapezia.models.trial import Workload
from trapezia.train import hardware
from trapezia.train.config import Backend, TrainConfig
from trapezia.train.team import Team

STUDY_VARIABLE = "TRAPEZIA_STUDY"
WORKLOADS = Format("trapezia.workloads", 1)
CHOICE = Format("trapezia.backend", 1)


def agree_within_study(config: TrainConfig, team: Team, *, media: bool = False) -> Backend:
    """As `hardware.agree_on_backend`, but in a study `auto` is decided once for each kind of device."""
    study, device = os.environ.get(STUDY_VARIABLE), team.device.type
    if config.backend != "auto" or not study:
        return hardware.agree_on_backend(config, team, media=media)
    own, folder = hardware.training_workload(config, team, media=media), Path(study)
    chosen, shared = None, team.first(lambda: _read_choice(folder, device))
    if shared is None:
        chosen = _choose(config, team, team.first(lambda: _read_workloads(folder, own)), media=media)
        if chosen not in CANDIDATES.get(device, ()):
            return chosen  # A slow fallback is this run's alone.
        shared = team.first(partial(store_choice, folder, device, chosen))
    if shared == chosen:
        return chosen
    if reason := unfit(shared, own):
        warn(f"The study's other runs use the {shared} back end, and this one cannot: {reason}.")
        return chosen or hardware.agree_on_backend(config, team, media=media)
    place = _choice_file(folder, device).parent
    log(
        f"Scan back end for training: {shared}, as for the study's other runs. Delete {place} to choose anew."
    )
    return hardware.agree_on_backend(replace(config, backend=cast(Backend, shared)), team, media=media)


def list_workloads(study: Path, configs: Iterable[TrainConfig]) -> None:
    """Store what each distinct run that leaves its back end open asks of the scan."""
    listed: list[dict[str, Any]] = []
    for config in configs:
        entry = {
            "model": asdict(config.model),
            "precision": config.precision,
            "resets": config.data.reset_documents or config.task.name is not None or config.model.takes_media,
            "checkpointing": config.activation_checkpointing,
        }
        if config.backend == "auto" and entry not in listed:
            listed.append(entry)
    WORKLOADS.write(_workloads_file(study), {"workloads": listed})


def store_choice(study: Path, device: str, backend: str) -> str:
    """Returns the study's choice, which is another run's if that came first."""
    path = _choice_file(study, device)
    draft = draft_path(path.parent)
    CHOICE.write(draft / path.name, {"backend": backend})
    try:
        publish(draft, path.parent)  # A folder cannot be renamed onto one that holds a file.
    except OSError:
        if not path.is_file():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return str(CHOICE.read(path)["backend"])


def _choose(config: TrainConfig, team: Team, others: list[Workload], *, media: bool) -> Backend:
    """The fastest for this run, unless only a slower one suits them all."""
    fastest = hardware.agree_on_backend(config, team, media=media)
    names = CANDIDATES.get(team.device.type, ())
    common = [name for name in names if not any(unfit(name, other) for other in others)]
    if fastest in common or fastest not in names:
        return fastest
    for name in common:
        with suppress(UserError):  # It is missing or unsound here, as the trial has just said.
            backend = hardware.agree_on_backend(
                replace(config, backend=cast(Backend, name)), team, media=media
            )
            log(f"Taking the {name} back end instead, since not every run of the study can use {fastest}.")
            return backend
    return fastest


def _read_workloads(study: Path, own: Workload) -> list[Workload]:
    """This run's and the others', on this device."""
    path, workloads = _workloads_file(study), [own]
    for entry in WORKLOADS.read(path)["workloads"] if path.is_file() else ():
        model: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in entry["model"].items()
        }
        dtype = DTYPES[hardware.choose_precision(entry["precision"], own.device)]
        needs = {"resets": entry["resets"], "checkpointing": entry["checkpointing"]}
        workloads.append(replace(own, config=ModelConfig(**model), dtype=dtype, **needs))
    return workloads


def _read_choice(study: Path, device: str) -> str | None:
    path = _choice_file(study, device)
    return str(CHOICE.read(path)["backend"]) if path.is_file() else None


def _choice_file(study: Path, device: str) -> Path:
    return study / "backend" / device / "choice.json"


def _workloads_file(study: Path) -> Path:
    return study / "backend" / "workloads.json"
