"""Put SentencePiece and `tokenizers` behind one interface, and add tokens to either.

Neither library ever adds or recognises a special token.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Protocol

import numpy as np

SPACE_MARK = "▁"
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class AddedToken:
    """A token that is not learnt from text. The last three fields mean what they do in transformers."""

    content: str
    special: bool = True  # left out of decoded text
    matched: bool = False  # its spelling in a text becomes the token
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    @property
    def pattern(self) -> str:
        spelling = re.escape(self.content)
        if self.single_word:
            spelling = rf"(?<!\w){spelling}(?!\w)"
        return r"\s*" * self.lstrip + spelling + r"\s*" * self.rstrip


class Vocabulary(Protocol):
    """What a `Tokenizer` needs from the library that cuts its text."""

    file_name: str
    size: int

    @property
    def declared(self) -> Mapping[int, AddedToken]:
        """The special and added tokens, by id."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text."""

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the ids of each text as an array (tokens,)."""

    def token_ends(self, text: str) -> list[int]:
        """Return the index in `text` at which each of its tokens ends."""

    def decode(self, ids: list[int]) -> str:
        """Return the text of the ids, without special tokens."""

    def id_of(self, token: str) -> int | None:
        """Return the id of a token's spelling, or None if the vocabulary lacks it."""

    def token_of(self, token_id: int) -> str | None:
        """Return the spelling of an id, or None if the vocabulary lacks it."""

    def byte_count(self, token_id: int) -> int:
        """Return how many bytes of UTF-8 text a token stands for."""


class SentencePiece:
    """The vocabulary of a SentencePiece model."""

    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self.processor = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.size: int = self.processor.vocab_size()

    @cached_property
    def declared(self) -> Mapping[int, AddedToken]:
        processor = self.processor
        special = (key for key in range(self.size) if processor.is_control(key) or processor.is_unknown(key))
        return {key: AddedToken(processor.id_to_piece(key)) for key in special}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.processor.encode(list(texts), num_threads=1)

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        # Making a Python integer of every id would cost a twentieth of the tokenising.
        return self.processor.encode(list(texts), num_threads=1, return_type="numpy")

    def token_ends(self, text: str) -> list[int]:
        return [end for _, end in self.processor.encode(text, return_type="offset_mapping")["offsets"]]

    def decode(self, ids: list[int]) -> str:
        return self.processor.decode(ids) if ids else ""

    def id_of(self, token: str) -> int | None:
        token_id = self.processor.piece_to_id(token)
        return token_id if self.processor.id_to_piece(token_id) == token else None

    def token_of(self, token_id: int) -> str | None:
        return self.processor.id_to_piece(token_id) if token_id < self.size else None

    def byte_count(self, token_id: int) -> int:
        if self.processor.is_control(token_id):
            return 0
        return (
            1
            if self.processor.is_unknown(token_id)
            else _count_piece_bytes(self.processor.id_to_piece(token_id))
        )


