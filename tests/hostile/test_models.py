"""Small ONNX models that ask for huge work, or whose numbers are at the edge of their range."""

import pickle
from importlib import import_module

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

import tilewright as tw
from tests.models import build, load, node, run
from tests.service.harness import linux
from tilewright.compiler import inference
from tilewright.frontends.onnx import storage
from tilewright.sparse import weights as sparse_weights

# The package gives this name to the function.
fold_constants = import_module("tilewright.compiler.passes.fold_constants")

IMAGE, PIXEL = np.ones((1, 1, 4, 4), np.float32), np.ones((1, 1, 1, 1), np.float32)
HUGE = 2**31 - 1
WIDE_WINDOW = {"kernel_shape": [HUGE, HUGE], "pads": [HUGE // 2] * 4}
WIDE_PADDING = {"kernel_shape": [2, 2], "pads": [0, 0, 0, 2**24]}

REFUSED = {
    "expand": (node("Expand", "x a"), {"a": [2**40, 2**40, 4, 4]}, "larger than any memory"),
    "empty-expand": (node("Expand", "x a"), {"a": [0, 2**62, 4, 4]}, "larger than any memory"),
    "rank": (node("Expand", "x a"), {"a": [1] * 33}, "more than 32 axes"),
    "tile": (node("Tile", "x a"), {"a": [1, 1, 2**62, 2**62]}, "larger than any memory"),
    "range": (node("Range", "a b c"), {"a": 0, "b": 2**62, "c": 1}, "larger than any memory"),
    "pad": (node("Pad", "x a"), {"a": [2**62] * 8}, "larger than any memory"),
    "reflect": (node("Pad", "x a", mode="reflect"), {"a": [0] * 7 + [10**8]}, "2,097,152 reads"),
    "resize": (node("Resize", "x _ _ a"), {"a": [1, 1, 1, 2**24]}, "2,097,152 reads"),
    "phases": (node("ConvTranspose", "x a", strides=[1000, 1000]), {"a": PIXEL}, "at most 8,192"),
    "max-pool": (node("MaxPool", "x", **WIDE_PADDING), {}, "65,536 pixels"),
    "pool-indices": (node("MaxPool", "x", "values y", **WIDE_PADDING), {}, "65,536 pixels"),
    "average-pool": (node("AveragePool", "x", **WIDE_PADDING), {}, "65,536 pixels"),
    "split": (node("Split", "x", num_outputs=HUGE), {}, "num_outputs is"),
}


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_a_request_for_huge_work_is_refused(name, is_constant):
    op, constants, message = REFUSED[name]
    inputs, constants = ({}, constants | {"x": IMAGE}) if is_constant else ({"x": IMAGE}, constants)
    with pytest.raises(tw.Error, match=message):
        run([op], inputs, constants)


def test_taps_that_meet_no_data_cost_nothing():
    x = np.arange(16, dtype=np.float32).reshape(IMAGE.shape)
    nodes = [node("MaxPool", "x", "largest where", **WIDE_WINDOW), node("AveragePool", "x", "mean", **WIDE_WINDOW)]
    results = run(nodes, {"x": x}, outputs="largest where mean")
    assert [y.ravel().tolist() for y in results] == [[15] * 16, [15] * 16, [7.5] * 16]


def test_weights_that_are_only_a_view_cannot_have_any_number_of_taps():
    nodes = [node("Expand", "one shape", "w"), node("Conv", "x w", pads=[2**14] * 4)]
    with pytest.raises(tw.UnsupportedError, match="16,777,216 taps"):
        run(nodes, {"x": IMAGE}, {"one": PIXEL, "shape": [1, 1, 2**15, 2**15]})


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_the_largest_stride_and_dilation_cost_nothing_where_they_are_never_taken(kind):
    op = node(kind, "x w", strides=[HUGE, HUGE], dilations=[HUGE, HUGE])
    assert run([op], {"x": 2 * PIXEL}, {"w": 3 * PIXEL}).item() == 6


def ranges(count):
    """Ranges of 800 kB, whose first elements are added to x."""
    nodes = [node("Identity", "x", "sum0")]
    for n in range(count):
        nodes += [node("Range", f"start{n} end one", f"range{n}"), node("Gather", f"range{n} start0", f"first{n}")]
        nodes.append(node("Add", f"sum{n} first{n}", f"sum{n + 1}"))
    return nodes, {"end": 100_000, "one": 1} | {f"start{n}": n for n in range(count)}


def test_constants_beyond_the_budget_are_computed_in_the_run(monkeypatch):
    monkeypatch.setattr(fold_constants, "MOST_BYTES", 2 << 20)
    nodes, constants = ranges(10)
    model, x = load(nodes, {"x": np.array(0)}, constants, "sum10"), np.array(0)
    assert model(x) == sum(range(10))
    assert sum(step.ops == ("Range",) for step in model._runner.traced([x])[1]) == 8


def test_shape_arithmetic_beyond_the_budget_is_refused(monkeypatch):
    monkeypatch.setattr(fold_constants, "MOST_BYTES", 0)
    monkeypatch.setattr(inference, "MOST_BYTES", 2 << 20)
    nodes, constants = ranges(10)
    with pytest.raises(tw.UnsupportedError, match="shape arithmetic takes over"):
        run([node("Shape", "x", "sum0"), *nodes[1:], node("Expand", "one sum10")], {"x": np.array([0])}, constants)


@linux
def test_a_host_step_without_memory_names_its_op():
    nodes = [node("Expand", "x shape", "wide"), node("SequenceConstruct", "wide " * 128, "items")]
    nodes += [node("SequenceErase", "items", "fewer"), node("ConcatFromSequence", "fewer", axis=0)]
    with pytest.raises(tw.Error, match="ConcatFromSequence 'y': there is not enough memory"):
        run(nodes, {"x": np.array(True)}, {"shape": [1] * 15 + [2**26]})


def with_functions(bodies, **attributes):
    """A model that calls f0, where f0 has the first body."""
    model = build([helper.make_node("f0", ["x"], ["y"], domain="own", **attributes)], {"x": IMAGE})
    for number, body in enumerate(bodies):
        model.functions.append(helper.make_function("own", f"f{number}", ["x"], ["y"], body, model.opset_import))
    return model.SerializeToString()


def doubling(levels):
    pairs = [("x", "half"), ("half", "y")]
    return [[helper.make_node(f"f{n + 1}", [x], [y], domain="own") for x, y in pairs] for n in range(levels)]


@pytest.mark.parametrize(
    ("levels", "size", "name"),
    [(30, 1, ""), (14, 1 << 20, ""), (14, 1, "n" * 100_000)],
    ids=["nodes", "constants", "names"],
)
def test_functions_that_multiply_nodes_constants_or_names_are_refused(levels, size, name):
    value = numpy_helper.from_array(np.zeros(size, np.uint8))
    with pytest.raises(tw.UnsupportedError, match="its functions expand to over"):
        tw.load(with_functions([*doubling(levels), [node("Constant", "", value=value)]], name=name))


def test_an_attribute_cannot_be_copied_without_end():
    body = [node("Constant", "", f"c{n}") for n in range(4000)]
    for constant in body:
        constant.attribute.add(name="value_floats", ref_attr_name="large", type=AttributeProto.FLOATS)
    with pytest.raises(tw.UnsupportedError, match="copies of its attributes"):
        tw.load(with_functions([[*body, node("Relu", "x")]], large=[0.5] * 20_000))


@pytest.mark.parametrize("opset", [-(2**63), -1, 0])
def test_an_opset_below_one_is_refused(opset):
    with pytest.raises(tw.UnsupportedError, match="oldest supported"):
        load([node("Relu", "x")], {"x": IMAGE}, opset=opset)


def sum_of_weights(count):
    return build([node("Sum", " ".join(["x", *(f"w{number}" for number in range(count))]))], {"x": PIXEL})


def test_sparse_weights_have_one_limit_for_all_of_them(monkeypatch):
    def loaded(count):
        source, index = sum_of_weights(count), numpy_helper.from_array(np.array([0]))
        for number in range(count):
            values = numpy_helper.from_array(np.ones(1, np.float32), f"w{number}")
            source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, index, [400]))
        return tw.load(source.SerializeToString())

    monkeypatch.setattr(sparse_weights, "_MOST_ELEMENTS", 1000)
    assert loaded(2)(PIXEL).sum() == 402
    with pytest.raises(tw.UnsupportedError, match="'w2'.* 1,000 elements in all, and others have taken 800"):
        loaded(3)


@pytest.mark.parametrize("spellings, shift", [(0, 0), (0, 4), (1, 0)])
def test_external_data_may_be_shared_only_a_few_times(tmp_path, monkeypatch, spellings, shift):
    def loaded(count):
        source = sum_of_weights(count)
        for number in range(count):
            tensor = source.graph.initializer.add(name=f"w{number}", data_type=1, dims=[400], data_location=1)
            tensor.external_data.add(key="location", value="./" * number * spellings + "data")
            tensor.external_data.add(key="offset", value=str(number * shift))
        (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
        return tw.load(tmp_path / "model.onnx")

    monkeypatch.setattr(storage, "_SPARE_BYTES", 0)
    np.ones(420, np.float32).tofile(tmp_path / "data")
    assert pickle.loads(pickle.dumps(loaded(4)))(PIXEL).sum() == 2000
    with pytest.raises(tw.UnsupportedError, match="'w4'.* too many tensors share"):
        loaded(5)
