"""Which folders `compare` takes, how it sorts them into arms, and what it says of their settings."""

import json
import subprocess
import sys

import pytest
import yaml

from support.simulated_runs import row_of, simulated_run
from trapezia.eval.report.compare import paper_model
from trapezia.eval.report.runs import flatten
from trapezia.eval.results import read_result, variant_folder
from trapezia.study.config import load_study
from trapezia.study.folder import DESCRIPTION, StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.steps import describe_steps
from trapezia.train.config import load_config, to_yaml


def arms_of(report):
    return {
        group["name"]: {arm["name"]: [run["seed"] for run in arm["runs"]] for arm in group["arms"]}
        for group in report["groups"]
    }


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ([{"lr": 1}, {"lr": 2}], {"": {"r0": [1], "r1": [1]}}),
        (
            [{"lr": 1}, {"lr": 2}, {"lr": 2, "seed": 2}, {"lr": 1, "seed": 2}],
            {"": {"lr=1": [1, 2], "lr=2": [1, 2]}},
        ),
        ([{"seed": 1}, {"seed": 2}], {"": {"r0": [1], "r1": [2]}}),
        ([{"arm": "a"}, {"arm": "a"}], {"": {"a (r0)": [1], "a (r1)": [1]}}),
        ([{"arm": "a"}, {"arm": "a", "seed": 2}], {"": {"a": [1, 2]}}),
        ([{"arm": "a", "group": "x"}, {"arm": "a", "group": "y"}], {"": {"x": [1], "y": [1]}}),
        (
            [{"arm": arm, "group": group} for arm in "ba" for group in "xy"],
            {"x": {"b": [1], "a": [1]}, "y": {"b": [1], "a": [1]}},
        ),
    ],
)
def test_runs_are_sorted_into_groups_and_arms(cli, tmp_path, configs, expected):
    runs = [simulated_run(tmp_path / f"r{index}", **config) for index, config in enumerate(configs)]
    found = arms_of(cli("compare", *runs, "--json").json)
    assert found == expected
    assert [list(arms) for arms in found.values()] == [list(arms) for arms in expected.values()]


def test_every_differing_setting_is_listed(cli, tmp_path):
    first = simulated_run(tmp_path / "a", model={"rope_fraction": 0.0, "d_model": 64})
    second = simulated_run(tmp_path / "b", model={"rope_fraction": 0.5, "d_model": 64}, compile=True)
    attempts = [{"backend": "chunked", "time": 1}, {"backend": "cpu", "time": 2}]
    second.folder.provenance.write_text(json.dumps({"data_fingerprint": "d", "attempts": attempts}))
    first.pg19()
    second.pg19(precision="bf16")
    assert cli("compare", first, second, "--json").json["groups"][0]["differing_settings"] == {
        "model.rope_fraction": {"a": ["0"], "b": ["0.5"]},
        "compile": {"a": ["–"], "b": ["true"]},
        "run: backend": {"a": ["cpu"], "b": ["chunked", "cpu"]},
        "pg19: precision": {"a": ["fp32"], "b": ["bf16"]},
    }


def test_results_need_no_run(cli, tmp_path):
    run = simulated_run(tmp_path / "run")
    run.pg19()
    run.pg19(name="removed", intervention="removal")
    results = run.folder.evaluation(40)
    report = cli("compare", results / "pg19", results / "removed", "--json").json
    assert row_of(report, "pg19", "perplexity/2000")["over"] == "books"
    assert list(report["groups"][0]["differing_settings"]) == ["pg19: intervention"]
    assert (
        row_of(cli("compare", run, results, "--json").json, "pg19", "perplexity/2000")["verdict"] == "equal"
    )


def test_only_the_evaluations_that_are_named_are_read(cli, tmp_path):
    run = simulated_run(tmp_path / "run")
    run.pg19()
    run.corpus()

    def read(*names):
        report = cli("compare", run, "--json", "--evaluations", *names).json
        return {row["evaluation"] for row in report["differences"]} - {
            "metrics/loss",
            "metrics/validation_loss",
        }

    assert (read("pg19", "absent"), read()) == ({"pg19"}, set())


def test_results_are_matched_by_their_settings_whichever_came_first(cli, tmp_path):
    runs = simulated_run(tmp_path / "a"), simulated_run(tmp_path / "b", 0.05)
    for run, (first, second) in zip(runs, (("fp32", "bf16"), ("bf16", "fp32")), strict=True):
        run.pg19(precision=first)
        run.pg19(precision=second, name="later")
        later = run.folder.evaluation(40) / "later"
        later.rename(variant_folder(later.with_name("pg19"), read_result(later)))
    report = cli("compare", *runs, "--json").json
    assert len({row["evaluation"] for row in report["differences"] if row["over"] == "books"}) == 2
    assert report["groups"][0]["differing_settings"] == {}


