"""The scatters' kernels, against a loop over the updates."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, host_steps, load, node, run

rng = np.random.default_rng(0)
REDUCTIONS = {"none": lambda _, new: new, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def rows_in_turn(x, indices, updates, reduction):
    result = x.copy()
    for place in np.ndindex(indices.shape[:-1]):
        index = tuple(indices[place])
        result[index] = REDUCTIONS[reduction](result[index], updates[place])
    return result


def scatter(kind, x, indices, updates, threads=1, **attributes):
    inputs = {"x": x, "at": indices, "new": updates}
    model = load([node(kind, "x at new", **attributes)], inputs, threads=threads)
    assert not host_steps(model, *inputs.values())
    return model(*inputs.values())


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_duplicate_rows_are_applied_in_turn(reduction, dtype):
    x, updates = (rng.normal(0, 2, shape).round(1).astype(dtype) for shape in [(4, 3, 37), (2, 9, 37)])
    if dtype is bool:
        x, updates = (rng.random(each.shape) < 0.5 for each in (x, updates))
    indices = rng.integers(-3, 3, (2, 9, 2))
    result = scatter("ScatterND", x, indices, updates, reduction=reduction)
    np.testing.assert_array_equal(result, rows_in_turn(x, indices, updates, reduction), strict=True)


def test_scatters_on_every_target(target):
    for length in (1, 19):
        x, updates = rng.random((5, length), np.float32), rng.random((length, 8), np.float32).T
        indices = rng.integers(0, 5, (8, 1))
        expected = rows_in_turn(x, indices, updates, "add")
        np.testing.assert_array_equal(scatter("ScatterND", x, indices, updates, reduction="add"), expected)
        spread = np.broadcast_to(indices, updates.shape)
        np.testing.assert_array_equal(scatter("ScatterElements", x, spread, updates, reduction="add"), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_sums_have_the_same_bits_on_any_threads(threads):
    x, updates = rng.random((50, 70), np.float32), rng.random((4000, 70), np.float32)
    indices = rng.integers(0, 50, (4000, 1))
    expected = rows_in_turn(x, indices, updates, "add")
    np.testing.assert_array_equal(scatter("ScatterND", x, indices, updates, threads, reduction="add"), expected)
    spread = np.tile(indices, 70)
    np.testing.assert_array_equal(scatter("ScatterElements", x, spread, updates, threads, reduction="add"), expected)


@pytest.mark.parametrize(
    ("shape", "part", "axis"), [((7,), (20,), 0), ((3, 5, 4), (2, 9, 3), 1), ((3, 5), (3, 9), -1), ((3, 5), (3, 0), 1)]
)
def test_the_last_of_duplicate_elements_wins(shape, part, axis):
    indices = rng.integers(-shape[axis], shape[axis], part, np.int32)
    inputs = {"x": rng.random(shape), "at": indices, "new": rng.random(part)}
    check([node("ScatterElements", "x at new", axis=axis)], inputs, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint64])
def test_a_mean_is_the_same_in_a_run_and_in_advance(dtype):
    x, updates = (rng.integers(-99, 99, shape).astype(dtype) for shape in [(4, 3), (9, 3)])
    given = {"x": x, "at": rng.integers(0, 3, (9, 1)), "new": updates}
    folded = run([node("ScatterND", "x at new", reduction="mean")], {}, given)
    result = scatter("ScatterND", *given.values(), reduction="mean")
    assert np.allclose(result, folded) if dtype is np.float32 else result.tolist() == folded.tolist()


@pytest.mark.parametrize("kind", ["ScatterND", "ScatterElements"])
@pytest.mark.parametrize("index", [3, -4, 2**63 - 1, -(2**63)])
def test_a_bad_index_is_refused(kind, index):
    with pytest.raises(tw.InvalidArgumentError, match=f"{kind} 'y'.*out of range"):
        scatter(kind, np.ones((3, 1)), np.array([[0], [index]]), np.ones((2, 1)))


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [-1, 14]), ("linear", None)])
def test_runs_of_a_cache_are_the_same_in_a_run_and_in_advance(mode, starts):
    given = {"x": rng.random((2, 3, 5, 9)), "new": rng.random((2, 3, 2, 9))}
    given |= {"starts": np.array(starts)} if starts else {}
    nodes = [node("TensorScatter", " ".join(given), mode=mode)]
    model = load(nodes, given, opset=24)
    np.testing.assert_array_equal(model(*given.values()), run(nodes, {}, given, opset=24))
    assert not host_steps(model, *given.values())


def test_the_counts_of_scatters_in_series_do_not_multiply_their_lowerings(caplog):
    nodes = []
    for n in range(3):
        nodes += [node("NonZero", f"mask{n}", f"at{n}"), node("Transpose", f"at{n}", f"rows{n}")]
        nodes += [node("GatherND", f"x0 rows{n}", f"new{n}")]
        nodes += [node("ScatterND", f"x{n} rows{n} new{n}", f"x{n + 1}", reduction="add")]
    x = np.ones(9, np.float32)
    model = load(nodes, {"x0": x} | {f"mask{n}": x > 0 for n in range(3)}, outputs="x3", fixed=True)
    with caplog.at_level("DEBUG", "tilewright"):
        for counts in itertools.product([1, 4, 9], repeat=3):
            masks = [np.arange(9) < count for count in counts]
            np.testing.assert_array_equal(model(x, *masks), 1 + sum(masks))
    assert caplog.text.count("Lowered") <= 1 + 3 * 3


@pytest.mark.parametrize(("kind", "shape"), [("ScatterElements", (1, 1)), ("ScatterND", (1, 4))])
def test_no_index_fits_an_empty_axis(kind, shape):
    inputs = {"x": np.zeros((0, 4), np.float32), "at": np.zeros((1, 1), np.int64), "new": np.ones(shape, np.float32)}
    with pytest.raises(tw.InvalidArgumentError, match="out of range"):
        run([node(kind, "x at new")], inputs)
