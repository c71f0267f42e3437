"""95% intervals and p-values for paired differences, built to hold with few seeds or books.

Every interval takes differences that are already paired, and tests them against zero. `resolvable_effect`
and `count_seeds_needed` forecast what that test will find.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

ALPHA = 0.05
# A verdict needs a corrected p below this. With a few seeds that are not quite normal a t test rejects a
# little too often, and the room keeps false verdicts to under one report in twenty all the same.
VERDICT_LEVEL = 0.03
EXACT_CLUSTER_LIMIT = 200  # the exact distribution takes eigenvalues of a clusters × clusters matrix

POWER = 0.8  # the chance of a verdict that a forecast aims at
SEED_COUNTS = (*range(3, 21), 25, 30, 35, 40, 50, 60, 80, 100)  # that a forecast may name
FORECAST_DRAWS = 20_000

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Interval:
    """An estimate from `units` independent units. One unit gives no bounds and no p-value."""

    estimate: float
    low: float | None
    high: float | None
    p_value: float | None
    units: int

    def exp(self) -> "Interval":
        """The ratio of perplexities that a difference of losses stands for."""
        if self.low is None or self.high is None:
            return replace(self, estimate=_exp(self.estimate))
        return replace(self, estimate=_exp(self.estimate), low=_exp(self.low), high=_exp(self.high))

    def scaled(self, factor: float, offset: float = 0.0) -> "Interval":
        """The same interval in other units: factor × value + offset."""
        estimate = factor * self.estimate + offset
        if self.low is None or self.high is None:
            return replace(self, estimate=estimate)
        low, high = sorted((factor * self.low + offset, factor * self.high + offset))
        return replace(self, estimate=estimate, low=low, high=high)

    def clipped(self, least: float, most: float) -> "Interval":
        """The same interval, cut off where the quantity cannot lie."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(self.low, least), high=min(self.high, most))

    def bounds(self, spec: str = ".3f") -> str:
        if self.low is None or self.high is None:
            return "no interval"
        return f"[{self.low:{spec}}, {self.high:{spec}}]"

    def text(self, spec: str = ".3f") -> str:
        return f"{self.estimate:{spec}} {self.bounds(spec) if self.low is not None else '(no interval)'}"


def mean_interval(differences: ArrayLike, common_variance: float = 0.0) -> Interval:
    """The paired t interval, over seeds or over examples.

    `common_variance` is that of an error which all the differences share, so that more of them do not average
    it away. It is given as a multiple of their own variance.
    """
    return task_mean_interval([differences], [common_variance])


def task_mean_interval(tasks: Sequence[ArrayLike], common_variances: ArrayLike = 0.0) -> Interval:
    """The unweighted mean of each task's mean difference, with Welch's degrees of freedom.

    The tasks are fixed and their examples are the sample. `common_variances` is as in `mean_interval`.
    """
    samples = [_vector(task) for task in tasks]
    sizes = np.array([len(sample) for sample in samples])
    estimate, units = float(np.mean([sample.mean() for sample in samples])), int(sizes.sum())
    if sizes.min() < 2:
        return Interval(estimate, None, None, None, units)
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes / len(samples) ** 2
    variances *= 1 + sizes * np.asarray(common_variances)
    error = math.sqrt(variances.sum())
    if _is_negligible(error, estimate):
        return _without_spread(estimate, units)
    freedom = 1 / float(((variances / variances.sum()) ** 2 / (sizes - 1)).sum())
    return _t_interval(estimate, error, freedom, units)


def ratio_interval(
    totals: ArrayLike, sizes: ArrayLike, clusters: Iterable[Hashable] | None = None
) -> Interval:
    """The cluster-robust interval of Σ totals / Σ sizes, such as a loss difference per token.

    Entries with the same label in `clusters` (the windows of a book) form one unit; without
    labels each entry is a unit. Units of equal size give the paired t interval.
    """
    total, size = _vector(totals), _vector(sizes)
    if clusters is not None:
        numbers: dict[Hashable, int] = {}
        index = [numbers.setdefault(label, len(numbers)) for label in clusters]
        total, size = _vector(np.bincount(index, total)), _vector(np.bincount(index, size))
    if len(total) != len(size) or size.min() < 0 or not size.any():
        raise ValueError("Each total needs a size, none negative and not all zero.")
    total, size = total[size > 0], size[size > 0]
    if size.min() == size.max():
        return mean_interval(total / size)
    return _weighted_interval(total / size, size / size.sum())


