"""Sums that are made in depth blocks, against NumPy's in the same order."""

import numpy as np
import pytest

from tests.reference import random
from tilewright.jit import FLOAT32
from tilewright.kernels.products.depth_blocks import DepthBlocks
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


def column_sums(k, resumes):
    x = k.tensor("x", FLOAT32, 2)
    out = k.tensor("out", FLOAT32, 1)
    blocks = k.record("blocks", DepthBlocks, FLOAT32, resumes)
    with blocks.loop(x.shape[0]) as block, k.loop(0, x.shape[1], k.target.lanes(FLOAT32)) as column:
        own_block = block.at(0, column)
        total = k.variable(k.zeros(FLOAT32))
        own_block.begin([[total]])
        with k.loop(block.start, block.stop) as row:
            total.value += x.vector(row, column)
        totals = own_block.totals([[total.value]])
        own_block.keep(totals)
        with k.when(block.is_last):
            out.store(column, value=totals[0][0])


@pytest.mark.parametrize("resumes", [False, True])
def test_blocks_resume_one_sum_or_add_up_their_own(target, resumes):
    x = random(23, 32)
    for length in (1, 5, 23, 30):
        out = np.full(32, np.nan, np.float32)
        planner = Planner(Settings(threads=1))
        ports = {"x": planner.port(x.shape, FLOAT32), "out": planner.port(out.shape, FLOAT32)}
        blocks = {"length": length, "waiting": planner.scratch((1, 32), FLOAT32)}
        planner.call(planner.kernel(column_sums, resumes), 1, blocks=blocks, **ports)
        planner.finish().run([x, out], Workspace())
        expected = sum(x) if resumes else sum(sum(x[start : start + length]) for start in range(0, len(x), length))
        np.testing.assert_array_equal(out, expected)
