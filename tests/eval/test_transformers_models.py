"""A transformers model as a checkpoint, against transformers and lm-eval themselves."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.pretrained import GPT2, POSITIONS, SMOLLM2, Direct, tiny_pretrained
from support.tiny_checkpoints import prose, write_books, write_rows
from trapezia.data.batch import Batch
from trapezia.errors import UserError
from trapezia.eval.evaluate import evaluate
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pretrained import locate_checkpoint
from trapezia.eval.transformers_loading import open_any_subject

STORY = (
    "In 1887 the ferry left Dover at 6:45, with 312 passengers and a crate of oranges. By noon the fog had "
    "lifted, and the mate's daughter could see the café on the quay, where her uncle was waiting for them."
)
QUESTIONS = [
    {"question": "What melts ice?", "choices": ["heat", "a cold wind", "12 stones"], "answer": 0},
    {"question": "A week has how many days?", "choices": ["three", "7 days"], "answer": 1},
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_books(tmp_path / "books.jsonl", 90, 120)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_pretrained(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module", params=["gpt2", "gemma2", "mamba"])
def each_tiny(request, tmp_path_factory):
    return tiny_pretrained(
        tmp_path_factory.mktemp("model"), request.param, adds_bos=request.param == "gemma2"
    )


def pg19(cli, model, *words):
    return cli("eval", "pg19", model, "--data=books.jsonl", "--scored=8", "--lengths", 24, *words, "--json")


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(("stored", "precision"), [("float32", "fp32"), ("bfloat16", "bf16")])
def test_where_bf16_is_the_default_a_model_keeps_its_stored_precision(tiny, monkeypatch, stored, precision):
    on_a_gpu = torch.device("cpu"), "bf16"
    monkeypatch.setattr("trapezia.eval.transformers_loading.prepare_device", lambda _: on_a_gpu)
    edit_config(folder := shutil.copytree(tiny, Path("model")), dtype=stored)
    assert open_any_subject(folder, SubjectOptions()).precision == precision


def check_pg19(model, direct, text, **flags):
    write_rows(Path("book.jsonl"), [{"text": text}])
    result, ids = evaluate("pg19", model, data="book.jsonl", **flags), direct.encode(text)
    for record in result.records:
        expected = direct.nll(ids[record["start"] :][: record["length"]], flags["scored"])
        assert record["nll"] == pytest.approx(expected, abs=1e-4 * flags["scored"])
    return result


def check_tasks(model, direct, **generation):
    """Hold every response and metric of three kinds of task against those of `lm_eval --model hf`."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    data = write_rows(Path("questions.jsonl").absolute(), QUESTIONS)
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
    }
    shared["doc_to_text"] = "Q: {{question}}\nA:"
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
        "loglikelihood": {"doc_to_target": " {{choices[0]}}"},
        "generate_until": {
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4, "do_sample": False, **generation},
        },
    }
    for kind, fields in kinds.items():
        write_rows(Path(f"tasks/{kind}.yaml"), [{"task": kind, "output_type": kind, **shared, **fields}])
    found = evaluate("tasks", model, tasks=list(kinds), include_path="tasks")
    samples = lm_eval.simple_evaluate(
        HFLM(direct.model, tokenizer=direct.tokenizer, batch_size=1),
        tasks=list(kinds),
        task_manager=TaskManager(include_path="tasks", include_defaults=False),
        bootstrap_iters=0,
    )["samples"]
    expected = {f"{kind}/{each['doc_id']}": each for kind in kinds for each in samples[kind]}
    assert [record["item"] for record in found.records if record["item"] not in expected] == []
    assert len(found.records) == len(expected) == len(kinds) * len(QUESTIONS)
    for record in found.records:
        sample = expected[record["item"]]
        # Relative, since GPT-2's logits are near -100, where float32 sums round by 1e-4 with their shape.
        assert record["metrics"] == pytest.approx({key: sample[key] for key in sample["metrics"]}, rel=1e-4)
        if record["task"] == "generate_until":
            assert record["responses"] == sample["resps"]
        else:
            assert np.array(record["responses"], float) == pytest.approx(
                np.array(sample["resps"], float), rel=1e-4
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_models_agree_with_transformers_and_lm_eval(name, skip_outside_ci):
    try:
        folder = locate_checkpoint(name)
    except UserError as error:
        skip_outside_ci(str(error))
    direct = Direct(folder)
    result = check_pg19(name, direct, STORY, lengths=[24, 36], scored=12, limit=1)
    assert len(result.records) == 2 and result.model["commit"] == folder.name
    check_tasks(name, direct)


def test_windows_score_as_transformers_does(each_tiny):
    result = check_pg19(each_tiny, Direct(each_tiny), prose(60), lengths=[24, 50], scored=8, limit=3)
    assert len(result.records) == 6 and result.backend == "transformers"


@pytest.mark.slow
def test_tasks_agree_with_lm_eval_on_a_model_that_needs_its_bos(tmp_path):
    model = tiny_pretrained(tmp_path / "model", "gemma2", adds_bos=True)
    check_tasks(model, Direct(model), repetition_penalty=3.0, num_beams=2)


def test_ragged_rows_and_endings_score_alike_in_chunks_of_logits(each_tiny, monkeypatch):
    monkeypatch.setattr("trapezia.eval.transformers_subject.LOGITS_AT_ONCE", 1000)  # three positions
    subject, direct = open_any_subject(each_tiny, SubjectOptions()), Direct(each_tiny)
    ids = direct.encode(prose(60))
    rows, counts, endings = [ids[:20], ids[5:45], ids[9:47], ids[:2]], [19, 4, 11, 1], [ids[:1], ids[7:12]]
    prompt = np.array([ids[:30]])
    with subject.computing():
        found = [scores.nll.sum() for scores in subject.score_ends(rows, counts)]
        continued = subject.score_continuations(Batch(prompt, prompt), endings)
    assert found == pytest.approx(list(map(direct.nll, rows, counts)), abs=1e-4)
    assert continued == pytest.approx([direct.nll(ids[:30] + each, len(each)) for each in endings], abs=1e-4)


def test_only_scored_positions_reach_the_head(tiny):
    subject, sizes = open_any_subject(tiny, SubjectOptions()), []
    with subject.computing():
        subject.score_ends([[5, 6]], [1])  # which also tries the model out
        subject.model.lm_head.register_forward_hook(lambda _head, _inputs, logits: sizes.append(logits.shape))
        subject.score_ends([list(range(2, 60)), list(range(2, 57))], [2, 3])
    assert [size[:-1].numel() for size in sizes] == [5]


def test_a_prompt_is_read_once_for_all_its_endings(tiny):
    subject, read, prompt = open_any_subject(tiny, SubjectOptions()), [], np.arange(2, 42)[None]
    with subject.computing():
        subject.score_continuations(Batch(prompt, prompt), [[5]])  # which also tries the model out
        embedding = subject.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _embedding, inputs: read.append(inputs[0].numel()))
        subject.score_continuations(Batch(prompt, prompt), [[5, 6, 7], [8, 9]])
    assert read == [40, 2, 1]


