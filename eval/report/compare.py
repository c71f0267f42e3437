"""The report that sets arms against a baseline: its summary, its page, and its JSON and CSV."""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from trapezia import console
from trapezia.errors import UserError
from trapezia.eval.measures import Primary
from trapezia.eval.published import read_published
from trapezia.eval.registry import read_title
from trapezia.eval.report.arms import ABSENT, Arm, format_compact
from trapezia.eval.report.baselines import BaselineComparison, compare_baseline, read_baselines
from trapezia.eval.report.diagnostics import (
    LayerHistory,
    diagnostics_blocks,
    history_to_json,
    read_layer_histories,
)
from trapezia.eval.report.lengths import draw_heat_maps, effective_length_table, effective_lengths_to_json
from trapezia.eval.report.primary import (
    PRIMARY_METHOD,
    check_primary,
    explain_primary,
    list_answers,
    state_absence,
)
from trapezia.eval.report.render import (
    IMAGE_TYPES,
    Answer,
    Block,
    Caveats,
    Document,
    Fold,
    Gallery,
    Image,
    Report,
    Section,
)
from trapezia.eval.report.runs import RESOURCES, RunRecord, RunResult, printable, read_runs
from trapezia.eval.report.scaling import Ladder, curve_to_json, find_ladders, scaling_blocks, scaling_table
from trapezia.eval.report.sections import (
    budget_table,
    describe_settings,
    differences_table,
    differing_settings,
    divergence_table,
    format_cells,
    format_count,
    full_label,
    label_row,
    list_caveats,
)
from trapezia.eval.report.seeds import SEEDS_NOTE, forecast_seeds, seeds_table
from trapezia.eval.report.state_size import find_state_curves, state_blocks, state_table
from trapezia.eval.report.tuning import selections_to_json, sweep_blocks, sweep_table
from trapezia.eval.report.verdicts import Benchmark, Comparison, Difference, Row, compare_arms, split_by_arm
from trapezia.eval.results import Evaluation
from trapezia.eval.statistics import VERDICT_LEVEL
from trapezia.runs import IMPLIED_SETTINGS
from trapezia.tables import Table

SIDES = ("baseline", "arm")
COLUMNS = (
    *("group", "evaluation", "title", "measure", "label", "baseline", "arm", "baseline_value", "arm_value"),
    *("change", "low", "high", "change_unit", "over", "units", "covers_seeds", "p_value", "p_holm", "family"),
    *("verdict", "not_paired_because", "baseline_bits_per_byte", "arm_bits_per_byte"),
    *(f"{side}_{name}" for name in RESOURCES for side in SIDES),
    *("unequal", "beyond_context", "resolvable", "seeds_for_even_chance", "seeds_needed"),
    *(f"{side}_{name}" for name in ("tuned_cell", "edge", "branch_step") for side in SIDES),
    "widened_for_tuning",
)
CHANGE_UNITS = {"perplexity": "percent", "bits": "bits per byte", "score": "points"}
SCREEN_WIDTH = 100
DIAGNOSTICS_TITLE = "Diagnostics by layer"
MAX_PREDICTION = 200  # characters

SCREEN_KEY = (
    "Lower perplexity and higher scores are better. Verdicts use Holm's correction; intervals do not."
)
PAGE_KEY = (
    "Changes are in percent of perplexity (lower is better) or points of score (higher is better). "
    "Verdicts follow Holm's corrected p-value, so an interval can exclude zero and still be unclear."
)
METHOD = (
    "Each arm is set against the baseline on the same items, and results from different items are never "
    "paired. Perplexities pool all targets, and are geometric means over seeds.",
    "With two or more shared seeds, an interval is a paired t interval over seeds: it covers the variance "
    "of training, with the test items held fixed. With one seed it is over books, text blocks, batches or "
    "examples, and covers only the choice of those, so it ranks no two models that were trained "
    "separately. The windows of one book count as one unit.",
    "A tuned arm's cell was chosen on validation data with its first seed, which counts among its seeds. If "
    "that choice was a close call, the intervals also cover a wrong one.",
    "Intervals are 95% each, with no correction. The p-values are corrected by Holm's method: the measures "
    "of the summary are one family, across all arms and groups, and each benchmark's details are another. "
    f"A verdict of better or worse needs a corrected p below {VERDICT_LEVEL}. Unclear does not mean that "
    "there is no difference; the interval says how large one could be.",
)


