"""Loop, Scan and SequenceMap, whose bodies run as programs of their own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import branch, check, check_each, either, load, node, run, steps
from tests.reference import random
from tilewright.runtime.interruption import Interrupted, interruptible
from tilewright.runtime.planner import Planner

X, W = random(2, 6), random(6, 6, seed=1)
TRIPS = np.array(3)
KEEP_GOING = node("Identity", "going", "still")


def body(inputs, nodes, outputs):
    """`i` is an iteration's number, `going` its condition, and any other input a float tensor."""
    types = {"i": (TensorProto.INT64, []), "going": (TensorProto.BOOL, [])}
    graph = branch(nodes, outputs)
    for name in inputs.split():
        graph.input.append(helper.make_tensor_value_info(name, *types.get(name, (TensorProto.FLOAT, None))))
    return graph


def loop(inputs, nodes, body_outputs, outputs="y"):
    return node("Loop", inputs, outputs, body=body("i going state", nodes, body_outputs))


LAYERS = loop("n _ x", [KEEP_GOING, node("MatMul", "state w", "m"), node("Tanh", "m", "next")], "still next m", "y all")


def test_a_body_reads_outer_constants_inputs_and_results():
    inner = [KEEP_GOING, node("MatMul", "state w", "m"), node("Sum", "m x e", "next")]
    nodes = [node("Exp", "x", "e"), loop("n _ x", inner, "still next m", "z all"), node("Relu", "z")]
    check_each(nodes, [{"x": X, "n": np.array(n)} for n in (1, 4)], {"w": W}, "y all")


def gathering_loop(counter_shape, condition_shape, condition):
    """Its scan outputs show the ranks in which the body gets its counter and its condition."""
    graph = branch([KEEP_GOING, node("Gather", "x i", "row"), node("Not", "going", "ending")], "still row ending")
    graph.input.append(helper.make_tensor_value_info("i", TensorProto.INT64, counter_shape))
    graph.input.append(helper.make_tensor_value_info("going", TensorProto.BOOL, condition_shape))
    return node("Loop", f"n {condition}", "y ends", body=graph)


@pytest.mark.parametrize("counter_shape", [[], [1], ["one"]])
@pytest.mark.parametrize(("condition_shape", "condition"), [([], "_"), ([1], "_"), ([1], "true")])
def test_a_body_gets_its_counter_and_condition_in_the_ranks_that_it_declares(counter_shape, condition_shape, condition):
    nodes = [gathering_loop(counter_shape, condition_shape, condition)]
    model = check(nodes, {"x": X, "n": np.array(2)}, {"true": [True]}, "y ends")
    rows, ends = model(X, np.array(0))
    assert rows.shape == (0, *[1] * len(counter_shape), 6)
    assert ends.shape == (0, *condition_shape)


def test_state_may_grow_until_the_data_ends_the_loop():
    inner = [node("Concat", "state x", "next", axis=0), node("ReduceL1", "next", "sum", keepdims=0)]
    inner.append(node("Less", "sum limit", "still"))
    cases = [{"x": X, "limit": np.array(limit, np.float32)} for limit in (0, 60)]
    check_each([loop("_ true x", inner, "still next")], cases, {"true": True})


def test_a_loop_whose_body_has_no_kernel_can_be_stopped():
    model = load([loop("n _ x", [], "going state")], {"x": X, "n": TRIPS})
    answers = iter([False] * 5)
    with pytest.raises(Interrupted), interruptible(lambda: next(answers, True)):
        model(X, np.array(2**62))


def test_outer_weights_are_packed_once(monkeypatch):
    sources, prepare = [], Planner.prepare

    def recording(planner, source, *arguments, **options):
        sources.append(source)
        return prepare(planner, source, *arguments, **options)

    monkeypatch.setattr(Planner, "prepare", recording)
    model = load([node("Transpose", "v", "w"), LAYERS], {"x": X, "n": TRIPS}, {"v": W})
    assert steps(model, X, TRIPS) == ["Loop"]
    assert sources and all(source.is_constant for source in sources)
    model.release()


