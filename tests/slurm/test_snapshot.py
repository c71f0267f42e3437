"""Jobs run the user's code as it was when they were submitted."""

import os
import subprocess
import sys
from pathlib import Path

from trapezia.eval.user_code import code_fingerprint
from trapezia.slurm.scripts import Job, take_snapshot, write_script
from trapezia.slurm.site import Site
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.steps import Step, parse_action

# Stands in for the job's interpreter.
SHOW = f"""#!{sys.executable} -P
from trapezia.eval.user_code import code_fingerprint, load_attribute
rates = [load_attribute(name)() for name in ("forget.py:rate", "lab_forget:rate")]
print(*rates, code_fingerprint("forget.py:rate"))
"""
SHOW_EVALUATOR = f"""#!{sys.executable} -P
from trapezia.eval.registry import find_evaluator
print(find_evaluator("eval my_evals.py:mine").title)
"""
EVALUATOR = """
import lab_titles
from trapezia.eval.evaluator import Evaluator
mine = Evaluator(name="mine", job=print, title=lab_titles.TITLE + " {}")
"""


def test_an_edit_to_an_intervention_or_its_helper_does_not_reach_a_waiting_job(tmp_path, monkeypatch):
    def write(rate):
        Path("lab_rates.py").write_text(f"RATE = {rate}\n")
        for name in ("forget.py", "lab_forget.py"):
            Path(name).write_text(f"import lab_rates\ndef rate():\n    return lab_rates.RATE + {rate}\n")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    write(1)
    submitted = code_fingerprint("forget.py:rate")
    conditions = "--conditions", "forget.py:rate,layers=0:2", "lab_forget:rate"
    command = ["probe", "perplexity", "run", *conditions]
    step = Step("probe", command, "result.json", action=parse_action(command))
    Path("show").write_text(SHOW)
    Path("show").chmod(0o755)
    site, code = Site(python=str(tmp_path / "show")), take_snapshot(tmp_path / "code", [step])
    script = write_script(Job("probe", {None: step}), site, StudyFolder(tmp_path), tmp_path, code)

    write(100)
    done = subprocess.run(["bash", script], capture_output=True, text=True)
    assert done.stdout.split() == ["2", "2", submitted], done.stderr


def test_an_edit_to_the_user_s_evaluator_does_not_reach_a_waiting_job_and_renews_it(tmp_path, monkeypatch):
    def write(version):
        Path("lab_titles.py").write_text(f"TITLE = '{version}'\n")
        Path("my_evals.py").write_text(EVALUATOR.format(version))

    def plan():
        settings = {"arms": {"one": {}}, "evaluations": {"mine": {"command": "eval my_evals.py:mine"}}}
        return plan_steps(load_study("tiny", settings), folder)[-2]

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    folder = StudyFolder(tmp_path / "out")
    write("submitted")
    step = plan()
    Path("show").write_text(SHOW_EVALUATOR)
    Path("show").chmod(0o755)
    site, code = Site(python=str(tmp_path / "show")), take_snapshot(tmp_path / "code", [step])
    script = write_script(Job("mine", {None: step}), site, folder, tmp_path, code)

    write("edited")
    done = subprocess.run(["bash", script], capture_output=True, text=True)
    assert done.stdout.split() == ["submitted", "submitted"], done.stderr
    assert plan().stamps["my_evals.py"] != step.stamps["my_evals.py"]
