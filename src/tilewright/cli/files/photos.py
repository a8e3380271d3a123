"""Reads an image file of any depth and colour mode, as planes with black at 0 and white at 1."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_PHOTOMETRIC = 262
_TIFF_WHITE_IS_ZERO = 0
# Pillow keeps only the high byte of a 16-bit colour sample. Given the other byte order, it keeps the low one.
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_LOW_BYTE_MODES = {
    f"{bands};{order}": f"{bands};{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_BYTE_ORDER.items()
}
# ITU-R 601, as in Pillow's conversion to grey.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Photo(NamedTuple):
    image: Image
    """The image, turned upright by the file's EXIF rotation."""
    black: float
    white: float
    """The values of black and of white, if the image is grey and has more than 8 bits."""
    low_bytes: Image | None
    """The low byte of each sample, if the image is in 16-bit colour. `image` then has the high bytes."""

    def planes(self, channels: int) -> list[np.ndarray]:
        """One float32 array for each channel. With no channel for it, transparency is laid over white."""
        import PIL.Image

        image = self.image
        if image.mode.startswith(("I", "F")):
            return self._deep_grey_planes(channels)
        if self.low_bytes is not None:
            return self._deep_colour_planes(channels)
        if image.has_transparency_data and channels != 4:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        elif image.mode == "LAB":
            image = image.convert("RGB")
        bands = image.convert(MODE_BY_CHANNELS[channels]).split()
        return [np.asarray(band, np.float32) / np.float32(255) for band in bands]

    def _deep_grey_planes(self, channels: int) -> list[np.ndarray]:
        """The planes of a grey image of over 8 bits. Pillow's conversion would clip at 255, and turn it white."""
        values = np.asarray(self.image, np.float32)
        grey = (values - np.float32(self.black)) / np.float32(self.white - self.black)
        is_opaque = values != self.image.info.get("transparency", -np.inf)
        if channels == 4:
            return [grey, grey, grey, is_opaque.astype(np.float32)]
        return [np.where(is_opaque, grey, np.float32(1))] * channels

    def _deep_colour_planes(self, channels: int) -> list[np.ndarray]:
        samples = np.asarray(self.image, np.uint16) << 8 | np.asarray(self.low_bytes)
        colour = samples[..., :3] / np.float32(65535)
        if self.image.mode == "RGBA":
            alpha = samples[..., 3] / np.float32(65535)
        else:
            alpha = np.any(samples[..., :3] != self.image.info.get("transparency", -1), axis=-1).astype(np.float32)
        planes = [colour @ _LUMA] if channels == 1 else list(np.moveaxis(colour, -1, 0))
        if channels == 4:
            return [*planes, alpha]
        return [plane * alpha + (1 - alpha) for plane in planes]


def read_photo(path: Path) -> Photo:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise UnsupportedError("reading images needs Pillow: pip install pillow") from None
    try:
        # The file may be a pipe, and may be decoded twice.
        data = path.read_bytes()
        with PIL.Image.open(io.BytesIO(data)) as image:
            _scale_transparent_colour(image)
            low_bytes = _low_bytes(PIL.Image.open(io.BytesIO(data)))
            image.load()
            return Photo(PIL.ImageOps.exif_transpose(image), *_black_and_white(image), low_bytes)
    except PIL.UnidentifiedImageError:
        raise InvalidArgumentError("it is not a .npy file, a .npz file or an image of a known format.") from None
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InvalidArgumentError(f"cannot read the image: {getattr(error, 'strerror', None) or error}") from None


def _low_bytes(image: Any) -> Image | None:
    """Decode an image that has not been loaded yet for the low bytes of its samples, if it is in 16-bit colour."""
    import PIL.Image
    import PIL.ImageOps

    if image.format not in ("PNG", "TIFF"):
        return None
    # A tile's last field is the mode that its bytes are stored in. In a TIFF it is a tuple that starts with the mode.
    stored_as = next((tile[3] if image.format == "PNG" else tile[3][0] for tile in image.tile), None)
    is_grey_with_alpha = stored_as == "LA;16B"
    mode = "RGBA" if is_grey_with_alpha else _LOW_BYTE_MODES.get(str(stored_as))
    if mode is None:
        return None
    make_tile = getattr(image.tile[0], "_make", tuple)
    image.tile = [
        make_tile([*tile[:3], mode if image.format == "PNG" else (mode, *tile[3][1:])]) for tile in image.tile
    ]
    image.load()
    upright = PIL.ImageOps.exif_transpose(image)
    if is_grey_with_alpha:
        _, grey, _, alpha = upright.split()
        return PIL.Image.merge("RGBA", (grey, grey, grey, alpha))
    return upright


def _scale_transparent_colour(image: Any) -> None:
    """Bring the transparent colour of a 2-bit or 4-bit PNG to 8 bits. Pillow does so only for the pixels."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None or not image.tile:
        return
    _, _, _, stored_as = image.tile[0]
    if stored_as in ("L;2", "L;4") and colour <= (largest := 2 ** int(stored_as[-1]) - 1):
        image.info["transparency"] = colour * 255 // largest


def _black_and_white(image: Image) -> tuple[float, float]:
    """The values of black and of white. Pillow leaves a deep grey TIFF as stored, maybe in 12 bits or inverted."""
    tags = getattr(image, "tag_v2", {})
    bits = 12 if tags.get(_TIFF_BITS_PER_SAMPLE) == (12,) else 16
    largest = 1 if image.mode == "F" else 2**bits - 1
    return (largest, 0) if tags.get(_TIFF_PHOTOMETRIC) == _TIFF_WHITE_IS_ZERO else (0, largest)
