"""Sample a small study's text from its sources, and hold some long documents out of it."""

import json
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from trapezia.data.sources import read_documents
from trapezia.errors import UserError
from trapezia.study.config import STANDARD_LIBRARY, StudyData

# These folders of the standard library hold tests, tables and installed packages, which vary by machine.
NOT_LIBRARY = {
    *("site-packages", "dist-packages", "test", "tests"),
    *("idlelib", "lib2to3", "encodings", "pydoc_data"),
}
MOST_CHARACTERS = 20_000_000
LONG_CHARACTERS = 20_000  # A held-out document has at least so many.
KEPT_FOR_EACH_HELD_OUT = 3


def sample_text(data: StudyData) -> tuple[str, str]:
    """Return the training documents and the held-out documents, each as JSON lines."""
    # A copy of a held-out document must not stay behind.
    documents = list(dict.fromkeys(_take_first_characters(_read_sources(data))))
    needed = data.hold_out * (KEPT_FOR_EACH_HELD_OUT + 1)
    if len(_select_long(documents)) < needed:
        documents = _recut(documents)
    long = _select_long(documents)
    if not documents or len(long) < needed:
        raise UserError(
            f"{' '.join(data.sources)} has {sum(map(len, documents)):,} characters of distinct text, and "
            f"holding out {data.hold_out} long documents takes {needed * LONG_CHARACTERS:,}. Give more text."
        )
    held_out = [long[(2 * index + 1) * len(long) // (2 * data.hold_out)] for index in range(data.hold_out)]
    return _to_json_lines(text for text in documents if text not in held_out), _to_json_lines(held_out)


def _read_sources(data: StudyData) -> Iterator[str]:
    if STANDARD_LIBRARY in data.sources:
        yield from _read_standard_library()
    if set(data.sources) != {STANDARD_LIBRARY}:
        yield from (document.text for document in read_documents(data.source))


def _read_standard_library() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [entry for entry in sorted(root.iterdir()) if entry.name not in NOT_LIBRARY]
    for path in (path for top in tops for path in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if path.suffix == ".py" and NOT_LIBRARY.isdisjoint(path.relative_to(root).parts):
            text = path.read_text(encoding="utf-8", errors="replace")
            if text.strip():
                yield text


def _take_first_characters(texts: Iterable[str]) -> Iterator[str]:
    room = MOST_CHARACTERS
    for text in texts:
        yield text[:room]
        if (room := room - len(text)) <= 0:
            return


def _select_long(documents: list[str]) -> list[str]:
    return [text for text in documents if len(text) >= LONG_CHARACTERS]


def _recut(documents: list[str]) -> list[str]:
    """Cut one huge document, or many short ones, into passages that are just long enough."""
    text = "\n\n".join(documents)
    passages = (text[start : start + LONG_CHARACTERS] for start in range(0, len(text), LONG_CHARACTERS))
    return list(dict.fromkeys(passages))


def _to_json_lines(texts: Iterable[str]) -> str:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)
