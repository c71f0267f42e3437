"""Which errors end a Slurm job for good, and which are tried again."""

import errno
import gzip
import os
import pickle
from dataclasses import replace

import pytest

from trapezia.cli.data import verify
from trapezia.errors import UserError, is_transient

PASSING = [errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.ENODEV, errno.ENOTCONN, 524]
LASTING = [errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS, errno.ENOSPC, errno.EDQUOT]


def os_error(number, *file):
    return OSError(number, os.strerror(number), *file)


def refusal_from(cause):
    error = UserError("weights.bin is damaged.")
    error.__cause__ = cause
    return error


def raised_during(cause):
    error = RuntimeError("unexpected pos 64 vs 0")
    error.__context__ = cause
    return error


FORMS = {
    "named": lambda number: os_error(number, "file"),
    "nameless": os_error,
    "wrapped": lambda number: refusal_from(os_error(number)),
    "wrapped twice": lambda number: refusal_from(raised_during(os_error(number))),
    "from another rank": lambda number: pickle.loads(pickle.dumps(refusal_from(os_error(number)))),
}


@pytest.fixture
def ending_with(cli, monkeypatch):
    """The outcome of a command that raises the error in a Slurm job."""
    monkeypatch.setenv("SLURM_JOB_ID", "1")

    def run(error):
        def fail(_):
            raise error

        monkeypatch.setattr("trapezia.cli.data.verify", replace(verify, run=fail))
        return cli("verify", "set")

    return run


@pytest.mark.parametrize("form", FORMS)
def test_the_cause_decides_the_status(ending_with, form):
    assert {ending_with(FORMS[form](number)).status for number in PASSING} == {69}
    assert {ending_with(FORMS[form](number)).status for number in LASTING} == {2}


@pytest.mark.parametrize(
    ("cause", "passes"),
    [
        (Exception("Error while serializing: I/O error: Input/output error (os error 5)"), True),
        (OSError('Not found: "tokenizer.model": Stale file handle Error #116'), True),
        (RuntimeError("unable to open file <a> in read-only mode: No such device (19)"), True),
        (Exception("No such file or directory (os error 2)"), False),
        (gzip.BadGzipFile("Not a gzipped file"), False),
    ],
)
def test_a_library_s_own_words_for_an_error_count_as_that_error(cause, passes):
    assert is_transient(refusal_from(cause)) is passes


@pytest.mark.parametrize(
    "error",
    [
        os_error(errno.ENOSPC),
        raised_during(os_error(errno.ENOSPC)),
        Exception("I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_gives_a_message_in_any_wrapping(ending_with, error):
    message = ending_with(error).error
    assert "No space left on device" in message and "Make room" in message


def test_a_bug_keeps_its_traceback(ending_with):
    with pytest.raises(RuntimeError, match="unexpected pos"):
        ending_with(raised_during(os_error(errno.ENOENT, "file")))


@pytest.mark.parametrize("cause", [None, os_error(errno.EIO)])
def test_the_hint_follows_the_problem_and_stays_apart_from_it_in_another_process(cause):
    error = UserError("a.txt is empty.", "Add text.")
    error.__cause__ = cause
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.problem, copy.hint) == ("a.txt is empty.", "Add text.")
    assert str(copy) == "a.txt is empty. Add text."
