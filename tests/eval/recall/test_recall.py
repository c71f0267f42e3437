"""`eval recall`, against scripted readers of the prompt's text and against plain passes of real models."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from random import Random

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from support.tiny_checkpoints import shared_tokenizer, tiny_checkpoint
from support.tiny_data import tiny_documents, write_jsonl
from trapezia.data.tokenizer import symbol_tokenizer, tokenizer_from_bytes
from trapezia.data.tokenizer_training import train_sentencepiece
from trapezia.errors import UserError
from trapezia.eval.intervention_limits import bind_lengths
from trapezia.eval.interventions import parse_intervention
from trapezia.eval.recall.evaluator import RECALL
from trapezia.eval.recall.puzzles import TESTS
from trapezia.eval.report.compare import compare_runs
from trapezia.eval.report.render import Gallery
from trapezia.eval.results import read_result
from trapezia.eval.runner import run_job
from trapezia.eval.subject import Subject
from trapezia.models import streaming
from trapezia.models.language_model import LanguageModel

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    return str(write_jsonl(tmp_path_factory.mktemp("books") / "books.jsonl", tiny_documents(40)))


def solve(text):
    """Answer a prompt as a careful reader would, from its words alone."""
    body, question = text.split("Question:")
    question = question.split("Answer:")[0]
    if asked := re.search(r"does (\w+) hold", question):
        values, name = {}, asked[1]
        for target, source in re.findall(r"Set (\w+) to (\w+)\.", body):
            values[target] = values.get(source, source)
        return [values[name]] if values.get(name, "").isdigit() else []
    keys = re.findall(r"\w+-\w+", question)
    return [code for key in keys for code in re.findall(rf"code for {key} is (\d+)\.", body)]


def solve_recent(window):
    return lambda text: solve(text[-window:])


def copy_latest(text):
    return re.findall(r"\d{7}", text)[::-1]


@dataclass(frozen=True)
class Scripted(Subject):
    """A subject that replies with what `read` finds in the text, and otherwise prefers small numbers."""

    read: object = solve
    seen: list = field(default_factory=list)
    backend = "scripted"
    computing = staticmethod(nullcontext)

    def score_and_continue(self, prompts, endings, *, max_new_tokens, stop_tokens):
        scores, outputs = [], []
        for prompt, own in zip(prompts, endings, strict=True):
            self.seen.append((prompt, own))
            found = self.read(self.tokenizer.decode(prompt))
            firsts = [re.search(r"\d+", self.tokenizer.decode(ending))[0] for ending in own]
            scores.append(np.array([found.index(n) if n in found else 100.0 + int(n) for n in firsts], float))
            outputs.append(self.tokenizer.encode(", ".join(found))[:max_new_tokens])
        return scores, outputs


def scripted(read=solve, **fields):
    return replace(Scripted(None, shared_tokenizer(), "fp32", {"source": "script"}, read=read), **fields)


def make_job(subject, **flags):
    return RECALL.job(RECALL.parse_flags({"lengths": [600], "samples": 1, **flags})[0], subject)


def run(subject, folder, **flags):
    return run_job(make_job(subject, **flags), subject, folder)


def list_prompts(tokenizer, **flags):
    """Each item's prompt and endings, as a model would get them."""
    subject = scripted(tokenizer=tokenizer)
    job = make_job(subject, **flags)
    for batch in job.batches:
        job.measure(subject, list(batch.values()))
    return subject.seen


# The items


def test_a_careful_reader_is_always_right_and_each_answer_is_stated_once_in_its_band(books, tmp_path):
    subject = scripted()
    result = run(subject, tmp_path, data=books, lengths=[600, 1500], hops=3)
    assert len(result.records) == 5 * 2 * 5
    decode = subject.tokenizer.decode
    for record, (prompt, endings) in zip(result.records, subject.seen, strict=True):
        text, answers = decode(prompt), record["answers"]
        assert (record["generated"], record["ranked"]) == (1, 1)
        assert len(prompt) + 12 * len(answers) == record["length"] >= len(prompt) + max(map(len, endings))
        assert [text.count(answer) for answer in answers] == [1] * len(answers)
        assert (
            re.search(r"[a-z] \d{7}$", decode([*prompt, *endings[0]]).split(",")[0][-20:]) or len(answers) > 1
        )

        # Depth, counted in the characters of the book's own text.
        body = text[text.index("\n\n") : text.index("\n\nQuestion:")]
        pieces = re.split(r"\n(?:Set|The access|One access) .*\n", body)
        assert (
            len(pieces) - 1
            == len(record["positions"])
            == {"single": 1, "variables": 16}.get(record["task"], 4)
        )
        if record["length"] == 1500:
            depths = np.cumsum(list(map(len, pieces)))[:-1] / sum(map(len, pieces))
            assert (abs(depths - (record["depth"] + 0.5) / 5) < 0.13).all()
    assert result.summary["generated"]["effective_length"] == dict.fromkeys([*TESTS, "mean"], 1500)


