from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from support.tiny_data import tiny_dataset
from support.tiny_media import LONGEST, RECIPE, tiny_media_dataset, tiny_media_documents
from trapezia.data.batch import NO_LOSS
from trapezia.data.media import dataset as media_sets
from trapezia.data.media.clips import lay_out
from trapezia.data.sampler import Sampler, open_set
from trapezia.errors import UserError
from trapezia.readouts import READOUTS

CONTEXT = 64


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return open_set(tiny_media_dataset(tmp_path_factory.mktemp("media")))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return open_set(tiny_dataset(tmp_path_factory.mktemp("text")))


def places(batch, row):
    """All that the model is given at each place of a row."""
    found = [
        [int(given), int(target)] for given, target in zip(batch.inputs[row], batch.targets[row], strict=True)
    ]
    for own, place, is_sound, features, *rest in zip(*(batch.media or ()), strict=True):
        if own == row:
            found[place] += [
                bool(is_sound),
                *(part.tobytes() for part in (np.trim_zeros(features, "b"), *rest)),
            ]
    return [tuple(place) for place in found]


def documents_in(batch):
    """The stretches between resets, less the padding, which is all that follows a row's last EOS."""
    for row in range(len(batch)):
        found, ends = places(batch, row), np.flatnonzero(batch.targets[row] == 2) + 1
        assert np.flatnonzero(batch.resets[row]).tolist() == [0, *ends][:-1]
        assert set(found[max(ends, default=0) :]) <= {(0, NO_LOSS)}
        yield from (tuple(found[start:end]) for start, end in zip([0, *ends], ends, strict=False))


def given(dataset, readout="exact"):
    return [
        tuple(places(lay_out(each.document, readout), 0)[:-1])
        for each in tiny_media_documents(dataset.tokenizer())
    ]


def epoch_size(dataset, **settings):
    sampler = Sampler([dataset], context=CONTEXT, **settings)
    return sampler, next(count for count in range(99) if sampler.repeat_warnings(count + 1))


@pytest.mark.parametrize("readout", READOUTS)
def test_an_epoch_holds_every_training_document_once_and_whole(media, readout):
    sampler, size = epoch_size(media, seed=1, readout=readout)
    first, second = (list(documents_in(sampler.batch(range(at, at + size)))) for at in (0, size))
    assert Counter(first) == Counter(second) == Counter(given(media, readout)[5:])
    assert first != second
    assert size < len(first) / 2


def test_the_seed_chooses_which_documents_share_a_row(media):
    rows = []
    for seed in (1, 2):
        sampler, size = epoch_size(media, seed=seed)
        rows.append({frozenset(documents_in(sampler.batch([index]))) for index in range(size)})
    assert len(rows[0] & rows[1]) < size / 2


@pytest.mark.parametrize("threaded", [False, True])
def test_a_mixed_row_depends_on_its_index_alone_and_targets_are_counted_exactly(
    media, text, monkeypatch, threaded
):
    monkeypatch.setattr(media_sets, "BYTES_WORTH_A_THREAD", 1 if threaded else 1 << 30)
    sampler, another = (Sampler([text, media, media], [2, 1, 1], context=CONTEXT, seed=3) for _ in range(2))
    indices = [10**12 + 1, *range(40), 7]
    batch = sampler.batch(indices)
    assert sampler.target_count(indices) == (batch.targets != NO_LOSS).sum()
    for row, index in enumerate(indices):
        alone = another.batch([index])
        assert places(alone, 0) == places(batch, row) == places(batch[[row]], 0)
        assert (alone.resets[0] == batch.resets[row]).all()
        assert another.target_count([index]) == (alone.targets != NO_LOSS).sum()


def test_text_is_drawn_as_if_there_were_no_media(media, text):
    settings = {"context": CONTEXT, "seed": 3, "reset_documents": True}
    mixed, plain = (
        Sampler([text, media], **settings).batch(range(0, 80, 2)),
        Sampler([text], **settings).batch(range(40)),
    )
    assert mixed.media is None
    assert plain.resets.any()
    assert all(
        (getattr(mixed, part) == getattr(plain, part)).all() for part in ("inputs", "targets", "resets")
    )


def test_validation_is_its_documents_in_order_and_then_empty_rows(media, text):
    sampler = Sampler([media, text], context=CONTEXT, seed=0)
    rows, expected = sampler.validation_samples(10_000), given(media)[:5]
    assert list(documents_in(sampler.validation_batch(range(rows + 2), 10_000))) == expected
    assert list(documents_in(sampler.validation_batch(range(3), len(expected[0]) + 1))) == expected[:2]
    assert (sampler.validation_batch([rows, rows + 1], 10_000).targets == NO_LOSS).all()
    assert sampler.validation_samples(0) == 0


def test_a_document_that_does_not_fit_is_refused_with_the_context_that_it_needs(media):
    needed = max(map(len, given(media)))
    assert needed < LONGEST
    with pytest.raises(
        UserError, match=rf"(?s)\(document \d+\).*data.context to at least {needed}, or lower"
    ):
        Sampler([media], context=needed - 1, seed=0)
    assert Sampler([media], context=needed, seed=0).batch(range(35)).targets[:, -1].max() == 2


def test_much_padding_is_reported(media):
    assert "fill only" in Sampler([media], context=4096, seed=0).padding_warnings()[0]
    assert not Sampler([media], context=CONTEXT, seed=0).padding_warnings()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"time_periods": (1.0, 16.0)}, "frequency banks.*time_periods"),
        ({"mels": 40}, "features.*mels is 80"),
    ],
)
def test_sets_that_one_model_cannot_read_are_not_mixed(media, tmp_path, change, cause):
    other = open_set(tiny_media_dataset(tmp_path, documents=6, recipe=replace(RECIPE, **change)))
    with pytest.raises(UserError, match=cause):
        Sampler([media, other], context=CONTEXT, seed=0)


def test_sets_with_other_budgets_and_rates_are_mixed(media, tmp_path):
    other = open_set(
        tiny_media_dataset(tmp_path, documents=6, recipe=replace(RECIPE, fps=8.0, policy="grid"))
    )
    assert Sampler([media, other], context=CONTEXT, seed=0).recipe == RECIPE
