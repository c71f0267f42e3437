"""The 13 LongBench-E tasks by the official protocol: greedy answers, scored by length.

The predictions are kept in the official layout, so `trapezia score` can score them again.

Example:
  trapezia eval longbench runs/rotary --tasks qasper lcc --limit 20
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, evaluate
from trapezia.cli.score import add_code_ratio_flag
from trapezia.errors import UserError
from trapezia.eval.longbench.tasks import MAX_PROMPT_TOKENS, chosen_tasks
from trapezia.eval.options import given_path

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_evaluation_flags(parser, limit="examples of each task", batch_size=16)
    add("--tasks", nargs="+", help="By default all 13.")
    add("--data", help="LongBench's data.zip, or a folder of TASK_e.jsonl files. By default the hub's zip.")
    add("--prompts", help="A folder with dataset2prompt.json and dataset2maxlen.json. By default downloaded.")
    add("--max_prompt_tokens", type=int, default=MAX_PROMPT_TOKENS, help="A longer prompt loses its middle.")
    add_code_ratio_flag(parser)


def run(args: Namespace) -> Result:
    tasks = chosen_tasks(args.tasks)
    data, prompts = given_path(args.data), given_path(args.prompts)
    if args.max_prompt_tokens < 2:
        raise UserError(f"--max_prompt_tokens is {args.max_prompt_tokens}, and must be at least 2.")

    def plan(_subject: Subject) -> Job:
        from trapezia.eval.longbench.examples import read_benchmark
        from trapezia.eval.longbench.job import longbench_job
        from trapezia.eval.longbench.prompts import read_prompts

        return longbench_job(
            read_benchmark(tasks, data),
            read_prompts(tasks, prompts, data),
            max_prompt_tokens=args.max_prompt_tokens,
            code_ratio=args.code_ratio,
            batch_size=args.batch_size,
            limit=args.limit,
        )

    return evaluate(args, plan)
