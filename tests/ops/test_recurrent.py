"""LSTM, GRU and RNN against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, node, run, steps
from tests.reference import assert_close
from tilewright.ops import recurrent

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(kind, times=5, batch=3, size=19, direction="bidirectional", lengths=None, **attributes):
    """The arguments of `check` for a layer with every input."""
    rng, directions, gates = np.random.default_rng(0), 1 + (direction == "bidirectional"), GATES[kind] * size

    def draw(*shape, scale=1.0):
        return rng.standard_normal(shape, np.float32) * scale

    inputs = {"x": draw(times, batch, 7), "h": draw(directions, batch, size)}
    constants = {
        "w": draw(directions, gates, 7, scale=0.3),
        "r": draw(directions, gates, size, scale=0.7 * size**-0.5),
        "b": draw(directions, 2 * gates, scale=0.3),
    }
    names, outputs = "x w r b _ h", "y y_h"
    if lengths is not None:
        inputs["lengths"], names = np.array(lengths, np.int32), "x w r b lengths h"
    if kind == "LSTM":
        inputs["c"], constants["p"] = draw(directions, batch, size), draw(directions, 3 * size, scale=0.3)
        names, outputs = f"{names} c p", f"{outputs} y_c"
    return [node(kind, names, outputs, hidden_size=size, direction=direction, **attributes)], inputs, constants, outputs


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_sequences_of_unequal_lengths_on_every_target(kind, target):
    check(*layer(kind, batch=9, lengths=[5, 1, 3, 0, 2, 5, 4, 1, 2]), threads=2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"batch": 1, "size": 128, "direction": "forward"}),
        ("LSTM", {"direction": "reverse", "clip": 0.4, "input_forget": 1}),
        ("GRU", {"batch": 1, "linear_before_reset": 1, "clip": 0.8}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Softsign", "Sigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.7],
                "activation_beta": [0.4, 1.5],
            },
        ),
        ("RNN", {"lengths": [2, 5, 3]}),
        ("RNN", {"activations": ["LeakyRelu", "Elu"], "activation_alpha": [0.1, 0.5]}),
    ],
)
def test_attributes(kind, options):
    check(*layer(kind, **options))


def test_batch_first_is_the_same_layer_transposed():
    expected = run(*layer("LSTM"))
    nodes, inputs, constants, outputs = layer("LSTM", layout=1)
    y, *states = run(nodes, {name: x.swapaxes(0, 1).copy() for name, x in inputs.items()}, constants, outputs)
    for result, wanted in zip([y.transpose(1, 2, 0, 3), *(state.swapaxes(0, 1) for state in states)], expected):
        assert_close(result, wanted, 0)


def test_weights_may_be_inputs():
    nodes, inputs, constants, outputs = layer("LSTM")
    check(nodes, inputs | constants, {}, outputs)


def test_joining_the_directions_costs_nothing():
    nodes, inputs, constants, _ = layer("LSTM")
    nodes += [node("Transpose", "y", "a", perm=[0, 2, 1, 3]), node("Reshape", "a shape", "z"), node("Relu", "z", "out")]
    model = check(nodes, inputs, {"shape": np.array([0, 0, -1]), **constants}, "out")
    assert steps(model, *inputs.values(), reorders=True) == ["LSTM", "ReLU"]


@pytest.mark.parametrize("lengths", [None, [0, 0, 0]])
@pytest.mark.parametrize("kind", GATES)
def test_no_frames_leave_the_states_as_they_were(kind, lengths):
    nodes, inputs, constants, outputs = layer(kind, times=0, lengths=lengths)
    y, *states = run(nodes, inputs, constants, outputs)
    assert y.shape == (0, 2, 3, 19)
    for state, name in zip(states, "hc"):
        np.testing.assert_array_equal(state, inputs[name], strict=True)


def test_no_frames_and_no_initial_state_give_zeros():
    _, inputs, constants, _ = layer("GRU", times=0, direction="forward")
    hidden = run([node("GRU", "x w r", "y y_h")], {"x": inputs["x"]}, constants, "y_h")
    np.testing.assert_array_equal(hidden, np.zeros((1, 3, 19), np.float32), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 6, 1]}, "out of range"),
        ({"lengths": [1, -1, 1]}, "out of range"),
        ({"lengths": [1, 1]}, r"sequence_lens has shape \(2,\)"),
        ({"activations": ["Tanh", "Cosh"]}, "the activation 'Cosh'"),
        ({"activations": ["Tanh"]}, "needs 1 for each direction"),
        ({"clip": -1.0}, "must be positive"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(tw.InvalidArgumentError, match=f"RNN 'y'.*{message}"):
        run(*layer("RNN", **options))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_long_sequence_takes_several_calls_so_that_ctrl_c_is_seen(kind, monkeypatch):
    monkeypatch.setattr(recurrent, "_MOST_CALL_CYCLES", 4000)
    arguments = layer(kind, times=23, batch=9, lengths=[23, 1, 3, 0, 22, 5, 14, 1, 2])
    explanation = check(*arguments).explain(*arguments[1].values())
    assert sum(step.kernels.count(kind.lower()) for step in explanation.steps) >= 5
