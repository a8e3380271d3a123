"""Tiles of sums that are requantised and looked up several vectors at a time."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.launch import launch
from tilewright.jit import FLOAT32, INT8, TABLE, UINT8, current_target
from tilewright.jit.kernel import assembly, trace
from tilewright.jit.target import AVX2, AVX512, NEON
from tilewright.kernels.elementwise.apply import Access, elementwise
from tilewright.kernels.elementwise.epilogue import EpilogueOperand, EpilogueOptions, Output, TileRow
from tilewright.kernels.elementwise.formula import Formula

HARD_STEPS = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 4e4, -4e4, 0.5, 1.5, -0.5, -1.5, 126.5, 254.5, 255.5])
ENTRIES = np.random.default_rng(0).permutation(256).astype(np.uint8)


def some_steps(*shape):
    random = np.random.default_rng(shape)
    steps = np.float32(random.integers(-600, 1200, shape) / 4)
    return np.where(random.random(shape) < 0.2, random.choice(HARD_STEPS, shape), steps)


def rounded(steps, low, high):
    return np.rint(np.where(np.isnan(steps), low, steps).clip(low, high)).astype(int)


def one_tile(k, epilogue, rows, vectors):
    sums = k.tensor("sums", FLOAT32, 2)
    out = k.record("out", Output, FLOAT32, epilogue)
    lanes = k.target.lanes(FLOAT32)
    tile = [
        TileRow(row, [sums.vector(row, j * lanes) for j in range(vectors)], out.values.shape[0] > row)
        for row in range(rows)
    ]
    out.write_tile(tile, 0, out.channels)


@pytest.mark.parametrize(("rows", "vectors"), [(2, 4), (3, 3), (3, 2), (7, 1)])
def test_a_tile_is_rounded_looked_up_and_added_to_a_residual(target, rows, vectors):
    formula = Formula.of("nearest_level", 1, UINT8).then(Formula.of("look_up", 2))
    formula = formula.then(Formula.of("scale_and_add", 3)).then(Formula.of("nearest_level_between", 4, UINT8))
    numbers = [ENTRIES.view(TABLE), *np.float32([0.5, -9, 100, 11])]
    width = vectors * current_target().lanes(FLOAT32)
    sums = some_steps(rows, width)
    residual = np.float32(np.arange(rows * width).reshape(rows, width) % 41 - 30)
    operands = [np.reshape(number, (1, 1)) for number in numbers]
    operands.insert(2, residual)
    kinds = tuple(EpilogueOperand(x.dtype, x is residual, x is residual) for x in operands)
    expected = rounded(ENTRIES[rounded(sums, 0, 255)] / 2 + residual, -9, 100) + 11
    for height, channels in [(rows, width), (rows - 1, width - 1), (rows, width // 2 + 1), (1, 1)]:
        whole = np.full((rows, width), 255, np.uint8)
        out = {"values": whole[:height, :channels], **{f"operand{n}": x for n, x in enumerate(operands)}}
        launch(one_tile, EpilogueOptions(formula, kinds), rows, vectors, sums=sums, out=out)
        assert_array_equal(whole[:height, :channels], expected[:height, :channels])
        assert np.count_nonzero(whole != 255) == height * channels


@pytest.mark.parametrize("dtype", [UINT8, INT8], ids=str)
def test_rounding_saturates_and_takes_nan_for_the_lowest_level(target, dtype):
    steps = some_steps(1000 + 19)
    out = np.empty(steps.size, dtype)
    options = (Formula.of("nearest_level", 1, dtype), ((FLOAT32, Access.CONTIGUOUS),), 1)
    launch(elementwise, *options, x0=steps, out=out, rows=1, columns=out.size, total_rows=1)
    assert_array_equal(out, rounded(steps, np.iinfo(dtype).min, np.iinfo(dtype).max))


@pytest.mark.parametrize(
    ("cpu", "instructions"),
    [(AVX512, {"vpackuswb": 1, "vperm[it]2w": 4}), (AVX2, {"vpackuswb": 1, "vpshufb": 16}), (NEON, {"tbx": 4})],
    ids=["avx512", "avx2", "neon"],
)
def test_four_vectors_are_narrowed_and_looked_up_as_one(cpu, instructions):
    formula = Formula.of("nearest_level", 1, UINT8).then(Formula.of("look_up", 2))
    text = assembly(trace(cpu, one_tile, EpilogueOptions(formula, (EpilogueOperand(TABLE, False, False),)), 1, 4))
    assert {name: len(re.findall(rf"\t{name}\s", text)) for name in instructions} == instructions


def test_every_level_is_looked_up_in_every_lane(target):
    levels = (np.arange(257 * 65) % 257).astype(np.uint8)
    out = np.empty_like(levels)
    options = (Formula.of("look_up", 2), ((UINT8, Access.CONTIGUOUS), (TABLE, Access.CONSTANT)), 1)
    launch(elementwise, *options, x0=levels, x1=ENTRIES.view(TABLE), out=out, rows=1, columns=out.size, total_rows=1)
    assert_array_equal(out, ENTRIES[levels])
