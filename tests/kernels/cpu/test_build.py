"""The build cache, with the real compiler on a one-line source."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trapezia.errors import UserError
from trapezia.kernels.cpu import library
from trapezia.models import backend
from trapezia.models.config import ModelConfig


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setenv("TRAPEZIA_CACHE", str(tmp_path / "a cache [1]"))
    write_source(1)
    return tmp_path / "a cache [1]"


def write_source(answer):
    exported = 'extern "C" __attribute__((visibility("default")))'
    (library.SOURCES / "scan.cpp").write_text(f"{exported} int answer() {{ return {answer}; }}")


def answer():
    return library.load_library("portable").answer()


def test_it_compiles_once(cache, capfd):
    assert (answer(), answer()) == (1, 1)
    assert capfd.readouterr().err.count("Compiling") == 1


def test_the_source_the_flags_the_compiler_and_the_processor_are_in_the_key(cache, monkeypatch):
    answer()
    write_source(2)
    assert answer() == 2
    monkeypatch.setitem(library.INSTRUCTION_SETS, "portable", ("-DWIDER",))
    answer()
    monkeypatch.setenv("CXX", f"{shutil.which(library._find_compiler()[0])} -g0")
    answer()
    monkeypatch.setattr(library.platform, "machine", lambda: "another")
    answer()
    assert len(list(cache.iterdir())) == 5


def test_a_truncated_library_is_built_again(cache):
    answer()
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.unlink()  # this process has it mapped
    path.write_bytes(whole[:5000])
    assert answer() == 1
    assert whole in [each.read_bytes() for each in cache.iterdir()]


def test_racing_builds_all_succeed_and_leave_no_drafts(cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: answer(), range(4))) == [1] * 4
    assert all(path.suffix == ".so" for path in cache.iterdir())


def test_a_cache_that_cannot_be_written_only_warns(cache, capfd):
    cache.write_text("a file, which stops even root")
    assert answer() == 1
    assert "Set TRAPEZIA_CACHE" in capfd.readouterr().err


def test_a_failed_compilation_gives_the_compiler_s_reason(cache):
    write_source("undeclared")
    with pytest.raises(library.BuildError, match=r"error.*undeclared.*GCC 9"):
        answer()


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", "/nowhere", "no C++ compiler"),
        ("CXX", "absent++", "absent++"),
        ("CXX", "'g++", "not a command"),
    ],
)
def test_without_a_compiler_auto_says_so_and_uses_chunked(monkeypatch, capfd, variable, value, reason):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setattr(backend, "try_backend", backend.try_backend.__wrapped__)
    choose = backend.choose_backend.__wrapped__
    assert choose(ModelConfig(), "auto", "cpu", torch.float32, training=True) == "chunked"
    assert reason in capfd.readouterr().err
    with pytest.raises(UserError, match="cpu backend cannot run"):
        choose(ModelConfig(), "cpu", "cpu", torch.float32, training=True)
