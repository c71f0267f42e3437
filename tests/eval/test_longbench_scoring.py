import json
import random

import pytest
from rapidfuzz.distance import Indel
from rouge import Rouge

from trapezia.eval.longbench import scoring
from trapezia.eval.longbench.scoring import Reference, score_prediction


def random_texts(count, pieces, longest):
    generator = random.Random(0)
    for _ in range(count):
        yield ["".join(generator.choices(pieces, k=generator.randint(0, longest))) for _ in range(2)]


def packaged_rouge(prediction, answer):
    try:
        return Rouge(metrics=["rouge-l"]).get_scores([prediction], [answer], avg=True)["rouge-l"]["f"]
    except ValueError:
        return 0.0


def test_rouge_is_the_packages_on_texts_full_of_ties_and_empty_sentences():
    pieces = [*(f"{letter} " for letter in "abcdefgh"), "A", ".", ". ", "\n"]
    for prediction, answer in random_texts(1500, pieces, 25):
        assert scoring.rouge_l(prediction, answer) == pytest.approx(
            packaged_rouge(prediction, answer), abs=1e-12
        )


@pytest.mark.parametrize("task", ["gov_report", "multi_news", "samsum"])
def test_rouge_is_the_packages_on_real_summaries(shared, task):
    lines = (shared / "data/longbench_e_predictions" / f"{task}.jsonl").read_bytes().splitlines()
    for row in map(json.loads, lines[:2]):
        texts = row["pred"], row["answers"][0]
        assert scoring.rouge_l(*texts) == pytest.approx(packaged_rouge(*texts), abs=1e-12)


def test_the_indel_ratio_is_rapidfuzzs():
    for line, answer in random_texts(1500, "ab c(é", 100):
        expected = round(100 * Indel.normalized_similarity(line, answer)) / 100 if line and answer else 0
        assert scoring.code_similarity(line, answer, "indel") == expected


@pytest.mark.parametrize(
    ("task", "prediction", "answers", "expected"),
    [
        ("qasper", "The CAT, a dog!", ["bird", "cat cat"], 0.5),
        ("qasper", "t.h.e", ["the"], 0),
        ("hotpotqa", "\nno\nParis", ["Paris"], 2 / 3),
        ("triviaqa", "\n\nParis\nno", ["Paris"], 1),
        ("passage_count", "7, 07 or 17. 7", ["7"], 0.5),
        ("passage_count", "seven", ["7"], 0),
        ("passage_retrieval_en", "Paragraph 3 or 4", ["Paragraph 4"], 0.5),
        ("lcc", "\n```\n# why\nx // y\nreturn a\nother", ["return a"], 1),
        ("lcc", "# only a comment", ["# only a comment"], 0),
        ("repobench-p", "abc", ["abd"], 0.67),
        ("gov_report", "", ["A report."], 0),
    ],
)
def test_worked_examples(task, prediction, answers, expected):
    assert score_prediction(task, prediction, Reference(answers, None, 0), "difflib") == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["big", "big red car"], 1),
        (["big", "red", "big red car"], 1 / 2),  # "red" follows a dropped entry, and is kept
        (["big", "red", "car", "big red car"], 1 / 2),
        (["bus", "big red car", "boat"], 1 / 2),
        (["bus"], 0),
    ],
)
def test_trec_keeps_the_class_after_a_dropped_one(classes, expected):
    assert scoring.class_share("big red car or bus", "big red car", classes) == expected
