"""Two threads split a wide product by rows, unless the weights outweigh the pixels that they would share."""

import pytest

from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.winograd import Winograd
from tilewright.jit import FLOAT32
from tilewright.jit.target import AVX512
from tilewright.routines.formats.plain import plain
from tilewright.routines.tiling import choose_tiling, split_into_tasks
from tilewright.runtime.planner import Planner, Settings


def two_threads():
    return Planner(Settings(2, target=AVX512))


@pytest.mark.parametrize(("rows", "depth", "by_rows"), [(196, 64, True), (49, 160, False)])
def test_a_shallow_product_is_split_by_rows(rows, depth, by_rows):
    tiling = choose_tiling(AVX512, plain(FLOAT32), rows, 6 * depth)
    tasks = split_into_tasks(two_threads(), tiling, 1, depth, most_rows=256)
    assert tasks.total > 1 and (tasks.block < rows) == by_rows


@pytest.mark.parametrize(("side", "channels", "by_patches"), [(28, 128, True), (14, 256, False)])
def test_winograd_transforms_a_patch_twice_only_beside_large_weights(side, channels, by_patches):
    window = slide((side, side), (3, 3), (1, 1), None, (1, 1), (1, 1))
    winograd = Winograd(Problem(FLOAT32, 1, 1, channels, channels, window), AVX512, outputs=4)
    tasks = winograd._tasks(two_threads())
    assert tasks.total == 2 and (tasks.panels == winograd.tiling.panels) == by_patches