class HuggingFace:
    """The vocabulary of a tokenizer.json."""

    file_name = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        import tokenizers

        self._content = content
        text = content.decode(json.detect_encoding(content))
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(text)
        # A saved tokenizer may carry settings that would silently cut, pad or randomise documents.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = True
        self._added = tokenizer.get_added_tokens_decoder()
        self._is_byte_level = '"ByteLevel"' in text
        self.size: int = max(tokenizer.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        # The library's own pickle forgets `encode_special_tokens`.
        return HuggingFace, (self._content,)

    @cached_property
    def declared(self) -> Mapping[int, AddedToken]:
        return {key: AddedToken(token.content, token.special) for key, token in self._added.items()}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._encode(texts)
        for index, text in enumerate(texts):
            if len(spans := self._split_text(text)) > 1:
                parts = [text[start:end] for start, end in spans]
                encoded[index] = [token for ids in self._encode(parts) for token in ids]
        return encoded

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.encode(texts)]

    def token_ends(self, text: str) -> list[int]:
        return [
            start + end
            for start, stop in self._split_text(text)
            for _, end in self._tokenizer.encode(text[start:stop], add_special_tokens=False).offsets
        ]

    def _split_text(self, text: str) -> list[tuple[int, int]]:
        """Cut a text inside each special token's spelling, so that the spelling stays text."""
        cuts = [match.start() + 1 for match in self._spellings.finditer(text)] if self._spellings else []
        return list(pairwise([0, *cuts, len(text)]))

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [one.ids for one in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    @cached_property
    def _spellings(self) -> re.Pattern[str] | None:
        """A pattern of the special tokens that the model itself would match in text, as Unigram does."""
        unknown = getattr(self._tokenizer.model, "unk_token", None)
        special = {
            key: token.content
            for key, token in self._added.items()
            if token.special and token.content != unknown
        }
        encoded = self._encode(list(special.values()))
        matched = [
            special[token_id] for token_id, ids in zip(special, encoded, strict=True) if token_id in ids
        ]
        return re.compile("|".join(map(re.escape, matched))) if matched else None

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def token_of(self, token_id: int) -> str | None:
        return self._tokenizer.id_to_token(token_id)

    def byte_count(self, token_id: int) -> int:
        if added := self._added.get(token_id):
            return 0 if added.special else len(added.content.encode())
        piece = self._tokenizer.id_to_token(token_id) or ""
        return len(piece) if self._is_byte_level else _count_piece_bytes(piece)


class Extended:
    """A vocabulary with tokens that its file lacks: a folder's own EOS, or those added for fine-tuning."""

    def __init__(self, base: Vocabulary, added: Mapping[int, AddedToken]) -> None:
        self.base, self.added, self.file_name = base, dict(added), base.file_name
        self.size = max(base.size, max(added) + 1)
        self._ids = {token.content: key for key, token in added.items()}
        # The longest spelling wins.
        matched = (key for key, token in added.items() if token.matched)
        self._matched = sorted(matched, key=lambda key: -len(added[key].content))
        self._pattern = re.compile("|".join(f"({added[key].pattern})" for key in self._matched))

    @property
    def declared(self) -> Mapping[int, AddedToken]:
        return {**self.base.declared, **self.added}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts] if self._matched else self.base.encode(texts)

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not self._matched:
            return self.base.encode_arrays(texts)
        return [np.array(ids, np.int32) for ids in self.encode(texts)]

    def token_ends(self, text: str) -> list[int]:
        ends = []
        for start, stop, key in self._split_text(text):
            ends += [start + end for end in self.base.token_ends(text[start:stop])] if key is None else [stop]
        return ends

    def _encode(self, text: str) -> list[int]:
        ids = []
        for start, stop, key in self._split_text(text):
            ids += self.base.encode([text[start:stop]])[0] if key is None else [key]
        return ids

    def _split_text(self, text: str) -> Iterator[tuple[int, int, int | None]]:
        """Yield each stretch of a text as (start, end, the id of the added token that it spells or None)."""
        start = 0
        for match in self._pattern.finditer(text) if self._matched else ():
            assert match.lastindex is not None
            yield start, match.start(), None
            yield match.start(), match.end(), self._matched[match.lastindex - 1]
            start = match.end()
        yield start, len(text), None

    def decode(self, ids: list[int]) -> str:
        parts = []
        for is_added, run in groupby(ids, self.added.__contains__):
            if is_added:
                parts += [self.added[key].content for key in run if not self.added[key].special]
            else:
                parts.append(self.base.decode([key for key in run if key < self.base.size]))
        return "".join(parts)

    def id_of(self, token: str) -> int | None:
        return self._ids[token] if token in self._ids else self.base.id_of(token)

    def token_of(self, token_id: int) -> str | None:
        return self.added[token_id].content if token_id in self.added else self.base.token_of(token_id)

    def byte_count(self, token_id: int) -> int:
        if token := self.added.get(token_id):
            return len(token.content.encode()) if token.matched or not token.special else 0
        return self.base.byte_count(token_id) if token_id < self.base.size else 0


def _count_piece_bytes(piece: str) -> int:
    return 1 if BYTE_PIECE.fullmatch(piece) else len(piece.replace(SPACE_MARK, " ").encode())
