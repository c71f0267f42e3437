"""The errors that the command line reports without a traceback, and which of them are worth a retry."""

import errno
import importlib
import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

FULL_DISK_ERRNOS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
# Only a person can fix these. Any other may be transient: an evicted Lustre client gives ESHUTDOWN or ENODEV.
USER_ERRNOS = FULL_DISK_ERRNOS | {
    *(errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP, errno.EXDEV, errno.EINVAL, errno.EILSEQ),
    *(errno.ESPIPE, errno.ENOEXEC, errno.E2BIG),
}
LARGEST_ERRNO = 4095  # FFmpeg numbers its own errors far above it.
# These are matched by name, because the hub's HTTP library varies between versions.
NETWORK_CLASSES = {"TransportError", "ConnectionError", "TimeoutError", "gaierror", "IncompleteRead"}
# A cut download, and a fault of the hub's Xet storage, come as errors of no special class.
NETWORK_WORDS = re.compile("Consistency check|CAS (service|client) error", re.IGNORECASE)

# safetensors, SentencePiece, Arrow and torch keep nothing of an OSError but its text.
_ERRNO_OF_TEXT = {os.strerror(number): number for number in errno.errorcode}
_ERRNO_TEXT = re.compile("|".join(map(re.escape, sorted(_ERRNO_OF_TEXT, key=len, reverse=True))))


class UserError(ValueError):
    """A mistake that the user can fix.

    `problem` names the file or key and the cause, and `hint` gives the fix. Both are full sentences, and the
    message is the two together. Pass the hint separately if a caller may have better advice for its own user.

    Raise it `from` the error that led to it. If that one `is_transient`, so is this.
    """

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(f"{problem} {hint}" if hint else problem)
        self.problem, self.hint = problem, hint

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Pickling, for another rank or a worker's parent, drops the cause.
        return (MachineFault, (self.problem, self.hint)) if is_transient(self) else super().__reduce__()


class MachineFault(UserError):
    """A fault of this node, its disk or the network, which another attempt may not meet."""


def is_transient(error: BaseException) -> bool:
    """Whether the error, or one that led to it, may pass by itself. Slurm jobs then try again."""
    return any(
        isinstance(cause, MachineFault)
        or _find_errno(cause) not in (None, *USER_ERRNOS)
        or network_fault(cause)
        for cause in error_chain(error)
    )


def network_fault(error: BaseException) -> str | None:
    """Name this error, if it is a rate limit, a server's fault or a lost connection."""
    if status := http_status(error):
        return f"HTTP {status}" if status in (408, 429) or status >= 500 else None
    kinds = {kind.__name__ for kind in type(error).__mro__}
    # The hub's clients report offline mode as a lost connection.
    is_offline = "OfflineModeIsEnabled" in f"{kinds} {error}"
    is_passing = kinds & NETWORK_CLASSES or NETWORK_WORDS.search(str(error))
    return type(error).__name__ if is_passing and not is_offline else None


def http_status(error: BaseException) -> int | None:
    """Return an HTTP error's status, as httpx, requests or urllib reports it."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def is_full_disk(error: BaseException) -> bool:
    """Whether the error, or one that led to it, comes from a full disk or a quota."""
    return any(_find_errno(cause) in FULL_DISK_ERRNOS for cause in error_chain(error))


def error_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and all that it was raised from or during."""
    chain = [error]
    for cause in chain:
        yield cause
        for earlier in (cause.__cause__, cause.__context__):
            if earlier is not None and earlier not in chain:
                chain.append(earlier)


def _find_errno(error: BaseException) -> int | None:
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return error.errno if 0 < error.errno <= LARGEST_ERRNO else None
    quoted = _ERRNO_TEXT.search(str(error))
    return _ERRNO_OF_TEXT[quoted[0]] if quoted else None


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} cannot be imported ({error}). "
            f"Install the extra from trapezia's checkout: pip install '.[{extra}]'"
        ) from error
