"""A finished evaluation on disk.

Its folder holds records.jsonl, with one record for each item, and result.json, with the settings that they
were measured with and their summary. result.json is written last, and marks the result as finished.
"""

import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from trapezia.errors import UserError
from trapezia.files import Format, publish, write_text
from trapezia.tables import Table

FORMAT = Format("trapezia.evaluation", 1)
RESULT_FILE = "result.json"
RECORDS_FILE = "records.jsonl"
EARLIER_FOLDER = "earlier"  # holds the results that this folder held before, each under its key
OUTSIDE_RUNS = Path("evaluations")  # holds the results of models that are in no run
OUT_OF_RANGE = "out_of_range"  # in a summary: the lengths for which the model lacks the positions
MAX_SLUG_LENGTH = 60

Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What an evaluation measured, and with what."""

    evaluator: str
    protocol: Mapping[str, Any]
    data: Mapping[str, Any]  # source, fingerprint
    tokenizer: str
    precision: str
    backend: str
    model: Mapping[str, Any]  # source, step, tokens, fingerprint
    intervention: str | None = None
    intervention_code: str | None = None  # a fingerprint, where it is the user's own
    limit: int | None = None

    @property
    def key(self) -> str:
        """A digest that is equal for settings whose records may be pooled, wherever the files lie."""
        identity = {field.name: getattr(self, field.name) for field in fields(Settings)}
        identity |= {"data": self.data.get("fingerprint"), "model": self.model.get("fingerprint")}
        if "lm_eval" in self.data:  # its version, since it does the scoring
            identity["lm_eval"] = self.data["lm_eval"]
        return fingerprint([json.dumps(identity, sort_keys=True)])

    @property
    def variant(self) -> str:
        """A digest of what was asked of the model, which tells apart the results on one checkpoint."""
        asked = [self.evaluator, self.protocol, self.data.get("fingerprint"), self.precision, self.limit]
        asked += [self.intervention, self.intervention_code]
        return fingerprint([json.dumps(asked, sort_keys=True)])[:8]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Settings):
    """A finished evaluation: its settings, its records and their summary."""

    summary: Mapping[str, Any]  # what --json prints
    records: Sequence[Record]
    folder: Path
    tables: Sequence[Table] = ()
    figures: Sequence[str] = ()  # images in the folder, for the report
    files: Sequence[str] = ()  # whatever else the evaluator wrote there
    # Only a user's evaluator stores these two, since a report must not import its code.
    title: str | None = None
    measures: Sequence[Mapping[str, Any]] | None = None


def fingerprint(contents: Iterable[str | bytes | memoryview]) -> str:
    """Digest a sequence of texts or bytes into 16 hex digits."""
    digest = hashlib.sha256()
    for content in contents:
        raw = content.encode(errors="surrogatepass") if isinstance(content, str) else content
        digest.update(hashlib.sha256(raw).digest())
    return digest.hexdigest()[:16]


def slug(text: str) -> str:
    """Make a folder name of any text. If the name cannot spell the text out, it ends in a digest of it."""
    plain = re.sub(r"[^\w.=+-]+", "-", text).strip("-.")
    if plain == text.replace("/", "-").replace(":", "-") and 0 < len(plain) <= MAX_SLUG_LENGTH:
        return plain
    return f"{plain[:MAX_SLUG_LENGTH]}-{fingerprint([text])[:6]}".lstrip("-")


def is_finished(folder: Path) -> bool:
    return (folder / RESULT_FILE).is_file()


def read_settings(folder: Path) -> Settings | None:
    """Read the settings of the finished result in a folder, if there is one, without its records."""
    path = folder / RESULT_FILE
    if not is_finished(folder):
        return None
    stored = FORMAT.read(path)
    try:
        return Settings(
            **{field.name: stored[field.name] for field in fields(Settings) if field.name in stored}
        )
    except TypeError as error:
        raise UserError(f"{path} is damaged ({error}). Delete the folder and evaluate again.") from error


def has_result(folder: Path, settings: Settings) -> bool:
    """Whether a result with these settings is finished: in the folder, set aside in it, or beside it."""
    places = folder, folder / EARLIER_FOLDER / settings.key, variant_folder(folder, settings)
    for place in places:
        with suppress(UserError):  # The first rank may be replacing it.
            if (found := read_settings(place)) and found.key == settings.key:
                return True
    return False


def variant_folder(folder: Path, settings: Settings) -> Path:
    """Return where a result goes when its usual folder belongs to one on other data or settings."""
    return folder.parent / f"{folder.name}-{settings.variant}"


def match_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Give each result the name under which it is compared with those of other runs and steps.

    It is the folder's, unless the same variant has a longer one elsewhere: the plain name goes to whichever
    variant a checkpoint met first.
    """
    taken, names = {folder.name for folder in folders}, {}
    for folder in folders:
        has_variants = any(name.startswith(f"{folder.name}-") for name in taken)
        settings = read_settings(folder) if has_variants else None
        longer = variant_folder(folder, settings).name if settings else None
        names[folder] = longer if longer in taken and longer is not None else folder.name
    return names


def read_result(folder: Path) -> Evaluation:
    """Read the finished result in a folder, with its records."""
    path = folder / RESULT_FILE
    if not is_finished(folder):
        raise UserError(f"{folder} holds no finished evaluation. Run the evaluator to its end.")
    stored = FORMAT.read(path)
    records, expected = _read_records(folder / RECORDS_FILE), stored.pop("items", None)
    if expected is not None and len(records) != expected:
        raise UserError(
            f"{folder / RECORDS_FILE} has {len(records)} of its {expected} records. "
            "Delete the folder and evaluate again."
        )
    known = {field.name: stored[field.name] for field in fields(Evaluation) if field.name in stored}
    try:
        known["tables"] = [Table(**table) for table in stored.get("tables", ())]
        return Evaluation(**known, records=records, folder=folder)
    except TypeError as error:
        raise UserError(f"{path} is damaged ({error}). Delete the folder and evaluate again.") from error


def write_result(evaluation: Evaluation) -> None:
    """Write the records, and last the file that marks them finished."""
    lines = "".join(json.dumps(record) + "\n" for record in evaluation.records)
    write_text(evaluation.folder / RECORDS_FILE, lines)
    stored = {field.name: getattr(evaluation, field.name) for field in fields(Evaluation)}
    del stored["folder"], stored["records"]
    if evaluation.measures is None:
        del stored["title"], stored["measures"]
    stored |= {"tables": [asdict(table) for table in evaluation.tables], "items": len(evaluation.records)}
    FORMAT.write(evaluation.folder / RESULT_FILE, {"key": evaluation.key, **stored})


def set_aside(evaluation: Evaluation) -> Path:
    """Move a result into a subfolder of its own, to make room for one with other settings."""
    folder = evaluation.folder
    names = [RESULT_FILE, RECORDS_FILE, *evaluation.figures, *evaluation.files]
    paths = [folder / name for name in names if (folder / name).is_file()]
    kept = folder / EARLIER_FOLDER / evaluation.key
    if not kept.exists():
        draft = kept.with_name(f".{secrets.token_hex(4)}.tmp")
        for path in paths:
            copy = draft / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
        publish(draft, kept)
    for path in paths:
        path.unlink()
    return kept


def _read_records(path: Path) -> list[Record]:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Delete the folder and evaluate again.") from error