def test_needles_fall_between_sentences(books):
    for prompt, _ in list_prompts(shared_tokenizer(), data=books, tasks=["single"], depths=1, samples=10):
        assert re.search(r"[.!]\s+The access code", shared_tokenizer().decode(prompt))


def test_an_item_follows_from_its_seed_and_name_alone(books):
    def prompts(**flags):
        return {tuple(prompt) for prompt, _ in list_prompts(shared_tokenizer(), data=books, **flags)}

    few = prompts(tasks=["multi_key"])
    assert len(few) == 5 and few < prompts(tasks=["single", "multi_key"], lengths=[500, 600], samples=2)
    assert prompts(tasks=["multi_key"], limit=2, batch_size=1) < few
    assert not few & prompts(tasks=["multi_key"], seed=1)


def test_a_number_that_the_book_holds_is_not_used(books, tmp_path):
    flags = {"tasks": ["single"], "depths": 1}
    [first] = run(scripted(), tmp_path / "first", data=books, **flags).records
    leaky = write_jsonl(tmp_path / "leaky.jsonl", [f"It was {first['answers'][0]} again. " * 200])
    [second] = run(scripted(), tmp_path / "second", data=str(leaky), **flags).records
    assert second["answers"] != first["answers"] and second["ranked"] == 1


@pytest.mark.parametrize("task", TESTS)
def test_a_model_that_ignores_the_question_ranks_at_chance(task):
    """Without the needles it has only its taste in digits. With them it may copy by position."""
    puzzles = [TESTS[task](Random(seed), 2) for seed in range(2000)]
    habits = [lambda _text, reply: int(reply[:7])]
    if task not in ("single", "multi_value"):
        habits += [lambda text, reply: text.index(reply[:7]), lambda text, reply: -text.index(reply[:7])]
    for habit in habits:
        scores = [
            each.score_ranked([habit(" ".join(each.needles), r) for r in each.replies]) for each in puzzles
        ]
        assert abs(np.mean(scores) - 0.25) < 3.5 * np.sqrt(0.25 * 0.75 / len(puzzles))
    assert puzzles[0].score_ranked([7.0] * len(puzzles[0].replies)) == 0.25


def test_the_control_asks_the_same_questions_of_text_without_the_answers(books, tmp_path):
    subject = scripted()
    control = run(subject, tmp_path / "control", data=books, remove_needles=True)
    plain = run(scripted(), tmp_path / "plain", data=books)
    for record, other, (prompt, _) in zip(control.records, plain.records, subject.seen, strict=True):
        assert record["answers"] == other["answers"] and len(prompt) == 600 - 12 * len(record["answers"])
        assert not re.search(r"\d", subject.tokenizer.decode(prompt))
    assert control.summary["generated"]["mean"] == {"600": 0}
    assert 5 < control.summary["ranked"]["mean"]["600"] < 50


