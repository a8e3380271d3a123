"""Tiled results equal whole ones, and what cannot be tiled is refused by name."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest

import tilewright as tw
from tests.models import build, either, load, node, onnx_runtime
from tests.reference import assert_close
from tilewright.dask import map_tiles
from zoo.network import Network
from zoo.suite import unet

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def tiled(model, x, tile):
    result = map_tiles(model, da.from_array(x, chunks=23), tile=tile)
    values = result.compute(scheduler="sync")
    assert (values.shape, values.dtype) == (result.shape, result.dtype)
    return values, result.npartitions


def check(nodes, x, constants=None, tiles=(1, 12)):
    """Tiles as narrow as they can be leave no slack in the halo."""
    source = build(nodes, {"x": x}, constants)
    model, expected = tw.load(source.SerializeToString()), onnx_runtime(source, {"x": x})["y"]
    for tile in tiles:
        values, count = tiled(model, x, tile)
        assert count > len(x)
        assert_close(values, expected, 1e-4)


def test_quantised_layers_are_tiled():
    """Scales that are powers of two leave nothing to round."""
    constants = {"w": (normal(2, 2, 2) * 9).astype(np.int8), "s": np.float32(0.125), "z": np.uint8(100)}
    nodes = [node("DequantizeLinear", "w s", "weights"), node("QuantizeLinear", "x s z", "q0")]
    for number, kind in enumerate(["Conv", "ConvTranspose"]):
        nodes += [
            node("DequantizeLinear", f"q{number} s z", f"in{number}"),
            node(kind, f"in{number} weights", f"out{number}", strides=[2]),
            node("QuantizeLinear", f"out{number} s z", f"q{number + 1}"),
        ]
    check([*nodes, node("DequantizeLinear", "q2 s z")], normal(1, 2, 60), constants)


def random_layer(random, x, y, constants):
    """One op on a signal of two channels."""

    def number(low, high):
        return int(random.integers(low, high + 1))

    def constant(value):
        constants[f"{y}_{len(constants)}"] = value
        return list(constants)[-1]

    taps, stride, gap = number(1, 5), [number(1, 3)], [number(1, 2)]
    pads, weights = [number(0, taps - 1), number(0, taps - 1)], random.standard_normal((2, 2, taps), np.float32)
    window = {"kernel_shape": [taps], "strides": stride, "pads": pads, "ceil_mode": number(0, 1)}
    mode = random.choice(["nearest", "linear", "cubic"])
    origins = ["half_pixel", "asymmetric", "pytorch_half_pixel" if mode == "nearest" else "half_pixel_symmetric"]
    resize = {
        "mode": mode,
        "coordinate_transformation_mode": random.choice(origins),
        "nearest_mode": random.choice(["floor", "ceil", "round_prefer_floor"]),
        "antialias": number(0, 1),
        "exclude_outside": number(0, 1),
    }
    widths, padding = ints(0, 0, number(-2, 6), 0, 0, number(-2, 6)), random.choice(["constant", "reflect", "edge"])
    bounds = [ints(number(0, 3)), ints(-number(1, 3)), ints(2), ints(*stride)]
    choices = [
        lambda: node("Conv", f"{x} {constant(weights)}", y, strides=stride, dilations=gap, pads=pads),
        lambda: node("Conv", f"{x} {constant(weights)}", y, strides=stride, auto_pad="SAME_LOWER"),
        lambda: node("ConvTranspose", f"{x} {constant(weights)}", y, strides=stride, dilations=gap, pads=pads),
        lambda: node("ConvTranspose", f"{x} {constant(weights)}", y, strides=[3], output_padding=[number(0, 2)]),
        lambda: node("MaxPool", x, y, **window),
        lambda: node("AveragePool", x, y, count_include_pad=number(0, 1), **window),
        lambda: node("Resize", f"{x} _ {constant(floats(1, 1, random.choice([0.5, 0.75, 1.5, 2, 3])))}", y, **resize),
        lambda: node("Pad", f"{x} {constant(widths)}", y, mode=padding),
        lambda: node("Slice", " ".join([x, *map(constant, bounds)]), y),
    ]
    return choices[number(0, len(choices) - 1)]()


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_have_no_seams(seed):
    random, constants = np.random.default_rng(seed), {}
    nodes = [random_layer(random, x, y, constants) for x, y in ("xa", "ab", "by")]
    x = random.standard_normal((1, 2, int(random.integers(150, 200))), np.float32)
    model = load(nodes, {"x": x}, constants)
    for tile in (1, 20):
        values, count = tiled(model, x, tile)
        assert count > 1
        assert_close(values, model(x), 1e-4)


SMOOTH = {"w": normal(4, 4, 3, 3)}
LOCAL = {
    "blocks": (
        [
            node("SpaceToDepth", "a", "b", blocksize=2),
            node("Conv", "b v", "c", pads=[1] * 4),
            node("DepthToSpace", "c", blocksize=4, mode="CRD"),
        ],
        {"v": normal(16, 16, 3, 3)},
    ),
    "branches of unequal reach": (
        [
            node("Split", "a", "b c", axis=1, num_outputs=2),
            node("MaxPool", "b", "d", kernel_shape=[5, 3], pads=[4, 0, 0, 2]),
            node("Concat", "c d", "e", axis=1),
            node("Mul", "e x"),
        ],
        {},
    ),
    "norms of each pixel": (
        [
            node("Transpose", "a", "b", perm=[0, 2, 3, 1]),
            node("LayerNormalization", "b scale", "c"),
            node("MatMul", "c matrix", "d"),
            node("Transpose", "d", "e", perm=[0, 3, 1, 2]),
            node("LpNormalization", "e", "f", axis=1),
            node("LRN", "f", "g", size=3),
            node("Softmax", "g", axis=1),
        ],
        {"scale": normal(4), "matrix": normal(4, 4)},
    ),
    "a map with no channels": ([node("ReduceMax", "a axes", keepdims=0)], {"axes": ints(1)}),
    "a resize to another map's size": (
        [
            node("AveragePool", "a", "b", kernel_shape=[2, 2], strides=[2, 2]),
            node("Shape", "a", "size"),
            node("Resize", "b _ _ size", "c", mode="linear"),
            node("Add", "a c"),
        ],
        {},
    ),
    "a resize by the ratio of two maps' sizes": (
        [
            node("AveragePool", "a", "b", kernel_shape=[2, 2], strides=[2, 2]),
            *(node("Shape", name, f"{name}_shape") for name in "ab"),
            *(node("Cast", f"{name}_shape", f"{name}_size", to=1) for name in "ab"),
            node("Div", "a_size b_size", "scales"),
            node("Resize", "b _ scales"),
        ],
        {},
    ),
    "a resize to half the size, which is worked out in floats": (
        [
            node("MaxPool", "a", "b", kernel_shape=[2, 2], strides=[2, 2]),
            node("Resize", "b _ twice", "c"),
            node("Shape", "c", "shape", start=2),
            node("Cast", "shape", "size", to=1),
            node("Mul", "size half", "scaled"),
            node("Cast", "scaled", "same", to=1),
            node("Floor", "same", "whole"),
            node("Cast", "whole", "sizes", to=7),
            node("Resize", "c _ _ sizes", axes=[2, 3]),
        ],
        {"twice": floats(1, 1, 2, 2), "half": floats(0.5)},
    ),
    "the number of channels as data": (
        [
            node("Shape", "a", "shape"),
            node("Cast", "shape", "sizes", to=1),
            node("Gather", "sizes one", "channels"),
            node("Div", "a channels"),
        ],
        {"one": ints(1)},
    ),
    "a pixel shuffle by reshapes": (
        [
            node("Shape", "a", "size", start=2),
            node("Concat", "halves size", "split", axis=0),
            node("Reshape", "a split", "b"),
            node("Transpose", "b", "c", perm=[0, 1, 3, 4, 2]),
            node("Reshape", "c merged"),
        ],
        {"halves": ints(0, 2, 2), "merged": ints(0, 0, 0, -1)},
    ),
}


@pytest.mark.parametrize("name", LOCAL)
def test_local_ops_have_no_seams(name):
    nodes, constants = LOCAL[name]
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), *nodes]
    check(nodes, normal(2, 4, 18, 26), SMOOTH | constants, tiles=[(2, 7), 12])


def test_a_volume_of_odd_sizes_has_no_seams():
    nodes = [
        node("Conv", "x w", "a", strides=[2, 1, 2], pads=[1] * 6),
        node("ConvTranspose", "a w", strides=[2, 2, 1]),
    ]
    check(nodes, normal(1, 2, 15, 13, 21), {"w": normal(2, 2, 3, 3, 3)}, tiles=[(4, 5, 6)])


def test_a_unet_that_pads_to_its_skip_takes_odd_sizes_as_they_are():
    nodes = [
        node("MaxPool", "x", "a", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "a w", "b", pads=[1] * 4),
        node("Resize", "b _ twice", "c"),
        *(node("Shape", name, f"{name}_shape") for name in "xc"),
        node("Sub", "x_shape c_shape", "lack"),
        node("Concat", "lack none", "pads", axis=0),
        node("Pad", "c pads", "d"),
        node("Add", "x d"),
    ]
    check(nodes, normal(1, 4, 21, 33), SMOOTH | {"twice": floats(1, 1, 2, 2), "none": ints(0, 0, 0, 0)}, tiles=[4])


@pytest.mark.parametrize("size", [(272, 304), (261, 299)])
def test_a_unet_of_fixed_size_runs_on_any_size(size):
    def model(shape):
        net = Network(shape, width=1 / 8)
        return tw.load(net.serialize(unet(net)))

    x = normal(2, 3, *size)
    padded = np.pad(x, [(0, 0), (0, 0), (0, 272 - size[0]), (0, 304 - size[1])])
    values, count = tiled(model((1, 3, 256, 256)), x, 60)
    assert count == 2 * 5 * 5
    assert_close(values, model(padded.shape)(padded)[:, :, : size[0], : size[1]], 1e-4)


def test_a_fixed_files_resize_keeps_its_scale():
    def model(height, width):
        net = Network((1, 4, height, width))
        sizes = net.constant(ints(1, 4, 2 * height, 2 * width))
        return tw.load(net.serialize(net.op("Resize", net.INPUT, "", "", sizes, mode="linear")))

    x = normal(1, 4, 21, 30)
    assert_close(tiled(model(8, 8), x, 9)[0], model(21, 30)(x))


def test_a_signal_too_long_for_float32_positions_keeps_its_length():
    model = load([node("Resize", "x _ twice")], {"x": normal(1, 1, 1)}, {"twice": floats(1, 1, 2)})
    x = (da.arange(2**26 + 1, chunks=2**16) % 1000).astype(np.float32)[None, None]
    result = map_tiles(model, x, tile=2**16)
    assert result.shape == (1, 1, 2**27 + 2)
    assert result[0, 0, -5:].compute(scheduler="sync").tolist() == [862, 863, 863, 864, 864]


@pytest.mark.parametrize(
    ("nodes", "length"),
    [
        ([node("Mul", "size half", "scaled"), node("Round", "scaled", "wanted")], 24),
        ([node("Mul", "size half", "scaled"), node("Add", "scaled half", "wanted")], 24),
        ([node("Div", "size half", "wanted")], 96),
    ],
)
def test_a_resize_may_work_out_its_size_in_floats(nodes, length):
    before = [node("Shape", "x", "shape", start=2), node("Cast", "shape", "size", to=1)]
    after = [node("Cast", "wanted", "sizes", to=7), node("Resize", "x _ _ sizes", axes=[2])]
    x = normal(1, 1, 48)
    model = load([*before, *nodes, *after], {"x": x}, {"half": floats(0.5)})
    assert map_tiles(model, da.from_array(x), tile=16).shape == (1, 1, length)


def test_a_long_signal_may_be_enlarged_many_times():
    model = load([node("Resize", "x _ scales")], {"x": normal(1, 1, 1)}, {"scales": floats(1, 1, 16)})
    assert map_tiles(model, da.zeros((1, 1, 2**21), dtype=np.float32)).shape == (1, 1, 2**25)


@pytest.mark.parametrize("length", range(2**21, 2**21 + 7))
def test_a_long_signal_keeps_its_remainder_by_an_odd_stride(length):
    model = load([node("MaxPool", "x", kernel_shape=[7], strides=[7])], {"x": normal(1, 1, 7)})
    assert map_tiles(model, da.zeros((1, 1, length), dtype=np.float32)).shape == (1, 1, length // 7)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_the_result_has_the_models_type(dtype):
    x = np.abs(20 * normal(1, 2, 40)).astype(dtype)
    model = load([node("MaxPool", "x", kernel_shape=[3])], {"x": x})
    np.testing.assert_array_equal(tiled(model, x, 8)[0], model(x), strict=True)


def test_the_default_tile_is_bounded_however_large_the_image():
    net = Network((1, 3, 256, 256))
    result = map_tiles(tw.load(net.serialize(unet(net))), da.zeros((1, 3, 20_001, 30_000), dtype=np.float32))
    assert result.shape == (1, 2, 20_001, 30_000)
    assert all(256 <= side <= 1024 for side in result.chunksize[2:])


@pytest.mark.parametrize("step", [lambda x: x[::-1] / 2, lambda x: x.map_blocks(np.abs), lambda x: (x + 1).persist()])
def test_an_array_in_zarr_may_be_prepared_first(step, tmp_path):
    x = normal(4, 30, 41)
    model = load([node("Conv", "x w", pads=[1] * 4)], {"x": x[None]}, SMOOTH)
    da.from_array(x, chunks=(3, 16, 16)).to_zarr(tmp_path / "x.zarr")
    prepared = step(da.from_zarr(tmp_path / "x.zarr"))[None]
    map_tiles(model, prepared, tile=12).to_zarr(tmp_path / "y.zarr")
    assert_close(da.from_zarr(tmp_path / "y.zarr").compute(), model(prepared.compute()))


def test_a_costly_step_before_the_model_runs_once_for_each_chunk(tmp_path):
    calls, x = [], normal(1, 4, 32, 32)
    da.from_array(x, chunks=16).to_zarr(tmp_path / "x.zarr")
    counted = da.from_zarr(tmp_path / "x.zarr").map_blocks(lambda block: calls.append(1) or block, meta=x[:0])
    with dask.config.set(scheduler="sync"):
        map_tiles(load([node("Conv", "x w")], {"x": x}, SMOOTH), counted, tile=8).compute()
    assert len(calls) == 4


CULPRIT = {"name": "culprit"}
SIZE = [node("Shape", "x", "shape", start=3), node("Cast", "shape", "width", to=1)]
REFUSED = {
    "pool": ([node("GlobalAveragePool", "x", "a", **CULPRIT), node("Mul", "x a")], {}),
    "mean": ([node("ReduceMean", "x axes", **CULPRIT)], {"axes": ints(3)}),
    "mean of the batch": ([node("ReduceMean", "x axes", **CULPRIT)], {"axes": ints(0)}),
    "instance norm": ([node("InstanceNormalization", "x s s", **CULPRIT)], {"s": normal(4)}),
    "layer norm": ([node("LayerNormalization", "x s", **CULPRIT)], {"s": normal(24)}),
    "softmax": ([node("Softmax", "x", **CULPRIT)], {}),
    "running sum": ([node("CumSum", "x axis", **CULPRIT)], {"axis": np.int64(2)}),
    "flatten": ([node("Flatten", "x", **CULPRIT)], {}),
    "product": ([node("MatMul", "x m", **CULPRIT)], {"m": normal(24, 24)}),
    "attention": ([node("MatMul", "x x", **CULPRIT)], {}),
    "join in space": ([node("Concat", "x x", axis=2, **CULPRIT)], {}),
    "wrap": ([node("Pad", "x pads", mode="wrap", **CULPRIT)], {"pads": ints(0, 0, 1, 0, 0, 0, 0, 0)}),
    "flip": ([node("Slice", "x a b c a", **CULPRIT)], {"a": ints(-1), "b": ints(-99), "c": ints(3)}),
    "fixed crop": ([node("Slice", "x a b a", **CULPRIT)], {"a": ints(2), "b": ints(20)}),
    "fixed resize": ([node("Resize", "x _ _ s", **CULPRIT)], {"s": ints(1, 4, 48, 48)}),
    "third": ([node("Resize", "x _ s", **CULPRIT)], {"s": floats(1, 1, 1, 1 / 3)}),
    "corners": (
        [node("Resize", "x _ s", coordinate_transformation_mode="align_corners", **CULPRIT)],
        {"s": floats(1, 1, 2, 2)},
    ),
    "ties": (
        [node("Resize", "x _ s", coordinate_transformation_mode="half_pixel_symmetric", **CULPRIT)],
        {"s": floats(1, 1, 1, 21 / 16)},
    ),
    "position map": ([node("Add", "x map", **CULPRIT)], {"map": normal(24, 1)}),
    "size as data": ([*SIZE, node("Div", "x width", **CULPRIT)], {}),
    "window that moves with the size": (
        [
            node("Shape", "x", "width", start=3),
            node("Neg", "width", "cut"),
            node("Concat", "width cut", "pads", axis=0),
            node("Pad", "x pads _ axes", **CULPRIT),
        ],
        {"axes": ints(3)},
    ),
    "mirror": ([node("Transpose", "x", "a", perm=[0, 1, 3, 2]), node("Add", "x a", **CULPRIT)], {}),
    "noise": ([node("RandomNormalLike", "x", "a", **CULPRIT), node("Add", "x a")], {}),
    "no rule": ([node("Trilu", "x", **CULPRIT)], {}),
}


@pytest.mark.parametrize("tile", [None, 8])
@pytest.mark.parametrize("name", REFUSED)
def test_an_op_that_is_not_local_is_refused_by_name(name, tile):
    x, (nodes, constants) = normal(1, 4, 24, 24), REFUSED[name]
    with pytest.raises(tw.UnsupportedError, match=r"^Cannot tile the model: \w+ 'culprit': "):
        map_tiles(load(nodes, {"x": x}, constants), da.from_array(x), tile=tile)


@pytest.mark.parametrize("tile", [None, 8])
@pytest.mark.parametrize("other", [20, 25])
def test_a_condition_on_the_size_is_refused_only_where_its_answer_changes(other, tile):
    x = normal(1, 4, 24, 24)
    nodes = [*SIZE, node("Equal", "width other", "is_other"), node("Where", "is_other other x")]
    model = load(nodes, {"x": x}, {"other": floats(other)})
    if other == 20:
        np.testing.assert_array_equal(tiled(model, x, tile)[0], x)
    else:
        with pytest.raises(tw.UnsupportedError, match="depends on the size of the whole image"):
            map_tiles(model, da.from_array(x), tile=tile)


def test_a_squeeze_that_would_drop_a_tiles_batch_is_refused():
    x = normal(2, 4, 24)
    nodes = [node("Relu", "x", "a"), node("Squeeze", "a", **CULPRIT)]
    with pytest.raises(tw.UnsupportedError, match="'culprit': what it does depends on the size"):
        map_tiles(load(nodes, {"x": x}), da.from_array(x))


def test_a_branch_is_refused():
    x = normal(1, 4, 24)
    choice = either("is_set", node("Relu", "x", "a"), node("Neg", "x", "b"))
    model = load([node("Size", "x", "size"), node("Cast", "size", "is_set", to=9), choice], {"x": x})
    with pytest.raises(tw.UnsupportedError, match="If 'y'"):
        map_tiles(model, da.from_array(x))


@pytest.mark.parametrize(
    ("array", "tile", "message"),
    [
        (np.zeros((1, 3, 9, 9), np.float32), None, "takes a Dask array, not a ndarray"),
        (da.zeros((3, 9, 9), dtype=np.float32), None, r"array\[None\] adds"),
        (da.zeros((1, 9, 9, 3), dtype=np.float32), None, "takes 3 channels"),
        (da.zeros((1, 3, 0, 9), dtype=np.float32), None, "above 0"),
        (da.zeros((1, 3, 9, 9), dtype=np.uint8), None, r"array.astype\('float32'\)"),
        *((da.zeros((1, 3, 9, 9), dtype=np.float32), tile, "tile is") for tile in (0, 2.5, "88", (4, 4, 4), True)),
    ],
)
def test_bad_arguments_are_named(array, tile, message):
    net = Network((1, 3, 8, 8))
    with pytest.raises(tw.InvalidArgumentError, match=message):
        map_tiles(tw.load(net.serialize(net.conv(net.INPUT, 4))), array, tile=tile)


def test_a_second_output_is_refused():
    x = normal(1, 1, 9)
    with pytest.raises(tw.InvalidArgumentError, match="one input and one output"):
        map_tiles(load([node("Relu", "x"), node("Neg", "x", "z")], {"x": x}, outputs="y z"), da.from_array(x))


def test_dask_is_imported_only_on_demand():
    code = "import sys, tilewright.cli; print({'dask', 'distributed', 'tilewright.dask'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
