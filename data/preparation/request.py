"""What `prepare` was asked for."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from trapezia.data.hub import split_dataset_url
from trapezia.data.manifest import Manifest
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.reading import SourceFile
from trapezia.data.sources import Source, describe_source, is_local
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.errors import UserError

MOST_DEFAULT_VALIDATION_TOKENS = 10_000_000
Contents = dict[str, Any]  # what a preparation found: the fields of `Manifest` from `dtype` on


@dataclass(frozen=True)
class Request:
    source: Source
    tokenizer: str
    validation_tokens: int | None = None  # if unset, 1% of the tokens and at most 10M
    max_tokens: int | None = None  # of training tokens
    bos: bool = False
    eos_token: str | None = None
    skip_bad: bool = False
    adopt: str | None = None  # the type of the ids, if the source is token files
    media: MediaRecipe | None = None  # if the source lists media documents

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise UserError(f"--max_tokens is {self.max_tokens}, and must be at least 1.")
        if self.validation_tokens is not None and self.validation_tokens < 0:
            raise UserError(f"--validation_tokens is {self.validation_tokens}, and must not be negative.")
        if self.media and (self.adopt or self.max_tokens is not None):
            flag = "--adopt" if self.adopt else "--max_tokens"
            raise UserError(f"{flag} is for text, and a set of media takes all that is listed. Leave it out.")
        if self.media and not is_local(self.source):
            raise UserError(
                "Media are read from local files only. Download the data set, and name its folder."
            )

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.tokenizer)
        if self.eos_token is not None:
            tokenizer = replace(tokenizer, eos_id=tokenizer.vocabulary.id_of(self.eos_token))
        if tokenizer.eos_id is None:
            lacks = "EOS token" if self.eos_token is None else f"token {self.eos_token!r}"
            raise UserError(
                f"{self.tokenizer} has no {lacks}. Name the one that ends a document: --eos_token."
            )
        if self.bos and tokenizer.bos_id is None:
            raise UserError(f"{self.tokenizer} has no BOS token. Leave --bos out.")
        return tokenizer

    def validation_goal(self, tokens: int) -> int:
        """The least size of the validation split, given the size of the whole or of the budget."""
        if self.validation_tokens is not None:
            return self.validation_tokens
        return min(MOST_DEFAULT_VALIDATION_TOKENS, tokens // 100)

    @property
    def budget(self) -> int | None:
        """The least tokens that both splits need."""
        return None if self.max_tokens is None else self.validation_goal(self.max_tokens) + self.max_tokens

    def token_settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """What decides the tokens of a file."""
        return {
            **describe_source(self.source),
            "tokenizer": tokenizer.fingerprint,
            "bos": self.bos,
            "eos_token": tokenizer.eos_id,
            "adopt": self.adopt,
            **(recipe_settings(self.media) if self.media else {}),
        }

    def settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        sizes = {"validation_tokens": self.validation_tokens, "max_tokens": self.max_tokens}
        return self.token_settings(tokenizer) | sizes


def recipe_settings(recipe: MediaRecipe) -> dict[str, Any]:
    """Under the names of the flags, and as JSON gives them back."""
    values = asdict(recipe).items()
    return {f"media.{name}": list(value) if isinstance(value, tuple) else value for name, value in values}


def manifest_of(
    request: Request, tokenizer: Tokenizer, files: Sequence[SourceFile], contents: Contents
) -> Manifest:
    assert tokenizer.eos_id is not None
    return Manifest(
        settings=request.settings(tokenizer),
        revisions=dict(split_dataset_url(file.name)[:2] for file in files if file.is_remote),
        files_fingerprint=files_fingerprint(files),
        tokenizer=request.tokenizer,
        tokenizer_fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        bos_id=tokenizer.bos_id if request.bos else None,
        eos_id=tokenizer.eos_id,
        **contents,
    )


def files_fingerprint(files: Sequence[SourceFile]) -> str:
    return hashlib.sha256(ascii([(file.name, file.size) for file in files]).encode()).hexdigest()[:16]


def difference(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> str | None:
    """The first setting that differs, for a message."""
    for key, value in asked.items():
        if stored.get(key) != value:
            return (
                f"{'source' if key == 'locations' else '--' + key} was {stored.get(key)}, and is now {value}"
            )
    return None
