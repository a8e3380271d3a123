"""Rows that share their last vector get the sums of rows that do not."""

import numpy as np
import pytest

from tests.convolution.cases import Case
from tests.launch import launch
from tests.reference import random
from tilewright.jit import FLOAT32, RegisterTile
from tilewright.jit.products import OperandTypes
from tilewright.jit.target import AVX512
from tilewright.kernels.products.paired_sums import PairedSums
from tilewright.kernels.products.sums import Sums
from tilewright.routines.formats.plain import plain
from tilewright.routines.tiling import choose_tiling


def one_tile(k, kind, tile):
    """The depth is added in parts, as a window's taps are, and the sums are resumed, as in a depth block."""
    x = k.tensor("x", FLOAT32, 2)
    panel = k.tensor("panel", FLOAT32, 2)
    out = k.tensor("out", FLOAT32, 2)
    sums = kind(k, OperandTypes.plain(FLOAT32), tile)
    for parts in [[(0, 5), (5, 3)], [(8, x.shape[1] - 8)]]:
        sums.start()
        for start, length in parts:
            sums.add_products([x[row].shifted(start) for row in range(tile.rows)], panel.shifted(start), length)
        sums.finish()
    for i, row in enumerate(sums.values()):
        for j, total in enumerate(row):
            out.store(i, j * sums.lanes, value=total)


@pytest.mark.parametrize("rows", [4, 5])
def test_the_bits_are_those_of_the_plain_tile_and_nan_stays_in_its_row(target, rows):
    lanes = target.lanes(FLOAT32)
    columns = lanes * 3 // 2
    x, panel = random(rows, 19), random(19, 2 * lanes)
    x[1, 7] = np.nan
    panel[:, columns:] = 0
    results = [np.full((rows, 2 * lanes), 7, np.float32) for _ in range(2)]
    for kind, out in zip((Sums, PairedSums), results):
        launch(one_tile, kind, RegisterTile(rows, 2), x=x, panel=panel, out=out)
    np.testing.assert_array_equal(results[1][:, :columns], results[0][:, :columns])
    assert not np.delete(results[1], 1, axis=0)[:, columns:].any()


@pytest.mark.parametrize("columns", [21, 40])
def test_each_algorithm_on_the_register_tile_takes_it(target, columns):
    case = Case((9, 11), (3, 3), 19, columns, padding=1, data_format="NXC")
    case.check("direct", "winograd4")


def test_rows_are_paired_only_if_one_panel_ends_in_half_a_vector():
    paired = [n for n in range(8, 128, 8) if choose_tiling(AVX512, plain(FLOAT32), 800, n).pairs_rows]
    assert paired == [24, 40, 56, 72]
