"""A small call that is like an earlier one is replayed, and nothing but its time shows that."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.reference import assert_close, conv, random
from tilewright.layers.stack import shared_stack
from tilewright.runtime.machine import Machine

WEIGHT = random(4, 4, 3, 3)


@pytest.fixture
def full_runs(monkeypatch):
    runs = []
    run = Machine.run
    monkeypatch.setattr(Machine, "run", lambda *arguments: runs.append(arguments) or run(*arguments))
    return runs


def test_a_replay_reads_the_new_arrays_and_gives_a_new_result(full_runs):
    calls = [[random(*shape, seed=seed) for shape in ((1, 4, 8, 9), (4, 4, 3, 3), (4,))] for seed in range(3)]
    results = [tw.conv(*arrays, padding=(1, 2)) for arrays in calls]
    assert len(full_runs) == 1
    for arrays, result in zip(calls, results):
        assert_close(result, conv(*arrays, padding=(1, 2)))


def test_arrays_that_differ_only_in_layout_or_type_are_told_apart():
    x = random(1, 4, 8, 8)
    unaligned = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    unaligned[...] = x
    channels_last = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    for each in 2 * [x, unaligned, x.swapaxes(2, 3), channels_last, x.astype(">f4")]:
        assert_close(tw.conv(each, WEIGHT), conv(each, WEIGHT))
    for _ in range(2):
        assert tw.conv(x.astype(np.float16), WEIGHT.astype(np.float16)).dtype == np.float16
    with pytest.raises(tw.InvalidArgumentError, match="dtype int32"):
        tw.conv(x.view(np.int32), WEIGHT)


def test_a_replay_whose_transform_fails_is_repeated_by_direct_sums():
    weight = np.rint(random(1, 1, 25, 25))
    weight[..., 0, 0] -= weight.sum()
    x = np.rint(random(1, 1, 64, 64))
    assert tw.Conv(weight).explain(x).algorithm == "fft"
    for mean in (0, 30000, 30000, 0):
        assert_close(tw.conv(x + mean, weight), conv(x, weight))


def test_a_replay_outlives_its_plans():
    x = random(1, 4, 8, 8)
    first = tw.conv(x, WEIGHT)
    shared_stack.cache_clear()
    assert np.array_equal(tw.conv(x, WEIGHT), first)


def test_a_replay_sees_edits_in_place(full_runs):
    x = random(1, 4, 7, 9)
    weight = WEIGHT.copy()
    bias = random(4)
    padding = [1, 2]
    for _ in range(3):
        assert_close(tw.conv(x, weight, bias, padding=padding), conv(x, weight, bias, padding=padding))
        weight[1] *= -2
        bias += 1
    assert len(full_runs) == 1
    padding[0] = 0
    assert_close(tw.conv(x, weight, bias, padding=padding), conv(x, weight, bias, padding=padding))


@pytest.mark.parametrize("variable", ["TILEWRIGHT_ISA", "TILEWRIGHT_THREADS"])
def test_a_replay_sees_the_environment(monkeypatch, variable):
    x = random(1, 4, 8, 8)
    tw.conv(x, WEIGHT)
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(tw.InvalidArgumentError, match=variable):
        tw.conv(x, WEIGHT)


def test_replays_on_several_threads():
    inputs = [random(1, 4, 8, 8 + seed % 2, seed=seed) for seed in range(8)]
    expected = [tw.conv(x, WEIGHT) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: tw.conv(x, WEIGHT), 50 * inputs))
    assert all(map(np.array_equal, results, 50 * expected))
