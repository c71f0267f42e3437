"""Every benchmark on real records, with a checkpoint that `trapezia train` made."""

import json
import os
import subprocess
import sys

import pytest

from trapezia.cli.main import main
from trapezia.eval.harness.suite import SEVEN_TASKS
from trapezia.eval.job import spread
from trapezia.eval.longbench.scoring import TASKS
from trapezia.eval.results import read_result

pytestmark = pytest.mark.slow

TRAPEZIA = [sys.executable, "-m", "trapezia"]
VOCAB_SIZE = 1024


@pytest.fixture(scope="module")
def run(shared, tmp_path_factory):
    folder, book = tmp_path_factory.mktemp("trained"), shared / "data/books/train/35-0.txt"
    tokenizer, data, run = folder / "tokenizer.model", folder / "data", folder / "run"
    for words in (
        ["tokenizer", book, "--vocab_size", VOCAB_SIZE, "--out", tokenizer],
        ["prepare", book, "--tokenizer", tokenizer, "--out", data, "--validation_tokens", 4097],
    ):
        assert main(list(map(str, words))) == 0
    train = ["train", "--config=tiny", f"--data.path={data}", f"--run_dir={run}", "--device=cpu"]
    subprocess.run([*TRAPEZIA, *train, "--validation.tokens=8192"], check=True)
    return run


def test_the_validation_split_gives_trainings_perplexity(cli, run):
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["validation_perplexity"]
    found = cli("eval", "corpus", run, "--data", run.parent / "data", "--length", 64, "--json").json
    assert found["perplexity"]["all"] == pytest.approx(logged, rel=1e-4)


def test_all_13_longbench_tasks(cli, run, shared):
    found = cli("eval", "longbench", run, "--data", shared / "data/longbench", "--limit", 2, "--json").json
    assert found["examples"] == dict.fromkeys(TASKS, 2)
    assert cli("score", found["folder"], "--json").json["tasks"] == found["tasks"]
    records = read_result(run / "eval/step-00000040/longbench-limit2").records
    assert all(record["prediction"] for record in records)
    assert max(record["prompt_tokens"] for record in records) > 20_000


def test_all_seven_tasks_match_lm_evals_own_model_on_the_export(cli, run, shared, tmp_path):
    import lm_eval
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from trapezia.eval.harness.model import TrapeziaLM
    from trapezia.eval.harness.suite import load_suite

    data, limit = shared / "data/lm_eval", 25
    found = cli("eval", "tasks", run, "--data", data, "--limit", limit, "--json").json
    assert found["mean_label"] == "Mean of 7 tasks"
    assert cli("export", run, "--format", "transformers", "--out", tmp_path / "export").status == 0
    theirs = HFLM(
        str(tmp_path / "export"), device="cpu", max_length=2048, batch_size=8, trust_remote_code=True
    )
    tasks = load_suite(list(SEVEN_TASKS), data).tasks
    samples = {name: spread(range(len(task.eval_docs)), limit) for name, task in tasks.items()}
    official = lm_eval.evaluate(theirs, {"tasks": tasks}, samples=samples, bootstrap_iters=0)

    records = read_result(run / f"eval/step-00000040/tasks-limit{limit}").records
    for task, figures in found["tasks"].items():
        ours = [pair for record in records if record["task"] == task for (pair,) in record["responses"]]
        expected = [pair for sample in official["samples"][task] for (pair,) in sample["resps"]]
        assert [pair[0] for pair in ours] == pytest.approx([pair[0] for pair in expected], rel=1e-5)
        assert [pair[1] for pair in ours] == [pair[1] for pair in expected]
        assert figures == pytest.approx(
            {key: official["results"][task][f"{key},none"] for key in figures}, rel=1e-4
        )

    # The other kinds of request, with a context so short that it cuts them.
    text = (shared / "data/books/test/84-0.txt").read_text(encoding="utf-8")[20_000:20_600]
    ours, theirs._max_length = TrapeziaLM(run, max_length=48), 48
    rolling = [Instance("loglikelihood_rolling", {}, (text,), 0)]
    assert ours.loglikelihood_rolling(rolling) == pytest.approx(
        theirs.loglikelihood_rolling(rolling), rel=1e-5
    )
    pairs = [Instance("loglikelihood", {}, pair, 0) for pair in (("", "The night"), (text + " ", "and"))]
    for one, other in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert one[0] == pytest.approx(other[0], rel=1e-5)
    prompt = [Instance("generate_until", {}, (text, {"until": ["\n\n"], "max_gen_toks": 12}), 0)]
    assert ours.generate_until(prompt) == theirs.generate_until(prompt)


def test_memory_is_flat_from_8k_to_64k_and_256k_runs(run, shared, tmp_path):
    def peak(length, windows):
        flags = ["--data", shared / "data/books/test/944.txt", "--lengths", length, "--limit", windows]
        words = [*TRAPEZIA, "eval", "pg19", run, *flags, "--out", tmp_path / str(length)]
        # A child inherits its parent's high-water mark, so a small process stands between.
        relay = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
        relay += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        # Large blocks go straight back to the system, or fragmentation moves the peak by a tenth at random.
        environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**20)}
        output = subprocess.check_output([sys.executable, "-c", relay, *map(str, words)], env=environment)
        summary = read_result(tmp_path / str(length)).summary
        assert summary["windows"] == {str(length): windows}
        assert 1 < summary["perplexity"][str(length)] < VOCAB_SIZE
        return int(output.split()[-1])

    peaks = peak(8_000, 8), peak(64_000, 8), peak(256_000, 1)
    print("peak resident KiB at 8K, 64K and 256K:", peaks)
    assert max(peaks) <= 1.2 * peaks[0]
