"""Fetch models' files and data sets from the Hugging Face hub, or take them from its cache.

Every request goes through `with_retries`, which outlasts minutes of rate limits. A data set is streamed, or
staged in the cache for nodes with no network. `huggingface_hub` is imported on use, since it is slow to load.
"""

import hashlib
import io
import math
import random
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from trapezia import console
from trapezia.data.archives import COMPRESSED_SUFFIXES, FORMATS, get_suffix
from trapezia.errors import UserError, error_chain, http_status, network_fault
from trapezia.files import Format
from trapezia.stopping import stop_requests

DATASET_PREFIX = "hf://datasets/"
REPOSITORY_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HELD_OUT = "held-out"  # As a split's name, this means the test split, the validation split or the only one.
LISTING_FORMAT = Format("trapezia.staged-split", 1)

ATTEMPTS = 12
ATTEMPTS_TO_CONNECT = 2  # At first contact, a failure to connect usually means a node with no network.
CONNECT_ERRORS = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror"}
FIRST_WAIT_SECONDS = 1.0
MAX_WAIT_SECONDS = 300.0
TIMEOUT_SECONDS = 60.0
REQUEST_BYTES = 1 << 24  # The hub limits requests, not bytes.
FETCH_FIRST = "Stage it on a machine with a network: `trapezia fetch`, or `trapezia prepare --stage`."

T = TypeVar("T")


def is_repository_name(name: str) -> bool:
    """Whether a name is OWNER/NAME, and does not look like a local path or a mistyped one."""
    path = Path(name)
    if not REPOSITORY_NAME.fullmatch(name) or path.exists() or path.parent.is_dir():
        return False
    return path.suffix.lower() not in (*FORMATS, *COMPRESSED_SUFFIXES, ".model", ".bin")


def is_offline() -> bool:
    """Whether HF_HUB_OFFLINE forbids any request."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


# Retries and errors


def with_retries(
    action: Callable[[], T], name: str, check: Callable[[], None] = lambda: None, first_contact: bool = False
) -> T:
    """Call `action`, and wait out rate limits, server errors and dropped connections.

    `name` says what is fetched. `check` is called during each wait, and may raise to stop. At
    `first_contact`, a hub that cannot be reached at all is reported at once. Other errors pass through.
    """
    attempt = 0
    while True:
        try:
            return action()
        except Exception as error:
            if (fault := _find_network_fault(error)) is None:
                raise
            attempt += 1
            if first_contact and attempt >= ATTEMPTS_TO_CONNECT and _name_causes(error) & CONNECT_ERRORS:
                problem = f"{name} is not a local path, and the hub cannot be reached."
                raise UserError(problem, FETCH_FIRST) from error
            if attempt >= ATTEMPTS:
                raise UserError(
                    f"The hub did not deliver {name} in {attempt} attempts ({fault}).",
                    "Run the same command later to continue.",
                ) from error
            # The jitter keeps the tasks of a job array from all coming back at once.
            backoff = FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(1, 1.5)
            seconds = min(MAX_WAIT_SECONDS, max(backoff, _get_retry_after(error)))
        console.warn(f"{name}: {fault}. Trying again in {seconds:.0f} s.")
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            check()
            time.sleep(min(left, 0.2))


def explain_error(error: Exception, what: str, page: str) -> UserError:
    """Say why the hub will not give `what`, and how to get access at huggingface.co/`page`."""
    get_access = f"for access at https://huggingface.co/{page}, then run `hf auth login` or set HF_TOKEN."
    if "GatedRepoError" in _name_causes(error):
        return UserError(f"{what} is gated.", f"Ask {get_access}")
    if "RevisionNotFoundError" in _name_causes(error):
        return UserError(f"{what} has no such revision.", "Check --revision.")
    if _get_status(error) in (401, 403, 404):
        return UserError(
            f"{what} is not a local path, and the hub has none that you may read.",
            f"Check the name. If it is private or gated, ask {get_access}",
        )
    return UserError(f"{what} cannot be loaded from the hub: {' '.join(str(error).split())[:400]}")


@contextmanager
def explain_errors(what: str, page: str) -> Iterator[None]:
    """Raise what the hub's clients raise, which has no common class, as `explain_error` words it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise explain_error(error, what, page) from error


def _find_network_fault(error: Exception) -> str | None:
    """Name the network fault behind an error, if there is one and its retries have not already run out."""
    if isinstance(error, UserError):
        return None
    return next(filter(None, map(network_fault, error_chain(error))), None)


def _name_causes(error: Exception) -> set[str]:
    return {type(cause).__name__ for cause in error_chain(error)}


def _get_status(error: Exception) -> int | None:
    return next(filter(None, map(http_status, error_chain(error))), None)


def _get_retry_after(error: Exception) -> float:
    """Return the seconds that the response's Retry-After or RateLimit header asks for, or 0."""
    for cause in error_chain(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        if seconds := re.search(r"\bt=(\d+)", f"t={headers.get('Retry-After')};{headers.get('RateLimit')}"):
            return float(seconds[1])
    return 0.0


# Files of a model


def find_cached_model(repository: str, choices: Sequence[str]) -> Path | None:
    """Return the cache's folder for a model, if it holds one of the files named in `choices`."""
    from huggingface_hub import try_to_load_from_cache

    cached = (try_to_load_from_cache(repository, name) for name in choices)
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)


