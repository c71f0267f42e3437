"""The runs of a study agree on a backend. Stand-in trials give the verdicts that a GPU would."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support.studies import parse_training
from support.tiny_data import tiny_dataset
from trapezia.models.trial import Verdict
from trapezia.ranks import Ranks
from trapezia.runs import RunFolder
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import open_study
from trapezia.train import provenance
from trapezia.train.backend import agree_within_study, store_choice
from trapezia.train.distributed import DistContext
from trapezia.train.feed import describe_sampler, open_sampler

PLAIN, ROTARY = {"model.rope_fraction": 0}, {"model.rope_fraction": 0.5}
FASTER_UPSTREAM, FASTER_TRITON = {"triton": 2, "mamba_ssm": 1}, {"triton": 1, "mamba_ssm": 2}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return tiny_dataset(tmp_path_factory.mktemp("set"), documents=40)


@pytest.fixture
def open_arms(dataset, tmp_path, monkeypatch):
    folder = StudyFolder(tmp_path / "out")
    for name, value in folder.variables.items():
        monkeypatch.setenv(name, value)

    def configs(**arms):
        train = {
            "extends": "187m-siso",
            "data.path": str(dataset),
            "model.vocab_size": 384,
            "precision": "bf16",
        }
        study = load_study("tiny", {"train": train, "arms": arms, "evaluations": {}})
        with open_study(study, steps := plan_steps(study, folder), folder):
            return [parse_training(step) for step in steps if step.trains]

    return configs


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr("trapezia.models.backend.unavailable", lambda *_: None)

    def choose(config, seconds):
        monkeypatch.setattr(
            "trapezia.models.backend.try_backend", lambda name, *_, **__: Verdict(seconds=seconds[name])
        )
        return agree_within_study(config, DistContext(Ranks(), torch.device("cuda")))

    return choose


def test_later_runs_follow_the_first_whatever_their_own_clocks_say(open_arms, start, monkeypatch):
    first, second = open_arms(a=PLAIN, b=PLAIN | {"optimizer.lr": 0.1})
    assert [start(first, FASTER_UPSTREAM), start(second, FASTER_TRITON)] == ["mamba_ssm"] * 2
    assert start(replace(second, backend="triton"), FASTER_UPSTREAM) == "triton"
    monkeypatch.delenv("TRAPEZIA_STUDY")
    assert start(second, FASTER_TRITON) == "triton"


@pytest.mark.parametrize(
    "sibling", [ROTARY, PLAIN | {"data.reset_documents": True}], ids=["rotary", "resets"]
)
def test_the_first_run_takes_no_backend_that_a_sibling_cannot_use(open_arms, start, sibling):
    assert [start(config, FASTER_UPSTREAM) for config in open_arms(a=PLAIN, b=sibling)] == ["triton"] * 2


def test_an_arm_added_later_does_not_follow_onto_a_backend_that_is_unfit_for_it(open_arms, start, capfd):
    assert start(open_arms(a=PLAIN)[0], FASTER_UPSTREAM) == "mamba_ssm"
    assert start(open_arms(a=PLAIN, b=ROTARY)[1], FASTER_UPSTREAM) == "triton"
    assert "other runs use the mamba_ssm backend" in capfd.readouterr().err


def test_a_run_from_before_choices_were_stored_has_chosen_for_the_rest(open_arms, start):
    (begun,) = open_arms(a=PLAIN)
    run = RunFolder(Path(begun.run_dir))
    provenance.record_attempt(
        run, replace(begun, backend="triton"), describe_sampler(open_sampler(begun)), None, {}
    )
    run.metrics.write_text('{"step": 1, "loss": 1}\n')
    assert start(open_arms(a=PLAIN, b=PLAIN | {"optimizer.lr": 0.1})[1], FASTER_UPSTREAM) == "triton"


def test_runs_that_choose_at_once_all_get_one_choice(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        taken = set(threads.map(lambda number: store_choice(tmp_path, "cuda", f"choice {number}"), range(16)))
    assert len(taken) == 1 and [path.name for path in (tmp_path / "backend").iterdir()] == ["cuda"]
