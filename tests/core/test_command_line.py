import os
import subprocess
import sys

import pytest

from trapezia.cli.main import COMMANDS
from trapezia.study.folder import DESCRIPTION, StudyFolder

HELP_FOR_ALL = """
import contextlib, io, sys
from trapezia.cli.main import COMMANDS, main
for name in COMMANDS:
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        main([*name.split(), "--help"])
    assert f"trapezia {name}" in text.getvalue().partition("Example")[2], f"{name} has no example"
    heavy = {"torch", "deepspeed", "datasets", "matplotlib", "scipy", "transformers"} & sys.modules.keys()
    assert not heavy, f"{name} --help imports {heavy}"
"""

ONLY_THE_BASICS = """
import importlib, pkgutil, sys
for name in "yaml rich jsonargparse deepspeed datasets scipy tokenizers huggingface_hub".split():
    sys.modules[name] = None
import trapezia.kernels, trapezia.models
for package in (trapezia.kernels, trapezia.models):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.startswith("trapezia.models.huggingface"):
            importlib.import_module(module.name)
"""


@pytest.mark.parametrize("script", [HELP_FOR_ALL, ONLY_THE_BASICS], ids=["help", "kernels-and-models"])
def test_imports_stay_light(script):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_the_overview_lists_every_command(cli):
    assert all(name in cli("--help").out for name in COMMANDS)
    assert "eval pg19" in cli("eval").out and "prepare" not in cli("eval").out


@pytest.mark.parametrize(
    ("words", "named"),
    [(["trian"], "trian"), (["eval", "pg20"], "eval pg20"), (["doctor", "--len", "3"], "--len")],
)
def test_a_wrong_command_or_flag_is_named(cli, words, named):
    assert named in cli(*words).error


def test_a_reader_that_leaves_early_causes_no_traceback(tmp_path):
    DESCRIPTION.write(StudyFolder(tmp_path).description, {"folder": str(tmp_path), "steps": []})
    read_end, write_end = os.pipe()
    os.close(read_end)
    words = sys.executable, "-m", "trapezia", "status", tmp_path
    done = subprocess.run(words, stdout=write_end, stderr=subprocess.PIPE, check=False)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (141, b"")