def test_generation_is_transformers_greedy_one_whatever_the_folder_prefers(cli, each_tiny, tmp_path):
    direct, model = Direct(each_tiny), shutil.copytree(each_tiny, tmp_path / "copy")
    (model / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9.0}')
    words = "generate", model, "--prompt", "the river", "--max_new_tokens", 9, "--json"
    greedy = cli(*words).json["tokens"]
    assert greedy == direct.generate(direct.encode("the river"), 9)
    first, again, other = (
        cli(*words, "--temperature=3", "--seed", seed).json["tokens"] for seed in (1, 1, 2)
    )
    assert first == again and first not in (other, greedy)


def test_a_corpus_is_scored_whole(tiny):
    direct, text = Direct(tiny), prose(40)
    write_rows(Path("text.jsonl"), [{"text": text}])
    ids = [*direct.encode(text), direct.tokenizer.eos_token_id]
    found = [sum(each["nll"]) for each in evaluate("corpus", tiny, data="text.jsonl", length=32).records]
    assert found == pytest.approx([direct.nll(ids[at : at + 32], 31) for at in range(0, len(ids) - 31, 32)])


def test_longbench_answers_or_names_the_length_that_would_fit(cli, tiny):
    row = {"context": prose(200), "input": "why", "answers": ["river"], "length": 9, "all_classes": None}
    write_rows(Path("data/qasper_e.jsonl"), [row])
    write_rows(Path("data/dataset2prompt.json"), [{"qasper": "{context} {input}"}])
    write_rows(Path("data/dataset2maxlen.json"), [{"qasper": 5}])
    words = "eval", "longbench", tiny, "--tasks=qasper", "--data=data"
    flag, limit = cli(*words).error.strip().rstrip(".").split()[-2:]
    assert "1 prompts were too long" in cli(*words, flag, limit).out


