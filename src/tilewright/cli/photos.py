"""Reads an image file of any depth and colour mode, as planes with black at 0 and white at 1."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_TIFF_BITS_PER_SAMPLE, _TIFF_PHOTOMETRIC, _TIFF_WHITE_IS_ZERO = 258, 262, 0


class Photo(NamedTuple):
    image: Image
    """Upright, whatever the file's EXIF rotation."""
    black: float
    white: float
    """The values of black and of white, if the image is grey and has more than 8 bits."""

    def planes(self, channels: int) -> list[np.ndarray]:
        """One float32 array for each channel. With no channel for it, transparency is laid over white."""
        import PIL.Image

        image = self.image
        if image.mode.startswith(("I", "F")):
            return self._deep_grey_planes(channels)
        if image.has_transparency_data and channels != 4:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        elif image.mode == "LAB":
            image = image.convert("RGB")
        bands = image.convert(MODE_BY_CHANNELS[channels]).split()
        return [np.asarray(band, np.float32) / np.float32(255) for band in bands]

    def _deep_grey_planes(self, channels: int) -> list[np.ndarray]:
        """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
        values = np.asarray(self.image, np.float32)
        grey = (values - np.float32(self.black)) / np.float32(self.white - self.black)
        is_opaque = values != self.image.info.get("transparency", -np.inf)
        if channels == 4:
            return [grey, grey, grey, is_opaque.astype(np.float32)]
        return [np.where(is_opaque, grey, np.float32(1))] * channels


def read_photo(path: Path) -> Photo:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise UnsupportedError("reading images needs Pillow: pip install pillow") from None
    try:
        with PIL.Image.open(path) as image:
            _scale_transparent_colour(image)
            image.load()
            return Photo(PIL.ImageOps.exif_transpose(image), *_black_and_white(image))
    except PIL.UnidentifiedImageError:
        raise InvalidArgumentError("it is not a .npy file, a .npz file or an image of a known format.") from None
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InvalidArgumentError(f"cannot read the image: {getattr(error, 'strerror', None) or error}") from None


def _scale_transparent_colour(image: Any) -> None:
    """Pillow brings the pixels of some PNG files to 8 bits, but not the colour that stands for transparency."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None or not image.tile:
        return
    _, _, _, stored_as = image.tile[0]
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    elif stored_as in ("L;2", "L;4") and colour <= (largest := 2 ** int(stored_as[-1]) - 1):
        image.info["transparency"] = colour * 255 // largest


def _black_and_white(image: Image) -> tuple[float, float]:
    """Pillow leaves the values of a deep grey TIFF as they are stored, which may be in 12 bits or inverted."""
    tags = getattr(image, "tag_v2", {})
    bits = 12 if tags.get(_TIFF_BITS_PER_SAMPLE) == (12,) else 16
    largest = 1 if image.mode == "F" else 2**bits - 1
    return (largest, 0) if tags.get(_TIFF_PHOTOMETRIC) == _TIFF_WHITE_IS_ZERO else (0, largest)
