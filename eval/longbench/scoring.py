"""The 13 tasks of LongBench-E, and how each scores a prediction."""

import difflib
import math
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trapezia.errors import UserError

TASKS = (
    "qasper",
    "multifieldqa_en",
    "hotpotqa",
    "2wikimqa",
    "gov_report",
    "multi_news",
    "trec",
    "triviaqa",
    "samsum",
    "passage_count",
    "passage_retrieval_en",
    "lcc",
    "repobench-p",
)
EXAMPLES = 3_668
MAX_PROMPT_TOKENS = 65_536
PARAGRAPH = re.compile(r"Paragraph (\d+)")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

CodeRatio = Literal["difflib", "indel"]


@dataclass(frozen=True)
class Reference:
    """What a prediction is judged by, under the official files' names."""

    answers: Sequence[str]
    all_classes: Sequence[str] | None
    length: float  # in words


def select_tasks(names: Sequence[str] | None) -> list[str]:
    """Return the named tasks in the benchmark's order, or all of them."""
    wanted = [name.lower().removesuffix("_e") for text in names or TASKS for name in text.split(",") if name]
    if unknown := [name for name in wanted or [""] if name not in TASKS]:
        raise UserError(f"'{unknown[0]}' is not a LongBench-E task. Choose from: {', '.join(TASKS)}.")
    return [task for task in TASKS if task in wanted]


def score_prediction(task: str, prediction: str, reference: Reference, code_ratio: CodeRatio) -> float:
    """Return the best score over the reference answers, from 0 to 1."""
    if task in ("trec", "triviaqa", "samsum"):
        prediction = prediction.lstrip("\n").split("\n")[0]

    def against(answer: str) -> float:
        match task:
            case "gov_report" | "multi_news" | "samsum":
                return rouge_l(prediction, answer)
            case "trec":
                return class_share(prediction, answer, reference.all_classes or ())
            case "passage_count":
                return number_share(prediction, answer)
            case "passage_retrieval_en":
                return number_share(prediction, PARAGRAPH.findall(answer)[0])
            case "lcc" | "repobench-p":
                return code_similarity(prediction, answer, code_ratio)
        return token_f1(prediction, answer)

    return max(map(against, reference.answers))


def read_reference(task: str, row: Mapping[str, Any], where: str) -> Reference:
    """Read a row of data or predictions, refusing whatever would score a silent zero."""
    answers, classes, length = (
        _read_texts(row.get("answers")),
        _read_texts(row.get("all_classes")),
        row.get("length"),
    )
    if not answers:
        raise UserError(f"{where} has no 'answers'. It should be a list of one text or more.")
    if task == "trec" and not classes:
        raise UserError(f"{where} has no 'all_classes'. trec needs the list of class names.")
    if task == "passage_retrieval_en" and not all(map(PARAGRAPH.search, answers)):
        raise UserError(f"{where} has the answers {answers}. Each should name one, as in 'Paragraph 7'.")
    if isinstance(length, str) and length.strip().isdecimal():
        length = int(length)
    if isinstance(length, bool) or not isinstance(length, int | float) or not 0 <= length < math.inf:
        raise UserError(f"{where} has the 'length' {length!r}. It should be the number of words.")
    return Reference(answers, classes, length)


def read_text_field(row: Mapping[str, Any], field: str, where: str) -> str:
    if not isinstance(text := row.get(field), str):
        raise UserError(f"{where} has no text in '{field}'. Its fields are: {', '.join(row)}.")
    return text


def _read_texts(value: Any) -> list[str] | None:
    """Read a list of texts. A copy that went through a table has numbers for answers such as "6"."""
    if isinstance(value, list) and all(type(element) in (str, int) for element in value):
        return [str(element) for element in value]
    return None


# The metrics. Each scores one prediction against one answer, from 0 to 1, with the official quirks.


def token_f1(prediction: str, answer: str) -> float:
    """F1 over words, without case, punctuation or articles."""
    predicted, wanted = (
        Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
        for text in (prediction, answer)
    )
    shared = (predicted & wanted).total()
    return 2 * shared / (predicted.total() + wanted.total()) if shared else 0.0


def rouge_l(prediction: str, answer: str) -> float:
    """ROUGE-L F as the `rouge` package defines it: over distinct words, with a sentence at each full stop."""
    predicted, wanted = (
        [sentence.split() or [""] for sentence in text.split(".") if sentence]
        for text in (prediction, answer)
    )
    shared = {word for ours in predicted for theirs in wanted for word in common_subsequence(theirs, ours)}
    if not shared:
        return 0.0
    precision, recall = (len(shared) / len(set().union(*sentences)) for sentences in (predicted, wanted))
    return 2 * precision * recall / (precision + recall + 1e-8)


def class_share(prediction: str, answer: str, classes: Sequence[str]) -> float:
    """One over the number of classes named, if the answer is among them."""
    kept = []
    just_dropped = False
    for name in (name for name in classes if name in prediction):
        # The official scorer deletes from the list that it walks, so it never examines the next entry.
        just_dropped = not just_dropped and name in answer and name != answer
        if not just_dropped:
            kept.append(name)
    return 1 / len(kept) if answer in kept else 0.0


def number_share(prediction: str, number: str) -> float:
    """The share of the numbers in the prediction that are the right one."""
    found = re.findall(r"\d+", prediction)
    return found.count(number) / len(found) if found else 0.0


def code_similarity(prediction: str, answer: str, ratio: CodeRatio) -> float:
    """The similarity to the answer of the first line that is no comment or fence, in whole percent."""
    lines = prediction.lstrip("\n").split("\n")
    line = next((line for line in lines if not re.search("`|#|//", line)), "")
    if not line or not answer:
        return 0.0
    if ratio == "difflib":
        similarity = difflib.SequenceMatcher(None, line, answer).ratio()
    else:
        total = len(line) + len(answer)
        similarity = 1 - (total - 2 * len(common_subsequence(line, answer))) / total
    return round(100 * similarity) / 100


def common_subsequence(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Find a longest common subsequence, last element first. Ties fall as in the `rouge` package.

    A row of the usual table is one integer, whose bit j is clear where the row rises at column j + 1.
    """
    places: dict[str, int] = {}
    for index, element in enumerate(second):
        places[element] = places.get(element, 0) | 1 << index
    rows = [-1]
    for element in first:
        matches = rows[-1] & places.get(element, 0)
        rows.append((rows[-1] + matches) | (rows[-1] - matches))

    found = []
    i, j = len(first), len(second)
    while i and j:
        if first[i - 1] == second[j - 1]:
            found.append(first[i - 1])
            i, j = i - 1, j - 1
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return found
