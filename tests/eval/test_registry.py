"""The table of evaluators, and adding one: built in, or in a file of the user's."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import trapezia
from support.tiny_checkpoints import tiny_run
from support.user_evaluator import ENDINGS
from trapezia.errors import UserError
from trapezia.eval.evaluate import evaluate, evaluate_checkpoints
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.registry import find_evaluator, read_measures, read_title
from trapezia.eval.results import read_result
from trapezia.settings import setting

SOURCE = "data text_field subset split revision encoding"
RELEASED_FLAGS = {
    "eval pg19": f"{SOURCE} lengths protocol scored books seed limit batch_size intervention",
    "eval corpus": f"{SOURCE} corpus length bin with_media shuffle_media limit batch_size intervention",
    "eval longbench": "tasks data prompts max_prompt_tokens code_ratio limit batch_size intervention",
    "eval tasks": "tasks data include_path num_fewshot max_length limit batch_size intervention",
    "eval choice": "data clips template encoding shuffle_media limit batch_size intervention",
    "eval tracking": "split lengths samples intervention",
    "eval aperture": "data split limit",
    "probe perplexity": f"{SOURCE} lengths conditions scored seed limit batch_size",
    "probe layers": "lambada encoding relations tasks limit batch_size intervention",
    "probe state": f"{SOURCE} lengths skip limit batch_size intervention",
    "probe phase": f"{SOURCE} length book",
    "probe pairs": "",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a user's evaluator, its data and a run."""
    monkeypatch.chdir(tmp_path)
    Path("my_evals.py").write_text(ENDINGS)
    Path("lines.txt").write_text("".join(f"the river turns {'under ' * count}.\n" for count in range(12)))
    tiny_run(tmp_path / "run", [1, 2])
    return tmp_path


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_an_evaluator_keeps_its_name_and_its_flags(command):
    evaluator = find_evaluator(command)
    assert evaluator.name == command.removeprefix("eval ")
    assert evaluator.list_flags().keys() >= {*RELEASED_FLAGS[command].split()}
    assert ("intervention" in evaluator.list_flags()) == ("intervention" in RELEASED_FLAGS[command])
    assert f"trapezia {command} " in evaluator.description


def test_no_evaluator_imports_a_slow_library_before_it_runs():
    script = (
        "import sys, trapezia.cli.eval\n"
        "from trapezia.eval.registry import EVALUATORS, find_evaluator\n"
        "[find_evaluator(name).list_flags() for name in EVALUATORS]\n"
        "print(*{'torch', 'scipy', 'matplotlib', 'pydantic', 'lm_eval'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_built_in_evaluator_is_one_file_and_one_line(folder):
    package = folder / "copy" / "trapezia"
    shutil.copytree(Path(trapezia.__file__).parent, package)
    (package / "eval" / "endings.py").write_text(ENDINGS)
    registry, table = package / "eval" / "registry.py", "EVALUATORS = {\n"
    line = '    "eval endings": ("trapezia.eval.endings:endings", "The chance of EOS"),\n'
    registry.write_text(registry.read_text().replace(table, table + line))

    def python(*words):
        variables = os.environ | {"PYTHONPATH": str(package.parent)}
        return subprocess.check_output([sys.executable, *words], env=variables, text=True)

    assert "The chance of EOS" in python("-m", "trapezia", "--help")
    assert "--power" in python("-m", "trapezia", "eval", "endings", "--help")
    found = json.loads(python("-m", "trapezia", "eval", "endings", "run", "--json"))
    assert found["eos"] == evaluate("my_evals.py:endings", "run", out="own").summary["eos"]
    read = (
        "import sys, pathlib; from trapezia.eval import registry, results\n"
        "found = results.read_result(pathlib.Path(sys.argv[1]))\n"
        "print(registry.read_title(found), *(each.key for each in registry.read_measures(found)))"
    )
    assert python("-c", read, found["folder"]) == "Chance of ending eos\n"


def test_a_users_evaluator_is_a_command_and_a_call(cli, folder, monkeypatch):
    found = cli("eval", "my_evals.py:endings", "run", "--power", 0.5, "--json").json
    assert found["folder"] == str(folder / "run/eval/step-00000002/endings")
    assert evaluate("my_evals.py:endings", "run", power=0.5).summary["eos"] == found["eos"]

    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "my_evals", raising=False)
    steps = evaluate_checkpoints("my_evals:endings", "run", power=0.5)
    del sys.modules["my_evals"]
    assert steps[2].summary["eos"] == found["eos"] != steps[1].summary["eos"]


