"""How many tokens a file will give, judged from its start."""

from collections.abc import Callable

from trapezia.data.pieces import Piece
from trapezia.data.reading import Reader, SourceFile
from trapezia.data.tokenizer import Tokenizer

READ_CHARACTERS = 1 << 24
EXCERPTS = 100
EXCERPT_CHARACTERS = 500
CAUTIOUS_BYTES_PER_TOKEN = 5.0  # Large vocabularies give 4 to 5 on English.


def estimate_tokens_per_byte(
    file: SourceFile,
    text_field: str | None,
    encoding: str | None,
    tokenizer: Tokenizer | None,
    check: Callable[[], None] = lambda: None,
) -> float:
    """For each byte as stored; 0 if no text is found. Reading runs ahead of the text, so it errs low."""
    excerpts, characters, stored = [], 0, file.size
    with file.open(check) as stream:
        for number, piece in enumerate(Reader(encoding).pieces(file.name, stream, text_field)):
            if isinstance(piece, Piece) and not piece.is_blank:
                middle = max(0, len(piece.text) - EXCERPT_CHARACTERS) // 2
                excerpts.append(piece.text[middle : middle + EXCERPT_CHARACTERS])
                characters += len(piece.text)
            if characters >= READ_CHARACTERS or number >= 100_000:
                stored = stream.tell()
                break
    if not characters:
        return 0.0
    sample = "".join(excerpts[:: 1 + len(excerpts) // EXCERPTS])
    tokens = len(tokenizer.encode(sample)) if tokenizer else len(sample.encode()) / CAUTIOUS_BYTES_PER_TOKEN
    return tokens / len(sample) * characters / stored