def test_nothing_is_cut_to_the_positions_silently(cli, tiny):
    found = pg19(cli, tiny, POSITIONS + 1, POSITIONS + 2).json
    assert list(found["perplexity"]) == ["24", str(POSITIONS + 1)] and found["out_of_range"] == [
        POSITIONS + 2
    ]
    write_rows(Path("lambada/lambada_openai_test.jsonl"), [{"text": prose(150) + " river"}])
    tasks = "eval", "tasks", tiny, "--tasks=lambada_openai", "--data=lambada"
    for words in (
        ("eval", "pg19", tiny, "--data=books.jsonl", "--lengths=128"),
        ("eval", "corpus", tiny, "--data=books.jsonl", "--length=128"),
        ("eval", "corpus", tiny, "--data=books.jsonl", "--length=400", "--unit=bytes"),
        ("generate", tiny, "--prompt=the river", "--max_new_tokens", POSITIONS),
        tasks,
    ):
        assert f"positions, and {tiny} has {POSITIONS}" in cli(*words).error
    assert "1 examples were longer than --max_length" in cli(*tasks, "--max_length", POSITIONS).out


def test_what_needs_our_own_model_is_refused_by_name(cli, tiny):
    assert "--intervention is for trapezia's own" in pg19(cli, tiny, "--intervention=removal").error
    assert "--backend is for trapezia's own" in pg19(cli, tiny, "--backend=reference").error
    assert "Leave --tokenizer out" in pg19(cli, tiny, "--tokenizer", tiny).error
    assert "probe state does not run on a transformers model" in cli("probe", "state", tiny).error
    assert "describes a transformers model (gpt2)" in cli("export", tiny, "--out=exported").error


def test_a_result_follows_the_content_of_the_model(cli, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    first = pg19(cli, tiny, "--out=out").json
    assert "already finished" in pg19(cli, copy, "--out=out").err
    tiny_pretrained(copy, seed=1)
    assert pg19(cli, copy, "--out=out").json["perplexity"] != first["perplexity"]


def test_an_encoder_or_a_model_with_missing_weights_is_refused(cli, tiny, tmp_path):
    assert "not a causal language model" in pg19(cli, tiny_pretrained(tmp_path / "bert", "bert")).error
    weights = shutil.copytree(tiny, tmp_path / "copy") / "model.safetensors"
    save_file({name: each for name, each in load_file(weights).items() if "ln_f" not in name}, "fewer")
    shutil.move("fewer", weights)
    assert "lacks 2 weights" in pg19(cli, weights.parent).error
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cannot be loaded" in pg19(cli, weights.parent).error


def test_a_model_s_own_code_runs_only_when_trusted(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, mark = shutil.copytree(tiny, tmp_path / "copy"), tmp_path / "ran"
    (model / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
        "    def get_output_embeddings(self):\n        return None\n"  # so that every logit is computed
    )
    edit_config(
        model, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    assert "--trust_code" in pg19(cli, model).error and not mark.exists()
    expected = pg19(cli, tiny).json["perplexity"]
    assert pg19(cli, model, "--trust_code").json["perplexity"] == pytest.approx(expected) and mark.exists()


class MarksFile:
    def __reduce__(self):
        return open, ("ran", "w")


def test_pickled_weights_are_read_as_tensors_and_never_run(cli, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has no model.safetensors" in pg19(cli, model).error
    torch.save(load_file(tiny / "model.safetensors"), model / "pytorch_model.bin")
    assert pg19(cli, model).json["perplexity"] == pg19(cli, tiny).json["perplexity"]
    (model / "pytorch_model.bin").write_bytes(pickle.dumps(MarksFile(), protocol=2))
    assert "cannot be loaded" in pg19(cli, model).error and not Path("ran").exists()