def test_only_the_first_numbers_of_a_reply_count():
    single, values, queries = (
        TESTS[task](Random(0), 2) for task in ("multi_key", "multi_value", "multi_query")
    )
    [code], other = single.answers, single.distractors[0]
    replies = {f" {code}.": 1, f":\n1. {code}": 1, f" {other} or {code}": 0, f" {code}0": 0, "": 0}
    assert {reply: single.score_generated(reply) for reply in replies} == replies
    a, b, c, d = values.answers
    assert [values.score_generated(text) for text in (f"{d}, {c}, {b} and {a}", f"{a} {a} {a} {b} {c}")] == [
        1,
        0.5,
    ]
    a, b, c, d = queries.answers
    assert [queries.score_generated(text) for text in (f"{a}, {c}, {b}, {d}", a)] == [0.5, 0.25]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lengths": [100, 600]}, "100 is too short for the test single"),
        ({"lengths": [10**6]}, "too few for a length of 1,000,000"),
        ({"tasks": ["needle"]}, "needle is not a test of recall"),
        ({"tasks": ["single"], "hops": 4}, "--hops has no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_measured(books, flags, message):
    with pytest.raises(UserError, match=message):
        make_job(scripted(), data=books, **flags)


def test_a_tokenizer_without_digits_is_refused(books):
    with pytest.raises(UserError, match="cannot write every digit"):
        make_job(scripted(tokenizer=symbol_tokenizer("parity", "01")), data=books)


def test_a_length_beyond_the_positions_is_out_of_range(books, tmp_path):
    result = run(scripted(max_length=599), tmp_path, data=books, tasks=["single"], lengths=[600, 601])
    assert {record["length"] for record in result.records} == {600}
    assert result.summary["out_of_range"] == [601] and result.tables[0].rows[0][1:3] == [
        "100.0",
        "out of range",
    ]
    with pytest.raises(UserError, match="needs 599 positions, and script has 500"):
        make_job(scripted(max_length=500), data=books)


# Real models


def assert_records_match_plain_passes(records, prompts, tokenizer, logits_of, per_token=0.0):
    for record, (prompt, endings) in zip(records, prompts, strict=True):
        for ending, nll in zip(endings, record["nll"], strict=True):
            logits = logits_of([*prompt, *ending[:-1]], len(prompt))[-len(ending) :].double()
            expected = torch.nn.functional.cross_entropy(logits, torch.tensor(ending), reduction="sum")
            assert nll == pytest.approx(expected.item(), rel=1e-5, abs=per_token * len(ending))
        tokens = list(prompt)
        while len(tokens) < record["length"]:
            token = logits_of(tokens, len(prompt))[-1, : tokenizer.vocab_size].argmax().item()
            if token == tokenizer.eos_id:
                break
            tokens.append(token)
        assert record["prediction"] == tokenizer.decode(tokens[len(prompt) :])


@pytest.mark.parametrize(
    ("mixer", "intervention"),
    [("mamba3", None), ("mamba3", "removal"), ("mamba3", "reversal,tokens=-60:"), ("attention", None)],
)
def test_streamed_scores_match_plain_passes(cli, books, tmp_path, monkeypatch, mixer, intervention):
    monkeypatch.setattr(streaming, "PIECE_TOKENS", 128)
    model, out = tiny_checkpoint(tmp_path / "model", mixer=mixer), tmp_path / "out"
    words = ["--data", books, "--tasks", "multi_key", "--lengths", 300, "--depths", 2, "--samples", 1]
    words += ["--intervention", intervention] if intervention else []
    assert cli("eval", "recall", model.folder, *words, "--out", out, "--json").json["items"] == 2
    applied = intervention and parse_intervention(intervention, model.model.config)

    @torch.no_grad()
    def logits_of(tokens, prompt_length):
        return model.model(torch.tensor([tokens]), intervention=bind_lengths(applied, prompt_length)).logits[
            0
        ]

    prompts = list_prompts(model.tokenizer, data=books, tasks=["multi_key"], lengths=[300], depths=2)
    assert_records_match_plain_passes(read_result(out).records, prompts, model.tokenizer, logits_of)


def test_a_long_prompt_is_read_once_and_in_pieces(cli, books, tmp_path, monkeypatch):
    shapes, features = [], LanguageModel.features

    def counting(model, ids, *args, **options):
        shapes.append(ids.shape)
        return features(model, ids, *args, **options)

    model = tiny_checkpoint(tmp_path / "model")
    monkeypatch.setattr(LanguageModel, "features", counting)
    words = "--tasks", "single", "--lengths", 5000, "--limit", 1, "--out", tmp_path / "out"
    assert cli("eval", "recall", model.folder, "--data", books, *words).status == 0
    assert max(shape.numel() for shape in shapes) == streaming.PIECE_TOKENS
    assert 5000 - 12 < sum(shape.numel() for shape in shapes) < 5050


@pytest.mark.slow
def test_a_pretrained_model_finds_the_needle_and_cannot_without_it(cli, utf8_books, tmp_path):
    transformers = pytest.importorskip("transformers")
    flags = {"data": str(utf8_books / "test/174.txt"), "tasks": ["single"], "lengths": [96], "depths": 1}
    words = [word for name, value in flags.items() for word in (f"--{name}", *np.atleast_1d(value))]

    def measure(name, *more):
        assert (
            cli("eval", "recall", SMOLLM, *words, "--samples", 5, "--out", tmp_path / name, *more).status == 0
        )
        records = read_result(tmp_path / name).records
        test = binomtest(round(sum(record["ranked"] for record in records)), 5, 0.25, alternative="greater")
        return records, test.pvalue, sum(record["generated"] for record in records)

    records, p_value, generated = measure("plain")
    assert p_value < 0.001 and generated >= 3
    _, p_value, generated = measure("control", "--remove_needles")
    assert p_value > 0.05 and generated == 0

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM)  # It cuts digits unlike its tokenizer.json.
    tokenizer = tokenizer_from_bytes(SMOLLM, theirs.backend_tokenizer.to_str().encode())
    tokenizer = replace(tokenizer, eos_id=theirs.eos_token_id)
    logits_of = torch.no_grad()(
        lambda tokens, _length: model(torch.tensor([tokens]), logits_to_keep=12).logits[0]
    )
    prompts = list_prompts(tokenizer, **flags)
    assert_records_match_plain_passes(records[:1], prompts, tokenizer, logits_of, per_token=1e-4)


