"""Loss against compute, the shared past of branches, and the diagnostics by layer."""

import json

import numpy as np
import pytest
from scipy.stats import ttest_1samp, ttest_rel

from support.simulated_runs import row_of, simulated_run
from trapezia.eval.report import figures
from trapezia.eval.report.verdicts import VALIDATION_LOG

SEEDS = (1, 2, 3)
STEP_TOKENS = 524_288


@pytest.fixture
def drawn(monkeypatch):
    """In place of drawing, keep the first panel of each title: its points by series, and its options."""
    panels = {}

    def record(title, series, *_, **options):
        panels.setdefault(title, {each.name: each.columns().T for each in series if each.points} | options)
        return []

    monkeypatch.setattr(figures, "line_panel", record)
    return panels


def cell(folder, group, width=64, steps=40, gains=(("a", 0), ("b", 0.05)), seeds=SEEDS, **config):
    """The runs of one cell by arm. A wider model is better."""
    arms = {}
    for arm, gain in gains:
        settings = {"group": group, "arm": arm, "model": {"d_model": width}, **config}
        for seed in seeds:
            run = simulated_run(
                folder / group / arm / str(seed), gain + width / 1000, seed, steps, **settings
            )
            run.store(parameters=width**2, flops_per_token=6 * width**2)
            arms.setdefault(arm, []).append(run)
    return arms


def compare(cli, cells, *flags):
    return cli(
        "compare", *(run for each in cells for runs in each.values() for run in runs), *flags, "--json"
    ).json


def final_losses(runs):
    return [run.folder.read_metrics()[-1]["validation_loss"] for run in runs]


def ladders(report):
    return [list(dict.fromkeys(point["group"] for point in curve["points"])) for curve in report["scaling"]]


def test_loss_and_gap_against_compute_are_those_of_the_runs(cli, tmp_path, drawn):
    gaps = {256: 0.02, 64: 0.1, 128: 0.05}
    cells = {
        width: cell(tmp_path, f"w{width}", width, gains=(("a", 0), ("b", gap))) for width, gap in gaps.items()
    }
    report = compare(cli, cells.values(), "--out", tmp_path / "r.md")
    (curve,) = report["scaling"]
    points = [point for point in curve["points"] if point["arm"] == "b"]
    levels, changes = drawn["Loss in nats against compute"], drawn["Change in perplexity (%) against scale"]
    for width, point, level, change in zip(sorted(gaps), points, levels["b"], changes["b"], strict=True):
        flops, (a, b) = 6 * width**2 * 40 * STEP_TOKENS, map(final_losses, cells[width].values())
        assert level == pytest.approx([flops, np.mean(b), *ttest_1samp(b, 0).confidence_interval()])
        gap = np.mean(b) - np.mean(a), *ttest_rel(b, a).confidence_interval()
        assert change == pytest.approx([flops, *100 * np.expm1(gap)])
        assert [point[key] for key in ("flops", "level", "level_low", "level_high")] == list(level)
        assert [point[key] for key in ("flops", "change", "change_low", "change_high")] == list(change)
        assert (
            f"{point['level']:.4f}" in report["summary"]
            and f"{point['level']:.4f}" in (tmp_path / "r.md").read_text()
        )


def test_each_value_of_another_axis_has_its_own_curves(cli, tmp_path):
    places = (64, 1), (64, 2), (128, 2), (128, 1)
    cells = [cell(tmp_path, f"{width}-{lr}", width, seeds=[1], optimizer={"lr": lr}) for width, lr in places]
    assert ladders(compare(cli, cells)) == [["64-1", "128-1"], ["64-2", "128-2"]]
    assert ladders(compare(cli, cells[:2])) == []


def test_one_arm_over_sizes_and_lengths_has_a_line_for_each_size(cli, tmp_path, drawn):
    places = [(width, steps) for width in (64, 128) for steps in (20, 40)]
    cells = [cell(tmp_path, f"{width}-{steps}", width, steps, [("a", 0)], [1]) for width, steps in places]
    report = compare(cli, cells, "--out", tmp_path / "r.md")
    assert ladders(report) == [["64-20", "64-40", "128-20", "128-40"]]
    assert np.isnan(drawn["Loss in nats against compute"]["a"][:, 1]).tolist() == [0, 0, 1, 0, 0]
    assert {point["change"] for point in report["scaling"][0]["points"]} == {None}


def test_unfinished_runs_and_matched_tokens_are_no_scale(cli, tmp_path):
    cells = [
        cell(tmp_path, "plain", seeds=[1]),
        cell(tmp_path, "behind", seeds=[1], reached=10, optimizer={"lr": 1}),
        cell(tmp_path, "large-batch", steps=21, seeds=[1], step_tokens=2 * STEP_TOKENS),
    ]
    assert ladders(compare(cli, cells)) == []