@pytest.mark.parametrize("trips", [0, -2])
def test_a_loop_that_never_runs_gives_a_copy_of_its_state_and_empty_scan_outputs(trips):
    y, scanned = run([LAYERS], {"x": X, "n": np.array(trips)}, {"w": W}, "y all")
    assert np.array_equal(y, X) and not np.shares_memory(y, X)
    assert (scanned.shape, scanned.dtype) == ((0, 2, 6), np.float32)


def test_loops_and_ifs_nest_and_inner_names_hide_outer_ones():
    innermost = loop("i _ state", [KEEP_GOING, node("Add", "state x", "next")], "still next", "looped")
    chosen = either("is_late", innermost, node("Neg", "state", "negated"), "chosen")
    inner = [KEEP_GOING, node("Greater", "i first", "is_late"), chosen]
    y = run([loop("n _ x", inner, "still chosen")], {"x": X, "n": np.array(4)}, {"first": 0})
    np.testing.assert_allclose(y, 5 * X, rtol=1e-6)


def test_many_threads_may_run_one_loop():
    model = load([LAYERS], {"x": X, "n": TRIPS}, {"w": W})
    expected = [model(X, n) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda n: model(X, n), range(16))), expected)


SUMS = body("state a b", [node("Sum", "state a b", "next"), node("Mul", "next x", "out")], "next out next")


def test_a_scan_follows_its_axes_and_directions():
    attributes = {"scan_input_axes": [1, -1], "scan_input_directions": [1, 0]}
    attributes |= {"scan_output_axes": [-1, 1], "scan_output_directions": [0, 1]}
    sums = body("state a b", [*SUMS.node, node("Neg", "next", "minus")], "next out minus")
    scan = node("Scan", "x p q", "y u v", body=sums, num_scan_inputs=2, **attributes)
    check([scan], {"x": X, "p": random(2, 5, 6), "q": random(2, 6, 5, seed=2)}, outputs="y u v")


def test_a_scan_of_opset_8_has_a_length_for_each_item():
    sums = body("state a", [node("Add", "state a", "next")], "next next")
    scan = node("Scan", "lengths x p", "y u", body=sums, num_scan_inputs=1, directions=[1])
    inputs = {"lengths": np.array([3, 1]), "x": np.float32([10, 20]), "p": np.float32([[1, 2, 3], [4, 5, 6]])}
    y, scanned = run([scan], inputs, outputs="y u", opset=8)
    assert (y.tolist(), scanned.tolist()) == ([16, 24], [[13, 15, 16], [24, 0, 0]])


GROW = [KEEP_GOING, node("Concat", "state x", "next", axis=0)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (loop("n _ x", GROW, "still next next", "z y"), r"float32\[4, 6\] at first and float32\[6, 6\] in iteration 1"),
        (loop("n _ x", [KEEP_GOING, node("Gather", "x i", "next")], "still next"), "iteration 2: Gather.*out of range"),
        (loop("n _ x x", GROW, "still next"), "its body has 3 inputs, but is given 4"),
        (loop("n _ x", GROW, "still"), "its body has 1 outputs, but needs at least 2"),
        (loop("n _ x", [node("Less", "x x", "less")], "less state"), r"the condition is bool\[2, 6\], not one bool"),
        (loop("x _ x", GROW, "still next"), "the trip count"),
        (loop("n _ x", [KEEP_GOING, node("SequenceEmpty", "", "s")], "still s"), "a sequence in some runs"),
        (node("Loop", "n _ x"), "'body' is required"),
        (node("Scan", "x x w", body=SUMS, num_scan_inputs=2), r"the lengths \[2, 6\]"),
        (node("Scan", "x x x", body=SUMS, num_scan_inputs=4), "num_scan_inputs is 4"),
        (node("Scan", "x x x", body=SUMS, num_scan_inputs=2, scan_input_axes=[0]), "must have 2 entries"),
        (node("Scan", "x x n", body=SUMS, num_scan_inputs=2), "axis 0 is out of range"),
    ],
)
def test_errors_name_the_cause(source, message):
    with pytest.raises(tw.Error, match=f"{source.op_type} .*{message}"):
        run([source], {"x": X, "n": TRIPS}, {"w": W})


def test_an_unknown_op_in_a_body_is_refused_at_load():
    with pytest.raises(tw.UnsupportedError, match="not supported: Mystery"):
        load([loop("n _ x", [KEEP_GOING, node("Mystery", "state", "next")], "still next")], {"x": X, "n": TRIPS})
