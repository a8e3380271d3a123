"""Naive float64 references. They share no code with the product. Images are [batch, channel, *space]."""

import itertools

import numpy as np


def random(*shape, seed=0, dtype=np.float32):
    """Seeded numbers of unit variance."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=2e-5):
    """Within `tolerance` times the largest finite expected value, and with NaN and infinity in the same places."""
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def conv(x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    """`weight` is [out channel, channel, *taps]. `padding` is an int, or an int or (begin, end) for each axis."""
    x, weight = np.asarray(x, np.float64), np.asarray(weight, np.float64)
    out_channels, channels, *taps = weight.shape
    padded = np.pad(x, [(0, 0), (0, 0), *_pairs(padding, len(taps))])
    weight = weight.reshape(groups, out_channels // groups, channels, *taps)
    total = 0
    with np.errstate(invalid="ignore"):
        for tap, seen in _taps(padded, taps, stride, dilation):
            seen = seen.reshape(len(x), groups, channels, *seen.shape[2:])
            total = total + np.einsum("ngc...,goc->ngo...", seen, weight[(..., *tap)])
    total = total.reshape(len(x), out_channels, *total.shape[3:])
    return total if bias is None else total + np.reshape(bias, (-1, *[1] * len(taps)))


def max_pool(x, kernel, *, stride=1, padding=0, dilation=1, ceil=False):
    pads, extra = _pool_padding(x, kernel, stride, padding, dilation, ceil)
    padded = _pad(_pad(x, pads, -np.inf), extra, -np.inf)
    return np.max([seen for _, seen in _taps(padded, kernel, stride, dilation)], axis=0)


def average_pool(x, kernel, *, stride=1, padding=0, dilation=1, ceil=False, count_padding=False):
    """What rounding up adds beyond the padding is never counted."""
    pads, extra = _pool_padding(x, kernel, stride, padding, dilation, ceil)
    values = _pad(_pad(x, pads, 0), extra, 0)
    counted = _pad(_pad(np.ones(np.shape(x)), pads, int(count_padding)), extra, 0)
    total, count = (sum(seen for _, seen in _taps(each, kernel, stride, dilation)) for each in (values, counted))
    return total / count


def softmax(x, axis):
    powers = np.exp(np.asarray(x, np.float64) - np.max(x, axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _each(value, rank):
    return [value] * rank if np.isscalar(value) else list(value)


def _pairs(padding, rank):
    return [tuple(_each(pad, 2)) for pad in _each(padding, rank)]


def _pad(x, pairs, value):
    return np.pad(np.asarray(x, np.float64), [(0, 0), (0, 0), *pairs], constant_values=value)


def _taps(padded, taps, stride, dilation):
    """Each tap, with what it sees at every output position."""
    axes = list(zip(padded.shape[2:], taps, _each(stride, len(taps)), _each(dilation, len(taps))))
    for tap in itertools.product(*map(range, taps)):
        window = [slice(t * gap, size - (n - 1 - t) * gap, step) for t, (size, n, step, gap) in zip(tap, axes)]
        yield tap, padded[(..., *window)]


def _pool_padding(x, kernel, stride, padding, dilation, ceil):
    """The padding, and the further padding that one more window needs if it starts before the input's end."""
    rank, extra = len(kernel), []
    pads = _pairs(padding, rank)
    for size, n, step, gap, (begin, end) in zip(x.shape[2:], kernel, _each(stride, rank), _each(dilation, rank), pads):
        last_start = begin + size + end - ((n - 1) * gap + 1)
        short = -last_start % step
        extra.append((0, short if ceil and last_start + short < begin + size else 0))
    return pads, extra
