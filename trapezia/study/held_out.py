"""Making sure that what a study scores as held out is not what it trains on.

Copies of whole files show at once, by their digests. Documents are looked for among the training tokens
themselves, whatever source or format they came from.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trapezia import console
from trapezia.data.dataset import Dataset, open_dataset
from trapezia.data.manifest import is_media_dataset, is_prepared
from trapezia.data.media.documents import lists_media
from trapezia.data.sources import describe_source, is_local
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import book_source
from trapezia.eval.corpora import VALIDATION_CORPUS, VALIDATION_TOKENS, Corpus, prepared_folder
from trapezia.eval.downloads import cache_folder
from trapezia.eval.evaluator import flags_from_argv
from trapezia.eval.registry import find_evaluator, is_evaluator
from trapezia.eval.results import fingerprint
from trapezia.study.folder import StudyFolder
from trapezia.study.stamps import Digests, Stamps, values_of
from trapezia.study.steps import Step, flag_value, run_of_command

FILE_FLAGS = ("data", "lambada", "relations")

WINDOW = 128  # So many tokens in a row do not recur by chance.
EDGE = 8  # At a cut, the tokens depend on what lies beyond it.
PASSAGE = 2 * WINDOW - 1  # holds one of the training stream's windows, wherever it begins
FEWEST_PASSAGES, MOST_PASSAGES = 3, 5
SHARE_FOUND = 0.75  # of its passages, for a document to count as trained on
EXCERPT_CHARACTERS = 2400  # A long document is tokenised only around its passages.
FEWEST_TOKENS = 16  # A shorter document is a phrase, which any text may share.
BLOCK_TOKENS = 1 << 22
_WEIGHTS = np.random.default_rng(0).integers(
    1 << 63, size=WINDOW
)  # A window's hash is its product with these.


@dataclass(frozen=True)
class Scored:
    """Text that is scored as held out, and a prepared set that the model is trained on."""

    key: str  # the study's setting
    corpus: Corpus
    training: str


def find_copied_file(steps: Sequence[Step], sources: Digests, folder: StudyFolder) -> str | None:
    """A message, if one of the steps scores a file that the study's `sources` hold under any name."""
    stamps, names = Stamps(folder), {digest: path for path, digest in sources.items()}
    for step in steps:
        if not step.held_out:
            continue
        places = values_of(step.command, ["probe.data"] if step.trains else FILE_FLAGS)
        files = {path: digest for place in places for path, digest in stamps.files(place).items()}
        files |= {} if step.trains else stamps.named_files(step.command)
        if step.command[1] == "tasks":  # A task's folder may also hold its training split.
            files = {path: digest for path, digest in files.items() if "train" not in Path(path).name}
        copies = [path for path, digest in files.items() if digest in names and Path(path).stat().st_size]
        if copies:
            twin = names[files[copies[0]]]
            example = twin if twin == copies[0] else f"{copies[0]} (as {twin})"
            return _complaint(_key_of(step), f"data.sources includes {len(copies):,} of its files", example)
    return None


def check_documents(steps: Sequence[Step], due: Sequence[Step], folder: StudyFolder) -> None:
    """Refuse if a step that is due scores a document of its run's training set, where that is prepared."""
    stamps = Stamps(folder)
    for scored in dict.fromkeys(_scored_by(due, steps, folder)):
        if not is_prepared(scored.training) or is_media_dataset(scored.training):
            continue
        dataset, corpus = open_dataset(scored.training), scored.corpus
        if not _may_overlap(corpus, dataset):
            continue
        contents = [digest for place in corpus.source.locations for digest in stamps.files(place).values()]
        described = json.dumps([corpus.name, describe_source(corpus.source)])
        cleared = cache_folder("held-out") / fingerprint([dataset.fingerprint, described, *contents])
        if cleared.exists():
            continue
        if found := find_documents(_texts(corpus, dataset), dataset):
            cause = f"{dataset.path} has {len(found):,} of the documents of {corpus.place}"
            example = f"the one that begins {next(iter(found.values()))!r}"
            raise UserError(_complaint(scored.key, f"{cause} among its training tokens", example))
        with suppress(OSError):  # It only saves time.
            cleared.parent.mkdir(parents=True, exist_ok=True)
            cleared.touch()


def find_documents(texts: Iterable[str], dataset: Dataset) -> dict[int, str]:
    """The first words of each text that the training split holds, by its position. Reads the split once.

    A short text must be a whole document there. A longer one is known by passages from all along it, so it
    is also found within a larger document, in chunks, or under another heading.
    """
    tokenizer, beginnings = dataset.tokenizer(), []
    whole: dict[bytes, list[int]] = {}
    passages: list[np.ndarray] = []  # the hashes of each one's windows
    owners: list[int] = []
    for number, text in enumerate(texts):
        beginnings.append(text.strip()[:40])
        tokens, cuts = _tokens_of(text, tokenizer)
        if not cuts and len(tokens) >= FEWEST_TOKENS:
            whole.setdefault(tokens.tobytes(), []).append(number)
        passages += [sliding_window_view(cut, WINDOW) @ _WEIGHTS for cut in cuts]
        owners += [number] * len(cuts)
    hashes = np.unique(np.concatenate([np.zeros(1, np.int64), *passages]))
    seen, copies = _search(dataset, hashes, whole)
    is_found = [seen[np.searchsorted(hashes, passage)].any() for passage in passages]
    shares = np.bincount(owners, is_found) / np.maximum(1, np.bincount(owners)) if owners else np.zeros(0)
    numbers = [*np.flatnonzero(shares > SHARE_FOUND).tolist(), *(n for copy in copies for n in whole[copy])]
    return {number: beginnings[number] for number in sorted(numbers)}


