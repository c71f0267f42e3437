"""The parts that reports are put together from: tables, the answer in a sentence, settings and caveats."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from trapezia.eval.measures import Measure
from trapezia.eval.report.arms import (
    ABSENT,
    content_differences,
    defining_differences,
    differing_values,
    format_compact,
    recipe,
)
from trapezia.eval.report.render import Bar, Differences
from trapezia.eval.report.runs import (
    Budget,
    RunRecord,
    RunResult,
    flatten,
    hide_secrets,
    printable,
    tokenizers_differ,
)
from trapezia.eval.report.tuning import list_edge_caveats
from trapezia.eval.report.verdicts import (
    DIVERGED,
    IDENTICAL,
    ONE_SEED,
    UNPAIRED_SEEDS,
    Benchmark,
    Comparison,
    Difference,
    is_close_call,
    list_tuning_seeds,
)
from trapezia.tables import Table

BEYOND_CONTEXT = "†"
BYTES_ADVICE = "windows of tokens hold other bytes under each tokenizer; `--unit bytes` pairs them"
CHANGE_SUFFIXES = {"perplexity": "%", "bits": " bits", "score": " pt"}
RELATIONS = {"better": "is better than", "worse": "is worse than", "unclear": "does not differ clearly from"}

# The fields of run.json and of result.json that count as settings.
RUN_FIELDS = ("data_fingerprint", "mixer_code", "backend", "versions", "commit", "ranks", "device")
EVALUATION_FIELDS = (
    *("protocol", "data", "tokenizer", "precision", "backend"),
    *("intervention", "intervention_code", "limit"),
)
MAX_VALUES_SHOWN = 40  # characters of a setting's values in a sentence
MAX_NAMES_SHOWN = 4  # in a caveat
REPEATED_EPOCHS = 1.005  # fewer would be shown as 1.00


# Tables


def label_row(row: Difference) -> str:
    return f"{row.measure.label} {BEYOND_CONTEXT}" if row.beyond_context else row.measure.label


def full_label(benchmark: Benchmark, row: Difference) -> str:
    """Name a measure away from its benchmark's section, as in "PG-19: perplexity at 2K"."""
    name = re.sub(r"^(Perplexity|Bits|Mean)\b", lambda word: word[0].lower(), label_row(row))
    return f"{benchmark.title}: {name}"


def format_cells(row: Difference) -> dict[str, str]:
    """Format a difference as the cells of a table, in the order of its columns."""
    change = row.change
    bounded = change is not None and change.low is not None
    signed = partial(_format_signed, digits=_digits(row.measure))
    unequal = row.unequal if row.arm_mean is not None else []
    return {
        "baseline": _format_level(row.measure, row.baseline_mean),
        "arm": _format_level(row.measure, row.arm_mean),
        "change": signed(change.estimate) + CHANGE_SUFFIXES[row.measure.scale] if change else ABSENT,
        "interval": f"[{signed(change.low)}, {signed(change.high)}]" if change and bounded else ABSENT,
        "over": f"{change.units:,} {row.over}" if change and bounded else ABSENT,
        "p": _format_p_value(row.adjusted_p),
        "verdict": f"{row.verdict} ({unequal[0]})" if unequal else row.verdict,
    }


def differences_table(
    headings: Sequence[str],
    labels: Sequence[str],
    rows: Sequence[Difference],
    title: str = "",
    note: str = "",
) -> Differences:
    """Tabulate differences, each with a bar. `headings` are those of the labels and of the two sides."""
    columns = *headings, "Change", "95% interval", "Over", "Holm p", "Verdict"
    body = [[label, *format_cells(row).values()] for label, row in zip(labels, rows, strict=True)]
    spans = [
        (change.estimate, change.low, change.high)
        if (change := row.change) and change.low is not None and change.high is not None
        else None
        for row in rows
    ]
    reach: dict[str, float] = {}  # The bars of rows in one unit share a scale.
    for row, span in zip(rows, spans, strict=True):
        reach[row.measure.scale] = max([reach.get(row.measure.scale, 0), *map(abs, span or ())])
    bars = [
        span and Bar(*(value / (reach[row.measure.scale] or 1) for value in span))
        for row, span in zip(rows, spans, strict=True)
    ]
    return Differences(Table(title, columns, body, note), bars)


