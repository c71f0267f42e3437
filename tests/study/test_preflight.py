"""Opening a study's folder, and what `status` reads from it."""

import json
import math
import shlex
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.tiny_data import tiny_dataset, tiny_documents, write_jsonl
from trapezia import console
from trapezia.data.dataset import open_dataset
from trapezia.errors import UserError
from trapezia.files import write_text
from trapezia.runs import RunFolder
from trapezia.stopping import Stopped
from trapezia.study.config import StudyData, load_study, parse_assignments
from trapezia.study.demo import compute_unigram_perplexity
from trapezia.study.folder import StudyFolder, progress_path, write_record
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import open_study
from trapezia.study.runs import list_runs
from trapezia.study.sample import LONG_CHARACTERS, sample_text
from trapezia.study.steps import Record, find_due_steps
from trapezia.train import provenance
from trapezia.train.feed import describe_sampler, open_data, open_sampler
from trapezia.train.resolve import resolve_config


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return tiny_dataset(tmp_path_factory.mktemp("set"))


@pytest.fixture
def folder(tmp_path):
    return StudyFolder(tmp_path / "out")


def open_tiny(folder, settings, **options):
    study = load_study("tiny", {"data.hold_out": 0, "data.sources": [], "evaluations": {}, **settings})
    with open_study(study, plan_steps(study, folder, **options), folder):
        return study


def pretend_trained(folder, study, steps, suffix=""):
    """The first run as training leaves it after so many steps of two seconds."""
    run = list_runs(study)[0]
    target, sampler = RunFolder(folder.runs / f"{run.relative_path}{suffix}"), open_sampler(run.config)
    config = resolve_config(run.config, describe_sampler(sampler))
    provenance.record_attempt(
        target, config, describe_sampler(sampler), None, {"from_step": 0, "ranks": 16, "device": "H100"}
    )
    records = [
        {"step": step, "loss": 9 - step / 10, "seconds": 60 if step == 1 else 2, "tokens_per_second": 256}
        for step in range(1, steps + 1)
    ]
    write_text(target.metrics, "".join(json.dumps({**r, "memory_bytes": 2**30}) + "\n" for r in records))
    return target


def documents(lines):
    return [json.loads(line)["text"] for line in lines.splitlines()]


def test_the_standard_library_gives_long_held_out_files_that_training_never_sees():
    train, held_out = map(documents, sample_text(StudyData(("python-stdlib",), hold_out=12)))
    assert len(held_out) == 12 and min(map(len, held_out)) >= LONG_CHARACTERS
    assert not set(train) & set(held_out) and sum(map(len, train)) > 4_000_000


@pytest.mark.parametrize("joined", [False, True], ids=["short documents", "one document"])
def test_text_without_many_long_documents_is_cut_into_them(tmp_path, joined):
    texts = tiny_documents(200)
    source = write_jsonl(tmp_path / "text.jsonl", ["\n\n".join(texts)] if joined else texts)
    train, held_out = map(documents, sample_text(StudyData((str(source),), hold_out=2)))
    assert [len(text) for text in held_out] == [LONG_CHARACTERS] * 2
    assert sum(map(len, train + held_out)) == len("\n\n".join(texts))
    assert not any(text in "".join(train) for text in held_out)


def test_the_demo_refuses_missing_or_scant_text_and_writes_nothing_else(cli, tmp_path):
    out = tmp_path / "out"
    assert "absent" in cli("demo", "--out", out, "--text", tmp_path / "absent").error
    (tmp_path / "note.txt").write_text("Too little.")
    assert "has 11 characters" in cli("demo", "--out", out, "--text", tmp_path / "note.txt").error
    assert not list(out.glob("*"))


def test_unigram_perplexity_follows_its_definition(dataset):
    data = open_dataset(dataset)
    train, validation = (
        data.read(split, 0, data.tokens(split)).tolist() for split in ("train", "validation")
    )
    counts = Counter(train)
    nll = sum(math.log((len(train) + data.vocab_size) / (counts[token] + 1)) for token in validation[1:501])
    assert compute_unigram_perplexity(data, 500) == pytest.approx(math.exp(nll / 500))


