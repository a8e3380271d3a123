"""Two threads split a wide product by rows, unless the weights outweigh the pixels that they would share."""

import numpy as np
import pytest

from tests.launch import launch
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.winograd import Winograd
from tilewright.jit import FLOAT32, INT64
from tilewright.jit.target import AVX512
from tilewright.kernels.products.gemm import TaskShare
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


@pytest.mark.parametrize("rows", [60, 196, 784, 1000])
def test_two_threads_get_equal_runs_of_tiles(rows):
    tiling = choose_tiling(AVX512, plain(FLOAT32), rows, 32)
    tasks = split_into_tasks(two_threads(), tiling, 1, 4096, most_rows=24)
    taken = np.zeros((tasks.total, 2), np.int64)
    launch(
        note_rows, tasks=tasks.total, taken=taken, weights=np.zeros((1, 1), np.float32), rows=rows, task=tasks.share()
    )
    starts, stops = taken.T
    assert [0, *stops] == [*starts, rows] and 0 < min(stops - starts) <= max(stops - starts) <= tasks.block
    assert tasks.total % 2 == 0 and abs(starts[tasks.total // 2] - rows / 2) <= tasks.height


def note_rows(k):
    taken = k.tensor("taken", INT64, 2)
    task = k.record("task", TaskShare, k.size("rows"), k.tensor("weights", FLOAT32, 2))
    taken.store(k.task, 0, value=task.start)
    taken.store(k.task, 1, value=task.stop)