def budget_table(budgets: Mapping[str, Budget], first_column: str = "Arm") -> Table | None:
    """Tabulate parameters, tokens, FLOPs and epochs. There is no table if none of them is known."""
    formats: dict[str, tuple[str, Callable[[float], str]]] = {
        "parameters": ("Parameters", "{:,}".format),
        "tokens": ("Tokens", format_compact),
        "flops": ("Training FLOPs", "{:.2e}".format),
        "epochs": ("Epochs", "{:.2f}".format),
    }
    columns = {}
    for name, (title, format_value) in formats.items():
        values = [getattr(budget, name) for budget in budgets.values()]
        if any(value is not None for value in values):
            columns[title] = [ABSENT if value is None else format_value(value) for value in values]
    rows = [list(row) for row in zip(budgets, *columns.values(), strict=True)]
    return Table("", (first_column, *columns), rows) if columns else None


def divergence_table(runs: Sequence[RunRecord]) -> Table | None:
    rows = [[run.name, printable(run.divergence)] for run in runs if run.divergence]
    return Table("Runs that diverged", ("Run", "Why"), rows) if rows else None


# The answer


def state_answer(arm: str, baseline: str, rows: Sequence[Difference]) -> str:
    """Say what an arm's headline rows add up to, and whether its budget differed from the baseline's."""
    sentence = _tally_verdicts(arm, baseline, Counter(row.verdict for row in rows))
    if rows[0].is_primary and (relation := RELATIONS.get(rows[0].verdict)):
        sentence = f"{arm} {relation} {baseline}."
    unequal = max((row.unequal for row in rows), key=len)
    return f"{sentence} {arm} had {join_with_and(unequal)}." if unequal else sentence


def _tally_verdicts(arm: str, baseline: str, verdicts: Counter[str]) -> str:
    ranked = sum(verdicts[verdict] for verdict in ("better", "worse", "unclear"))
    tested = ranked + verdicts["equal"]
    measures = f"{format_count(tested, 'measure')} tested"
    if not ranked and verdicts[IDENTICAL]:
        return f"{arm} and {baseline} are one model, so nothing was tested."
    if not ranked and verdicts[ONE_SEED]:
        return f"One seed cannot rank {arm} against {baseline}. Train each with more seeds."
    if not ranked and verdicts[DIVERGED]:
        return f"There is no verdict on {arm} against {baseline}, because a run diverged."
    if not tested:
        return f"No difference between {arm} and {baseline} could be tested."
    if verdicts["equal"] == tested:
        return f"{arm} and {baseline} are equal on every measure tested."
    if verdicts["better"]:
        worse = verdicts["worse"] or "none"
        return f"{arm} is better than {baseline} on {verdicts['better']} of {measures}, and worse on {worse}."
    if verdicts["worse"]:
        return f"{arm} is worse than {baseline} on {verdicts['worse']} of {measures}, and better on none."
    return f"{arm} does not differ clearly from {baseline} on the {measures}."


# Settings


def differing_settings(comparison: Comparison) -> dict[str, list[list[str]]]:
    """For each setting in which a group's runs differ, list the values found in each arm.

    Keys of config.yaml stand as they are, those of run.json after `run:`, and an evaluation's after its name.
    """
    arms = comparison.group.arms
    found = differing_values([[each for run in arm.runs for each in _run_settings(run)] for arm in arms])
    seeds = [[", ".join(map(str, sorted(arm.seeds)))] if arm.seeds else [] for arm in arms]
    if any(each != seeds[0] for each in seeds):
        found["seed"] = seeds
    for benchmark in comparison.benchmarks:
        columns = [
            [_evaluation_settings(benchmark.name, result) for result in results if result.evaluation]
            for results in benchmark.by_arm.values()
        ]
        found |= differing_values(columns)
    return found


def describe_settings(comparison: Comparison) -> str:
    """Name in one sentence every setting in which the runs differ, and say which ones the model ignores."""
    runs, parts = comparison.group.runs, []
    for key, columns in differing_settings(comparison).items():
        values = " vs ".join(" / ".join(column) or ABSENT for column in columns)
        notes = [values] if len(values) <= MAX_VALUES_SHOWN else []
        if all(key in run.ignored_keys for run in runs):
            notes.append(runs[0].ignored_keys[key])
        parts.append(f"{key} ({'; '.join(notes)})" if notes else key)
    return f"The runs differ in: {', '.join(parts)}." if parts else "The runs differ in no setting."


def _run_settings(run: RunRecord) -> Iterator[dict[str, Any]]:
    """Yield the settings of each start, since a run may resume on other hardware or with newer code."""
    for attempt in run.attempts or [{}]:
        facts = {**run.provenance, **attempt}
        yield recipe(run) | flatten({key: facts.get(key) for key in RUN_FIELDS}, "run: ")


