import json
import zipfile

import pytest
import torch

from support.tiny_checkpoints import prose, tiny_checkpoint, write_rows
from trapezia.eval.longbench.evaluator import fit_prompt
from trapezia.eval.longbench.scoring import TASKS
from trapezia.eval.results import read_result
from trapezia.models.language_model import LanguageModel

NEW_TOKENS = 5
# With difflib, the official scorer differs from the published figures in these two tasks only.
DIFFLIB = {
    "lcc": {"0-4k": 15.95, "4-8k": 8.1, "8k+": 9.23},
    "repobench-p": {"0-4k": 7.27, "4-8k": 8.21, "8k+": 9.33},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


def example(seed):
    row = {"context": prose(5 + 9 * seed, seed), "input": "why {not}", "all_classes": ["river"]}
    return {**row, "answers": ["Paragraph 7"], "length": 4000 * seed}


@pytest.fixture
def longbench(cli, checkpoint, tmp_path, monkeypatch):
    """The command, in a folder with made-up examples and prompts in `data`."""
    monkeypatch.chdir(tmp_path)
    for task in TASKS:
        write_rows(tmp_path / f"data/{task}_e.jsonl", map(example, range(3)))
    write_rows(tmp_path / "data/dataset2prompt.json", [dict.fromkeys(TASKS, "Read {context}\n{input}?")])
    write_rows(tmp_path / "data/dataset2maxlen.json", [dict.fromkeys(TASKS, NEW_TOKENS)])

    def run(*words, data="data", out="out"):
        return cli("eval", "longbench", checkpoint.folder, *words, "--data", data, "--out", out, "--json")

    return run


def predictions(folder):
    return [record["prediction"] for record in read_result(folder).records]


@pytest.mark.parametrize("ratio", ["indel", "difflib"])
def test_score_reproduces_the_published_figures(cli, shared, ratio):
    folder = shared / "data/longbench_e_predictions"
    expected = json.loads((folder / "result.json").read_text()) | (DIFFLIB if ratio == "difflib" else {})
    found = cli("score", folder, *(["--code_ratio", "indel"] if ratio == "indel" else []), "--json").json
    overall = [scores.pop("all") for scores in found["tasks"].values()]
    assert found["tasks"] == expected
    assert (found["code_ratio"], found["mean_label"]) == (ratio, "Mean of 13 tasks")
    assert found["mean"] == pytest.approx(sum(overall) / 13, abs=0.01)


def test_batched_answers_are_those_of_greedy_decoding_without_a_state(longbench, checkpoint, tmp_path):
    expected = []
    for seed in range(3):
        tokens = checkpoint.tokenizer.encode(f"Read {example(seed)['context']}\nwhy {{not}}?")
        for _ in range(NEW_TOKENS):
            tokens.append(int(checkpoint.next_logits(tokens).argmax()))
        expected.append(checkpoint.tokenizer.decode(tokens[-NEW_TOKENS:]))
    assert longbench("--tasks", "qasper").status == 0
    assert predictions(tmp_path / "out") == expected
    assert len(set(expected)) > 1


def test_score_agrees_with_the_evaluation_of_all_tasks(cli, longbench, tmp_path):
    found = longbench().json
    rescored = cli("score", "out", "--json").json
    assert list(found["tasks"]) == list(TASKS)
    assert rescored.items() <= found.items()
    first = json.loads((tmp_path / "out/predictions/trec.jsonl").read_text().splitlines()[0])
    assert list(first) == ["pred", "answers", "all_classes", "length"]


def test_only_samsum_stops_at_a_newline_and_not_at_once(longbench, checkpoint, tmp_path, monkeypatch):
    newline, letter = checkpoint.tokenizer.encode("\n")[-1], checkpoint.tokenizer.encode("x")[-1]

    def fond_of_newlines(model, hidden):
        logits = torch.zeros(len(hidden), model.config.padded_vocab_size)
        logits[:, newline], logits[:, letter] = 2, 1
        return logits

    monkeypatch.setattr(LanguageModel, "logits", fond_of_newlines)
    assert longbench("--tasks", "qasper", "samsum", "--limit", 1).status == 0
    assert predictions(tmp_path / "out") == ["\n" * NEW_TOKENS, "x"]


def test_a_long_prompt_loses_its_middle_and_the_result_says_so(longbench, checkpoint, tmp_path):
    tokenizer, text = checkpoint.tokenizer, "first " + "and " * 200 + "last"
    whole = tokenizer.encode(text)
    assert fit_prompt(tokenizer, text, len(whole)) == (whole, False)
    expected = tokenizer.encode(tokenizer.decode(whole[:10]) + tokenizer.decode(whole[-10:]))
    assert fit_prompt(tokenizer, text, 21) == (expected, True)
    assert longbench("--tasks", "lcc", "--max_prompt_tokens", 8).status == 0
    assert "3 prompts were too long" in read_result(tmp_path / "out").tables[0].note


def test_a_tail_intervention_counts_from_each_prompts_end(longbench, tmp_path):
    tail = "--tasks", "qasper", "--intervention", "tail_b,tokens=-9:"
    longbench(*tail, out="together")
    longbench(*tail, "--batch_size", 1, out="alone")
    longbench("--tasks", "qasper", out="native")
    assert (
        predictions(tmp_path / "together")
        == predictions(tmp_path / "alone")
        != predictions(tmp_path / "native")
    )


def test_the_zip_gives_the_folders_result(longbench, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("./data/trec_e.jsonl", (tmp_path / "data/trec_e.jsonl").read_bytes())
        archive.writestr("data/trec.jsonl", "the other split")
    longbench("--tasks", "trec", out="folder")
    longbench("--tasks", "trec", "--prompts", "data", data="data.zip", out="zip")
    assert read_result(tmp_path / "zip").key == read_result(tmp_path / "folder").key
    assert "no lcc_e.jsonl" in longbench("--tasks", "lcc", "--prompts", "data", data="data.zip").error
    (tmp_path / "data.zip").write_bytes((tmp_path / "data.zip").read_bytes()[:-30])
    assert "not a whole zip" in longbench("--prompts", "data", data="data.zip").error


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("trec_e.jsonl", None, "has no trec_e.jsonl"),
        ("trec_e.jsonl", "", "trec_e.jsonl"),
        ("trec_e.jsonl", json.dumps({**example(0), "context": None}), "record 1, has no text in 'context'"),
        ("dataset2prompt.json", json.dumps(dict.fromkeys(TASKS, "{input}")), "needs a text for qasper"),
        ("dataset2prompt.json", json.dumps(dict.fromkeys(TASKS, "{context} {")), "needs a text for qasper"),
        ("dataset2maxlen.json", "{}", "needs a whole number of tokens for qasper"),
    ],
)
def test_damaged_data(longbench, tmp_path, file, content, message):
    path = tmp_path / "data" / file
    path.unlink() if content is None else path.write_text(content)
    assert message in longbench().error


