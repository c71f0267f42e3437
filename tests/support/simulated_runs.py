"""Run folders with simulated metrics and results, whose true differences are known."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from trapezia.eval.report.runs import History, RunRecord
from trapezia.eval.results import Evaluation, write_result
from trapezia.runs import DIVERGED, RunFolder

SEVEN = {"lambada_openai": "acc", "piqa": "acc", "arc_easy": "acc", "winogrande": "acc", "openbookqa": "acc"}
SEVEN |= {"hellaswag": "acc_norm", "arc_challenge": "acc_norm"}
THIRTEEN = [
    *("qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "triviaqa", "gov_report", "multi_news"),
    *("samsum", "trec", "passage_count", "passage_retrieval_en", "lcc", "repobench-p"),
]
# The manual's figures come from more trials and cases than the tests need.
IS_THOROUGH = "TRAPEZIA_TEST_TRIALS" in os.environ
TRIALS = int(os.environ.get("TRAPEZIA_TEST_TRIALS", "300"))


@dataclass
class SimulatedRun:
    """`gain` is by how many nats a token, or what share of examples, the run beats a plain one."""

    folder: RunFolder
    steps: int
    gain: float
    random: np.random.Generator

    def __str__(self):
        return str(self.folder.path)

    def edit_step(self, step, **fields):
        records = [each | fields if each["step"] == step else each for each in self.folder.read_metrics()]
        self.folder.metrics.write_text("".join(json.dumps(record) + "\n" for record in records))

    def store(self, **facts):
        """Add to run.json."""
        self.folder.provenance.write_text(json.dumps(json.loads(self.folder.provenance.read_text()) | facts))

    def blow_up(self, loss=900.0, from_step=5):
        for step in range(from_step, self.steps + 1):
            self.edit_step(step, loss=loss, **({"validation_loss": loss} if step % 10 == 0 else {}))

    def give_up(self):
        """As training leaves a run whose numbers stopped being finite."""
        self.folder.finished.unlink(missing_ok=True)
        DIVERGED.write(self.folder.diverged, {"reason": "Five steps in a row were not finite."})

    def result(self, evaluator, records, name=None, step=None, protocol=None, **fields):
        step = step or self.steps
        folder = self.folder.evaluation(step) / (name or evaluator.replace(" ", "-"))
        settings = {
            "data": {"source": "books", "fingerprint": "d"},
            "tokenizer": "t",
            "precision": "fp32",
            "backend": "cpu",
            "model": {"step": step},
            "summary": {},
        }
        fields = settings | fields
        write_result(
            Evaluation(evaluator=evaluator, protocol=protocol or {}, records=records, folder=folder, **fields)
        )
        return folder

    def pg19(self, books=6, lengths=(2000, 8000), protocol="strided", step=None, **fields):
        level = 3 + 0.2 * np.log(self.steps / (step or self.steps)) - self.gain
        records = [
            {"item": f"{length}/{book}/{start}", "book": book, "length": length, "start": start}
            | {
                "nll": 100 * (level + book % 5 / 10 + self.random.normal(0, 0.02)),
                "tokens": 100,
                "bytes": 400,
            }
            for length in lengths
            for book in range(books)
            for start in range(1 if protocol == "probe" else 2 + book % 3)
        ]
        fields.setdefault("name", "pg19-probe" if protocol == "probe" else "pg19")
        self.result("pg19", records, step=step, protocol={"name": protocol, "lengths": lengths}, **fields)
        return records

    def corpus(self, streams=12, **fields):
        records = [
            {"item": str(stream), "tokens": [1024, 1024, 1024, 1023], "bytes": [4000] * 4}
            | {"nll": (1024 * self.random.normal([2.6, 2.4, 2.3, 2.3], 0.01) - 1024 * self.gain).tolist()}
            for stream in range(streams)
        ]
        self.result(
            "corpus", records, protocol={"corpus": "codeparrot", "length": 4096, "bin": 1024}, **fields
        )
        return records

    def longbench(self, tasks=THIRTEEN, examples=6, prediction="Paris", **fields):
        records = [
            {
                "item": f"{task}/{index}",
                "task": task,
                "length": 2000 + index % 3 * 3500,
                "prediction": prediction,
            }
            | {"score": float(np.clip(self.random.normal(0.1 + place / 60 + self.gain, 0.05), 0, 1))}
            for place, task in enumerate(tasks)
            for index in range(examples + place)
        ]
        self.result("longbench", records, protocol={"tasks": list(tasks)}, **fields)
        return records

    def tasks(self, tasks=SEVEN, examples=20, **fields):
        records = []
        for task in tasks:
            for index in range(examples):
                right = (self.random.random(2) < 0.45 + self.gain).astype(float).tolist()
                metrics = dict(zip(("acc", "acc_norm"), right, strict=True))
                if task == "lambada_openai":
                    metrics["perplexity"] = self.random.normal(-3.5 + self.gain, 0.1)
                records.append({"item": f"{task}/{index}", "task": task, "metrics": metrics})
        self.result("tasks", records, protocol={"metrics": {task: SEVEN[task] for task in tasks}}, **fields)
        return records


def row_of(report, evaluation, measure="perplexity"):
    """One difference out of what `compare --json` prints."""
    (row,) = (
        row for row in report["differences"] if (row["evaluation"], row["measure"]) == (evaluation, measure)
    )
    return row


def run_in_memory(arm, seed, training, validation, selection=None):
    """A finished run with these last losses. Thousands of reports can be made of such runs."""
    steps = np.arange(1.0, 3)
    history = History(steps, 1000 * steps, np.full(2, training), {2: validation})
    config = {"arm": arm, "seed": seed, "steps": 2}
    return RunRecord(f"{arm}{seed}", Path(), {}, config, {}, history, selection=selection)


def simulated_run(
    path,
    gain=0.0,
    seed=1,
    steps=40,
    reached=None,
    validate_every=10,
    fingerprint="d",
    step_tokens=524_288,
    **config,
):
    """A run that has trained for `reached` of its steps. Runs with one seed share their batches' noise."""
    run, reached = RunFolder(path), steps if reached is None else reached
    path.mkdir(parents=True)
    config = {"seed": seed, "steps": steps, "run_dir": str(path), "batch": {"size": 8}, **config}
    run.config.write_text(yaml.safe_dump(config))
    run.provenance.write_text(json.dumps({"data_fingerprint": fingerprint, "backend": "cpu"}))
    random = np.random.default_rng([seed, round(abs(gain) * 1e6)])
    gain += random.normal(0, 0.0005)
    level = 2.7 + 6 * np.arange(1, reached + 1) ** -0.4 - gain
    loss = level + np.random.default_rng(seed).normal(0, 0.05, reached) + random.normal(0, 0.005, reached)
    with run.metrics.open("w") as file:
        for step in range(1, reached + 1):
            record = {
                "step": step,
                "tokens": step_tokens * step,
                "loss": loss[step - 1],
                "tokens_per_second": 9e5,
            }
            if step % validate_every == 0 or step == steps:
                record["validation_loss"] = level[step - 1]
            print(json.dumps(record), file=file)
    if reached == steps:
        run.finished.write_text("{}")
    return SimulatedRun(run, steps, gain, random)
