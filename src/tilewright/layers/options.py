"""Turns the keywords of `tw.conv` and its family into the attributes of ops."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import current_target
from tilewright.ops.attributes import Ints, checked
from tilewright.runtime.planner import Settings
from tilewright.runtime.precision import checked_precision
from tilewright.runtime.threads import resolve_threads, usable_cores
from tilewright.support.internals import environment_watcher

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
_Checked = TypeVar("_Checked")

ACTIVATIONS = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "leaky_relu": "LeakyReLU",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "silu": "SiLU",
    "hardswish": "HardSwish",
    "gelu": "GELU",
}
"""The kind of op for each activation's name."""
_AUTO_PADS = {"same": "same_upper", "same_lower": "same_lower", "valid": "valid"}
_MOST_REMEMBERED = 256
environment = environment_watcher("TILEWRIGHT_ISA", "TILEWRIGHT_CHECK", "TILEWRIGHT_THREADS", "OMP_NUM_THREADS")
"""Gives a value that changes with each variable that `layer_settings` reads."""
# Counting the cores takes about a microsecond. A call with fewer products is too short to share between them.
_WORTH_COUNTING_CORES = 1 << 18


def remembered(check: Callable[..., _Checked]) -> Callable[..., _Checked]:
    """Skip a check of keywords that have passed it before. Checking takes longer than a small convolution."""
    passed: dict[bytes, _Checked] = {}

    @wraps(check)
    def checked_once(*keywords: Any) -> _Checked:
        try:
            # Unlike a tuple as the key, this takes lists, and tells 1 from True and 1.0, which the checks refuse.
            key = pickle.dumps(keywords)
        except Exception:  # An object's own pickling may raise anything.
            return check(*keywords)
        if (result := passed.get(key)) is None:
            if len(passed) >= _MOST_REMEMBERED:
                passed.clear()
            result = passed[key] = check(*keywords)
        return result

    return checked_once


def surroundings(products: int) -> tuple[Any, ...]:
    """What `layer_settings` reads beside its arguments, for a call of at most so many products.

    A `remembered` function that makes settings takes this as an argument, so that it sees any change.
    """
    return environment(), products > _WORTH_COUNTING_CORES and usable_cores()


def layer_settings(threads: int | None, exact: bool, precision: str, tune: bool = False) -> Settings:
    precision = checked_precision(precision, exact)
    return Settings(resolve_threads(threads), bool(exact), bool(tune), current_target(), precision)


def one_of(name: str, choices: Iterable[str], value: Any) -> str:
    return str(checked(name, Literal[tuple(choices)], value))


def per_axis(name: str, value: Any, rank: int, least: int) -> Ints:
    """One integer for all the spatial axes, or one for each."""
    values = checked(name, Ints, value) if _is_sequence(value) else (checked(name, int, value),) * rank
    if len(values) != rank:
        raise InvalidArgumentError(f"{name} is {value!r}, but the input has {rank} spatial axes.")
    if min(values, default=least) < least:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be at least {least}.")
    return values


def kernel_size(name: str, shape: Ints, weights_format: Any) -> Ints:
    """The spatial axes among the `shape` of the weights called `name`, in any of the formats."""
    if not 3 <= len(shape) <= 5:
        raise InvalidArgumentError(f"{name} has shape {shape}, but needs 2 channel axes and 1 to 3 spatial ones.")
    return shape[:-2] if checked("weights_format", str, weights_format).upper().startswith("X") else shape[2:]


def window_attributes(taps: Ints, stride: Sizes, padding: Padding, dilation: Sizes) -> dict[str, Any]:
    """The keywords of `geometry.slide` for a kernel of the size `taps`, which are also a Convolution's attributes."""
    rank = len(taps)
    attributes = {"strides": per_axis("stride", stride, rank, 1), "dilations": per_axis("dilation", dilation, rank, 1)}
    if isinstance(padding, str):
        name = one_of("padding", (*_AUTO_PADS, "full"), padding)
        if name != "full":
            return {**attributes, "auto_pad": _AUTO_PADS[name]}
        padding = [max(count - 1, 0) * gap for count, gap in zip(taps, attributes["dilations"])]
    axes: Any = padding if _is_sequence(padding) else [padding] * rank
    if len(axes) != rank or any(_is_sequence(axis) and len(axis) != 2 for axis in axes):
        raise InvalidArgumentError(
            f"padding is {padding!r}, but needs an integer or a (begin, end) pair for each of {rank} spatial axes."
        )
    begin, end = zip(*(per_axis("padding", axis, 2, 0) for axis in axes))
    return {**attributes, "pads_begin": begin, "pads_end": end}


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
