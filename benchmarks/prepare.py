"""`trapezia prepare` against the bare tokenizer, and its memory as the input grows.

    python benchmarks/prepare.py TEXT... --tokenizer books.model [--megabytes 10] [--long_megabytes 200]

The text is repeated into JSONL files. `prepare` is timed as a whole command, start-up included. The bare
tokenizer is timed on text already in memory, with its own threads, and writes nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path

import psutil

from trapezia.data.prepare.pipeline import count_usable_cores
from trapezia.data.sources import Source, read_documents
from trapezia.data.tokenizer import Tokenizer, load_tokenizer

FILES = 10
BARE_BATCH = 1000
POLLS_A_SEARCH = 10


@dataclass(frozen=True)
class Cost:
    tokens: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int = 0  # of all processes together
    error: str = ""

    def __str__(self) -> str:
        memory = f", peak {self.peak_bytes / 1e6:,.0f} MB" if self.peak_bytes else ""
        if self.error:
            return f"refused in {self.seconds:.1f} s{memory}: {self.error}"
        rates = (
            f"{self.tokens / self.seconds:,.0f} tokens/s, {self.tokens / self.cpu_seconds:,.0f} a CPU second"
        )
        return f"{self.tokens:,} tokens, {rates}{memory}"


def repeated(texts: list[str], megabytes: float) -> list[str]:
    """Numbered, since `prepare` would leave out exact copies of validation documents."""
    chosen, size, turns = [], 0, cycle(texts)
    while size < megabytes * 1e6:
        chosen.append(f"{len(chosen)} {next(turns)}")
        size += len(chosen[-1].encode())
    return chosen


def write_files(folder: Path, texts: list[str], files: int) -> Path:
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(
                json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[number::files]
            )
    return folder


def bare(tokenizer: Tokenizer, texts: list[str], workers: int) -> Cost:
    os.environ["RAYON_NUM_THREADS"] = str(workers)
    if tokenizer.vocabulary.file_name == "tokenizer.json":
        import tokenizers

        library = tokenizers.Tokenizer.from_buffer(tokenizer.content)

        def encode(batch: list[str]) -> list[list[int]]:
            return [one.ids for one in library.encode_batch_fast(batch, add_special_tokens=False)]
    else:
        import sentencepiece

        encode = sentencepiece.SentencePieceProcessor(
            model_proto=tokenizer.content, num_threads=workers
        ).encode
    started, cpu_started = time.perf_counter(), time.process_time()
    batches = (texts[start : start + BARE_BATCH] for start in range(0, len(texts), BARE_BATCH))
    tokens = sum(len(ids) + 1 for batch in batches for ids in encode(batch))
    return Cost(tokens, time.perf_counter() - started, time.process_time() - cpu_started)


def prepare(source: Path, tokenizer: str, workers: int) -> Cost:
    words = [sys.executable, "-m", "trapezia", "prepare", str(source), "--tokenizer", tokenizer, "--json"]
    words += ["--out", f"{source}.out", "--workers", str(workers)]
    started, before, peak = time.perf_counter(), os.times(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(words, stdout=subprocess.PIPE, stderr=log)
        family, polls = [process], count()
        while process.poll() is None:
            with suppress(psutil.Error):
                # Finding children reads all of /proc, on the cores that are being timed.
                if next(polls) % POLLS_A_SEARCH == 0:
                    family = [process, *process.children()]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.05)
        seconds, after = time.perf_counter() - started, os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        log.seek(0)
        if process.returncode:
            return Cost(0, seconds, cpu, peak, log.read().splitlines()[-1])
    return Cost(json.load(process.stdout)["tokens"], seconds, cpu, peak)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="+")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--workers", type=int, default=count_usable_cores())
    parser.add_argument("--megabytes", type=float, default=10, help="The smaller input; 0 to leave both out.")
    parser.add_argument("--long_megabytes", type=float, default=0, help="Also try one document of this size.")
    args = parser.parse_args()
    texts = [document.text for document in read_documents(Source(args.text))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if args.megabytes:
            few, many = repeated(texts, args.megabytes), repeated(texts, 10 * args.megabytes)
            small = prepare(write_files(folder / "small", few, FILES), args.tokenizer, args.workers)
            large = prepare(write_files(folder / "large", many, FILES), args.tokenizer, args.workers)
            alone = bare(load_tokenizer(args.tokenizer), many, args.workers)
            print(f"prepare, {args.megabytes:g} MB: {small}")
            print(f"prepare, {10 * args.megabytes:g} MB: {large}")
            print(f"bare tokenizer, {10 * args.megabytes:g} MB: {alone}")
            by_clock, by_cpu = alone.seconds / large.seconds, alone.cpu_seconds / large.cpu_seconds
            print(
                f"share of the bare rate on {args.workers} cores: {by_clock:.0%} ({by_cpu:.0%} by CPU time)"
            )
            print(f"growth of peak memory: {large.peak_bytes / small.peak_bytes - 1:+.1%}")
        if args.long_megabytes:
            document = "\n\n".join(repeated(texts, args.long_megabytes))
            (folder / "long.txt").write_text(document, encoding="utf-8")
            print(f"one text file: {prepare(folder / 'long.txt', args.tokenizer, args.workers)}")
            record = write_files(folder / "record", [document], 1)
            print(f"one JSONL record: {prepare(record, args.tokenizer, args.workers)}")


if __name__ == "__main__":
    main()
