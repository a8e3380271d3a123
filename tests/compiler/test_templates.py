"""One lowering serves a class of sizes, through every way in, and gives what a lowering at each size would."""

import gc
import logging
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.realistic import ImageNetwork, SoundNetwork
from tests.models import check_each, either, load, node
from tests.reference import assert_close, random
from tests.service.harness import DEADLINE
from tilewright.compiler.inference import Inference
from tilewright.compiler.program import Node
from tilewright.compiler.ranges import Range, RangedInput, cover
from tilewright.compiler.template_builder import TemplateBuilder
from tilewright.graph import Graph, LogicalTensor, Op, Tensor
from tilewright.ops.softmax import SoftMax
from tilewright.runtime.template import HostPart
from tilewright.sizes.size import typical

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def lowered(monkeypatch):
    """The templates that have been made."""
    templates, build = [], TemplateBuilder.build
    monkeypatch.setattr(TemplateBuilder, "build", lambda *given: templates.append(build(*given)) or templates[-1])
    return templates


def words_of(template, variables):
    words, slots = template.words.copy(), np.array(template.sizes.evaluate(variables), object)
    words[template.open_words[:, 0]] += slots[template.open_words[:, 1]].astype(np.int64)
    return words


@pytest.mark.parametrize(("family", "low", "high"), [(ImageNetwork, 33, 44), (SoundNetwork, 513, 1000)])
def test_a_template_gives_the_words_of_a_fresh_lowering(family, low, high, lowered):
    network, generator = family(0), np.random.default_rng(0)
    runner = tw.load(network.model.SerializeToString(), threads=2)._runner
    classifier = runner.schedule.units[0].classifier
    calls = [[network.inputs((1, *generator.integers(low, high, network.rank)))["x"]] for _ in range(12)]
    templates = [runner.templates.provide(0, *classifier.classify(inputs), 0).template for inputs in calls]
    assert len(lowered) <= 4
    for inputs, shared in zip(calls, templates):
        size_class, variables = classifier.classify(inputs)
        fresh = runner.units.builder(0).build(size_class, variables)
        np.testing.assert_array_equal(words_of(shared, variables), words_of(fresh, variables))
        np.testing.assert_equal(
            (shared.calls, shared.constant_words, shared.constants),
            (fresh.calls, fresh.constant_words, fresh.constants),
        )
        assert shared.kernels == fresh.kernels


def sizes_of(axis, name="n"):
    """Nodes that give the size of an axis of x, as a scalar `name` and as a vector `name`s."""
    shape = node("Shape", "x", f"{name}s", start=axis, end=axis + 1)
    return [shape, node("Squeeze", f"{name}s", name)]


CONSTANTS = {
    **{name: [value] for name, value in {"zero": 0, "one": 1, "two": 2, "back": -1}.items()},
    "i0": 0,
    "i1": 1,
    "f0": np.float32(0),
    "f1": np.float32(1),
    "f3": np.float32([3]),
    "scales": np.float32([1, 1, 1.5]),
    "table": random(200, 4),
    "filters": random(4, 4, 3),
    "front": [1, 4],
    "none": [0] * 5,
}
FOLLOWERS_OF_A_SIZE = {
    "range": [node("Range", "i0 n i1", "r"), node("Cast", "r", "f", to=1), node("Mul", "x f")],
    "float range": [node("Cast", "n", "f", to=1), node("Range", "f0 f f1", "r"), node("Add", "x r")],
    "size as data": [node("Cast", "n", "f", to=1), node("Sqrt", "f", "root"), node("Div", "x root")],
    "int32": [node("Cast", "ns", "small", to=6), node("Concat", "small small", axis=0)],
    "slice of weights": [node("Slice", "table zero ns zero", "rows"), node("MatMul", "x rows")],
    "half": [node("Div", "ns two", "half"), node("Slice", "x half ns two")],
    "same padding": [node("Conv", "x filters", strides=[2], auto_pad="SAME_UPPER")],
    "last": [node("Gather", "x back", axis=2)],
    "reversed": [node("Slice", "x ns zero two back")],
    "rounded up": [
        *[node("Cast", "ns", "f", to=1), node("Div", "f f3", "third"), node("Ceil", "third", "up")],
        *[node("Cast", "up", "count", to=7), node("Slice", "x zero count two")],
    ],
    "scaled": [node("Resize", "x _ scales", mode="linear")],
    "to a size": [node("Add", "ns two", "m"), node("Concat", "front m", "s", axis=0), node("Resize", "x _ _ s")],
    "reflected": [
        *[node("Div", "ns two", "m"), node("Concat", "none m", "pads", axis=0)],
        node("Pad", "x pads", mode="reflect"),
    ],
    "mask": [
        *[node("Concat", "ns ns", "square", axis=0), node("Expand", "f1 square", "ones")],
        *[node("Trilu", "ones", "mask"), node("MatMul", "x mask")],
    ],
}


