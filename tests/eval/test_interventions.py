from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import chisquare

from support.probe_oracle import random_inputs, step_through, stepping
from support.tiny_checkpoints import tiny_checkpoint, write_books
from support.tiny_models import random_tokens, tiny_config, tiny_model
from trapezia.errors import UserError
from trapezia.eval.intervention_limits import Limited, bind_lengths
from trapezia.eval.interventions import NAMES, DecayPermutation, Shuffle, parse_intervention, removal
from trapezia.kernels.pieces import slice_tokens
from trapezia.kernels.scan import scan
from trapezia.models.config import ModelConfig
from trapezia.models.generation import generate
from trapezia.models.intervention import Site
from trapezia.models.state import stack_states

CONFIG = ModelConfig(n_layers=12)
EXACT = [name for name in NAMES if name != "shuffle"]
ranks = pytest.mark.parametrize("rank", [1, 2], ids=["siso", "mimo"])


def in_pieces(intervention, inputs, cuts=(), backend="chunked", layer=1):
    state, outputs = None, []
    for begin, end in pairwise([0, *cuts, inputs.x.shape[1]]):
        site = Site(layer, (begin,) * len(inputs.x))
        piece = slice_tokens(inputs, slice(begin, end))
        y, state = intervention(partial(scan, backend=backend), piece, state, site)
        outputs.append(y)
    return torch.cat(outputs, 1), state


