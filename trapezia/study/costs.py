"""Estimate a study's GPU-hours and disk, and whether its data suits its runs, before anything is run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trapezia.data import sources
from trapezia.data.hub import is_repository_name
from trapezia.data.manifest import TOKEN_TYPES, is_prepared, read_manifest, token_type
from trapezia.data.media.stream_tasks import StreamFolder
from trapezia.data.tokenizer import Tokenizer, is_tokenizer_staged, load_tokenizer
from trapezia.errors import UserError
from trapezia.study.config import Study, StudyData
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.runs import Run, list_runs, list_trunks, name_arm_in_errors, split_by_arm
from trapezia.study.sample import sample_text
from trapezia.study.stacks import can_stack
from trapezia.train.config import DEFAULT_GPU, DEFAULT_MFU
from trapezia.train.plan import FAR_MORE, Plan, make_plan
from trapezia.train.schedule import tokens_through

BYTES_PER_TOKEN = 4  # of text whose tokenizer is not at hand
STREAM_VOCABULARY = 256  # Streams have only a few ids, which hardly count.
OWN_DATA = ""  # stands for the study's own data among the paths of prepared sets


@dataclass(frozen=True)
class ArmCost:
    """What all the runs of one arm or trunk cost, in one cell of the grid."""

    name: str
    runs: int
    ranks: int
    parameters: int
    tokens: int  # without those of a trunk
    gpu_hours: float | None
    run_bytes: int


@dataclass(frozen=True)
class StudyPlan:
    """The estimates for a study, as `trapezia plan --study --json` prints them."""

    arms: list[ArmCost]
    runs: int
    tokens: int
    gpu_hours: float | None
    data_bytes: int  # of what the study itself prepares
    run_bytes: int
    assumptions: list[str]
    warnings: list[str]


def plan_study(
    study: Study, out: str | Path, *, gpu: str = DEFAULT_GPU, mfu: float = DEFAULT_MFU
) -> StudyPlan:
    """Plan a whole study for GPUs of the kind `gpu`. Its folder `out` is read only for prepared data."""
    folder = StudyFolder.at(out)
    plan_steps(study, folder)  # refuses what the study would refuse
    if not study.arms:
        note = "The study trains nothing, and evaluations and downloads are not counted. Try `--smoke`."
        return StudyPlan([], 0, 0, None, 0, 0, [note], [])
    first = [run for run in list_runs(study) if run.seed == study.seeds[0]]
    arms, plans = [], []
    for own in [*([trunk] for trunk in list_trunks(first)), *split_by_arm(first)]:
        with name_arm_in_errors(own[0].group, own[0].arm):
            found = [_plan_run(run, study.data, folder, gpu, mfu) for run in own]
        if study.stack and own[0].arm in study.arms:
            found = [
                replace(plan, gpu_hours=0.0) if can_stack(run) else plan
                for run, plan in zip(own, found, strict=True)
            ]
        # Any candidate may get the other seeds, so they are counted at the dearest.
        dearest = max(found, key=lambda plan: plan.flops)
        counted = found * len(study.sweep_seeds) + [dearest] * len(study.further_seeds)
        arms.append(
            ArmCost(
                name=own[0].arm_name,
                runs=len(counted),
                ranks=own[0].ranks,
                parameters=counted[-1].parameters,
                tokens=sum(plan.tokens for plan in counted),
                gpu_hours=_sum_known([plan.gpu_hours for plan in counted]),
                run_bytes=sum(plan.run_bytes for plan in counted),
            )
        )
        plans += found
    data_bytes, data_basis = _estimate_data_bytes(study.data, first, folder)
    return StudyPlan(
        arms=arms,
        runs=sum(arm.runs for arm in arms),
        tokens=sum(arm.tokens for arm in arms),
        gpu_hours=_sum_known([arm.gpu_hours for arm in arms]),
        data_bytes=data_bytes,
        run_bytes=sum(arm.run_bytes for arm in arms),
        assumptions=[
            *dict.fromkeys(plan.assumptions[0] for plan in plans),
            "Preparation, evaluations and the smoke test are not counted. `trapezia study --smoke` measures "
            "the speed.",
            "Disk is for the checkpoints that each run keeps, plus one being written.",
            *(["Runs that are stacked take no GPU-hours."] if study.stack else []),
            *data_basis,
        ],
        warnings=[
            *check_data_size(study, folder),
            *dict.fromkeys(w for plan in plans for w in plan.warnings),
        ],
    )


def _sum_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def _plan_run(run: Run, data: StudyData, folder: StudyFolder, gpu: str, mfu: float) -> Plan:
    """Plan one run. A branch is charged only for its own steps."""
    if run.uses_study_data and (prepared := _find_prepared(data, folder)):
        run = run.with_settings({"data.path": str(prepared)})
    elif run.uses_study_data and not (run.config.model.vocab_size or run.config.init_from):
        run = run.with_settings({"model.vocab_size": _find_vocabulary(data)})
    plan = make_plan(run.config, run.ranks, gpu=gpu, mfu=mfu, judge_data_size=False)
    tokens = _count_own_tokens(run)
    share = tokens / plan.tokens
    return replace(
        plan, tokens=tokens, flops=plan.flops * share, gpu_hours=plan.gpu_hours and plan.gpu_hours * share
    )


def _count_own_tokens(run: Run) -> int:
    return tokens_through(run.config, run.config.steps) - tokens_through(run.config, run.branch_at)


def _find_prepared(data: StudyData, folder: StudyFolder) -> Path | None:
    path = StreamFolder(folder.data).train if data.streams else folder.data
    return path if is_prepared(path) else None


def _load_tokenizer_at_hand(data: StudyData) -> Tokenizer | None:
    name = data.tokenizer
    return (
        load_tokenizer(name) if name and (not is_repository_name(name) or is_tokenizer_staged(name)) else None
    )


def _find_vocabulary(data: StudyData) -> int:
    if tokenizer := _load_tokenizer_at_hand(data):
        return tokenizer.vocab_size
    if data.tokenizer:
        raise UserError(
            f"The vocabulary is unknown, since {data.tokenizer} is not downloaded.",
            "Run `trapezia fetch`, or set train.model.vocab_size.",
        )
    return data.vocab_size or STREAM_VOCABULARY


# The data


def check_data_size(study: Study, folder: StudyFolder) -> list[str]:
    """Warn of each data set that a run will repeat, or that is far more than any run reads."""
    warnings = []
    for path, (needed, reader) in _find_needs(list_runs(study)).items():
        available = _count_training_tokens(path) if path else _estimate_own_tokens(study.data, folder)
        prepared = path or _find_prepared(study.data, folder)
        what = f"{prepared} has" if prepared else "The study will prepare"
        fix = "" if path or study.data.streams else f" A data.max_tokens of {_round_up(needed):,} would do."
        if available is None:
            if fix and not sources.is_local(study.data.source):
                warnings.append(
                    f"{what} all of data.sources, and no run reads more than {needed:,} tokens.{fix}"
                )
        elif available < needed:
            basis = "" if prepared else _explain_estimate(study.data, available)
            warnings.append(
                f"{what} about {available:,} training tokens, and {reader} reads {needed:,}, so data will be "
                f"repeated ({needed / max(available, 1):.2f} epochs).{basis}"
            )
        elif available > FAR_MORE * needed:
            warnings.append(
                f"{what} about {available:,} training tokens, which is far more than the {needed:,} that the "
                f"longest run reads.{fix}"
            )
    return warnings


def _explain_estimate(data: StudyData, tokens: int) -> str:
    """Say what a count of tokens that are not yet prepared rests on, unless it is the study's own limit."""
    if tokens == data.max_tokens:
        return ""
    if data.is_sampled or not _load_tokenizer_at_hand(data):
        return f" This is an estimate, at {BYTES_PER_TOKEN} bytes a token."
    return " This is an estimate, from a sample of the text."


