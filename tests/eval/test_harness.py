import sys
from statistics import fmean

import lm_eval
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from support.tiny_checkpoints import prose, tiny_checkpoint, tiny_run, write_rows
from trapezia.errors import UserError
from trapezia.eval.harness.model import TrapeziaLM
from trapezia.eval.harness.suite import find_task_files
from trapezia.eval.results import read_result


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def tasks(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: cli("eval", "tasks", checkpoint.folder, *words, "--out", "out", "--json")


def requests(kind, *arguments):
    return [Instance(kind, {}, each, 0) for each in arguments]


def piqa_rows(count, first=0):
    for seed in range(first, first + count):
        yield {
            "goal": prose(4 + seed % 5, seed),
            "sol1": prose(2, seed + 1),
            "sol2": "a stone",
            "label": seed % 2,
        }


def test_padded_batches_give_one_pass_likelihoods(checkpoint):
    pairs = [(f"{prose(size, size)} stone", " " + prose(1 + size % 3)) for size in (9, 1, 30, 4, 14)]
    model = TrapeziaLM(checkpoint.folder, batch_size=3, max_length=40)
    for (context, ending), found in zip(
        pairs, model.loglikelihood(requests("loglikelihood", *pairs)), strict=True
    ):
        tokens = checkpoint.tokenizer.encode(context + ending)
        scored = len(tokens) - len(checkpoint.tokenizer.encode(context))
        assert found[0] == pytest.approx(-checkpoint.nll(tokens[-41:])[-scored:].sum().item(), rel=1e-5)
        assert ((context, ending) in model.truncated) == (len(tokens) > 41)
    assert model.truncated


def test_greedy_means_every_token_is_the_likeliest(checkpoint):
    tokens = checkpoint.tokenizer.encode("the river")
    best = [int(checkpoint.next_logits(tokens).argmax())]
    best.append(int(checkpoint.next_logits(tokens + best).argmax()))
    asked = [(None, tokens, best), (None, tokens, [best[0], best[1] ^ 1])]
    assert [hit for _, hit in TrapeziaLM(checkpoint.folder)._loglikelihood_tokens(asked)] == [True, False]


def test_an_empty_continuation_gets_no_free_zero(checkpoint):
    with pytest.raises(UserError, match="no token of its own"):
        TrapeziaLM(checkpoint.folder).loglikelihood(requests("loglikelihood", ("the river", "")))


def test_generation_stops_at_a_string_and_repeats_are_fresh_samples(checkpoint):
    model = TrapeziaLM(checkpoint.folder)
    sampled = {"max_gen_toks": 12, "do_sample": True, "temperature": 2.0}
    first, second = model.generate_until(requests("generate_until", *[("the river", sampled)] * 2))
    assert first != second
    stop = first[6:8]
    cut = model.generate_until(requests("generate_until", ("the river", {**sampled, "until": [stop]})))
    assert cut == [first[: first.index(stop)]]


def test_own_tasks_of_every_kind_match_lm_evals_evaluator(tasks, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    files = {"test": str(write_rows(tmp_path / "rows.jsonl", piqa_rows(6)))}
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
    common |= {"doc_to_text": "goal", "doc_to_target": "sol1"}
    anything = {"function": "regex", "regex_pattern": "^$", "fallback": "a stone"}
    definitions = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "{{[sol1, sol2]}}",
            "doc_to_target": "label",
            "num_fewshot": 2,
        },
        "roll": {"output_type": "loglikelihood_rolling"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "sol2",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
            "filter_list": [
                {"name": "plain", "filter": [{"function": "take_first"}]},
                {"name": "kind", "filter": [anything, {"function": "take_first"}]},
            ],
        },
    }
    for name, definition in definitions.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **definition}))
    means = [{"metric": "acc"}, {"metric": "exact_match", "filter_list": "kind"}]
    group = {"group": "all", "task": list(definitions), "aggregate_metric_list": means}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(group))

    found = tasks("--tasks", "all", "--include_path", tmp_path, "--batch_size", 4).json["tasks"]
    manager = TaskManager(include_path=tmp_path, include_defaults=False)
    official = lm_eval.simple_evaluate(
        "trapezia", f"pretrained={checkpoint.folder}", ["all"], task_manager=manager, bootstrap_iters=0
    )
    assert found["write"] == {"exact_match": 0, "exact_match,kind": 1}
    assert set(found["roll"]) == {"word_perplexity", "byte_perplexity", "bits_per_byte"}
    assert found["all"].pop("exact_match,kind") == official["results"]["all"]["exact_match,kind"]
    assert set(found["all"]) == {"acc"}
    for name in ("choose", "roll", "all"):
        expected = {metric: official["results"][name][f"{metric},none"] for metric in found[name]}
        assert found[name] == pytest.approx(expected, rel=1e-4)
    ours = [
        each["responses"][0][0][0]
        for each in read_result(tmp_path / "out").records
        if each["task"] == "choose"
    ]
    assert ours == pytest.approx([each["resps"][0][0][0] for each in official["samples"]["choose"]], rel=1e-5)


