"""Ops that select by value, and those that make patterns and noise."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, check_each, host_steps, load, node, run, steps
from tilewright.routines import distinct

rng = np.random.default_rng(0)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("length", [40, 900])
def test_top_k_takes_the_first_of_equals(length, dtype, largest):
    x, nodes = (
        rng.integers(-20, 20, (2, length, 3)).astype(dtype),
        [node("TopK", "x k", "y i", axis=1, largest=largest)],
    )
    check(nodes, {"x": x}, {"k": np.array([33])}, "y i", tolerance=0)


def test_top_k_shows_nan_and_takes_the_zeros_as_equal():
    x = np.array([-0.0, -np.inf, -np.nan, 0.0, np.inf], np.float32)
    assert run([node("TopK", "x", "y i", k=5)], {"x": x}, outputs="i", opset=9).tolist() == [2, 4, 0, 3, 1]


def test_top_k_on_every_target(target):
    x = rng.standard_normal((3, 203)).astype(np.float32)
    x[0].sort()
    for count in (1, 20, 203):
        check([node("TopK", "x k", "y i")], {"x": x}, {"k": [count]}, "y i", tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
def test_top_k_is_the_same_in_a_run_and_in_advance(dtype):
    x = np.array([0, np.iinfo(dtype).max, 5, np.iinfo(dtype).max - 1, 0] * 30, dtype)
    nodes = [node("TopK", "x k", "top y", largest=0)]
    expected = np.argsort(x, kind="stable")[:100].tolist()
    assert run(nodes, {"x": x}, {"k": [100]}).tolist() == run(nodes, {}, {"x": x, "k": [100]}).tolist() == expected


SUPPRESS = [node("NonMaxSuppression", "boxes scores most overlap least")]


def test_suppression_on_every_target(target):
    corners = rng.random((2, 203, 2), np.float32)
    boxes, scores = np.concatenate([corners, corners + 0.1], axis=2), rng.integers(0, 30, (2, 3, 203)) / np.float32(30)
    inputs = {"boxes": boxes, "scores": scores.astype(np.float32), "most": np.array([2**63 - 1])}
    limits = {"overlap": np.float32([0.3]), "least": np.float32([0.2])}
    model = check(SUPPRESS, inputs, limits)
    wild = np.float32([np.nan, np.inf, -np.inf, 0, 1, 3e38])
    rows = model(rng.choice(wild, boxes.shape), rng.choice(wild, scores.shape), [50])
    assert len(rows) == len(np.unique(rows, axis=0)) == 300 and rows.min() == 0 and rows[:, 2].max() < 203
    assert (
        model(boxes, inputs["scores"], [-1]).shape
        == model(boxes[:, :0], inputs["scores"][..., :0], [9]).shape
        == (0, 3)
    )


def test_suppression_takes_scores_that_are_nan_last_and_checks_its_threshold():
    inputs = {
        "boxes": np.float32([[[n, n, n + 1, n + 1] for n in range(3)]]),
        "scores": np.float32([[[np.nan, -1, 2]]]),
    }
    model = load(
        [node("NonMaxSuppression", "boxes scores most overlap")], inputs | {"overlap": np.float32([0])}, {"most": [9]}
    )
    assert model(*inputs.values(), [0.5])[:, 2].tolist() == [2, 1, 0]
    with pytest.raises(tw.InvalidArgumentError, match=r"NonMaxSuppressionRows 'y'.*iou_threshold must be from 0 to 1"):
        model(*inputs.values(), [2.0])
    with pytest.raises(tw.InvalidArgumentError, match=r"NonMaxSuppression 'y'.*iou_threshold is 2\.0"):
        run([node("NonMaxSuppression", "boxes scores most overlap")], inputs, {"most": [9], "overlap": np.float32([2])})


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": -1}, {"axis": 0, "sorted": 0}])
def test_unique_values_and_slices(attributes):
    x = rng.integers(0, 2, (9, 1, 3)).astype(np.float32)
    check([node("Unique", "x", "y firsts numbers counts", **attributes)], {"x": x}, outputs="y firsts numbers counts")


@pytest.mark.parametrize("shape", [(300,), (300, 3), (4, 9), (0, 2), (3, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_unique_ranks_in_chunks(monkeypatch, shape, dtype):
    monkeypatch.setattr(distinct, "_CHUNK", 64)
    x = rng.integers(-2, 3, shape).astype(dtype)
    results = run([node("Unique", "x", "y i n c", axis=0)], {"x": x}, outputs="y i n c")
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True, axis=0)
    for result, wanted in zip(results, expected):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_unique_takes_all_nans_as_one_and_both_zeros_as_one():
    x = np.float32([np.nan, 0.0, np.inf, -0.0, -np.nan])
    assert run([node("Unique", "x", "v i y")], {"x": x}).tolist() == [2, 0, 1, 0, 2]


@pytest.mark.parametrize("length", [0, 2, 30])
@pytest.mark.parametrize("attributes", [{}, {"axis": -1}])
def test_a_condition_may_be_shorter_or_longer_than_its_axis(attributes, length):
    check([node("Compress", "x keep", **attributes)], {"x": rng.random((3, 4)), "keep": np.arange(length) % 3 > 0})


def test_a_diagonal_of_a_stated_type_is_made_in_advance():
    x = np.zeros((3, 4), np.float32)
    model = check([node("EyeLike", "x", k=-1, dtype=7)], {"x": x})
    assert not any(step.is_host for step in model.explain(x).steps)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_sequences_are_reversed_up_to_their_lengths(time_axis):
    source = node("ReverseSequence", "x lengths", time_axis=time_axis, batch_axis=1 - time_axis)
    inputs = {"x": rng.random((3, 3, 2)), "lengths": np.array([3, 0, 2])}
    model = check([source], inputs)
    np.testing.assert_array_equal(run([source], {}, inputs), model(*inputs.values()))
    for stray in (4, -1):
        with pytest.raises(tw.InvalidArgumentError, match=r"ReverseSequence 'y'.*out of range"):
            model(inputs["x"], [1, stray, 1])
    with pytest.raises(tw.InvalidArgumentError, match="each must be from 0 to 3"):
        run([source], {}, inputs | {"lengths": [1, 4, 1]})


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_many_boxes(centred):
    inputs = {"boxes": rng.random((2, 300, 4), np.float32), "scores": rng.random((2, 3, 300), np.float32)}
    inputs["scores"][1, 1] = 0
    limits = {"most": np.array([50]), "overlap": np.float32([0.3]), "least": np.float32([0.2])}
    check([node("NonMaxSuppression", "boxes scores most overlap least", center_point_box=centred)], inputs, limits)


@pytest.mark.parametrize(
    ("kind", "attributes", "mean", "deviation"),
    [("RandomNormal", {"mean": 3.0, "scale": 2.0}, 3, 2), ("RandomUniform", {"low": -1.0, "high": 5.0}, 2, 3**0.5)],
)
@pytest.mark.parametrize("like", [False, True])
def test_noise_is_new_in_each_run_and_repeats_with_its_seed(kind, attributes, mean, deviation, like):
    inputs = {"x": np.zeros((200, 200), np.float32)} if like else {}
    source = (
        node(f"{kind}Like", "x", seed=1.0, **attributes)
        if like
        else node(kind, "", shape=[200, 200], seed=1.0, **attributes)
    )
    model = load([source], inputs)
    first, second = model(*inputs.values()), model(*inputs.values())
    assert first.dtype == np.float32 and first.shape == (200, 200) and (first != second).mean() > 0.99
    assert first.mean() == pytest.approx(mean, abs=0.05) and first.std() == pytest.approx(deviation, abs=0.05)
    np.testing.assert_array_equal(run([source], inputs), first)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_noise_without_a_seed_is_a_kernel_that_never_repeats(target, dtype):
    nodes = [node("RandomNormalLike", "x", "a", mean=3.0, scale=2.0), node("RandomNormalLike", "x", "b")]
    nodes.append(node("RandomUniformLike", "x", "u", low=-1.0, high=5.0))
    x = np.zeros(100_003, dtype)
    model, other = (load(nodes, {"x": x}, outputs="a b u", threads=2) for _ in range(2))
    draws = [*model(x), *model(x), *other(x)]
    assert not host_steps(model, x[:9])
    # Chance alone breaks each limit here less than once in a billion runs.
    series = [y[1:] for y in draws] + [draws[0][:-1]]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.025
    normal, _, uniform = draws[:3]
    assert normal.dtype == dtype and -1 <= uniform.min() and uniform.max() <= 5
    shares = [(normal < 3 + 2 * deviations).mean() for deviations in (-2, -1, 0, 1, 2)]
    assert shares == pytest.approx([0.0228, 0.1587, 0.5, 0.8413, 0.9772], abs=0.012)
    assert [(uniform < edge).mean() for edge in (0, 2, 4)] == pytest.approx([1 / 6, 1 / 2, 5 / 6], abs=0.012)


def test_the_mean_of_scattered_integers_does_not_overflow():
    inputs = {"x": np.array([2**63 - 1, -1]), "at": np.array([0, 1, 0]), "new": np.array([2**63 - 1, -2, 2**63 - 4])}
    assert run([node("ScatterElements", "x at new", reduction="mean")], inputs).tolist() == [2**63 - 2, -2]


def test_a_range_of_large_integers_is_exact():
    constants = {"start": np.int64(2**62 + 1), "limit": np.int64(2**62 - 6), "delta": np.int64(-3)}
    assert run([node("Range", "start limit delta")], {}, constants).tolist() == [2**62 + 1, 2**62 - 2, 2**62 - 5]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (node("Range", "zero nine zero"), "has no end"),
        (node("TopK", "x nine", "y i"), "k is 9, but axis 0"),
        (node("OneHot", "x zero x"), "positive depth"),
        (node("Trilu", "x"), "at least two axes"),
        (node("NonMaxSuppression", "x x"), r"need \(batch, boxes, 4\)"),
    ],
)
def test_errors_name_the_cause(source, message):
    with pytest.raises(tw.InvalidArgumentError, match=f"{source.op_type} 'y'.*{message}"):
        run([source], {"x": np.ones(2, np.float32)}, {"zero": np.int64(0), "nine": np.int64(9)})


def test_a_run_of_updates_wraps_around_only_if_it_is_circular():
    inputs = {"x": np.zeros((2, 3), np.float32), "new": np.float32([[1, 2], [3, 4]]), "starts": np.array([0, 2])}
    y = run([node("TensorScatter", "x new starts", axis=1, mode="circular")], inputs, opset=24)
    assert y.tolist() == [[1, 2, 0], [4, 0, 3]]
    with pytest.raises(tw.InvalidArgumentError, match="2 updates from index 2 do not fit an axis of size 3"):
        run([node("TensorScatter", "x new starts", axis=1)], {}, inputs, opset=24)
    with pytest.raises(tw.InvalidArgumentError, match=r"TensorScatter 'y'.*out of range"):
        run([node("TensorScatter", "x new starts", axis=1)], inputs, opset=24)


def test_nonzero_on_every_target(target):
    cases = [{"x": rng.random((2, size)) < share} for size in (0, 1, 8, 21) for share in (0, 0.5, 1)]
    check_each([node("NonZero", "x")], cases)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_many_tasks_list_nonzero_elements_in_order(dtype):
    x = rng.integers(-1, 2, (70, 41, 33)).astype(dtype).T
    np.testing.assert_array_equal(run([node("NonZero", "x")], {"x": x}, threads=3), np.nonzero(x))


def test_nan_and_subnormals_are_not_zero():
    x = np.float32([-0.0, np.nan, 0, 1e-45])
    assert run([node("NonZero", "x")], {"x": x}).tolist() == [[1, 3]]


def test_selections_are_kernels_and_those_of_constants_are_folded():
    nodes = [node("NonZero", "keep", "places"), node("Compress", "x keep", axis=1), node("Neg", "z", "negated")]
    nodes += [node("NonMaxSuppression", "x scores most", "kept")]
    given = {"x": rng.random((1, 9, 4), np.float32), "keep": np.arange(9) % 3 > 0}
    inputs = {"scores": rng.random((1, 2, 9), np.float32), "z": np.ones(1)}
    model = check(nodes, given | inputs, {"most": [3]}, "places y kept")
    assert not host_steps(model, *(given | inputs).values())
    folded = check(nodes[:3], {"z": inputs["z"]}, given, "places y negated")
    assert len(steps(folded, inputs["z"])) == 1


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.bool_])
def test_triangles_on_every_target(target, dtype, upper):
    x = rng.integers(0, 3, (2, 5, 70)).astype(dtype)
    model = load([node("Trilu", "x k", upper=upper)], {"x": x, "k": np.array(0)})
    for matrices in (x, x.swapaxes(1, 2), x[:, :0]):
        rows, columns = np.indices(matrices.shape[1:])
        for k in (-(2**63), -5, -1, 0, 3, 69, 2**63 - 1):
            is_kept = columns - rows >= k if upper else columns - rows <= k
            np.testing.assert_array_equal(model(matrices, np.array(k)), matrices * is_kept)


SIZE = [node("Shape", "x", "shape"), node("Gather", "shape one", "n")]
PATTERNS = {
    "range": [node("Range", "n minus_nine minus_two")],
    "range of floats": [node("Cast", "n", "f", to=1), node("Range", "f last step")],
    "upper": [node("Trilu", "x")],
    "lower": [node("Trilu", "x k", upper=0)],
    "eye": [node("EyeLike", "x", k=2)],
    "one hot": [node("Cast", "n", "f", to=1), node("OneHot", "x f values")],
    "one hot in front": [node("Cast", "x", "i", to=7), node("OneHot", "i n values", axis=0)],
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns_are_kernels_that_serve_a_whole_class_of_sizes(name, caplog):
    constants = {"one": np.int64(1), "minus_nine": np.int64(-9), "minus_two": np.int64(-2)}
    constants |= {"last": np.float32(99), "step": np.float32(3), "values": np.float32([-1, 5])}
    cases = [
        {"x": rng.integers(-40, 40, (rows, columns)).astype(np.float32), "k": np.array(k)}
        for rows, columns, k in [(9, 13, 0), (17, 11, -3), (12, 30, 99)]
    ]
    with caplog.at_level("DEBUG", "tilewright"):
        model = check_each(SIZE + PATTERNS[name], cases, constants)
    assert caplog.text.count("Lowered") == 1
    assert not host_steps(model, *cases[0].values())