def test_a_folder_with_other_things_in_the_way_is_refused(folder, dataset):
    write_text(folder.report, "mine")
    with pytest.raises(UserError, match=r"is not a study.*report\.html"):
        open_tiny(folder, {"train.data.path": dataset})
    assert folder.report.read_text() == "mine"


def test_a_changed_recipe_or_data_set_is_refused_before_anything_is_queued(folder, dataset, tmp_path):
    pretend_trained(folder, open_tiny(folder, {"train.data.path": dataset}), 3)
    open_tiny(folder, {"train.data.path": dataset, "train.batch.micro": 1})
    with pytest.raises(UserError, match=r"optimizer\.lr is 0\.01 there and 0\.5 here\. Undo the change"):
        open_tiny(folder, {"train.data.path": dataset, "train.optimizer.lr": 0.5})
    with pytest.raises(UserError, match="trained on other data"):
        open_tiny(folder, {"train.data.path": tiny_dataset(tmp_path, seed=1)})


def test_the_refusal_of_a_changed_preset_says_what_to_pass(folder):
    """Version 0.1.0 began `tracking-quick` with this recipe."""
    first = {
        "train.optimizer.lr": 2e-3,
        "train.optimizer.betas": [0.9, 0.99],
        "train.task.initial_decay": 0.01,
    }

    def open_quick(settings):
        study = load_study(
            "tracking-quick", {"arms": {"rotary": {}}, "seeds": [42], "stack": False, **settings}
        )
        with open_study(study, steps := plan_steps(study, folder), folder):
            return steps

    for training in (step.action for step in open_quick(first) if step.trains):
        feed = open_data(training.config)
        provenance.record_attempt(training.run, resolve_config(training.config, feed), feed, None, {})
        write_text(training.run.metrics, '{"step": 1, "loss": 1}\n')
    with pytest.raises(UserError, match="holds a different run") as refusal:
        open_quick({})
    words = shlex.split(refusal.value.hint.partition("--set ")[2])
    assert parse_assignments(words).keys() == first.keys()
    open_quick(parse_assignments(words))


def test_data_settings_may_change_only_until_something_is_made_from_them(folder, tmp_path):
    source = {"data.sources": str(write_jsonl(tmp_path / "text.jsonl", ["text"]))}
    open_tiny(folder, source | {"data.vocab_size": 300})
    open_tiny(folder, source | {"data.vocab_size": 400})
    folder.tokenizer.touch()
    open_tiny(folder, source | {"data.vocab_size": 400, "data.parts": 5})
    with pytest.raises(UserError, match=r"data\.vocab_size is 400 there and 500 here"):
        open_tiny(folder, source | {"data.vocab_size": 500})


@pytest.mark.parametrize("key", ["evaluations.long.data", "train.probe.data", "train.data.path"])
def test_a_mistyped_path_shows_before_training(folder, dataset, tmp_path, key):
    settings = {
        "train.data.path": dataset,
        "evaluations.long": {"command": "eval pg19", "data": str(dataset)},
    }
    with pytest.raises(UserError, match="mistyped"):
        open_tiny(folder, settings | {key: str(tmp_path / "mistyped")})


@pytest.mark.parametrize(
    ("command", "flag"), [("eval pg19", "intervention"), ("probe perplexity", "conditions")]
)
def test_a_missing_intervention_file_shows_before_training(folder, dataset, tmp_path, command, flag):
    edits = tmp_path / "edits.py"
    evaluation = {"command": command, "data": str(dataset), flag: f"{edits}:halve,layers=0:1"}
    settings = {"train.data.path": dataset, "evaluations.edited": evaluation}
    with pytest.raises(UserError, match=r"there is no file .*edits\.py"):
        open_tiny(folder, settings)
    edits.touch()
    open_tiny(folder, settings)


