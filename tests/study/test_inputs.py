"""A study goes by the content of its inputs, keeps held-out text out of training, and copies no secret."""

import importlib
import json
import os
import shutil
import stat
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from support.mock_hub import connected, running_hub
from support.studies import parse_flags, parse_training
from support.tiny_checkpoints import tiny_checkpoint
from support.tiny_data import tiny_dataset, tiny_documents, tiny_tokenizer, write_jsonl
from trapezia.data import overlap
from trapezia.data.dataset import open_dataset
from trapezia.data.prepare import prepare
from trapezia.data.prepare.request import Request
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.files import write_text
from trapezia.runs import RunFolder
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder, update_record, write_record
from trapezia.study.local import run_steps
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import check_prepared_data, open_study
from trapezia.study.steps import Record, find_due_steps, is_up_to_date
from trapezia.train import provenance
from trapezia.train.feed import describe_sampler, open_sampler
from trapezia.train.resolve import resolve_config

BOOKS = tiny_documents(3, seed=5, sentences=(300, 400))
MIXER = """
from torch import nn
class Mine(nn.Module):
    def __init__(self, config):
        super().__init__()
    def forward(self, hidden, state, resets, scan):
        return hidden.tanh(), None
"""


class Bench:
    """A one-arm study in the working directory, whose steps can be played without a process."""

    def __init__(self, cli):
        self.cli, self.folder = cli, StudyFolder(Path("out").absolute())
        write_jsonl(Path("train/a.jsonl"), tiny_documents(40))
        write_text(Path("test/book.txt"), BOOKS[0])
        self.settings = {
            "data": {"sources": ["train"], "tokenizer": str(tiny_tokenizer(".")), "books": "test"},
            **{"data.hold_out": 0, "data.parts": 1, "data.validation_tokens": 500, "arms": {"one": {}}},
        }

    def open(self, settings=None):
        study = load_study("tiny", self.settings | (settings or {}))
        steps = plan_steps(study, self.folder)
        with open_study(study, steps, self.folder):
            return find_due_steps(steps, self.folder)

    def play(self, settings=None):
        """Prepare for real, and leave what the other steps would. Returns the kinds of step that were due."""
        due = self.open(settings)
        for step in due:
            if step.name == "prepare":
                assert self.cli(*step.command, "--workers", 1).status == 0
                check_prepared_data(self.folder)
            else:
                if step.trains:
                    config = parse_training(step)
                    sampler, run = open_sampler(config), RunFolder(Path(config.run_dir))
                    config = resolve_config(config, describe_sampler(sampler))
                    provenance.record_attempt(run, config, describe_sampler(sampler), None, {})
                    write_text(run.metrics, '{"step": 1, "loss": 1}\n')
                write_text(Path(step.output), "{}")
            record = Record("finished", step.key(self.folder), stamps=step.stamps)
            write_record(self.folder.record(step.name), record)
        return [step.name.partition("-")[0] for step in due]