def compare_runs(
    runs: Sequence[str | Path],
    evaluations: Collection[str] | None = None,
    title: str | None = None,
    baselines: Sequence[str | Path] = (),
    primary: Primary | None = None,
    *,
    is_under_way: bool = False,
    dropped_primary: Primary | None = None,
) -> Report:
    """Report the differences between runs, with paired intervals. Only stored results are read.

    Args:
        runs: Run folders, tuned arms' selection.json files, or folders of evaluation results. The first
            one's arm is the baseline.
        evaluations: The names of the only results to read. By default all are read.
        title: The title of the page. By default it names the arms.
        baselines: Folders of the results of pretrained models, beside which every arm is set.
        primary: The measure that was named beforehand. The report leads with it.
        is_under_way: More results are to come, so it is no mistake if `primary` has none.
        dropped_primary: A primary measure that was given up once there were results. The report says so.
    """
    comparisons = compare_arms(read_runs(runs, evaluations), primary)
    comparisons = [replace(each, dropped_primary=dropped_primary) for each in comparisons]
    if not any(comparison.benchmarks for comparison in comparisons):
        raise UserError(f"{runs[0]} has no metrics or results yet, nor has any other run.", "Train first.")
    if primary and not is_under_way:
        check_primary(primary, comparisons)
    rows = [_difference_to_json(each, *row) for each in comparisons for row in each.rows]
    ladders, layers = find_ladders(comparisons), [read_layer_histories(each.group) for each in comparisons]
    screen = [
        block for each, own in zip(comparisons, layers, strict=True) for block in _screen_blocks(each, own)
    ]
    models = read_baselines(baselines, evaluations)
    beside = []
    for comparison, model in product(comparisons, models):
        beside.append(found := compare_baseline(comparison, model))
        rows += [_difference_to_json(comparison, *row) | {"baseline": model.name} for row in found.rows]
    states = find_state_curves(comparisons)
    return Report(
        kind="compare",
        findings={
            "groups": list(map(_group_to_json, comparisons, layers)),
            "differences": rows,
            "scaling": [curve_to_json(curve) for ladder in ladders for curve in ladder],
            "state_size": [each.to_json() for each in states],
        },
        columns=COLUMNS,
        rows=rows,
        screen=[
            *screen,
            *(scaling_table(ladder[0]) for ladder in ladders),
            *map(state_table, states),
            *(each.tabulate("headline") for each in beside),
        ],
        draw=partial(_draw_page, comparisons, ladders, layers, beside, title),
    )


def _mark_primary(label: str, row: Difference) -> str:
    return f"{label} (primary)" if row.is_primary else label


def _seeds_tables(comparison: Comparison) -> list[Table]:
    found = (
        seeds_table(
            [_mark_primary(full_label(each, row), row) for each, row in rows], [row for _, row in rows]
        )
        for rows in split_by_arm(comparison.headline).values()
    )
    tables = list(filter(None, found))
    return [*tables[:-1], *(replace(last, note=SEEDS_NOTE) for last in tables[-1:])]


# The terminal