def test_an_unknown_task(longbench):
    assert "'musique' is not a LongBench-E task" in longbench("--tasks", "musique").error


ROW = {"pred": "7", "answers": ["7"], "all_classes": None, "length": 4000}


def test_fewer_tasks_are_labelled_and_an_empty_bucket_is_not_zero(cli, tmp_path):
    write_rows(tmp_path / "qasper.jsonl", [ROW, {**ROW, "pred": "", "length": 8000}])
    write_rows(tmp_path / "passage_count.jsonl", [ROW])
    found = cli("score", tmp_path, "--json").json
    assert found["tasks"]["qasper"] == {"0-4k": None, "4-8k": 100, "8k+": 0, "all": 50}
    assert found["mean"] == 75
    assert "Mean of only 2 of the 13 tasks" in cli("score", tmp_path).out


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("qasper", {"pred": None}, "record 1, has no text in 'pred'"),
        ("qasper", {"answers": []}, "no 'answers'"),
        ("qasper", {"answers": "7"}, "no 'answers'"),
        ("qasper", {"length": None}, "'length' None"),
        ("trec", {}, "no 'all_classes'"),
        ("passage_retrieval_en", {}, "as in 'Paragraph 7'"),
        ("narrativeqa", {}, "holds no LongBench-E predictions"),
    ],
)
def test_predictions_that_would_score_a_silent_zero(cli, tmp_path, task, change, message):
    write_rows(tmp_path / f"{task}.jsonl", [ROW | change])
    assert message in cli("score", tmp_path).error


def test_a_limit_samples_across_the_examples_and_keeps_each_with_its_answers(longbench, tmp_path):
    rows = [{**example(0), "answers": [str(number)], "length": number} for number in range(20)]
    write_rows(tmp_path / "data/qasper_e.jsonl", rows)
    assert longbench("--tasks", "qasper", "--limit", 2).status == 0
    numbers = [record["length"] for record in read_result(tmp_path / "out").records]
    written = map(json.loads, (tmp_path / "out/predictions/qasper.jsonl").read_text().splitlines())
    assert [number // 10 for number in numbers] == [0, 1]
    assert [row["answers"] for row in written] == [[str(number)] for number in numbers]
