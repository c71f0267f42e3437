"""The perplexity that a model reaches by knowing only how common each token is."""

import numpy as np

from trapezia.data.dataset import Dataset


def unigram_perplexity(dataset: Dataset, tokens: int) -> float:
    """Of the first validation targets, under the training split's counts plus one. Reads both whole."""
    train, validation = (dataset.read(split, 0, dataset.tokens(split)) for split in ("train", "validation"))
    counts = np.bincount(train, minlength=dataset.vocab_size) + 1
    return float(np.exp(-np.log(counts[validation[1 : tokens + 1]] / counts.sum()).mean()))
