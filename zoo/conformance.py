"""Checks tw.conv and its gradients against torch's float64 on oneDNN's lists of problems."""

import math
import os
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import tilewright as tw
from tilewright.convolution.gradients.algorithms import GRADIENT_ALGORITHMS
from tilewright.convolution.selector import ALGORITHMS
from zoo.conv_shapes import ConvShape, read_shapes

MOST_BATCH = 2
MOST_FLOPS = 10**9
# torch's float64 makes the whole patch matrix, so it gets the output in slabs whose matrices are about this large.
_SLAB_BYTES = 64 << 20


class Job(NamedTuple):
    source: str
    shape: ConvShape
    is_sampled: bool


class Outcome(NamedTuple):
    source: str
    problem: str
    algorithm: str
    checked: bool
    error: float | None
    """The error over the largest expected value: None if the algorithm does not apply, and infinite if it fails."""
    message: str = ""

    @property
    def failed(self) -> bool:
        return self.error is not None and not self.error <= tolerance(self.algorithm)


def tolerance(algorithm: str) -> float:
    return 1e-4 if algorithm in ("winograd6", "fft") else 2e-5


def list_jobs(folder: Path, sample: int, whole: bool = False) -> list[Job]:
    """The distinct problems of each list that are small, or that are among its `sample`."""
    jobs = []
    for path in sorted(folder.glob("shapes_*")):
        capped = (replace(shape, batch=min(shape.batch, MOST_BATCH)) for shape in read_shapes(path.name, folder))
        shapes = list(dict.fromkeys(capped))
        chosen = set(random.Random(path.name).sample(shapes, min(sample, len(shapes))))
        jobs += [Job(path.name, each, each in chosen) for each in shapes if each in chosen or each.flops < MOST_FLOPS]
    return jobs if whole else [job._replace(shape=shrunk(job.shape, MOST_FLOPS)) for job in jobs]


def shrunk(shape: ConvShape, most_flops: int) -> ConvShape:
    """The same layer on a smaller image. The sums keep their length, which is what the rounding error depends on."""
    while shape.flops >= most_flops:
        spare = [
            min(outputs // 2, (n - 1) // step) for outputs, n, step in zip(shape.out_size, shape.size, shape.strides)
        ]
        if not any(spare):
            break
        cut = [count * (axis == spare.index(max(spare))) for axis, count in enumerate(spare)]
        size = tuple(n - count * step for n, count, step in zip(shape.size, cut, shape.strides))
        shape = replace(shape, size=size, out_size=tuple(n - count for n, count in zip(shape.out_size, cut)))
    return shape


def run_job(job: Job, threads: int = 1, gradients: bool = False) -> Iterator[Outcome]:
    """Check the convolution, or else its three gradients, of which the worst counts."""
    shape = job.shape
    generator = np.random.default_rng(0)
    sizes = (shape.input_shape, shape.weight_shape, (shape.out_channels,))
    x, weight, bias = (generator.standard_normal(size, np.float32) for size in sizes)
    if gradients:
        dy = generator.standard_normal((shape.batch, shape.out_channels, *shape.out_size), np.float32)
        expected = gradient_oracle(shape, dy, x, weight)
        compute = partial(tw.conv_grad, dy, x, weight)
    else:
        expected = [oracle(shape, x, weight, bias)]
        compute = partial(tw.conv, x, weight, bias)
    forced = GRADIENT_ALGORITHMS if gradients else ALGORITHMS
    problem = f"{shape} padding {shape.pads_begin} {shape.pads_end}"
    for algorithm in ("auto", *forced) if job.is_sampled else ("auto",):
        for checked in (False, True) if job.is_sampled else (False,):
            error = None
            message = ""
            try:
                with patch.dict(os.environ, TILEWRIGHT_CHECK=str(int(checked))):
                    actual = compute(algorithm=algorithm, threads=threads, **shape.keywords())
                error = float(np.max([*map(_error, actual if gradients else [actual], expected)]))
            except tw.Error as failure:
                may_refuse = isinstance(failure, tw.UnsupportedError) and algorithm not in ("auto", "direct", "im2col")
                error, message = (None, "") if may_refuse else (math.inf, str(failure))
            yield Outcome(job.source, problem, algorithm, checked, error, message)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest error over the largest expected value. Where all windows are padding, that value is 0."""
    if actual.shape != expected.shape:
        return math.inf
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))


def gradient_oracle(shape: ConvShape, dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """The gradients of the input, the weight and the bias."""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(shape.pads_begin, shape.pads_end)])
    tensors = [torch.from_numpy(array).double() for array in (dy, padded, weight)]
    window = (shape.strides, [0] * shape.rank, shape.dilations, False, [0] * shape.rank, shape.groups)
    dx, dweight, dbias = torch.ops.aten.convolution_backward(*tensors, [shape.out_channels], *window, [True] * 3)
    unpadded = [slice(begin, begin + size) for begin, size in zip(shape.pads_begin, shape.size)]
    return [dx[(..., *unpadded)].numpy(), dweight.numpy(), dbias.numpy()]


def oracle(shape: ConvShape, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[shape.rank - 1]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(shape.pads_begin, shape.pads_end)])
    parameters = [torch.from_numpy(array).double() for array in (weight, bias)]
    row_bytes = 8 * shape.batch * shape.channels * math.prod(shape.taps) * math.prod(shape.out_size[1:])
    rows = max(1, _SLAB_BYTES // row_bytes)
    span = (shape.taps[0] - 1) * shape.dilations[0] + 1
    slabs = []
    for first in range(0, shape.out_size[0], rows):
        slab = padded[:, :, first * shape.strides[0] : (first + rows - 1) * shape.strides[0] + span]
        result = convolve(torch.from_numpy(slab).double(), *parameters, shape.strides, 0, shape.dilations, shape.groups)
        slabs.append(result.numpy())
    return np.concatenate(slabs, axis=2)