# The report


@pytest.mark.slow
def test_the_report_has_heat_maps_paired_differences_and_effective_lengths(books, tmp_path):
    # This many characters hold all of the shorter prompt, and only the last band of the longer.
    readers = {"careful": solve, "forgetful": solve_recent(2200), "copying": copy_latest}
    flags = {"data": books, "tasks": ["multi_key"], "lengths": [500, 2400], "depths": 4, "samples": 4}
    results = {
        name: run(scripted(read), tmp_path / name / "recall", **flags) for name, read in readers.items()
    }
    forgetful = results["forgetful"].summary["generated"]
    assert [own["2400"] for own in forgetful["depths"].values()][::3] == [0, 100]

    report = compare_runs([tmp_path / name for name in readers])
    [group] = report.to_json()["groups"]
    lengths = {
        each["arm"]: each["tokens"]
        for each in group["effective_lengths"]
        if each["series"].startswith("Generated") and not each["row"]
    }
    assert lengths == {"careful": 2400, "forgetful": 500, "copying": None}
    assert re.search(r"Recall \(beyond the paper\): Generated answer.* ≥ 2,400 +500 +< 500", str(report))

    rows = {row["measure"]: row for row in report.rows if row["arm"] == "forgetful"}
    row = rows["mean-of-1/generated/2400"]
    assert row["low"] < row["change"] == pytest.approx(forgetful["mean"]["2400"] - 100) and row["high"] < 0
    assert rows["mean-of-1/generated/2400/depth/0-25%"]["change"] == -100
    assert sum(row["family"] == "headline" for row in rows.values()) == 2

    galleries = [block for block in report.document.sections[0].blocks if isinstance(block, Gallery)]
    maps = [
        image.description for each in galleries for image in each.images if "by depth" in image.description
    ]
    assert len(maps) == 2 * (3 + 2) and any("forgetful − careful" in title for title in maps)
    report.write(tmp_path / "report.html")


def test_a_baseline_with_another_tokenizer_and_fewer_positions_is_paired_where_it_fits(books, tmp_path):
    tokenizer = tokenizer_from_bytes("other", train_sentencepiece(tiny_documents(), 330))
    flags = {"data": books, "tasks": ["multi_key"], "lengths": [500, 900]}
    run(scripted(copy_latest), tmp_path / "ours/recall", **flags)
    run(scripted(tokenizer=tokenizer, max_length=512), tmp_path / "theirs/recall", **flags)
    report = compare_runs([tmp_path / "ours"], baselines=[tmp_path / "theirs"])
    rows = {row["measure"]: row for row in report.rows if row["baseline"] == "theirs"}
    assert (
        rows["mean-of-1/ranked/500"]["units"] == 5 and rows["mean-of-1/ranked/500"]["baseline_value"] == 100
    )
    beyond = [rows[f"mean-of-1/ranked/{lengths}"]["verdict"] for lengths in ("900", "all/500+900")]
    assert beyond == ["out of range"] * 2


def test_one_checkpoint_is_judged_over_items_under_an_intervention(cli, books, tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    words = "--data", books, "--tasks", "single", "--lengths", 200, "--samples", 2
    for name, more in {"native": (), "removal": ("--intervention", "removal")}.items():
        assert (
            cli("eval", "recall", model.folder, *words, *more, "--out", tmp_path / name / "recall").status
            == 0
        )
    rows = cli("compare", tmp_path / "native", tmp_path / "removal", "--json").json["differences"]
    assert {row["verdict"] for row in rows} <= {"equal", "unclear"}
    assert {(row["over"], row["units"]) for row in rows if row["family"] == "headline"} == {("examples", 10)}
