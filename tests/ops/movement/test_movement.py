"""Views, copies and gathers, on inputs in any layout."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, load, node, run, steps

rng = np.random.default_rng(0)


def ints(*values):
    return np.array(values, np.int64)


def layouts(shape, dtype=np.float32):
    """The same values as planes, as pixels, as pixels with gaps between them, and backwards."""
    x = (rng.standard_normal(shape) * 40).astype(np.int64).astype(dtype)
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    gapped = np.concatenate([pixels, pixels], -1)[..., : shape[1]]
    return [x, np.moveaxis(pixels, -1, 1), np.moveaxis(gapped, -1, 1), np.flip(np.flip(x).copy())]


# Each is an op, its further inputs, and its attributes.
MOVES = {
    "transpose": ("Transpose", [], {"perm": [3, 0, 2, 1]}),
    "slice": ("Slice", [ints(-2, 1), ints(-99, 2**63 - 1), ints(1, 3), ints(-3, 2)], {}),
    "slice by a huge step": ("Slice", [ints(1), ints(5), ints(2), ints(2**63 - 1)], {}),
    "reshape": ("Reshape", [ints(0, -1, 3)], {}),
    "expand": ("Expand", [ints(3, 1, 1, 1, 1)], {}),
    "tile": ("Tile", [ints(1, 2, 1, 3)], {}),
    "depth to space": ("DepthToSpace", [], {"blocksize": 2}),
    "pixel shuffle": ("DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}),
    "pixel shuffle by 3": ("DepthToSpace", [], {"blocksize": 3, "mode": "CRD"}),
    "space to depth": ("SpaceToDepth", [], {"blocksize": 2}),
    "pad": ("Pad", [ints(0, 1, -1, 2, 1, 0, 3, -2), np.float32(7)], {}),
    "reflect": ("Pad", [ints(0, 0, 2, 3, 0, 0, -1, 1)], {"mode": "reflect"}),
    "edge": ("Pad", [ints(0, 2, 1, 0, 0, 1, 0, 9)], {"mode": "edge"}),
    "wrap": ("Pad", [ints(0, 0, 1, 2, 0, 0, 3, 1)], {"mode": "wrap"}),
    "gather": ("Gather", [ints([3, -1], [0, 0])], {"axis": 2}),
    "gather channels": ("Gather", [ints(5, 70, -2)], {"axis": 1}),
    "gather evenly": ("Gather", [ints([-1, 4], [3, 2])], {"axis": 3}),
    "gather elements": ("GatherElements", [rng.integers(-4, 4, (2, 5, 7, 3))], {"axis": 2}),
    "gather positions": ("GatherND", [rng.integers(-4, 4, (2, 5, 2))], {"batch_dims": 1}),
    "scatter": ("ScatterND", [ints([1, -1, 2]), np.ones((1, 6), np.float32)], {"reduction": "add"}),
}
SHAPE = (2, 72, 4, 6)


def move(name):
    kind, others, attributes = MOVES[name]
    constants = {f"c{number}": value for number, value in enumerate(others)}
    return [node(kind, " ".join(["x", *constants]), **attributes)], constants


@pytest.mark.parametrize("name", MOVES)
def test_any_layout_gives_what_folding_gives(name, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    (nodes, constants), (x, *others) = move(name), layouts(SHAPE)
    model = check(nodes, {"x": x}, constants, tolerance=0)
    folded = run(nodes, {}, {"x": x, **constants})
    for other in (x, *others):
        np.testing.assert_array_equal(model(other), folded, strict=True)
    assert not any(step.is_host for step in model.explain(x).steps)


def check_channels_last(name, dtype=np.float32):
    """A result that is not the model's output keeps the layout of its input."""
    (nodes, constants), x = move(name), layouts(SHAPE, dtype)[1]
    expected = run(nodes, {}, {"x": x, **constants})
    result = run([*nodes, node("Transpose", "y", "z")], {"x": x}, constants, "z")
    np.testing.assert_array_equal(result.T, expected, strict=True)


@pytest.mark.parametrize("name", ["pixel shuffle", "reflect", "gather"])
def test_kernels_on_every_target(name, target):
    check_channels_last(name)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
@pytest.mark.parametrize("name", ["pixel shuffle", "edge", "gather"])
def test_other_types(name, dtype):
    check_channels_last(name, dtype)


@pytest.mark.parametrize("name", ["transpose", "slice", "expand", "gather evenly"])
def test_a_view_has_no_step(name):
    (nodes, constants), x = move(name), layouts(SHAPE)[0]
    model = check([*nodes, node("Relu", "y", "z")], {"x": x}, constants, "z")
    assert steps(model, x) == ["ReLU"]


