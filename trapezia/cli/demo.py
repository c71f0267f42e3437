"""Run a tiny rotary against non-rotary study, from text to report, with no download.

It trains a tokenizer, pretrains both arms through the `deepspeed` launcher on two CPU ranks or the
GPUs present, and scores long documents that it held out. The same command continues it.

Example:
  trapezia demo --text my-books/ --out runs/books
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.studies import add_set_flag, folder_of, run_locally
from trapezia.console import warn
from trapezia.eval.results import slug
from trapezia.runs import RunFolder
from trapezia.study.config import load_study, parse_assignments
from trapezia.study.launching import visible_gpus
from trapezia.tables import Table

MOST_GPUS = 8  # the demo's batch


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", help="The study's folder. By default runs/demo, or runs/demo-NAME for your own text.")
    add("--text", nargs="+", help="Your own files or folders, in place of Python's standard library.")
    add_set_flag(parser)


def run(args: Namespace) -> Result:
    from trapezia.data.dataset import open_dataset
    from trapezia.study.commands import steps_of
    from trapezia.study.runs import runs_of
    from trapezia.study.unigram import unigram_perplexity
    from trapezia.train.provenance import FINISHED

    text = {"data.sources": args.text} if args.text else {}
    ranks = {"train.ranks": MOST_GPUS} if visible_gpus() else {}
    study = load_study("demo", ranks | text | parse_assignments(args.set or []))
    folder = folder_of(
        args.out or "runs/demo" + (f"-{slug(Path(args.text[0]).absolute().name)}" if text else "")
    )
    outcome = run_locally(study, steps_of(study, folder), folder)

    runs = runs_of(study)
    unigram = unigram_perplexity(open_dataset(folder.data), runs[0].config().validation.tokens)
    folders = {each.name: RunFolder(folder.runs / each.place) for each in runs}
    finished = {name: FINISHED.read(each.finished) for name, each in folders.items() if not each.divergence()}
    perplexity = {name: summary["validation_perplexity"] for name, summary in finished.items()}
    if not all(value and value < unigram for value in perplexity.values()):
        warn("A model did no better than counting tokens. Give it more text or more steps.")
    rows = [["token counts alone (unigram)", f"{unigram:,.2f}", "", ""]]
    rows += [
        [name, f"{perplexity[name] or float('nan'):,.2f}", f"{summary['tokens']:,}", summary["backend"]]
        for name, summary in finished.items()
    ]
    rows += [[name, "diverged", "", ""] for name in folders if name not in finished]
    table = Table("Validation", ("model", "perplexity", "tokens trained on", "scan back end"), rows)
    data = {**outcome.data, "unigram_perplexity": unigram, "validation_perplexity": perplexity}
    return Result(data, [table, *outcome.shown])
