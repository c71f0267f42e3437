"""Load a tokenizer from a file, a folder or the hub, and choose its BOS and EOS.

A `Tokenizer` never adds either by itself. Whoever lays out a document does, so that preparation, training and
evaluation agree. The two libraries that cut the text are wrapped in `vocabularies`.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from trapezia.data import hub
from trapezia.data.vocabularies import AddedToken, Extended, HuggingFace, SentencePiece, Vocabulary
from trapezia.errors import UserError
from trapezia.files import Format, atomic_file, read_json

SPECIAL_TOKENS = "special_tokens.json"
SPECIAL_TOKENS_FORMAT = Format("trapezia.special-tokens", 1)
VOCABULARY_FILES = (HuggingFace.file_name, SentencePiece.file_name)
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# For a tokenizer.json that comes with no settings.
USUAL_SPELLINGS = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>"),
}
MAX_FILE_BYTES = 1 << 28


@dataclass(frozen=True)
class Tokenizer:
    """Turns text into ids and back. Tokenizers with one fingerprint cut any text alike."""

    name: str
    bos_id: int | None
    eos_id: int | None
    fingerprint: str  # of the vocabulary's file, and of any added tokens that change how text is cut
    content: bytes = field(repr=False, compare=False)
    vocabulary: Vocabulary = field(repr=False, compare=False)

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def added(self) -> Mapping[int, AddedToken]:
        """The tokens that the vocabulary's file does not give, by id."""
        return self.vocabulary.added if isinstance(self.vocabulary, Extended) else {}

    def with_added(self, tokens: Mapping[int, AddedToken]) -> "Tokenizer":
        """Return a copy that has these added tokens in place of its own."""
        base = self.vocabulary.base if isinstance(self.vocabulary, Extended) else self.vocabulary
        matched = [[key, asdict(tokens[key])] for key in sorted(tokens) if tokens[key].matched]
        return replace(
            self,
            fingerprint=_fingerprint(self.content + (json.dumps(matched).encode() if matched else b"")),
            vocabulary=Extended(base, tokens) if tokens else base,
        )

    def encode(self, text: str) -> list[int]:
        """Return a text's ids, with no BOS or EOS. A special token's spelling stays text."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self.vocabulary.encode(texts) if texts else []

    def encode_with_bytes(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each text's ids (tokens,), and how many of its own UTF-8 bytes each stands for (tokens,).

        What a lossy tokenizer drops counts towards the next token, or else the last. So the counts add up
        to the text's size, if it has any token.
        """
        results = []
        for text, ids in zip(texts, self.vocabulary.encode_arrays(texts) if texts else (), strict=True):
            distinct, places = np.unique(ids, return_inverse=True)
            counts = np.array(self.token_bytes(distinct), np.int32)[places]
            encoded = np.frombuffer(text.encode(), np.uint8)
            if len(ids) and counts.sum() != len(encoded):
                character_starts = np.append(np.flatnonzero(encoded >> 6 != 0b10), len(encoded))
                ends = np.maximum.accumulate(character_starts[self.vocabulary.token_ends(text)])
                counts = np.diff(ends[:-1], prepend=0, append=len(encoded)).astype(np.int32)
            results.append((ids, counts))
        return results

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text, without special tokens or the ids of a padded embedding's spare rows."""
        return self.vocabulary.decode([token for token in map(int, ids) if token < self.vocab_size])

    def token_bytes(self, ids: Iterable[int]) -> list[int]:
        """Return how many bytes of UTF-8 text each token stands for."""
        return [self.vocabulary.byte_count(int(token)) for token in ids]

    def save(self, folder: Path) -> None:
        """Write the vocabulary's file unchanged, and special_tokens.json beside it."""
        with atomic_file(folder / self.vocabulary.file_name) as draft:
            draft.write_bytes(self.content)
        recorded = {"file": self.vocabulary.file_name, "bos_id": self.bos_id, "eos_id": self.eos_id}
        added = {"added_tokens": {str(key): asdict(token) for key, token in sorted(self.added.items())}}
        SPECIAL_TOKENS_FORMAT.write(folder / SPECIAL_TOKENS, recorded | (added if self.added else {}))


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Load a SentencePiece model or a tokenizer.json, a folder that holds one, or a hub model's."""
    file = _locate(str(name))
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{file} is over {MAX_FILE_BYTES >> 20} MB, too large to be a tokenizer.")
    content = file.read_bytes()
    tokenizer = replace(tokenizer_from_bytes(str(file), content), name=str(name))
    try:
        if (recorded := _read_special_tokens(file.parent)).get("file") == file.name:
            return _apply_special_tokens(tokenizer, recorded)
        return _apply_settings(tokenizer, file)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The tokenizer's settings in {file.parent} are malformed ({error!r}).") from error


def tokenizer_from_bytes(name: str, content: bytes) -> Tokenizer:
    """Build the tokenizer that a file with this content holds, with no BOS or EOS."""
    return Tokenizer(name, None, None, _fingerprint(content), content, _parse_vocabulary(Path(name), content))


