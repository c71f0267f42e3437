"""Score multiple-choice questions about clips by the likelihood of each candidate.

A question is a JSON record in MVBench's style: video, question, candidates, answer, and optionally start
and end. It may have image, audio or a content list in place of video. Each file is a task.

Example:
  trapezia eval choice runs/media --data MVBench/json --clips MVBench/video
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, add_shuffle_flag, evaluate
from trapezia.data.local_files import make_absolute
from trapezia.errors import UserError
from trapezia.eval.options import CHOICE_TEMPLATE

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_evaluation_flags(parser, limit="questions of each task")
    add("--data", nargs="+", required=True, help="Files, folders or globs of questions, in JSON or JSONL.")
    add("--clips", nargs="+", help="Folders that hold the clips. By default, that of each file of questions.")
    add(
        "--template",
        default=CHOICE_TEMPLATE.replace("\n", r"\n"),
        help=r"The text between the clip and a candidate. \n is a new line.",
    )
    add("--encoding", help="The encoding of the files, if not UTF-8.")
    add_shuffle_flag(parser)


def run(args: Namespace) -> Result:
    from trapezia.data.sources import Source
    from trapezia.eval.media.questions import read_questions

    source = Source(tuple(args.data), encoding=args.encoding)
    clips, template = (
        [make_absolute(folder) for folder in args.clips or ()],
        args.template.replace(r"\n", "\n"),
    )
    if missing := [folder for folder in clips if not folder.is_dir()]:
        raise UserError(f"--clips {missing[0]} is not a folder.")

    def plan(subject: Subject) -> Job:
        from trapezia.eval.media.choice import choice_job

        return choice_job(
            read_questions(source.locations, clips, template, args.limit, source.encoding),
            subject.tokenizer,
            [str(make_absolute(location)) for location in source.locations],
            template=template,
            shuffle_media=args.shuffle_media,
            batch_size=args.batch_size,
            limit=args.limit,
        )

    return evaluate(args, plan)
