"""The change in accuracy on LAMBADA and Relations when each window of layers loses its phase.

Example:
  trapezia probe layers runs/rotary --tasks lambada --limit 500
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, evaluate
from trapezia.errors import UserError
from trapezia.eval.probes.options import (
    LAMBADA,
    LAYER_TASKS,
    NO_PHASE,
    lambada_source,
    layer_tasks,
    require_scans,
)

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject

BATCH_SIZE = 32


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    intervention = "What to apply in each window, in place of removal."
    add_evaluation_flags(
        parser, limit="questions of each task", batch_size=BATCH_SIZE, intervention=intervention
    )
    add("--lambada", nargs="+", help=f"Passages, one a record, in files or on the hub. By default {LAMBADA}.")
    add("--encoding", help="The encoding of those files, if not UTF-8.")
    add("--relations", nargs="+", help="Relations files, or their folder. By default the study's five.")
    add(
        "--tasks", nargs="+", choices=list(LAYER_TASKS), help="By default those whose data is given, or both."
    )


def run(args: Namespace) -> Result:
    tasks = layer_tasks(args.as_dict())

    def plan(subject: Subject) -> Job:
        from trapezia.eval.probes.layers import layers_job
        from trapezia.eval.probes.questions import lambada_questions, relation_questions

        require_scans("layers", subject.model.config)
        if not subject.model.config.rotary_pairs and subject.intervention is None:
            raise UserError(f"{NO_PHASE} to remove. Give a rotary checkpoint.")
        questions = {}
        if "lambada" in tasks:
            questions["lambada"] = lambada_questions(
                lambada_source(args.lambada, args.encoding), subject.tokenizer, args.limit
            )
        if "relations" in tasks:
            questions["relations"] = relation_questions(args.relations, subject.tokenizer, args.limit)
        return layers_job(questions, args.batch_size, args.limit)

    return evaluate(args, plan)
