"""Train a SentencePiece model that gives back any text exactly."""

import io
import random
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import chdir
from itertools import islice
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data.formats import BadRecord
from trapezia.data.sources import Source, read_pieces
from trapezia.data.tokenizer import load_tokenizer
from trapezia.data.vocabularies import SPACE_MARK, SentencePiece
from trapezia.errors import UserError
from trapezia.files import atomic_file

PASSAGE_CHARACTERS = 1000
DEFAULT_SAMPLE_CHARACTERS = 50_000_000
READ_PER_SAMPLED = 100  # This bounds the time spent on a corpus of terabytes.
RESERVED_IDS = 3 + 256  # <unk>, <s>, </s> and the bytes
# SentencePiece writes a space as U+2581, so a real U+2581 would come back as a space. The model's own
# rules exchange it for a noncharacter and back, and escape the noncharacters in turn.
ESCAPES = {"2581": "FDD0", "FDD0": "FDD1 FDD0", "FDD1": "FDD1 FDD1"}


def train_tokenizer(
    source: Source, out: Path, vocab_size: int, sample_characters: int, skip_bad: bool = False
) -> dict[str, Any]:
    """Train a model on a sample of the source, write it to `out` and return a summary of it.

    The same text and size always give the same file.
    """
    _check_vocab_size(vocab_size)
    if out.is_dir() or out.suffix.lower() != ".model":
        raise UserError(f"--out is {out}, and should be a file whose name ends in .model.")
    passages = sample_passages(_read_texts(source, skip_bad), sample_characters)
    if not passages:
        raise UserError(f"{' '.join(source.locations)} holds no text.")
    characters = sum(map(len, passages))
    console.log(f"Training {vocab_size:,} ids on {characters:,} characters.")
    with atomic_file(out) as draft:
        draft.write_bytes(train_sentencepiece(passages, vocab_size))
    tokenizer, trial = load_tokenizer(out), passages[:: 1 + len(passages) // 200]
    return {
        "vocab_size": tokenizer.vocab_size,
        "fingerprint": tokenizer.fingerprint,
        "characters": characters,
        "bytes_per_token": len("".join(trial).encode()) / sum(map(len, tokenizer.encode_batch(trial))),
    }


def sample_passages(texts: Iterable[str], characters: int) -> list[str]:
    """Draw about `characters` of text evenly from the texts, by reservoir sampling."""
    room, draw = max(1, characters // PASSAGE_CHARACTERS), random.Random(0)
    sample: list[str] = []
    for seen, passage in enumerate(islice(_split_passages(texts), room * READ_PER_SAMPLED)):
        if seen < room:
            sample.append(passage)
        elif (place := draw.randrange(seen + 1)) < room:
            sample[place] = passage
    return sample


def train_sentencepiece(passages: list[str], vocab_size: int) -> bytes:
    """Train a BPE model with byte fallback, which keeps all white space and normalises nothing."""
    model = _train(passages, vocab_size)
    if SentencePiece(model).id_of(SPACE_MARK) is None:
        # A rare space falls back to the bytes of its mark, which decode to the mark. The model records
        # this option, so it is given only where needed, and other texts keep their fingerprints.
        model = _train([*passages, " "], vocab_size, required_chars=SPACE_MARK)
    return model


def _train(passages: list[str], vocab_size: int, **options: Any) -> bytes:
    import sentencepiece

    model = io.BytesIO()
    # The model records its rule files' paths. Relative ones keep it the same from run to run.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("escape").write_text("".join(f"{plain}\t{escaped}\n" for plain, escaped in ESCAPES.items()))
        Path("unescape").write_text("".join(f"{escaped}\t{plain}\n" for plain, escaped in ESCAPES.items()))
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(passages),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                byte_fallback=True,
                normalization_rule_tsv="escape",
                denormalization_rule_tsv="unescape",
                add_dummy_prefix=False,
                remove_extra_whitespaces=False,
                allow_whitespace_only_pieces=True,
                split_digits=True,
                max_sentence_length=8 * PASSAGE_CHARACTERS,
                num_threads=1,  # The model records it, and BPE uses no more.
                minloglevel=2,
                **options,
            )
        except (RuntimeError, ValueError) as error:
            raise _explain_error(str(error), vocab_size) from error
    return model.getvalue()


def _check_vocab_size(vocab_size: int) -> None:
    if not RESERVED_IDS < vocab_size <= 1 << 20:
        raise UserError(
            f"--vocab_size is {vocab_size}. It must exceed the {RESERVED_IDS} ids of the bytes and special "
            f"tokens, and be at most {1 << 20:,}."
        )


def _read_texts(source: Source, skip_bad: bool) -> Iterator[str]:
    with console.progress("reading documents", None) as progress:
        for piece in read_pieces(source):
            if isinstance(piece, BadRecord):
                if not skip_bad:
                    raise UserError(f"{piece.cause}.", "Fix it, or add --skip_bad.")
                console.warn(f"Skipped {piece.cause}.")
            elif not piece.is_blank:
                progress.advance(int(piece.is_last))
                yield piece.text


def _split_passages(texts: Iterable[str]) -> Iterator[str]:
    """Cut texts into short passages, before a space where there is one."""
    for text in texts:
        start = 0
        while start < len(text):
            end = start + PASSAGE_CHARACTERS
            if end < len(text) and (space := text.rfind(" ", start + PASSAGE_CHARACTERS // 2, end)) > 0:
                end = space
            yield text[start:end]
            start = end


def _explain_error(message: str, vocab_size: int) -> UserError:
    """Reword an error of SentencePiece's trainer."""
    if most := re.search(r"value <= (\d+)", message):
        return UserError(
            f"--vocab_size is {vocab_size}, and this text gives at most {most[1]}. Lower it, or add text."
        )
    if least := re.search(r"required_chars\. \d+ vs (\d+)", message):
        return UserError(f"--vocab_size is {vocab_size}, and this text's alphabet needs at least {least[1]}.")
    return UserError(f"SentencePiece cannot train on this text: {message.strip()}")