def test_parts_of_a_split_are_views_and_may_be_empty():
    x, nodes = layouts(SHAPE)[1], [node("Split", "x sizes", "a none b", axis=1), node("Add", "a b")]
    assert steps(check(nodes, {"x": x}, {"sizes": ints(36, 0, 36)}, "y none"), x) == ["Add"]


def test_a_channel_shuffle_stays_channels_last():
    nodes = [
        node("Conv", "x w", "a"),
        node("Reshape", "a groups", "b"),
        node("Transpose", "b", "c", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "c whole", "d"),
        node("Conv", "d w"),
    ]
    x, w = layouts(SHAPE)[1], rng.standard_normal((72, 72, 1, 1), np.float32)
    model = check(nodes, {"x": x}, {"w": w, "groups": ints(2, 2, 36, 4, 6), "whole": ints(*SHAPE)})
    assert steps(model, x, reorders=True)[:3] == ["Convolution", "Reshape", "Convolution"]


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap", "constant"])
def test_pads_longer_than_the_axis(mode):
    x = np.arange(1, 4, dtype=np.float32)
    result = run([node("Pad", "x pads", mode=mode)], {"x": x}, {"pads": ints(8, 7)})
    np.testing.assert_array_equal(result, np.pad(x, (8, 7), mode))


def test_padding_an_empty_tensor_fills_it():
    result = run([node("Pad", "x", pads=[1, 0, 1, 1], value=3.0)], {"x": np.ones((0, 2), np.float32)}, opset=7)
    np.testing.assert_array_equal(result, np.full((2, 3), 3))


@pytest.mark.parametrize("kind", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("stray", [5, -6, 2**63 - 1, -(2**63)])
def test_a_stray_index_is_an_error_and_the_next_call_is_unharmed(kind, stray):
    x, good = np.arange(5, dtype=np.float32).reshape(5, 1), ints([4], [-5])
    model = load([node(kind, "x i")], {"x": x, "i": good})
    with pytest.raises(tw.InvalidArgumentError, match=f"{kind} 'y'.*index is out of range"):
        model(x, ints([0], [stray]))
    assert model(x, good).ravel().tolist() == [4, 0]


@pytest.mark.parametrize(
    ("kind", "others", "attributes", "message"),
    [
        ("Transpose", [], {"perm": [0, 1]}, "each of the input's 4 axes"),
        ("Transpose", [], {"perm": [0, 1, 1, 2]}, "one axis twice"),
        ("Slice", [ints(0), ints(1), ints(0), ints(0)], {}, "step on axis 0 is 0"),
        ("Slice", [ints(0, 0), ints(1)], {}, "equally long"),
        ("Split", [ints(3)], {}, r"cannot be split into 1 parts of sizes \(3,\)"),
        ("Expand", [ints(5)], {}, "do not broadcast"),
        ("Expand", [ints(-1, 1, 1, 1, 1)], {}, "negative size"),
        ("Tile", [ints(2)], {}, "a count for each axis"),
        ("DepthToSpace", [], {"blocksize": 5}, "72 channels do not fill"),
        ("SpaceToDepth", [], {"blocksize": 0}, "positive blocksize"),
        ("Pad", [ints(1, 1)], {}, "a beginning and an end"),
        ("Pad", [ints(0, 0, -5, 0, 0, 0, 0, 0)], {}, "crop more than"),
        ("Pad", [ints(0, 0, -4, 0, 0, 0, 1, 0)], {"mode": "edge"}, "leave nothing"),
        ("Gather", [ints(2)], {}, "the index 2 is out of range"),
        ("GatherElements", [np.zeros((1, 73, 1, 1), np.int64)], {}, "must lie within"),
        ("GatherND", [ints(0, 0, 0, 0, 0)], {}, "do not fit"),
        ("ScatterND", [ints([0, 72, 0, 0]), np.ones(1, np.float32)], {}, "the index 72 is out of range"),
        ("ScatterND", [ints([0]), np.ones(1, np.float32)], {}, r"need \(1, 72, 4, 6\)"),
    ],
)
def test_errors_name_the_cause(kind, others, attributes, message):
    constants = {f"c{number}": value for number, value in enumerate(others)}
    with pytest.raises(tw.InvalidArgumentError, match=f"{kind} 'y'.*{message}"):
        run([node(kind, " ".join(["x", *constants]), **attributes)], {"x": layouts(SHAPE)[0]}, constants)
