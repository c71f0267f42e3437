"""Tokenizers from a file, a folder or the hub, with explicit BOS and EOS."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trapezia.data import hub
from trapezia.data.vocabularies import HuggingFace, SentencePiece, Vocabulary
from trapezia.errors import UserError
from trapezia.files import Format, atomic_file, read_json

SPECIAL_TOKENS = "special_tokens.json"
SPECIAL_TOKENS_FORMAT = Format("trapezia.special-tokens", 1)
VOCABULARY_FILES = (HuggingFace.file_name, SentencePiece.file_name)
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
# For a tokenizer.json that comes with no settings.
USUAL_SPELLINGS = {
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>"),
}
MAX_FILE_BYTES = 1 << 28


@dataclass(frozen=True)
class Tokenizer:
    name: str
    bos_id: int | None
    eos_id: int | None
    fingerprint: str  # of the vocabulary's file
    content: bytes = field(repr=False, compare=False)
    vocabulary: Vocabulary = field(repr=False, compare=False)

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or EOS, and a special token's spelling stays text."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self.vocabulary.encode(texts) if texts else []

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens, and the ids of a padded embedding's spare rows."""
        return self.vocabulary.decode([token for token in map(int, ids) if token < self.vocab_size])

    def token_bytes(self, ids: Iterable[int]) -> list[int]:
        """How many bytes of UTF-8 text each token stands for."""
        return [self.vocabulary.byte_count(int(token)) for token in ids]

    def save(self, folder: Path) -> None:
        with atomic_file(folder / self.vocabulary.file_name) as draft:
            draft.write_bytes(self.content)
        recorded = {"file": self.vocabulary.file_name, "bos_id": self.bos_id, "eos_id": self.eos_id}
        SPECIAL_TOKENS_FORMAT.write(folder / SPECIAL_TOKENS, recorded)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Load a SentencePiece model or a tokenizer.json, a folder that holds one, or a hub model's."""
    file = _locate(str(name))
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{file} is over {MAX_FILE_BYTES >> 20} MB, too large to be a tokenizer.")
    content = file.read_bytes()
    vocabulary = _parse(file, content)
    bos_id, eos_id = (_special_id(role, file, vocabulary) for role in ("bos", "eos"))
    return Tokenizer(str(name), bos_id, eos_id, _fingerprint(content), content, vocabulary)


def tokenizer_from_bytes(name: str, content: bytes) -> Tokenizer:
    """The tokenizer that a file with this content holds, with no BOS or EOS."""
    return Tokenizer(name, None, None, _fingerprint(content), content, _parse(Path(name), content))


def symbol_tokenizer(name: str, symbols: str) -> Tokenizer:
    """A token for each character, in order."""
    vocabulary = {symbol: token for token, symbol in enumerate(symbols)}
    fields = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "decoder": {"type": "Fuse"}}
    return tokenizer_from_bytes(name, json.dumps(fields).encode())


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def stage_tokenizer(name: str | Path) -> None:
    """Download a hub tokenizer, so that it loads under HF_HUB_OFFLINE=1."""
    load_tokenizer(name)


def is_tokenizer_staged(name: str | Path) -> bool:
    if not hub.is_repository_name(str(name)):
        return Path(name).expanduser().exists()
    return hub.cached_model_folder(str(name), VOCABULARY_FILES) is not None


def _fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if hub.is_repository_name(name):
        path = hub.download_tokenizer(name, VOCABULARY_FILES, CONFIG_FILES)
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(
            f"The tokenizer {name} does not exist. Name a SentencePiece .model, a tokenizer.json, a folder "
            "that holds one, or a hub model as OWNER/NAME."
        )
    for file_name in (_recorded(path).get("file"), *VOCABULARY_FILES):
        if file_name and (path / file_name).is_file():
            return path / file_name
    raise UserError(f"{name} holds neither {' nor '.join(VOCABULARY_FILES)}.")


def _parse(file: Path, content: bytes) -> Vocabulary:
    # A SentencePiece model is a protocol buffer, which begins with a newline and a small length.
    start = content[:64].decode(json.detect_encoding(content), errors="ignore").lstrip()
    try:
        if not content:
            raise ValueError("it is empty")
        return HuggingFace(content) if start.startswith("{") else SentencePiece(content)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        cause = str(error).splitlines()[0][:120].strip()
        raise UserError(f"{file} is neither a SentencePiece model nor a tokenizer.json ({cause}).") from error


def _recorded(folder: Path) -> dict:
    path = folder / SPECIAL_TOKENS
    return SPECIAL_TOKENS_FORMAT.read(path) if path.is_file() else {}


def _special_id(role: str, file: Path, vocabulary: Vocabulary) -> int | None:
    """What `save` recorded, or else what the tokenizer's own files say."""
    if (recorded := _recorded(file.parent)).get("file") == file.name:
        return recorded.get(f"{role}_id")
    if isinstance(vocabulary, SentencePiece):
        token_id = getattr(vocabulary.processor, f"{role}_id")()
        return token_id if token_id >= 0 else None
    for path in (file.with_name(name) for name in CONFIG_FILES):
        if path.is_file() and (token := read_json(path).get(f"{role}_token")):
            return vocabulary.id_of(str(token.get("content") if isinstance(token, dict) else token))
    usual = (vocabulary.id_of(spelling) for spelling in USUAL_SPELLINGS[role])
    return next((token_id for token_id in usual if token_id is not None), None)