def test_an_edit_to_how_an_own_task_scores_is_measured_anew(tasks, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = write_rows(tmp_path / "rows.jsonl", piqa_rows(2))

    def score(answer, factor, offset=0):
        (tmp_path / "scoring.py").write_text(f"""
from functools import partial
def scaled(items, offset):
    return {factor} * sum(items) + offset
total = partial(scaled, offset={offset})
""")
        (tmp_path / "write.yaml").write_text(f"""
task: write
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
doc_to_text: goal
doc_to_target: sol2
generation_kwargs: {{until: [.], max_gen_toks: 2}}
metric_list: [{{metric: exact_match, aggregation: !function scoring.total, higher_is_better: true}}]
filter_list:
  - name: fixed
    filter: [{{function: regex, regex_pattern: "^(?!)", fallback: {answer}}}, {{function: take_first}}]
""")
        outcome = tasks("--tasks", "write", "--include_path", tmp_path)
        return outcome.json["tasks"]["write"]["exact_match"], "already finished" in outcome.err

    assert score("a brick", 1) == (0, False)
    assert score("a stone", 1) == (2, False)
    assert score("a stone", 1) == (2, True)
    assert score("a stone", 10) == (20, False)
    assert score("a stone", 10, offset=100) == (120, False)


def test_fewer_tasks_and_other_splits_are_labelled(tasks, shared, tmp_path):
    found = tasks("--tasks", "arc_challenge,piqa", "--data", shared / "data/lm_eval", "--limit", 8).json
    assert found["mean_label"] == "Mean of only 2 of the 7 tasks"
    assert found["mean"] == fmean(
        [found["tasks"]["piqa"]["acc"], found["tasks"]["arc_challenge"]["acc_norm"]]
    )
    note = read_result(tmp_path / "out").tables[0].note
    assert "arc_challenge_validation.jsonl stands in for the test split" in note
    assert "piqa" not in note


def test_each_checkpoint_gets_its_own_responses(cli, tmp_path):
    run = tiny_run(tmp_path / "run", [1, 2])
    flags = "--tasks", "piqa", "--data", write_rows(tmp_path / "data/piqa.jsonl", piqa_rows(3)).parent
    assert cli("eval", "tasks", run.path, *flags, "--all_checkpoints").status == 0
    assert cli("eval", "tasks", run.path, *flags, "--name", "alone").status == 0
    first, second, alone = (
        read_result(run.evaluation(step) / name).records
        for step, name in ((1, "tasks"), (2, "tasks"), (2, "alone"))
    )
    assert first != second == alone


def test_few_shot_examples_come_from_the_training_file(tasks, tmp_path):
    write_rows(tmp_path / "data/piqa_validation.jsonl", piqa_rows(2))
    flags = "--tasks", "piqa", "--data", "data", "--num_fewshot", 2, "--max_length", 64
    assert "Add piqa_train.jsonl" in tasks(*flags).error
    write_rows(tmp_path / "data/piqa_train.jsonl", ({**row, "goal": prose(40)} for row in piqa_rows(3)))
    assert tasks(*flags).status == 0
    assert "2 examples were longer than --max_length" in read_result(tmp_path / "out").tables[0].note


def test_files_are_matched_by_task_and_split(tmp_path):
    names = "PIQA_val_1000.JSONL", "piqa/train-0.parquet", "piqa/train-1.parquet", "piqa_ar.jsonl", "piqa.txt"
    paths = [write_rows(tmp_path / name, []) for name in names]
    assert find_task_files(tmp_path, "piqa", ["train"]) == {"validation": paths[:1], "train": paths[1:3]}


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("piqa_train", piqa_rows(2), "no file for the validation split of piqa"),
        ("piqa", [], "piqa.jsonl"),
        ("piqa", [{"text": "other fields"}], "could not load piqa"),
        ("piqa", [*piqa_rows(1), {"goal": "g", "sol1": "a", "label": 0}], "'sol2'"),
        ("piqa", [*piqa_rows(1), {"goal": None, "sol1": "a", "sol2": "b", "label": 0}], "'goal'"),
        ("piqa", [{**row, "label": 1.0} for row in piqa_rows(2)], "with the hub's types"),
        ("piqa", [{**row, "label": -1} for row in piqa_rows(2)], "no right answer"),
        ("piqa", [*piqa_rows(1), {"goal": "g", "sol1": "a", "sol2": "b", "label": 2}], "no right answer"),
    ],
)
def test_missing_and_damaged_files(tasks, tmp_path, name, rows, message):
    write_rows(tmp_path / f"data/{name}.jsonl", rows)
    assert message in tasks("--tasks", "piqa", "--data", "data").error


def test_a_missing_lm_eval_names_its_extra(tasks, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "[lm-eval]" in tasks("--data", ".").error