def _tokens_of(text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, list[np.ndarray]]:
    """The tokens of a text that is too short for passages, or else its passages, evenly spread."""
    tokens, parts = np.zeros(0, np.int64), []
    if len(text) > MOST_PASSAGES * EXCERPT_CHARACTERS:
        room = len(text) - EXCERPT_CHARACTERS
        starts = [room * (2 * index + 1) // (2 * MOST_PASSAGES) for index in range(MOST_PASSAGES)]
        excerpts = tokenizer.encode_batch([text[start : start + EXCERPT_CHARACTERS] for start in starts])
        parts = [np.array(ids[EDGE:-EDGE], np.int64) for ids in excerpts]
    if min(map(len, parts), default=0) < PASSAGE:
        tokens = np.array(tokenizer.encode(text), np.int64)
        count = min(MOST_PASSAGES, len(tokens[EDGE:-EDGE]) // PASSAGE)
        parts = np.array_split(tokens[EDGE:-EDGE], count) if count >= FEWEST_PASSAGES else []
    return tokens, [part[(len(part) - PASSAGE) // 2 :][:PASSAGE] for part in parts]


def _search(
    dataset: Dataset, hashes: np.ndarray, whole: Mapping[bytes, object]
) -> tuple[np.ndarray, set[bytes]]:
    """Which of the sorted `hashes` are those of a training window, and which of `whole` are documents."""
    seen, copies = np.zeros(len(hashes), bool), set()
    documents = [np.frombuffer(document, np.int64) for document in whole]
    sums = np.array([document.sum() * BLOCK_TOKENS + len(document) for document in documents], np.int64)
    marks = [mark for mark in (dataset.eos_id, dataset.manifest.bos_id) if mark is not None]
    total, overlap = dataset.tokens("train"), max(map(len, documents), default=0) + 1
    with console.progress("looking for held-out text in the training tokens", total) as progress:
        for start in range(0, total, BLOCK_TOKENS):
            count = min(BLOCK_TOKENS, total - start)
            block = dataset.read("train", start, min(count + overlap, total - start))
            windows = block[: count - count % WINDOW].reshape(-1, WINDOW) @ _WEIGHTS
            nearest = np.searchsorted(hashes, windows).clip(max=len(hashes) - 1)
            seen[nearest[hashes[nearest] == windows]] = True
            if whole:
                edges = np.flatnonzero(np.isin(block, marks))
                edges = edges if start else np.append(-1, edges)
                before = np.append(0, block.cumsum())
                first, last = edges[:-1] + 1, edges[1:]
                alike = np.isin((before[last] - before[first]) * BLOCK_TOKENS + last - first, sums)
                spans = zip(first[alike], last[alike], strict=True)
                copies |= whole.keys() & {block[begin:end].tobytes() for begin, end in spans}
            progress.advance(count)
    return seen, copies


def _scored_by(due: Sequence[Step], steps: Sequence[Step], folder: StudyFolder) -> Iterator[Scored]:
    trained_on = {run_of_command(step.command): training_sets(step) for step in steps if step.trains}
    for step in due:
        if step.held_out and not step.is_smoke(folder) and (corpus := _corpus_of(step.command)):
            for training in trained_on[run_of_command(step.command)]:
                yield Scored(_key_of(step), corpus, training)


def _corpus_of(command: Sequence[str]) -> Corpus | None:
    """The documents that a command scores, found as it finds them."""
    if is_evaluator(name := " ".join(command[:2])):
        evaluator = find_evaluator(name)
        return evaluator.documents(evaluator.parse_flags(flags_from_argv(command[3:]))[0])
    books = flag_value(command, "--probe.data")
    return None if books in (None, "null") else Corpus(None, book_source([str(books)]))


def _may_overlap(corpus: Corpus, dataset: Dataset) -> bool:
    """Text on the hub is fetched for this only if the set was prepared from the same repository."""
    if prepared := prepared_folder(corpus):  # `prepare` keeps a set's own splits apart.
        return not is_media_dataset(prepared) and open_dataset(prepared).fingerprint != dataset.fingerprint
    if is_local(corpus.source):
        return not lists_media(corpus.source)
    return not set(describe_source(corpus.source)["locations"]).isdisjoint(
        dataset.manifest.settings.get("locations", ())
    )


def _texts(corpus: Corpus, dataset: Dataset) -> Iterator[str]:
    if prepared := prepared_folder(corpus):
        yield from _validation_texts(open_dataset(prepared))
    elif corpus.name == VALIDATION_CORPUS:  # It stands for its first documents.
        room, tokenizer = VALIDATION_TOKENS, dataset.tokenizer()
        for text in corpus.texts():
            if (room := room - len(tokenizer.encode(text)) - 1) < 0:
                return
            yield text
    else:
        yield from corpus.texts()


def training_sets(step: Step) -> list[str]:
    path, mix = flag_value(step.command, "--data.path"), flag_value(step.command, "--data.mix")
    return [path] if path and path != "null" else list(json.loads(mix or "{}") or ())


def _validation_texts(dataset: Dataset) -> Iterator[str]:
    tokens, tokenizer = dataset.read("validation", 0, dataset.tokens("validation")), dataset.tokenizer()
    documents = np.split(tokens, np.flatnonzero(tokens == dataset.eos_id) + 1)
    return map(tokenizer.decode, takewhile(len, documents))


def _key_of(step: Step) -> str:
    return "train.probe.data" if step.trains else f"evaluations.{flag_value(step.command, '--name')}"


def _complaint(key: str, cause: str, example: str) -> str:
    on_purpose = f" To score training text on purpose, set {key}.held_out=false."
    return f"{key} is not held out: {cause}, such as {example}. Take them out of the one or the other." + (
        on_purpose if key.startswith("evaluations.") else ""
    )
