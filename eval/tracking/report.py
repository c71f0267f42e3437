"""The state-tracking report: the table beside the published one, accuracy by length, and the pairs."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.eval import plotting
from trapezia.eval.report.arms import differing, recipe
from trapezia.eval.report.budget import RESOURCES, Budget, budget_so_far
from trapezia.eval.report.data import FORMAT, csv_text
from trapezia.eval.report.document import Block, Document, Fold, Gallery, Picture, Section
from trapezia.eval.report.members import Member
from trapezia.eval.report.output import write_formats
from trapezia.eval.report.wording import budget_table, divergence_table, joined
from trapezia.eval.tracking.published import SCALED_ACCURACY, departures
from trapezia.eval.tracking.selection import RATE, model_name
from trapezia.eval.tracking.testing import Tested
from trapezia.tables import Table

COLUMNS = (
    *("task", "model", "seed", "lr", "step", "validation", "test", "samples", "precision", "finished", "run"),
    *("parameters", "tokens", "flops"),
)
METHOD = (
    "Validation samples at the test length choose each run's checkpoint, and then the learning rate with "
    "the best mean over seeds. Only the chosen checkpoints meet the test samples, which no training or "
    "validation shares a random stream with. Figures are means over the seeds. A rate at which any "
    "seed diverged is not chosen.",
    "Scaled accuracy is 0 at chance and 100 with no error. On n samples, a model at chance scores "
    "within 200/√n of zero at least 19 times in 20.",
)


def write(results: Sequence[Tested], paths: Sequence[Path]) -> None:
    table = csv_text(COLUMNS, _selected_rows(results))
    data = {"format": FORMAT.name, "version": FORMAT.version, "summary": str(summary_table(results))}
    write_formats(paths, partial(outline, results), table, data | as_data(results))


def summary_table(results: Sequence[Tested]) -> Table:
    tasks = list(_by_task(results))
    rows: dict[str, list[str]] = {}
    for each in results:
        choice = each.choice
        published = SCALED_ACCURACY.get(model_name(choice.config), {}).get(choice.task)
        row, place = rows.setdefault(choice.model, ["–"] * 2 * len(tasks)), 2 * tasks.index(choice.task)
        row[place : place + 2] = _score(each.score), "–" if published is None else f"{published:.2f}"
    lengths = " and ".join(map(str, sorted({each.length for each in results})))
    columns = ["model", *(label for task in tasks for label in (task, "published"))]
    note = "\n".join(_notes(results))
    return Table(
        f"Scaled accuracy at length {lengths}", columns, [[m, *row] for m, row in rows.items()], note
    )


def _notes(results: Sequence[Tested]) -> Iterator[str]:
    if any(departures(each.choice.config) for each in results):
        yield "These runs do not follow the recipe of the published figures; the report lists how."
    if early := [_name(each) for each in results if not each.choice.finished]:
        yield f"Not trained to the end: {', '.join(early)}."
    if diverged := sum(bool(each.divergence) for each in _members(results)):
        yield f"{diverged:,} of the runs diverged, and their rates were not chosen."
    if any(len(each.tests) == 1 for each in results):
        yield "A figure from one seed does not rank the models."
    for own in _by_task(results).values():
        given = list(map(_budget, own))
        for each, budget in zip(own, given, strict=True):
            if unequal := budget.against(given[0]):
                yield f"{_name(each)} had {joined(unequal)} of {own[0].choice.model}."


def as_data(results: Sequence[Tested]) -> dict[str, Any]:
    data: dict[str, Any] = {"scaled_accuracy": {}, "by_length": {}, "degrees": {}}
    for each in results:
        figures = each.score, each.by_length, [probe.summary["degrees"] for probe in each.pairs]
        for by_task, value in zip(data.values(), figures, strict=True):
            by_task.setdefault(each.choice.task, {})[each.choice.model] = value
    diverged = {str(each.path): each.divergence for each in _members(results) if each.divergence}
    return data | {"selected": _selected_rows(results), "diverged": diverged}


def _selected_rows(results: Sequence[Tested]) -> list[dict[str, Any]]:
    return [
        {
            "task": each.choice.task,
            "model": each.choice.model,
            "seed": candidate.config["seed"],
            "lr": candidate.config[RATE],
            "step": candidate.step,
            "validation": candidate.validation,
            "test": score,
            "samples": test.protocol["samples"][str(each.length)],
            "precision": test.precision,
            "finished": each.choice.finished,
            "run": str(candidate.run.path),
            **{name: getattr(_budget(each), name) for name in RESOURCES},
        }
        for each in results
        for candidate, test, score in zip(
            each.choice.chosen, each.tests, each.by_seed(each.length), strict=True
        )
    ]


def outline(results: Sequence[Tested]) -> Document:
    summary: list[Block] = [summary_table(results)]
    if scored := [each for each in results if each.tests]:
        summary.append(_length_figure(scored))
    budgets = budget_table({_name(each): _budget(each) for each in results}, "Model")
    summary += filter(None, (budgets, divergence_table(_members(results))))
    sections = [
        Section("Selected pairs", list(_pairs(results))),
        Section("Selection", [_chosen(results), Fold("Every rate", [_rates(results)])]),
        Section("Recipe", [*_factors(results), _departures(results)]),
        Section("Method", METHOD),
    ]
    subtitle = "Which dynamics learn to count, and go on counting past the lengths that they were trained on"
    return Document("State tracking", subtitle, [Section("", summary)], [s for s in sections if s.blocks])


def _chosen(results: Sequence[Tested]) -> Table:
    styles = {"task": "", "model": "", "seed": "", "lr": "g", "step": ",", "validation": ".2f", "test": ".2f"}
    styles |= {"samples": ",", "precision": ""}
    rows = [[format(row[name], style) for name, style in styles.items()] for row in _selected_rows(results)]
    return Table("Chosen checkpoints", list(styles), rows)


def _length_figure(results: Sequence[Tested]) -> Gallery:
    tasks = _by_task(results)
    models = list(dict.fromkeys(each.choice.model for each in results))
    with plotting.styled_figure() as figure:
        panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
        for (task, own), axes in zip(tasks.items(), panels, strict=True):
            for each in own:
                style = plotting.series_style(models.index(each.choice.model))
                axes.plot(list(each.by_length), list(each.by_length.values()), **style)
            trained = max(each.choice.config["task.last_length"] for each in own)
            axes.axvspan(0, trained, color=plotting.RULE, zorder=0)
            axes.set(title=task, xlabel="Length", xlim=(0, None))
        panels[0].set_ylabel("Scaled accuracy")
        plotting.legend(figure, models)
        picture = Picture("Scaled accuracy against length", plotting.render(figure))
    return Gallery([picture], "The shaded lengths were trained on.", wide=True)


def _pairs(results: Sequence[Tested]) -> Iterator[Block]:
    for each in results:
        for candidate, probe in zip(each.choice.chosen, each.pairs, strict=False):
            title = f"{_name(each)}, seed {candidate.config['seed']}"
            pictures = [Picture(title, (probe.folder / name).read_bytes()) for name in probe.figures]
            yield Fold(title, [*probe.tables, Gallery(pictures, wide=True)], open=(each.score or 0) > 50)


def _rates(results: Sequence[Tested]) -> Table:
    rows = [
        [each.choice.task, each.choice.model, f"{rate:g}", _score(value)]
        for each in results
        for rate, value in each.choice.validation_by_rate.items()
    ]
    return Table(
        "Best validation score, as the mean over seeds", ("task", "model", "rate", "validation"), rows
    )


def _factors(results: Sequence[Tested]) -> Iterator[Table]:
    for task, own in _by_task(results).items():
        if found := differing([list(map(recipe, each.choice.sweep)) for each in own]):
            rows = [[key, *map(" / ".join, values)] for key, values in found.items()]
            columns = "setting", *(each.choice.model for each in own)
            yield Table(f"Every setting in which the runs on {task} differ", columns, rows)


def _departures(results: Sequence[Tested]) -> Block:
    users: dict[tuple[str, ...], list[str]] = {}
    for each in results:
        for key, (own, papers) in departures(each.choice.config).items():
            setting = key, *("unset" if value is None else str(value) for value in (own, papers))
            users.setdefault(setting, []).append(_name(each))
    if not users:
        return "Every run follows the paper's recipe. The rates and seeds tried are under Selection."
    rows = [[*key, "all" if len(names) == len(results) else ", ".join(names)] for key, names in users.items()]
    return Table("How the runs differ from the paper's", ("setting", "here", "paper", "runs"), rows)


def _budget(result: Tested) -> Budget:
    """Of a whole run: selection may take an earlier checkpoint, but it had them all to choose from."""
    return budget_so_far([each.member for each in result.choice.chosen])


def _by_task(results: Sequence[Tested]) -> dict[str, list[Tested]]:
    tasks = dict.fromkeys(each.choice.task for each in results)
    return {task: [each for each in results if each.choice.task == task] for task in tasks}


def _members(results: Sequence[Tested]) -> list[Member]:
    return [member for each in results for member in each.choice.sweep]


def _name(result: Tested) -> str:
    return f"{result.choice.model} on {result.choice.task}"


def _score(value: float | None) -> str:
    return "diverged" if value is None else f"{value:.2f}"