@pytest.mark.parametrize("name", FOLLOWERS_OF_A_SIZE)
def test_values_and_tables_that_follow_a_size_share_one_template(name, lowered):
    cases = [{"x": random(1, 4, length)} for length in (40, 33, 64, 97, 128)]
    check_each(sizes_of(2) + FOLLOWERS_OF_A_SIZE[name], cases, CONSTANTS)
    (template,) = lowered
    hosts = [part for part in (*template.parts, *template.fills) if isinstance(part, HostPart)]
    assert pickle.dumps(replace(template, kernels=())) and len(hosts) <= 1


@pytest.mark.parametrize(
    ("nodes", "constants", "length", "usual"),
    [
        ([node("Relu", "x")], {}, 200, 224),
        ([node("Reshape", "x blocks")], {"blocks": [-1, 64]}, 192, 256),
        ([node("Conv", "x w")], {"w": random(1, 1, 300)}, 400, 512),
    ],
    ids=["any size", "multiples of 64", "at least 300"],
)
def test_the_representative_is_a_size_that_the_model_accepts(nodes, constants, length, usual):
    x = random(1, 1, length)
    runner = load(nodes, {"x": x}, constants)._runner
    variables = runner.units.builder(0).variables(*runner.schedule.units[0].classifier.classify([x]))
    assert typical(variables.specs[0].shape) == (1, 1, usual)


@pytest.mark.parametrize("length", [2050, 2051])
def test_a_size_is_rounded_by_a_cast_to_float16(length):
    nodes = [*sizes_of(0), node("Cast", "ns", "half", to=10), node("Cast", "half", "rounded", to=7)]
    model = load([*nodes, node("Expand", "f1 rounded")], {"x": random(length)}, {"f1": np.float32(1)})
    assert model(random(length)).shape == (int(np.float16(length)),)


def test_a_reshape_to_a_fixed_shape_takes_every_input_with_that_many_elements():
    cases = [{"x": random(*shape)} for shape in ((4, 6), (6, 4), (4, 6))]
    model = check_each([node("Transpose", "x", "t"), node("Reshape", "t all")], cases, {"all": [24]})
    with pytest.raises(tw.InvalidArgumentError, match="cannot take the shape"):
        model(random(5, 5))


def test_shapes_that_come_from_the_data_fall_into_classes(lowered):
    nodes = [node("NonZero", "x", "n"), node("Transpose", "n", "t"), node("GatherND", "x t", "g"), node("Exp", "g")]
    check_each(nodes, [{"x": (np.arange(200) < count).astype(np.float32)} for count in (33, 70, 128)])
    assert len(lowered) == 2  # One counts, and the other takes the count.


def test_a_value_that_sets_a_shape_falls_into_classes(lowered):
    nodes = [node("Range", "zero n one", "r"), node("Mul", "r n")]
    check_each(nodes, [{"n": np.array(n)} for n in (9, 20, 32)], {"zero": 0, "one": 1})
    assert len(lowered) == 1


def test_an_if_is_decided_once_for_a_class(monkeypatch):
    choice = either("is_one", node("Neg", "x", "a"), node("Abs", "x", "b"))
    model = load([*sizes_of(0), node("Equal", "n one", "is_one"), choice], {"x": random(9)}, {"one": 1})
    model(random(9))
    monkeypatch.setattr(Inference, "specs", None)
    np.testing.assert_array_equal(model(x := random(30)), np.abs(x))


@pytest.mark.parametrize("layout", [lambda x: x[..., :-3], lambda x: x.transpose(0, 2, 1)], ids=["cropped", "turned"])
def test_inputs_with_strides_share_a_template(layout, lowered):
    check_each([node("Exp", "x")], [{"x": layout(random(1, rows, rows + 5))} for rows in (40, 50, 100)])
    assert len(lowered) == 1


def test_a_layer_compiles_and_packs_nothing_within_a_class(caplog):
    layer = tw.Conv(random(16, 16, 3, 3), padding=1)
    with caplog.at_level(logging.DEBUG, "tilewright"):
        layer(random(1, 16, 20, 27))
        assert "Lowered the class float32[1, 12:16, 17:22, 23:32]" in caplog.text and "Packed" in caplog.text
        caplog.clear()
        for size in ((17, 32), (21, 25), (22, 23)):
            layer(random(1, 16, *size))
    assert not caplog.records


def test_unknown_dims_of_the_graph_api_are_inferred_and_lowered_once(lowered, monkeypatch):
    x, y, graph = LogicalTensor(0, "f32", (None, 8)), LogicalTensor(1, "f32", (None, 8)), Graph()
    graph.add_op(Op(0, "Exp", [x], [y]))
    graph.finalize()
    compiled = graph.get_partitions()[0].compile([x], [y])
    for rows in (40, 50, 128):
        (result,) = compiled.execute([Tensor(x, data := random(rows, 8))])
        assert_close(result.numpy(), np.exp(data))
        monkeypatch.setattr(Inference, "specs", None)
    assert len(lowered) == 1


