"""A whole preparation, or one part of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trapezia import console
from trapezia.data.dataset import is_prepared
from trapezia.data.identity import find_source_change, read_identity
from trapezia.data.manifest import MANIFEST, WORK, Manifest, write_manifest
from trapezia.data.media.documents import list_quietly
from trapezia.data.preparation.adoption import adopt
from trapezia.data.preparation.filling import Filler
from trapezia.data.preparation.joining import read_join
from trapezia.data.preparation.media_plan import have_media_changed
from trapezia.data.preparation.plan import ShardPlan, plan_groups, remove_leftovers
from trapezia.data.preparation.progress import read_progress
from trapezia.data.preparation.request import Request, difference, files_fingerprint, manifest_of
from trapezia.data.preparation.text import fill_part, finish_text
from trapezia.data.preparation.workers import usable_cores
from trapezia.data.sampler import open_set
from trapezia.data.sources import flatten_groups, is_local
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError, is_transient
from trapezia.lock import lock_folder
from trapezia.stopping import StopRequest, stop_requests

if TYPE_CHECKING:
    from trapezia.data.preparation.media import MediaPreparation


def prepare(request: Request, out: Path, workers: int | None = None) -> Manifest:
    """Do whatever no part has done, and write the manifest."""
    with stop_requests() as stop:
        tokenizer = request.load_tokenizer()
        _check_same(request, tokenizer, out, stop)
        if not is_prepared(out):
            _finish(request, tokenizer, out, workers or usable_cores(), stop)
    remove_leftovers(out)
    return open_set(out).manifest


def prepare_part(request: Request, out: Path, index: int, count: int, workers: int | None = None) -> int:
    """Tokenise every `count`-th shard, up to this part's share of any budget. Gives the tokens it holds."""
    with stop_requests() as stop:
        tokenizer = request.load_tokenizer()
        _check_same(request, tokenizer, out, stop)
        if is_prepared(out) or read_join(out):
            return 0
        _check_room_for(tokenizer, out)
        cores = workers or usable_cores()
        shards: Sequence[ShardPlan] = []
        if request.media:
            media = _plan_media(request, tokenizer, out, stop)
            shards = media.shards[index::count]
            media.fill(media.shards[index::count], cores)
        else:
            groups = plan_groups(request, tokenizer, out)
            if not request.adopt:  # Adoption reads at the disk's speed, and is left to the join.
                shards = fill_part(Filler(request, tokenizer, cores, stop), groups, out, index, count)
    return sum(read_progress(shard).tokens for shard in shards)


def _finish(request: Request, tokenizer: Tokenizer, out: Path, cores: int, stop: StopRequest) -> None:
    _check_room_for(tokenizer, out)
    if request.media:
        _plan_media(request, tokenizer, out, stop).finish(cores)
        return
    groups = plan_groups(request, tokenizer, out)
    with lock_folder(out / WORK):
        if request.adopt:
            contents = adopt(request, tokenizer, groups, out, stop)
        else:
            contents = finish_text(Filler(request, tokenizer, cores, stop), groups, out)
        tokenizer.save(out)
        write_manifest(out, manifest_of(request, tokenizer, flatten_groups(groups), contents))


def _plan_media(request: Request, tokenizer: Tokenizer, out: Path, stop: StopRequest) -> "MediaPreparation":
    from trapezia.data.preparation.media import plan_media  # Text needs no torch.

    return plan_media(request, tokenizer, out, stop)


def _check_room_for(tokenizer: Tokenizer, out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"--out is {out}, which is a file. Name a folder.")
    path = out / tokenizer.vocabulary.file_name
    if path.exists() and path.read_bytes() != tokenizer.content:
        raise UserError(f"{path} is another tokenizer, and would be overwritten. Use another --out.")


def _check_same(request: Request, tokenizer: Tokenizer, out: Path, stop: StopRequest) -> None:
    """Once the join has begun to rewrite the shards, the settings and the sources are fixed."""
    if is_prepared(out):
        settings, state = open_set(out).manifest.settings, "already prepared"
    elif join := read_join(out):
        settings, state = join.settings, "partly joined"
    else:
        return
    change = difference(settings, request.settings(tokenizer))
    if change is None and (identity := read_identity(out)) is not None:
        change = find_source_change(identity, request.source, request.media is not None, stop.check)
    elif change is None and is_local(request.source):
        change = _change_of_sizes(request, out, stop)
    if change:
        raise UserError(f"{out} is {state}, and {change}. Use another --out, or delete it.")


def _change_of_sizes(request: Request, out: Path, stop: StopRequest) -> str | None:
    """A set from trapezia 0.2 or earlier knows its sources only by their names and sizes."""
    manifest, written = open_set(out).manifest, (out / MANIFEST).stat().st_mtime_ns
    try:
        files = list_quietly(request.source)
    except UserError as error:
        if is_transient(error):
            raise
        return None  # The text may be deleted once it is tokenised.
    if not manifest.files_fingerprint.startswith(files_fingerprint(files)) or (
        request.media and have_media_changed(request.source, files, manifest, stop)
    ):
        return f"the files of {' '.join(request.source.locations)} have changed since"
    if touched := next((file for file in files if file.modified > written), None):
        console.warn(
            f"{touched.name} was saved after {out} was prepared. If its text changed, use a new --out."
        )
    return None