def preset(name, **overrides):
    return yaml.safe_load(to_yaml(load_config(name, overrides)))


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("187m", {"seed": 7, "batch.micro": 2}, "187M rotary"),
        ("444m", {"model.rope_fraction": 0}, "444M non-rotary"),
        ("187m", {"model.rope_fraction": 1}, None),
        ("187m", {"steps": 1000}, None),
        ("187m", {"optimizer.lr": 1.5e-3}, None),
        ("187m", {"model.vocab_size": 32000}, None),
        ("187m", {"data.mix": {"web": 1, "code": 1}}, None),
        ("187m", {"model.dynamics": "static"}, None),
        ("187m", {"model.picture_features": 192}, None),
        ("187m", {"optimizer.cooldown_steps": 1000}, None),
        ("187m", {"optimizer.cosine_steps": 400_000}, None),
        ("187m", {"optimizer.decayed": "matrices"}, None),
        ("187m-siso", {}, None),
        ("tiny", {}, None),
    ],
)
def test_only_the_papers_recipe_counts_as_the_papers(name, overrides, expected):
    assert paper_model(flatten(preset(name, **overrides))) == expected


def test_published_figures_stand_beside_those_of_the_whole_protocol(cli, tmp_path):
    paper = simulated_run(tmp_path / "paper", reached=20, **preset("187m"))
    other = simulated_run(tmp_path / "other", reached=20, **preset("187m", **{"model.rope_fraction": 1}))
    paper.longbench()
    paper.tasks(limit=20)
    report = cli("compare", paper, other, "--json").json
    published = report["groups"][0]["published"]
    assert [(row["arm"], row["published"]) for row in published] == [
        ("paper", figure) for figure in (16.18, 32.97, 43.43, 9.53)
    ]
    whole = row_of(report, "longbench", "mean")["baseline_value"]
    assert [row["ours"] for row in published] == [None, None, None, whole]
    assert "not measured here" in " ".join(cli("compare", paper, other).out.split())
    assert "ublished" not in cli("compare", other).out


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({"protocol": {"max_prompt_tokens": 2048}}, "LongBench-E"),
        ({"data": {"files": {"trec": "trec_e.jsonl", "lcc": "lcc.jsonl"}}}, "LongBench"),
        ({"protocol": {"num_fewshot": {"trec": 5}}}, "LongBench-E (few-shot)"),
    ],
)
def test_another_protocol_does_not_stand_beside_the_published_figure(cli, tmp_path, change, title):
    run = simulated_run(tmp_path / "paper", reached=20, **preset("187m"))
    run.result("longbench", run.longbench(), **change)
    report = cli("compare", run, "--json").json
    assert report["groups"][0]["published"][-1]["ours"] is None
    assert row_of(report, "longbench", "mean")["title"] == title


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.yaml", "seed: [", "config.yaml, line 1, is not valid YAML"),
        ("config.yaml", "seed: 1", "config.yaml is not a run's configuration"),
        ("run.json", "{", "run.json is not valid JSON"),
        ("metrics.jsonl", '{"step": "one"}\n', "metrics.jsonl does not hold a record of numbers"),
        ("metrics.jsonl", "[1]\n", "metrics.jsonl does not hold a record of numbers"),
        ("eval/step-00000040/pg19/records.jsonl", "", "records.jsonl has 0 of its"),
    ],
)
def test_a_damaged_file_is_named(cli, tmp_path, file, content, message):
    run = simulated_run(tmp_path / "run")
    run.pg19()
    (run.folder.path / file).write_text(content)
    assert message in cli("compare", run).error


def test_what_is_not_a_run_is_refused_with_a_way_out(cli, tmp_path):
    run = simulated_run(tmp_path / "study" / "runs" / "a")
    run.folder.checkpoint(40).mkdir(parents=True)
    assert "is not a folder" in cli("compare", run, tmp_path / "absent").error
    assert "is given twice" in cli("compare", run, f"{run}/../a").error
    assert f"such as {run}" in cli("compare", tmp_path / "study").error
    assert f"Give its run, {run}" in cli("compare", run.folder.checkpoint(40)).error
    assert "no metrics or results yet" in cli("compare", simulated_run(tmp_path / "new", reached=0)).error
    run.result("pg19", [{"item": "a"}])
    assert "does not hold pg19 records" in cli("compare", run).error


def test_a_report_needs_no_torch(tmp_path):
    run = simulated_run(tmp_path / "run")
    script = "import sys; from trapezia.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "compare", str(run)], check=True, capture_output=True)


def test_a_studys_folder_stands_for_the_runs_that_it_has_begun(cli, tmp_path):
    file, study = tmp_path / "study.yaml", tmp_path / "study"
    arms = {"z-plain": {"model.rope_fraction": 0}, "rotary": {"model.rope_fraction": 0.5}}
    file.write_text(json.dumps({"extends": "tiny", "arms": arms, "seeds": [1, 2]}))
    study.mkdir()
    steps = describe_steps(plan_steps(load_study(file), StudyFolder(study)))
    DESCRIPTION.write(study / "study.json", {"folder": str(study), "steps": steps})
    study = study.rename(tmp_path / "moved")
    assert "no run to report yet" in cli("compare", study).error

    begun = ("z-plain", 1), ("z-plain", 2), ("rotary", 1)
    runs = [simulated_run(study / "runs" / arm / f"seed-{seed}", seed=seed, arm=arm) for arm, seed in begun]
    for run in runs:
        run.pg19()
        run.pg19(name="by-hand")
    assert cli("compare", study, "--json").json == cli("compare", *runs, "--evaluations=pg19", "--json").json
    assert row_of(cli("compare", study, "--evaluations=by-hand", "--json").json, "by-hand", "perplexity/2000")
