"""The runs of a smoke test: which they are, how they are shortened, and what each stands for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trapezia.study.config import Study
from trapezia.study.inputs import stamp_mixer
from trapezia.study.runs import Run, list_trunks, split_by_arm
from trapezia.train.config import OVERRULED_BY
from trapezia.train.schedule import saves_at, validates_at

SMOKE = "smoke-"  # begins the name of each step of the smoke test
SMOKE_STEPS = 50
SMOKE_ITEMS = 2
SMOKE_VALIDATION_ROWS = 64  # where the batch is tuned


def choose_smoke_runs(runs: Sequence[Run], study: Study) -> list[tuple[Run, float]]:
    """Choose one seed of each trunk and arm, each with the number of real runs that it stands for."""
    seeds = study.seeds
    first = [run for run in runs if run.seed == seeds[0]]
    chosen: list[tuple[Run, float]] = [(trunk, len(seeds)) for trunk in list_trunks(first)]
    for candidates in split_by_arm(first):
        # Any of them may get the further seeds.
        share = len(study.sweep_seeds) + len(study.further_seeds) / len(candidates)
        chosen += [(alike[len(alike) // 2], share * len(alike)) for alike in _split_by_cost(candidates)]
    return chosen


def _split_by_cost(candidates: Sequence[Run]) -> Iterator[list[Run]]:
    """Candidates that differ only in the optimiser's numbers take the same time and memory."""
    found: dict[str, list[Run]] = {}
    for run in candidates:
        settings = [item for item in run.settings.items() if not item[0].startswith("optimizer.")]
        found.setdefault(repr([settings, run.config.optimizer.name, run.branch_at]), []).append(run)
    yield from found.values()


def shorten(run: Run) -> Run:
    """Cut a run to `SMOKE_STEPS` of its own. A branch then begins at the end of its shortened trunk."""
    config = run.config
    steps = min(SMOKE_STEPS, config.steps - run.branch_at)
    cooldown = min(config.optimizer.cooldown_steps, max(1, steps // 2))
    warmup = min(config.warmup_steps, steps - (cooldown if config.optimizer.schedule == "wsd" else 0))
    # Candidates are ranked only if they are validated on the same tokens.
    rows = SMOKE_VALIDATION_ROWS if "batch.size" in run.tuned_keys else config.batch.size
    short = run.with_settings(
        {
            "steps": steps,
            # The same fraction of so few steps would start at the peak rate.
            "optimizer.warmup_fraction": warmup / steps,
            "validation.tokens": min(config.validation.tokens, rows * config.data.context),
            "optimizer.cooldown_steps": cooldown,
            "probe.books": SMOKE_ITEMS,
            **{key: None for key in OVERRULED_BY.values() if key in run.settings},
        }
    )
    if run.trunk is None:
        return short
    trunk = shorten(run.trunk)
    start = trunk.config.steps
    schedule = {"steps": start + steps, "optimizer.warmup_steps": trunk.config.warmup_steps}
    return replace(short.with_settings(schedule), trunk=trunk, branch_at=start)


def make_smoke_suffix(run: Run) -> str:
    """Any change of settings, ranks or mixer code gives another folder, and so a new measurement."""
    return "-".join(["", run.digest, *(stamp[-6:] for stamp in stamp_mixer(run.config.model).values())])


def count_pauses(real: Run, short: Run, study: Study) -> dict[str, float]:
    """Count the real run's validations, saves and probes, in units of one of the short run's."""
    config, short_tokens = real.config, short.config.validation.tokens
    periods = config.validation.every, config.checkpoint.every, config.checkpoint.milestone_every
    events = {config.steps}.union(*(range(every, config.steps, every) for every in periods if every))
    events = {step for step in events if step > real.branch_at}
    validations = sum(validates_at(config, step) for step in events)
    prepared = study.data.validation_tokens if real.uses_study_data else None
    real_tokens = min(config.validation.tokens, prepared or config.validation.tokens)
    scale = max(1, real_tokens / short_tokens) if short_tokens and not config.task.name else 1
    return {
        "validation": validations * scale,
        "save": sum(saves_at(config, step) for step in events),
        "probe": validations * config.probe.books / SMOKE_ITEMS,
    }
