"""Which files make up a split of a hub data set, and staging them for nodes with no network."""

import hashlib
import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from trapezia import console
from trapezia.data import hub
from trapezia.data.containers import FORMATS, get_suffix
from trapezia.data.reading import SourceFile
from trapezia.errors import UserError
from trapezia.files import Format
from trapezia.stopping import stop_requests

LISTING_FORMAT = Format("trapezia.staged-split", 1)
HELD_OUT = "held-out"  # stands for the test or validation split, or the only one


@dataclass(frozen=True)
class HubSplit:
    repository: str
    subset: str | None
    split: str | None
    revision: str | None


@dataclass(frozen=True)
class Listing:
    files: tuple[SourceFile, ...]
    tokens_per_byte: float | None = None  # a cautious estimate, made when staging for a budget

    def needed(self, max_tokens: int | None) -> tuple[SourceFile, ...]:
        if max_tokens is None or not self.tokens_per_byte:
            return self.files
        bytes_before = accumulate((file.size for file in self.files[:-1]), initial=0)
        return self.files[: sum(size * self.tokens_per_byte < max_tokens for size in bytes_before) or 1]


def list_split(split: HubSplit) -> Listing:
    """A staged split stays at the commit that was staged, so that every node reads the same files."""
    if staged := _staged_listing(split):
        return staged
    if hub.is_offline():
        raise UserError(
            f"{split.repository} is no local path and is not staged, and HF_HUB_OFFLINE is set. "
            + hub.FETCH_FIRST
        )
    try:
        return hub.with_retries(partial(_ask_hub, split), split.repository, first_contact=True)
    except UserError:
        raise
    except Exception as error:
        raise hub.explain_error(
            error, f"The data set {split.repository}", f"datasets/{split.repository}"
        ) from error


def stage_split(split: HubSplit, max_tokens: int | None, measure: Callable[[SourceFile], float]) -> None:
    """Download the files that hold the first `max_tokens`. `measure` gives a file's tokens per byte."""
    listing = list_split(split)
    with stop_requests() as stop:
        if max_tokens is not None:
            _download(listing.files[:1], stop.check)
            # Another tokenizer or column may need more files than those staged before.
            rate = min(measure(listing.files[0]), listing.tokens_per_byte or math.inf)
            listing = replace(listing, tokens_per_byte=rate)
        LISTING_FORMAT.write(_listing_path(split), {**asdict(split), **asdict(listing)})
        _download(listing.needed(max_tokens), stop.check)


def is_split_staged(split: HubSplit, max_tokens: int | None) -> bool:
    listing = _staged_listing(split)
    return listing is not None and all(
        hub.cached_dataset_file(file.name) for file in listing.needed(max_tokens)
    )


def _ask_hub(split: HubSplit) -> Listing:
    """`datasets` knows how cards and file names define subsets and splits."""
    from huggingface_hub import HfApi

    info = HfApi().dataset_info(split.repository, revision=split.revision, files_metadata=True)
    from datasets import load_dataset_builder  # slow, so a mistyped name is refused first

    builder = load_dataset_builder(split.repository, split.subset, revision=info.sha)
    if not builder.config.data_files:  # `datasets` has hidden a fault by turning to its own cache.
        raise ConnectionError("the list of files did not arrive")
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    name = split.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if name == HELD_OUT:
        only = list(splits) if len(splits) == 1 else []
        name = next((each for each in ("test", "validation", *only) if each in splits), name)
    if not splits.get(name):
        raise UserError(
            f"{split.repository} has no split {name!r}. Choose a --split from: {', '.join(splits)}."
        )
    sizes = {file.rfilename: file.size for file in info.siblings or []}
    files = []
    for url in splits[name]:
        path = hub.split_dataset_url(url)[2]
        if get_suffix(path) not in FORMATS or sizes.get(path) is None:
            raise UserError(f"{url} is not a text, JSON, CSV, parquet or Arrow file of {split.repository}.")
        files.append(SourceFile(f"{hub.DATASET_PREFIX}{info.id}@{info.sha}/{path}", sizes[path] or 0))
    return Listing(tuple(files))


def _download(files: tuple[SourceFile, ...], check: Callable[[], None]) -> None:
    from huggingface_hub import constants, hf_hub_download

    missing = [file for file in files if not hub.cached_dataset_file(file.name)]
    if not missing:
        return
    if hub.is_offline():
        raise UserError(f"{missing[0].name} cannot be staged while HF_HUB_OFFLINE is set. Unset it.")
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    needed, free = sum(file.size for file in missing), shutil.disk_usage(cache).free
    if needed > free:
        raise UserError(
            f"Staging needs {needed / 1e9:,.1f} GB in {cache}, which has {free / 1e9:,.1f} GB free. "
            "Set HF_HOME to a larger disk that the compute nodes see."
        )
    with console.progress("staging files", len(files), len(files) - len(missing)) as progress:
        for file in missing:
            repository, commit, path = hub.split_dataset_url(file.name)
            download = partial(hf_hub_download, repository, path, repo_type="dataset", revision=commit)
            try:
                hub.with_retries(download, file.name, check)
            except (OSError, RuntimeError) as error:
                raise hub.explain_error(error, file.name, f"datasets/{repository}") from error
            progress.advance()
            check()


def _listing_path(split: HubSplit) -> Path:
    from huggingface_hub import constants

    key = hashlib.sha256(repr(astuple(split)).encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE, "trapezia", f"{split.repository.replace('/', '--')}-{key}.json")


def _staged_listing(split: HubSplit) -> Listing | None:
    if not (path := _listing_path(split)).is_file():
        return None
    stored = LISTING_FORMAT.read(path)
    return Listing(tuple(SourceFile(**file) for file in stored["files"]), stored["tokens_per_byte"])
