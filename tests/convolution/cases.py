"""One convolution as a value: it makes its own data, calls Tilewright in any format, and knows the right answer."""

from dataclasses import dataclass

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tilewright.dtypes import named_dtype

WINOGRAD = ("winograd2", "winograd4", "winograd6")
GENERAL = ("direct", "im2col")
FOR_3X3 = (*GENERAL, *WINOGRAD)
ACTIVATIONS = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu", "hardswish", "gelu")
# A 16-bit result is the float32 one, rounded once.
_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def tolerance(algorithm="auto", dtype="float32"):
    """What the design promises for float32, and as many units in the last place for float64."""
    single = 1e-4 if algorithm == "winograd6" else 2e-5
    return single * 2.0**-29 if dtype == "float64" else single + _ROUNDING.get(dtype, 0)


def activate(name, x):
    if name is None:
        return x
    torch = pytest.importorskip("torch")
    return getattr(torch.nn.functional, name)(torch.from_numpy(np.array(x, np.float64))).numpy()


def conv_transpose(x, weight, *, stride, dilation, groups, padding, output_padding):
    """Each input adds a copy of the kernel, [channel, out channel, *taps], to the output. `padding` has pairs."""
    x, weight = np.asarray(x, np.float64), np.asarray(weight, np.float64)
    (batch, channels, *size), (_, out_channels, *taps) = x.shape, weight.shape
    x = x.reshape(batch, groups, channels // groups, *size)
    weight = weight.reshape(groups, channels // groups, out_channels, *taps)
    whole = (np.array(size) - 1) * stride + (np.array(taps) - 1) * dilation + 1 + output_padding
    total = np.zeros((batch, groups, out_channels, *whole))
    for tap in np.ndindex(*taps):
        places = [
            slice(t * gap, t * gap + (n - 1) * step + 1, step) for t, gap, n, step in zip(tap, dilation, size, stride)
        ]
        total[(..., *places)] += np.einsum("ngc...,gco->ngo...", x, weight[(..., *tap)])
    kept = [slice(begin, length - end) for (begin, end), length in zip(padding, whole)]
    return total.reshape(batch, groups * out_channels, *whole)[(..., *kept)]


def as_data(x, data_format):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if data_format == "NXC" else x


def as_weights(weight, weights_format):
    """From OIX to XIO, or from IOX to XOI."""
    is_last = weights_format.startswith("X")
    return np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-1, -2))) if is_last else weight


@dataclass(frozen=True)
class Case:
    """The channel counts are those of one group."""

    size: tuple
    taps: tuple
    channels: int
    out_channels: int
    groups: int = 1
    batch: int = 1
    stride: object = 1
    dilation: object = 1
    padding: object = 0
    activation: str | None = None
    has_bias: bool = True
    dtype: str = "float32"
    data_format: str = "NCX"
    weights_format: str = "OIX"

    def arrays(self):
        """x, the weight and the bias, channels first."""
        dtype, out_channels = named_dtype(self.dtype), self.groups * self.out_channels
        x = reference.random(self.batch, self.groups * self.channels, *self.size, seed=1, dtype=dtype)
        weight = reference.random(out_channels, self.channels, *self.taps, seed=2, dtype=dtype)
        return x, weight, reference.random(out_channels, seed=3, dtype=dtype) if self.has_bias else None

    def keywords(self):
        names = ("stride", "padding", "dilation", "groups", "activation", "data_format", "weights_format")
        return {name: getattr(self, name) for name in names}

    def run(self, **options):
        """Tilewright's result, channels first."""
        x, weight, bias = self.arrays()
        x, weight = as_data(x, self.data_format), as_weights(weight, self.weights_format)
        result = tw.conv(x, weight, bias, **self.keywords(), **options)
        return np.moveaxis(result, -1, 1) if self.data_format == "NXC" else result

    def sums(self):
        """The right result, before the activation."""
        window = {"stride": self.stride, "dilation": self.dilation, "padding": self._padding_numbers()}
        return reference.conv(*self.arrays(), groups=self.groups, **window)

    def check(self, *algorithms, **options):
        sums = self.sums()
        expected = activate(self.activation, sums)
        for algorithm in algorithms:
            result = self.run(algorithm=algorithm, **options)
            assert (result.dtype.name, result.shape) == (self.dtype, expected.shape)
            # An activation that saturates shrinks the largest result, but not the error of a sum near zero.
            error = np.abs(result.astype(np.float64) - expected).max() / max(
                np.abs(sums).max(), np.abs(expected).max(), 1
            )
            assert error <= tolerance(algorithm, self.dtype), f"{algorithm} is off by {error:.1e} on {self}"

    def _padding_numbers(self):
        if not isinstance(self.padding, str):
            return self.padding
        size, rank = np.array(self.size), len(self.size)
        last_start = (size - 1) // self.stride * np.broadcast_to(self.stride, rank)
        totals = np.maximum(last_start + (np.array(self.taps) - 1) * self.dilation + 1 - size, 0)
        halves = [(total // 2, total - total // 2) for total in totals]
        return {"valid": 0, "same": halves, "same_lower": [pair[::-1] for pair in halves]}[self.padding]
