"""The wheel, in an environment outside the checkout that holds its base dependencies and nothing else.

Those are linked from the environment of the tests, since installing them takes minutes and a network.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
FOLDERS = ("kernels", "models", "data", "eval", "train", "slurm")
# A CUDA build of torch brings the Triton that it needs.
WITH_TORCH = {"triton"}

IMPORT_EVERYTHING = """
import contextlib, importlib, json, sys
lacking = {}
for name in sys.argv[1:]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs there
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        lacking[name] = error.name
print(json.dumps(lacking))
"""


def succeed(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(skip_outside_ci):
    """The files that a clone would have."""
    if not (CHECKOUT / ".git").exists():
        skip_outside_ci("needs a git checkout")
    names = succeed("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    return [name for name in names.split("\0") if name and os.path.lexists(CHECKOUT / name)]


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    """Built by way of the source archive, so that both are checked."""
    clone = tmp_path_factory.mktemp("clone")
    for name in sources:
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, clone / name, follow_symlinks=False)
    succeed(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
    [built] = clone.glob("dist/*.whl")
    return built


def needed_by(requirements):
    """Every distribution that pip would install for these, by its name."""
    found, waiting = {}, [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, extra = waiting.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            name = canonicalize_name(requirement.name)
            new = {"", *requirement.extras} - found.setdefault(name, set())
            found[name] |= new
            waiting += [(Requirement(text), each) for text in metadata.requires(name) or () for each in new]
    return {name: metadata.distribution(name) for name in found}


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of the new environment, from an empty folder and with an empty cache."""
    root, work = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("work")
    venv.create(root, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
    for distribution in needed_by(PROJECT["dependencies"]).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    # With no index, this fails unless every requirement of the wheel is met already.
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", root / "bin" / "python"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    succeed(*pip, "install", "--no-index", wheel, env=variables, cwd=work)
    variables |= {"TRAPEZIA_CACHE": str(work / "cache"), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}

    def run(program, *words):
        command = [root / "bin" / program, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=work)

    return run


def printed(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_wheel_holds_every_file_of_the_package_and_nothing_beside_it(sources, wheel):
    own = {f"trapezia/{name}" for name in sources if name.split("/")[0] in FOLDERS}
    own |= {name for name in sources if name.startswith("trapezia/") and not (CHECKOUT / name).is_symlink()}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == own
    assert {".yaml", ".sbatch", ".cpp", ".h", ".html", ".css"} <= {Path(name).suffix for name in held}


def test_every_package_that_the_code_imports_is_declared(wheel):
    archive, imported = zipfile.ZipFile(wheel), set()
    for name in (name for name in archive.namelist() if name.endswith(".py")):
        for node in ast.walk(ast.parse(archive.read(name))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names]
                imported |= {module.split(".")[0] for module in modules}
    extras = [texts for extra, texts in PROJECT["optional-dependencies"].items() if extra != "dev"]
    texts = [text for group in (PROJECT["dependencies"], *extras) for text in group]
    declared = {canonicalize_name(Requirement(text).name) for text in texts} | WITH_TORCH
    owners = {"fla": ["flash-linear-attention"], **metadata.packages_distributions()}  # not installed here
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names - {"trapezia", "compression"}  # in Python from 3.14
        if declared.isdisjoint(map(canonicalize_name, owners.get(module, [module])))
    }
    assert undeclared == set()


def test_only_the_adapters_to_optional_packages_need_them_to_import(wheel, installed):
    files = [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")]
    modules = [name[:-3].replace("/", ".") for name in files if not name.endswith("__main__.py")]
    lacking = printed(installed("python", "-c", IMPORT_EVERYTHING, *modules))
    assert {name: package for name, package in lacking.items() if ".kernels.triton." not in name} == {
        "trapezia.data.huggingface": "transformers",
        "trapezia.models.huggingface": "transformers",
        "trapezia.models.huggingface_cache": "transformers",
        "trapezia.eval.harness.generation": "lm_eval",
        "trapezia.eval.harness.job": "lm_eval",
        "trapezia.eval.harness.model": "lm_eval",
    }


@pytest.fixture(scope="module")
def demo(installed):
    short = ["train.steps=20", "train.ranks=1", "data.max_tokens=100000", "train.validation.tokens=2048"]
    short += ["evaluations.held-out.lengths=[256]", "evaluations.held-out.limit=8"]
    return printed(installed("trapezia", "demo", "--json", "--set", *short))


def test_a_short_demo_compiles_the_kernels_and_reports(demo):
    runs = [json.loads(path.read_text()) for path in Path(demo["out"]).glob("runs/*/*/run.json")]
    assert [(run["backend"], run["commit"]) for run in runs] == [("cpu", None)] * 2
    assert "non-rotary" in Path(demo["report"]).read_text()


def test_the_paper_s_study_writes_its_job_scripts(installed):
    scripts = printed(installed("trapezia", "study", "--config", "paper", "--dry_run", "--json"))["scripts"]
    assert scripts and all(str(CHECKOUT) not in Path(script).read_text() for script in scripts)


def test_a_command_that_needs_an_extra_names_it(demo, installed, tmp_path):
    run, tokenizer = Path(demo["out"], "runs/rotary/seed-42"), Path(demo["out"], "tokenizer.model")
    (tmp_path / "clip.mp4").write_bytes(b"never read")
    (tmp_path / "clips.jsonl").write_text('{"content": [{"type": "video", "path": "clip.mp4"}]}\n')
    commands = {
        "lm-eval": ["eval", "tasks", run, "--tasks", "piqa"],
        "media": ["prepare", tmp_path / "clips.jsonl", "--tokenizer", tokenizer, "--out", tmp_path / "set"],
    }
    for extra, words in commands.items():
        done = installed("trapezia", *words)
        assert done.returncode == 2 and f".[{extra}]" in done.stderr, done.stderr