def symbol_tokenizer(name: str, symbols: str) -> Tokenizer:
    """Build a tokenizer with one token for each character of `symbols`, in order."""
    vocabulary = {symbol: token for token, symbol in enumerate(symbols)}
    fields = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "decoder": {"type": "Fuse"}}
    return tokenizer_from_bytes(name, json.dumps(fields).encode())


def encode_endings(
    encode: Callable[[str], list[int]], text: str, endings: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """Encode each ending with the text before it, since a token may span the two.

    Return the tokens of the text that all share, and the tokens of each after those.
    """
    wholes = [encode(text + ending) for ending in endings]
    columns = zip(encode(text), *wholes, strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    return shared, [whole[len(shared) :] for whole in wholes]


def has_tokenizer(folder: Path) -> bool:
    """Whether a folder holds a tokenizer.json or a tokenizer.model."""
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def stage_tokenizer(name: str | Path) -> None:
    """Download a hub tokenizer, so that it loads under HF_HUB_OFFLINE=1."""
    load_tokenizer(name)


def is_tokenizer_staged(name: str | Path) -> bool:
    """Whether a tokenizer loads with no network."""
    if not hub.is_repository_name(str(name)):
        return Path(name).expanduser().exists()
    return hub.find_cached_model(str(name), VOCABULARY_FILES) is not None


def _fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _locate(name: str) -> Path:
    """Return the vocabulary's file, which is downloaded if `name` is a hub model."""
    path = Path(name).expanduser()
    if hub.is_repository_name(name):
        path = hub.download_tokenizer(name, VOCABULARY_FILES, CONFIG_FILES)
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(
            f"The tokenizer {name} does not exist.",
            "Name a SentencePiece .model, a tokenizer.json, a folder that holds one, or a hub model as "
            "OWNER/NAME.",
        )
    for file_name in (_read_special_tokens(path).get("file"), *VOCABULARY_FILES):
        if file_name and (path / file_name).is_file():
            return path / file_name
    raise UserError(f"{name} holds neither {' nor '.join(VOCABULARY_FILES)}.")


def _parse_vocabulary(file: Path, content: bytes) -> Vocabulary:
    # A SentencePiece model is a protocol buffer, which begins with a newline and a small length.
    start = content[:64].decode(json.detect_encoding(content), errors="ignore").lstrip()
    try:
        if not content:
            raise ValueError("it is empty")
        return HuggingFace(content) if start.startswith("{") else SentencePiece(content)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        cause = str(error).splitlines()[0][:120].strip()
        raise UserError(f"{file} is neither a SentencePiece model nor a tokenizer.json ({cause}).") from error


def _read_special_tokens(folder: Path) -> dict:
    path = folder / SPECIAL_TOKENS
    return SPECIAL_TOKENS_FORMAT.read(path) if path.is_file() else {}


def _apply_special_tokens(tokenizer: Tokenizer, recorded: Mapping[str, Any]) -> Tokenizer:
    """Give a tokenizer the special and added tokens that `save` wrote."""
    added = {int(key): AddedToken(**fields) for key, fields in recorded.get("added_tokens", {}).items()}
    return replace(tokenizer.with_added(added), bos_id=recorded.get("bos_id"), eos_id=recorded.get("eos_id"))


def _apply_settings(tokenizer: Tokenizer, file: Path) -> Tokenizer:
    """Give a tokenizer the BOS and EOS of transformers' settings beside its file, or else the file's own."""
    vocabulary = tokenizer.vocabulary
    settings, listed = _read_settings(file)
    ids, added = {}, {}
    for role in ("bos", "eos"):
        if f"{role}_token" not in settings:
            ids[role] = _find_default_id(role, vocabulary)
        elif token := settings[f"{role}_token"]:
            spelling = token["content"] if isinstance(token, dict) else token
            ids[role] = vocabulary.id_of(spelling)
            if ids[role] is None and spelling in listed:
                ids[role], added[listed[spelling]] = listed[spelling], AddedToken(spelling)
    return replace(tokenizer.with_added(added), bos_id=ids.get("bos"), eos_id=ids.get("eos"))


def _read_settings(file: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Read transformers' settings for a vocabulary's file, and the ids that they give to added tokens."""
    if file.name not in VOCABULARY_FILES and has_tokenizer(file.parent) and file.suffix == ".model":
        return {}, {}  # They are another tokenizer's.
    paths = map(file.with_name, CONFIG_FILES)
    config, special, listed = (read_json(path) if path.is_file() else {} for path in paths)
    # As in transformers, the two older files count only where the config lists no tokens.
    if "added_tokens_decoder" in config:
        listed = {token["content"]: key for key, token in config["added_tokens_decoder"].items()}
        settings = special | config
    else:
        settings = config | special
    return settings, {spelling: int(key) for spelling, key in listed.items()}


def _find_default_id(role: str, vocabulary: Vocabulary) -> int | None:
    """Find the "bos" or "eos" token of a vocabulary whose settings do not name it."""
    if isinstance(vocabulary, SentencePiece):
        token_id = getattr(vocabulary.processor, f"{role}_id")()
        return token_id if token_id >= 0 else None
    usual = (vocabulary.id_of(spelling) for spelling in USUAL_SPELLINGS[role])
    return next((token_id for token_id in usual if token_id is not None), None)
