"""The text of a file with an evaluator of the user's own."""

ENDINGS = """
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary, in_batches, spread
from trapezia.eval.measures import mean_score
from trapezia.eval.options import limit_setting
from trapezia.eval.results import fingerprint
from trapezia.settings import setting


@dataclass(frozen=True)
class Options:
    data: str = setting("lines.txt", "A text on each line.")
    prefix: str | None = setting(None, "A file with text to put before each.")
    power: float = setting(1.0, "Raise each chance to this.", gt=0)
    limit: int | None = limit_setting("lines")


def make_job(options, subject):
    texts = spread(Path(options.data).read_text().splitlines(), options.limit)
    prefix = Path(options.prefix).read_text() if options.prefix else ""

    def measure(subject, texts):
        rows = [[*subject.tokenizer.encode(prefix + text), subject.tokenizer.eos_id] for text in texts]
        found = subject.score_ends(rows, [1] * len(rows))
        return [{"eos": float(np.exp(-options.power * scores.nll[0]))} for scores in found]

    return Job(
        evaluator="endings",
        name="endings",
        protocol={},
        data={"source": options.data, "fingerprint": fingerprint(texts)},
        batches=in_batches(((text, text) for text in texts), 8),
        measure=measure,
        summarise=lambda records, folder: Summary({"eos": np.mean([each["eos"] for each in records])}, []),
    )


endings = Evaluator(
    name="endings",
    title="Chance of ending",
    options=Options,
    job=make_job,
    measures=lambda evaluation: [mean_score(evaluation.records, "eos", "EOS")],
    file_options=("prefix",),
)
"""
