"""The tutorial, run in a shell as it is written, but with fewer steps and seeds."""

import json
import subprocess
import sys

import pytest

from support.manual import ROOT, code_blocks, example


def verdicts(report):
    return {row["verdict"] for row in report["differences"] if row["measure"].startswith("perplexity/")}


@pytest.mark.slow
def test_the_tutorial_goes_from_text_to_an_answer(cli, tmp_path):
    study_file = example("rotation.yaml").replace("steps: 300", "steps: 20").replace("[1, 2, 3]", "[1, 2]")
    (tmp_path / "rotation.yaml").write_text(study_file)
    programs = f'python() {{ "{sys.executable}" "$@"; }}; trapezia() {{ python -m trapezia "$@"; }}'
    script = "\n".join([programs, *code_blocks(ROOT / "docs" / "tutorial.md", "sh")])
    subprocess.run(
        ["bash", "-e", "-c", script.replace("--steps 300", "--steps 20")], cwd=tmp_path, check=True
    )

    runs = tmp_path / "runs"
    assert (tmp_path / "report.html").is_file()
    assert verdicts(cli("compare", runs / "plain", runs / "rotary", "--json").json) == {"one seed"}
    study = json.loads((runs / "rotation" / "report.json").read_text())
    assert verdicts(study) and verdicts(study) <= {"better", "worse", "unclear"}
