"""Tasks of lm-eval: by default the study's seven, zero-shot. Needs the lm-eval extra.

Example:
  trapezia eval tasks runs/rotary --tasks piqa hellaswag --data task-files/
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, evaluate
from trapezia.errors import UserError
from trapezia.eval.options import TASK_BATCH_SIZE, TASK_CONTEXT, given_path, task_names

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_evaluation_flags(parser, limit="examples of each task", batch_size=TASK_BATCH_SIZE)
    add("--tasks", nargs="+", help="lm-eval's tasks, groups or tags. By default the seven.")
    add("--data", help="A folder of TASK_SPLIT.jsonl or .parquet files, to stand in for the hub.")
    add("--include_path", help="A folder with lm-eval task definitions of your own.")
    add("--num_fewshot", type=int, help="Examples in each prompt. By default the task's own number.")
    add("--max_length", type=int, default=TASK_CONTEXT, help="A longer request loses its start.")


def run(args: Namespace) -> Result:
    if args.max_length < 1 or (args.num_fewshot or 0) < 0:
        raise UserError("--max_length must be at least 1, and --num_fewshot must not be negative.")
    data, include_path = given_path(args.data), given_path(args.include_path)

    def plan(_subject: Subject) -> Job:
        from trapezia.eval.harness.suite import load_suite

        suite = load_suite(task_names(args.tasks), data, include_path, args.num_fewshot)

        # Imported second, so that a missing lm-eval is reported with its extra.
        from trapezia.eval.harness.job import tasks_job

        return tasks_job(suite, args.max_length, args.batch_size, args.limit)

    return evaluate(args, plan)
