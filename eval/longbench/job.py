"""Generate and score LongBench-E's answers by the official protocol."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from trapezia.data.tokenizer import Tokenizer
from trapezia.eval.job import Job, Summary, in_batches, spread
from trapezia.eval.likelihood import continue_prompts
from trapezia.eval.longbench.examples import Benchmark, Example
from trapezia.eval.longbench.metrics import CodeRatio
from trapezia.eval.longbench.predictions import PREDICTIONS_FOLDER, write_predictions
from trapezia.eval.longbench.prompts import Prompt
from trapezia.eval.longbench.summary import summarise_scores
from trapezia.eval.longbench.tasks import score_prediction
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.subject import Subject


def longbench_job(
    benchmark: Benchmark,
    prompts: Mapping[str, Prompt],
    *,
    max_prompt_tokens: int,
    code_ratio: CodeRatio,
    batch_size: int,
    limit: int | None = None,
) -> Job[Example]:
    examples = {task: spread(found, limit) for task, found in benchmark.examples.items()}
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
            for batch in in_batches(((example.name, example) for example in found), batch_size)
        ],
        measure=partial(_measure, prompts, max_prompt_tokens, code_ratio),
        summarise=partial(_summarise, replace(benchmark, examples=examples), code_ratio),
        limit=limit,
    )


def fit_prompt(tokenizer: Tokenizer, text: str, max_tokens: int) -> tuple[list[int], bool]:
    """A prompt's tokens, and whether its middle was cut out. The halves are joined as text, as upstream."""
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
    outputs = continue_prompts(
        subject,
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
        write_predictions(folder / PREDICTIONS_FOLDER, task, predictions, references)
    notes = []
    if plain := sum(not name.lower().startswith(f"{task}_e.") for task, name in benchmark.files.items()):
        notes.append(f"{plain} of the files are not named TASK_e, and may hold LongBench's other split.")
    if truncated := sum(record["truncated"] for record in records):
        notes.append(f"{truncated:,} prompts were too long, and lost their middle.")
    return summarise_scores(records, code_ratio, notes)
