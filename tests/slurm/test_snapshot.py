"""Jobs run the user's code as it was when they were submitted."""

import os
import subprocess
import sys
from pathlib import Path

from trapezia.eval.user_code import code_fingerprint
from trapezia.slurm.scripts import Job, write_script
from trapezia.slurm.site import Site
from trapezia.slurm.snapshot import take_snapshot
from trapezia.study.folder import StudyFolder
from trapezia.study.steps import Step

# Stands in for the job's interpreter.
SHOW = f"""#!{sys.executable} -P
from trapezia.eval.user_code import code_fingerprint, load_attribute
rates = [load_attribute(name)() for name in ("forget.py:rate", "lab_forget:rate")]
print(*rates, code_fingerprint("forget.py:rate"))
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
    step = Step("probe", ["probe", "perplexity", "run", *conditions], "result.json")
    Path("show").write_text(SHOW)
    Path("show").chmod(0o755)
    site, code = Site(python=str(tmp_path / "show")), take_snapshot(tmp_path / "code", [step])
    script = write_script(Job("probe", {None: step}), site, StudyFolder(tmp_path), tmp_path, code)

    write(100)
    done = subprocess.run(["bash", script], capture_output=True, text=True)
    assert done.stdout.split() == ["2", "2", submitted], done.stderr
