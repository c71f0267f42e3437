"""What is seen, against Pillow and against frames made by hand."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from support.media_files import grey, noise, write_video
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError

SIZE = 32
ENCODER = Encoder(MediaRecipe(picture_size=SIZE, patch=8))
CORNERS = np.array([[(250, 0, 0), (0, 250, 0)], [(0, 0, 250), (250, 250, 0)]], np.uint8)
QUARTERS = CORNERS.repeat(32, 0).repeat(48, 1)
# A real photograph's margin: the two libraries scale and upsample colour a little differently.
MEAN_ERROR = 3


def seen(path, kind="image"):
    return next(ENCODER.pieces(MediaPart(kind, path))).pixels.astype(int)


def corners(pixels):
    return np.asarray(pixels, int)[[2, -3]][:, [2, -3]]


def by_pillow(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, (128, 128, 128)), image)
    return np.asarray(flat.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BOX), int)


@pytest.mark.parametrize("name", ["astronaut.png", "chelsea.png", "rocket.jpg"])
def test_real_photographs(shared, name):
    path = shared / "data" / "media" / name
    assert np.abs(seen(path) - by_pillow(path)).mean() < MEAN_ERROR


@pytest.mark.parametrize(("magic", "channels"), [(b"P6", 3), (b"P5", 1)])
def test_a_netpbm_header_on_one_line(tmp_path, magic, channels):
    (path := tmp_path / "picture").write_bytes(magic + b" 96 64 255 " + QUARTERS[..., :channels].tobytes())
    assert np.abs(corners(seen(path)) - CORNERS[..., :channels]).max() <= 2
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match="truncated"):
        seen(path)


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *(("png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *(("jpg", mode) for mode in ("L", "RGB", "CMYK")),
        *(("tiff", mode) for mode in ("L", "RGBA", "CMYK")),
        *((suffix, "RGB") for suffix in ("bmp", "ppm", "jp2", "avif")),
        ("gif", "P"),
        ("webp", "RGBA"),
    ],
)
def test_every_kind_of_pixel(tmp_path, suffix, mode):
    alpha = np.broadcast_to(np.linspace(0, 255, 96).astype(np.uint8)[:, None], (64, 96, 1))
    image = Image.fromarray(np.dstack([QUARTERS, alpha]))
    path = tmp_path / f"picture.{suffix}"
    image = (
        image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode, dither=Image.Dither.NONE)
    )
    image.save(path, **({"transparency": image.getpixel((0, 0))} if mode == "P" else {}))
    assert np.abs(seen(path) - by_pillow(path)).mean() < MEAN_ERROR


def test_sixteen_bits(tmp_path):
    Image.fromarray(np.full((40, 40), 257 * 60, np.uint16)).save(tmp_path / "deep.png")
    assert np.abs(seen(tmp_path / "deep.png") - 60).max() <= 1


def test_hidden_colours_do_not_show(tmp_path):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[::2], pixels[1::2] = (255, 0, 0, 0), (0, 0, 0, 255)
    Image.fromarray(pixels).save(tmp_path / "stripes.png")
    assert np.abs(seen(tmp_path / "stripes.png") - 64).max() <= 1


@pytest.mark.parametrize(
    ("name", "codec", "layout"), [("a.mkv", "ffv1", "bgra"), ("a.webm", "libvpx-vp9", "yuva420p")]
)
def test_video_with_alpha(tmp_path, name, codec, layout):
    frame = np.dstack([grey(0), np.zeros((32, 48), np.uint8)])
    frame[16:, :, 3] = 255
    pixels = seen(write_video(tmp_path / name, [frame] * 2, codec=codec, layout=layout), "video")
    assert np.abs(corners(pixels) - np.array([128, 0])[:, None, None]).max() <= 2


@pytest.mark.parametrize("layout", ["gray", "gray16le", "yuv420p", "yuv444p10le"])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
def test_video_levels(tmp_path, layout, color_range):
    frame = av.VideoFrame.from_ndarray(grey(40), "rgb24").reformat(format=layout, dst_color_range=color_range)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=48, height=32, pix_fmt=layout)
        stream.codec_context.color_range = color_range
        container.mux(stream.encode(frame) + stream.encode())
    assert np.abs(seen(tmp_path / "a.mkv", "video") - 40).max() <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"photo.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()  # It once crashed PyAV.
    Image.fromarray(QUARTERS).save(path, exif=exif, icc_profile=profile)
    assert np.abs(corners(seen(path)) - corners(by_pillow(path))).max() < 30


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [(p, 0, 0, q) for p in (1, -1) for q in (1, -1)] + [(0, p, q, 0) for p in (1, -1) for q in (1, -1)],
)
def test_display_matrix(tmp_path, a, b, c, d):
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    path = write_video(tmp_path / "a.mov", [QUARTERS] * 9, codec="png", layout="rgb24", matrix=matrix)
    expected = np.zeros_like(CORNERS)
    for x, y in [(-1, -1), (-1, 1), (1, -1), (1, 1)]:  # as ISO 14496-12 defines the matrix
        expected[int(b * x + d * y > 0), int(a * x + c * y > 0)] = CORNERS[int(y > 0), int(x > 0)]
    pictures = list(ENCODER.pieces(MediaPart("video", path)))
    assert [corners(picture.pixels).tolist() for picture in pictures] == [expected.tolist()] * 2


def test_a_real_rotated_clip(shared):
    path = shared / "data" / "media" / "nasa_13013_rotated.mp4"
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    assert frame.rotation == 90  # anticlockwise, as Pillow turns
    expected = frame.to_image().rotate(90, expand=True).resize((SIZE, SIZE), Image.Resampling.BOX)
    assert np.abs(seen(path, "video") - np.asarray(expected)).mean() < MEAN_ERROR


def test_wide_pixels_give_what_square_ones_do(tmp_path):
    narrow = write_video(tmp_path / "a.mkv", [QUARTERS[:, ::3].copy()], sample_aspect_ratio=Fraction(3))
    assert (
        np.abs(seen(narrow, "video") - seen(write_video(tmp_path / "b.mkv", [QUARTERS]), "video")).max() <= 1
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 3)])
def test_extreme_shapes(tmp_path, size):
    Image.new("RGB", size, (10, 100, 200)).save(tmp_path / "a.png")
    assert np.abs(seen(tmp_path / "a.png") - (10, 100, 200)).max() <= 2


def test_each_token_holds_the_pixels_of_its_box(tmp_path):
    pixels = noise(height=SIZE, width=SIZE)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    [(is_sound, tokens)] = ENCODER.blocks(MediaPart("image", tmp_path / "a.png"))
    assert (is_sound, len(tokens), tokens.support.mass.unique().tolist()) == (False, 16, [1])
    boxes = torch.cat([tokens.support.lower, tokens.support.upper], 1).mul(SIZE).long().tolist()
    for features, (start, top, left, end, bottom, right) in zip(tokens.features, boxes, strict=True):
        assert start == end == 0
        np.testing.assert_allclose(features, pixels[top:bottom, left:right].ravel() / 127.5 - 1, atol=1e-6)
