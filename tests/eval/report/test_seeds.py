"""What a report says about seeds comes true, by its own verdicts, about as often as it claims."""

import csv
import math

import numpy as np
import pytest
from scipy.stats import nct, t

from support.simulated_runs import IS_THOROUGH, TRIALS, row_of, run_in_memory, simulated_run
from trapezia.eval.report.seeds import forecast_seeds
from trapezia.eval.report.verdicts import VALIDATION_LOG, compare_arms
from trapezia.eval.statistics import count_seeds_needed, resolvable_effect

NOISE = 0.01  # the standard deviation of a paired difference, in nats


def train(random, seeds, gain):
    """Two arms that share each seed's luck. Only validation gains, so Holm's method halves its level."""
    runs = []
    for seed in seeds:
        losses = 3 + random.normal(0, 0.03) + random.normal(0, NOISE / math.sqrt(2), (2, 2))
        runs += [run_in_memory("a", seed, *losses[0]), run_in_memory("b", seed, *losses[1] - (0, gain))]
    return runs


def judge(runs):
    (comparison,) = compare_arms(runs)
    return next(row for benchmark, row in comparison.headline if benchmark.name == VALIDATION_LOG)


@pytest.mark.parametrize("seeds", [2, 3, 5] if IS_THOROUGH else [3])
def test_the_difference_that_it_could_resolve_is_found_four_times_in_five(seeds):
    random, found = np.random.default_rng(seeds), []
    for _ in range(TRIALS):
        claimed = math.log1p(forecast_seeds(judge(train(random, range(seeds), 0))).resolvable / 100)
        runs = train(random, range(seeds), 0)
        for run in runs[::2]:  # The baseline rises, since a loss may not fall far below zero.
            run.history.validation[2] += claimed
        found.append(judge(runs).verdict == "better")
    print(f"{seeds} seeds: found in {np.mean(found):.1%} of {TRIALS} repeats")
    assert np.mean(found) == pytest.approx(0.8, abs=0.07)


def follow_the_advice(seeds, effects):
    """Add the seeds that an unclear report asks for. Give how often each count confirmed what was seen."""
    random = np.random.default_rng(seeds)
    confirmed, ranked = {"seeds_for_even_chance": [], "seeds_needed": []}, 0
    for _ in range(TRIALS):
        gain = NOISE * random.uniform(*effects)
        runs = train(random, range(seeds), gain)
        first = last = judge(runs)
        if first.verdict == "unclear":
            forecast, seen = forecast_seeds(first), "better" if first.interval.estimate < 0 else "worse"
            for name, outcomes in confirmed.items():
                if count := getattr(forecast, name):
                    runs += train(random, range(len(runs) // 2, count), gain)
                    last = judge(runs)
                    outcomes.append(last.verdict == seen)
        ranked += last.verdict != "unclear"
    even, needed = confirmed.values()
    rates = f"50% gave {np.mean(even):.1%} of {len(even)}, 80% gave {np.mean(needed):.1%} of {len(needed)}"
    print(f"{seeds} seeds, {effects}: {rates}; {ranked / TRIALS:.1%} of all ended with a verdict")
    return np.mean(even), np.mean(needed), ranked / TRIALS


# Seeds so far, the range of the true effect in units of the noise, and the chances of the two counts.
ADVICE = [(3, (0, 3), 0.5, 0.8), (2, (0, 3), 0.5, 0.8), (5, (0, 3), 0.5, 0.8)]
# No count can hold for each true effect, which the report does not know.
ADVICE += [(3, (0.5, 0.5), 0.3, 0.5), (3, (2, 2), 0.7, 0.9), (3, (0, 0), 0, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "effects", "half", "most"), ADVICE if IS_THOROUGH else ADVICE[:1])
def test_the_stated_seeds_resolve_the_effect_about_as_often_as_claimed(seeds, effects, half, most):
    even, needed, ranked = follow_the_advice(seeds, effects)
    assert half - 0.05 <= even <= half + 0.2  # Rounding a small count up adds much to its chance.
    assert needed == pytest.approx(most, abs=0.1)
    assert any(effects) or ranked <= 0.05  # Adding seeds is a second look at the same arms.


def test_with_many_seeds_the_forecast_is_the_textbooks_power():
    seeds, level = 400, 0.01
    critical = t.ppf(1 - level / 2, seeds - 1)
    power = nct.sf(critical, seeds - 1, resolvable_effect(seeds, level) * math.sqrt(seeds))
    assert power == pytest.approx(0.8, abs=0.01)


def test_more_tests_a_smaller_effect_or_a_close_call_need_more_seeds():
    plain = count_seeds_needed(2.5, 3, 0.03)
    assert plain == count_seeds_needed(-2.5, 3, 0.03)
    assert plain < count_seeds_needed(2.5, 3, 0.003) and plain < count_seeds_needed(1.5, 3, 0.03)
    assert plain < (count_seeds_needed(2.5, 3, 0.03, common_variance=1 / 3) or math.inf)
    assert count_seeds_needed(0.1, 3, 0.03) is None


def test_every_format_gives_the_same_counts(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("trapezia.eval.report.figures.line_panel", lambda *_, **__: [])
    gains = {"a": (0, 0, 0), "near": (0.01, 0.02, 0.03), "far": (0.2, 0.2, 0.2), "same": (0.01, -0.01, 0)}
    runs = [
        simulated_run(tmp_path / f"{arm}{seed}", gain, seed, arm=arm)
        for arm, own in gains.items()
        for seed, gain in enumerate(own)
    ]
    out = {suffix: tmp_path / f"report.{suffix}" for suffix in ("html", "md", "csv")}
    report = cli("compare", *runs, *(f"--out={path}" for path in out.values()), "--json").json
    near, far, same = (row for row in report["differences"] if row["evaluation"] == VALIDATION_LOG)
    assert 3 < near["seeds_for_even_chance"] < near["seeds_needed"] and near["resolvable"] > -near["change"]
    assert (far["verdict"], far["seeds_needed"], same["seeds_needed"]) == ("better", 3, None)
    for text in (report["summary"], out["html"].read_text(), out["md"].read_text()):
        for phrase in (f"about {near['seeds_needed']}", f"±{near['resolvable']:.2f}%", "enough", "over 100"):
            assert phrase in text
        assert "Seeds for at least 50%" in text
    with out["csv"].open() as file:
        counts = [row["seeds_needed"] for row in csv.DictReader(file)]
    assert counts == [str(row["seeds_needed"] or "") for row in report["differences"]]


def test_one_seed_or_a_diverged_run_gives_no_forecast(cli, tmp_path):
    runs = [simulated_run(tmp_path / f"{arm}{seed}", seed=seed, arm=arm) for seed in range(3) for arm in "ab"]
    runs[-1].give_up()
    for some in runs[:2], runs:
        report = cli("compare", *some, "--json").json
        assert row_of(report, VALIDATION_LOG)["resolvable"] is None and "How many" not in report["summary"]