def _screen_blocks(comparison: Comparison, layers: Sequence[LayerHistory]) -> Iterator[Table | str]:
    group = comparison.group
    prefix, baseline = f"{group.name}: " if group.name else "", group.baseline.name
    wrap = partial(textwrap.fill, width=SCREEN_WIDTH, break_on_hyphens=False)
    if absence := state_absence(comparison):
        yield wrap(prefix + absence)
    for answer, rows in list_answers(comparison):
        columns, first = {"baseline": baseline}, rows[0][1]
        if (arm := first.arm) is not None:
            columns |= {"arm": arm, "change": "change", "interval": "95% interval"}
            columns |= {"over": "over", "verdict": "verdict"}
        body = [[full_label(each, row), *map(format_cells(row).__getitem__, columns)] for each, row in rows]
        note = wrap(explain_primary(first)) if first.is_primary else ""
        yield Table(wrap(prefix + (answer or baseline)), ["", *columns.values()], body, note)
    yield from filter(None, [effective_length_table(comparison)])
    yield from filter(None, (budget_table(group.budgets), divergence_table(group.runs)))
    for table in (*_seeds_tables(comparison), sweep_table(group.runs_by_arm), _published_table(comparison)):
        if table:
            yield replace(table, note=textwrap.fill(table.note, SCREEN_WIDTH))

    notes = [SCREEN_KEY, describe_settings(comparison)] if len(group.arms) > 1 else []
    others = [benchmark.title for benchmark in comparison.benchmarks if not benchmark.differences]
    if others := [*others, *([DIAGNOSTICS_TITLE] if layers else [])]:
        notes.append(f"Shown only in the HTML and Markdown reports: {', '.join(others)}.")
    if notes := [*notes, *list_caveats(comparison)]:
        yield "\n".join(wrap(note, subsequent_indent="  ") for note in notes)


# The page, with the answer first


def _draw_page(
    comparisons: Sequence[Comparison],
    ladders: Sequence[Ladder],
    layers: Sequence[Sequence[LayerHistory]],
    beside: Sequence[BaselineComparison],
    title: str | None,
) -> Document:
    sections = []
    with console.progress("drawing", sum(len(each.benchmarks) for each in comparisons)) as progress:
        for comparison, histories in zip(comparisons, layers, strict=True):
            group = comparison.group.name
            for benchmark in comparison.benchmarks:
                sections.append(Section(benchmark.title, [*_benchmark_blocks(comparison, benchmark)], group))
                progress.advance()
            if histories:
                sections.append(Section(DIAGNOSTICS_TITLE, [*diagnostics_blocks(histories)], group))
            sections.append(Section("Runs and settings", [*_settings_blocks(comparison)], group))
    sections.append(Section("Method", [*METHOD, *([PRIMARY_METHOD] if comparisons[0].primary else [])]))
    summary = [Section(each.group.name, [*_summary_blocks(each)]) for each in comparisons]
    if states := find_state_curves(comparisons):
        summary.insert(0, Section("State size", [block for each in states for block in state_blocks(each)]))
    if ladders:
        summary.append(Section("Scaling", [block for each in ladders for block in scaling_blocks(each)]))
    if beside:
        summary.append(Section("Pretrained baselines", [each.tabulate("headline") for each in beside]))
    if details := [table for each in beside if (table := each.tabulate("detail")).rows]:
        sections.insert(-1, Section("Pretrained baselines in detail", details))
    title = printable(title) if title else _default_title(comparisons)
    return Document(title, _subtitle(comparisons), summary, sections)


def _default_title(comparisons: Sequence[Comparison]) -> str:
    baseline, *others = dict.fromkeys(arm.name for each in comparisons for arm in each.group.arms)
    if not others:
        return baseline
    return (
        f"{' and '.join(others) if len(others) < 3 else format_count(len(others), 'arm')} against {baseline}"
    )


def _subtitle(comparisons: Sequence[Comparison]) -> str:
    runs = [run for each in comparisons for run in each.group.runs if run.config]
    if not runs:
        return "Evaluation results"
    tokens = {format_compact(run.history.tokens_at(run.history.step)) for run in runs if not run.divergence}
    parts = [format_count(len(runs), "run"), format_count(len({run.seed for run in runs}), "seed")]
    return " · ".join(parts + ([f"{tokens.pop()} tokens a run"] if len(tokens) == 1 else []))


