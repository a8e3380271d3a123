"""Photos of every common kind become the tensor that an input declares."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import tilewright as tw
from tilewright.cli.files.images import Fit, ImageOptions, load_image

ANY_SIZE = ("batch", 3, "height", "width")


def load(image, name="photo.png", *, shape=ANY_SIZE, dtype=np.float32, saving=None, **options):
    image.save(name, **(saving or {}))
    return load_image(Path(name), shape, np.dtype(dtype), ImageOptions(**options))


def plain(mode, colour, width=6, height=4):
    return Image.new(mode, (width, height), colour)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, 255, 51, 0])
    return image


@pytest.mark.parametrize(
    ("image", "name", "saving", "expected"),
    [
        (plain("RGB", (255, 51, 0)), "rgb.png", {}, (1, 0.2, 0)),
        (plain("L", 51), "grey.png", {}, (0.2, 0.2, 0.2)),
        (plain("1", 1), "bits.png", {}, (1, 1, 1)),
        (palette(), "palette.gif", {}, (1, 0.2, 0)),
        (palette(), "clear_palette.png", {"transparency": 1}, (1, 1, 1)),
        (plain("RGBA", (255, 0, 0, 51)), "alpha.png", {}, (1, 0.8, 0.8)),
        (plain("LA", (0, 51)), "grey_alpha.png", {}, (0.8, 0.8, 0.8)),
        (plain("CMYK", (0, 204, 255, 0)), "cmyk.tif", {}, (1, 0.2, 0)),
        (plain("CMYK", (0, 255, 255, 0)), "cmyk.jpg", {"quality": 100}, (1, 0, 0)),
        (plain("I;16", 1000), "deep.png", {}, (1000 / 65535,) * 3),
        (plain("I;16B", 1000), "deep.tif", {}, (1000 / 65535,) * 3),
        (plain("I", 1000), "deep.pgm", {}, (1000 / 65535,) * 3),
        (plain("F", 0.3), "float.tif", {}, (0.3, 0.3, 0.3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("size", [None, (3, 5)])
def test_every_kind_of_photo_gives_its_colour(image, name, saving, expected, size):
    tensor = load(image, name, saving=saving, size=size)
    assert tensor.shape == (1, 3, *(size or (4, 6)))
    np.testing.assert_allclose(tensor, np.broadcast_to(np.reshape(expected, (3, 1, 1)), tensor.shape), atol=1e-6)


def test_a_photo_taken_sideways_is_turned_upright():
    stored = np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be shown turned clockwise.
    tensor = load(Image.fromarray(stored), saving={"exif": exif}, shape=(1, 1, None, None), dtype=np.uint8)
    np.testing.assert_array_equal(tensor[0, 0], [[3, 0], [4, 1], [5, 2]])


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (None, (1, 3, 4, 6)),
        ((None,) * 4, (1, 3, 4, 6)),
        ((1, 3, 8, 10), (1, 3, 8, 10)),
        (("n", 8, 10, 3), (1, 8, 10, 3)),
        (("n", "h", "w", 4), (1, 4, 6, 4)),
        ((1, 1, 8, "w"), (1, 1, 8, 12)),
        ((1, 3, "h", 3), (1, 3, 2, 3)),
        ((3, "h", "w"), (3, 4, 6)),
    ],
)
def test_the_input_decides_layout_and_size(declared, expected):
    assert load(plain("RGB", "red"), shape=declared).shape == expected


def test_crop_keeps_the_middle_and_stretch_keeps_the_edges():
    stripes = np.zeros((20, 100), np.uint8)
    stripes[:, :20] = stripes[:, -20:] = 255
    assert load(Image.fromarray(stripes), size=(10, 10)).max() == 0
    stretched = load(Image.fromarray(stripes), size=(10, 10), fit=Fit.STRETCH)
    assert stretched[0, 0, 0, 0] == stretched.max() == 1
    assert stretched[0, 0, 0, 5] == stretched.min() == 0


def test_mean_and_std_are_in_rgb_order_even_for_bgr():
    tensor = load(plain("RGB", (255, 51, 0)), mean=(0.5, 0.1, 1), std=(0.25, 0.1, 2), bgr=True)
    np.testing.assert_allclose(tensor[0, :, 0, 0], [-0.5, 1, 2], rtol=1e-6)


def test_a_uint8_input_gets_the_pixels_as_they_are():
    tensor = load(plain("RGBA", (255, 51, 0, 7)), shape=(1, "h", "w", 4), dtype=np.uint8, mean=(0.5,))
    assert tensor.dtype == np.uint8
    assert tensor[0, 0, 0].tolist() == [255, 51, 0, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (1, 1000)}, r"shape \[1, 1000\]"),
        ({"shape": (1, 64, 8, 8)}, "1, 3 or 4 channels"),
        ({"size": (1, 10**11)}, "size 1x100000000000"),
        ({"dtype": np.int64}, "int64"),
        ({"mean": (0.1, 0.2)}, "mean has 2 values"),
    ],
)
def test_an_input_that_no_image_fits_is_refused(arguments, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        load(plain("RGB", "red"), **arguments)


def test_a_truncated_photo_is_refused():
    Image.effect_noise((64, 64), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:500])
    with pytest.raises(tw.InvalidArgumentError, match="truncated"):
        load_image(Path("cut.png"), ANY_SIZE, np.dtype(np.float32), ImageOptions())


def test_without_pillow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(tw.UnsupportedError, match="pip install pillow"):
        load_image(Path("photo.png"), ANY_SIZE, np.dtype(np.float32), ImageOptions())


def png(samples, bits, transparent=None):
    """A PNG of one row of pixels, each with 1 to 4 samples. Pillow cannot write most depths."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    width, bands = samples.shape
    row = np.packbits(samples[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, bits, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0))
    key = b"" if transparent is None else chunk(b"tRNS", transparent.astype(">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + header + key + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("bits", [16, 2, 4])
@pytest.mark.parametrize("transparent_pixel", [None, 0, 1])
def test_a_grey_png_of_any_depth_reads_as_its_8_bit_twin(bits, transparent_pixel, channels):
    thirds, tensors = np.arange(4)[:, None], []
    for depth in (bits, 8):
        samples = thirds * (2**depth - 1) // 3
        if depth == 16:
            samples = samples & 0xFFF0  # So that the two bytes of a sample differ.
        has_key = transparent_pixel is not None
        Path("photo.png").write_bytes(png(samples, depth, samples[transparent_pixel] if has_key else None))
        tensors.append(load_image(Path("photo.png"), (1, channels, 1, 4), np.dtype(np.float32), ImageOptions()))
    np.testing.assert_allclose(*tensors, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(("bands", "has_key"), [(2, False), (3, False), (3, True), (4, False)])
def test_a_png_keeps_all_16_bits_of_its_colours(bands, has_key, channels):
    samples = np.random.default_rng(0).integers(0, 65536, (4, bands))
    samples[1] = samples[0] ^ 1  # Only its low bytes tell it from the transparent colour.
    Path("photo.png").write_bytes(png(samples, 16, samples[0] if has_key else None))
    tensor = load_image(Path("photo.png"), (1, channels, 1, 4), np.dtype(np.float32), ImageOptions())
    colour = samples[:, [0, 0, 0] if bands == 2 else [0, 1, 2]] / 65535
    alpha = np.array([[not has_key], [1], [1], [1]]) if bands == 3 else samples[:, -1:] / 65535
    over_white = colour * alpha + 1 - alpha
    expected = {1: over_white @ [[0.299], [0.587], [0.114]], 3: over_white, 4: np.c_[colour, alpha]}[channels]
    np.testing.assert_allclose(tensor[0, :, 0].T, expected, atol=1e-6)


@pytest.mark.parametrize(("order", "compression"), [("<", 1), (">", 1), ("<", 8), (">", 8)])
def test_a_tiff_keeps_all_16_bits_of_its_colours(order, compression):
    samples = np.random.default_rng(0).integers(0, 65536, (4, 3)).astype(f"{order}u2")
    strip = zlib.compress(samples.tobytes()) if compression == 8 else samples.tobytes()
    tags = {256: 4, 257: 1, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3, 278: 1, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    Path("photo.tif").write_bytes(header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    tensor = load_image(Path("photo.tif"), (1, 3, 1, 4), np.dtype(np.float32), ImageOptions())
    np.testing.assert_allclose(tensor[0, :, 0].T * 65535, samples, atol=0.02)


def test_a_deep_tiff_in_which_zero_is_white():
    Image.new("I;16", (2, 2), 13107).save("photo.tif")
    tag = struct.pack("<HHI", 262, 3, 1)
    Path("photo.tif").write_bytes(Path("photo.tif").read_bytes().replace(tag + b"\1", tag + b"\0"))
    np.testing.assert_allclose(load_image(Path("photo.tif"), ANY_SIZE, np.dtype(np.float32), ImageOptions()), 0.8)
