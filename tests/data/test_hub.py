import gzip
import io
import json
import random
import signal
from itertools import pairwise
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from support.mock_hub import connected, running_hub
from support.prepared import plain_ids, snapshot, stored_ids
from support.tiny_data import tiny_documents, tiny_tokenizer
from trapezia.data import hub as hub_module
from trapezia.data.prepare import text as text_sets
from trapezia.data.sources import Source, is_staged, read_documents, stage
from trapezia.data.tokenizer import is_tokenizer_staged, load_tokenizer
from trapezia.errors import UserError

CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/*}, {split: test, path: held/*}]
- config_name: sample-350BT
  data_files: [{split: train, path: sample/*}]
---
"""
FILES = [tiny_documents(10, seed) for seed in range(6)]
TEXTS = [text for texts in FILES for text in texts]


def parquet(texts):
    out = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(len(texts)), "text": texts}), out, row_group_size=4
    )
    return out.getvalue()


WEB = {
    "README.md": CARD,
    **{f"data/{number}.parquet": parquet(texts) for number, texts in enumerate(FILES)},
    "held/test.parquet": parquet(["held out"]),
    "sample/sample.parquet": parquet(["a sample", "of two"]),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(text_sets, "MIN_SHARD_BYTES", 1)
    monkeypatch.chdir(tmp_path)
    with running_hub() as server, connected(server, tmp_path / "home", monkeypatch):
        server.publish("mock/web", WEB)
        server.publish("mock/model", {"tokenizer.model": tiny_tokenizer(tmp_path).read_bytes()})
        yield server


@pytest.fixture
def prepare(cli):
    return lambda out, *flags: cli(
        "prepare",
        "mock/web",
        "--tokenizer",
        "mock/model",
        "--out",
        out,
        "--json",
        "--validation_tokens=0",
        *flags,
    )


def texts_of(*locations, **options):
    return [document.text for document in read_documents(Source(locations, **options))]


def test_subsets_splits_and_revisions_are_those_of_datasets(hub):
    import datasets

    old = hub.publish("mock/web", WEB)
    streamed = datasets.load_dataset("mock/web", split="train", revision=old, streaming=True)
    assert texts_of("mock/web") == [row["text"] for row in streamed] == TEXTS
    assert texts_of("mock/web", subset="sample-350BT") == ["a sample", "of two"]
    hub.publish("mock/web", WEB | {"held/test.parquet": parquet(["newer"])})
    assert texts_of("hf://datasets/mock/web", split="test") == ["newer"]
    assert texts_of("mock/web", split="test", revision=old) == ["held out"]


def test_a_data_set_with_no_card_and_the_preset(hub):
    hub.publish("mock/bare", {"test.jsonl.gz": gzip.compress(json.dumps({"content": "code"}).encode())})
    assert texts_of("mock/bare", text_field="content") == ["code"]
    hub.publish("HuggingFaceFW/fineweb-edu", WEB, "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9")
    hub.publish("HuggingFaceFW/fineweb-edu", {"train.jsonl": b"{}"})
    assert texts_of("fineweb-edu") == ["a sample", "of two"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mock/absent", {}, "is not a local path, and the hub has none"),
        ("mock/gated", {}, "gated. Ask for access at https://huggingface.co/datasets/mock/gated"),
        ("mock/web", {"revision": "v9"}, "no such revision"),
        ("mock/web", {"split": "dev"}, "no split 'dev'.*train, test"),
        ("mock/web", {"subset": "all"}, "'all' not found.*sample-350BT"),
    ],
)
def test_what_the_hub_refuses_is_explained(hub, name, options, message):
    hub.gated.add("mock/gated")
    with pytest.raises(UserError, match=message):
        texts_of(name, **options)


def test_a_gated_or_missing_tokenizer_says_how_to_get_access(hub):
    hub.gated.add("meta-llama/Llama-3.1-8B")
    for name in "meta-llama/Llama-3.1-8B", "mock/absent":
        with pytest.raises(
            UserError, match=f"for access at https://huggingface.co/{name}, then run `hf auth login`"
        ):
            load_tokenizer(name)
    with pytest.raises(UserError, match=r"no tokenizer\.json or tokenizer\.model for mock/web"):
        load_tokenizer("mock/web")


def test_rate_limits_and_cut_connections_change_no_byte(hub, prepare, tmp_path, monkeypatch):
    result = prepare("clean").json
    assert stored_ids(tmp_path / "clean") == plain_ids(tmp_path / "tiny.model", TEXTS)
    assert result["revisions"] == {"mock/web": hub.publish("mock/web", WEB)}
    assert not list(tmp_path.glob("home/**/*.parquet"))
    monkeypatch.setattr(hub_module, "REQUEST_BYTES", 1000)
    draw, listing = random.Random(0), iter(["429", "cut", None, "503", None, "drop"])

    def trouble(method, path):
        if path.endswith(".parquet"):
            return draw.choice(["429", "503", "cut", "cut", "drop", None, None])
        return next(listing, None) if path.startswith("/api/") else None

    hub.trouble = trouble
    outcome = prepare("troubled", "--skip_bad")
    assert outcome.status == 0 and "HTTP 429. Trying again" in outcome.err
    assert {fault for _, _, fault in hub.log} == {"429", "503", "cut", "drop", None}
    assert snapshot(tmp_path / "troubled") == snapshot(tmp_path / "clean")