def _summary_blocks(comparison: Comparison) -> Iterator[Block]:
    group = comparison.group
    if absence := state_absence(comparison):
        yield Answer(absence)
    for answer, rows in list_answers(comparison):
        if answer:
            yield Answer(answer)
        note = explain_primary(first) if (first := rows[0][1]).is_primary else PAGE_KEY
        yield _arm_table(comparison, rows, [full_label(*row) for row in rows], note)
    yield from filter(None, [effective_length_table(comparison)])
    yield from filter(None, (budget_table(group.budgets), divergence_table(group.runs)))
    if len(group.arms) > 1:
        yield describe_settings(comparison)
    if caveats := list_caveats(comparison):
        yield Caveats(caveats)
    yield from _seeds_tables(comparison)
    yield from sweep_blocks(group.runs_by_arm)
    if published := _published_table(comparison):
        yield published


def _benchmark_blocks(comparison: Comparison, benchmark: Benchmark) -> Iterator[Block]:
    from trapezia.eval.report.figures import draw_benchmark  # matplotlib is slow to import

    def tables(*roles: str) -> Iterator[Block]:
        rows = [(benchmark, row) for row in benchmark.differences if row.measure.role in roles]
        for own in split_by_arm(rows).values():
            yield _arm_table(comparison, own, [_mark_primary(label_row(row), row) for _, row in own])

    yield from draw_benchmark(comparison.group, benchmark)
    yield from draw_heat_maps(comparison.group.baseline.name, benchmark)
    yield from filter(None, [effective_length_table(comparison, benchmark)])
    yield from tables("headline", "detail")
    if breakdowns := list(tables("breakdown")):
        yield Fold("Breakdown by length", breakdowns)

    # Each run's own tables go in a fold. Where there is nothing else to show, each arm's first is open.
    folds: list[Block] = []
    for arm, results in benchmark.by_arm.items():
        for index, result in enumerate(results):
            if result.evaluation and (blocks := list(_evaluator_blocks(result.evaluation))):
                title = f"{arm.name}, seed {result.run.seed}, step {result.step:,}" if arm.seeds else arm.name
                folds.append(Fold(title, blocks, open=index == 0 and not benchmark.differences))
    yield from [Fold("Each run's own results", folds)] if folds and benchmark.differences else folds


def _arm_table(comparison: Comparison, rows: Sequence[Row], labels: Sequence[str], note: str = "") -> Block:
    """Tabulate one arm against the baseline, or the baseline alone if there is no other arm."""
    differences = [row for _, row in rows]
    baseline, arm = comparison.group.baseline.name, differences[0].arm
    if arm is not None:
        return differences_table(("Measure", baseline, arm), labels, differences, note=note)
    levels = [format_cells(row)["baseline"] for row in differences]
    return Table("", ("Measure", baseline), list(zip(labels, levels, strict=True)))


def _evaluator_blocks(evaluation: Evaluation) -> Iterator[Block]:
    """Yield what an evaluator brings itself: its tables, its figures and a little of its generated text."""
    yield from evaluation.tables
    for name in evaluation.figures:
        path = (evaluation.folder / name).resolve()
        kind = path.suffix.lower().removeprefix(".")
        # The page is made to be sent on, so it takes in nothing from outside the result's folder.
        if kind in IMAGE_TYPES and path.is_relative_to(evaluation.folder.resolve()) and path.is_file():
            yield Gallery([Image(f"{evaluation.evaluator}: {path.stem}", path.read_bytes(), kind)], wide=True)
        else:
            yield f"The figure {name} is not shown: its result's folder holds no such SVG, PNG or JPEG image."
    first: dict[str, str] = {}
    for record in evaluation.records:
        if isinstance(record.get("prediction"), str):
            first.setdefault(str(record.get("task")), " ".join(record["prediction"].split()))
    rows = [
        [task, text[:MAX_PREDICTION] + "…" * (len(text) > MAX_PREDICTION)] for task, text in first.items()
    ]
    if rows:
        yield Table("The first prediction of each task", ("Task", "Generated text"), rows)


