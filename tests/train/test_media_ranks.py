"""Media on two ranks under the `deepspeed` launcher, where a rank's share of a batch may hold none."""

import pytest

from support.training import column, final_weights, media_words, run_script
from trapezia.cli.main import main
from trapezia.data.batch import rank_indices
from trapezia.runs import RunFolder
from trapezia.train.config import load_config
from trapezia.train.feed import open_sampler

pytestmark = pytest.mark.slow

STAGES = (1, 2, 3)
HYBRID = {"model.attention_every": 2, "model.mass_scales_step": False, "model.media_bias": False}
SETTINGS = {
    "steps": 5,
    "batch.size": 4,
    "batch.micro": 1,
    "model.readout": "width_feature",
    "model.mass_scales_step": True,
    "optimizer.lr": 3e-3,
    # Several buckets, and no weight that ZeRO 3 keeps whole.
    "deepspeed.settings": (
        "{zero_optimization: {reduce_bucket_size: 24000, stage3_param_persistence_threshold: 0}}"
    ),
}


@pytest.fixture(scope="module")
def runs(data, media, tmp_path_factory):
    runs = tmp_path_factory.mktemp("media-ranks")

    def words(run, stage, **more):
        return media_words(
            {data: 3, media: 1}, runs / run, {**SETTINGS, "deepspeed.zero_stage": stage, **more}
        )

    assert main(words("one", 1)) == 0
    assert main(words("one hybrid", 1, **HYBRID)) == 0
    scenes = {f"whole{stage}": (words(f"whole{stage}", stage), []) for stage in STAGES}
    scenes |= {"stopped": (words("resumed", 3, stop_at=3), []), "resumed": (words("resumed", 3), [])}
    scenes["hybrid"] = words("hybrid", 2, **HYBRID), []
    outcomes = run_script(runs / "script", scenes)
    for name, ranks in outcomes.items():
        assert [rank["status"] for rank in ranks] == [75 if name == "stopped" else 0] * 2, ranks
    return runs


def test_in_some_step_only_one_rank_has_media(runs):
    sampler = open_sampler(load_config(RunFolder(runs / "one").config))
    has_media = [
        {sampler.batch(rank_indices(step, 4, rank, 2)).media is not None for rank in range(2)}
        for step in range(5)
    ]
    assert {True, False} in has_media


@pytest.mark.parametrize("names", [*((f"whole{stage}", "one") for stage in STAGES), ("hybrid", "one hybrid")])
def test_two_ranks_give_the_losses_of_one(runs, names):
    two, one = (runs / name for name in names)
    for name in ("loss", "validation_loss", "validation_media_loss"):
        assert column(two, name) == pytest.approx(column(one, name), abs=1e-5)
    assert column(two, "grad_norm") == pytest.approx(column(one, "grad_norm"), rel=1e-4)


def test_they_resume_bit_for_bit(runs):
    assert column(runs / "resumed", "loss") == column(runs / "whole3", "loss")
    assert final_weights(runs / "resumed") == final_weights(runs / "whole3")