def test_an_outage_is_no_bad_record_and_the_restart_keeps_its_commit(hub, prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "ATTEMPTS", 3)
    hub.trouble = lambda method, path: "429" if path.endswith("/3.parquet") else None
    assert "3.parquet in 3 attempts (HTTP 429)" in prepare("out", "--skip_bad").error
    hub.trouble = lambda method, path: None
    hub.publish("mock/web", WEB | {"data/5.parquet": parquet(["changed"])})
    assert prepare("out", "--skip_bad").json["skipped_bad"] == 0
    assert stored_ids(tmp_path / "out") == plain_ids(tmp_path / "tiny.model", TEXTS)


def test_a_signal_is_heeded_while_waiting_for_the_hub(hub, prepare, monkeypatch):
    monkeypatch.setattr(hub_module, "FIRST_WAIT_SECONDS", 1000)
    monkeypatch.setattr(hub_module.console, "warn", lambda message: signal.raise_signal(signal.SIGUSR1))
    hub.trouble = lambda method, path: "429" if path.endswith("/3.parquet") else None
    assert prepare("out", "--skip_bad").status == 75


def test_waits_double_and_honour_the_hubs_request(monkeypatch):
    clock, calls = SimpleNamespace(now=0.0), []
    clock.monotonic, clock.sleep = (
        lambda: clock.now,
        lambda seconds: setattr(clock, "now", clock.now + seconds + 1e-9),
    )
    monkeypatch.setattr(hub_module, "time", clock)
    answers = [{}, {}, {}, {"Retry-After": "90"}, {"RateLimit": '"resolvers";r=0;t=200'}]

    def action():
        calls.append(clock.now)
        if answers:
            error = OSError()
            error.response = SimpleNamespace(status_code=429, headers=answers.pop(0))
            raise error

    hub_module.with_retries(action, "a file")
    waits = [later - earlier for earlier, later in pairwise(calls)]
    assert all(2**turn <= waits[turn] <= 1.5 * 2**turn for turn in range(3))
    assert waits[3:] == pytest.approx([90, 200])


def test_staging_fetches_what_the_budget_needs_and_then_all_works_offline(
    hub, prepare, tmp_path, monkeypatch
):
    flags = "--validation_tokens", 500, "--max_tokens", 8000
    source = Source(("mock/web",))
    assert not is_staged(source, 8500) and not is_tokenizer_staged("mock/model")
    assert prepare("offline", *flags, "--stage").json == {"staged": True}
    assert {"0.parquet", "1.parquet"} <= hub.downloaded() and "3.parquet" not in hub.downloaded()
    assert is_staged(source, 8500) and is_staged(source, 10) and is_tokenizer_staged("mock/model")
    assert not is_staged(source, 25_000) and not is_staged(source)
    prepare("online", *flags)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.log.clear()
    assert [prepare("offline", *flags, "--part", f"{part}/5").status for part in range(5)] == [0] * 5
    assert prepare("offline", *flags).status == 0 and not hub.log
    assert snapshot(tmp_path / "offline") == snapshot(tmp_path / "online")
    assert "is not in the cache, and HF_HUB_OFFLINE is set" in prepare("too much").error
    assert "is not staged" in prepare("other split", "--split", "test").error
    with pytest.raises(UserError, match="mock/other is not in the cache"):
        load_tokenizer("mock/other")


def test_staging_again_makes_up_for_a_tokenizer_that_gives_fewer_tokens(hub):
    source = Source(("mock/web",))
    stage(source, 8000, SimpleNamespace(encode=str.encode))
    assert "1.parquet" not in hub.downloaded()
    stage(source, 8000, load_tokenizer("mock/model"))
    assert "1.parquet" in hub.downloaded()


def test_a_fault_of_xet_storage_is_waited_out_or_explained(hub, monkeypatch):
    faults = ["Data processing error: CAS service error : Request failed after 5 retries", "out of luck"]

    def download(*arguments, **options):
        raise RuntimeError(faults.pop(0))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(UserError, match=r"0\.parquet cannot be loaded from the hub: out of luck"):
        stage(Source(("mock/web",)))


def test_staging_goes_on_from_where_it_failed(hub, monkeypatch):
    source = Source(("mock/web",))
    hub.trouble = lambda method, path: hub.gated.add("mock/web") if path.endswith("/4.parquet") else None
    with pytest.raises(UserError, match=r"4\.parquet is gated"):
        stage(source)
    assert not is_staged(source)
    faults = iter(["cut"])
    hub.trouble = lambda method, path: next(faults, None) if method == "GET" else None
    hub.gated.clear()
    hub.log.clear()
    stage(source)
    assert is_staged(source) and hub.downloaded() == {"4.parquet", "5.parquet"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert texts_of("mock/web") == TEXTS