def _settings_blocks(comparison: Comparison) -> Iterator[Block]:
    arms = comparison.group.arms
    if settings := differing_settings(comparison):
        rows = [[key, *(" / ".join(each) or ABSENT for each in values)] for key, values in settings.items()]
        yield Table("Every setting in which the runs differ", ("Setting", *(arm.name for arm in arms)), rows)
    if runs := [
        [run.name, arm.name, *_progress_cells(run)] for arm in arms for run in arm.runs if run.config
    ]:
        yield Table("Runs", ("Run", "Arm", "Seed", "Steps", "Tokens", "Tokens/s"), runs)
        first = next(run for run in comparison.group.runs if run.config)
        config = [[key, first.label(key) or ABSENT] for key in first.config]
        yield Fold(f"The whole configuration of {first.name}", [Table("", ("Setting", "Value"), config)])


def _progress_cells(run: RunRecord) -> list[str]:
    history = run.history
    steps = f"{history.step:,}" + ("" if run.finished else f" of {run.last_step:,}")
    steps += ", diverged" if run.divergence else ""
    speed = format_compact(history.tokens_per_second) if history.tokens_per_second else ABSENT
    return [str(run.seed), steps, format_compact(history.tokens_at(history.step)), speed]


# The published figures, for runs that follow the paper's recipe


def paper_model(config: Mapping[str, Any]) -> str | None:
    """Name the published model that a flattened config trains, with any seed, or return None."""
    paper, config = read_published("language_models"), {**IMPLIED_SETTINGS, **config}
    variant = paper["variants"].get(config.get("model.rope_fraction"))
    if variant is None or any(config.get(key) for key in paper["unset"]):
        return None
    if any(key.startswith("data.mix.") for key in config):
        return None
    for size, shape in paper["sizes"].items():
        if all(config.get(key) == value for key, value in (paper["recipe"] | shape).items()):
            return f"{size} {variant}"
    return None


def _published_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """For each arm that is one of the paper's models, list its published figures beside ours."""
    rows = []
    for arm in comparison.group.arms:
        model, *others = {paper_model(run.config) for run in arm.runs}
        if model is None or others:
            continue
        for label, published in read_published("language_models")["measures"].items():
            ours, figure = _our_figure(comparison, arm, published), published["figures"][model]
            rows.append(
                {"arm": arm.name, "model": model, "measure": label, "ours": ours, "published": figure}
            )
    return rows


def _our_figure(comparison: Comparison, arm: Arm, published: Mapping[str, Any]) -> float | None:
    for benchmark in comparison.benchmarks:
        if (benchmark.evaluator or benchmark.name) != published["evaluator"]:
            continue
        results = [each for each in benchmark.by_arm[arm] if _follows_paper(each, published.get("title"))]
        for measure in benchmark.measures:
            means = [each.samples[measure].mean for each in results if measure in each.samples]
            if measure.key == published["key"] and means:
                return measure.display(sum(means) / len(means))
    return None


def _follows_paper(result: RunResult, title: str | None) -> bool:
    """Whether a result is of the finished, unperturbed model, on every item and with the paper's prompts."""
    if found := result.evaluation:
        protocol = read_published("language_models")["protocol"]
        altered = any(found.protocol.get(key, value) != value for key, value in protocol.items())
        if altered or found.limit or found.intervention or title not in (None, read_title(found)):
            return False
    return result.is_final


def _published_table(comparison: Comparison) -> Table | None:
    if not (found := _published_rows(comparison)):
        return None
    paper = read_published("language_models")
    rows = [
        [
            label,
            row["arm"],
            ABSENT if row["ours"] is None else f"{row['ours']:.2f}",
            f"{row['published']:.2f}",
        ]
        for label in paper["measures"]
        for row in found
        if row["measure"] == label
    ]
    note = (
        f"Published by {paper['source']} for one seed, with no interval; not measured here. These arms have "
        "the paper's model and recipe; the figures are comparable if the data was the paper's too."
    )
    return Table("Beside the published figures", ("Measure", "Arm", "Measured here", "Published"), rows, note)