def test_a_diverged_arm_or_other_text_gives_no_level(cli, tmp_path):
    cells = [
        cell(tmp_path, "small"),
        cell(tmp_path, "middle", 128),
        cell(tmp_path, "large", 256, fingerprint="e"),
    ]
    cells[1]["b"][0].give_up()
    points = compare(cli, cells)["scaling"][0]["points"]
    assert [point["level"] is not None for point in points] == [1, 1, 1, 0, 0, 0]
    assert [point["verdict"] for point in points[1::2]] == ["better", "diverged", "better"]


# Branches


def branch(folder, arm, seed, step=20, gain=0.0, lr=1, **config):
    """A run whose trunk had a rate of 1, and cost half as much a token."""
    run = simulated_run(
        folder, gain, seed, optimizer={"lr": lr}, branch_from=f"/trunk/{seed}", arm=arm, **config
    )
    past = {"step": step, "tokens": step * STEP_TOKENS, "flops": 500.0 * step * STEP_TOKENS}
    changes = {"changes": {"optimizer.lr": [1, lr]} if lr != 1 else {}, "same_past": lr == 1}
    run.store(parameters=100, flops_per_token=1000, parent={"run": f"/trunk/{seed}", **past, **changes})
    return run


def test_branches_count_and_draw_their_trunk(cli, tmp_path, drawn):
    runs = [
        branch(tmp_path / f"{lr}-{seed}", None, seed, gain=lr / 10, lr=lr) for lr in (1, 2) for seed in SEEDS
    ]
    report = cli("compare", *runs, "--out", tmp_path / "r.md", "--json").json
    row, caveats = row_of(report, VALIDATION_LOG), " ".join(report["groups"][0]["caveats"])
    assert (row["units"], row["verdict"], row["arm_branch_step"]) == (3, "better", 20)
    assert (row["arm_tokens"], row["arm_flops"]) == (40 * STEP_TOKENS, 20 * STEP_TOKENS * (500 + 1000))
    assert "include the trunk" in caveats and "not of training with them from the start" in caveats
    assert drawn["Training loss (nats a token)"]["branches"] == [20 * STEP_TOKENS]
    assert drawn["Perplexity over training"]["branches"] == [20 * STEP_TOKENS]


@pytest.mark.parametrize(("lr", "arms"), [(1, 1), (2, 2)])
def test_a_label_pools_branches_only_if_they_had_the_same_past(cli, tmp_path, lr, arms):
    runs = [branch(tmp_path / str(seed), "a", seed, step=10 * seed, lr=lr) for seed in (1, 2)]
    assert len(cli("compare", *runs, "--json").json["groups"][0]["arms"]) == arms


# Diagnostics


def diagnose(run, scale, steps=(1, 20, 40)):
    """Layer 0 is attention, and layer 1 scans without turning."""
    with run.folder.diagnostics.open("w") as file:
        for step in steps:
            layers = [{"grad_norm": scale * step * (1 + layer), "update_norm": None} for layer in (0, 1)]
            layers[1]["dt"] = [scale * each for each in (1, 2, 3, 4, 5)]
            print(json.dumps({"step": step, "layers": layers, "other": {}}), file=file)


def test_diagnostics_are_shown_by_layer_and_a_diverged_run_stands_alone(cli, tmp_path, drawn):
    runs = [simulated_run(tmp_path / f"{arm}{seed}", seed=seed, arm=arm) for arm in "ab" for seed in SEEDS]
    diagnose(runs[0], 1), diagnose(runs[1], 3), diagnose(runs[2], 100, steps=[1])
    diagnose(runs[3], 1000, steps=(1, 20))
    runs[3].give_up()
    runs[4].edit_step(30, loss=9.0)
    report = cli("compare", *runs, "--out", tmp_path / "r.md", "--json").json

    healthy, diverged = report["groups"][0]["diagnostics"]
    assert (healthy["name"], healthy["step"], diverged["name"]) == ("a", 40, "b1 (diverged)")
    assert [each["value"] for each in healthy["grad_norm"]] == [80, 160] and "update_norm" not in healthy
    assert [list(each.values()) for each in healthy["dt"]] == [[None] * 3, [6, 2, 10]]
    assert drawn["Δ by layer"]["a"].tolist() == [[1, 6, 2, 10]]
    assert drawn["Gradient norm over training"]["a"][1].tolist() == [20 * STEP_TOKENS, 60, 40, 80]
    assert "| 1 | 160 | 6 \\[2, 10\\] |" in (tmp_path / "r.md").read_text()
    assert "Diagnostics by layer" in report["summary"] and "spiked: b2 (9 at step 30)" in report["summary"]


def test_damaged_diagnostics_are_named(cli, tmp_path):
    run = simulated_run(tmp_path / "run")
    run.folder.diagnostics.write_text('{"step": 1, "layers": [{"dt": [1]}]}\n')
    assert "do not hold numbers for each layer" in cli("compare", run).error