@pytest.fixture
def bench(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return Bench(cli)


@pytest.fixture
def write_mixer(bench, monkeypatch):
    """Each version is imported anew, as by a new command."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    bench.settings |= {"train.model.mixer": "study_mixer:Mine"}

    def write(text):
        Path("study_mixer.py").write_text(text)
        sys.modules.pop("study_mixer", None)
        importlib.invalidate_caches()

    write(MIXER)
    yield write
    sys.modules.pop("study_mixer", None)


def edit_in_place(path):
    """One letter, with the size and the date as they were."""
    before, path = Path(path).stat(), Path(path)
    path.write_bytes(path.read_bytes().replace(b"e", b"a", 3).replace(b"taxt", b"text"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("deleted", [False, True], ids=["with the data", "data deleted"])
def test_edited_text_is_refused_by_name_and_touched_text_is_not(bench, deleted):
    bench.play()
    if deleted:
        shutil.rmtree(bench.folder.data)
    for path in ("train/a.jsonl", "test/book.txt", "tiny.model"):
        os.utime(path, (1, 1))
    assert bench.open() == []
    original = Path("train/a.jsonl").read_bytes()
    edit_in_place("train/a.jsonl")
    for seeds in ([42], [42, 43], [43]):
        with pytest.raises(UserError, match=r"data\.sources train .*a\.jsonl has changed"):
            bench.open({"seeds": seeds})
    Path("train/a.jsonl").write_bytes(original)
    assert bench.play({"seeds": [42, 43]}) == [*["prepare"] * deleted, "train", "pg19", "report"]


def test_text_may_be_deleted_once_it_is_prepared_but_not_come_back_as_other_text(bench):
    bench.play()
    shutil.rmtree("train")
    assert bench.play({"seeds": [42, 43]}) == ["train", "pg19", "report"]
    write_jsonl(Path("train/a.jsonl"), tiny_documents(40, seed=1))
    with pytest.raises(UserError, match="has changed"):
        bench.open()
    shutil.rmtree(bench.folder.data)
    shutil.rmtree(bench.folder.runs)
    assert bench.play() == ["prepare", "train", "pg19", "report"]


def test_text_edited_while_its_preparation_waits_is_refused_before_training(bench):
    step = bench.open()[0]
    edit_in_place("train/a.jsonl")
    assert bench.cli(*step.command, "--workers", 1).status == 0
    with pytest.raises(UserError, match=r"a\.jsonl has changed"):
        check_prepared_data(bench.folder)


def test_a_study_without_digests_does_not_pool_runs_of_two_corpora(bench):
    bench.play()
    stored = json.loads(bench.folder.description.read_text())
    del stored["inputs"]
    bench.folder.description.write_text(json.dumps(stored))
    shutil.rmtree(bench.folder.data)
    edit_in_place("train/a.jsonl")
    with pytest.raises(UserError, match=r"has other tokens than .*seed-42 was trained on"):
        bench.play({"seeds": [42, 43]})
    with pytest.raises(UserError, match="trained on other data"):
        bench.open({"seeds": [42, 43]})


def test_edited_clips_are_refused(bench):
    for name in "ab":
        Path(f"{name}.mp4").write_text(f"the video {name}")
    clips = {"data.clips": ["a.mp4"], "data.held_out_clips": ["b.mp4"], "seeds": [1], "arms": {"one": {}}}
    study = load_study("aperture-onset", clips)
    with open_study(study, steps := plan_steps(study, bench.folder), bench.folder):
        write_text(Path(steps[0].output), "{}")
    edit_in_place("b.mp4")
    with (
        pytest.raises(UserError, match=r"data\.held_out_clips .*b\.mp4 has changed"),
        open_study(study, steps, bench.folder),
    ):
        pass


def test_a_new_seed_does_not_start_from_other_weights(bench):
    bench.settings |= {"train.init_from": str(tiny_checkpoint(Path("start").absolute()).folder)}
    bench.play()
    shutil.rmtree("start")
    tiny_checkpoint(Path("start").absolute(), seed=9)
    assert bench.open() == []
    with pytest.raises(UserError, match=r"init_from .*model\.safetensors has changed"):
        bench.open({"seeds": [42, 43]})


def test_an_edited_mixer_is_refused_unless_the_edit_is_declared_harmless(bench, write_mixer):
    bench.play()
    write_mixer(MIXER.replace("tanh", "relu"))
    for seeds in ([42], [43]):
        with pytest.raises(UserError, match=r"study_mixer has changed.*allow_edited_mixer.*delete .*seed-42"):
            bench.open({"seeds": seeds})
    assert bench.open({"train.allow_edited_mixer": True}) == []
    training, scoring, _ = bench.open({"train.allow_edited_mixer": True, "seeds": [42, 43]})
    assert parse_training(training).allow_edited_mixer
    assert parse_flags(scoring).allow_edited_mixer


def test_training_that_waits_does_not_start_on_an_edited_mixer(bench, write_mixer):
    training = replace(bench.open()[1], needs=[])
    queued = Record(key=training.key(bench.folder), stamps=training.stamps)
    Path("study_mixer.py").write_text(MIXER.replace("tanh", "relu"))
    with pytest.raises(UserError, match=r"study_mixer\.py was edited while the study ran"):
        run_steps([training], bench.folder)
    write_mixer(MIXER.replace("tanh", "relu"))
    assert not is_up_to_date(queued, bench.open()[1], bench.folder)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "now"])
def test_an_evaluation_follows_its_books_whichever_version_recorded_it(bench, version):
    bench.play()
    book = Path("test/book.txt").stat()
    by_time = {"test": fingerprint([f"test/book.txt {book.st_size} {book.st_mtime_ns}"])}
    if (stamps := {"0.1.0": {}, "0.2.0": by_time}.get(version)) is not None:
        update_record(bench.folder.record("pg19-one-seed-42"), stamps=stamps)
        stored = json.loads(bench.folder.description.read_text())
        stored["steps"] = [step | {"stamps": stamps} for step in stored["steps"]]
        bench.folder.description.write_text(json.dumps(stored))
    assert bench.open() == []
    os.utime("test/book.txt", (1, 1))
    assert bench.open() == []
    edit_in_place("test/book.txt")
    bench.open()
    assert bench.play() == ["pg19", "report"]


@pytest.mark.parametrize(
    ("evaluation", "listing"),
    [
        (
            {"command": "eval choice", "data": "items/q.jsonl"},
            '{"video": "../clip.mp4", "question": "?", "candidates": ["a", "b"], "answer": "a"}',
        ),
        ({"command": "eval corpus", "data": "items/q.jsonl"}, '{"video": "../clip.mp4", "caption": "a"}'),
        (
            {"command": "eval tasks", "tasks": "mine", "data": "test", "include_path": "items"},
            "dataset_kwargs:\n  data_files:\n    test: [clip.mp4]\ntask: mine",
        ),
    ],
    ids=["choice", "corpus", "tasks"],
)
def test_a_file_that_an_evaluation_reaches_through_another_counts_too(bench, evaluation, listing):
    write_text(Path("items/q.yaml" if "include_path" in evaluation else "items/q.jsonl"), listing + "\n")
    write_text(Path("clip.mp4"), "the video")
    bench.settings |= {"evaluations": {"own": evaluation}, "data.books": None}
    bench.play()
    edit_in_place("clip.mp4")
    assert bench.play() == ["own", "report"]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({}, "evaluations.pg19"),
        ({"evaluations": {}, "train.probe.data": "test"}, "train.probe.data"),
        ({"evaluations": {"l": {"command": "probe layers", "lambada": "test"}}}, "evaluations.l"),
        ({"evaluations": {"b": {"command": "eval longbench", "data": "test"}}}, "evaluations.b"),
    ],
)
def test_a_copy_of_a_scored_file_among_the_sources_is_refused_at_once(bench, settings, key):
    shutil.copy("test/book.txt", "train/another-name.txt")
    with pytest.raises(UserError, match=rf"{key} is not held out.*book\.txt \(as .*another-name\.txt\)"):
        bench.open(settings)


def test_a_scored_document_in_another_format_is_refused_before_training(bench):
    write_jsonl(Path("train/b.jsonl"), [*tiny_documents(9, seed=2), f"A preface. {BOOKS[0]} The end."])
    bench.settings |= {"data.validation_tokens": 0}
    with pytest.raises(UserError, match=r"evaluations\.pg19 is not held out.*1 of the documents of test"):
        run_steps(bench.open(), bench.folder)
    assert not bench.folder.runs.exists()
    with pytest.raises(UserError, match="not held out"):
        bench.open()
    assert bench.play({"evaluations.pg19.held_out": False}) == ["prepare", "train", "pg19", "report"]


@pytest.mark.parametrize(("split", "is_refused"), [("train", True), ("test", False)])
def test_the_hub_split_that_is_trained_on_is_not_held_out(bench, monkeypatch, split, is_refused):
    rows = {"train": tiny_documents(40), "test": tiny_documents(5, seed=1)}
    files = {f"{name}.jsonl": write_jsonl(Path(name + ".jsonl"), rows[name]).read_bytes() for name in rows}
    settings = {"data.sources": ["lab/web"], "data.books": "lab/web", "evaluations.pg19.split": split}
    with running_hub() as hub, connected(hub, Path("home").absolute(), monkeypatch):
        hub.publish("lab/web", files)
        with pytest.raises(UserError, match="not held out") if is_refused else nullcontext():
            assert bench.play(settings) == ["prepare", "train", "pg19", "report"]


def test_the_validation_split_of_another_set_is_held_out_too(bench):
    sets = [tiny_dataset(name, validation_tokens=tokens) for name, tokens in (("all", 0), ("split", 20_000))]
    bench.settings = {"arms": {"one": {}}}
    scoring = {"evaluations": {"v": {"command": "eval corpus", "data": str(sets[1])}}}
    bench.open(scoring | {"train.data.path": str(sets[1])})
    with pytest.raises(UserError, match=r"evaluations\.v is not held out"):
        bench.open(scoring | {"train.data.path": str(sets[0])})


@pytest.mark.parametrize("bos", [False, True])
def test_documents_are_found_whole_or_in_chunks_and_others_are_not(tmp_path, monkeypatch, bos):
    monkeypatch.setattr(overlap, "BLOCK_TOKENS", 4 * overlap.WINDOW)  # Many documents straddle two blocks.
    inside, outside = (tiny_documents(60, seed, sentences=(3, 80)) for seed in (1, 2))
    chunks = [BOOKS[0][start : start + 5000] for start in range(0, len(BOOKS[0]), 5000)]
    quoted = BOOKS[1][: len(BOOKS[1]) // 3]
    text = write_jsonl(tmp_path / "text.jsonl", [*inside, *chunks, quoted])
    request = Request(Source((str(text),)), str(tiny_tokenizer(tmp_path)), validation_tokens=0, bos=bos)
    prepare(request, tmp_path / "set", workers=1)
    found = overlap.find_documents([*inside, *BOOKS, *outside], open_dataset(tmp_path / "set"))
    assert list(found) == list(range(len(inside) + 1))


def test_deepspeed_settings_reach_the_run_through_a_private_file_alone(bench):
    secret = {"comet": {"enabled": False, "api_key": "made-up-key"}}
    training = bench.open({"train.deepspeed.settings": secret})[1]
    assert parse_training(replace(training, private={})).deepspeed.settings == secret
    holders = [p for p in bench.folder.path.rglob("*") if p.is_file() and b"made-up-key" in p.read_bytes()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in holders] == [0o600]
    assert "made-up-key" not in training.command_line + repr(training)


def test_the_encoding_of_the_sources_reaches_their_preparation(bench):
    Path("train/b.txt").write_text("Zażółć gęślą jaźń.", encoding="cp1250")
    bench.play({"data.encoding": "cp1250"})
    data = open_dataset(bench.folder.data)
    stream = [token for split in ("validation", "train") for token in data.read(split, 0, data.tokens(split))]
    assert "Zażółć gęślą jaźń." in data.tokenizer().decode(stream)
