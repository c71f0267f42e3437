"""A trapezia tokenizer behind the interface of `transformers`, so text is cut exactly as in training.

Exported folders import this module by name, so it must keep its place.
"""

from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import transformers

from trapezia.auto_classes import TOKENIZER_AUTO_MAP, ImportedByLoader, write_loader
from trapezia.data.tokenizer import SPECIAL_TOKENS, Tokenizer, load_tokenizer
from trapezia.data.vocabularies import AddedToken, SentencePiece
from trapezia.errors import UserError

MATCHING = ("lstrip", "rstrip", "single_word")


class TrapeziaTokenizer(ImportedByLoader, transformers.PreTrainedTokenizer):
    """Wraps a trapezia `Tokenizer`. It adds BOS or EOS only under `add_bos_token` or `add_eos_token`.

    By default the spelling of a token that was added later becomes that token, and that of a special token
    from pretraining stays text. With `split_special_tokens=False` both become tokens, and with True no
    special token's does.
    """

    vocab_files_names: ClassVar = {"settings_file": SPECIAL_TOKENS, "vocab_file": SentencePiece.file_name}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]
    _auto_map = TOKENIZER_AUTO_MAP
    split_special_tokens: bool

    def __init__(self, settings_file: str | Tokenizer, **options: Any) -> None:
        """Load the tokenizer in the folder of `settings_file`, which may also be a `Tokenizer` itself."""
        own = (
            settings_file
            if isinstance(settings_file, Tokenizer)
            else load_tokenizer(Path(settings_file).parent)
        )
        self._pretrained = own
        self._tokenizers: dict[bool | None, Tokenizer] = {}
        self._added_tokens_decoder = {
            key: transformers.AddedToken(
                token.content, special=token.special, **{name: getattr(token, name) for name in MATCHING}
            )
            for key, token in own.vocabulary.declared.items()
        }
        ids = {"bos_token": own.bos_id, "eos_token": own.eos_id, "pad_token": own.eos_id}
        special = {role: own.vocabulary.token_of(token) for role, token in ids.items() if token is not None}
        saved = options.pop("adds", {})
        adds = {
            name: options.pop(name, saved.get(name, False)) for name in ("add_bos_token", "add_eos_token")
        }
        super().__init__(**{"padding_side": "left", "split_special_tokens": None, **special, **options})
        self.add_bos_token, self.add_eos_token = adds.values()

    @property
    def special_tokens_pattern(self) -> str:
        roles = [role for role in ("bos", "eos") if getattr(self, f"add_{role}_token", False)]
        return "_".join(roles) or "none"

    @special_tokens_pattern.setter
    def special_tokens_pattern(self, pattern: str | None) -> None:
        if pattern not in (None, "none"):
            raise UserError("Use add_bos_token and add_eos_token, not special_tokens_pattern.")

    @property
    def vocab_size(self) -> int:
        return self._pretrained.vocab_size

    def get_vocab(self) -> dict[str, int]:
        pretrained = {self._convert_id_to_token(token): token for token in range(self.vocab_size)}
        return pretrained | self._added_tokens_encoder

    def tokenize(self, text: str, **options: Any) -> list[str]:
        split = options.pop("split_special_tokens", self.split_special_tokens)
        _refuse_options(options)
        return self.convert_ids_to_tokens(self._get_tokenizer(split).encode(text))

    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any:
        """Apply the template, with the special tokens that it spells encoded as tokens."""
        default, self.split_special_tokens = self.split_special_tokens, False
        try:
            return super().apply_chat_template(*arguments, **options)
        finally:
            self.split_special_tokens = default

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens), clean_up_tokenization_spaces=False)

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> tuple[str, ...]:
        # transformers drops these two under their own names.
        self.init_kwargs["adds"] = {"add_bos_token": self.add_bos_token, "add_eos_token": self.add_eos_token}
        return super().save_pretrained(save_directory, *arguments, **options)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        """Save in trapezia's own form, with the added tokens and the current BOS and EOS."""
        if filename_prefix:
            raise UserError("filename_prefix would hide the tokenizer's files. Save it to its own folder.")
        folder = Path(save_directory)
        own = replace(self._get_tokenizer(None), bos_id=self.bos_token_id, eos_id=self.eos_token_id)
        own.save(folder)
        write_loader(folder)
        return tuple(str(folder / name) for name in (SPECIAL_TOKENS, own.vocabulary.file_name))

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        self._tokenizers = {}
        return super()._add_tokens(new_tokens, special_tokens)

    def _get_tokenizer(self, split_special_tokens: bool | None) -> Tokenizer:
        """Return the trapezia tokenizer, extended by the tokens that were added through transformers."""
        if split_special_tokens not in self._tokenizers:
            own = self._pretrained
            pretrained = {*own.vocabulary.declared, own.bos_id, own.eos_id}
            added = dict(own.added)
            for key, token in self._added_tokens_decoder.items():
                if key not in pretrained or (token.special and split_special_tokens is False):
                    matching = {name: getattr(token, name) for name in MATCHING}
                    added[key] = AddedToken(token.content, token.special, matched=True, **matching)
            if split_special_tokens:
                added |= {key: replace(token, matched=False) for key, token in added.items() if token.special}
            self._tokenizers[split_special_tokens] = own.with_added(added)
        return self._tokenizers[split_special_tokens]

    def _convert_token_to_id(self, token: str) -> int | None:
        token_id = self._pretrained.vocabulary.id_of(token)
        return self._added_tokens_encoder.get(str(self.unk_token)) if token_id is None else token_id

    def _convert_id_to_token(self, index: int) -> str:
        # Ids that have no token need distinct names, since the next new id is the number of names.
        return self._pretrained.vocabulary.token_of(index) or f"<|unused {index}|>"

    def _decode(
        self,
        token_ids: int | list[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **options: Any,
    ) -> str:
        _refuse_options(options)
        ids, own = [token_ids] if isinstance(token_ids, int) else token_ids, self._get_tokenizer(None)
        special = {key: token.content for key, token in self._added_tokens_decoder.items() if token.special}
        if skip_special_tokens:
            text = own.decode(ids)
        else:
            text = "".join(
                "".join(special[key] for key in run) if is_special else own.decode(run)
                for is_special, run in groupby(ids, special.__contains__)
            )
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        return self.clean_up_tokenization(text) if clean_up_tokenization_spaces else text


def _refuse_options(options: dict[str, Any]) -> None:
    if unknown := sorted(name for name, value in options.items() if value):
        raise UserError(f"This tokenizer does not support {' or '.join(unknown)}. Leave it out.")
