"""Make sure that what a study scores as held out is not what it trains on.

A copy of a whole file shows at once, by its digest. Documents are looked for among the training tokens
themselves, whatever source or format they came from, as soon as those are prepared.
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
from trapezia.eval.corpora import VALIDATION_CORPUS, VALIDATION_TOKENS, Corpus, find_prepared_folder
from trapezia.eval.downloads import cache_folder
from trapezia.eval.results import fingerprint
from trapezia.study.folder import StudyFolder
from trapezia.study.inputs import Digests, InputReader
from trapezia.study.steps import Evaluate, ReadText, Step, Train

WINDOW = 128  # So many tokens in a row do not recur by chance.
EDGE = 8  # At a cut, so many tokens depend on what lies beyond it.
PASSAGE = 2 * WINDOW - 1  # holds one of the training stream's windows, wherever it begins
FEWEST_PASSAGES, MOST_PASSAGES = 3, 5
SHARE_FOUND = 0.75  # A document counts as trained on if more than this share of its passages is found.
EXCERPT_CHARACTERS = 2400  # A long document is tokenised only around its passages.
FEWEST_TOKENS = 16  # A shorter document is a phrase, which any text may share.
BLOCK_TOKENS = 1 << 22
# The hash of a window is its dot product with these numbers, modulo 2**64.
_WEIGHTS = np.random.default_rng(0).integers(1 << 63, size=WINDOW)


# Whole files


def check_files(
    steps: Sequence[Step], due: Sequence[Step], inputs: Mapping[str, Digests], folder: StudyFolder
) -> None:
    """Refuse to score a file that the study's sources hold under any name. A stored result gets a warning.

    `inputs` are the digests that `check_fixed_inputs` returned.
    """
    sources = {
        digest: path
        for step in steps
        if step.makes_data(folder) and isinstance(step.action, ReadText)
        for place in step.action.source.locations
        for path, digest in inputs.get(f"data.sources {place}", {}).items()
    }
    if not sources:
        return
    trainings = [step.action for step in steps if isinstance(step.action, Train)]
    runs = {training.run for training in trainings if str(folder.data) in training.config.data.weights}
    reader = InputReader(folder)

    def find_copy(among: Sequence[Step]) -> UserError | None:
        for step in among:
            if not (step.held_out and isinstance(step.action, Train | Evaluate) and step.action.run in runs):
                continue
            files = _digest_scored_files(step.action, reader)
            copies = [
                path for path, digest in files.items() if digest in sources and Path(path).stat().st_size
            ]
            if copies:
                twin = sources[files[copies[0]]]
                example = twin if twin == copies[0] else f"{copies[0]} (as {twin})"
                cause = f"data.sources includes {len(copies):,} of its files, such as {example}"
                return _make_error(_name_setting(step.action), cause)
        return None

    if error := find_copy(due):
        raise error
    if error := find_copy(steps):
        console.warn(str(error))


def _digest_scored_files(action: Train | Evaluate, reader: InputReader) -> Digests:
    if isinstance(action, Train):
        return reader.digest_place(action.config.probe.data) if action.config.probe.data else {}
    files: dict[str, str] = {}
    for place in action.evaluator.scored_inputs(action.options):
        files |= reader.digest_place(place)
    files |= reader.digest_linked_files(action)
    return {path: digest for path, digest in files.items() if action.evaluator.is_scored(Path(path))}


def _name_setting(action: Train | Evaluate) -> str:
    return "train.probe.data" if isinstance(action, Train) else f"evaluations.{action.flags['name']}"


def _make_error(key: str, cause: str) -> UserError:
    hint = "Take them out of the one or the other."
    if key.startswith("evaluations."):
        hint += f" To score training text on purpose, set {key}.held_out=false."
    return UserError(f"{key} is not held out: {cause}.", hint)


# Documents


@dataclass(frozen=True)
class ScoredText:
    """Text that is scored as held out, and a prepared set that the model is trained on."""

    key: str  # the study's setting
    corpus: Corpus
    training_set: str


def check_documents(steps: Sequence[Step], due: Sequence[Step], folder: StudyFolder) -> None:
    """Refuse if a step that is due scores a document of its run's training set, where that is prepared."""
    reader = InputReader(folder)
    for scored in dict.fromkeys(_list_scored_text(steps, due, folder)):
        if not is_prepared(scored.training_set) or is_media_dataset(scored.training_set):
            continue
        dataset, corpus = open_dataset(scored.training_set), scored.corpus
        if not _may_overlap(corpus, dataset):
            continue
        # A search that found nothing is remembered, since it reads every training token.
        digests = [
            digest for place in corpus.source.locations for digest in reader.digest_place(place).values()
        ]
        described = json.dumps([corpus.name, describe_source(corpus.source)])
        cleared = cache_folder("held-out") / fingerprint([dataset.fingerprint, described, *digests])
        if cleared.exists():
            continue
        if found := find_documents(_read_texts(corpus, dataset), dataset):
            raise _make_error(
                scored.key,
                f"{dataset.path} has {len(found):,} of the documents of {corpus.place} among its training "
                f"tokens, such as the one that begins {next(iter(found.values()))!r}",
            )
        with suppress(OSError):
            cleared.parent.mkdir(parents=True, exist_ok=True)
            cleared.touch()