def _evaluation_settings(name: str, result: RunResult) -> dict[str, Any]:
    settings = {field: getattr(result.evaluation, field) for field in EVALUATION_FIELDS}
    return flatten(hide_secrets(settings), f"{name}: ")


# Caveats


def list_caveats(comparison: Comparison) -> list[str]:
    """List what a reader must know before quoting a figure."""
    titles: dict[str, list[str]] = {}  # A remark that holds for several benchmarks is made once.
    for benchmark in comparison.benchmarks:
        for remark in dict.fromkeys(_benchmark_remarks(benchmark)):
            titles.setdefault(remark, []).append(benchmark.title)
    remarks = [f"{', '.join(each)}: {remark}." for remark, each in titles.items()]
    kinds = _seed_caveats, _tuning_caveats, _trunk_caveats, _run_caveats, _arm_caveats
    return [*(caveat for kind in kinds for caveat in kind(comparison)), *remarks]


def _seed_caveats(comparison: Comparison) -> Iterator[str]:
    rows = [row for _, row in comparison.rows if row.interval]
    if single := [row for row in rows if row.leaves_out_seeds]:
        which = "The intervals" if len(single) == len(rows) else "Intervals that are not over seeds"
        yield f"One seed. {which} leave out seed variance: they compare models, not recipes."
    if any(row.withheld == ONE_SEED and row.has_one_source_each for row in rows):
        yield "Each arm starts from one model of its own, so no interval covers the seed of that training."
    if any(row.over == UNPAIRED_SEEDS for row in rows):
        yield "Where the arms share fewer than two seeds, intervals are Welch's, over unpaired seeds."


def _tuning_caveats(comparison: Comparison) -> Iterator[str]:
    group = comparison.group
    yield from list_edge_caveats(group.runs_by_arm)
    primary = [result.run for _, row in comparison.primary_rows for result in row.results]
    left_out = [seed for seed in list_tuning_seeds(primary) if all(run.seed != seed for run in primary)]
    if seeds := _list_names(f"seed {seed}" for seed in left_out):
        yield f"The primary measure leaves out {seeds}, with which the tuned cells were chosen."
    if any(row.tuning_variance for _, row in comparison.rows):
        names = _list_names(arm.name for arm in group.arms if is_close_call(arm.runs)) or "an arm"
        yield (
            f"Tuning was a close call for {names}: another cell came within the noise between seeds. The "
            "intervals are widened to cover a wrong choice, and more seeds do not shrink that part."
        )


def _trunk_caveats(comparison: Comparison) -> Iterator[str]:
    parents = {arm.name: run.parent for arm in comparison.group.arms for run in arm.runs if run.parent}
    if names := _list_names(f"{name} (step {parent['step']:,})" for name, parent in parents.items()):
        yield f"Branched from a trunk: {names}. Tokens, FLOPs and curves include the trunk."
    if len(comparison.group.arms) > 1 and not all(parent.get("same_past") for parent in parents.values()):
        yield (
            "A branch's difference is that of changing its settings at that step, not of training with them "
            "from the start. Each seed has its own trunk, so an interval over seeds covers the trunk's too."
        )


def _run_caveats(comparison: Comparison) -> Iterator[str]:
    if names := _list_names(run.name for run in comparison.group.runs if run.divergence):
        yield f"Diverged: {names}. The figures leave that out, and an arm with such a run gets no verdict."
    runs = [run for run in comparison.group.runs if not run.divergence]
    unfinished = [run for run in runs if not run.finished]
    if names := _list_names(
        f"{run.name} (step {run.history.step:,} of {run.last_step:,})" for run in unfinished
    ):
        yield f"Training has not finished: {names}."
    skipping = [run for run in runs if run.history.skipped.size]
    if names := _list_names(f"{run.name} ({len(run.history.skipped):,})" for run in skipping):
        yield f"Steps were skipped as non-finite: {names}."
    worst = {
        run.name: max(run.history.spikes, key=lambda each: each.loss) for run in runs if run.history.spikes
    }
    if names := _list_names(
        f"{name} ({each.loss:.3g} at step {each.step:,})" for name, each in worst.items()
    ):
        yield f"The loss spiked: {names}."


