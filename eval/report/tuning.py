"""Arms that were tuned: the sweep as a table and as figures, and what a reader must know about the choice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from trapezia.eval.report.arms import ABSENT, format_value
from trapezia.eval.report.render import Block, Gallery, Image
from trapezia.eval.report.runs import RunRecord, hide_secrets, printable
from trapezia.eval.report.verdicts import is_close_call
from trapezia.selection import Candidate, Selection
from trapezia.tables import Table

CHOSEN = "*"
LOG_RANGE = 4  # values that span this factor get a logarithmic axis

RunsByArm = Mapping[str, Sequence[RunRecord]]


def find_selections(arms: RunsByArm) -> dict[str, Selection]:
    """Give each tuned arm's selection."""
    return {name: run.selection for name, runs in arms.items() for run in runs if run.selection}


def sweep_table(arms: RunsByArm) -> Table | None:
    """Tabulate every cell that was tried, with a column for each tuned arm."""
    if not (selections := find_selections(arms)):
        return None
    rows: dict[str, list[str]] = {}
    for column, selection in enumerate(selections.values()):
        for each in selection.candidates:
            figure = "diverged" if each.validation is None else f"{each.validation:.4f}"
            row = rows.setdefault(printable(each.name), [ABSENT] * len(selections))
            row[column] = f"{figure} {CHOSEN}" if each.name == selection.chosen else figure
    # Arms may have tried different values, which belong in one rising order.
    tried = (each for selection in selections.values() for each in selection.candidates)
    values = {printable(each.name): list(each.settings.values()) for each in tried}
    if all(len(own) == 1 and type(own[0]) in (int, float) for own in values.values()):
        rows = {name: rows[name] for name in sorted(rows, key=values.__getitem__)}
    first = next(iter(selections.values()))
    seeds = ", ".join(map(str, first.tuning_seeds))
    basis = f"as the mean of seeds {seeds}" if first.more_seeds else f"with seed {seeds}"
    title = f"The sweep: {_name_metric(first).lower()} {basis}"
    note = f"{CHOSEN} The arm is compared at this cell. As the best of several, its figure is a little lucky."
    return Table(title, ("Cell", *selections), [[name, *row] for name, row in rows.items()], note)


def list_edge_caveats(arms: RunsByArm) -> Iterator[str]:
    """Say where a sweep may have missed an arm's best, and whether the arms had equal chances."""
    selections = find_selections(arms)
    for name, selection in selections.items():
        if (best := selection.best) is None:
            yield f"Every cell that was tried for {name} diverged."
            continue
        for key, edge in selection.edges.items():
            yield (
                f"The best {printable(key)} of {name}, {_format_setting(best, key)}, is at the edge of the "
                f"grid: it is the {printable(edge)} tried. Extend the grid before you rank this arm."
            )
    counts = {name: len(selections[name].candidates) if name in selections else 1 for name in arms}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} {count}" for name, count in counts.items())
        yield f"The arms were not tuned equally. Cells tried: {listed}."


def selections_to_json(arms: RunsByArm) -> list[dict[str, Any]]:
    return [
        {
            "arm": name,
            **{key: getattr(selection, key) for key in ("seed", "more_seeds", "metric", "chosen", "edges")},
            "close_call": is_close_call(arms[name]),
            "candidates": [
                asdict(each) | {"run": str(each.run), "settings": hide_secrets(each.settings)}
                for each in selection.candidates
            ],
        }
        for name, selection in find_selections(arms).items()
    ]


def sweep_blocks(arms: RunsByArm) -> Iterator[Block]:
    """Yield the sweep's table, and a figure for each tuned key."""
    if not (table := sweep_table(arms)):
        return
    selections = find_selections(arms).values()
    keys = dict.fromkeys(
        key for selection in selections for each in selection.candidates for key in each.settings
    )
    caption = "Rings mark the chosen cells. Cells that diverged are left out."
    if len(keys) > 1:
        caption += " Each point is the best over the other tuned keys."
    yield table
    if images := [image for key in keys for image in _draw_key(arms, key)]:
        yield Gallery(images, caption)


def _draw_key(arms: RunsByArm, key: str) -> list[Image]:
    from trapezia.eval.report import figures  # matplotlib is slow to import

    selections = find_selections(arms)
    tried = [
        each for selection in selections.values() for each in selection.candidates if key in each.settings
    ]
    values = {_format_setting(each, key): each.settings[key] for each in tried}
    are_numbers = all(type(value) in (int, float) for value in values.values())
    places = {label: value if are_numbers else index for index, (label, value) in enumerate(values.items())}

    series = []
    for name, selection in selections.items():
        points: dict[float, float] = {}
        ringed = []
        better = max if selection.higher_is_better else min
        for each in selection.candidates:
            if key in each.settings and each.validation is not None:
                place = places[_format_setting(each, key)]
                points[place] = better(each.validation, points.get(place, each.validation))
                ringed += [(place, each.validation)] if each.name == selection.chosen else []
        series.append(figures.Series(name, list(arms).index(name), sorted(points.items()), ringed))
    is_log = max(places.values()) >= LOG_RANGE * min(places.values()) > 0
    axis = figures.Axis(printable(key), {place: label for label, place in places.items()}, is_log)
    return figures.line_panel(f"{_name_metric(next(iter(selections.values())))} in the sweep", series, axis)


def _format_setting(candidate: Candidate, key: str) -> str:
    return format_value(hide_secrets(candidate.settings.get(key), key))


def _name_metric(selection: Selection) -> str:
    return printable(selection.metric.replace("_", " ").capitalize())
