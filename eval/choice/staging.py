"""Download a benchmark of clips from the hub and unpack it under HF_HOME, one archive at a time.

An archive is deleted once it is unpacked, so the disk holds the videos once. The copy stays at the commit at
which it was begun.
"""

import shutil
import time
import zipfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data import hub
from trapezia.data.archives import DAMAGE_ERRORS, is_hidden
from trapezia.errors import UserError
from trapezia.eval.choice.benchmarks import BENCHMARKS, Benchmark
from trapezia.eval.downloads import Download, cache_folder
from trapezia.files import Format
from trapezia.lock import lock_folder
from trapezia.stopping import stop_requests

STAGED = Format("trapezia.staged-benchmark", 1)
RECORD = "staged.json"  # the commit, and the size of each file that is still to come
WAIT_SECONDS = 10


def find_on_hub(location: str) -> tuple[Benchmark, str] | None:
    """Return the benchmark and the repository that a location names, unless it is a local path."""
    name = location.removeprefix(hub.DATASET_PREFIX).casefold()
    found = ((each, own) for each in BENCHMARKS for own in each.repositories if own.casefold() == name)
    return None if Path(location).exists() else next(found, None)


def benchmark_downloads(location: str) -> list[Download]:
    """List the download of a location of questions. Local files need none."""
    if (found := find_on_hub(location)) is None:
        return []
    return [Download(f"the benchmark {found[1]}", partial(stage, *found), partial(_is_staged, found[0]))]


def stage(benchmark: Benchmark, repository: str) -> Path:
    """Return the top folder of a benchmark's copy, after downloading whatever it lacks."""
    folder = _locate(benchmark)
    if _is_staged(benchmark):
        return folder
    if hub.is_offline():
        raise UserError(f"{repository} is not staged, and HF_HUB_OFFLINE is set.", hub.FETCH_FIRST)
    with stop_requests() as stop:

        def wait() -> None:  # for another rank or job, which is staging the same files
            stop.check()
            time.sleep(WAIT_SECONDS)

        with lock_folder(folder, wait=wait):
            _download_rest(benchmark, repository, folder, stop.check)
    return folder


def _locate(benchmark: Benchmark) -> Path:
    return cache_folder("benchmarks") / benchmark.name


def _is_staged(benchmark: Benchmark) -> bool:
    record = _locate(benchmark) / RECORD
    return record.is_file() and not STAGED.read(record)["missing"]


def _download_rest(benchmark: Benchmark, repository: str, folder: Path, check: Callable[[], None]) -> None:
    from huggingface_hub import hf_hub_download

    what, page = f"The data set {repository}", f"datasets/{repository}"
    if not (record := folder / RECORD).is_file():
        with hub.explain_errors(what, page):
            STAGED.write(record, _list_files(benchmark, repository))
    state = STAGED.read(record)
    missing = state["missing"]
    # Videos do not compress, so there must be room for them all and for one archive.
    hub.require_room(folder, sum(missing.values()) + max(missing.values(), default=0))
    download = partial(hf_hub_download, repo_type="dataset", revision=state["commit"], local_dir=folder)
    with console.progress(f"staging {benchmark.name}", len(missing)) as progress:
        for name in list(missing):
            check()
            try:
                path = Path(hub.with_retries(partial(download, repository, name), name, check))
            except (OSError, RuntimeError) as error:
                raise hub.explain_error(error, what, page) from error
            if fnmatchcase(name, benchmark.archives):
                _unpack(path, check)
                path.unlink()
            del missing[name]
            STAGED.write(record, state)
            progress.advance()
    shutil.rmtree(folder / ".cache", ignore_errors=True)  # the hub client's notes


def _list_files(benchmark: Benchmark, repository: str) -> dict[str, Any]:
    from huggingface_hub import HfApi

    request = partial(HfApi().dataset_info, repository, files_metadata=True)
    info = hub.with_retries(request, repository, first_contact=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    wanted: dict[str, int] = {}
    for pattern in (benchmark.questions, benchmark.archives):
        if not (found := {name: size for name, size in sizes.items() if fnmatchcase(name, pattern)}):
            raise UserError(
                f"{repository} has no {pattern}, so its layout has changed.",
                "Download it yourself, and name its files with --data and --clips.",
            )
        wanted |= found
    return {"repository": repository, "commit": info.sha, "missing": wanted}


def _unpack(path: Path, check: Callable[[], None]) -> None:
    """Unpack an archive beside itself. `extract` writes no link, and nothing outside that folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if not is_hidden(each.filename)]
            hub.require_room(path.parent, sum(each.file_size for each in members))
            for member in members:
                check()
                archive.extract(member, path.parent)
    except DAMAGE_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # The disk is at fault.
            raise
        path.unlink()
        raise UserError(
            f"{path.name} is damaged ({error}).", "Run the same command to fetch it again."
        ) from error
