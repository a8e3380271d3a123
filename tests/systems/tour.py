"""Small pieces of work that together run every kernel family, and check what each gives."""

from unittest import mock

import numpy as np

import tilewright as tw
from tests.compiler.passes.join_quantised.test_join_quantised import check_few_filters
from tests.compiler.passes.join_quantised.test_tables import every_level, spelled_out_hardswish
from tests.convolution.cases import Case
from tests.convolution.gradients.cases import check as check_gradients
from tests.convolution.test_bands import run_chain
from tests.kernels.products.test_skipping import check_band as check_skipping_band
from tests.models import check, node, run
from tests.ops.gradients.test_normalisation import check_both_ways as check_batch_norm
from tests.ops.gradients.test_pooling import CASES as POOLS
from tests.ops.gradients.test_pooling import check as check_pool_gradients
from tests.ops.quantised import test_attention as quantised_attention
from tests.ops.quantised import test_recurrent as quantised_lstm
from tests.ops.quantised.test_network import quantised_network
from tests.quantised import Graph
from tests.reference import assert_close, conv, random
from tests.sparse.naive import assert_is_transpose, in_format, random_coo
from tilewright import profiling, sparse
from tilewright.convolution import band_choice, selector
from tilewright.convolution.strips import Strips
from tilewright.jit import FLOAT32, current_target
from tilewright.routines import rounded_attention
from tilewright.routines.fingerprint import Fingerprinter
from tilewright.runtime.planner import Settings
from tilewright.runtime.workspace import Workspaces
from tilewright.sparse import native, schedule
from tilewright.sparse.files import plain_text

IMAGE = random(1, 19, 9, 11)
ROWS = random(6, 37)


def each_alone(cases, opset=19):
    """Each case is a node, its inputs and its constants. They run as one model, which saves many loads."""
    nodes, inputs, constants = [], {}, {}
    for number, (op, arrays, fixed) in enumerate(cases):
        names = {name: f"{name}{number}" for name in (*op.input, *op.output) if name}
        op.input[:] = [names.get(name, "") for name in op.input]
        op.output[:] = [names[name] for name in op.output]
        nodes.append(op)
        inputs |= {names[name]: value for name, value in arrays.items()}
        constants |= {names[name]: value for name, value in fixed.items()}
    check(nodes, inputs, constants, " ".join(name for op in nodes for name in op.output), opset)


def dense_convolutions():
    Case((9, 11), (3, 3), 19, 19, padding=1, data_format="NXC").check("direct", "im2col", "winograd4", threads=2)
    Case((9, 11), (1, 1), 19, 19, data_format="NXC").check("pointwise")
    Case((9, 11), (3, 3), 19, 19, padding=1).check("planar")


def other_convolutions():
    Case((9, 21), (3, 3), 1, 1, groups=19, padding=1, data_format="NXC").check("depthwise")
    Case((9, 21), (5, 5), 1, 1, groups=19, padding=2, data_format="NXC").check("depthwise")
    Case((24, 24), (3, 3), 1, 1, groups=3, padding=1).check("depthwise")
    Case((9, 21), (3, 3), 19, 3, padding=1, data_format="NXC").check("dot")
    Case((9, 21), (3, 3), 3, 19, padding=1, data_format="NXC").check("stem")
    Case((40,), (9,), 3, 3).check("fft")
    Case((300,), (33,), 1, 1).check("fft")
    Case((1, 1), (3, 3), 19, 64, padding=1).check("planar")
    Case((9, 11), (1, 1), 19, 19).check("pruned")


def half_vectors():
    Case((9, 11), (3, 3), 19, 24, padding=1, data_format="NXC").check("direct")


