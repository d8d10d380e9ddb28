"""Colour modes, bit depths, rotation and the pixel limit."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from data.miniatures import save
from stabgap import DataError
from stabgap.data.images.decoding import Framing, open_image

ORANGE, GREY, WHITE = (200, 120, 40), (100, 100, 100), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


def _chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth, colour_type, rows=b""):
    header = _chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + _chunk(b"IDAT", zlib.compress(rows)) + _chunk(b"IEND", b"")
    )


MODES = {
    "rgb.png": (plain("RGB", ORANGE), ORANGE),
    "grey.jpg": (plain("L", 100), GREY),
    "bilevel.png": (plain("1", 1), WHITE),
    "palette.gif": (plain("RGB", ORANGE).quantize(), ORANGE),
    "cmyk.jpg": (plain("RGB", ORANGE).convert("CMYK"), ORANGE),
    "lab.tif": (plain("RGB", ORANGE).convert("LAB"), ORANGE),
    "opaque.png": (plain("RGBA", (*ORANGE, 255)), ORANGE),
    "clear.png": (plain("RGBA", (*ORANGE, 0)), WHITE),
    "half-clear.png": (plain("LA", (0, 155)), GREY),
    "clear-palette.png": (plain("RGBA", (*ORANGE, 0)).quantize(), WHITE),
    "16-bit.png": (plain("I;16", 25700), GREY),
    "16-bit.tif": (plain("I;16B", 25700), GREY),
    "16-bit.pgm": (plain("I;16", 25700), GREY),
    "32-bit.tif": (plain("I", 100), GREY),
    "float.tif": (plain("F", 100 / 255), GREY),
    "lossy.webp": (plain("RGB", ORANGE), ORANGE),
    "wavelet.jp2": (plain("RGB", ORANGE), ORANGE),
}


@pytest.mark.parametrize("name", MODES)
def test_every_mode_and_depth_gives_its_colour(tmp_path, name):
    image, colour = MODES[name]
    read = np.asarray(open_image(str(save(tmp_path / name, image))))
    assert (read.shape, read.dtype) == ((8, 8, 3), np.uint8)
    assert np.abs(read.astype(int) - colour).max() <= 3


def test_48_bit_colour_is_scaled(tmp_path):
    (file := tmp_path / "deep.png").write_bytes(png(1, 1, 16, 2, b"\0\xc8\xc8\x78\x78\x28\x28"))
    assert open_image(str(file)).getpixel((0, 0)) == ORANGE


def test_the_content_decides_the_format_and_not_the_suffix(tmp_path):
    file = save(tmp_path / "really-a-png.JPEG", plain("RGB", ORANGE), format="PNG")
    assert open_image(str(file)).getpixel((0, 0)) == ORANGE


def test_pixels_with_no_certain_scale_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"signed\.tif: pixels range from -2 to -2"):
        open_image(str(save(tmp_path / "signed.tif", plain("F", -2))))


STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_is_applied(tmp_path, orientation, suffix):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = save(tmp_path / f"x.{suffix}", STORED[orientation](upright).copy(), exif=exif)
    assert np.array_equal(np.asarray(open_image(str(file))) > 127, upright > 127)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8001, 8000), (12_000, 12_000), (60_000, 60_000)])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, monkeypatch, size):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    (file := tmp_path / "huge.png").write_bytes(png(*size, 8, 2))
    with pytest.raises(DataError, match=r"huge\.png: over the limit of 64,000,000 pixels"):
        open_image(str(file))


def test_an_image_at_the_pixel_limit_is_read(tmp_path):
    file = save(tmp_path / "large.jpg", Image.new("L", (8000, 8000), 100))
    assert open_image(str(file), least=1).getpixel((0, 0)) == GREY


def test_a_box_is_clipped_to_the_image_and_refused_outside_it(tmp_path):
    file = str(save(tmp_path / "x.png", plain("RGB", ORANGE)))
    assert open_image(file, [-3, 2, 20, 6]).size == (8, 4)
    with pytest.raises(DataError, match="box lies outside"):
        open_image(file, [9, 0, 20, 6])


def test_a_side_keeps_the_central_square_and_a_pair_squashes():
    wide = np.zeros((20, 80, 3), np.uint8)
    wide[:, 28:52] = 255
    assert Framing(10)(Image.fromarray(wide)).min() == 255
    squashed = Framing((5, 10))(Image.fromarray(wide))
    assert squashed.shape == (5, 10, 3)
    assert (squashed[0, 0, 0], squashed[0, 5, 0]) == (0, 255)
