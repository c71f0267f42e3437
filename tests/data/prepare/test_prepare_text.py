import errno
import json
import os
import random
import shutil
import signal
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from support.prepared import plain_ids, snapshot, stored_documents, stored_ids
from support.tiny_data import tiny_documents, tiny_tokenizer, write_jsonl
from trapezia.cli.data import parse_count
from trapezia.data import digests, readers
from trapezia.data.dataset import open_dataset
from trapezia.data.prepare import prepare, prepare_part, shards
from trapezia.data.prepare import text as text_sets
from trapezia.data.prepare.request import Request
from trapezia.data.prepare.text import TextEncoder
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.lock import lock_folder

EOS = 2
NO_VALIDATION = "--validation_tokens", 0


@pytest.fixture
def corpus(tmp_path, cli, monkeypatch):
    """Six uneven files with blank records, each a shard of several batches."""
    monkeypatch.setattr(text_sets, "MIN_SHARD_BYTES", 1)
    monkeypatch.setattr(text_sets, "BATCH_CHARACTERS", 2000)
    files = [tiny_documents(documents, seed) for seed, documents in enumerate((12, 2, 20, 7, 15, 9))]
    for number, texts in enumerate(files):
        write_jsonl(tmp_path / f"text/{number}.jsonl", [None, *texts[:1], " \n", *texts[1:], ""])
    model, texts = tiny_tokenizer(tmp_path), [text for texts in files for text in texts]

    def prepare(out, *flags, source=tmp_path / "text"):
        return cli("prepare", source, "--tokenizer", model, "--out", tmp_path / out, "--json", *flags)

    return SimpleNamespace(prepare=prepare, model=model, texts=texts, ids=plain_ids(model, texts))


def interrupt_at(monkeypatch, batch, interruption):
    """Call `interruption` when the writer has written so many batches."""
    append, calls = shards._append, iter(range(10**9))

    def counted(file, values):
        append(file, values)
        if next(calls) == 2 * batch:
            interruption()

    monkeypatch.setattr(shards, "_append", counted)


def test_the_tokens_are_the_documents_each_with_eos_and_training_keeps_their_order(corpus, tmp_path):
    result = corpus.prepare("out", "--validation_tokens", 3000).json
    counts = {"documents": 65, "tokens": len(corpus.ids), "media_tokens": 0, "skipped_blank": 18, "shards": 6}
    assert {key: result[key] for key in counts} == counts
    documents = [tuple(plain_ids(corpus.model, [text])) for text in corpus.texts]
    validation, train = (stored_documents(tmp_path / "out", split) for split in ("validation", "train"))
    assert set(validation) < set(documents) and train == [
        each for each in documents if each not in validation
    ]
    dataset = open_dataset(tmp_path / "out")
    read = [dataset.read(split, 0, dataset.tokens(split)) for split in ("validation", "train")]
    assert np.concatenate(read).tolist() == stored_ids(tmp_path / "out")


