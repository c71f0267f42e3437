"""A checkpoint is loaded only on the mixer code that it was trained with."""

import importlib
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from support.own_mixers import working_among_mixers
from support.tiny_models import tiny_model
from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.eval.subject import describe_model
from trapezia.models.checkpoint import read_model, save_model
from trapezia.models.config import added_defaults
from trapezia.models.own_mixers import mixer_code, mixer_digest

MIXER = "bench.mixer:Mine"
FILES = {
    "bench/__init__.py": "",
    "bench/mixer.py": """\
import importlib
import json

import numpy
from torch import nn

from trapezia.models.mamba3 import Mamba3

from . import gates

named = importlib.import_module("by_name")


class Mine(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up = nn.Linear(config.d_model, config.d_model)

    def forward(self, hidden, state, resets, scan):
        from late.scale import SCALE

        return SCALE * gates.gate(self.up(hidden)), None
""",
    "bench/gates.py": "from far import OFFSET\n\n\ndef gate(x):\n    return x.tanh() + OFFSET\n",
    "bench/unused.py": "",
    "far.py": "OFFSET = 0\n",
    "by_name.py": "",
    "late/scale.py": "SCALE = 1\n",
}
USED = ["bench", "bench.gates", "bench.mixer", "by_name", "far", "late.scale"]


def restart():
    for name in [*USED, "late"]:
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def edit(file, addition="EDITED = True\n"):
    Path(file).write_text(FILES[file] + addition)


def save():
    model = tiny_model(mixer=MIXER)
    save_model(Path("saved"), model.config, model.state_dict())


@pytest.fixture(autouse=True)
def own_code(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield
    restart()


def test_the_code_is_the_module_and_the_users_modules_that_it_imports():
    before = mixer_code(MIXER)
    assert list(before) == USED and "late" not in sys.modules
    importlib.import_module("late.scale")
    assert mixer_code(MIXER) == before


def test_the_digest_ignores_where_the_code_lies_and_what_it_does_not_import(tmp_path, monkeypatch):
    before = mixer_digest(MIXER)
    edit("bench/unused.py")
    monkeypatch.syspath_prepend(shutil.move(tmp_path / "code", tmp_path / "moved"))
    restart()
    assert mixer_digest(MIXER) == before


@pytest.mark.parametrize("file", sorted(FILES.keys() - {"bench/unused.py"}))
def test_an_edit_is_refused_by_name_unless_it_is_said_to_be_harmless(file):
    save()
    edit(file)
    restart()
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    with pytest.raises(UserError, match=f": {module} changed since.*--allow_edited_mixer"):
        read_model(Path("saved"), trust_code=True)
    assert read_model(Path("saved"), trust_code=True, allow_edited_mixer=True).config.mixer == MIXER


def test_a_save_records_the_code_that_runs_and_not_the_files_as_they_now_are():
    mixer_code(MIXER)
    importlib.import_module("late.scale")
    for file in ("bench/mixer.py", "late/scale.py"):
        edit(file, "not even Python (")
    Path("far.py").unlink()
    save()
    for file in FILES:
        edit(file, "")
    restart()
    assert read_model(Path("saved"), trust_code=True).config.mixer == MIXER


def test_a_module_that_was_edited_after_the_user_imported_it_must_be_reloaded():
    before = mixer_digest(MIXER)
    restart()
    module = importlib.import_module("bench.mixer")
    Path("bench/mixer.py").write_text(FILES["bench/mixer.py"].replace("SCALE *", "-30 * SCALE *"))
    with pytest.raises(UserError, match="edited after this process imported it"):
        mixer_digest(MIXER)
    importlib.reload(module)
    assert mixer_digest(MIXER) != before


def test_results_are_measured_anew_after_an_edit_to_an_imported_module():
    before = describe_model(tiny_model(mixer=MIXER), "model", None, None)["fingerprint"]
    edit("far.py")
    restart()
    assert describe_model(tiny_model(mixer=MIXER), "model", None, None)["fingerprint"] != before


def test_a_mixer_in_one_file_keeps_the_fingerprint_of_its_stored_results(tmp_path):
    with working_among_mixers(tmp_path):
        model = tiny_model(mixer="my_mixers:Gated")
        config = dict(each for each in asdict(model.config).items() if each not in added_defaults().items())
        weights = [weight.detach().numpy().tobytes() for weight in model.parameters()]
        stored = fingerprint([json.dumps(config, sort_keys=True), Path("my_mixers.py").read_text(), *weights])
        assert describe_model(model, "model", None, None)["fingerprint"] == stored
