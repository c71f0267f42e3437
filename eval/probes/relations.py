"""Facts in the format of the Relations data set (Hernandez et al., arXiv:2308.09124). Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.downloads import cache_folder, download_json
from trapezia.files import glob_paths, read_json

COMMIT = "1b9ec3cf2b8368e42bde7e80fcef384312a6ec07"
URL = f"https://raw.githubusercontent.com/evandez/relations/{COMMIT}/data/factual"
RELATIONS = (
    "company_hq",
    "country_capital_city",
    "person_occupation",
    "person_plays_pro_sport",
    "product_by_company",
)


@dataclass(frozen=True)
class Fact:
    relation: str  # the name of its file
    index: int  # among the file's samples
    prompt: str  # the first template, with the subject filled in
    object: str


def stage_relations() -> None:
    for path in _staged_files():
        download_json(f"{URL}/{path.name}", path, "give the files with --relations")


def relations_staged() -> bool:
    return all(path.is_file() for path in _staged_files())


def read_relations(locations: Sequence[str] | None) -> list[Fact]:
    """The facts in these files, folders or globs, or else in the study's five relations."""
    if not locations:
        stage_relations()
    paths = [path for location in locations for path in _files(location)] if locations else _staged_files()
    by_name: dict[str, Path] = {}
    for path in paths:
        if not (first := by_name.setdefault(path.stem, path)).samefile(path):
            raise UserError(f"{first} and {path} name the same relation. Rename one, or leave it out.")
    return [fact for _, path in sorted(by_name.items()) for fact in _facts(path)]


def _staged_files() -> list[Path]:
    return [cache_folder("relations") / COMMIT / f"{name}.json" for name in RELATIONS]


def _files(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if path.is_dir():
        found = [file for file in path.iterdir() if file.suffix.lower() == ".json" and file.name[0] != "."]
    else:
        found = [path] if path.exists() else glob_paths(str(path))
    if not found:
        raise UserError(f"--relations {location} names no JSON file. Give the files, or their folder.")
    return found


def _facts(path: Path) -> Iterator[Fact]:
    fields = read_json(path)
    templates, samples = fields.get("prompt_templates"), fields.get("samples")
    template = templates[0] if isinstance(templates, list) and templates else None
    if not isinstance(template, str) or "{}" not in template:
        raise UserError(f"{path} needs prompt_templates, a list whose first text has {{}} for the subject.")
    if not isinstance(samples, list) or not samples:
        raise UserError(f"{path} needs samples, a list of objects with a subject and an object.")
    for index, sample in enumerate(samples):
        subject, answer = _text(sample, "subject"), _text(sample, "object")
        if not subject or not answer:
            raise UserError(f"Sample {index + 1} of {path} needs a subject and an object, both as text.")
        yield Fact(path.stem, index, template.replace("{}", subject).rstrip(), answer)


def _text(sample: Any, key: str) -> str:
    """Empty if it is missing. A year may be written as a number."""
    value = sample.get(key) if isinstance(sample, dict) else None
    return str(value).strip() if type(value) in (str, int) else ""
