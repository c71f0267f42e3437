import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

# Test workers and their child processes share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# A shell's background job ignores Ctrl-C, and would pass that on to every process that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def skip_outside_ci():
    """Skip for want of something that CI always provides; in CI, fail."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def shared(skip_outside_ci):
    """The folder of golden checkpoints and public sample data."""
    folder = os.environ.get("TRAPEZIA_TEST_DATA")
    if not folder or not Path(folder, "golden").is_dir():
        skip_outside_ci("TRAPEZIA_TEST_DATA does not name the folder of golden checkpoints and sample data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def utf8_books(shared, tmp_path_factory):
    """The sample books' `train` and `test` folders, with Project Gutenberg's 8-bit editions converted."""
    folder = tmp_path_factory.mktemp("utf8-books")
    for book in (shared / "data/books").glob("*/*.txt"):
        copy = folder / book.parent.name / book.name
        copy.parent.mkdir(exist_ok=True)
        content = book.read_bytes()
        try:
            content.decode()
        except UnicodeDecodeError:
            content = content.decode("cp1252").encode()
        copy.write_bytes(content)
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The message of a refusal."""
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        return self.err[self.err.index("error: ") :]


@pytest.fixture
def cli(capfd):
    """Run a command in this process: `cli("verify", folder, "--json").json`."""
    from trapezia.cli.main import main

    def run(*words):
        capfd.readouterr()
        status = main([str(word) for word in words])
        return Outcome(status, *capfd.readouterr())

    return run