def test_the_library_takes_relative_paths_and_writes_what_the_command_does(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = Request(Source(("text",)), str(corpus.model))
    assert prepare_part(request, "library", 1, 2) > 0
    assert prepare(request, "library").fingerprint == corpus.prepare("command").json["fingerprint"]
    assert snapshot(tmp_path / "library") == snapshot(tmp_path / "command")
    with pytest.raises(UserError, match="lies inside --out"):
        prepare(request, "text")
    with pytest.raises(UserError, match="no part 2 of 2"):
        prepare_part(request, "other", 2, 2)


def test_a_set_that_is_finished_while_another_process_starts_is_not_touched(corpus, tmp_path, monkeypatch):
    claim_folder = TextEncoder.claim_folder

    def claim_and_be_overtaken(encoder):
        claim_folder(encoder)
        monkeypatch.setattr(TextEncoder, "claim_folder", claim_folder)
        prepare(encoder.request, encoder.out)

    monkeypatch.setattr(TextEncoder, "claim_folder", claim_and_be_overtaken)
    assert "has just finished" in corpus.prepare("out").error
    assert corpus.prepare("out").status == corpus.prepare("clean").status == 0
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_bos_is_added_only_on_request_and_recorded(corpus, tmp_path):
    assert (
        corpus.prepare("with", "--bos", *NO_VALIDATION).json["bos_id"] == 1
        and corpus.prepare("without").json["bos_id"] is None
    )
    assert stored_ids(tmp_path / "with") == plain_ids(corpus.model, corpus.texts, bos=True)


@pytest.mark.parametrize("budget", [None, 1, 4000, 17_000, 10**6])
def test_the_bytes_do_not_depend_on_parts_or_their_order(corpus, tmp_path, budget):
    flags = ["--validation_tokens", 1000, *(["--max_tokens", budget] if budget else [])]
    result = corpus.prepare("whole", *flags, "--workers", 1).json
    validation = stored_documents(tmp_path / "whole", "validation")
    others = [text for text in corpus.texts if tuple(plain_ids(corpus.model, [text])) not in validation]
    kept = plain_ids(corpus.model, others)[:budget]
    assert stored_ids(tmp_path / "whole")[result["validation_tokens"] :] == kept
    assert result["documents"] == len(validation) + kept[:-1].count(EOS) + 1
    for number, parts in enumerate([("1/2", "0/2"), ("2/4",), ("7/9", "1/3", "0/2", "0/2")]):
        for part in parts:
            assert corpus.prepare(f"{number}", *flags, "--part", part).status == 0
        assert not (tmp_path / f"{number}/manifest.json").exists()
        assert corpus.prepare(f"{number}", *flags, "--workers", 3).status == 0
        assert snapshot(tmp_path / f"{number}") == snapshot(tmp_path / "whole")


def test_a_budget_that_ends_with_a_file_counts_nothing_after_it(corpus, tmp_path):
    flags = "--validation_tokens", 0, "--max_tokens", len(plain_ids(corpus.model, corpus.texts[:12]))
    corpus.prepare("parts", "--part", "0/1")
    result = corpus.prepare("parts", *flags).json
    assert (result["documents"], result["skipped_blank"], result["shards"]) == (12, 2, 1)
    corpus.prepare("whole", *flags)
    assert snapshot(tmp_path / "parts") == snapshot(tmp_path / "whole")


def test_a_part_stops_near_its_share(corpus):
    held = corpus.prepare("out", "--validation_tokens", 0, "--max_tokens", 16_000, "--part", "0/2").json[
        "tokens"
    ]
    assert 8000 * 1.05 <= held < 8000 * 1.05 + 2000


def test_processes_give_the_same_bytes_and_pass_on_errors(corpus, tmp_path, monkeypatch):
    corpus.prepare("threads", "--workers", 2)
    monkeypatch.setattr(text_sets, "TOKENS_WORTH_PROCESSES", 0)
    assert corpus.prepare("processes", "--workers", 2).status == 0
    assert snapshot(tmp_path / "processes") == snapshot(tmp_path / "threads")
    (tmp_path / "text/4.jsonl").write_text("{")
    assert "4.jsonl, line 1" in corpus.prepare("broken", "--workers", 2).error


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_signal_saves_and_no_text_is_tokenised_twice(corpus, tmp_path, monkeypatch, cli, name):
    corpus.prepare("clean")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 8, lambda: signal.raise_signal(getattr(signal, name)))
        stopped = corpus.prepare("out")
    assert stopped.status == 75 and name in stopped.err
    assert "is not finished" in cli("verify", tmp_path / "out").error
    saved, encode, made = (
        sum(path.stat().st_size for path in tmp_path.glob("out/*.bin")) // 2,
        TextEncoder.encode_batch,
        [],
    )
    monkeypatch.setattr(
        TextEncoder, "encode_batch", lambda *arguments: made.append(encode(*arguments)) or made[-1]
    )
    assert corpus.prepare("out").status == 0 and snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")
    assert saved > 0 and saved + sum(len(ids) for ids, _ in made) == len(corpus.ids)


def test_the_deadline_stops_it(corpus, monkeypatch):
    monkeypatch.setenv("TRAPEZIA_DEADLINE", "1")
    assert corpus.prepare("out").status == corpus.prepare("out", "--part", "0/2").status == 75


