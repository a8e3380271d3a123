"""A model is one schedule: its branches and data-dependent sizes add up, and the walker seldom needs Python."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.test_loops import KEEP_GOING, body, loop
from tests.models import check_each, either, load, node, plans_of, steps
from tests.reference import assert_close, conv, random
from tilewright.compiler.template_builder import TemplateBuilder
from tilewright.runtime import template_table
from tilewright.runtime.planner import Planner
from tilewright.runtime.requests import Requests


@pytest.fixture
def lowerings(monkeypatch):
    made, build = [], TemplateBuilder.build
    monkeypatch.setattr(TemplateBuilder, "build", lambda *given: made.append(1) or build(*given))
    return made


@pytest.fixture
def requests(monkeypatch):
    """What the walker has asked Python for, beyond the memory of the results."""
    asked, answer = [], Requests.answer
    monkeypatch.setattr(Requests, "answer", lambda own, request: asked.append(request.name) or answer(own, request))
    return asked


def flagged_model(flags):
    nodes = [
        either(f"c{n}", node("Neg", f"v{n}", f"t{n}"), node("Abs", f"v{n}", f"e{n}"), f"v{n + 1}") for n in range(flags)
    ]
    inputs = {"v0": random(1, 64), **{f"c{n}": np.array(True) for n in range(flags)}}
    return load([*nodes, node("MatMul", f"v{flags} w")], inputs, {"w": random(64, 64)})


def test_branches_add_up_and_share_one_packing(lowerings, monkeypatch):
    packed, prepare = set(), Planner.prepare
    monkeypatch.setattr(Planner, "prepare", lambda *given: packed.add((x := prepare(*given)).buffer) or x)
    model, x = flagged_model(5), random(1, 64)
    for number in range(32):
        flags, expected = [np.array(bool(number >> n & 1)) for n in range(5)], x
        for flag in flags:
            expected = -expected if flag else np.abs(expected)
        assert_close(model(x, *flags), expected @ random(64, 64).astype(float))
    assert (len(lowerings), len(packed)) == (11, 1)


def test_a_weight_that_both_branches_read_is_packed_once():
    nodes = [either("c", node("MatMul", "x w", "t"), node("MatMul", "z w", "e"))]
    inputs = {"x": random(8, 64), "z": random(8, 64, seed=1)}
    model = check_each(nodes, [inputs | {"c": np.array(flag)} for flag in (True, False)], {"w": random(64, 64)})
    first, second = (plans_of(model, *inputs.values(), np.array(flag))[0].template for flag in (True, False))
    assert first is not second and max(first.constants, key=np.size) is max(second.constants, key=np.size)


def test_a_chain_of_ifs_on_shapes_is_one_lowering(lowerings):
    nodes = []
    for n in range(200):
        nodes += [node("Size", f"x{n}", f"s{n}"), node("Greater", f"s{n} three", f"c{n}")]
        nodes.append(either(f"c{n}", node("Neg", f"x{n}", f"t{n}"), node("Abs", f"x{n}", f"e{n}"), f"x{n + 1}"))
    model = load(nodes, {"x0": random(4)}, {"three": 3}, "x200")
    for length in (4, 5, 7):
        assert np.array_equal(model(random(length)), random(length))
    assert len(lowerings) == 1
    assert np.array_equal(model(random(3)), np.abs(random(3)))


def test_independent_selections_do_not_multiply_their_classes(lowerings):
    nodes = []
    for n in range(5):
        nodes += [
            node("Equal", f"x id{n}", f"m{n}"),
            node("Compress", f"v m{n}", f"s{n}"),
            node("Neg", f"s{n}", f"y{n}"),
        ]
    outputs = " ".join(f"y{n}" for n in range(5))
    values, generator = random(12), np.random.default_rng(0)
    model = load(nodes, {"x": np.zeros(12, np.int64), "v": values}, {f"id{n}": n for n in range(5)}, outputs)
    for _ in range(100):
        x = generator.integers(0, 5, 12)
        for n, y in enumerate(model(x, values)):
            assert np.array_equal(y, -values[x == n])
    assert len(lowerings) <= 1 + 5 * 4


def test_loops_branches_and_new_sizes_need_no_python(requests):
    step = either("is_late", node("Neg", "state", "t"), node("Add", "state x", "e"), "next")
    nodes = [loop("n _ x", [KEEP_GOING, node("Greater", "i two", "is_late"), step], "still next next", "z all")]
    nodes.append(node("ReduceSum", "all", keepdims=0))
    model = check_each(nodes, [{"x": random(7), "n": np.array(7)}], {"two": 2})
    requests.clear()
    x = random(5)
    assert model(x, np.array(6)) == pytest.approx((2 + 3 + 4 - 4 + 4 - 4) * x.sum(), rel=1e-5)
    assert set(requests) <= {"MEMORY"}


def test_the_repeat_by_direct_sums_needs_no_python(requests):
    weight = np.rint(random(32, 32, 3, 3))
    weight[..., 0, 0] -= weight.sum((2, 3))
    x = 30000 + np.rint(random(1, 32, 40, 40))
    model = load([node("Conv", "x w")], {"x": x}, {"w": weight}, threads=1)
    assert plans_of(model, x)[0].sums_directly
    requests.clear()
    assert np.array_equal(model(x), conv(x, weight))
    assert set(requests) <= {"PAUSE"}


def test_a_long_loop_reuses_its_blocks():
    model = load(
        [loop("n _ x", [KEEP_GOING, node("Neg", "state", "next")], "still next")], {"x": random(9999), "n": np.array(1)}
    )
    model(random(9999), np.array(3))
    tracemalloc.start()
    assert np.array_equal(model(random(9999), np.array(2000)), random(9999))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * random(9999).nbytes


def test_a_state_that_is_the_counter_keeps_its_own_iteration():
    graph = body("i going", [KEEP_GOING], "still i last")
    graph.input.add().CopyFrom(graph.input[0])
    graph.input[2].name = "last"
    model = load([node("Loop", "n _ n", "y earlier", body=graph)], {"n": np.array(4)}, outputs="y earlier")
    assert [each.tolist() for each in model(np.array(4))] == [3, [4, 0, 1, 2]]


def test_a_scan_may_stack_strided_items_and_empty_ones():
    scan = node("Scan", "x", body=body("item", [], "item"), num_scan_inputs=1, scan_input_axes=[1])
    model = load([scan], {"x": random(3, 40, 5)})
    for x in (random(3, 40, 5), random(6, 9, 5)[::-2], random(0, 4, 5)):
        assert np.array_equal(model(x), x.transpose(1, 0, 2))


def test_templates_may_be_dropped_while_other_threads_run_them(monkeypatch):
    monkeypatch.setattr(template_table, "_MOST_TEMPLATES", 2)
    monkeypatch.setattr(template_table, "_MOST_WORDS", 0)
    model = load([node("Neg", "x")], {"x": random(2, 2)})
    inputs = [random(rows, columns) for rows in (1, 4, 20, 60) for columns in (1, 4, 20)] * 8
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(y, -x) for x, y in zip(inputs, pool.map(model, inputs)))
    assert len(model._runner.templates.templates(0)) == 2


def test_sizes_whose_expressions_overflow_are_planned_exactly():
    nodes = [node("Shape", "x", "s"), node("Add", "s huge", "big"), node("Sub", "big huge", "shape")]
    model = load([*nodes, node("Reshape", "x shape")], {"x": random(5)}, {"huge": [2**63 - 7]})
    for length in (5, 6, 4):
        assert np.array_equal(model(random(length)), random(length))


def test_a_dropped_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = flagged_model(1)
        template = weakref.ref(plans_of(model, random(1, 64), np.array(True))[-1].template)
        del model
        assert template() is None
    finally:
        gc.enable()


def test_a_sequence_may_pass_through_a_branch_that_shapes_decide():
    nodes = [node("SequenceConstruct", "x", "once"), node("SequenceConstruct", "x x", "twice")]
    nodes += [node("Size", "x", "n"), node("Greater", "n two", "c")]
    nodes += [either("c", node("Identity", "once", "t"), node("Identity", "twice", "e"), "s")]
    model = load([*nodes, node("ConcatFromSequence", "s", axis=0)], {"x": random(3)}, {"two": 2})
    assert [len(model(random(length))) for length in (3, 2)] == [3, 4]


def test_shape_arithmetic_on_both_sides_of_a_branch_shares_its_templates(lowerings):
    nodes = [node("Shape", "x", "n"), node("Neg", "n", "start"), node("Concat", "x x", "long", axis=0)]
    nodes += [either("c", node("Slice", "long start end", "t"), node("Neg", "long", "e"), "chosen")]
    model = load([*nodes, node("Slice", "chosen start end")], {"x": random(9), "c": np.array(True)}, {"end": [999]})
    for length in range(9, 16):
        assert np.array_equal(model(random(length), np.array(True)), random(length))
    assert len(lowerings) <= 3


def test_a_branch_hands_on_its_kernels_layout():
    layer = either("c", node("Conv", "a w", "t", pads=[1] * 4), node("Identity", "a", "e"), "b")
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), layer, node("Conv", "b w", pads=[1] * 4)]
    model = check_each(nodes, [{"x": random(1, 32, 12, 12), "c": np.array(True)}], {"w": random(32, 32, 3, 3)})
    assert steps(model, random(1, 32, 12, 12), np.array(True), reorders=True).count("Reorder") == 2


def test_an_input_of_too_many_axes_is_refused():
    with pytest.raises(tw.UnsupportedError, match="33 axes"):
        flagged_model(1)._runner.run([np.zeros((1,) * 33), np.array(True)])