def _round_up(tokens: int) -> int:
    """Leave a margin, since the last target needs one more token, and keep two digits."""
    unit = 10 ** max(len(str(tokens)) - 2, 0)
    return (tokens // unit + 1) * unit


def _find_needs(runs: Sequence[Run]) -> dict[str, tuple[int, str]]:
    """For each data set, find the most tokens that any run reads from it, and that run's arm."""

    def split(run: Run, tokens: int) -> Counter[str]:
        weights = {OWN_DATA: 1.0} if run.uses_study_data else run.config.data.weights
        return Counter({path: round(tokens * each / sum(weights.values())) for path, each in weights.items()})

    needs: dict[str, tuple[int, str]] = {}
    for run in (run for run in [*list_trunks(runs), *runs] if run.seed == runs[0].seed):
        read = split(run, _count_own_tokens(run))
        if run.trunk:
            read += split(run.trunk, tokens_through(run.trunk.config, run.branch_at))
        for path, tokens in read.items():
            if tokens > needs.get(path, (0,))[0]:
                needs[path] = tokens, run.arm_name
    return needs


def _count_training_tokens(path: str | Path) -> int | None:
    if not is_prepared(path):
        return None
    manifest = read_manifest(Path(path).expanduser())
    return manifest.tokens - manifest.validation_tokens


def _estimate_own_tokens(data: StudyData, folder: StudyFolder) -> int | None:
    """Estimate the training tokens that the study prepares. This downloads nothing."""
    if prepared := _find_prepared(data, folder):
        return _count_training_tokens(prepared)
    limits = [data.max_tokens] if data.max_tokens else []
    with suppress(UserError):  # The step that reads the sources will say what is wrong with them.
        if data.is_sampled and sources.is_local(data.source):
            limits.append(len(sample_text(data)[0]) // BYTES_PER_TOKEN)
        elif data.sources and sources.is_local(data.source):
            files, tokenizer = sources.list_quietly(data.source), _load_tokenizer_at_hand(data)
            largest = max(files, key=lambda file: file.size)
            rate = sources.estimate_tokens_per_byte(largest, data.text_field, data.encoding, tokenizer)
            rate *= 1 if tokenizer else sources.CAUTIOUS_BYTES_PER_TOKEN / BYTES_PER_TOKEN
            limits.append(round(rate * sum(file.size for file in files)))
    return min(limits, default=None)


def _estimate_data_bytes(data: StudyData, runs: Sequence[Run], folder: StudyFolder) -> tuple[int, list[str]]:
    """Return the disk for the data that the study prepares, and what that figure assumes."""
    if not (need := _find_needs(runs).get(OWN_DATA)):
        return 0, []
    if data.streams:
        return 0, ["The disk for the streams is not counted."]
    tokens, basis = _estimate_own_tokens(data, folder), []
    if tokens is None:
        tokens, basis = need[0], ["The corpus's size is unknown, so its disk is that of the tokens read."]
    tokenizer = _load_tokenizer_at_hand(data)
    vocabulary = tokenizer.vocab_size if tokenizer else (not data.tokenizer and data.vocab_size)
    vocabulary = vocabulary or max(run.config.model.vocab_size for run in runs)
    return (tokens + (data.validation_tokens or 0)) * TOKEN_TYPES[token_type(vocabulary)].itemsize, basis