@pytest.mark.parametrize("seed", range(4))
def test_interruptions_between_any_two_writes_leave_the_same_bytes(corpus, tmp_path, monkeypatch, seed):
    def press_ctrl_c():
        raise KeyboardInterrupt

    draw = random.Random(seed)
    flags = ["--max_tokens", 20_000] if seed % 2 else []
    corpus.prepare("clean", *flags)
    statuses = []
    while 0 not in statuses:
        with monkeypatch.context() as patch:
            interrupt_at(patch, draw.randint(1, 6), press_ctrl_c)
            statuses.append(corpus.prepare("out", *flags).status)
    assert statuses.count(130) == len(statuses) - 1 > 2
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_unfinished_shards_that_were_damaged_are_made_again(corpus, tmp_path):
    corpus.prepare("out", "--max_tokens", 10_000, "--part", "0/1")
    os.truncate(tmp_path / "out/tokens-00000.bin", 10)
    unfinished = tmp_path / "out/tokens-00002.bin"
    unfinished.write_bytes(b"\7\0" + unfinished.read_bytes()[2:])
    assert "tokens-00002.bin was altered" in corpus.prepare("out", *NO_VALIDATION).err
    assert stored_ids(tmp_path / "out") == corpus.ids


def test_a_source_or_setting_that_changed_under_a_restart_is_named_and_refused(corpus, tmp_path):
    corpus.prepare("out", "--part", "0/2")
    assert "--bos was False, and is now True" in corpus.prepare("out", "--bos").error
    write_jsonl(tmp_path / "text/2.jsonl", ["other text"])
    assert "2.jsonl has changed" in corpus.prepare("out").error