def assert_close(found, expected, tolerance):
    assert_allclose(found.double(), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def shuffled(inputs, seed=0, layer=0, positions=(0, 0)):
    """The frequencies that the scan is given."""
    return Shuffle(seed)(lambda given, _: given.frequency, inputs, None, Site(layer, positions))


@ranks
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("tokens", [":", "11:29", "-9:"])
def test_each_intervention_follows_its_definition_however_the_tokens_are_cut(name, tokens, rank):
    inputs = random_inputs(rank)
    span = {":": range(40), "11:29": range(11, 29), "-9:": range(31, 40)}[tokens]
    expected = step_through(inputs, name, lambda _, t: t in span, DecayPermutation().shift(1, 3))
    assert np.abs(expected.y - step_through(inputs).y).max() > 0.1
    intervention = bind_lengths(parse_intervention(f"{name},tokens={tokens}", CONFIG), 40)
    for cuts in [(), (7, 11, 30, 35), range(1, 40)]:
        y, state = in_pieces(intervention, inputs, cuts)
        assert_close(y, expected.y, 1e-10)
        assert_close(state.ssm, expected.ssm, 1e-10)


@ranks
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_intervention_on_the_other_back_ends(backend, name, rank):
    inputs = random_inputs(rank, dtype=torch.float32)
    expected = step_through(inputs, name, lambda _, t: 5 <= t < 30, DecayPermutation().shift(1, 3))
    y, _ = in_pieces(parse_intervention(f"{name},tokens=5:30", CONFIG), inputs, (20, 21), backend)
    assert_close(y, expected.y, 2e-5)


@pytest.mark.parametrize("name", ["decay", "tail_b"])
@pytest.mark.parametrize("case", ["all-rotary", "groups", "ungated", "resets", "bf16"])
def test_the_rebuilt_scans_take_every_kind_of_input(case, name):
    inputs = random_inputs(
        2, heads=4, groups=2 if case == "groups" else 1, pairs=8 if case == "all-rotary" else 3
    )
    if case == "ungated":
        inputs = inputs._replace(z=None, mimo_z=None, mimo_o=None)
    if case == "resets":
        inputs = inputs._replace(resets=torch.arange(80).view(2, 40) % 17 == 3)
    if case == "bf16":
        inputs = inputs._replace(**{key: getattr(inputs, key).bfloat16() for key in ("x", "B", "C", "z")})
        inputs = inputs._make(t if t is None or t.dtype != torch.float64 else t.float() for t in inputs)
    y, _ = in_pieces(parse_intervention(f"{name},tokens=10:", CONFIG), inputs, (20,))
    assert y.dtype == inputs.x.dtype
    expected = step_through(inputs, name, lambda _, t: t >= 10, DecayPermutation().shift(1, 4))
    assert_close(y, expected.y, 2e-2 if case == "bf16" else 1e-10)


def test_rows_may_end_at_different_positions():
    inputs, lengths = random_inputs(2, batch=3), [40, 22, 5]
    expected = step_through(inputs, "tail_both", lambda row, t: lengths[row] - 9 <= t < lengths[row])
    y, _ = in_pieces(bind_lengths(parse_intervention("tail_both,tokens=-9:", CONFIG), lengths), inputs, (16,))
    assert_close(y, expected.y, 1e-10)


def test_the_tail_is_the_last_hundred_tokens_and_needs_the_length():
    tail = parse_intervention("tail_c", CONFIG)
    assert tail.span(999) == range(899, 999)
    with pytest.raises(UserError, match="positions from the start"):
        in_pieces(tail, random_inputs(1))


def test_decay_shifts_cover_every_other_head_and_follow_the_seed():
    shifts = [[DecayPermutation(seed).shift(layer, 5) for layer in range(40)] for seed in (0, 0, 1)]
    assert set(shifts[0]) == {1, 2, 3, 4}
    assert shifts[0] == shifts[1] != shifts[2]


class TestShuffle:
    inputs = random_inputs(1, length=64, heads=4, pairs=16, size=32)
    labelled = inputs._replace(frequency=torch.arange(16.0).expand(2, 64, 1, 16))

    def test_keeps_each_tokens_increments(self):
        expected = self.inputs.frequency.sort().values.expand(-1, -1, 4, -1)
        assert torch.equal(shuffled(self.inputs).sort().values, expected)

    def test_differs_between_tokens_heads_layers_and_seeds(self):
        orders = [shuffled(self.labelled, seed, layer)[0] for seed in range(3) for layer in range(3)]
        assert len(torch.stack(orders).flatten(0, 2).unique(dim=0)) == 9 * 64 * 4

    def test_depends_on_the_seed_and_not_on_the_text(self):
        order = shuffled(self.labelled, seed=7).long()
        assert torch.equal(order[0], order[1])
        assert torch.equal(
            shuffled(self.inputs, seed=7), self.inputs.frequency.expand_as(order).gather(-1, order)
        )

    def test_follows_each_rows_own_position(self):
        whole = shuffled(self.labelled)[0]
        part = shuffled(slice_tokens(self.labelled, slice(10)), positions=(37, 3))
        assert torch.equal(part, torch.stack([whole[37:47], whole[3:13]]))

    def test_draws_all_orders_equally_often(self):
        inputs = random_inputs(1, length=600, heads=4, pairs=4)
        orders = shuffled(inputs._replace(frequency=torch.arange(4.0).expand(2, 600, 1, 4)))[0]
        counts = orders.flatten(0, 1).unique(dim=0, return_counts=True)[1]
        assert len(counts) == 24
        assert chisquare(counts).pvalue > 1e-3

    @ranks
    @pytest.mark.parametrize("backend", ["chunked", "cpu"])
    def test_does_not_depend_on_the_cuts(self, backend, rank):
        inputs = random_inputs(rank, dtype=torch.float32)
        expected = step_through(inputs._replace(frequency=shuffled(inputs, seed=3, layer=1)))
        for cuts in [(), (1, 17, 18), range(1, 40)]:
            assert_close(in_pieces(Shuffle(3), inputs, cuts, backend)[0], expected.y, 2e-5)


class TestThroughTheModel:
    tokens = random_tokens(2, 30)

    @pytest.fixture(autouse=True)
    def no_gradients(self):
        with torch.no_grad():
            yield

    @ranks
    @pytest.mark.parametrize("name", EXACT)
    def test_only_the_chosen_layers_and_tokens_change(self, name, rank):
        model = tiny_model(n_layers=3, mimo_rank=rank)
        shift = partial(DecayPermutation().shift, heads=model.config.n_heads)
        oracle = stepping(name, {0, 2}, lambda _, t: 8 <= t < 20, shift)
        intervention = parse_intervention(f"{name},layers=0+2:,tokens=8:20", model.config)
        expected = model(self.tokens, intervention=oracle).logits.numpy()
        assert np.abs(model(self.tokens).logits.numpy() - expected).max() > 1e-3 * np.abs(expected).max()
        assert_close(model(self.tokens, intervention=intervention).logits, expected, 2e-5)

    @pytest.mark.parametrize("name", NAMES)
    def test_rows_at_different_positions_share_a_batch(self, name):
        model = tiny_model()
        run = partial(model, intervention=parse_intervention(f"{name},tokens=8:20", model.config))
        whole, starts = run(self.tokens).logits, (3, 14)
        state = stack_states([run(self.tokens[[row], :start]).state for row, start in enumerate(starts)])
        rest = torch.stack([self.tokens[row, start : start + 12] for row, start in enumerate(starts)])
        expected = torch.stack([whole[row, start : start + 12] for row, start in enumerate(starts)])
        assert_close(run(rest, state).logits, expected.numpy(), 2e-5)

    @pytest.mark.parametrize("text", ["shuffle", "decay", "tail_b,tokens=6:"])
    def test_generation_decodes_what_the_whole_sequence_predicts(self, text):
        model = tiny_model()
        intervention = parse_intervention(text, model.config)
        prompts = [self.tokens[0, :4].tolist(), self.tokens[1, :11].tolist()]
        continuations = generate(model, prompts, max_new_tokens=8, intervention=intervention)
        for prompt, continuation in zip(prompts, continuations, strict=True):
            logits = model(torch.tensor([prompt + continuation]), intervention=intervention).logits
            assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == continuation


def test_the_text_sets_layers_tokens_and_seed():
    found = parse_intervention("shuffle, seed=5, layers=0+4:6+10:, tokens=100:-3", CONFIG)
    assert found == Limited(Shuffle(5), {0, 4, 5, 10, 11}, 100, -3)
    assert parse_intervention("removal", CONFIG) == Limited(removal)


@pytest.mark.parametrize("place", ["own_edits", "{}/own_edits.py"])
def test_a_researchers_own_function_is_named_by_its_module_or_file(place, tmp_path, monkeypatch):
    (tmp_path / "own_edits.py").write_text(
        "def backwards(scan, inputs, state, site):\n"
        "    return scan(inputs._replace(frequency=-inputs.frequency), state)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    inputs = random_inputs(1)
    y, _ = in_pieces(parse_intervention(f"{place.format(tmp_path)}:backwards,tokens=20:", CONFIG), inputs)
    assert_close(y, step_through(inputs, "reversal", lambda _, t: t >= 20).y, 1e-10)


def test_a_file_that_does_not_run_is_refused_with_its_error(tmp_path):
    (tmp_path / "broken.py").write_text("def edit(:\n")
    with pytest.raises(UserError, match=r"raises SyntaxError.*line 1"):
        parse_intervention(f"{tmp_path}/broken.py:edit", CONFIG)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("remove", "choose from removal"),
        ("", "choose from removal"),
        ("removal:layers=1", "after commas"),
        ("no_such_module:edit", "PYTHONPATH"),
        ("math:pi", "no function called pi"),
        ("nowhere.py:edit", "no file nowhere.py"),
        ("removal,seed=1", "takes each of layers, tokens"),
        ("removal,layers=1,2", "takes each of layers, tokens"),
        ("removal,layers=1,layers=2", "at most once"),
        ("removal,layers=12", "from 0 to 11"),
        ("removal,layers=3:3", "from 0 to 11"),
        ("removal,layers=-1", "from 0 to 11"),
        ("removal,tokens=5", "range such as"),
        ("removal,tokens=9:5", "holds no token"),
        ("removal,tokens=-5:0", "holds no token"),
        ("shuffle,seed=x", "whole number"),
    ],
)
def test_bad_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_intervention(text, CONFIG)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("settings", [{"rope_fraction": 0}, {"mixer": "mamba2"}])
def test_a_non_rotary_model_has_no_phase(settings, name):
    with pytest.raises(UserError, match="no phase"):
        parse_intervention(name, tiny_config(**settings))


