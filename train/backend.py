"""Choose one scan backend for all the ranks of a run, and for all the runs of a study.

`auto` times the candidates, so two runs could choose differently and then round differently. The first run of
a study therefore stores its choice in the study's folder, and the others take it. It chooses among the
backends that suit every run, for which the study lists what each of its runs asks of the scan.
"""

import os
import shutil
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.console import log, warn
from trapezia.errors import MachineFault, UserError
from trapezia.files import Format, draft_path, publish
from trapezia.kernels.backends import FUSED
from trapezia.kernels.triton.limits import find_device_assembler
from trapezia.models.backend import (
    CANDIDATES,
    DTYPES,
    check_named_backend,
    explain_unfit,
    pick_fastest,
    try_candidates,
    try_named_backend,
)
from trapezia.models.config import ModelConfig
from trapezia.models.trial import LONG, SHORT, Workload
from trapezia.train.config import Backend, TrainConfig, resolve_precision
from trapezia.train.distributed import DistContext
from trapezia.train.schedule import split_batch

STUDY_VARIABLE = "TRAPEZIA_STUDY"  # the folder of the study that started this run
WORKLOADS = Format("trapezia.workloads", 1)
CHOICE = Format("trapezia.backend", 1)


def agree_on_backend(config: TrainConfig, dist: DistContext, *, media: bool = False) -> Backend:
    """Return one backend for all ranks, which has passed a trial on each of their devices."""
    workload, host = describe_workload(config, dist, media=media), socket.gethostname()
    if (
        config.backend in ("auto", *FUSED)
        and (assembler := find_device_assembler(dist.device))
        and assembler.problem
    ):
        warn(assembler.problem)
    if config.backend != "auto":
        with dist.sync_errors():
            check_named_backend(config.backend, workload)
            if config.backend in FUSED and (fault := try_named_backend(config.backend, workload)):
                raise MachineFault(f"The {config.backend} backend failed its trial on {host}: {fault}.")
        return config.backend
    with dist.sync_errors():
        verdicts = try_candidates(workload)
    by_rank, hosts = dist.all_gather(verdicts), dist.all_gather(host)
    chosen = pick_fastest(by_rank, "training")
    if dist.device.type == "cuda" and chosen not in FUSED:
        faults = [sum(verdict.fault is not None for verdict in found.values()) for found in by_rank]
        worst_host = hosts[faults.index(max(faults))]
        raise MachineFault(
            f"No fused scan works on a GPU of {worst_host}, and training without one is many times slower.",
            "`trapezia doctor` there says why; --backend chunked trains all the same.",
        )
    return chosen


def describe_workload(config: TrainConfig, dist: DistContext, *, media: bool = False) -> Workload:
    """Describe what one micro-batch of a resolved config asks of the scan."""
    micro, _ = split_batch(config.batch, dist.ranks.world_size)
    return Workload(
        config.model,
        dist.device,
        DTYPES[config.precision],
        batch=micro,
        length=config.context,
        resets=media or config.data.reset_documents or config.task.name is not None,
        carried_state=config.data.carry_state,
        checkpointing=config.activation_checkpointing,
        checked_length=LONG if config.context > SHORT else SHORT,
    )


def agree_within_study(config: TrainConfig, dist: DistContext, *, media: bool = False) -> Backend:
    """Choose as `agree_on_backend` does, but within a study decide `auto` once for each kind of device."""
    if config.backend != "auto" or not os.environ.get(STUDY_VARIABLE):
        return agree_on_backend(config, dist, media=media)
    study, device_type = Path(os.environ[STUDY_VARIABLE]), dist.device.type
    workload = describe_workload(config, dist, media=media)
    own, shared = None, dist.on_rank0(lambda: _read_choice(study, device_type))
    if shared is None:
        workloads = dist.on_rank0(lambda: _read_workloads(study, workload))
        own = _choose_for_study(config, dist, workloads, media=media)
        if own not in CANDIDATES.get(device_type, ()):
            return own  # A slow fallback is not imposed on the other runs.
        shared = dist.on_rank0(partial(store_choice, study, device_type, own))
    if shared == own:
        return own
    if reason := explain_unfit(shared, workload):
        warn(f"The study's other runs use the {shared} backend, and this one cannot: {reason}.")
        return own or agree_on_backend(config, dist, media=media)
    folder = _choice_path(study, device_type).parent
    log(
        f"Scan backend for training: {shared}, as for the study's other runs. Delete {folder} to choose anew."
    )
    return agree_on_backend(replace(config, backend=shared), dist, media=media)


def list_workloads(study: Path, configs: Iterable[TrainConfig]) -> None:
    """Store, in the study's folder, what each distinct run whose backend is `auto` asks of the scan."""
    entries: list[dict[str, Any]] = []
    for config in configs:
        entry = {
            "model": asdict(config.model),
            "precision": config.precision,
            "resets": config.data.reset_documents or config.task.name is not None or config.model.takes_media,
            "checkpointing": config.activation_checkpointing,
            **({"carried_state": True} if config.data.carry_state else {}),
        }
        if config.backend == "auto" and entry not in entries:
            entries.append(entry)
    WORKLOADS.write(_workloads_path(study), {"workloads": entries})


def store_choice(study: Path, device_type: str, backend: str) -> str:
    """Store a backend as the study's choice, unless another run was first. Return the choice that holds."""
    path = _choice_path(study, device_type)
    draft = draft_path(path.parent)
    CHOICE.write(draft / path.name, {"backend": backend})
    try:
        publish(draft, path.parent)  # Renaming a folder fails if the target already holds a file.
    except OSError:
        if not path.is_file():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return str(CHOICE.read(path)["backend"])


def _choose_for_study(
    config: TrainConfig, dist: DistContext, workloads: list[Workload], *, media: bool
) -> Backend:
    """Choose the fastest backend for this run, unless only a slower one suits all the workloads."""
    best = agree_on_backend(config, dist, media=media)
    candidates = CANDIDATES.get(dist.device.type, ())
    suit_all = [name for name in candidates if not any(explain_unfit(name, each) for each in workloads)]
    if best in suit_all or best not in candidates:
        return best
    for name in suit_all:
        with suppress(UserError):  # The trial has just reported that it is missing or wrong here.
            backend = agree_on_backend(replace(config, backend=name), dist, media=media)
            log(f"Taking the {name} backend instead, since not every run of the study can use {best}.")
            return backend
    return best


def _read_workloads(study: Path, own: Workload) -> list[Workload]:
    """Return this run's workload, and those of the study's other runs on the same device."""
    path, workloads = _workloads_path(study), [own]
    for entry in WORKLOADS.read(path)["workloads"] if path.is_file() else ():
        workloads.append(
            replace(
                own,
                config=ModelConfig(**entry["model"]),
                dtype=DTYPES[resolve_precision(entry["precision"], own.device.type)],
                resets=entry["resets"],
                carried_state=entry.get("carried_state", False),
                checkpointing=entry["checkpointing"],
            )
        )
    return workloads


def _read_choice(study: Path, device_type: str) -> str | None:
    path = _choice_path(study, device_type)
    return str(CHOICE.read(path)["backend"]) if path.is_file() else None


def _choice_path(study: Path, device_type: str) -> Path:
    return study / "backend" / device_type / "choice.json"


def _workloads_path(study: Path) -> Path:
    return study / "backend" / "workloads.json"
