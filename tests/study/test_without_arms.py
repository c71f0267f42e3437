"""A study that trains nothing, and only evaluates pretrained models."""

import json

import pytest

from support.mock_hub import connected, running_hub
from support.studies import parse_flags
from support.video_benchmarks import mvbench_files, video_mme_files
from support.video_models import tiny_video_model
from trapezia.errors import UserError
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import open_study

PRESET = "aperture-video-qa"
SMALL = {
    "smoke": False,
    "baselines.omni-7b": None,
    **{f"evaluations.{name}.frames": 2 for name in ("mvbench", "video-mme")},
    **{f"evaluations.{name}.readouts": ["exact", "ppe"] for name in ("mvbench", "video-mme")},
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan(preset, overrides, **options):
    return {
        step.name: step for step in plan_steps(load_study(preset, overrides), StudyFolder.at("/s"), **options)
    }


def test_the_preset_evaluates_both_models_on_both_benchmarks_after_a_smoke_test(cli):
    steps = plan(PRESET, {})
    real = [f"{name}-baseline-omni-{size}" for size in ("3b", "7b") for name in ("mvbench", "video-mme")]
    assert list(steps) == [prefix + name for prefix in ("smoke-", "") for name in (*real, "report")]
    assert list(plan(PRESET, {}, smoke_only=True)) == list(steps)[:5]
    assert all(steps[name].needs == ["smoke-report"] for name in real) and steps["report"].needs == real
    assert (parse_flags(steps[f"smoke-{real[0]}"]).limit, parse_flags(steps[real[0]]).limit) == ("2", None)
    assert len(cli("study", "--config", PRESET, "--dry_run", "--json").json["scripts"]) == 6
    assert "trains nothing" in cli("plan", "--study", PRESET).out


def test_text_models_are_compared_in_bytes_and_take_no_video_evaluation_beside_arms():
    books = {"evaluations": {"books": {"command": "eval pg19"}}}
    steps = plan(PRESET, {"smoke": False, "baselines": {"a": "lab/a", "b": "lab/b"}, **books})
    assert list(steps) == ["books-bytes-baseline-a", "books-bytes-baseline-b", "report"]
    assert steps["report"].command[:3] == ["compare", "/s/baselines/a", "/s/baselines/b"]
    choice = {"evaluations.clips": {"command": "eval choice", "data": "own.json"}, "baselines.a": "lab/a"}
    assert "clips-baseline-a" not in plan("tiny", choice)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.steps": 5}, "train has no effect, because the study has no arms"),
        ({"seeds": [1, 2]}, "seeds has no effect"),
        ({"baselines": {}}, "give it `baselines` and `evaluations`"),
        ({"evaluations.state": {"command": "probe state"}}, "evaluations.state has no effect"),
        ({"evaluations.mvbench.readouts": ["width_feature"]}, "mvbench cannot run: .* needs trained weights"),
    ],
)
def test_what_it_cannot_do_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        plan(PRESET, overrides)


def test_the_preset_is_fetched_and_then_runs_offline_to_its_report(cli, tmp_path, monkeypatch):
    model = tiny_video_model(tmp_path / "made", "qwen2_5_omni")
    study, folder = load_study(PRESET, SMALL), StudyFolder.at("out")
    steps = plan_steps(study, folder)
    with running_hub() as hub, connected(hub, tmp_path / "home", monkeypatch):
        hub.publish("Qwen/Qwen2.5-Omni-3B", {path.name: path.read_bytes() for path in model.iterdir()})
        hub.publish("OpenGVLab/MVBench", mvbench_files())
        hub.publish("lmms-lab/Video-MME", video_mme_files())
        with pytest.raises(UserError, match="not staged"), open_study(study, steps, folder, offline=True):
            pass
        fetched = cli("fetch", "--config", PRESET, "--set", "baselines.omni-7b=null", "--json").json
        assert list(fetched["downloads"].values()) == ["fetched"] * 3

        hub.log.clear()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("trapezia.eval.choice.video.MAX_REPLY_TOKENS", 2)
        assert [each.stamps for each in plan_steps(study, folder)] == [each.stamps for each in steps]
        with open_study(study, steps, folder, offline=True):
            assert [cli(*step.command).status for step in steps] == [0, 0, 0]
        assert hub.log == []

    report = json.loads(folder.report.with_suffix(".json").read_text())
    scopes = {name: (own["scope"], own["questions"]) for name, own in report["results"]["omni-3b"].items()}
    assert scopes == {"mvbench": ("only 3 of MVBench's 20 tasks", 5), "video-mme": ("Video-MME", 6)}
    assert cli("aperture", "compare", "out", "--json").json["contrasts"] == report["contrasts"] != []