def test_a_users_code_options_files_and_limit_are_part_of_the_result(folder):
    def measure(**flags):
        return evaluate("my_evals.py:endings", "run", **flags)

    Path("prefix.txt").write_text("an old ")
    results = [measure(), measure(power=2), measure(limit=3), measure(prefix="prefix.txt")]
    Path("prefix.txt").write_text("a stone ")
    results.append(measure(prefix="prefix.txt"))
    Path("my_evals.py").write_text(ENDINGS.replace("-options.power", "-3 * options.power"))
    results.append(measure())
    assert len({each.summary["eos"] for each in results}) == len({each.folder for each in results}) == 6
    assert (results[2].limit, results[2].folder.name) == (3, "endings-limit3")


def test_edited_data_gives_a_new_result_though_the_job_has_no_fingerprint(folder):
    code = ENDINGS.replace(', "fingerprint": fingerprint(texts)', "")
    code = code.replace('if options.prefix else ""', 'if options.prefix else Path("linked.txt").read_text()')
    code = code.replace('file_options=("prefix",)', 'linked_files=lambda options: ["linked.txt"]')
    Path("my_evals.py").write_text(code)
    Path("linked.txt").write_text("an old ")
    results = [evaluate("my_evals.py:endings", "run")]
    for edited in "lines.txt", "linked.txt":
        Path(edited).write_text("a stone ")
        results.append(evaluate("my_evals.py:endings", "run"))
    assert len({each.summary["eos"] for each in results}) == len({each.folder for each in results}) == 3
    Path("lines.txt").rename("moved.txt")
    assert evaluate("my_evals.py:endings", "run", data="moved.txt").folder == results[-1].folder


def test_a_users_result_is_read_without_its_code(folder):
    result = evaluate("my_evals.py:endings", "run")
    Path("my_evals.py").unlink()
    stored = read_result(result.folder)
    [(measure, sample)] = read_measures(stored).items()
    assert (read_title(stored), measure.label) == ("Chance of ending", "EOS")
    assert sample.mean == pytest.approx(result.summary["eos"])


def test_reading_a_result_imports_nothing_that_it_names(folder):
    path = evaluate("my_evals.py:endings", "run").folder / "result.json"
    stored = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in ("title", "measures")
    }
    path.write_text(json.dumps({**stored, "evaluator": "trap.py:endings"}))
    Path("trap.py").write_text("open('imported', 'w')")
    result = read_result(path.parent)
    assert read_measures(result) == {} and read_title(result) == "Trap.py:endings"
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere.py:endings run", "there is no file nowhere.py"),
        ("my_evals.py:beginnings run", "has nothing called beginnings"),
        ("my_evals.py:make_job run", "is not an evaluator"),
        ("trapezia.eval.pg19:PG19 run", "Give it another name"),
        ("my_evals.py:endings run --power 0", "--power is 0, and must be above 0"),
        ("my_evals.py:endings run --intervention removal", "--intervention"),
    ],
)
def test_mistakes_with_a_users_evaluator(cli, folder, words, message):
    assert message in cli("eval", *words.split()).error


@pytest.mark.parametrize(
    ("name", "declared", "message"),
    [
        ("size", 3, "has no help"),
        ("device", setting("cpu", "Help."), "already uses"),
        ("shuffle", setting(True, "Help."), "true by default"),
    ],
)
def test_options_that_cannot_be_flags_are_refused(name, declared, message):
    options = dataclass(type("Options", (), {"__annotations__": {name: object}, name: declared}))
    with pytest.raises(UserError, match=message):
        Evaluator(name="mine", job=print, options=options)


def test_flags_are_read_alike_from_a_yaml_file_and_python():
    pg19 = find_evaluator("pg19")
    expected = pg19.parse_flags(
        {"data": [Path("my books")], "lengths": (200, 400), "split": "-x", "trust_code": True}
    )
    assert expected[0].data == ("my books",) and expected[1].trust_code
    from_yaml = {
        "data": "my books",
        "lengths": ["200", "4e2"],
        "split": "-x",
        "trust_code": True,
        "limit": None,
    }
    assert pg19.parse_flags(from_yaml) == expected
    with pytest.raises(UserError, match="Did you mean --lengths"):
        pg19.parse_flags({"length": 200})
    with pytest.raises(UserError, match="--data is required"):
        find_evaluator("choice").parse_flags({})
