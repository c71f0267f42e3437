"""Files on the Hugging Face hub: fetched with patience, or taken from the cache."""

import io
import random
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trapezia import console
from trapezia.data.containers import COMPRESSED_SUFFIXES, FORMATS
from trapezia.errors import UserError, error_chain, http_status, network_fault

DATASET_PREFIX = "hf://datasets/"
ATTEMPTS = 12
ATTEMPTS_TO_CONNECT = 2  # at first contact, where failure usually means a node with no network
FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 300.0
TIMEOUT_SECONDS = 60.0
REQUEST_BYTES = 1 << 24  # The hub limits requests, not bytes.
FETCH_FIRST = "Stage it on a machine with a network: `trapezia fetch`, or `trapezia prepare --stage`."
UNREACHABLE = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror"}

T = TypeVar("T")


def is_repository_name(name: str) -> bool:
    """Whether this is OWNER/NAME, and does not look like a mistyped path."""
    path = Path(name)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or path.exists() or path.parent.is_dir():
        return False
    return path.suffix.lower() not in (*FORMATS, *COMPRESSED_SUFFIXES, ".model", ".bin")


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def with_retries(
    action: Callable[[], T], name: str, check: Callable[[], None] = lambda: None, first_contact: bool = False
) -> T:
    """Wait out rate limits, server errors and dropped connections. Other errors pass through."""
    attempt = 0
    while True:
        try:
            return action()
        except Exception as error:
            if (fault := _passing_fault(error)) is None:
                raise
            attempt += 1
            if (
                first_contact
                and attempt >= ATTEMPTS_TO_CONNECT
                and {type(cause).__name__ for cause in error_chain(error)} & UNREACHABLE
            ):
                message = f"{name} is not a local path, and the hub cannot be reached. {FETCH_FIRST}"
                raise UserError(message) from error
            if attempt >= ATTEMPTS:
                raise UserError(
                    f"The hub did not deliver {name} in {attempt} attempts ({fault}). "
                    "Run the same command later to continue."
                ) from error
            # The jitter keeps the parts of an array from all coming back at once.
            backed_off = FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(1, 1.5)
            seconds = min(LONGEST_WAIT_SECONDS, max(backed_off, _seconds_asked(error)))
        console.warn(f"{name}: {fault}. Trying again in {seconds:.0f} s.")
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            check()
            time.sleep(min(left, 0.2))


def status_of(error: BaseException) -> int | None:
    return next(filter(None, map(http_status, error_chain(error))), None)


def explain_error(error: Exception, what: str, page: str) -> UserError:
    """Why the hub will not give `what`, and how to get access."""
    names = {type(cause).__name__ for cause in error_chain(error)}
    log_in = "run `hf auth login` or set HF_TOKEN"
    if "GatedRepoError" in names:
        return UserError(f"{what} is gated. Ask for access at https://huggingface.co/{page}, then {log_in}.")
    if "RevisionNotFoundError" in names:
        return UserError(f"{what} has no such revision. Check --revision.")
    if status_of(error) in (401, 403, 404):
        return UserError(
            f"{what} is not a local path, and the hub has none that you may read. Check the name. If it is "
            f"private or gated, ask for access at https://huggingface.co/{page}, then {log_in}."
        )
    return UserError(f"{what} cannot be loaded from the hub: {' '.join(str(error).split())[:400]}")


def find_cached_model(repository: str, choices: Sequence[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = (try_to_load_from_cache(repository, name) for name in choices)
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)


def download_tokenizer(repository: str, choices: Sequence[str], settings: Sequence[str]) -> Path:
    """The cache's folder, with the first of `choices` and all of `settings` that the model has."""
    from huggingface_hub import hf_hub_download

    def download(name: str) -> Path | None:
        try:
            return Path(
                with_retries(partial(hf_hub_download, repository, name), repository, first_contact=True)
            )
        except UserError:
            raise
        except Exception as error:
            if status_of(error) == 404 and "Repo" not in type(error).__name__:
                return None
            raise explain_error(error, f"The tokenizer {repository}", repository) from error

    folder = find_cached_model(repository, choices)
    if folder and (is_offline() or all((folder / names[0]).is_file() for names in (choices, settings))):
        return folder
    if is_offline():
        raise UserError(
            f"The tokenizer {repository} is not in the cache, and HF_HUB_OFFLINE is set. {FETCH_FIRST}"
        )
    for name in settings:
        download(name)
    if file := next(filter(None, map(download, choices)), None):
        return file.parent
    raise UserError(f"The hub has no {' or '.join(choices)} for {repository}. Check the name.")


def split_dataset_url(url: str) -> tuple[str, str, str]:
    """The repository, commit and path of hf://datasets/OWNER/NAME@COMMIT/PATH."""
    repository, _, rest = url.removeprefix(DATASET_PREFIX).partition("@")
    commit, _, path = rest.partition("/")
    return repository, commit, path


def cached_dataset_file(url: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, commit, path = split_dataset_url(url)
    cached = try_to_load_from_cache(repository, path, revision=commit, repo_type="dataset")
    return Path(cached) if isinstance(cached, str) else None


def open_dataset_file(url: str, size: int, check: Callable[[], None]) -> io.BufferedReader:
    """The staged copy, or else a stream that leaves nothing on disk."""
    if cached := cached_dataset_file(url):
        return cached.open("rb")
    if is_offline():
        raise UserError(f"{url} is not in the cache, and HF_HUB_OFFLINE is set. {FETCH_FIRST}")
    return io.BufferedReader(_RemoteFile(url, size, check), min(REQUEST_BYTES, max(size, 64)))


class _RemoteFile(io.RawIOBase):
    """Reads by range requests, so a dropped connection costs only what it had not delivered."""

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
                with_retries(partial(self._extend, data, count), self._url, self._check)
        except OSError as error:  # The readers would take it for a damaged file.
            repository = split_dataset_url(self._url)[0]
            raise explain_error(error, self._url, f"datasets/{repository}") from error
        buffer[:count] = data[:count]
        self._position += count
        return count

    def _extend(self, data: bytearray, count: int) -> None:
        """Add at least one byte, or raise."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        repository, commit, path = split_dataset_url(self._url)
        url = hf_hub_url(repository, path, repo_type="dataset", revision=commit)
        had, start = len(data), self._position + len(data)
        wanted = {"Range": f"bytes={start}-{self._position + count - 1}", "Accept-Encoding": "identity"}
        headers = build_hf_headers() | wanted
        try:
            with get_session().stream(
                "GET", url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
            ) as response:
                hf_raise_for_status(response)
                unwanted = 0 if response.status_code == 206 else start  # A mirror may ignore the range.
                for chunk in response.iter_bytes():
                    data += chunk[unwanted:]
                    unwanted = max(0, unwanted - len(chunk))
                    if len(data) > count:
                        break
        except Exception as error:
            if len(data) == had or _passing_fault(error) is None:
                raise
        if len(data) == had:
            raise ConnectionResetError("the answer was empty")


def _passing_fault(error: Exception) -> str | None:
    """The name of the network's fault that led to this error. Retries that have run out are not repeated."""
    return (
        None
        if isinstance(error, UserError)
        else next(filter(None, map(network_fault, error_chain(error))), None)
    )


def _seconds_asked(error: Exception) -> float:
    for cause in error_chain(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        if seconds := re.search(r"\bt=(\d+)", f"t={headers.get('Retry-After')};{headers.get('RateLimit')}"):
            return float(seconds[1])
    return 0.0
