"""Download a task's data ahead of time, and tell without a network that it is there."""

from pathlib import Path
from urllib.parse import quote

from trapezia.errors import UserError, is_transient
from trapezia.eval.cache import cache_folder
from trapezia.files import Format

STAGED = Format("trapezia.staged-task", 1)


def stage_task(name: str, include_path: Path | None) -> None:
    """Loading a task leaves its data in the cache of `datasets`, where an offline load finds it."""
    from trapezia.eval.harness.suite import load_suite

    tasks = load_suite([name], include_path=include_path).tasks.values()
    splits = [split for task in tasks for split in task.dataset.values()]
    files = {file["filename"] for split in splits for file in getattr(split, "cache_files", ())}
    STAGED.write(_note(name), {"files": sorted(files)})


def task_is_staged(name: str) -> bool:
    try:
        return all(Path(file).is_file() for file in STAGED.read(_note(name))["files"])
    except UserError as error:
        if is_transient(error):
            raise
        return False


def _note(name: str) -> Path:
    return cache_folder("tasks") / f"{quote(name, safe='')}.json"
