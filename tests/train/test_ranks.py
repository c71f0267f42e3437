"""Two ranks under the `deepspeed` launcher. One pair of processes plays every scene."""

import json
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load

from support.own_mixers import working_among_mixers
from support.plain_muon import MUON, check_against_torch
from support.scripted_ranks import masked
from support.tiny_data import tiny_dataset
from support.training import STEADY, column, final_weights, launcher, run_script, train_words
from trapezia.cli.main import main
from trapezia.runs import RunFolder

STAGES = (0, 1, 2, 3)
# As at the paper's size: several buckets, and an embedding that is larger than one.
SMALL_BUCKETS = "{zero_optimization: {reduce_bucket_size: 24000}}"
FICKLE = {"model.mixer": "lab.awkward:Fickle", "steps": 2, "checkpoint.every": 1}
CARRIED = {"data.carry_state": True, **STEADY}
NO_OVERLAP = {"deepspeed.settings": "{zero_optimization: {overlap_comm: false}}"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def outcomes(data, runs):
    def words(run, stage="auto", **more):
        settings = {"batch.micro": 2, "deepspeed.zero_stage": stage, "deepspeed.settings": SMALL_BUCKETS}
        return train_words(data, runs / run, settings | more)

    for node in ("a", "b"):
        (runs / node).mkdir()
        tiny_dataset(runs / node, documents=10, seed=ord(node), validation_tokens=0)
    apart = [[0, "on_its_own_disk", str(runs / "a")], [1, "on_its_own_disk", str(runs / "b")]]
    one_layer = {"model.mixer_options": "{both: false}"}
    scenes = {
        "own runs": (train_words(data, "run"), apart),
        "own data": (train_words("dataset", runs / "own data"), apart),
        "masked": (words("masked", **STEADY), [[None, "masked"]]),
        "indivisible": (words("indivisible", **{"batch.size": 7}), []),
        "one slow rank": (words("slow", steps=1), [[1, "without_fused_scan"]]),
        "full disk": (words("full", 1), [[1, "disk_full", 5]]),
        "nan": (words("nan", steps=3), [[1, "poisoned", [2]]]),
        "clock": (words("clock", steps=3), [[1, "overdue"]]),
        "other order": (words("other order", 1, **FICKLE), []),
        "other weights": (words("other weights", 1, **FICKLE | NO_OVERLAP | one_layer), []),
        "any order": (words("any order", 1, **FICKLE | NO_OVERLAP), []),
        "unsharded order": (words("unsharded order", **FICKLE), []),
        "unsharded weights": (words("unsharded weights", **FICKLE | one_layer), []),
    }
    for stage, rank, name in zip(
        STAGES, (0, 1, 0, 1), ("SIGUSR1", "SIGUSR1", "SIGTERM", "SIGTERM"), strict=True
    ):
        assert main(words(f"regrouped{stage}", stage, stop_at=2)) == 75
        scenes |= {
            f"whole{stage}": (words(f"whole{stage}", stage), []),
            f"stopped{stage}": (words(f"resumed{stage}", stage), [[rank, "signalled", 3, name]]),
            f"resumed{stage}": (words(f"resumed{stage}", stage), []),
            f"regrouped{stage}": (words(f"regrouped{stage}", stage, stop_at=5), []),
        }
    scenes |= {
        "muon": (words("muon", **MUON), []),
        "muon stopped": (words("muon resumed", **MUON, stop_at=2), []),
        "muon branch": (["train", f"--branch_from={runs}/muon resumed", f"--run_dir={runs}/muon branch"], []),
        "muon resumed": (words("muon resumed", **MUON), []),
    }
    assert main(words("restaged", 0, stop_at=2)) == 75
    for stage, stop_at in ((1, 3), (0, 4), (2, 6)):
        scenes[f"restaged{stage}"] = (words("restaged", stage, stop_at=stop_at), [])
    assert main(words("carried", **CARRIED, stop_at=2)) == 75
    scenes["carried"] = (words("carried", 2, **CARRIED, stop_at=5), [])
    with working_among_mixers(runs):
        assert main(words("one order", **FICKLE)) == 0
        return run_script(runs / "script", scenes)


def statuses(outcome):
    return [rank["status"] for rank in outcome]


@pytest.mark.parametrize("stage", STAGES)
def test_two_ranks_give_the_losses_of_one(outcomes, runs, finished, stage):
    assert statuses(outcomes[f"whole{stage}"]) == [0, 0]
    run = runs / f"whole{stage}"
    assert column(run, "loss") == pytest.approx(column(finished, "loss"), abs=1e-5)
    assert column(run, "grad_norm") == pytest.approx(column(finished, "grad_norm"), rel=1e-4)
    assert column(run, "validation_loss") == pytest.approx(column(finished, "validation_loss"), abs=1e-5)
    expected = load(final_weights(finished))
    for name, weight in load(final_weights(run)).items():
        assert (weight - expected[name]).abs().mean() < 1e-5, name
    assert outcomes[f"whole{stage}"][1]["err"] == ""


@pytest.mark.parametrize("stage", STAGES)
def test_two_ranks_give_the_diagnostics_of_one(outcomes, runs, finished, stage):
    [found], [expected] = (RunFolder(run).read_diagnostics() for run in (runs / f"whole{stage}", finished))
    for ours, theirs in zip(*([*each["layers"], each["other"]] for each in (found, expected)), strict=True):
        for name in ("grad_norm", "update_norm", "weight_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name


def test_a_carried_state_moves_from_one_rank_to_two_and_back(outcomes, runs, cli, data, tmp_path):
    assert statuses(outcomes["carried"]) == [75, 75]
    for run in (runs / "carried", tmp_path):
        assert cli(*train_words(data, run, CARRIED)).status == 0
    assert column(runs / "carried", "loss") == pytest.approx(column(tmp_path, "loss"), abs=1e-5)


def test_ranks_with_unequal_numbers_of_targets_give_the_losses_of_one(outcomes, runs, cli, data, tmp_path):
    with masked():
        assert cli(*train_words(data, tmp_path, STEADY)).status == 0
    assert column(runs / "masked", "loss") == pytest.approx(column(tmp_path, "loss"), abs=1e-5)
    assert column(runs / "masked", "grad_norm") == pytest.approx(column(tmp_path, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_a_signal_to_one_rank_stops_both_and_the_run_resumes_exactly(outcomes, runs, stage):
    assert statuses(outcomes[f"stopped{stage}"]) == [75, 75]
    assert all(
        "Stopped by SIG" in rank["err"] and "at step 3 " in rank["err"]
        for rank in outcomes[f"stopped{stage}"]
    )
    assert "Resuming from step 3" in outcomes[f"resumed{stage}"][0]["err"]
    assert column(runs / f"resumed{stage}", "loss") == column(runs / f"whole{stage}", "loss")
    assert final_weights(runs / f"resumed{stage}") == final_weights(runs / f"whole{stage}")


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_run_moves_from_one_rank_to_two_and_back(outcomes, runs, cli, data, finished, stage):
    run = runs / f"regrouped{stage}"
    assert statuses(outcomes[f"regrouped{stage}"]) == [75, 75]
    assert "Resuming from step 5" in cli(*train_words(data, run, {"deepspeed.zero_stage": stage})).err
    assert [attempt["ranks"] for attempt in json.loads((run / "run.json").read_text())["attempts"]] == [
        1,
        2,
        1,
    ]
    assert column(run, "loss") == pytest.approx(column(finished, "loss"), abs=1e-5)
    assert not list(run.glob("checkpoints/.*"))


@pytest.mark.parametrize(("scene", "advice"), [("other order", "overlap_comm"), ("other weights", "by 0")])
def test_ranks_that_would_sum_unlike_gradients_stop_before_saving(outcomes, runs, scene, advice):
    assert statuses(outcomes[scene]) == [2, 2]
    message = outcomes[scene][0]["err"]
    assert "mixer.layers.0." in message and "mixer.layers.1." in message and advice in message
    assert not RunFolder(runs / scene).checkpoint_steps()


@pytest.mark.parametrize("scene", ["any order", "unsharded order"])
def test_without_overlap_or_sharding_the_order_of_the_gradients_is_free(outcomes, runs, scene):
    assert statuses(outcomes[scene]) == [0, 0]
    for name in ("loss", "grad_norm"):
        assert column(runs / scene, name) == pytest.approx(column(runs / "one order", name), rel=1e-4)


def test_without_sharding_the_ranks_may_use_other_weights(outcomes):
    assert statuses(outcomes["unsharded weights"]) == [0, 0]


def test_a_run_moves_between_stages_0_1_and_2(outcomes, runs, cli, data, finished):
    assert [statuses(outcomes[f"restaged{stage}"]) for stage in (1, 0, 2)] == [[75, 75]] * 3
    assert "with ZeRO 0" in cli(*train_words(data, runs / "restaged", {"deepspeed.zero_stage": 0})).err
    assert column(runs / "restaged", "loss") == pytest.approx(column(finished, "loss"), abs=1e-5)


@pytest.mark.slow
def test_a_default_step_sends_one_all_reduce_of_the_gradients(data):
    script = Path(__file__).parents[2] / "benchmarks" / "traffic.py"
    flags = ["--config=tiny", f"--data.path={data}", "--model.d_model=256", "--batch.micro=2"]
    done = subprocess.run([*launcher("--num_gpus=2"), script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [figures] = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert figures["zero_stage"] == 0
    assert 1 <= figures["ratio"] <= 1.1


def test_zero_3_is_not_resumed_on_another_number_of_ranks(outcomes, runs):
    assert statuses(outcomes["regrouped3"]) == [2, 2]
    assert "saved with ranks 1, not 2" in outcomes["regrouped3"][0]["err"]
    assert column(runs / "regrouped3", "step") == [1, 2]


def test_a_batch_that_the_ranks_cannot_divide_is_refused(outcomes, runs):
    assert statuses(outcomes["indivisible"]) == [2, 2]
    assert "batch.size is 7, which 2 ranks cannot share" in outcomes["indivisible"][0]["err"]
    assert not (runs / "indivisible").exists()


def test_all_ranks_take_the_back_end_that_each_can_run(outcomes, runs):
    assert statuses(outcomes["one slow rank"]) == [0, 0]
    assert json.loads((runs / "slow" / "run.json").read_text())["backend"] == "chunked"


def test_a_full_disk_at_one_rank_ends_both_and_spares_the_earlier_checkpoint(
    outcomes, runs, cli, data, finished
):
    assert statuses(outcomes["full disk"]) == [2, 2]
    for rank in outcomes["full disk"]:
        assert "No space left on device. The checkpoint of step 4 is intact." in rank["err"]
    assert [path.name for path in (runs / "full" / "checkpoints").iterdir()] == ["step-00000004"]
    assert "Resuming from step 4" in cli(*train_words(data, runs / "full")).err
    assert column(runs / "full", "loss") == pytest.approx(column(finished, "loss"), abs=1e-5)


def test_a_nan_at_one_rank_is_skipped_by_both(outcomes, runs):
    assert statuses(outcomes["nan"]) == [0, 0]
    assert column(runs / "nan", "skipped") == [None, True, None]


def test_one_clock_makes_both_ranks_save(outcomes, runs):
    assert RunFolder(runs / "clock").checkpoint_steps() == [1, 2, 3]


@pytest.mark.parametrize(
    ("scene", "message"), [("own runs", "that all nodes share"), ("own data", "different data")]
)
def test_nodes_that_do_not_share_their_files_are_refused(outcomes, scene, message):
    assert statuses(outcomes[scene]) == [2, 2]
    assert message in outcomes[scene][0]["err"]


def test_muon_follows_torch_and_resumes_and_branches_exactly(outcomes, runs, data):
    assert statuses(outcomes["muon stopped"]) == [75, 75]
    assert all(statuses(outcomes[name]) == [0, 0] for name in ("muon", "muon branch", "muon resumed"))
    check_against_torch(runs / "muon", data)
    assert len({final_weights(runs / name) for name in ("muon", "muon branch", "muon resumed")}) == 1