@pytest.mark.parametrize("misuse", [hash, lambda size: size.to_bytes()], ids=["pins", "fails"])
def test_an_op_that_knows_nothing_of_open_sizes_is_lowered_for_each_size(misuse, lowered, monkeypatch, caplog):
    lower = SoftMax.lower
    monkeypatch.delenv("TILEWRIGHT_STRICT")
    monkeypatch.setattr(SoftMax, "lower", lambda op, site, x: (misuse(x.shape[0]), lower(op, site, x))[1])
    with caplog.at_level(logging.DEBUG, "tilewright"):
        check_each([node("Softmax", "x")], [{"x": random(rows, 5)} for rows in (40, 41)])
    assert len(lowered) == 2 and "test_templates" in caplog.text


def test_a_new_class_holds_up_no_other_thread(monkeypatch):
    model, is_lowering, may_go_on = load([node("Abs", "x")], {"x": random(40)}), threading.Event(), threading.Event()
    model(random(40))
    lower = TemplateBuilder._lower

    def slowly(builder, kind, reports, variables):
        if variables.specs[0].shape[0] > 512:
            is_lowering.set()
            assert may_go_on.wait(DEADLINE)
        return lower(builder, kind, reports, variables)

    monkeypatch.setattr(TemplateBuilder, "_lower", slowly)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(model, random(1000))
        assert is_lowering.wait(DEADLINE)
        assert [model(random(size)).size for size in (40, 41, 200)] == [40, 41, 200]
        may_go_on.set()
        assert waiting.result().size == 1000


def test_memory_is_flat_over_thousands_of_sizes():
    """The product takes as many rows of a constant table as x has."""
    nodes = [*sizes_of(0), node("Slice", "table zero ns zero", "rows"), node("Transpose", "x", "t")]
    x = random(5200, 2)
    model = load([*nodes, node("MatMul", "t rows")], {"x": x}, {"table": random(5200, 4), "zero": [0]}, threads=1)
    for rows in (5200, *range(2, 150), 600):
        model(x[:rows])
    gc.collect()
    tracemalloc.start()
    for rows in range(150, 5150):
        model(x[:rows])
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1 << 20


def test_a_slice_of_weights_is_not_kept_packed_where_its_size_is_pinned():
    nodes = [*sizes_of(1), node("Pow", "ns one", "m"), node("Slice", "table zero m zero", "rows")]
    constants = {"table": random(64, 4), "zero": [0], "one": [1]}
    model = check_each([*nodes, node("MatMul", "x rows")], [{"x": random(2, n)} for n in (40, 50)], constants)
    assert model._runner.units.builder(0).constant_bytes() == 64 * 4 * 4 + 16


def test_deeply_nested_concats_need_no_recursion():
    depth = sys.getrecursionlimit() + 50
    nodes = [node("Relu", "x", "c0"), *(node("Concat", f"c{n} x", f"c{n + 1}", axis=0) for n in range(depth))]
    x = np.abs(random(2))
    np.testing.assert_array_equal(load(nodes, {"x": x}, outputs=f"c{depth}")(x), np.tile(x, depth + 1))


def test_a_long_series_of_cuts_visits_each_node_a_few_times(monkeypatch):
    visits, reads = [], Node.reads.fget
    monkeypatch.setattr(Node, "reads", property(lambda node: visits.append(1) or reads(node)))

    def visits_in_series(length):
        visits.clear()
        nodes = [node("NonZero", f"x{n}", f"x{n + 1}") for n in range(length)]
        expected = x = np.array([0, 0])
        for _ in nodes:
            expected = np.array(np.nonzero(expected))
        assert load(nodes, {"x0": x}, outputs=f"x{length}")(x).shape == expected.shape
        return len(visits)

    assert visits_in_series(200) < 4.2 * visits_in_series(50)


def test_ranges_are_covered_with_a_few_templates_and_refused_sizes_are_passed_over(lowered):
    nodes = [node("MaxPool", "x", "p", kernel_shape=[2, 2], strides=[2, 2]), node("Resize", "p _ scales", "up")]
    model = load([*nodes, node("Add", "up x")], {"x": random(1, 4, 8, 8)}, {"scales": np.float32([1, 1, 2, 2])})
    assert not cover(model._runner, [RangedInput(FLOAT32, (1, 4, Range(2, 140), Range(20, 40)))])
    count = len(lowered)
    for height, width in [(2, 20), (4, 40), (8, 32), (34, 34), (140, 22)]:
        model(random(1, 4, height, width))
    assert len(lowered) == count <= 24
    with pytest.raises(tw.InvalidArgumentError, match="do not broadcast"):
        cover(model._runner, [RangedInput(FLOAT32, (1, 4, 7, Range(20, 40)))])
