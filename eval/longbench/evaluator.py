"""`eval longbench`: generate and score the answers by the official protocol, and `score` for stored ones."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from trapezia import console
from trapezia.data.sources import Source, read_records
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.downloads import Download
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary, format_cell, in_batches, mean_key, mean_label, spread
from trapezia.eval.longbench.data import (
    PROMPT_FILES,
    REPOSITORY,
    Benchmark,
    Example,
    Prompt,
    archive_is_staged,
    find_prompts_beside,
    find_task_file,
    prompts_are_staged,
    read_benchmark,
    read_prompts,
    stage_archive,
    stage_prompts,
)
from trapezia.eval.longbench.scoring import (
    EXAMPLES,
    MAX_PROMPT_TOKENS,
    TASKS,
    CodeRatio,
    Reference,
    read_reference,
    read_text_field,
    score_prediction,
    select_tasks,
)
from trapezia.eval.measures import Measure, Measured, Role, Sample, column, group_records, hash_items
from trapezia.eval.options import INTERVENTION_HELP, batch_size_setting, expand_path, limit_setting
from trapezia.eval.results import Evaluation, Record, fingerprint
from trapezia.files import write_text
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

PREDICTIONS_FOLDER = "predictions"
RETOKENISING_MARGIN = 8  # tokens by which a prompt may grow when its two halves are joined as text
LENGTH_BUCKETS = {"0-4k": (0, 4000), "4-8k": (4000, 8000), "8k+": (8000, math.inf)}  # in words
BUCKETS = {**LENGTH_BUCKETS, "all": (0, math.inf)}


@dataclass(frozen=True, kw_only=True)
class LongBenchOptions:
    tasks: tuple[str, ...] = setting((), "The tasks to run. By default all 13.")
    data: str | None = setting(
        None, "LongBench's data.zip, or a folder of TASK_e.jsonl files. By default the hub's zip."
    )
    prompts: str | None = setting(
        None, "A folder with dataset2prompt.json and dataset2maxlen.json. By default they are downloaded."
    )
    max_prompt_tokens: int = setting(MAX_PROMPT_TOKENS, "A longer prompt loses its middle.", ge=2)
    code_ratio: CodeRatio = setting(
        "difflib",
        "For lcc and repobench-p. The official scorer uses indel if python-Levenshtein is installed.",
    )
    limit: int | None = limit_setting("examples of each task")
    batch_size: int = batch_size_setting(16)

    def __post_init__(self) -> None:
        select_tasks(self.tasks)  # which checks their names


# Generating and scoring


def _make_job(options: LongBenchOptions, subject: Subject) -> Job[Example]:
    tasks, data = select_tasks(options.tasks), expand_path(options.data)
    benchmark, prompts = read_benchmark(tasks, data), read_prompts(tasks, expand_path(options.prompts), data)
    max_prompt_tokens, code_ratio = options.max_prompt_tokens, options.code_ratio
    examples = {task: spread(found, options.limit) for task, found in benchmark.examples.items()}
    for task, found in examples.items():
        _check_lengths(subject, prompts[task], found, max_prompt_tokens)
    # The prompts count as data: with others, the model has read other text.
    contents = (
        json.dumps([asdict(prompts[task]), asdict(example)])
        for task, found in examples.items()
        for example in found
    )
    return Job(
        evaluator="longbench",
        name="longbench",
        protocol={"tasks": list(examples), "max_prompt_tokens": max_prompt_tokens, "code_ratio": code_ratio},
        data={"source": benchmark.source, "files": benchmark.files, "fingerprint": fingerprint(contents)},
        batches=[
            batch
            for found in examples.values()
            for batch in in_batches(((example.name, example) for example in found), options.batch_size)
        ],
        measure=partial(_measure, prompts, max_prompt_tokens, code_ratio),
        summarise=partial(_summarise, replace(benchmark, examples=examples), code_ratio),
        limit=options.limit,
    )


def _check_lengths(subject: Subject, prompt: Prompt, examples: Sequence[Example], max_tokens: int) -> None:
    """Refuse, before anything is generated, a prompt that leaves the model no positions for its answer."""
    reserved = prompt.max_new_tokens + RETOKENISING_MARGIN
    if subject.max_length is None or subject.fits(max_tokens + reserved):
        return
    room = subject.max_length - reserved
    fix = f"To cut its middle out, give --max_prompt_tokens {room}." if room > 1 else "Leave the task out."
    for example in examples:
        text = prompt.template.format(context=example.context, input=example.input)
        tokens = len(fit_prompt(subject.tokenizer, text, max_tokens)[0]) + prompt.max_new_tokens - 1
        subject.check_length(tokens, f"A prompt of {example.task} with its answer", fix)


def fit_prompt(tokenizer: Tokenizer, text: str, max_tokens: int) -> tuple[list[int], bool]:
    """Tokenise a prompt, and say whether its middle was cut out. The halves join as text, as upstream."""
    ids = tokenizer.encode(text)
    if len(ids) <= max_tokens:
        return ids, False
    half = max_tokens // 2
    return tokenizer.encode(tokenizer.decode(ids[:half]) + tokenizer.decode(ids[-half:])), True


def _measure(
    prompts: Mapping[str, Prompt],
    max_prompt_tokens: int,
    code_ratio: CodeRatio,
    subject: Subject,
    examples: Sequence[Example],
) -> list[Record]:
    tokenizer, task = subject.tokenizer, examples[0].task
    texts = (prompts[task].template.format(context=each.context, input=each.input) for each in examples)
    fitted = [fit_prompt(tokenizer, text, max_prompt_tokens) for text in texts]
    stop_tokens = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    if task == "samsum":
        stop_tokens.append(tokenizer.encode("\n")[-1])
    outputs = subject.continue_prompts(
        [ids for ids, _ in fitted],
        max_new_tokens=prompts[task].max_new_tokens,
        min_new_tokens=int(task == "samsum"),
        stop_tokens=stop_tokens,
    )
    return [
        {
            "task": task,
            "length": example.reference.length,
            "score": score_prediction(task, prediction, example.reference, code_ratio),
            "prediction": prediction,
            "prompt_tokens": len(ids),
            "truncated": truncated,
        }
        for example, (ids, truncated), prediction in zip(
            examples, fitted, map(tokenizer.decode, outputs), strict=True
        )
    ]


def _summarise(benchmark: Benchmark, code_ratio: CodeRatio, records: list[Record], folder: Path) -> Summary:
    for task, examples in benchmark.examples.items():
        predictions = [record["prediction"] for record in records if record["task"] == task]
        references = [example.reference for example in examples]
        _write_predictions(folder / PREDICTIONS_FOLDER, task, predictions, references)
    notes = []
    if plain := sum(not name.lower().startswith(f"{task}_e.") for task, name in benchmark.files.items()):
        notes.append(f"{plain} of the files are not named TASK_e, and may hold LongBench's other split.")
    if truncated := sum(record["truncated"] for record in records):
        notes.append(f"{truncated:,} prompts were too long, and lost their middle.")
    return _summarise_scores(records, code_ratio, notes)


def _summarise_scores(records: Sequence[Record], code_ratio: CodeRatio, notes: Sequence[str] = ()) -> Summary:
    """Tabulate records that have a task, a length and a score. A bucket with no example is None, not 0."""
    by_task = {task: found for task in TASKS if (found := [r for r in records if r["task"] == task])}
    scores = {
        task: {
            bucket: _mean_percent([record["score"] for record in found if low <= record["length"] < high])
            for bucket, (low, high) in BUCKETS.items()
        }
        for task, found in by_task.items()
    }
    mean = _mean_percent([fmean(record["score"] for record in found) for found in by_task.values()])
    label = mean_label(len(by_task), len(TASKS))
    rows = [
        [task, *(format_cell(score, ".2f") for score in scores[task].values()), f"{len(found):,}"]
        for task, found in by_task.items()
    ]
    rows.append([label, "", "", "", format_cell(mean, ".2f"), f"{len(records):,}"])
    if len(records) != EXAMPLES:
        notes = [f"The whole benchmark has {EXAMPLES:,} examples.", *notes]
    note = "\n".join([f"Code is scored by the {code_ratio} ratio.", *notes])
    data = {
        "tasks": scores,
        "examples": {task: len(found) for task, found in by_task.items()},
        "mean": mean,
        "mean_label": label,
        "code_ratio": code_ratio,
    }
    return Summary(data, [Table("LongBench-E", ("task", *BUCKETS, "examples"), rows, note)])


def _mean_percent(scores: Sequence[float]) -> float | None:
    return round(100 * fmean(scores), 2) if scores else None


# Folders of predictions in the official layout: TASK.jsonl, with a line for each example


def _write_predictions(
    folder: Path, task: str, predictions: Sequence[str], references: Sequence[Reference]
) -> None:
    rows = ({"pred": text, **asdict(wanted)} for text, wanted in zip(predictions, references, strict=True))
    write_text(folder / f"{task}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def score_predictions(folder: Path, code_ratio: CodeRatio) -> Summary:
    """Score a folder of predictions, or the one inside a result of `eval longbench`."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the one that holds {TASKS[0]}.jsonl and the like.")
    if (folder / PREDICTIONS_FOLDER).is_dir():
        folder /= PREDICTIONS_FOLDER
    entries = list(folder.iterdir())
    files = {task: file for task in TASKS if (file := find_task_file(task, entries))}
    if not files:
        raise UserError(f"{folder} holds no LongBench-E predictions, such as {TASKS[0]}.jsonl.")
    if others := sorted(path.name for path in set(folder.glob("[!.]*.jsonl")) - set(files.values())):
        console.warn(f"Not scored: {', '.join(others)}.")
    records: list[Record] = []
    with console.progress("scoring", len(files)) as progress:
        for task, file in files.items():
            records += _score_file(task, file, code_ratio)
            progress.advance()
    missing = [task for task in TASKS if task not in files]
    return _summarise_scores(records, code_ratio, [f"No file for {', '.join(missing)}."] if missing else [])


