"""The first tokens of each long book, which the state and phase probes follow."""

from trapezia.errors import UserError
from trapezia.eval.books import Books, Window


def openings(books: Books, length: int) -> list[Window]:
    found = [
        books.window(book, 0, length) for book, tokens in enumerate(books.tokens) if len(tokens) >= length
    ]
    if not found:
        raise UserError(
            f"No book in {books.name} has {length:,} tokens: the longest has {books.longest():,}. "
            "Ask for a shorter length, or give longer books."
        )
    return found
