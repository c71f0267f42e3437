"""The report, the blocks that its pages are made of, and its one writer."""

import base64
import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from trapezia import __version__
from trapezia.errors import UserError
from trapezia.files import Format, atomic_file
from trapezia.tables import Table

FORMAT = Format("trapezia.report", 1)
SUFFIXES = (".html", ".md", ".csv", ".json")
IMAGE_TYPES = {"svg": "image/svg+xml", "png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg"}

NUMERIC_CELL = re.compile(r"[-+−–<\[]*([\d.].{0,32})?")
# What could begin inline markup, a cell or a formula in Markdown; and what could begin a block or a link.
MARKUP = re.compile(
    r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?!\d)|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\."
)


# The blocks of a page. page.html picks a block's layout by the name of its class.


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Caveats:
    items: Sequence[str]


@dataclass(frozen=True)
class Bar:
    """An interval on a scale from −1 to 1."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Differences:
    """A table whose columns are measure, baseline, arm, change, interval, units, p-value and verdict."""

    table: Table
    bars: Sequence[Bar | None]


@dataclass(frozen=True)
class Image:
    description: str
    content: bytes
    kind: str = "svg"  # a key of IMAGE_TYPES


@dataclass(frozen=True)
class Gallery:
    images: Sequence[Image]
    caption: str = ""
    wide: bool = False  # each image takes the page's width, not half of it


@dataclass(frozen=True)
class Fold:
    """Blocks under a heading that opens and closes."""

    title: str
    blocks: Sequence["Block"]
    open: bool = False


Block = str | Answer | Caveats | Table | Differences | Gallery | Fold


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    group: str = ""


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    summary: Sequence[Section]  # above the table of contents
    sections: Sequence[Section]


# The report


@dataclass(frozen=True, repr=False)
class Report:
    """A finished report of any kind. `print` shows its summary, and `write` saves it.

    Args:
        kind: Which report it is: that of `trapezia compare`, `tracking`, `aperture report` or
            `aperture compare`.
        findings: The keys of the JSON that belong to this kind.
        columns: The columns of the CSV.
        rows: The rows of the CSV, by column. `pandas.DataFrame(report.rows)` takes them.
        screen: The summary, as a terminal shows it.
        draw: Lays out the page. Drawing is slow, so it is called only if HTML or Markdown is written.
    """

    kind: Literal["compare", "tracking", "aperture", "readouts"]
    findings: Mapping[str, Any]
    columns: Sequence[str]
    rows: Sequence[Mapping[str, Any]]
    screen: Sequence[Table | str]
    draw: Callable[[], Document]

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.screen))

    @cached_property
    def document(self) -> Document:
        return self.draw()

    def to_json(self) -> dict[str, Any]:
        header = {"format": FORMAT.name, "version": FORMAT.version, "kind": self.kind}
        return {**header, "summary": str(self), **self.findings}

    def write(self, path: str | Path) -> None:
        """Write the report in the format that the suffix names: .html, .md, .csv or .json."""
        path = check_destination(path)
        match path.suffix.lower():
            case ".json":
                text = json.dumps(self.to_json(), indent=2) + "\n"
            case ".csv":
                text = render_csv(self.columns, self.rows)
            case ".html":
                text = render_html(self.document)
            case _:
                folder = path.with_name(f"{path.stem}-figures")
                text, images = render_markdown(self.document, folder.name)
                for name, content in images.items():
                    _write_file(folder / name, content)
        _write_file(path, text.encode(errors="replace"))  # Generated text can hold half of a surrogate pair.


def check_destination(destination: str | Path) -> Path:
    """Refuse a path that names no report format, or a JSON file that is not a report."""
    path = Path(destination).expanduser()
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise UserError(f"--out {path} must name a file that ends in one of {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".json" and path.exists():
        try:
            FORMAT.read(path)
        except UserError as error:
            # It may be a run's own run.json or result.json.
            raise UserError(f"--out {path} exists and is not a report.", "Name another file.") from error
    return path


def _write_file(path: Path, content: bytes) -> None:
    try:
        with atomic_file(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        problem = f"{path} cannot be written: {error.strerror}."
        raise UserError(problem, "Name another file with --out.") from error


# The formats


def render_csv(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    """Write rows as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""

    def escape(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({key: escape(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def render_html(document: Document) -> str:
    """Lay out one page, with no script and nothing to fetch."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "uri": _data_uri,
        "numeric": _find_numeric_columns,
    }
    return environment.get_template("page.html").render(document=document, version=__version__)


def _data_uri(image: Image) -> str:
    # As the source of an <img>, an evaluator's SVG can neither run a script nor restyle the page.
    return f"data:{IMAGE_TYPES[image.kind]};base64,{base64.b64encode(image.content).decode()}"


def _find_numeric_columns(table: Table) -> list[bool]:
    """Say which columns hold figures, which are set flush right."""
    columns = zip(*table.rows, strict=True) if table.rows else [() for _ in table.columns]
    return [index > 0 and all(map(NUMERIC_CELL.fullmatch, column)) for index, column in enumerate(columns)]


def render_markdown(document: Document, folder: str) -> tuple[str, dict[str, bytes]]:
    """Return the text, and by file name the images that it expects to find in `folder`."""
    images: dict[str, bytes] = {}
    parts = [f"# {_escape(document.title)}", _escape(document.subtitle)]
    for section in (*document.summary, *document.sections):
        if section.title:
            group = f" ({_escape(section.group)})" if section.group else ""
            parts.append(f"## {_escape(section.title)}{group}")
        parts += _markdown_blocks(section.blocks, quote(folder, errors="surrogateescape"), images)
    return "\n\n".join(part for part in parts if part) + "\n", images


def _markdown_blocks(blocks: Sequence[Block], folder_url: str, images: dict[str, bytes]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Answer(text):
                yield f"**{_escape(text)}**"
            case Caveats(items):
                yield "\n".join(f"- {_escape(item)}" for item in items)
            case Differences(table, _) | (Table() as table):
                header, *rows = (
                    f"| {' | '.join(map(_escape, row))} |" for row in (table.columns, *table.rows)
                )
                yield table.title and f"### {_escape(table.title)}"
                yield "\n".join([header, "|" + "---|" * len(table.columns), *rows])
                yield _escape(table.note)
            case Gallery():
                links = []
                for image in block.images:
                    name = f"{len(images) + 1:03d}.{image.kind}"
                    images[name] = image.content
                    links.append(f"![{_escape(image.description)}]({folder_url}/{name})")
                yield from ("\n".join(links), _escape(block.caption))
            case Fold(title, inner, is_open):
                summary = html.escape(" ".join(title.split()))
                yield f"<details{' open' if is_open else ''}><summary>{summary}</summary>"
                yield from (*_markdown_blocks(inner, folder_url, images), "</details>")
            case str():
                yield _escape(block)


def _escape(text: str) -> str:
    """Make text show as itself in Markdown, on one line."""
    escaped = MARKUP.sub(lambda match: "\\" + match[0], " ".join(text.split()))
    return html.escape(escaped, quote=False)
