"""Tell whether a media file is shorter than its own structure says.

FFmpeg reads most cut files up to the cut and reports an ordinary end. Its error flags and the stated duration
do not suffice: they miss a cut Ogg, GIF or WMV file, and a cut near the end of others. So the sizes and end
markers are checked here, by one function for each container, which returns True if the file is cut.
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
MAX_OGG_PAGE = 27 + 255 + 255 * 255
# In a JPEG's coded data, 0xFF is followed by 0 or by a restart marker. Anything else ends that data.
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def is_truncated(data: Bytes, demuxer: str) -> bool:
    """Check a file's bytes, given FFmpeg's name for its format. False if that gives no way to tell."""
    return demuxer in CHECKS and CHECKS[demuxer](data)


def _is_cut_mp4(data: Bytes) -> bool:
    """MP4 and QuickTime are a row of boxes, each of which states its size."""
    offset, kind = 0, b""
    while offset + 8 <= len(data) and data[offset + 4 : offset + 8].isalnum():
        size, kind = int.from_bytes(data[offset : offset + 4]), data[offset + 4 : offset + 8]
        if size == 1:
            size = int.from_bytes(data[offset + 8 : offset + 16])
        if size < 8:  # It runs to the end of the file.
            return False
        offset += size
    # Phones append data of their own, which may look like a box of any size.
    return kind == b"moof" or (offset > len(data) and kind in (b"mdat", b"moov"))


def _is_cut_riff(data: Bytes) -> bool:
    """WAV, AVI and AIFF are one chunk that states its size. A long AVI file is several."""
    if data[:4] == b"RF64":
        return 8 + int.from_bytes(data[20:28], "little") > len(data) + RIFF_SLACK
    offset = 0
    while (kind := data[offset : offset + 4]) in (b"RIFF", b"FORM"):
        size = int.from_bytes(data[offset + 4 : offset + 8], "little" if kind == b"RIFF" else "big")
        if any(size in sizes for sizes in UNKNOWN_SIZES):
            return False
        offset += 8 + size
    return offset > len(data) + RIFF_SLACK


def _is_cut_au(data: Bytes) -> bool:
    header, size = int.from_bytes(data[4:8]), int.from_bytes(data[8:12])
    return size != 0xFFFFFFFF and header + size > len(data)


def _is_cut_sphere(data: Bytes) -> bool:
    """A text header counts the samples. Some writers count those of all channels together."""
    header = data[:1024]
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d+)", header)}
    if b"embedded" in header or not header[8:16].strip().isdigit():  # The size of compressed audio varies.
        return False
    stored = len(data) - int(header[8:16])
    per_channel = fields.get(b"sample_count", 0) * fields.get(b"sample_n_bytes", 1)
    return stored != per_channel and stored < per_channel * fields.get(b"channel_count", 1)


def _is_cut_matroska(data: Bytes) -> bool:
    """A live recording leaves the sizes of the segment and its clusters open, so those are entered."""
    offset = 0
    while offset < len(data):
        name_end = offset + 9 - data[offset].bit_length()
        if name_end >= len(data):
            return True
        width = 9 - data[name_end].bit_length()
        if name_end - offset > 4 or width > 8:  # not an element: left to the demuxer
            return False
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[name_end : name_end + width]) & unknown
        is_whole_segment = data[offset:name_end] == MATROSKA_SEGMENT and size != unknown
        offset = name_end + width + (0 if size == unknown else size)
        if is_whole_segment:
            break
    return offset > len(data)


def _is_cut_ogg(data: Bytes) -> bool:
    """The last page must be whole. Its end-of-stream flag is not asked for: some recorders never set it."""
    offset = data.rfind(b"OggS\0", max(0, len(data) - MAX_OGG_PAGE))
    if offset < 0:
        return False
    if offset + 27 > len(data):
        return True
    body = offset + 27 + data[offset + 26]
    return body + sum(data[offset + 27 : body]) > len(data)


def _is_cut_mp3(data: Bytes) -> bool:
    """Most encoders put the number of bytes in a first, silent frame."""
    start = 0
    if data[:3] == b"ID3":
        start = 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False))
    header = re.search(
        rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", data[start : start + 64], re.DOTALL
    )
    # Some count the tag, and a tag editor may since have made it smaller.
    return header is not None and int.from_bytes(header[1]) > len(data) * 1.01


def _is_cut_mpegts(data: Bytes) -> bool:
    """Packets have 188 bytes and begin with "G". Some files pad them to 192 or 204."""
    endings = (data[-back - size : -back + 1 : size] for back, size in ((188, 188), (188, 192), (204, 204)))
    return b"GG" not in endings and any(data[-204:])


def _is_cut_flv(data: Bytes) -> bool:
    """Each tag gives its size at its start, and again after its end."""
    size = int.from_bytes(data[-4:])
    return size > len(data) or int.from_bytes(data[-3 - size : -size]) != size - 11


def _is_cut_asf(data: Bytes) -> bool:
    offset = data.find(ASF_FILE_PROPERTIES, 0, int.from_bytes(data[16:24], "little") % len(data))
    is_live = offset < 0 or any(flags & 1 for flags in data[offset + 88 : offset + 89])
    return not is_live and int.from_bytes(data[offset + 40 : offset + 48], "little") > len(data)


def _is_cut_jpeg(data: Bytes) -> bool:
    """Segments are stepped over, since a thumbnail inside one has an end marker of its own."""
    offset = 2
    while marker := JPEG_MARKER.search(data, offset):
        if marker[0] == b"\xff\xd9":
            return False
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return True


def _is_cut_png(data: Bytes) -> bool:
    return data.rfind(b"IEND") < 0


def _is_cut_gif(data: Bytes) -> bool:
    return b"\0;" not in data[-4096:].rstrip(b"\0")[-8:]


CHECKS: dict[str, Callable[[Bytes], bool]] = {
    "mov": _is_cut_mp4,
    "wav": _is_cut_riff,
    "avi": _is_cut_riff,
    "aiff": _is_cut_riff,
    "au": _is_cut_au,
    "nistsphere": _is_cut_sphere,
    "matroska": _is_cut_matroska,
    "ogg": _is_cut_ogg,
    "mp3": _is_cut_mp3,
    "mpegts": _is_cut_mpegts,
    "flv": _is_cut_flv,
    "asf": _is_cut_asf,
    "jpeg_pipe": _is_cut_jpeg,
    "mjpeg": _is_cut_jpeg,
    "png_pipe": _is_cut_png,
    "apng": _is_cut_png,
    "gif": _is_cut_gif,
}