def _list_scored_text(
    steps: Sequence[Step], due: Sequence[Step], folder: StudyFolder
) -> Iterator[ScoredText]:
    trainings = {step.action.run: step.action for step in steps if isinstance(step.action, Train)}
    for step in due:
        action = step.action
        if not step.held_out or step.is_smoke(folder) or not isinstance(action, Train | Evaluate):
            continue
        if isinstance(action, Evaluate):
            corpus = action.evaluator.documents(action.options)
        else:
            books = action.config.probe.data
            corpus = Corpus(None, book_source([books])) if books else None
        if corpus:
            for training_set in trainings[action.run].config.data.weights:
                yield ScoredText(_name_setting(action), corpus, training_set)


def _may_overlap(corpus: Corpus, dataset: Dataset) -> bool:
    """Text on the hub is downloaded for the search only if the set was prepared from the same repository."""
    if prepared := find_prepared_folder(corpus):  # `prepare` keeps a set's own splits apart.
        return not is_media_dataset(prepared) and open_dataset(prepared).fingerprint != dataset.fingerprint
    if is_local(corpus.source):
        return not lists_media(corpus.source)
    trained_on = dataset.manifest.settings.get("locations", ())
    return not set(describe_source(corpus.source)["locations"]).isdisjoint(trained_on)


def _read_texts(corpus: Corpus, dataset: Dataset) -> Iterator[str]:
    if prepared := find_prepared_folder(corpus):
        yield from _decode_validation_split(open_dataset(prepared))
    elif corpus.name == VALIDATION_CORPUS:  # Only its first documents are scored.
        room, tokenizer = VALIDATION_TOKENS, dataset.tokenizer()
        for text in corpus.texts():
            if (room := room - len(tokenizer.encode(text)) - 1) < 0:
                return
            yield text
    else:
        yield from corpus.texts()


def _decode_validation_split(dataset: Dataset) -> Iterator[str]:
    tokens, tokenizer = dataset.read("validation", 0, dataset.tokens("validation")), dataset.tokenizer()
    documents = np.split(tokens, np.flatnonzero(tokens == dataset.eos_id) + 1)
    return map(tokenizer.decode, takewhile(len, documents))


# The search among the training tokens


def find_documents(texts: Iterable[str], dataset: Dataset) -> dict[int, str]:
    """Find the texts that the training split holds, and give their first words by their positions.

    The split is read once. A short text must be a whole document there. A longer one is known by passages
    from all along it, so it is also found within a larger document, in chunks, or under another heading.
    """
    tokenizer, beginnings = dataset.tokenizer(), []
    whole: dict[bytes, list[int]] = {}
    passages: list[np.ndarray] = []  # the hashes of each one's windows
    owners: list[int] = []
    for number, text in enumerate(texts):
        beginnings.append(text.strip()[:40])
        tokens, cuts = _cut_passages(text, tokenizer)
        if not cuts and len(tokens) >= FEWEST_TOKENS:
            whole.setdefault(tokens.tobytes(), []).append(number)
        passages += [sliding_window_view(cut, WINDOW) @ _WEIGHTS for cut in cuts]
        owners += [number] * len(cuts)
    hashes = np.unique(np.concatenate([np.zeros(1, np.int64), *passages]))
    seen, copies = _scan_training_tokens(dataset, hashes, whole)
    is_found = [seen[np.searchsorted(hashes, passage)].any() for passage in passages]
    shares = np.bincount(owners, is_found) / np.maximum(1, np.bincount(owners)) if owners else np.zeros(0)
    numbers = [*np.flatnonzero(shares > SHARE_FOUND).tolist(), *(n for copy in copies for n in whole[copy])]
    return {number: beginnings[number] for number in sorted(numbers)}


def _cut_passages(text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a text's tokens, or if it is long enough, evenly spread passages of `PASSAGE` tokens each."""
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


def _scan_training_tokens(
    dataset: Dataset, hashes: np.ndarray, whole: Mapping[bytes, object]
) -> tuple[np.ndarray, set[bytes]]:
    """Find which of the sorted `hashes` a training window has, and which of `whole` are documents."""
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
            if whole:  # A document's length and token sum pick the few that are worth comparing.
                edges = np.flatnonzero(np.isin(block, marks))
                edges = edges if start else np.append(-1, edges)
                before = np.append(0, block.cumsum())
                first, last = edges[:-1] + 1, edges[1:]
                alike = np.isin((before[last] - before[first]) * BLOCK_TOKENS + last - first, sums)
                spans = zip(first[alike], last[alike], strict=True)
                copies |= whole.keys() & {block[begin:end].tobytes() for begin, end in spans}
            progress.advance(count)
    return seen, copies