def zero_inputs():
    x = np.maximum(random(1, 9, 11, 70) - 1, 0)
    for taps, algorithm in [(1, "pointwise"), (3, "direct")]:
        weights = random(125, 70, taps, taps)
        result = tw.conv(x, weights, padding=taps // 2, data_format="NXC", algorithm=algorithm)
        assert_close(result.transpose(0, 3, 1, 2), conv(x.transpose(0, 3, 1, 2), weights, padding=taps // 2))
    for form in ("dp", "pdp"):
        check_skipping_band(form)


def narrow_groups():
    selector.select.cache_clear()
    lanes = current_target().lanes(FLOAT32)
    with mock.patch.object(Strips, "_line_cycles", return_value=1):
        Case((5, 9), (3, 3), lanes, lanes, groups=3, padding=1, data_format="NXC").check("depthwise")
    selector.select.cache_clear()
    with mock.patch.object(Strips, "cycles", lambda self: self.problem.number_format.is_plain * 1e9):
        case = Case((5, 9), (3, 3), lanes, lanes, groups=3, padding=1)
        assert_close(case.run(algorithm="depthwise", precision="fast"), case.sums(), 2e-3)
    selector.select.cache_clear()


def bands():
    with mock.patch.object(band_choice, "saved_cycles", len):
        for form in ("pp", "dp", "pdp"):
            run_chain(form, (5, 21), pads=[1] * 4)


def integer_products():
    generator = np.random.default_rng(0)
    x, weights = (generator.integers(0, 256, shape, np.uint8) for shape in [(1, 68, 5, 7), (29, 68, 1, 1)])
    check([node("ConvInteger", "x w zero")], {"x": x}, {"w": weights // 2, "zero": np.uint8(97)}, exact=True)
    filters = generator.integers(0, 128, (68, 1, 5, 5), np.uint8)
    check([node("ConvInteger", "x w zero", group=68, pads=[2] * 4)], {"x": x}, {"w": filters, "zero": np.uint8(97)})
    check([node("DynamicQuantizeLinear", "x", "y scale zero")], {"x": ROWS}, outputs="scale zero")
    x, weights = random(1, 128, 8, 8), random(128, 128, 1, 1)
    assert_close(tw.conv(x, weights, precision="fast"), conv(x, weights), 2e-3)


def quantised_layers():
    graph = Graph()
    result = spelled_out_hardswish(graph, every_level(graph), ())
    assert np.array_equal(graph.run(result), result.value)
    graph = Graph()
    quantised_attention.check_is_one_step(graph, quantised_attention.attention(graph, (19, 21, 15, 21)))
    x = random(3, 2, quantised_lstm.INPUTS)
    model, expected = quantised_lstm.layer(x, np.int8, by_gate=True)
    quantised_lstm.assert_matches(model(x), expected)


def quantised_convolutions():
    """A stem that quantises, two depthwise layers with a table, and a narrow 1x1 layer, alone and in a band."""
    for band_gain in (lambda layers: 0, len):
        graph, result = quantised_network(random(1, 3, 21, 39))
        with mock.patch.object(band_choice, "saved_cycles", band_gain):
            assert np.array_equal(graph.run(result), result.value)
    check_few_filters(22, 2)


def moving_data():
    places = {"i": np.array([[2, 0], [1, 5]])}
    each_alone(
        [
            (node("Transpose", "x"), {"x": ROWS}, {}),
            (node("Transpose", "x"), {"x": random(3, 37)}, {}),
            (node("Transpose", "x"), {"x": random(37, 3)}, {}),
            (node("Gather", "x i"), {"x": ROWS} | places, {}),
            (node("GatherElements", "x i"), {"x": ROWS} | places, {}),
            (node("ReverseSequence", "x lengths"), {"x": ROWS}, {"lengths": np.arange(37) % 7}),
            (node("Sin", "x"), {"x": ROWS}, {}),
            (node("OneHot", "i depth values"), places, {"depth": np.array(7), "values": np.float32([0, 1])}),
            (node("MatMul", "x w"), {"x": ROWS, "w": random(37, 21)}, {}),
            (node("MatMul", "x w"), {"x": ROWS}, {"w": random(37, 21)}),
        ]
    )


def scatters():
    updates = {"x": ROWS, "new": random(2, 37)}
    each_alone(
        [
            (node("ScatterND", "x at new", reduction="add"), updates, {"at": np.array([[4], [4]])}),
            (node("ScatterElements", "x at new"), updates, {"at": np.arange(74).reshape(2, 37) % 5}),
        ]
    )
    cache = {"x": np.zeros((1, 3, 2), np.float32), "new": np.ones((1, 1, 2), np.float32), "at": np.array([1])}
    assert run([node("TensorScatter", "x new at")], cache, opset=24).tolist() == [[[0, 0], [1, 1], [0, 0]]]


def images():
    corners, sizes = {"boxes": np.float32([[0, 1, 6, 7]]), "images": np.array([0])}, {"size": np.array([1, 19, 5, 2])}
    blocks = {"size": np.array([4, 4]), "block": np.array([2, 2])}
    deformed = {"x": IMAGE, "offsets": random(1, 8, 8, 10)}
    each_alone(
        [
            (node("MaxPool", "x", "y i", kernel_shape=[2, 2]), {"x": IMAGE}, {}),
            (node("Resize", "x _ _ size", mode="linear"), {"x": IMAGE}, sizes),
            (node("Resize", "x _ _ size", mode="cubic", antialias=1), {"x": IMAGE}, sizes),
            (node("Resize", "x _ scales"), {"x": IMAGE, "scales": np.float32([1, 1, 2, 0.7])}, {}),
            (node("Pad", "x pads", mode="reflect"), {"x": ROWS}, {"pads": np.array([1, 2, 3, 4])}),
            (node("GridSample", "x grid"), {"x": IMAGE, "grid": random(1, 3, 4, 2)}, {}),
            (node("RoiAlign", "x boxes images"), {"x": IMAGE} | corners, {}),
            (node("DeformConv", "x w offsets"), deformed, {"w": random(3, 19, 2, 2)}),
            (node("Col2Im", "x size block"), {"x": random(1, 8, 9)}, blocks),
        ]
    )
    # A convolution leaves its channels side by side, which these two have kernels for.
    layers = [node("Conv", "x w", "a"), node("InstanceNormalization", "a scale scale", "b")]
    layers += [node("DepthToSpace", "b", "c", blocksize=2, mode="CRD"), node("Conv", "c v")]
    check(layers, {"x": IMAGE}, {"w": random(20, 19, 1, 1), "scale": random(20), "v": random(3, 5, 1, 1)})


def selections_and_transforms():
    boxes = {"boxes": np.abs(random(1, 30, 4)), "scores": random(1, 2, 30)}
    limits = {"most": np.array([5]), "overlap": np.float32([0.3])}
    each_alone(
        [
            (node("TopK", "x k", "y i"), {"x": random(3, 203)}, {"k": np.array([5])}),
            (node("NonMaxSuppression", "boxes scores most overlap"), boxes, limits),
            (node("NonZero", "x"), {"x": ROWS > 0}, {}),
            (node("Trilu", "x"), {"x": ROWS}, {}),
            (node("DFT", "x"), {"x": random(3, 4, 2)}, {}),
        ]
    )


def noise():
    draws = run([node("RandomNormalLike", "x")], {"x": np.zeros(9999, np.float32)})
    assert abs(draws.mean()) < 0.1 and abs(draws.std() - 1) < 0.1


def reductions():
    along = [{"axes": np.array([axis])} for axis in (0, 1)]
    each_alone(
        [
            (node("ReduceSum", "x axes"), {"x": ROWS}, along[0]),
            (node("ReduceSum", "x axes"), {"x": ROWS}, along[1]),
            (node("ArgMax", "x", axis=0), {"x": ROWS}, {}),
            (node("ArgMax", "x", axis=1), {"x": ROWS}, {}),
            (node("CumSum", "x axis"), {"x": ROWS}, {"axis": np.array(0)}),
            (node("Softmax", "x"), {"x": random(3, 137)}, {}),
            (node("LogSoftmax", "x"), {"x": ROWS}, {}),
            (node("LayerNormalization", "x scale"), {"x": random(3, 137)}, {"scale": random(137)}),
        ]
    )
    short = [node("LayerNormalization", "x scale", "normal"), node("Softmax", "normal")]
    check(short, {"x": random(5, 7)}, {"scale": random(7)}, fixed=True)


def convolution_gradients():
    check_gradients(Case((9, 11), (3, 3), 88, 88, padding=1), "winograd2", "direct")
    check_gradients(Case((9, 11), (3, 3), 1, 1, groups=19, padding=1), "depthwise", only=("weight",))
    check_gradients(Case((9, 11), (3, 3), 1, 1, groups=19, stride=2), "auto", only=("x",))
    check_gradients(Case((9, 130), (3, 3), 3, 64, padding=1), "direct", only=("weight",))


def norm_and_pool_gradients():
    check_batch_norm(IMAGE)
    check_pool_gradients(*POOLS[0])


def attention():
    heads = {name: random(1, 2, 9, 8, seed=seed) for seed, name in enumerate("qkv")}
    check([node("Attention", "q k v")], heads, opset=23)
    with mock.patch.object(rounded_attention, "WORTH_ROUNDING", 0):
        check([node("Attention", "q k v")], heads, opset=23, tolerance=2e-3, precision="fast")


def decoders():
    heads = {name: random(1, 2, 9, 8, seed=seed) for seed, name in enumerate("kv")} | {"q": random(1, 2, 1, 8)}
    check([node("MatMul", "q k")], heads | {"k": heads["k"].swapaxes(2, 3)})
    check([node("MatMul", "q v")], heads | {"q": random(1, 2, 1, 9)})
    step = {name: random(1, 1, 16, seed=seed) for seed, name in enumerate("xab")}
    step |= {"last": np.int32([4]), "total": np.array(5, np.int32)}
    grouped = node(
        "com.microsoft.GroupQueryAttention", "x a b k v last total", "y keys values", num_heads=2, kv_num_heads=2
    )
    check([grouped], heads | step, outputs="y keys")
    # Every target widens bfloat16, and these integers are too large for float16.
    for rows in (1, 40):
        check([node("MatMul", "x w")], {"x": random(rows, 512)}, {"w": np.rint(random(512, 64) * 20) * 2**17})
    check([node("MatMul", "x w")], {"x": random(1, 512)}, {"w": np.float32(np.float16(random(512, 64)))})
    levels = {"w": np.uint8(abs(random(64, 16, 16)) * 50), "s": random(64, 16)}
    product = [node("com.microsoft.MatMulNBits", "x w s", K=512, N=64, block_size=32)]
    check(product, {"x": random(1, 512)}, levels)
    check(product, {"x": random(1, 512)}, levels, tolerance=5e-5, precision="fast")


def recurrent_layers():
    def layer(kind, gates):
        weights = {"w": random(1, 4 * gates, 3), "r": random(1, 4 * gates, 4)}
        return node(kind, "x w r", hidden_size=4), {"x": random(3, 2, 3)}, weights

    each_alone([layer("RNN", 1), layer("GRU", 3), layer("LSTM", 4)])


def sparse_tensors():
    def transpose(form, shape, perm, entries=400, is_sorted=False):
        x = in_format(random_coo(shape, entries, is_sorted=is_sorted), form)
        assert_is_transpose(sparse.transpose(x, perm, threads=2), x, perm)

    transpose("csr", (9, 7), (1, 0))
    transpose("coo", (9, 7), (1, 0))
    for dtype in (np.float32, np.int32):
        assert sparse.coo([[2, 0, 2]], np.array([1, 2, 3], dtype), (3,)).to_dense().tolist() == [2, 0, 4]
    assert native.merged_places(np.int64([1, 3]), np.int64([0, 3, 4]), threads=1).tolist() == [2, 1, 2]
    assert plain_text._count_plain_lines(b"1 -2.5e3\n" * 9, (False, True)) == 9
    with mock.patch.multiple(schedule, ONE_TASK_SIZE=0, FEW_ENTRIES=0):
        transpose("csr", (900, 700), (1, 0), entries=70_000)
        transpose("coo", (90, 70), (1, 0), is_sorted=True)
        transpose("csr", (7, 30, 500), (2, 0, 1))
        transpose("coo", (2**40, 2**62), (1, 0))


def fingerprints():
    data = ROWS.copy()
    fingerprinter = Fingerprinter([range(*np.lib.array_utils.byte_bounds(data))], Workspaces())
    before = fingerprinter.read(1)
    assert fingerprinter.read(1) == before
    data[-1, -1] *= -1
    assert fingerprinter.read(1) != before


def machine_limits():
    with mock.patch.object(profiling.timing, "_STREAMED_BYTES", 1 << 16):
        assert profiling.measure_peak(Settings(1)) > 0 and profiling.measure_bandwidth(Settings(1)) > 0


TOUR = (
    dense_convolutions,
    other_convolutions,
    half_vectors,
    zero_inputs,
    narrow_groups,
    bands,
    integer_products,
    quantised_layers,
    quantised_convolutions,
    moving_data,
    scatters,
    images,
    selections_and_transforms,
    noise,
    reductions,
    convolution_gradients,
    norm_and_pool_gradients,
    attention,
    decoders,
    recurrent_layers,
    sparse_tensors,
    fingerprints,
    machine_limits,
)