def test_an_evaluation_is_due_again_once_a_file_that_it_reads_is_edited(dataset, tmp_path):
    books, own = tmp_path / "books", tmp_path / "own.py"
    folder = StudyFolder(books / "out")  # What the study itself writes is no edit.
    write_text(books / "a.txt", "A book.")
    write_text(own, "def still(phase): ...")
    evaluations = {
        "plain": {"command": "eval pg19", "data": [str(books)]},
        "glob": {"command": "eval corpus", "data": [f"{books}/a.*"]},
        "own": {"command": "eval pg19", "intervention": f"{own}:still,layers=0"},
    }
    settings = {"data.hold_out": 0, "data.sources": [], "train.data.path": dataset, "arms": {"one": {}}}
    study = load_study("tiny", settings | {"evaluations": evaluations})

    def run():
        due = find_due_steps(plan_steps(study, folder), folder)
        for step in due:
            write_text(Path(step.output), "")
            write_record(folder.record(step.name), Record("finished", step.key(folder), stamps=step.stamps))
        return [step.name.partition("-")[0] for step in due]

    assert run() == ["train", "plain", "glob", "own", "report"]
    write_text(books / ".DS_Store", "")
    (books / "loop").symlink_to(books)
    assert run() == []
    write_text(books / "more" / "b.txt", "Another.")
    assert run() == ["plain", "report"]
    write_text(books / "a.txt", "A longer book.")
    assert run() == ["plain", "glob", "report"]
    write_text(own, "def still(phase): return phase")
    assert run() == ["own", "report"]
    own.unlink()
    shutil.rmtree(books / "more")
    (books / "a.txt").unlink()
    assert run() == []


def test_status_shows_progress_loss_and_time_left(cli, folder, dataset, monkeypatch):
    settings = {
        "train.data.path": dataset,
        "evaluations.long": {"command": "eval pg19", "data": str(dataset)},
    }
    pretend_trained(folder, open_tiny(folder, settings), 10)
    elsewhere = {"host": "another machine"}
    for name in ("train-non-rotary-seed-42", "long-rotary-seed-42"):
        write_record(folder.record(name), Record("running", log=f"{name}.log", process=elsewhere))
    monkeypatch.setenv(console.PROGRESS_VARIABLE, str(progress_path(folder.record("long-rotary-seed-42"))))
    with monkeypatch.context() as patch, suppress(Stopped):
        patch.setattr(console, "time", SimpleNamespace(monotonic=lambda: now))
        now = 0
        with console.progress("pg19", 4000) as progress:
            now = 600
            progress.advance(1200)
            raise Stopped

    steps = {step["name"]: step for step in cli("status", folder.path, "--json").json["steps"]}
    figures = "state", "done", "total", "loss", "seconds_left"
    assert [steps["train-non-rotary-seed-42"][key] for key in figures] == ["running", 10, 40, 8.0, 60]
    assert [steps["long-rotary-seed-42"][key] for key in figures] == ["running", 1200, 4000, None, 1400]
    assert "10/40" in cli("status", folder.path.rename(folder.path.with_name("copy"))).out
    assert "holds no study" in cli("status", dataset).error


def test_the_smoke_test_projects_the_steps_and_every_pause(cli, folder, dataset):
    settings = {"train.data.path": dataset, "train.steps": 9000, "seeds": [1, 2]}
    settings |= {"train.validation": {"every": 1000, "tokens": 2048}, "train.checkpoint.every": 4500}
    settings |= {"train.checkpoint.every_minutes": 60}
    open_tiny(folder, settings)
    study = open_tiny(folder, settings, smoke_only=True)
    run = pretend_trained(folder.smoke, study, 50, f"-{list_runs(study)[0].digest}")
    provenance.FINISHED.write(run.finished, {"pause_seconds": {"validation": 25, "save": 150}})

    status = cli("status", folder.path, "--json").json
    # A seed validates 9 times on 4 steps' tokens. Each half takes 2.5 hours, and so has three saves.
    seconds = 9000 * 2 + 9 * 4 * 25 + 6 * 150
    assert [each["device_hours"] for each in status["smoke"]] == [2 * seconds * 16 / 3600]
    assert status["smoke"][0]["tokens_per_second"] == pytest.approx(9000 * 512 / seconds)
    assert status["steps"][-1]["name"] == "report"
    assert "176.00 GPU-hours" in cli("status", folder.path).out

    open_tiny(folder, settings | {"train.batch.micro": 1}, smoke_only=True)
    assert cli("status", folder.path, "--json").json["smoke"] == []