def _arm_caveats(comparison: Comparison) -> Iterator[str]:
    group = comparison.group
    for one, other in combinations(group.arms, 2):
        first, second = one.runs[0], other.runs[0]
        labels = {(run.label("group"), run.label("arm")) for run in (first, second)}
        factors = _list_names([*content_differences(first, second), *defining_differences(first, second)])
        if factors and first.label("arm") and len(labels) == 1:
            yield f"{one.name} and {other.name} share a label but are not pooled: they differ in {factors}."
    for name, row in {row.arm: row for _, row in comparison.rows if row.withheld == IDENTICAL}.items():
        keys = _list_names(defining_differences(*(side[0].run for side in row.sides)))
        baseline = group.baseline.name
        yield f"{name} and {baseline} are one model: {keys} had no effect on it, and was not tested."
    repeated = {
        name: each.epochs for name, each in group.budgets.items() if (each.epochs or 0) > REPEATED_EPOCHS
    }
    if names := _list_names(f"{name} ({epochs:.2f} epochs)" for name, epochs in repeated.items()):
        yield f"Training data was repeated, so the training loss is of text seen before: {names}."
    beyond = [result for _, row in comparison.rows if row.beyond_context for result in row.results]
    if contexts := sorted({result.run.context for result in beyond if result.run.context}):
        tokens = " or ".join(f"{context:,}" for context in contexts)
        yield f"{BEYOND_CONTEXT} Inputs are longer than the trained context of {tokens} tokens."


def _benchmark_remarks(benchmark: Benchmark) -> Iterator[str]:
    """Yield clauses, each of which follows the benchmark's title."""
    results = benchmark.results
    if names := _list_names(each.run.name for each in results if each.absurd):
        yield f"{names} diverged, and the figures leave that out"
    if any(measure.scale == "bits" for measure in benchmark.measures) and tokenizers_differ(results):
        yield "the tokenizers differ, so bits per byte stand in place of perplexity"
    elif any(measure.is_per_token for measure in benchmark.measures) and tokenizers_differ(results):
        yield "perplexity is left out where the tokenizers may differ; `eval corpus` gives bits per byte"
    if any(row.needs_byte_windows for row in benchmark.differences):
        yield BYTES_ADVICE
    if not benchmark.differences and any(map(_protocol_exceeds_context, results)):
        yield "inputs are longer than the trained context"
    for step in sorted({each.step for each in results if not each.is_final}):
        yield f"measured at step {step:,}, before the end of training"
    if any(each.evaluation and each.evaluation.limit for each in results):
        yield "run with --limit, so not the full protocol"
    baseline, *others = benchmark.by_arm
    arms = {arm.name: arm for arm in others}
    for row in benchmark.differences:
        if row.mismatch_reason:
            yield f"{row.arm} and {baseline.name} are not paired, because {row.mismatch_reason}"
        elif row.withheld == DIVERGED or row.is_out_of_range or not row.arm:
            continue
        elif row.interval:
            used = [each.run for each in row.results]
            runs = *baseline.runs, *arms[row.arm].runs
            tuned = list_tuning_seeds(runs) if row.is_primary else []
            if names := _list_names(run.name for run in runs if run not in used and run.seed not in tuned):
                yield f"{names} left out, for want of a matching result in both arms"
        else:
            lacking = baseline.name if row.baseline_mean is None else row.arm
            yield f"{lacking} lacks results that another arm has"


def _protocol_exceeds_context(result: RunResult) -> bool:
    protocol = result.evaluation.protocol if result.evaluation else {}
    lengths, context = protocol.get("lengths"), result.run.context or math.inf
    lengths = lengths if isinstance(lengths, list) else [protocol.get("length")]
    return any(isinstance(length, int) and length > context for length in lengths)


# Words and numbers


def join_with_and(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(measure: Measure, change: float) -> str:
    """Write a change of either sign with its unit, as in "±1.25%"."""
    return f"±{_format_signed(abs(change), _digits(measure)).lstrip('+')}{CHANGE_SUFFIXES[measure.scale]}"


def _list_names(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - MAX_NAMES_SHOWN} more" if len(names) > MAX_NAMES_SHOWN else ""
    return ", ".join(names[:MAX_NAMES_SHOWN]) + more


def _digits(measure: Measure) -> int:
    return 4 if measure.scale == "bits" else 2


def _format_level(measure: Measure, mean: float | None) -> str:
    if mean is None:
        return ABSENT
    value = measure.display(mean)
    return f"{value:,.{_digits(measure)}f}" if value < 1e6 else f"{value:.2e}"


def _format_signed(value: float | None, digits: int) -> str:
    if not value:
        return f"{0:.{digits}f}"
    # A bound just off zero must not read as zero.
    return f"{value:+.{digits}f}" if 0.5 * 10**-digits <= abs(value) < 1e5 else f"{value:+.1g}"


def _format_p_value(p: float | None) -> str:
    if p is None:
        return ABSENT
    return "<0.001" if p < 0.001 else f"{p:.3f}"
