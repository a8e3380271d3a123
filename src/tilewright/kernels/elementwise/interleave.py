"""Copies between planes and pixels when there are only a few channels, as in an image."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.loops import lanes_left, pieces, share, walk, whole_and_ragged

FEW = 4
"""Each number of channels is a kernel of its own, whose shuffles grow with the square of that number."""
STRIP = 1024
"""The pixels in one unit of work."""


def interleave(k: Builder, dtype: np.dtype, rank: int, channels: int) -> None:
    """out[..., pixel, channel] = x[..., channel, pixel]. A task takes `blocks` strips."""
    x = k.tensor("x", dtype, rank)
    out = k.tensor("out", dtype, rank)
    lanes = _lanes(k, dtype)
    with _strips(k, x, out, x.shape[-1]) as (planes, pixels, first, length):
        for strip_loop in whole_and_ragged(k, length, lanes):
            with strip_loop as (at, count):
                vectors = [planes.vector(channel, first + at, count=count, lanes=lanes) for channel in range(channels)]
                for j, vector in enumerate(interleaved(vectors)):
                    left = lanes_left(None if count is None else count * channels, j * lanes)
                    pixels.store(first + at, j * lanes, value=vector, count=left)


def deinterleave(k: Builder, dtype: np.dtype, rank: int, channels: int) -> None:
    """out[..., channel, pixel] = x[..., pixel, channel]. A task takes `blocks` strips."""
    x = k.tensor("x", dtype, rank)
    out = k.tensor("out", dtype, rank)
    lanes = _lanes(k, dtype)
    with _strips(k, x, out, x.shape[-2]) as (pixels, planes, first, length):
        for strip_loop in whole_and_ragged(k, length, lanes):
            with strip_loop as (at, count):
                for channel, vector in enumerate(_planes(pixels[first + at], channels, lanes, count)):
                    planes.store(channel, first + at, value=vector, count=count)


def deinterleave_blocks(k: Builder, dtype: np.dtype, rank: int, side: int) -> None:
    """out[..., i, j, channel] = x[..., channel, i * side + j]. A task takes `blocks` strips."""
    x = k.tensor("x", dtype, rank)
    out = k.tensor("out", dtype, rank + 1)
    lanes = _lanes(k, dtype)
    with _strips(k, x, out, x.shape[-2]) as (deep, block, first, length):
        for strip_loop in whole_and_ragged(k, length, lanes):
            with strip_loop as (at, count):
                for place, vector in enumerate(_planes(deep[first + at], side * side, lanes, count)):
                    block.store(*divmod(place, side), first + at, value=vector, count=count)


def interleaved(planes: list[Value]) -> list[Value]:
    """The pixels that one vector of each plane holds, with their channels side by side."""
    channels = len(planes)
    lanes = planes[0].lanes
    return _permute(planes, [place % channels * lanes + place // channels for place in range(channels * lanes)])


def _planes(pixels: View, channels: int, lanes: int, count: Value | None) -> list[Value]:
    """A vector for each channel of the `count` pixels that lie from the start of `pixels` on."""
    left = [lanes_left(None if count is None else count * channels, j * lanes) for j in range(channels)]
    vectors = [pixels.vector(j * lanes, count=left[j], lanes=lanes) for j in range(channels)]
    return _permute(vectors, [place % lanes * channels + place // lanes for place in range(channels * lanes)])


def _lanes(k: Builder, dtype: np.dtype) -> int:
    return k.target.vector_bytes // max(4, dtype.itemsize)


@contextmanager
def _strips(k: Builder, x: View, out: View, pixels: Index) -> Iterator[tuple[View, View, Value, Value]]:
    """The task's strips: the matrices that each lies in, its first pixel and its length."""
    blocks = k.size("blocks")
    total_blocks = k.size("total_blocks")
    grid = (*x.shape[:-2], pieces(pixels, STRIP))
    with walk(k, *share(k, k.task, blocks, total_blocks), grid) as ((*index, strip), _):
        first, stop = share(k, strip, k.index(STRIP), pixels)
        yield x[tuple(index)], out[tuple(index)], first, stop - first


def _permute(vectors: list[Value], order: list[int]) -> list[Value]:
    """Take the vectors as one row of numbers, pick those in `order`, and cut the result into vectors again."""
    lanes = vectors[0].lanes
    results = []
    for start in range(0, len(order), lanes):
        picks = order[start : start + lanes]
        result = vectors[0].like(0)
        for number, vector in enumerate(vectors):
            mask = [lanes + pick % lanes if pick // lanes == number else lane for lane, pick in enumerate(picks)]
            result = result.shuffle(mask, vector)
        results.append(result)
    return results