# JSON and CSV


def _group_to_json(comparison: Comparison, layers: Sequence[LayerHistory]) -> dict[str, Any]:
    group = comparison.group
    names, budgets = [arm.name for arm in group.arms], group.budgets
    settings = differing_settings(comparison)
    return {
        "name": group.name,
        "arms": [
            {"name": arm.name, **asdict(budgets[arm.name]), "runs": list(map(_run_to_json, arm.runs))}
            for arm in group.arms
        ],
        "differing_settings": {key: dict(zip(names, each, strict=True)) for key, each in settings.items()},
        "caveats": list_caveats(comparison),
        "published": _published_rows(comparison),
        "effective_lengths": effective_lengths_to_json(comparison),
        "evaluations": [
            {
                "name": benchmark.name,
                "run": each.run.name,
                "step": each.step,
                "summary": each.evaluation.summary,
            }
            for benchmark in comparison.benchmarks
            for each in benchmark.results
            if each.evaluation
        ],
        "tuning": selections_to_json(group.runs_by_arm),
        "diagnostics": list(map(history_to_json, layers)),
    }


def _run_to_json(run: RunRecord) -> dict[str, Any]:
    return {
        "name": run.name,
        "path": str(run.path),
        "seed": run.seed,
        "step": run.history.step,
        "finished": run.finished,
        "diverged": run.divergence,
        "parent": run.parent and {key: run.parent.get(key) for key in ("run", "step", "tokens", "same_past")},
        "spikes": [spike._asdict() for spike in run.history.spikes],
    }


def _origin_to_json(run: RunRecord) -> dict[str, Any]:
    """Say which cell tuning chose for a run, which of its keys lie at an edge, and where the run branched."""
    selection = run.selection
    return {
        "tuned_cell": printable(selection.chosen) if selection and selection.chosen else None,
        "edge": printable(", ".join(selection.edges)) if selection and selection.edges else None,
        "branch_step": run.parent["step"] if run.parent else None,
    }


def _difference_to_json(comparison: Comparison, benchmark: Benchmark, row: Difference) -> dict[str, Any]:
    measure = row.measure
    fields: dict[str, Any] = {
        "group": comparison.group.name,
        "evaluation": benchmark.name,
        "title": benchmark.title,
        "measure": measure.key,
        "label": measure.label,
        "baseline": comparison.group.baseline.name,
        "arm": row.arm,
        "change_unit": CHANGE_UNITS[measure.scale],
        "p_holm": row.adjusted_p,
        "family": row.family,
        "verdict": row.verdict or None,
        "not_paired_because": row.mismatch_reason or None,
        "unequal": ", ".join(row.unequal) or None,
        "beyond_context": row.beyond_context,
        "widened_for_tuning": bool(row.tuning_variance),
    }
    if forecast := forecast_seeds(row):
        fields |= asdict(forecast)
    means = row.baseline_mean, row.arm_mean
    for side, mean, results, budget in zip(SIDES, means, row.sides, row.budgets, strict=True):
        fields |= {f"{side}_{name}": getattr(budget, name) for name in RESOURCES}
        if results:
            fields |= {f"{side}_{name}": value for name, value in _origin_to_json(results[0].run).items()}
        if mean is not None and measure.scale == "bits":
            fields[f"{side}_bits_per_byte"] = mean
        elif mean is not None:
            samples = [each.samples[measure] for each in results]
            factor = samples[0].bits_per_nat
            fields[f"{side}_value"] = measure.display(mean)
            fields[f"{side}_bits_per_byte"] = factor and factor * fmean(sample.mean for sample in samples)
    if change := row.change:
        fields |= {"change": change.estimate, "low": change.low, "high": change.high, "over": row.over}
        fields |= {"p_value": change.p_value, "units": change.units, "covers_seeds": not row.leaves_out_seeds}
    return {column: fields.get(column) for column in COLUMNS}
