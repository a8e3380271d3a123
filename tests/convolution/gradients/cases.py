"""The gradients of a `Case`, from Tilewright and from their definition."""

import numpy as np

import tilewright as tw
from tests import reference
from tests.convolution.cases import as_data, as_weights, tolerance

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def true_gradients(dy, x, weight, *, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    """dx, dweight and dbias in float64, one tap at a time. All arrays are channels first."""
    dy, x, weight = (np.asarray(array, np.float64) for array in (dy, x, weight))
    rank = x.ndim - 2
    stride, dilation = (np.broadcast_to(each, rank) for each in (stride, dilation))
    pairs = [(0, 0), (0, 0), *reference._pairs(padding, rank)]
    # Each place of the padded input holds the number of the element that it copies, or x.size for a zero.
    numbers = np.arange(x.size).reshape(x.shape)
    if padding_mode == "zeros":
        sources = np.pad(numbers, pairs, constant_values=x.size)
    else:
        sources = np.pad(numbers, pairs, _PAD_MODES[padding_mode])
    padded = np.append(x, 0)[sources].reshape(len(x), groups, weight.shape[1], *sources.shape[2:])
    upstream = dy.reshape(len(x), groups, len(weight) // groups, -1)
    filters = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    dpadded, dfilters = np.zeros_like(padded), np.zeros_like(filters)
    with np.errstate(invalid="ignore"):
        for tap in np.ndindex(*weight.shape[2:]):
            axes = zip(tap, dilation, dy.shape[2:], stride)
            under = (..., *(slice(t * gap, t * gap + (n - 1) * step + 1, step) for t, gap, n, step in axes))
            pixels = padded[under].reshape(*padded.shape[:3], -1)
            dfilters[(..., *tap)] = np.einsum("ngop,ngcp->goc", upstream, pixels)
            dpadded[under] += np.einsum("ngop,goc->ngcp", upstream, filters[(..., *tap)]).reshape(padded[under].shape)
    dx = np.bincount(sources.ravel(), dpadded.ravel(), x.size + 1)[:-1].reshape(x.shape)
    return dx, dfilters.reshape(weight.shape), upstream.sum((0, 3)).ravel()


def check(case, *algorithms, only=("x", "weight", "bias"), padding_mode="zeros"):
    x, weight, _ = case.arrays()
    dy = reference.random(*case.sums().shape, seed=4, dtype=x.dtype)
    window = {"stride": case.stride, "dilation": case.dilation, "padding": case._padding_numbers()}
    dx, dweight, dbias = true_gradients(dy, x, weight, groups=case.groups, padding_mode=padding_mode, **window)
    expected = {"x": as_data(dx, case.data_format), "weight": as_weights(dweight, case.weights_format), "bias": dbias}
    arrays = (as_data(dy, case.data_format), as_data(x, case.data_format), as_weights(weight, case.weights_format))
    keywords = {name: value for name, value in case.keywords().items() if name != "activation"}
    for algorithm in algorithms:
        results = tw.conv_grad(*arrays, only=only, algorithm=algorithm, padding_mode=padding_mode, **keywords)
        for name, result in results._asdict().items():
            if name not in only:
                assert result is None
                continue
            assert (result.dtype.name, result.shape) == (case.dtype, expected[name].shape)
            error = np.abs(result.astype(np.float64) - expected[name]).max() / max(np.abs(expected[name]).max(), 1)
            assert error <= tolerance(algorithm, case.dtype), f"{algorithm}: d{name} is off by {error:.1e} on {case}"