def download_tokenizer(repository: str, choices: Sequence[str], settings: Sequence[str]) -> Path:
    """Download the first of `choices` and all of `settings` that a model has, and return their folder."""
    folder = find_cached_model(repository, choices)
    if folder and (is_offline() or all((folder / names[0]).is_file() for names in (choices, settings))):
        return folder
    if is_offline():
        raise UserError(
            f"The tokenizer {repository} is not in the cache, and HF_HUB_OFFLINE is set.", FETCH_FIRST
        )
    with explain_errors(f"The tokenizer {repository}", repository):
        for name in settings:
            _download_if_present(repository, name)
        for name in choices:
            if file := _download_if_present(repository, name):
                return file.parent
    raise UserError(f"The hub has no {' or '.join(choices)} for {repository}.", "Check the name.")


def _download_if_present(repository: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(with_retries(partial(hf_hub_download, repository, name), repository, first_contact=True))
    except OSError as error:
        if _get_status(error) == 404 and "Repo" not in type(error).__name__:
            return None
        raise


# Splits of a data set


@dataclass(frozen=True)
class HubSplit:
    """A split of a hub data set, as the user named it."""

    repository: str
    subset: str | None
    split: str | None
    revision: str | None


@dataclass(frozen=True)
class Listing:
    """The files of a split at one commit, in reading order."""

    sizes: Mapping[str, int]  # in bytes, by hf://datasets/OWNER/NAME@COMMIT/PATH
    tokens_per_byte: float | None = None  # a low estimate, made when staging for a budget

    def select_files(self, max_tokens: int | None) -> list[str]:
        """Return the URLs of the files that hold the first `max_tokens`."""
        urls = list(self.sizes)
        if max_tokens is None or not self.tokens_per_byte:
            return urls
        bytes_before = accumulate((self.sizes[url] for url in urls[:-1]), initial=0)
        return urls[: sum(size * self.tokens_per_byte < max_tokens for size in bytes_before) or 1]


def list_split(split: HubSplit) -> Listing:
    """List a split's files. A staged split stays at its commit, so that every node reads the same files."""
    if staged := _read_listing(split):
        return staged
    if is_offline():
        raise UserError(
            f"{split.repository} is not a local path and is not staged, and HF_HUB_OFFLINE is set.",
            FETCH_FIRST,
        )
    with explain_errors(f"The data set {split.repository}", f"datasets/{split.repository}"):
        return with_retries(partial(_request_listing, split), split.repository, first_contact=True)


def stage_split(split: HubSplit, max_tokens: int | None, measure: Callable[[str, int], float]) -> None:
    """Download the files that hold the first `max_tokens`. `measure(url, size)` gives tokens per byte."""
    listing = list_split(split)
    with stop_requests() as stop:
        if max_tokens is not None:
            url, size = next(iter(listing.sizes.items()))
            _download_files({url: size}, stop.check)
            # Another tokenizer or column may need more files than those staged before.
            rate = min(measure(url, size), listing.tokens_per_byte or math.inf)
            listing = replace(listing, tokens_per_byte=rate)
        _write_listing(split, listing)
        _download_files({url: listing.sizes[url] for url in listing.select_files(max_tokens)}, stop.check)


def is_split_staged(split: HubSplit, max_tokens: int | None) -> bool:
    """Whether the cache holds the files for a split's first `max_tokens`."""
    listing = _read_listing(split)
    return listing is not None and all(map(find_cached_file, listing.select_files(max_tokens)))


def _request_listing(split: HubSplit) -> Listing:
    """Ask the hub for the commit and the sizes, and `datasets` for the files that make up the split."""
    from huggingface_hub import HfApi

    info = HfApi().dataset_info(split.repository, revision=split.revision, files_metadata=True)
    from datasets import load_dataset_builder  # This is slow, so a mistyped name is refused first.

    builder = load_dataset_builder(split.repository, split.subset, revision=info.sha)
    if not builder.config.data_files:  # `datasets` has hidden a fault by turning to its own cache.
        raise ConnectionError("the list of files did not arrive")
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    only = list(splits) if len(splits) == 1 else []
    name = split.split or next(iter(only), "train")
    if name == HELD_OUT:
        name = next((each for each in ("test", "validation", *only) if each in splits), name)
    if not splits.get(name):
        raise UserError(
            f"{split.repository} has no split {name!r}.", f"Choose a --split from: {', '.join(splits)}."
        )
    size_by_path = {file.rfilename: file.size for file in info.siblings or []}
    sizes = {}
    for url in splits[name]:
        path = split_dataset_url(url)[2]
        if get_suffix(path) not in FORMATS or (size := size_by_path.get(path)) is None:
            raise UserError(f"{url} is not a text, JSON, CSV, parquet or Arrow file of {split.repository}.")
        sizes[f"{DATASET_PREFIX}{info.id}@{info.sha}/{path}"] = size
    return Listing(sizes)


def _download_files(sizes: Mapping[str, int], check: Callable[[], None]) -> None:
    """Download those that the cache lacks, one at a time, so that `check` can stop the work in between."""
    from huggingface_hub import constants, hf_hub_download

    if not (missing := [url for url in sizes if not find_cached_file(url)]):
        return
    if is_offline():
        raise UserError(f"{missing[0]} cannot be staged while HF_HUB_OFFLINE is set.", "Unset it.")
    require_room(Path(constants.HF_HUB_CACHE), sum(sizes[url] for url in missing))
    with console.progress("staging files", len(sizes), len(sizes) - len(missing)) as progress:
        for url in missing:
            repository, commit, path = split_dataset_url(url)
            download = partial(hf_hub_download, repository, path, repo_type="dataset", revision=commit)
            try:
                with_retries(download, url, check)
            except (OSError, RuntimeError) as error:
                raise explain_error(error, url, f"datasets/{repository}") from error
            progress.advance()
            check()


def require_room(cache: Path, needed: int) -> None:
    """Make a folder under HF_HOME, and refuse it if its disk lacks room for `needed` bytes."""
    cache.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache).free):
        raise UserError(
            f"Staging needs {needed / 1e9:,.1f} GB in {cache}, which has {free / 1e9:,.1f} GB free.",
            "Set HF_HOME to a larger disk that the compute nodes see.",
        )


