"""Cut a corpus into the token streams that `eval corpus` scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from trapezia import console
from trapezia.data.dataset import open_dataset
from trapezia.data.sources import describe_source
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import encode_each
from trapezia.eval.corpora import VALIDATION_TOKENS, Corpus, count_token_bytes
from trapezia.eval.downloads import cache_folder
from trapezia.eval.job import spread, spread_over
from trapezia.eval.results import fingerprint
from trapezia.files import atomic_file
from trapezia.ranks import current_ranks

GROUP_DOCUMENTS = 1_000
# Groups with so much text are tokenised once, and kept on disk instead of in every rank's memory.
CACHED_CHARACTERS = 2_000_000
TOKEN = np.dtype("<u4")
ROW_BYTES = 2 * TOKEN.itemsize

# A row for each token: its id, and the bytes of the text that it stands for.
Reader = Callable[[int, int], np.ndarray]  # (start, count) -> (count, 2)
Stream = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Streams:
    """The streams of a corpus. Each is a function, which reads its tokens when they are scored."""

    streams: Mapping[str, Stream]  # by name
    layout: str  # "groups" or "validation"
    data: dict[str, Any]  # source, fingerprint


def cut_grouped_streams(corpus: Corpus, tokenizer: Tokenizer, length: int, limit: int | None) -> Streams:
    """Join each group of documents and cut it into streams of `length` tokens, dropping the remainder."""
    groups, digests = _cut_groups(corpus, tokenizer, length, limit)
    if limit is None:
        streams = {str(number): each for number, each in enumerate(chain.from_iterable(groups.values()))}
    else:  # The groups that were passed over have unknown counts.
        named = [
            [(f"{group}/{place}", each) for place, each in enumerate(own)] for group, own in groups.items()
        ]
        streams = dict(spread_over(named, limit))
    return Streams(
        streams, "groups", {"source": describe_source(corpus.source), "fingerprint": fingerprint(digests)}
    )


def _cut_groups(
    corpus: Corpus, tokenizer: Tokenizer, length: int, limit: int | None
) -> tuple[dict[int, list[Stream]], list[str]]:
    """Return the streams of each group by its number, and every group's digest.

    With a limit, only about that many groups are tokenised.
    """
    ranks, chosen = current_ranks(), None
    if limit is not None:
        chosen = set(spread(range(sum(1 for _ in _read_groups(corpus))), limit))
    elif ranks.world_size > 1:
        # Each rank fills its share of the cache first, and then finds the other shares there.
        for texts in islice(_read_groups(corpus), ranks.rank, None, ranks.world_size):
            _tokenise_group(texts, tokenizer)
    groups: dict[int, list[Stream]] = {}
    digests, most, owed = [], 0, 0
    with console.progress("tokenising documents", None) as progress:
        for number, texts in enumerate(_read_groups(corpus)):
            digests.append(fingerprint(texts))
            owed += chosen is None or number in chosen
            if owed:  # A group that is too short for a stream hands its turn to the next.
                read, count = _tokenise_group(texts, tokenizer)
                groups[number] = [partial(read, at, length) for at in range(0, count - length + 1, length)]
                most, owed = max(most, count), owed - bool(groups[number])
            progress.advance(len(texts))
    if limit is not None and sum(map(len, groups.values())) < limit and len(groups) < len(digests):
        return _cut_groups(corpus, tokenizer, length, None)
    if not any(groups.values()):
        raise UserError(
            f"{corpus.place} gives no stream of {length:,} tokens: its largest group of documents has "
            f"{most:,}. Ask for a shorter --length, or give more text."
        )
    return groups, digests


def cut_leading_streams(corpus: Corpus, tokenizer: Tokenizer, length: int, limit: int | None) -> Streams:
    """Cut the first documents of a training corpus, which `prepare` holds out for validation."""
    documents = [np.empty((0, 2), TOKEN)]
    with console.progress("tokenising", VALIDATION_TOKENS) as progress:
        for document in _tokenise_documents(corpus.texts(), tokenizer):
            documents.append(document)
            progress.advance(min(len(document), VALIDATION_TOKENS - progress.done))
            if progress.done == VALIDATION_TOKENS:
                break
    tokens = np.concatenate(documents)
    return _cut_validation(
        partial(_slice, tokens), len(tokens), length, limit, describe_source(corpus.source), corpus.place
    )


def cut_prepared_streams(folder: Path, tokenizer: Tokenizer, length: int, limit: int | None) -> Streams:
    """Cut the validation split of a prepared data set."""
    dataset = open_dataset(folder)
    if dataset.tokenizer().fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{folder} was prepared with another tokenizer than the model's. Give --data the text itself, "
            "or add --unit bytes."
        )
    sizes, count = count_token_bytes(tokenizer, folder), dataset.tokens("validation")

    def read(start: int, count: int) -> np.ndarray:
        ids = dataset.read("validation", start, count)
        return np.stack([ids, sizes[ids]], axis=1)

    return _cut_validation(read, count, length, limit, str(folder.resolve()), str(folder))


def _cut_validation(
    read: Reader, count: int, length: int, limit: int | None, source: Any, place: str
) -> Streams:
    """Cut `length` inputs and one more token, as training does, so every token but the first is a target."""
    if count < 2:
        raise UserError(
            f"{place} has no validation tokens. Prepare it with --validation_tokens, or name text."
        )
    starts = spread(range(0, count - 1, length), limit)
    streams = {str(start // length): partial(read, start, min(length + 1, count - start)) for start in starts}
    # Of the tokens alone, so that it is the same whatever training text follows them.
    contents = fingerprint(stream()[:, 0].astype(TOKEN).data for stream in streams.values())
    return Streams(streams, "validation", {"source": source, "fingerprint": contents})


def _read_groups(corpus: Corpus) -> Iterator[list[str]]:
    texts = corpus.texts()
    while group := list(islice(texts, GROUP_DOCUMENTS)):
        yield group


def _tokenise_group(texts: Sequence[str], tokenizer: Tokenizer) -> tuple[Reader, int]:
    if sum(map(len, texts)) >= CACHED_CHARACTERS:
        key = fingerprint([tokenizer.fingerprint, str(tokenizer.eos_id), *texts])
        path = cache_folder("corpus-tokens") / f"{key}-sized.u32"
        with suppress(OSError):  # A cache that cannot be written only costs memory.
            if not path.is_file():
                with atomic_file(path) as draft:
                    draft.write_bytes(np.concatenate([*_tokenise_documents(texts, tokenizer)]).data)
            return partial(_read_file, path), path.stat().st_size // ROW_BYTES
    tokens = np.concatenate([*_tokenise_documents(texts, tokenizer)])
    return partial(_slice, tokens), len(tokens)


def _tokenise_documents(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    if tokenizer.eos_id is None:
        raise UserError(f"The tokenizer {tokenizer.name} has no EOS token to put after each document.")
    end = np.array([[tokenizer.eos_id, 0]], TOKEN)
    return (np.vstack([np.stack(each, axis=1).astype(TOKEN), end]) for each in encode_each(texts, tokenizer))


def _slice(tokens: np.ndarray, start: int, count: int) -> np.ndarray:
    return tokens[start : start + count]


def _read_file(path: Path, start: int, count: int) -> np.ndarray:
    with path.open("rb") as file:  # `np.fromfile` would hide a disk's error behind a short array.
        file.seek(start * ROW_BYTES)
        return np.frombuffer(file.read(count * ROW_BYTES), TOKEN).reshape(count, 2)
