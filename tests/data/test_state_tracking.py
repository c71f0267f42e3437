import numpy as np
import pytest

from trapezia.data.batch import NO_LOSS, step_indices
from trapezia.data.order import make_generator
from trapezia.data.state_tracking import TASKS, TaskBatches, TaskConfig, draw_held_out
from trapezia.errors import UserError


def answer(name, text):
    """Python's own parser and precedence, for arithmetic."""
    return eval(text.removesuffix("=")) % 3 if name == "arithmetic" else text.count("1") % TASKS[name].modulus


def spelled(name, ids):
    return "".join(TASKS[name].symbols[token] for token in ids)


@pytest.mark.parametrize("supervision", ["last", "every"])
@pytest.mark.parametrize("name", TASKS)
def test_every_label_is_the_answer_to_its_prefix(name, supervision):
    source = TaskBatches(TaskConfig(name, supervision=supervision), batch_size=100, seed=0)
    batch, labels = source.batch(range(50, 250)), 0
    for inputs, targets, size in zip(batch.inputs, batch.targets, batch.sizes, strict=True):
        scored = np.flatnonzero(targets != NO_LOSS)
        assert scored[-1] == size - 1 and (supervision == "every" or len(scored) == 1)
        assert name != "arithmetic" or spelled(name, inputs).index("=") == size - 1
        assert [answer(name, spelled(name, inputs[: place + 1])) for place in scored] == list(targets[scored])
        labels += len(scored)
    assert source.target_count(range(50, 250)) == labels


@pytest.mark.parametrize("name", TASKS)
def test_held_out_samples_have_the_test_length_and_balanced_answers(name):
    task = TASKS[name]
    inputs, answers = draw_held_out(task, "test", 224, 0, 600)
    assert inputs.shape == (600, 222 if name == "arithmetic" else 223)
    assert [answer(name, spelled(name, row)) for row in inputs[:40]] == list(answers[:40])
    assert np.bincount(answers) / 600 == pytest.approx([1 / task.modulus] * task.modulus, abs=0.06)
    others = [draw_held_out(task, "validation", 224, 0, 600)[0], draw_held_out(task, "test", 224, 1, 600)[0]]
    assert len({row.tobytes() for rows in (inputs, *others) for row in rows}) == 1800
    assert task.tokenizer().encode(spelled(name, inputs[0])) == list(inputs[0])
    assert (task.scaled_accuracy(1 / task.modulus), task.scaled_accuracy(1)) == pytest.approx((0, 100))


@pytest.mark.parametrize(("step", "longest"), [(0, 40), (3000, 100), (6000, 160), (9999, 160)])
def test_lengths_are_uniform_up_to_the_papers_ramp(step, longest):
    sizes = TaskBatches(TaskConfig("parity"), 4000, seed=1).batch(step_indices(step, 4000)).sizes
    assert set(sizes + 1) == set(range(3, longest + 1))
    assert sizes.mean() + 1 == pytest.approx((3 + longest) / 2, rel=0.03)


def test_a_geometric_ramp_of_the_longest_samples():
    config = TaskConfig("mod3", first_length=10, ramp_steps=4, ramp="geometric", lengths="longest")
    source = TaskBatches(config, 3, seed=0)
    assert list(source.batch(range(18)).sizes + 1) == [
        n for n in (10, 20, 40, 80, 160, 160) for _ in range(3)
    ]
    assert [source.tokens_through(step) for step in (2, 0, 1)] == [84, 0, 27]


@pytest.mark.parametrize("name", TASKS)
def test_ranks_take_slices_of_one_batch_and_packing_drops_only_padding(name):
    source = TaskBatches(TaskConfig(name), 8, seed=3)
    whole = source.batch(range(16, 24)).without_padding()
    halves = [source.batch(own).without_padding() for own in (range(16, 20), range(20, 24))]
    for part in ("inputs", "targets", "resets"):
        assert np.array_equal(np.hstack([getattr(half, part) for half in halves]), getattr(whole, part))
    assert whole.inputs.shape == (1, source.tokens_through(3) - source.tokens_through(2))
    assert np.array_equal(np.roll(whole.resets, -1), whole.targets != NO_LOSS)
    other = TaskBatches(TaskConfig(name), 8, seed=4).batch(range(16, 24))
    assert not np.array_equal(other.without_padding().inputs, whole.inputs)


@pytest.mark.parametrize("setting", [{"first_length": 2}, {"ramp_steps": 0}, {"initial_decay": 0.0}])
def test_an_impossible_task_is_refused_by_key(setting):
    with pytest.raises(UserError, match=f"task.{next(iter(setting))} is"):
        TaskConfig("parity", **setting)


@pytest.mark.parametrize(("split", "is_kept"), [("validation", True), ("test", False)])
def test_only_the_test_samples_are_others_than_those_of_earlier_versions(split, is_kept):
    earlier = make_generator(split, 224, 3).integers(2, size=(4, 223))
    assert (draw_held_out(TASKS["mod3"], split, 224, 3, 4)[0] == earlier).all() == is_kept
