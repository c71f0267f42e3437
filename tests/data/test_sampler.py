import os
import threading

import numpy as np
import pytest

from support.prepared import dataset_of
from trapezia.data.batch import NO_LOSS, rank_indices, read_ahead, step_indices
from trapezia.data.dataset import open_dataset
from trapezia.data.sampler import Sampler
from trapezia.errors import UserError


@pytest.fixture
def counting(tmp_path):
    """Each token is its position: 21 of validation, then 50 samples of context 8, in shards of 13."""
    return open_dataset(dataset_of(tmp_path / "counting", range(21 + 404), 13, validation_tokens=21))


def test_an_epoch_predicts_each_training_token_once(counting):
    sampler = Sampler([counting], context=8, seed=0)
    for epoch in range(0, 50), range(50, 100):
        batch = sampler.batch(epoch)
        assert sorted(batch.targets.ravel()) == list(range(22, 422))
        assert (batch.targets == batch.inputs + 1).all() and (np.diff(batch.inputs) == 1).all()
        assert sorted(batch.inputs[:, 0]) != batch.inputs[:, 0].tolist()
    assert batch.inputs.dtype == batch.targets.dtype == np.int64 and batch.resets is None
    assert sampler.target_count(epoch) == (batch.targets != NO_LOSS).sum()


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_a_step_is_the_same_on_any_number_of_ranks(counting, ranks):
    whole = Sampler([counting], context=8, seed=3).batch(step_indices(8, 6))
    shares = [
        Sampler([counting], context=8, seed=3).batch(rank_indices(8, 6, r, ranks)) for r in range(ranks)
    ]
    assert np.array_equal(np.concatenate([share.inputs for share in shares]), whole.inputs)
    assert np.array_equal(whole[: 6 // ranks].targets, shares[0].targets)
    assert not np.array_equal(
        Sampler([counting], context=8, seed=4).batch(range(48, 54)).inputs, whole.inputs
    )


def test_a_mix_goes_through_each_set_once_an_epoch_and_warns_of_repeats(counting, tmp_path):
    small = open_dataset(dataset_of(tmp_path / "small", range(1000, 1081), 100))
    sampler = Sampler([counting, small], [5, 1], context=8, seed=0)
    starts = sampler.batch(range(60)).inputs[:, 0]
    assert sorted(starts) == [*range(21, 421, 8), *range(1000, 1080, 8)]
    assert sampler.repeat_warnings(60) == []
    (warning,) = Sampler([counting, small], [1, 1], context=8, seed=0).repeat_warnings(60)
    assert str(small.path) in warning and "3.00 epochs" in warning
    assert sampler.fingerprint == Sampler([counting, small], [10, 2], context=8, seed=0).fingerprint
    assert sampler.fingerprint != Sampler([counting, small], [4, 1], context=8, seed=0).fingerprint


def test_resets_mark_the_token_after_eos(tmp_path):
    dataset = open_dataset(dataset_of(tmp_path / "set", [5, 6, 0, 7, 0, 8, 0, 9], 100))
    batch = Sampler([dataset], context=7, seed=0, reset_documents=True).batch([0])
    assert batch.inputs[batch.resets].tolist() == [7, 8]


@pytest.mark.parametrize(("limit", "samples", "scored"), [(10**7, 3, 20), (16, 2, 16), (3, 1, 3), (0, 0, 0)])
def test_validation_scores_each_token_once_and_nothing_past_its_end(counting, limit, samples, scored):
    sampler = Sampler([counting], context=8, seed=0)
    assert sampler.validation_samples(limit) == samples
    batch = sampler.validation_batch(range(5), limit)
    assert batch.targets[batch.targets != NO_LOSS].tolist() == list(range(1, scored + 1))
    assert batch.inputs.min() >= 0 and batch.inputs.max() < 21


def test_sets_that_cannot_be_sampled_are_refused(counting, tmp_path):
    other = open_dataset(dataset_of(tmp_path / "other", range(100), 100, tokenizer="b"))
    with pytest.raises(UserError, match="different tokenizers"):
        Sampler([counting, other], context=8, seed=0)
    with pytest.raises(UserError, match="100 training tokens, and one sample needs 101"):
        Sampler([other], context=100, seed=0)


def test_the_reads_of_a_batch_are_all_under_way_at_once(tmp_path, monkeypatch):
    sampler = Sampler([open_dataset(dataset_of(tmp_path / "set", range(999), 999))], context=8, seed=0)
    meeting, pread = threading.Barrier(16, timeout=60), os.pread

    def pread_when_all_have_come(*arguments):
        meeting.wait()
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", pread_when_all_have_come)
    assert len(sampler.batch(range(16))) == 16


def test_reading_runs_ahead_by_its_depth_and_fails_in_order():
    fetched = threading.Semaphore(0)
    asked = []

    def fetch(indices):
        asked.append(indices[0])
        fetched.release()
        if indices[0] == 2:
            raise UserError("third")
        return indices[0]

    with read_ahead(fetch, ([step] for step in range(10**9)), depth=3) as batches:
        assert all(fetched.acquire(timeout=60) for _ in range(3)) and sorted(asked) == [0, 1, 2]
        (first, waited), (second, _) = next(batches), next(batches)
        assert (first, second) == (0, 1) and waited >= 0
        with pytest.raises(UserError, match="third"):
            next(batches)
    assert max(asked) <= 4
