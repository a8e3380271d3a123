"""Turning a photo into the tensor that a model's input asks for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.cli.files.photos import MODE_BY_CHANNELS, read_photo
from tilewright.cli.terminal import format_shape
from tilewright.errors import InvalidArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image

Shape = tuple[int | str | None, ...]


class Fit(StrEnum):
    CROP = "crop"
    STRETCH = "stretch"
    LETTERBOX = "letterbox"


class Normalization(StrEnum):
    UNIT = "unit"
    IMAGENET = "imagenet"
    SIGNED = "signed"
    RAW = "raw"


MEAN_AND_STD: dict[Normalization, tuple[tuple[float, ...], tuple[float, ...]]] = {
    Normalization.UNIT: ((0.0,), (1.0,)),
    Normalization.IMAGENET: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    Normalization.SIGNED: ((0.5,), (0.5,)),
    Normalization.RAW: ((0.0,), (1 / 255,)),
}
# 4 GB for each channel: far above any photo, and within the sizes that Pillow can index.
_MAX_PIXELS = 1 << 30
# The colour of a letterbox's bars, as RGBA. YOLO detectors are trained with this grey.
_BARS = np.array([114, 114, 114, 255], np.float32) / np.float32(255)


@dataclass(frozen=True)
class ImageOptions:
    """How to prepare an image. Pixels start between 0 and 1, and become (pixel - mean) / std."""

    size: tuple[int, int] | None = None
    """The height and width. None takes the model's if it fixes them, or else the image's."""
    fit: Fit = Fit.CROP
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False


class _Layout(NamedTuple):
    batched: bool
    channels_last: bool
    channels: int
    height: int | None
    width: int | None


def load_image(path: Path, shape: Shape | None, dtype: np.dtype, options: ImageOptions) -> np.ndarray:
    """The image as a tensor for an input of this declared shape and type, with a batch of one."""
    photo = read_photo(path)
    layout = _find_layout(shape)
    size = options.size or _default_size(photo.image, layout)
    if not 0 < size[0] * size[1] <= _MAX_PIXELS:
        raise InvalidArgumentError(f"the size {size[0]}x{size[1]} must hold between 1 and {_MAX_PIXELS:,} pixels.")
    planes = photo.planes(layout.channels)
    if options.fit is Fit.LETTERBOX:
        planes = [_letterboxed(plane, size, colour) for plane, colour in zip(planes, _BARS)]
    pixels = np.stack([_resize(plane, size, options.fit) for plane in planes], axis=-1)
    pixels = _normalize(pixels, dtype, options)
    if options.bgr and layout.channels >= 3:
        pixels[..., :3] = pixels[..., [2, 1, 0]]
    tensor = pixels if layout.channels_last else pixels.transpose(2, 0, 1)
    return np.ascontiguousarray(tensor[None] if layout.batched else tensor)


def _find_layout(shape: Shape | None) -> _Layout:
    """Find the channel axis, by its fixed size of 1, 3 or 4. If no axis has one, channels come first and are RGB."""
    sizes = [size if isinstance(size, int) else None for size in ((None,) * 4 if shape is None else shape)]
    if len(sizes) in (3, 4):
        batched = len(sizes) == 4
        first, middle, last = sizes[-3:]
        if first in MODE_BY_CHANNELS:
            return _Layout(batched, False, first, middle, last)
        if last in MODE_BY_CHANNELS:
            return _Layout(batched, True, last, first, middle)
        if first is None:
            return _Layout(batched, False, 3, middle, last)
    raise InvalidArgumentError(
        f"an image cannot fill an input of shape {format_shape(shape or ())}: "
        "that needs a height, a width and 1, 3 or 4 channels. Give a .npy file instead."
    )


def _default_size(image: Image, layout: _Layout) -> tuple[int, int]:
    """The sides that the model fixes. Where it fixes only one, as text recognisers do, keep the proportions."""
    if layout.height and layout.width:
        return layout.height, layout.width
    if layout.height:
        return layout.height, max(1, round(image.width * (layout.height / image.height)))
    if layout.width:
        return max(1, round(image.height * (layout.width / image.width))), layout.width
    return image.height, image.width


def _letterboxed(plane: np.ndarray, size: tuple[int, int], colour: float) -> np.ndarray:
    """The whole plane, as large as fits, in the middle of a plane of `size` and `colour`."""
    scale = min(wanted / given for wanted, given in zip(size, plane.shape))
    height, width = (max(1, round(side * scale)) for side in plane.shape)
    top = (size[0] - height) // 2
    left = (size[1] - width) // 2
    result = np.full(size, colour, np.float32)
    result[top : top + height, left : left + width] = _resize(plane, (height, width), Fit.STRETCH)
    return result


def _resize(plane: np.ndarray, size: tuple[int, int], fit: Fit) -> np.ndarray:
    import PIL.Image
    import PIL.ImageOps

    if plane.shape == size:
        return plane
    resize = PIL.ImageOps.fit if fit is Fit.CROP else PIL.Image.Image.resize
    resized = resize(PIL.Image.fromarray(plane), (size[1], size[0]), PIL.Image.Resampling.BICUBIC)
    # A cubic filter overshoots at sharp edges.
    return np.clip(np.asarray(resized), plane.min(), plane.max())


def _normalize(pixels: np.ndarray, dtype: np.dtype, options: ImageOptions) -> np.ndarray:
    if dtype == np.uint8:
        return np.rint(np.clip(pixels, 0, 1) * 255).astype(np.uint8)
    if dtype.kind in "iub":
        raise InvalidArgumentError(f"an image can fill a floating-point or uint8 input, but not one of {dtype}.")
    channels = pixels.shape[-1]
    for name, values in (("mean", options.mean), ("std", options.std)):
        if len(values) not in (1, channels):
            raise InvalidArgumentError(
                f"the {name} has {len(values)} values, but the input's channel count is {channels}."
            )
    return ((pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)).astype(dtype)