def share_interval(successes: int, trials: int) -> Interval:
    """A share of independent trials, with Clopper and Pearson's exact interval."""
    from scipy.special import betaincinv  # slow to import, and `--help` loads this module

    failures = trials - successes
    low = float(betaincinv(successes, failures + 1, ALPHA / 2)) if successes else 0.0
    high = float(betaincinv(successes + 1, failures, 1 - ALPHA / 2)) if failures else 1.0
    return Interval(successes / trials, low, high, None, trials)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's adjusted p-values, in the order given. A None is no test, and stays None."""
    tests = sorted((p, position) for position, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for rank, (p, position) in enumerate(tests):
        largest = max(largest, min(1.0, (len(tests) - rank) * p))
        adjusted[position] = largest
    return adjusted


@lru_cache(maxsize=1024)
def resolvable_effect(seeds: int, level: float, common_variance: float = 0.0) -> float:
    """The true difference that a paired t test at `level` finds with the chance `POWER`.

    It is in units of the standard deviation that these seeds showed. That is itself an estimate, often far
    too low, so the chance is taken over its error as well as over a repeat of the experiment.
    """
    random = np.random.default_rng(0)
    seen, repeated = np.sqrt(random.chisquare(seeds - 1, (2, FORECAST_DRAWS)) / (seeds - 1))
    luck = random.standard_normal(FORECAST_DRAWS) / math.sqrt(seeds)
    return float(np.quantile((_margin(seeds, level, common_variance) * repeated - luck) / seen, POWER))


def count_seeds_needed(
    effect: float, seeds: int, level: float, chance: float = POWER, common_variance: float = 0.0
) -> int | None:
    """Count the seeds, with those so far, at which a paired t test confirms an effect with this chance.

    `effect` is the mean of the differences so far, over their standard deviation. The count is None if none
    of `SEED_COUNTS` is enough, as when the sign of the effect is itself in doubt.
    """
    for total in SEED_COUNTS:
        if total > seeds and abs(effect) >= _effect_to_confirm(seeds, total, level, chance, common_variance):
            return total
    return None


@lru_cache(maxsize=4096)
def _effect_to_confirm(seeds: int, total: int, level: float, chance: float, common_variance: float) -> float:
    """The least effect that `seeds` must show for `total` seeds to confirm it with this chance.

    The further seeds are drawn from the predictive distribution of a normal sample, which allows for the
    errors of both its mean and its variance. Putting the estimates in their place would promise too much.
    """
    random, added = np.random.default_rng(0), total - seeds
    variance = (seeds - 1) / random.chisquare(seeds - 1, FORECAST_DRAWS)
    # The mean of the added seeds, less that of the seeds so far.
    shift = np.sqrt(variance * total / (seeds * added)) * random.standard_normal(FORECAST_DRAWS)
    within = variance * random.gamma((added - 1) / 2, 2, FORECAST_DRAWS)  # χ², and zero for one seed
    spread = np.sqrt((seeds - 1 + within + seeds * added / total * shift**2) / (total - 1))
    return float(np.quantile(_margin(total, level, common_variance) * spread - added / total * shift, chance))


def _margin(seeds: int, level: float, common_variance: float) -> float:
    """The mean, in standard deviations of the differences, at which `mean_interval` gives p = `level`."""
    from scipy.special import stdtrit

    return float(stdtrit(seeds - 1, 1 - level / 2)) * math.sqrt(1 / seeds + common_variance)


def _weighted_interval(means: Vector, weights: Vector) -> Interval:
    """Bell and McCaffrey's unbiased standard error, with the exact distribution of its t ratio."""
    units, estimate = len(means), float(weights @ means)
    _, shares, inflation = _working_model(weights)
    error = math.sqrt(inflation @ (means - estimate) ** 2)
    if _is_negligible(error, estimate):
        return _without_spread(estimate, units)
    if units > EXACT_CLUSTER_LIMIT:
        freedom = shares.sum() ** 2 / (shares**2).sum() - 1
        return _t_interval(estimate, error, max(1.0, freedom), units)
    critical, tail = _ratio_distribution(tuple(weights))
    # Past this ratio the one positive eigenvalue drowns in rounding; the cap only raises the p-value.
    p_value = tail(min(abs(estimate) / error, 1e5))
    return Interval(estimate, estimate - critical * error, estimate + critical * error, p_value, units)


def _working_model(weights: Vector) -> tuple[Vector, Vector, Vector]:
    """Each unit's assumed variance, its share of the estimate's, and the weight of its squared residual.

    Independent tokens would make the variance of a unit's mean 1/size, and a book-wide effect a
    constant. We take 1/√size, which keeps the coverage under either.
    """
    variances = weights**-0.5
    shares = weights**2 * variances
    # Each residual is too small, because its own unit pulls the estimate towards it.
    return variances, shares, shares / (variances * (1 - 2 * weights) + shares.sum())


@lru_cache(maxsize=32)
def _ratio_distribution(sizes: tuple[float, ...]) -> tuple[float, Callable[[float], float]]:
    """The critical value of |estimate| / error, and its tail. A report meets the same books often."""
    from scipy.optimize import brentq

    weights = np.array(sizes)
    variances, _, inflation = _working_model(weights)
    # The squares of the estimate and of its error, as quadratic forms in standard normals.
    loadings = weights * np.sqrt(variances)
    residuals = np.diag(np.sqrt(variances)) - loadings
    signal, noise = np.outer(loadings, loadings), residuals.T @ (inflation[:, None] * residuals)

    def tail(ratio: float) -> float:
        return _chance_positive(signal - ratio**2 * noise)

    return math.exp(brentq(lambda log: tail(math.exp(log)) - ALPHA, -2.0, 8.0, xtol=1e-8)), tail


def _chance_positive(form: Vector) -> float:
    """P(zᵀ·form·z > 0) for standard normal z, where `form` has one positive eigenvalue.

    That is a normal tail averaged over the other terms, which Craig's formula makes one integral.
    """
    *others, positive = np.linalg.eigvalsh(form)
    ratios = np.maximum(-np.array(others) / positive, 0)
    points = 256
    angles = (np.arange(points) + 0.5) * math.pi / 2 / points
    return float(np.exp(-0.5 * np.log1p(np.outer(np.sin(angles) ** -2, ratios)).sum(axis=1)).mean())


def _t_interval(estimate: float, error: float, freedom: float, units: int) -> Interval:
    from scipy.special import stdtr, stdtrit  # slow to import, and `--help` loads this module

    margin = float(stdtrit(freedom, 1 - ALPHA / 2)) * error
    p_value = float(2 * stdtr(freedom, -abs(estimate) / error))
    return Interval(estimate, estimate - margin, estimate + margin, p_value, units)


def _without_spread(estimate: float, units: int) -> Interval:
    """Identical differences would give a t test p = 0 from two examples, so use the sign test.

    Where that cannot reject zero it rejects nothing, and there are no bounds.
    """
    p_value = 0.5 ** (units - 1) if estimate else 1.0
    bound = estimate if p_value < ALPHA or not estimate else None
    return Interval(estimate, bound, bound, p_value, units)


def _is_negligible(error: float, estimate: float) -> bool:
    return error <= 1e-12 * abs(estimate)


def _exp(value: float) -> float:
    """Two very unlike units can put a bound past the largest float."""
    return math.exp(min(value, 700.0))


def _vector(values: ArrayLike) -> Vector:
    vector = np.asarray(values, dtype=np.float64)
    if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
        raise ValueError("An interval needs a non-empty list of finite numbers.")
    return vector
