"""A whole preparation, or one part of it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from trapezia import console
from trapezia.data.dataset import is_prepared
from trapezia.data.manifest import MANIFEST, WORK, Manifest, token_type, write_manifest
from trapezia.data.media.documents import list_quietly
from trapezia.data.preparation.adoption import adopt
from trapezia.data.preparation.filling import Filler
from trapezia.data.preparation.joining import join, ready_stream
from trapezia.data.preparation.media_plan import have_media_changed
from trapezia.data.preparation.plan import ShardPlan, allow_changes, plan_files, plan_shards, remove_leftovers
from trapezia.data.preparation.progress import read_progress
from trapezia.data.preparation.request import Contents, Request, difference, files_fingerprint, manifest_of
from trapezia.data.preparation.splits import ends_around, split_sizes
from trapezia.data.preparation.workers import usable_cores
from trapezia.data.sampler import open_set
from trapezia.data.sources import is_local, list_files
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.lock import LOCK_NAME, locked
from trapezia.stopping import StopRequest, stop_requests

if TYPE_CHECKING:
    from trapezia.data.preparation.media import MediaPreparation

PART_MARGIN = 1.05


def prepare(request: Request, out: Path, workers: int | None = None) -> Manifest:
    """Do whatever no part has done, and write the manifest."""
    with stop_requests() as stop:
        tokenizer = request.load_tokenizer()
        if is_prepared(out):
            _check_finished(request, tokenizer, out, stop)
        elif request.media:
            _plan_media(request, tokenizer, out, stop).finish(workers or usable_cores())
        else:
            _finish(Filler(request, tokenizer, workers or usable_cores(), stop), out)
    remove_leftovers(out)
    return open_set(out).manifest


def prepare_part(request: Request, out: Path, index: int, count: int, workers: int | None = None) -> int:
    """Tokenise every `count`-th shard, up to this part's share of any budget. Gives the tokens it holds."""
    with stop_requests() as stop:
        tokenizer = request.load_tokenizer()
        if is_prepared(out):
            _check_finished(request, tokenizer, out, stop)
            return 0
        shards: Sequence[ShardPlan]
        if request.media:
            media = _plan_media(request, tokenizer, out, stop)
            shards = media.shards[index::count]
            media.fill(media.shards[index::count], workers or usable_cores())
        else:
            shards = _fill_part(
                Filler(request, tokenizer, workers or usable_cores(), stop), out, index, count
            )
    _part_mark(out, index, count).touch()
    return sum(read_progress(shard).tokens for shard in shards)


def is_part_finished(out: Path, index: int, count: int) -> bool:
    return is_prepared(out) or _part_mark(out, index, count).exists()


def _part_mark(out: Path, index: int, count: int) -> Path:
    return out / WORK / f"part-{index}-of-{count}.done"


def _plan_media(request: Request, tokenizer: Tokenizer, out: Path, stop: StopRequest) -> "MediaPreparation":
    from trapezia.data.preparation.media import plan_media  # Text needs no torch.

    _check_room_for(tokenizer, out)
    return plan_media(request, tokenizer, out, stop)


def _fill_part(filler: Filler, out: Path, index: int, count: int) -> list[ShardPlan]:
    request, tokenizer = filler.request, filler.tokenizer
    _check_room_for(tokenizer, out)
    files = plan_files(request, tokenizer, out)
    # Adoption reads at the disk's speed, and is left to the join.
    every_shard = [] if request.adopt else plan_shards(files, request.token_settings(tokenizer), out)
    shards, share = every_shard[index::count], math.inf
    if request.budget is not None:
        share = math.ceil(request.budget / count * PART_MARGIN)
        # Staging stops where the budget does, and a part's turn may come after that.
        shards = list(takewhile(lambda shard: all(file.is_at_hand() for file in shard.files), shards))
    filler.check_disk(every_shard, share * count)  # The parts fill one disk, margins included.
    filler.fill(shards, share)
    return shards


def _finish(filler: Filler, out: Path) -> None:
    request, tokenizer = filler.request, filler.tokenizer
    _check_room_for(tokenizer, out)
    files = plan_files(request, tokenizer, out)
    with locked(out / WORK):
        if request.adopt:
            contents = adopt(request, tokenizer, files, out, filler.stop)
        else:
            contents = _fill_and_join(filler, plan_shards(files, request.token_settings(tokenizer), out))
        tokenizer.save(out)
        write_manifest(out, manifest_of(request, tokenizer, files, contents))


def _fill_and_join(filler: Filler, shards: Sequence[ShardPlan]) -> Contents:
    request, out = filler.request, shards[0].out
    filler.check_disk(shards, request.budget or math.inf)
    filler.fill(shards, request.budget or math.inf)
    if request.max_tokens is not None:
        # Validation runs on to the end of a document, and the budget for training starts there.
        goal = request.validation_goal(request.max_tokens)
        stream = ready_stream(shards)
        while (end := ends_around(stream.document_ends(), goal)[1]) is None and not stream.is_whole:
            filler.fill(shards, 2 * stream.tokens)
            stream = ready_stream(shards)
        filler.fill(shards, (end or 0) + request.max_tokens)
    with ExitStack() as locks:
        for lock in (out / WORK).glob(f"*/{LOCK_NAME}"):  # refuses while a part is still at work
            locks.enter_context(locked(lock.parent))
        stream = ready_stream(shards)
        if not stream.tokens:
            allow_changes(out)
            raise UserError(
                f"{' '.join(request.source.locations)} holds no text: it is empty, blank or broken."
            )
        validation, tokens = split_sizes(request, stream.document_ends(), stream.tokens)
        limit = validation + (request.max_tokens or math.inf)
        contents = join(stream, token_type(filler.tokenizer.vocab_size), validation, tokens, limit)
    for surplus in set(out.glob("tokens-*.bin")) - {out / shard.path for shard in contents["shards"]}:
        surplus.unlink()
    return contents


def _check_room_for(tokenizer: Tokenizer, out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"--out is {out}, which is a file. Name a folder.")
    path = out / tokenizer.vocabulary.file_name
    if path.exists() and path.read_bytes() != tokenizer.content:
        raise UserError(f"{path} is another tokenizer, and would be overwritten. Use another --out.")


def _check_finished(request: Request, tokenizer: Tokenizer, out: Path, stop: StopRequest) -> None:
    manifest = open_set(out).manifest
    change = difference(manifest.settings, request.settings(tokenizer))
    if change is None and is_local(request.source):
        try:
            files = list_quietly(request.source) if request.media else list_files(request.source)
        except UserError:
            return  # The text may be deleted once it is tokenised.
        written = (out / MANIFEST).stat().st_mtime_ns
        if not manifest.files_fingerprint.startswith(files_fingerprint(files)) or (
            request.media and have_media_changed(request.source, files, manifest, stop)
        ):
            change = f"the files of {' '.join(request.source.locations)} have changed since"
        elif touched := next((file for file in files if file.modified > written), None):
            console.warn(
                f"{touched.name} was saved after {out} was prepared. If its text changed, use a new --out."
            )
    if change:
        raise UserError(f"{out} is already prepared, and {change}. Use another --out, or delete it.")
