"""The table of the built-in evaluators, and how to find one of them or one of the user's.

To add a built-in evaluator, write a module with an `Evaluator` in it, and give it a line here. That makes it
a command, and known to studies, `fetch` and reports. Its module is imported only when it is asked for.
"""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

from trapezia.errors import UserError
from trapezia.eval import user_code
from trapezia.eval.results import RECORDS_FILE, Evaluation

if TYPE_CHECKING:
    from trapezia.eval.evaluator import Evaluator
    from trapezia.eval.measures import Measure, Sample

# Each command with its `Evaluator` and its line in `trapezia --help`, in the order of a report's sections.
EVALUATORS = {
    "eval pg19": ("trapezia.eval.pg19:PG19", "Perplexity of long books by context length"),
    "eval corpus": ("trapezia.eval.corpus.evaluator:CORPUS", "Perplexity of a corpus by position"),
    "eval longbench": ("trapezia.eval.longbench.evaluator:LONGBENCH", "The 13 LongBench-E tasks"),
    "eval tasks": ("trapezia.eval.harness.evaluator:LM_EVAL", "lm-eval tasks"),
    "eval recall": ("trapezia.eval.recall.evaluator:RECALL", "Retrieval of needles by length and depth"),
    "eval choice": ("trapezia.eval.choice.evaluator:CHOICE", "Multiple-choice questions about clips"),
    "eval fidelity": ("trapezia.eval.video.fidelity:FIDELITY", "How far compression moves a video model"),
    "eval tracking": ("trapezia.eval.tracking:TRACKING", "State-tracking accuracy by length"),
    "eval mqar": ("trapezia.eval.mqar:MQAR", "Accuracy of multi-query associative recall"),
    "eval aperture": ("trapezia.eval.aperture.accuracy:APERTURE", "Accuracy on onset or rate streams"),
    "probe perplexity": ("trapezia.eval.probes.evaluators:PERPLEXITY", "Perplexity under interventions"),
    "probe layers": ("trapezia.eval.probes.evaluators:LAYERS", "Accuracy without the phase of some layers"),
    "probe state": ("trapezia.eval.probes.evaluators:STATE", "Alignment and size of the recurrent state"),
    "probe phase": ("trapezia.eval.probes.evaluators:PHASE", "Phase travel, half-lives and periods"),
    "probe pairs": ("trapezia.eval.probes.evaluators:PAIRS", "The turn of each pair on a task's symbols"),
}


def is_evaluator(command: str) -> bool:
    """Whether a command, such as "eval pg19" or "eval my_evals.py:endings", runs an evaluator."""
    group, _, name = command.partition(" ")
    return command in EVALUATORS or (group == "eval" and user_code.is_user_code(name))


def find_evaluator(name: str) -> Evaluator[Any]:
    """Import an evaluator by its command, from which the word "eval" may be left out."""
    from trapezia.eval.evaluator import Evaluator

    if builtin := find_builtin(name):
        return builtin
    reference = name.removeprefix("eval ")
    if not user_code.is_user_code(reference):
        raise UserError(
            f"'{name}' is not an evaluator. Choose from {', '.join(EVALUATORS)}, "
            "or name one of your own as eval FILE.py:name."
        )
    try:
        found = user_code.load_attribute(reference)
    except UserError as error:
        raise UserError(f"The evaluator '{reference}' cannot be used: {str(error).rstrip('.')}.") from error
    if not isinstance(found, Evaluator):
        raise UserError(f"{reference} is not an evaluator. Make it with trapezia.eval.evaluator.Evaluator.")
    if found.name == "train" or _find_line(found.name):
        raise UserError(f"{reference} is called {found.name}, as built-in results are. Give it another name.")
    return found


def find_builtin(name: str) -> Evaluator[Any] | None:
    """Import a built-in evaluator by its command, or by the name in its results. Never the user's code."""
    line = _find_line(name)
    return pkgutil.resolve_name(line[0]) if line else None


def _find_line(name: str) -> tuple[str, str] | None:
    return EVALUATORS.get(name) or EVALUATORS.get(f"eval {name}")


# A result's folder may come from anyone, so reading it imports no code that it names. The title and the
# measures of a user's evaluator were stored with the result instead.


def read_title(evaluation: Evaluation) -> str:
    """Return the heading of a result in a report."""
    if evaluation.title is None and (builtin := find_builtin(evaluation.evaluator)):
        return builtin.get_title(evaluation)
    return str(evaluation.title or evaluation.evaluator.capitalize())


def read_measures(evaluation: Evaluation) -> dict[Measure, Sample]:
    """Return the figures of a result on which models are paired. There are none if it only has tables."""
    from trapezia.eval.measures import measures_from_json

    builtin = find_builtin(evaluation.evaluator) if evaluation.measures is None else None
    try:
        return dict(
            builtin.measures(evaluation) if builtin else measures_from_json(evaluation.measures or ())
        )
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{evaluation.folder / RECORDS_FILE} does not hold {evaluation.evaluator} records "
            f"({type(error).__name__}: {error}). Delete the folder and evaluate again."
        ) from error