@pytest.mark.parametrize("flags", [(), ("--part", "0/2")])
def test_a_source_is_known_by_its_content_and_not_by_its_size_or_date(corpus, tmp_path, flags):
    corpus.prepare("out", *flags)
    path = tmp_path / "text/2.jsonl"
    content, status = path.read_bytes(), path.stat()
    path.write_bytes(content.replace(b"heron", b"raven"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert f"{path} has changed" in corpus.prepare("out").error
    path.write_bytes(content)
    outcome = corpus.prepare("out")
    assert outcome.status == corpus.prepare("clean").status == 0 and "warning" not in outcome.err
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_a_deleted_source_does_not_hide_a_change_in_another(corpus, tmp_path, cli):
    sources = [tmp_path / f"text/{number}.jsonl" for number in (0, 2)]
    words = "prepare", *sources, "--tokenizer", corpus.model, "--out", tmp_path / "out"
    cli(*words)
    sources[0].unlink()
    assert cli(*words).status == 0
    sources[1].write_text(sources[1].read_text().replace("heron", "raven"))
    assert "2.jsonl has changed" in cli(*words).error


def test_an_unfinished_set_without_digests_continues(corpus, tmp_path):
    corpus.prepare("out", "--part", "0/2")
    for path in tmp_path.glob("out/unfinished/*/progress.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"guesses": {}}))
        path.with_name("sources.json").unlink()
    shutil.copytree(tmp_path / "out", tmp_path / "other")
    assert corpus.prepare("out").status == corpus.prepare("clean").status == 0
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")
    os.utime(tmp_path / "text/2.jsonl", ns=(0, 0))
    assert "2.jsonl has changed" in corpus.prepare("other").error


def test_a_join_that_is_interrupted_at_any_renaming_gives_the_same_bytes(corpus, tmp_path, monkeypatch):
    flags, replace = ("--validation_tokens", 3000), os.replace
    corpus.prepare("clean", *flags)
    corpus.prepare("out", *flags, "--part", "0/1")
    monkeypatch.setattr(digests, "READING_THREADS", 1)
    refusals, seen = [], set()

    def fail_once(draft, path):
        if path not in seen:
            seen.add(path)
            raise KeyboardInterrupt
        replace(draft, path)

    monkeypatch.setattr(Path, "replace", fail_once)
    while (status := corpus.prepare("out", *flags).status) == 130:
        if (tmp_path / "out/unfinished/join.json").exists() and not refusals:
            refusals.append(corpus.prepare("out").error)
    assert status == 0 and len(seen) > 25 and "partly joined, and --validation_tokens was 3000" in refusals[0]
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_a_complete_shard_that_was_damaged_is_not_joined(corpus, tmp_path):
    corpus.prepare("out", "--part", "0/1")
    shard = tmp_path / "out/tokens-00003.bin"
    shard.write_bytes(b"\7\0" + shard.read_bytes()[2:])
    assert "tokens-00003.bin was altered" in corpus.prepare("out").error
    shard.unlink()
    assert corpus.prepare("out", *NO_VALIDATION).status == 0 and stored_ids(tmp_path / "out") == corpus.ids


def test_a_finished_set_is_left_alone(corpus, tmp_path):
    first, before = corpus.prepare("out").json, snapshot(tmp_path / "out")
    assert corpus.prepare("out").json == first and corpus.prepare("out", "--part", "0/2").status == 0
    assert "--max_tokens was None, and is now 5" in corpus.prepare("out", "--max_tokens", 5).error
    write_jsonl(tmp_path / "text/9.jsonl", ["more"])
    assert "9.jsonl is new" in corpus.prepare("out").error
    shutil.rmtree(tmp_path / "text")
    assert corpus.prepare("out").json == first and snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("cure", ["skip", "mend"])
def test_a_broken_line_stops_the_work_which_goes_on_once_it_is_skipped_or_mended(corpus, tmp_path, cure):
    path = tmp_path / "text/3.jsonl"
    sound = path.read_text()
    path.write_text(sound + '{"text": oops}\n{"body": "x"}\n')
    assert f"{path}, line 11: it is not valid JSON" in corpus.prepare("out").error
    if cure == "mend":
        path.write_text(sound)
    result = corpus.prepare("out", *NO_VALIDATION, *(["--skip_bad"] if cure == "skip" else [])).json
    assert (
        result["skipped_bad"] == (2 if cure == "skip" else 0) and stored_ids(tmp_path / "out") == corpus.ids
    )


def test_a_wrong_column_can_be_put_right_in_the_same_folder(corpus, tmp_path):
    assert "no column 'body' (columns found: 'text'" in corpus.prepare("out", "--text_field", "body").error
    assert "holds no text" in corpus.prepare("out", "--text_field", "body", "--skip_bad").error
    assert corpus.prepare("out", *NO_VALIDATION).json["skipped_bad"] == 0
    assert stored_ids(tmp_path / "out") == corpus.ids


def test_a_broken_line_past_the_budget_does_not_matter(corpus, tmp_path):
    with (tmp_path / "text/0.jsonl").open("a") as file:
        file.write("{\n")
    budget = len(plain_ids(corpus.model, corpus.texts[:12]))
    assert corpus.prepare("out", "--validation_tokens", 0, "--max_tokens", budget).json["tokens"] == budget
    assert "line 16" in corpus.prepare("more", "--validation_tokens", 0, "--max_tokens", budget + 1).error


def test_the_join_refuses_while_a_part_is_at_work(corpus, tmp_path):
    corpus.prepare("out", "--part", "0/1")
    with lock_folder(tmp_path / "out/unfinished/00005"):
        assert "is in use" in corpus.prepare("out", "--max_tokens", 100).error
    assert (tmp_path / "out/tokens-00005.bin").exists()


def test_free_space_is_checked_first(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3.4 * len(corpus.ids)))
    assert "MB free" in corpus.prepare("out", "--part", "0/4").error
    assert "MB free" in corpus.prepare("out").error and not list(tmp_path.glob("out/*.bin"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4.6 * len(corpus.ids)))
    assert corpus.prepare("out").status == 0


def test_dots_in_names_do_not_make_the_estimate_read_every_file(corpus, tmp_path, monkeypatch):
    for author, text in zip(("austen", "bronte", "carroll"), corpus.texts, strict=False):
        (tmp_path / f"works.{author}.txt").write_text(text, encoding="utf-8")
    sampled = []
    monkeypatch.setattr(text_sets, "estimate_tokens_per_byte", lambda file, *_: sampled.append(file) or 0.3)
    assert corpus.prepare("out", source=tmp_path / "works.*").json["documents"] == 3 and len(sampled) == 1


def test_a_disk_that_fills_is_reported_and_the_work_continues(corpus, tmp_path, monkeypatch):
    def fill_disk():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        interrupt_at(patch, 9, fill_disk)
        assert "tokens-00002.bin: No space left" in corpus.prepare("out").error
    assert corpus.prepare("out", *NO_VALIDATION).status == 0 and stored_ids(tmp_path / "out") == corpus.ids


def test_validation_never_takes_all_the_text(corpus, tmp_path):
    assert "leaves none for training" in corpus.prepare("out", "--validation_tokens", "10M").error
    result = corpus.prepare("out", "--validation_tokens", len(corpus.ids) - 1).json
    assert 0 < result["train_tokens"] < 1000


@pytest.mark.parametrize("kind", ["ours", "space first", "byte level"])
def test_a_long_document_gives_the_tokens_that_it_would_whole(
    corpus, tmp_path, monkeypatch, cli, shared, kind
):
    monkeypatch.setattr(readers, "WHOLE_CHARACTERS", 5000)
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 300)
    text = (shared / "data/books/test/174.txt").read_text()[:40_000]
    if kind == "byte level":
        model, plain = tmp_path / "tokenizer.json", tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
        plain.train_from_iterator([text], 600, show_progress=False, special_tokens=["<s>", "</s>"])
        plain.save(str(model))
        whole = [0, *plain.encode(text).ids, 1]
    else:
        model = corpus.model if kind == "ours" else shared / "golden/protocol/tokenizer.model"
        whole = plain_ids(model, [text], bos=True)
    (tmp_path / "a.txt").write_text(text)
    words = (
        "prepare",
        tmp_path / "a.txt",
        write_jsonl(tmp_path / "b.jsonl", [text]),
        "--tokenizer",
        model,
        "--bos",
        *NO_VALIDATION,
    )
    result = cli(*words, "--out", tmp_path / "out", "--json").json
    assert stored_ids(tmp_path / "out") == whole * 2
    assert result["documents"] == 2
    cut = cli(*words, "--out", tmp_path / "cut", "--max_tokens", 1000, "--json").json
    assert (cut["documents"], cut["train_tokens"]) == (2, 1000)


def test_the_users_own_files_are_never_overwritten_or_read_back(corpus, tmp_path):
    assert "lies inside --out" in corpus.prepare("text").error
    assert "which is a file" in corpus.prepare("tiny.model").error
    for name in "tokenizer.model", "tokens-00000.bin", "sources.json":
        (tmp_path / f"has {name}").mkdir()
        (tmp_path / f"has {name}" / name).write_text("mine")
        assert "would be overwritten" in corpus.prepare(f"has {name}").error
    corpus.prepare("text/prepared", "--part", "0/2")
    first, second = (corpus.prepare("text/prepared", *NO_VALIDATION).json for _ in range(2))
    assert first == second
    assert stored_ids(tmp_path / "text/prepared") == corpus.ids


@pytest.mark.parametrize(
    "flags",
    [
        ("--part", "2/2"),
        ("--part", "1"),
        ("--workers", 0),
        ("--max_tokens", 0),
        ("--validation_tokens", "1.5"),
    ],
)
def test_impossible_flags_are_refused_by_name(corpus, flags):
    assert flags[0].lstrip("-") in corpus.prepare("out", *flags).error


def test_counts_are_read_as_people_write_them():
    spellings = "1500000", "1_500_000", "1,500,000", "1.5M", "1.5e6", "0.0015B"
    assert {parse_count({"tokens": text}, "tokens") for text in spellings} == {1_500_000}


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_token_files_are_adopted_where_they_lie(corpus, tmp_path, cli, dtype):
    cut = corpus.ids.index(EOS, 9000) + 1
    for name, ids in ("a.bin", corpus.ids[:cut]), ("b.bin", corpus.ids[cut:]):
        np.array(ids, dtype).tofile(tmp_path / name)
    flags = "--validation_tokens", 1000, "--max_tokens", 12_000
    adopted = corpus.prepare("adopted", *flags, "--adopt", dtype, source=tmp_path / "*.bin").json
    made = corpus.prepare("made", *flags).json
    assert all(adopted[key] == made[key] for key in ("documents", "tokens", "validation_tokens"))
    first, second = (open_dataset(tmp_path / name).read("train", 0, 12_000) for name in ("adopted", "made"))
    assert np.array_equal(first, second)
    assert [path.name for path in tmp_path.glob("adopted/*.bin")] == ["validation-tokens.bin"]
    assert json.loads((tmp_path / "adopted/manifest.json").read_text())["shards"][2]["path"] == str(
        tmp_path / "b.bin"
    )
    np.array(corpus.ids[cut:][::-1], dtype).tofile(tmp_path / "b.bin")
    assert "b.bin has been altered" in cli("verify", tmp_path / "adopted").error


def test_an_adopted_validation_file_stays_the_split_and_its_copies_leave_training(corpus, tmp_path):
    held, rest = plain_ids(corpus.model, corpus.texts[3:6]), corpus.texts[:3] + corpus.texts[6:]
    for name, ids in ("val.bin", held), ("z.bin", corpus.ids):
        np.array(ids, "<u2").tofile(tmp_path / name)
    flags = "--adopt", "uint16", "--validation_tokens", len(held)
    result = corpus.prepare("out", *flags, source=tmp_path / "*.bin").json
    assert (result["validation_tokens"], result["validation_duplicates"], result["documents"]) == (
        len(held),
        3,
        65,
    )
    dataset = open_dataset(tmp_path / "out")
    assert dataset.read("validation", 0, len(held)).tolist() == held
    assert dataset.read("train", 0, dataset.tokens("train")).tolist() == plain_ids(corpus.model, rest)
    assert np.fromfile(tmp_path / "z.bin", "<u2").tolist() == corpus.ids


def test_a_type_too_narrow_for_the_vocabulary_is_refused(tmp_path, cli):
    words = {f"w{number}": number for number in range(1 << 16)} | {"</s>": 1 << 16}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(
        str(model := tmp_path / "tokenizer.json")
    )
    np.arange(60_000, 70_000).astype("<u2").tofile(ids := tmp_path / "ids.bin")
    outcome = cli("prepare", ids, "--adopt", "uint16", "--tokenizer", model, "--out", tmp_path / "out")
    assert "has 65,537 ids, and uint16 cannot hold" in outcome.error


def after(header):
    return lambda ids, file: file.write(header + ids.tobytes())


@pytest.mark.parametrize(
    ("write", "flags", "message"),
    [
        (lambda ids, file: ids.astype("<u4").tofile(file), ["--adopt", "uint16"], "holds uint32"),
        (lambda ids, file: ids.tofile(file), ["--adopt", "uint32"], "holds the id"),
        (lambda ids, file: file.write(ids.tobytes()[:-1]), ["--adopt", "uint16"], "truncated"),
        (lambda ids, file: np.save(file, ids), ["--adopt", "uint16"], ".npy header"),
        (lambda ids, file: ids.astype("<i8").tofile(file), ["--adopt", "uint16"], "holds 64-bit ids"),
        (lambda ids, file: ids.astype("<i8").tofile(file), ["--adopt", "uint32"], "holds 64-bit ids"),
        (after(b"LITPKDS" + struct.pack("<QBQ", 1, 8, 5000)), ["--adopt", "uint16"], "LitGPT header"),
        (
            after(struct.pack("<3i", 20240520, 1, 5000).ljust(1024, b"\0")),
            ["--adopt", "uint16"],
            "llm.c header",
        ),
        (after(struct.pack("<I", 5000)), ["--adopt", "uint16"], "seems to have a header"),
        (after(struct.pack("<QQ", 1, 2)), ["--adopt", "uint16"], "seems to have a header"),
        (lambda ids, file: ids.tofile(file), [], "add --adopt"),
    ],
)
def test_token_files_of_another_kind_are_refused(corpus, tmp_path, write, flags, message):
    with (tmp_path / "ids.bin").open("wb") as file:
        write(np.array(corpus.ids[:5000], "<u2"), file)
    assert message in corpus.prepare("out", *flags, source=tmp_path / "ids.bin").error