def test_nothing_to_permute_is_said():
    with pytest.raises(UserError, match="one head"):
        parse_intervention("decay", ModelConfig(d_model=32))
    with pytest.raises(UserError, match="one rotary pair"):
        parse_intervention("shuffle", ModelConfig(d_state=4))


ATTENTION, HYBRID = {"mixer": "attention"}, {"attention_every": 2}


@pytest.fixture
def books(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_books(tmp_path / "books.jsonl", 150)


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        (ATTENTION, "probe perplexity --data=books.jsonl", "has attention instead"),
        (ATTENTION, "probe layers", "has attention instead"),
        (ATTENTION, "probe phase --data=books.jsonl", "has attention instead"),
        (ATTENTION, "eval pg19 --data=books.jsonl --intervention=removal", "has attention instead"),
        (HYBRID, "probe state --data=books.jsonl", "is a hybrid"),
        (HYBRID, "probe phase --data=books.jsonl", "is a hybrid"),
        (HYBRID, "export --out=out", "--format transformers"),
    ],
)
def test_what_needs_a_scan_says_so(cli, tmp_path, books, settings, words, message):
    assert message in cli(*words.split(), tiny_checkpoint(tmp_path / "model", **settings).folder).error


def test_an_intervention_acts_on_a_hybrids_mamba_layers(tmp_path):
    hybrid, tokens = tiny_checkpoint(tmp_path, **HYBRID), range(3, 40)
    everywhere, first = (
        hybrid.nll(tokens, parse_intervention(text, hybrid.model.config))
        for text in ("removal", "removal,layers=0")
    )
    assert everywhere.equal(first)
    assert (everywhere - hybrid.nll(tokens)).abs().max() > 1e-2
    with pytest.raises(UserError, match="these layers have another mixer"):
        parse_intervention("removal,layers=1", tiny_config(**HYBRID))