def _score_file(task: str, file: Path, code_ratio: CodeRatio) -> list[Record]:
    records = []
    for number, row in enumerate(read_records(Source((str(file),))), start=1):
        where = f"{file}, record {number},"
        prediction, reference = read_text_field(row, "pred", where), read_reference(task, row, where)
        score = score_prediction(task, prediction, reference, code_ratio)
        records.append({"task": task, "length": reference.length, "score": score})
    if not records:
        raise UserError(f"{file} holds no prediction. Generate it again, or move it away.")
    return records


# For reports and studies


def is_e_split(evaluation: Evaluation) -> bool:
    """Whether every task was read from TASK_e.jsonl. In LongBench, TASK.jsonl holds other examples."""
    return all("_e." in name.lower() for name in evaluation.data.get("files", {}).values())


def _measures(evaluation: Evaluation) -> Measured:
    def scores(key: str, label: str, role: Role, tasks: Sequence[Sequence[Record]]) -> tuple[Measure, Sample]:
        examples = [example for task in tasks for example in task]
        longest = max(example.get("prompt_tokens", 0) for example in examples)
        measure = Measure(key, label, "score", role, "examples", length=longest)
        return measure, Sample(hash_items(examples), [column(task, "score") for task in tasks])

    tasks = dict(sorted(group_records(evaluation.records, "task").items()))
    if tasks:
        counts = len(tasks), len(TASKS)
        yield scores(mean_key(*counts), mean_label(*counts), "headline", list(tasks.values()))
    for name, examples in tasks.items():
        yield scores(f"task/{name}", name, "detail", [examples])
    for bucket, (low, high) in LENGTH_BUCKETS.items():
        parts = {name: [e for e in examples if low <= e["length"] < high] for name, examples in tasks.items()}
        if parts := {name: examples for name, examples in parts.items() if examples}:
            key, label = mean_key(len(parts), len(TASKS)), mean_label(len(parts), len(TASKS))
            yield scores(f"{key}/{bucket}", f"{label}, {bucket}", "detail", list(parts.values()))
        for name, examples in parts.items():
            yield scores(f"task/{name}/{bucket}", f"{name}, {bucket}", "breakdown", [examples])


def _list_downloads(options: LongBenchOptions) -> list[Download]:
    needed = [] if options.data else [Download(REPOSITORY, stage_archive, archive_is_staged)]
    if not (options.prompts or find_prompts_beside(expand_path(options.data))):
        needed.append(Download("LongBench's prompts", stage_prompts, prompts_are_staged))
    return needed


def _list_prompt_files(options: LongBenchOptions) -> list[Path]:
    """List the prompts that are read from beside the data, without a flag that names them."""
    folder = None if options.prompts else find_prompts_beside(expand_path(options.data))
    return [folder / name for name in PROMPT_FILES] if folder else []


LONGBENCH = Evaluator(
    name="longbench",
    description="""The 13 LongBench-E tasks by the official protocol: greedy answers, scored by length.

The predictions are kept in the official layout, so `trapezia score` can score them again.

Example:
  trapezia eval longbench runs/rotary --tasks qasper lcc --limit 20""",
    options=LongBenchOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    takes_transformers=True,
    title=lambda evaluation: "LongBench-E" if is_e_split(evaluation) else "LongBench",
    measures=_measures,
    pairs_across_tokenizers=lambda _evaluation: True,
    downloads=_list_downloads,
    file_options=("prompts",),
    linked_files=_list_prompt_files,
)
