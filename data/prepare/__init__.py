"""Turn sources into a prepared data set.

    from trapezia.data.prepare import prepare
    from trapezia.data.prepare.request import Request
    from trapezia.data.sources import Source

    manifest = prepare(Request(Source(("books/",)), tokenizer="books.model"), "sets/books")

Every kind of set goes through `pipeline.run_pipeline`, with an encoder of its own: `text`, `media`,
`adoption` for files of token ids, and `compression` for a media set at a smaller budget. The bytes that come
out do not depend on the number of workers or parts, or on any interruption.
"""

from dataclasses import replace
from pathlib import Path

from trapezia import console
from trapezia.data.identity import find_source_change, read_identity
from trapezia.data.manifest import MANIFEST, Manifest, is_prepared
from trapezia.data.media.documents import lists_media
from trapezia.data.media.recipe import MediaRecipe, pin_encoders
from trapezia.data.prepare.adoption import AdoptionEncoder
from trapezia.data.prepare.pipeline import (
    SourceEncoder,
    count_usable_cores,
    remove_leftovers,
    run_part,
    run_pipeline,
)
from trapezia.data.prepare.request import (
    Request,
    describe_difference,
    fingerprint_files,
    was_begun_with_media,
)
from trapezia.data.prepare.shards import read_join
from trapezia.data.prepare.text import TextEncoder
from trapezia.data.sampler import open_set
from trapezia.data.sources import is_local, list_quietly, make_absolute, stage
from trapezia.errors import UserError, is_transient
from trapezia.stopping import StopRequest, stop_requests


def prepare(request: Request, out: str | Path, workers: int | None = None) -> Manifest:
    """Prepare a data set in the folder `out`, on `workers` cores or all of them, and return its manifest.

    The same call continues an unfinished preparation, and does whatever no `prepare_part` has done. It leaves
    a finished set as it is, but refuses one that was made with other settings or from other sources.

    Worker processes import the main module again, so a script must call this under
    `if __name__ == "__main__":`. A notebook needs nothing.
    """
    with stop_requests() as stop:
        encoder = _make_encoder(request, out, workers, stop)
        _check_unchanged(encoder)
        if not is_prepared(encoder.out):
            run_pipeline(encoder)
    remove_leftovers(encoder.out)
    return open_set(encoder.out).manifest


def prepare_part(
    request: Request, out: str | Path, index: int, count: int, workers: int | None = None
) -> int:
    """Do part `index` of `count`, and return the number of tokens in its shards.

    The parts may run at the same time on machines that share `out`. `prepare` then finishes the set.
    """
    if not 0 <= index < count:
        raise UserError(f"There is no part {index} of {count}. Parts are numbered from 0.")
    with stop_requests() as stop:
        encoder = _make_encoder(request, out, workers, stop)
        _check_unchanged(encoder)
        if is_prepared(encoder.out) or read_join(encoder.out):
            return 0
        return run_part(encoder, index, count)


def stage_request(request: Request, out: str | Path) -> None:
    """Download all that `prepare` will need, so that it can run under HF_HUB_OFFLINE=1."""
    request = _resolve_media(request, make_absolute(str(out)))
    stage(request.source, request.budget, request.load_tokenizer())


def _make_encoder(request: Request, out: str | Path, workers: int | None, stop: StopRequest) -> SourceEncoder:
    folder = make_absolute(str(out))
    request = _resolve_media(request, folder)
    arguments = folder, workers or count_usable_cores(), stop, request, request.load_tokenizer()
    if request.media:
        from trapezia.data.prepare.media import MediaEncoder  # It imports torch, which text does not need.

        return MediaEncoder(*arguments)
    return AdoptionEncoder(*arguments) if request.adopt else TextEncoder(*arguments)


def _resolve_media(request: Request, out: Path) -> Request:
    """Give a source that lists media the default recipe, and pin a recipe's encoders to exact versions."""
    if request.media or was_begun_with_media(out) or (not request.adopt and lists_media(request.source)):
        return replace(request, media=pin_encoders(request.media or MediaRecipe()))
    return request


def _check_unchanged(encoder: SourceEncoder) -> None:
    """Refuse other settings or sources for a set that is finished, or whose shards are being rewritten."""
    request, out = encoder.request, encoder.out
    if is_prepared(out):
        settings, state = open_set(out).manifest.settings, "already prepared"
    elif join := read_join(out):
        settings, state = join.settings, "partly joined"
    else:
        return
    change = describe_difference(settings, request.settings(encoder.tokenizer))
    if change is None and (identity := read_identity(out)) is not None:
        change = find_source_change(identity, request.source, request.media is not None, encoder.stop.check)
    elif change is None and is_local(request.source):
        change = _find_change_of_sizes(encoder)
    if change:
        raise UserError(f"{out} is {state}, and {change}.", "Use another --out, or delete it.")


def _find_change_of_sizes(encoder: SourceEncoder) -> str | None:
    """Compare the sources with a set from trapezia 0.2 or earlier, which stored only names and sizes."""
    source, out = encoder.request.source, encoder.out
    manifest, written = open_set(out).manifest, (out / MANIFEST).stat().st_mtime_ns
    try:
        files = list_quietly(source)
    except UserError as error:
        if is_transient(error):
            raise
        return None  # The text may be deleted once it is tokenised.
    is_same = manifest.files_fingerprint.startswith(fingerprint_files(files))
    if is_same and encoder.request.media:
        from trapezia.data.prepare.media import have_clips_changed_size

        is_same = not have_clips_changed_size(source, files, manifest, encoder.stop)
    if not is_same:
        return f"the files of {' '.join(source.locations)} have changed since"
    if touched := next((file for file in files if file.modified > written), None):
        console.warn(
            f"{touched.name} was saved after {out} was prepared. If its text changed, use a new --out."
        )
    return None
