"""Whether a file is shorter than its own structure says.

FFmpeg reads most cut files up to the cut and reports an ordinary end, so the question is put to the bytes.
"""

import mmap
import re
from collections.abc import Callable

Bytes = bytes | mmap.mmap

# A program that writes to a pipe cannot go back to fill in the size, and leaves a huge one.
UNKNOWN_SIZES = (range(0x7F000000, 0x80001000), range(0xFFFFF000, 1 << 32))
RIFF_SLACK = 8  # Some writers count the header twice.
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
# In a JPEG's coded data, 0xFF is followed by 0 or by a restart marker. Anything else ends that data.
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def is_cut_short(data: Bytes, demuxer: str) -> bool:
    """False also where the format gives no way to tell."""
    return demuxer in CHECKS and CHECKS[demuxer](data)


def _boxes(data: Bytes) -> bool:
    """MP4 and QuickTime."""
    place, kind = 0, b""
    while place + 8 <= len(data) and data[place + 4 : place + 8].isalnum():
        size, kind = int.from_bytes(data[place : place + 4]), data[place + 4 : place + 8]
        if size == 1:
            size = int.from_bytes(data[place + 8 : place + 16])
        if size < 8:  # It runs to the end of the file.
            return False
        place += size
    # Phones append data of their own, which may look like a box of any size.
    return kind == b"moof" or (place > len(data) and kind in (b"mdat", b"moov"))


def _chunks(data: Bytes) -> bool:
    """WAV, AVI and AIFF. A long AVI file is several chunks."""
    if data[:4] == b"RF64":
        return 8 + int.from_bytes(data[20:28], "little") > len(data) + RIFF_SLACK
    place = 0
    while (kind := data[place : place + 4]) in (b"RIFF", b"FORM"):
        size = int.from_bytes(data[place + 4 : place + 8], "little" if kind == b"RIFF" else "big")
        if any(size in sizes for sizes in UNKNOWN_SIZES):
            return False
        place += 8 + size
    return place > len(data) + RIFF_SLACK


def _sun_audio(data: Bytes) -> bool:
    header, size = int.from_bytes(data[4:8]), int.from_bytes(data[8:12])
    return size != 0xFFFFFFFF and header + size > len(data)


def _matroska(data: Bytes) -> bool:
    """A live recording leaves the sizes of the segment and its clusters open, so those are entered."""
    place = 0
    while place < len(data):
        name_end = place + 9 - data[place].bit_length()
        if name_end >= len(data):
            return True
        width = 9 - data[name_end].bit_length()
        if name_end - place > 4 or width > 8:  # not an element: left to the demuxer
            return False
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[name_end : name_end + width]) & unknown
        is_whole_segment = data[place:name_end] == MATROSKA_SEGMENT and size != unknown
        place = name_end + width + (0 if size == unknown else size)
        if is_whole_segment:
            break
    return place > len(data)


def _ogg(data: Bytes) -> bool:
    """The last page must be whole. Its end-of-stream flag is not asked for: some recorders never set it."""
    place = data.rfind(b"OggS\0", max(0, len(data) - LONGEST_OGG_PAGE))
    if place < 0:
        return False
    if place + 27 > len(data):
        return True
    body = place + 27 + data[place + 26]
    return body + sum(data[place + 27 : body]) > len(data)


def _mp3(data: Bytes) -> bool:
    """Most encoders put the number of bytes in a first, silent frame."""
    start = 0
    if data[:3] == b"ID3":
        start = 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False))
    header = re.search(
        rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", data[start : start + 64], re.DOTALL
    )
    # Some count the tag, and a tag editor may since have made it smaller.
    return header is not None and int.from_bytes(header[1]) > len(data) * 1.01


def _transport_stream(data: Bytes) -> bool:
    """Packets of 188 bytes, each led by "G", and in some files padded to 192 or 204."""
    endings = (data[-back - size : -back + 1 : size] for back, size in ((188, 188), (188, 192), (204, 204)))
    return b"GG" not in endings and any(data[-204:])


def _flv(data: Bytes) -> bool:
    """Each tag gives its size at its start, and again after its end."""
    size = int.from_bytes(data[-4:])
    return size > len(data) or int.from_bytes(data[-3 - size : -size]) != size - 11


def _asf(data: Bytes) -> bool:
    place = data.find(ASF_FILE_PROPERTIES, 0, int.from_bytes(data[16:24], "little") % len(data))
    is_live = place < 0 or any(flags & 1 for flags in data[place + 88 : place + 89])
    return not is_live and int.from_bytes(data[place + 40 : place + 48], "little") > len(data)


def _jpeg(data: Bytes) -> bool:
    """Segments are stepped over, since a thumbnail inside one has an end marker of its own."""
    place = 2
    while marker := JPEG_MARKER.search(data, place):
        if marker[0] == b"\xff\xd9":
            return False
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return True


def _png(data: Bytes) -> bool:
    return data.rfind(b"IEND") < 0


def _gif(data: Bytes) -> bool:
    return b"\0;" not in data[-4096:].rstrip(b"\0")[-8:]


CHECKS: dict[str, Callable[[Bytes], bool]] = {
    "mov": _boxes,
    "wav": _chunks,
    "avi": _chunks,
    "aiff": _chunks,
    "au": _sun_audio,
    "matroska": _matroska,
    "ogg": _ogg,
    "mp3": _mp3,
    "mpegts": _transport_stream,
    "flv": _flv,
    "asf": _asf,
    "jpeg_pipe": _jpeg,
    "mjpeg": _jpeg,
    "png_pipe": _png,
    "apng": _png,
    "gif": _gif,
}
