"""Hold this version to what earlier ones stored. record.py says how `released` was made."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from compatibility.record import HERE, HOLD_PATHS, STOP_AT, learning_curve

RELEASED = Path(__file__).with_name("released")
KITS = {path.parent: json.loads(path.read_text()) for path in sorted(RELEASED.glob("*/*/expected.json"))}
# Instruction sets differ by about 1e-7. Losing the optimiser's moments moves the losses by 3e-3.
TOLERANCE = 1e-5
# Of the moment, or wording that may be improved.
FREE = ("tokens_per_second", "caveats", "label", "title")
# What the releases before 0.3.0 got wrong, by command. CHANGELOG.md has each.
CORRECTED = {
    "prepare": [  # 128 validation tokens are asked for
        "/tokens was 1996, and is 1997",
        "/validation_tokens was 539, and is 129",
        "/fingerprint was '971107cad7da465c', and is 'c1b133e343b210a9'",
        "/train_tokens was 1457, and is 1868",
    ],
    "compare": [
        fault
        for row in ("/differences/2", "/differences/3")
        for fault in (
            f"{row}/p_holm was 0.1784164202081791, and is None",
            f"{row}/verdict was 'unclear', and is 'one seed'",
        )
    ],
}


def name_of(path):
    return path.relative_to(RELEASED).as_posix()


def cases(kind):
    found = [(kit, name) for kit, expected in KITS.items() for name in expected[kind]]
    return [pytest.param(kit, name, id=f"{name_of(kit)}: {name[:70]}") for kit, name in found]


def broken(released, now, place=""):
    """What `now` has lost or changed. It may add keys to a mapping, and items to the end of a list."""
    if isinstance(released, list) and isinstance(now, list):
        released, now = dict(enumerate(released)), dict(enumerate(now))
    if not (isinstance(released, dict) and isinstance(now, dict)):
        wanted = pytest.approx(released, rel=TOLERANCE) if isinstance(released, float) else released
        return [] if now == wanted else [f"{place} was {released!r}, and is {now!r}"]
    return [
        fault
        for key, value in released.items()
        if key not in FREE
        for fault in (broken(value, now[key], f"{place}/{key}") if key in now else [f"{place}/{key} is gone"])
    ]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Make a copy of a kit the working folder, and return what is expected of it."""

    def copy(kit):
        folder = shutil.copytree(kit, tmp_path / "kit")
        for path in folder.rglob("*"):
            if path.suffix in HOLD_PATHS:
                path.write_text(path.read_text().replace(HERE, str(folder)))
        monkeypatch.chdir(folder)
        return json.loads(Path("expected.json").read_text())

    return copy


def modification_times():
    """But for the list of steps, which a study writes whenever it is opened."""
    files = (path for path in Path().rglob("*") if path.is_file() and path.name != "study.json")
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.mark.parametrize(("kit", "line"), cases("finished"))
def test_finished_work_is_found_finished(cli, unpack, kit, line):
    expected, before = unpack(kit)["finished"][line], modification_times()
    result = cli(*shlex.split(line), "--json").json
    assert modification_times() == before
    assert broken(expected, result) == []


@pytest.mark.parametrize(("kit", "line"), cases("fresh"))
def test_stored_files_give_the_results_that_they_gave(cli, unpack, kit, line):
    expected = unpack(kit)["fresh"][line]
    corrected = CORRECTED.get(line.split()[0], []) if kit.parent.name in ("0.1.0", "0.2.0") else []
    assert broken(expected, cli(*shlex.split(line), "--json").json) == corrected


@pytest.mark.parametrize("words", ["the same command", "only the folder"])
@pytest.mark.parametrize(("kit", "run"), cases("stopped"))
def test_a_stopped_run_goes_on_as_it_would_have(cli, unpack, kit, run, words):
    expected = unpack(kit)["stopped"][run]
    command = shlex.split(expected["command"]) if words == "the same command" else ["train", "--run_dir", run]
    assert cli(*command, "--json").json["step"] == len(expected["steps"])
    attempts = json.loads(Path(run, "run.json").read_text())["attempts"]
    assert [attempt["from_step"] for attempt in attempts] == [0, STOP_AT]
    assert broken(expected["steps"], learning_curve(Path(run))) == []


def test_the_comparison_allows_additions_only():
    released = {"flags": {"--a": 1, "--b": 0.5}, "order": ["x", "y"]}
    assert broken(released, {"flags": {"--a": 1, "--b": 0.500001, "--c": 2}, "order": ["x", "y", "z"]}) == []
    assert broken(released, {"flags": {"--b": 0.501}, "order": ["x", "z", "y"]}) == [
        "/flags/--a is gone",
        "/flags/--b was 0.5, and is 0.501",
        "/order/1 was 'y', and is 'z'",
    ]
