"""The options by which every command prepares images."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tilewright.cli.files.images import MEAN_AND_STD, Fit, ImageOptions, Normalization
from tilewright.cli.options import parse_floats, parse_sizes
from tilewright.cli.terminal import warn
from tilewright.errors import InvalidArgumentError

DEFAULT_IMAGES = ImageOptions()


def takes_images(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `_image_options`, in place of its parameter `images`, which gets their result."""
    options = inspect.signature(_image_options).parameters
    parameters = list[inspect.Parameter]()
    for parameter in inspect.signature(command).parameters.values():
        parameters += options.values() if parameter.name == "images" else [parameter]

    @functools.wraps(command)
    def with_images(**arguments: Any) -> None:
        images = _image_options(**{name: arguments.pop(name) for name in options})
        command(**arguments, images=images)

    with_images.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_images


def _image_options(
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="Resize images.  [default: the model's size, or the image's]")
    ] = None,
    fit: Annotated[
        Fit, typer.Option(help="Reach the size by a central crop, by stretching, or by padding.")
    ] = Fit.CROP,
    normalize: Annotated[
        Normalization, typer.Option(help="Pixel values: 0 to 1, ImageNet's mean and std, -1 to 1, or 0 to 255.")
    ] = Normalization.UNIT,
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Subtract this from pixels of 0 to 1.")] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Then divide by this.")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="Put blue first, after normalising.")] = False,
) -> ImageOptions:
    sides = None if size is None else parse_sizes("--size", size)
    if sides is not None and (len(sides) not in (1, 2) or 0 in sides):
        raise InvalidArgumentError(f"--size is {size!r}, but must be one positive side or two, as in 224 or 480x640.")
    preset_mean, preset_std = MEAN_AND_STD[normalize]
    options = ImageOptions(
        size=(sides[0], sides[-1]) if sides else None,
        fit=fit,
        mean=preset_mean if mean is None else parse_floats("--mean", mean),
        std=preset_std if std is None else parse_floats("--std", std),
        bgr=bgr,
    )
    if 0 in options.std:
        raise InvalidArgumentError(f"--std is {std!r}, but pixels cannot be divided by 0.")
    if max(options.mean) > 1:
        warn(f"--mean is {mean}, but it applies to pixels of 0 to 1. Divide a mean and a std for 0 to 255 by 255.")
    return options
