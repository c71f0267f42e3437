"""What a source holds, as a digest for each file. A hub data set is identified by its commit."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trapezia.data import hub
from trapezia.data.digests import file_digests
from trapezia.data.media.documents import Entry, list_quietly, lists_media, read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.reading import Reader, SourceFile
from trapezia.data.sources import Source, hub_split, is_local


def source_identity(source: Source, with_media: bool = False) -> dict[str, str]:
    """A digest for each name, in reading order. Compare two with `digests.describe_change`.

    The clips that a list of media names are included. `with_media` is `prepare`'s flag of that name.
    """
    if is_local(source):
        files = list_quietly(source)
        clips = _media_paths(source, files) if with_media or lists_media(source) else ()
        return file_digests([*(file.name for file in files), *clips])
    identity = {}
    for location in source.locations:
        split = hub_split(source, location)
        if split is None:
            identity |= files_identity(list_quietly(Source((location,))))
        elif re.fullmatch("[0-9a-f]{40}", split.revision or ""):  # needs no network
            identity[hub.DATASET_PREFIX + split.repository] = str(split.revision)
        else:
            identity |= files_identity(list_quietly(replace(source, locations=(location,))))
    return identity


def files_identity(files: Sequence[SourceFile], check: Callable[[], None] = lambda: None) -> dict[str, str]:
    """As `source_identity`, for files that are already listed."""
    local = file_digests((file.name for file in files if not file.is_remote), check)
    identity = {}
    for file in files:
        if file.is_remote:
            repository, commit, _ = hub.split_dataset_url(file.name)
            identity[hub.DATASET_PREFIX + repository] = commit
        else:
            identity[file.name] = local[file.name]
    return identity


def _media_paths(source: Source, files: Sequence[SourceFile]) -> Iterator[Path]:
    for entry in read_media_documents(files, source.text_field, Reader(source.encoding)):
        parts = entry.parts if isinstance(entry, Entry) else ()
        yield from (part.path for part in parts if isinstance(part, MediaPart) and part.path.is_file())