def _write_listing(split: HubSplit, listing: Listing) -> None:
    files = [{"name": url, "size": size, "modified": 0} for url, size in listing.sizes.items()]
    fields = {**asdict(split), "files": files, "tokens_per_byte": listing.tokens_per_byte}
    LISTING_FORMAT.write(_locate_listing(split), fields)


def _read_listing(split: HubSplit) -> Listing | None:
    if not (path := _locate_listing(split)).is_file():
        return None
    stored = LISTING_FORMAT.read(path)
    return Listing({file["name"]: file["size"] for file in stored["files"]}, stored["tokens_per_byte"])


def _locate_listing(split: HubSplit) -> Path:
    from huggingface_hub import constants

    key = hashlib.sha256(repr(astuple(split)).encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE, "trapezia", f"{split.repository.replace('/', '--')}-{key}.json")


# Files of a data set


def split_dataset_url(url: str) -> tuple[str, str, str]:
    """Return the repository, commit and path of hf://datasets/OWNER/NAME@COMMIT/PATH."""
    repository, _, rest = url.removeprefix(DATASET_PREFIX).partition("@")
    commit, _, path = rest.partition("/")
    return repository, commit, path


def find_cached_file(url: str) -> Path | None:
    """Return the staged copy of a data set's file, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    repository, commit, path = split_dataset_url(url)
    cached = try_to_load_from_cache(repository, path, revision=commit, repo_type="dataset")
    return Path(cached) if isinstance(cached, str) else None


def open_dataset_file(url: str, size: int, check: Callable[[], None]) -> io.BufferedReader:
    """Open the staged copy, or else a stream that leaves nothing on disk."""
    if cached := find_cached_file(url):
        return cached.open("rb")
    if is_offline():
        raise UserError(f"{url} is not in the cache, and HF_HUB_OFFLINE is set.", FETCH_FIRST)
    return io.BufferedReader(_RemoteFile(url, size, check), min(REQUEST_BYTES, max(size, 64)))


class _RemoteFile(io.RawIOBase):
    """Reads by range requests, so a dropped connection costs only what it had not delivered.

    `HfFileSystem` would sleep through a request to stop while it waits for the hub, and would return the
    wrong bytes from a mirror that ignores the range.
    """

    def __init__(self, url: str, size: int, check: Callable[[], None]) -> None:
        self._url, self._size, self._check, self._position = url, size, check, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data, count = bytearray(), max(0, min(len(buffer), self._size - self._position))
        try:
            while len(data) < count:
                with_retries(partial(self._request_more, data, count), self._url, self._check)
        except OSError as error:  # The readers would take it for a damaged file.
            repository = split_dataset_url(self._url)[0]
            raise explain_error(error, self._url, f"datasets/{repository}") from error
        buffer[:count] = data[:count]
        self._position += count
        return count

    def _request_more(self, data: bytearray, count: int) -> None:
        """Extend `data` towards `count` bytes with one request. It adds at least one byte, or raises."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        repository, commit, path = split_dataset_url(self._url)
        url = hf_hub_url(repository, path, repo_type="dataset", revision=commit)
        had, start = len(data), self._position + len(data)
        wanted = {"Range": f"bytes={start}-{self._position + count - 1}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET",
                url,
                headers=build_hf_headers() | wanted,
                timeout=TIMEOUT_SECONDS,
                follow_redirects=True,
            ) as response:
                hf_raise_for_status(response)
                to_skip = 0 if response.status_code == 206 else start
                for chunk in response.iter_bytes():
                    data += chunk[to_skip:]
                    to_skip = max(0, to_skip - len(chunk))
                    if len(data) > count:
                        break
        except Exception as error:
            if len(data) == had or _find_network_fault(error) is None:
                raise
        if len(data) == had:
            raise ConnectionResetError("the answer was empty")
