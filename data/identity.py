"""Identify a source by its content, so that a prepared set or a study notices when it changes.

An identity maps each local file to its SHA-256, and each hub data set to its commit, in reading order. It is
stored as sources.json, and `digests.describe_change` compares two.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trapezia.data import hub
from trapezia.data.archives import FORMATS, get_suffix
from trapezia.data.digests import compute_digests, describe_change
from trapezia.data.media.documents import Entry, lists_media, read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.readers import Reader
from trapezia.data.sources import Source, SourceFile, is_local, list_quietly, parse_hub_split
from trapezia.errors import UserError, is_transient
from trapezia.files import Format

SOURCES = "sources.json"
SOURCES_FORMAT = Format("trapezia.sources", 1)
UNREAD = "unread"  # A file past the budget decides no token, and is known by its size alone.


def identify_source(source: Source, with_media: bool = False) -> dict[str, str]:
    """Return the identity of a whole source.

    The clips that a list of media names are included. `with_media` is `prepare`'s flag of that name.
    """
    if is_local(source):
        files = list_quietly(source)
        return identify_media(source, files) if with_media or lists_media(source) else identify_files(files)
    identity: dict[str, str] = {}
    for location in source.locations:
        split = parse_hub_split(source, location)
        if split is None:
            identity |= identify_files(list_quietly(Source((location,))))
        elif re.fullmatch("[0-9a-f]{40}", split.revision or ""):  # A commit needs no network.
            identity[hub.DATASET_PREFIX + split.repository] = str(split.revision)
        else:
            identity |= identify_files(list_quietly(replace(source, locations=(location,))))
    return identity


def identify_files(files: Sequence[SourceFile], digests: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the identity of listed files. If `digests` are given, any other local file counts as unread."""
    if digests is None:
        digests = compute_digests(file.name for file in files if not file.is_remote)
    identity = {}
    for file in files:
        if file.is_remote:
            repository, commit, _ = hub.split_dataset_url(file.name)
            identity[hub.DATASET_PREFIX + repository] = commit
        else:
            identity[file.name] = digests.get(file.name, f"{UNREAD}, {file.size} bytes")
    return identity


def identify_media(
    source: Source, files: Sequence[SourceFile], check: Callable[[], None] = lambda: None
) -> dict[str, str]:
    """Return the identity of lists of media: the lists, and then each clip that can be read."""
    return compute_digests([*(file.name for file in files), *_list_clips(source, files, check)], check)


def write_identity(folder: Path, identity: Mapping[str, str]) -> None:
    """Store an identity as the folder's sources.json."""
    SOURCES_FORMAT.write(folder / SOURCES, {"files": identity})


def read_identity(folder: Path) -> dict[str, str] | None:
    """Read a folder's identity. One that was made by version 0.2 or earlier has none."""
    return SOURCES_FORMAT.read(folder / SOURCES)["files"] if (folder / SOURCES).is_file() else None


def find_source_change(
    stored: Mapping[str, str], source: Source, is_media: bool, check: Callable[[], None]
) -> str | None:
    """Say how the local files differ from those that were prepared. A location or a clip may be deleted."""
    local = [location for location in source.locations if not parse_hub_split(source, location)]
    if not (left := tuple(filter(_holds_files, local))):
        return None
    files = list_quietly(Source(left))
    if is_media:
        found = identify_media(source, files, check)
    else:
        read = (file.name for file in files if not stored.get(file.name, "").startswith(UNREAD))
        found = identify_files(files, compute_digests(read, check))

    def is_expected(name: str) -> bool:
        may_be_gone = len(left) < len(local) or (is_media and get_suffix(name) not in FORMATS)
        return not name.startswith(hub.DATASET_PREFIX) and (name in found or not may_be_gone)

    return describe_change({name: digest for name, digest in stored.items() if is_expected(name)}, found)


def _holds_files(location: str) -> bool:
    try:
        return bool(list_quietly(Source((location,))))
    except UserError as error:
        if is_transient(error):
            raise
        return False


def _list_clips(source: Source, files: Sequence[SourceFile], check: Callable[[], None]) -> Iterator[Path]:
    for entry in read_media_documents(files, source.text_field, Reader(source.encoding)):
        check()
        for part in entry.parts if isinstance(entry, Entry) else ():
            if isinstance(part, MediaPart) and _is_readable(part):
                yield part.path


def _is_readable(part: MediaPart) -> bool:
    """Whether a clip can be opened. If it cannot, decoding it reports why."""
    try:
        part.check_file()
        part.path.open("rb").close()
    except (UserError, OSError) as error:
        if is_transient(error):
            raise
        return False
    return True
