"""One image, audio recording or video in a document: which file it is, and which span of it."""

import math
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from trapezia.errors import MachineFault, UserError, is_transient

MediaType = Literal["image", "audio", "video"]
MEDIA_TYPES: tuple[MediaType, ...] = get_args(MediaType)

MAX_BYTES = 64 << 30
MAX_PIXELS = 1 << 27
MAX_SECONDS = 12 * 3600
MAX_FPS = 1000

IMAGE_SUFFIXES = ".avif .bmp .heic .jfif .jp2 .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
AUDIO_SUFFIXES = ".aac .ac3 .aif .aiff .amr .au .flac .m4a .m4b .mka .mp3 .oga .ogg .opus .sph .wav .wma"
VIDEO_SUFFIXES = ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .webm .wmv"
SUFFIXES = tuple(f"{IMAGE_SUFFIXES} {AUDIO_SUFFIXES} {VIDEO_SUFFIXES}".split())
# One letter before a colon is a Windows drive, and a colon alone is legal in a name.
URL = re.compile(r"[a-z][a-z0-9+.-]+://|data:\w+/", re.IGNORECASE)


@dataclass(frozen=True)
class MediaPart:
    """A local media file, or a span of one.

    `start` and `end` are seconds on the file's clock. The times of the part's tokens count from `start`.
    With `fps`, the path is a folder of images, which are a video's frames at that rate.
    """

    type: MediaType
    path: Path
    start: float | None = None
    end: float | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.type not in MEDIA_TYPES:
            raise UserError(f"The type of {self.path} is {self.type!r}, and must be image, audio or video.")
        for name, value in (("start", self.start), ("end", self.end)):
            if value is None:
                continue
            if self.type == "image":
                raise UserError(f"{self.path} is an image, which has no {name}. Leave it out.")
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
                raise UserError(f"The {name} of {self.path} is {value!r}, and must be seconds from 0 up.")
        start, end = self.span
        if end <= start:
            raise UserError(f"The end of {self.path} is {end:g} s, and must be after its start, {start:g} s.")
        if (fps := self.fps) is not None and (type(fps) not in (int, float) or not 0 < fps <= MAX_FPS):
            raise UserError(f"The fps of {self.path} is {fps!r}, and must be a number from 0 to {MAX_FPS:,}.")

    @property
    def span(self) -> tuple[float, float]:
        """The start and the end in seconds, which are 0 and infinity if they were not given."""
        return self.start or 0.0, math.inf if self.end is None else self.end

    def list_files(self) -> list["MediaPart"]:
        """Return the part itself, or a folder's frames in the order of the numbers in their names."""
        if self.fps is None:
            return [self]
        try:
            paths = [path for path in self.path.iterdir() if not path.name.startswith(".")]
        except OSError as error:
            raise explain_read_error(self.path, error) from error
        frames = sorted((path for path in paths if guess_media_type(path) == "image"), key=_split_numbers)
        if not frames:
            raise UserError(f"{self.path} is a folder with no images. Name a video, or a folder of frames.")
        return [MediaPart("image", path) for path in frames]

    def check_file(self) -> os.stat_result:
        """Refuse a file that is missing, empty, too large or not a regular one, and return its status."""
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise UserError(
                f"{self.path} does not exist. A path in a list counts from the list's folder."
            ) from error
        except OSError as error:
            raise explain_read_error(self.path, error) from error
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{self.path} is not a regular file. Media paths name local files.")
        if status.st_size == 0:
            raise UserError(f"{self.path} is empty. Copy it again.")
        if status.st_size > MAX_BYTES:
            raise UserError(f"{self.path} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it.")
        return status


def _split_numbers(path: Path) -> list[str | int]:
    """Give the key by which 2.jpg comes before 10.jpg."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split("([0-9]+)", path.name))]


def resolve_media_path(text: str, folder: Path = Path()) -> Path:
    """Return the absolute path that a user wrote, counted from `folder`. A URL is refused."""
    if URL.match(text.strip()):
        raise UserError(f"{text[:200]} is a URL, and media paths are local files only. Download it first.")
    # Path.expanduser would raise on a name such as ~draft.mp4.
    return (folder / os.path.expanduser(text)).absolute()  # noqa: PTH111


def guess_media_type(path: Path) -> MediaType:
    """Guess the type from the extension. The default is video, which takes whatever streams a file has."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES.split():
        return "image"
    return "audio" if suffix in AUDIO_SUFFIXES.split() else "video"


def explain_read_error(path: Path, error: OSError) -> UserError:
    """Word an error of the system, as a `MachineFault` if another attempt may not meet it."""
    kind = MachineFault if is_transient(error) else UserError
    return kind(f"{path} cannot be read: {error.strerror}.")
