import numpy as np
import pytest

import tilewright as tw
from tests import models
from tests.convolution.cases import GENERAL, activate, conv_transpose
from tests.reference import assert_close, random
from tilewright.convolution.transposed import ByLines, FoldedProduct
from tilewright.layers.stack import shared_stack


def check(algorithm, taps, groups=1, channels=19, out_channels=29, **window):
    x, weight = random(3, groups * channels, 12, 13), random(groups * channels, out_channels, *taps)
    bias = random(groups * out_channels)
    options = {"stride": (2, 2), "dilation": (1, 1), "padding": [(0, 0)] * 2, "output_padding": (0, 0), **window}
    expected = conv_transpose(x, weight, groups=groups, **options) + bias[:, None, None]
    assert_close(tw.conv_transpose(x, weight, bias, groups=groups, algorithm=algorithm, **options), expected)


@pytest.mark.parametrize("algorithm", GENERAL)
def test_phases_with_unequal_taps_and_with_none(target, algorithm):
    check(algorithm, (3, 3), padding=[(1, 1), (0, 2)], output_padding=(1, 0))
    check(algorithm, (2, 1), stride=(3, 4), output_padding=(2, 3))
    check(algorithm, (3, 4), groups=2, stride=(4, 3), dilation=(2, 2), padding=[(5, 0), (1, 6)])


def test_the_other_algorithms_write_phases_too():
    check("pointwise", (2, 2))
    check("depthwise", (4, 4), groups=19, channels=1, out_channels=1, padding=[(1, 1)] * 2)
    check("winograd4", (6, 6), padding=[(2, 2)] * 2, output_padding=(1, 0))


def test_a_depthwise_layer_makes_its_phases_in_one_pass(target, plans):
    depthwise = {"channels": 1, "out_channels": 1}
    check("auto", (3, 3), groups=67, padding=[(1, 1), (0, 2)], output_padding=(1, 0), **depthwise)
    check("auto", (2, 5), groups=67, stride=(4, 3), dilation=(2, 2), padding=[(5, 0), (1, 6)], **depthwise)
    assert all(plan.template.steps[1].reason == "one pass makes every phase" for plan in plans)


def test_it_agrees_with_torch():
    torch = pytest.importorskip("torch")
    arrays = random(2, 6, 5, 7), random(6, 4, 3, 2), random(8)
    options = {"stride": (3, 2), "padding": (2, 1), "output_padding": (2, 1), "dilation": (2, 3), "groups": 2}
    expected = torch.conv_transpose2d(*(torch.from_numpy(array).double() for array in arrays), **options).numpy()
    assert_close(tw.conv_transpose(*arrays, activation="leaky_relu", **options), activate("leaky_relu", expected))


@pytest.mark.parametrize(
    ("padding", "expected"), [("same", [1, 10, 102, 20, 203, 30]), ("same_lower", [10, 102, 20, 203, 30, 300])]
)
def test_same_padding_crops_the_right_end(padding, expected):
    x, weight = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10, 100]]])
    assert tw.conv_transpose(x, weight, stride=2, padding=padding).tolist() == [[expected]]


def test_no_inserted_zero_is_multiplied():
    # Zero times an infinite weight would be NaN.
    result = tw.conv_transpose(np.float32([[[1, 2]]]), np.float32([[[np.inf, 5]]]), stride=3)
    assert result.tolist() == [[[np.inf, 5, 0, np.inf, 10]]]


def test_a_refusal_says_that_it_is_about_a_phase():
    with pytest.raises(tw.UnsupportedError, match=r"one phase of the stride \(2, 2\).*'winograd' does not apply"):
        tw.conv_transpose(random(1, 4, 6, 6), random(4, 8, 3, 3), stride=2, algorithm="winograd")


@pytest.mark.parametrize(("taps", "out_channels"), [((3,), 1), ((2, 2), 1), ((2, 3), 2), ((2, 1, 2), 2)])
def test_blocks_of_few_channels_are_made_by_one_product(target, taps, out_channels):
    x, weight = random(2, 5, *(7, 9, 3)[: len(taps)]), random(5, out_channels, *taps)
    results = [
        tw.conv_transpose(x, weight, random(out_channels), stride=taps, activation="sigmoid", algorithm=algorithm)
        for algorithm in ("auto", "direct")
    ]
    assert_close(*results)


@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((2, 40, 3, 5), (40, 19, 4, 3), {"stride": (2, 3), "padding": [(1, 0), (2, 1)], "output_padding": (1, 2)}),
        ((1, 64, 50), (64, 1, 64), {"stride": (16,), "padding": [(24, 24)], "output_padding": (0,)}),
        (
            (1, 70, 2, 1, 3),
            (70, 17, 2, 2, 3),
            {"stride": (1, 1, 1), "padding": [(0, 1)] * 3, "output_padding": (0,) * 3},
        ),
    ],
    ids=["cropped", "long stride", "no stride"],
)
def test_one_product_makes_blocks_that_overlap(monkeypatch, plans, shape, weight_shape, options):
    monkeypatch.setattr(FoldedProduct, "cycles", lambda self: 0)
    shared_stack.cache_clear()
    x = random(*shape)
    weight = random(*weight_shape)
    bias = random(weight_shape[1])
    options = {**options, "groups": 1, "dilation": (1,) * (x.ndim - 3) + (2,)}
    expected = conv_transpose(x, weight, **options) + bias.reshape(-1, *[1] * (x.ndim - 2))
    assert_close(tw.conv_transpose(x, weight, bias, activation="relu", **options), np.maximum(expected, 0))
    assert any("col2im" in step.kernels for step in plans[-1].template.steps)
    shared_stack.cache_clear()


@pytest.fixture
def by_lines(monkeypatch):
    monkeypatch.setattr(ByLines, "cycles", lambda self: 0)


def is_by_lines(model, *inputs):
    return any("a line of phases" in step.reason for step in model.explain(*inputs).steps)


@pytest.mark.parametrize(("taps", "out_channels"), [((3,), 5), ((2, 2), 12), ((2, 1, 3), 7)])
def test_one_product_makes_a_line_of_each_block(target, by_lines, taps, out_channels):
    inputs = {"x": random(2, 5, *(7, 9, 3)[: len(taps)])}
    constants = {"w": random(5, out_channels, *taps), "b": random(out_channels)}
    nodes = [models.node("ConvTranspose", "x w b", "a", strides=taps), models.node("Relu", "a")]
    assert is_by_lines(models.check(nodes, inputs, constants), inputs["x"])


@pytest.mark.parametrize("shape", [(2, 6, 8, 10), (2, 6, 1, 1), (2, 1, 8, 10), (10,), (8, 1), (6, 1, 10), ()])
def test_lines_of_blocks_take_any_operand_and_given_weights(by_lines, shape):
    inputs = {"x": random(2, 5, 4, 5), "w": random(5, 6, 2, 2), "z": np.asarray(random(1, *shape)[0])}
    nodes = [
        models.node("Relu", "z", "r"),
        models.node("ConvTranspose", "x w", "a", strides=[2, 2]),
        models.node("Add", "a r"),
    ]
    assert is_by_lines(models.check(nodes, inputs, fixed=True), *inputs.values())


def test_blocks_that_go_into_a_concat_are_right(by_lines):
    nodes = [
        models.node("ConvTranspose", "x w", "a", strides=[2, 2]),
        models.node("ConvTranspose", "x v", "b", strides=[2, 2]),
        models.node("Concat", "b a", axis=1),
    ]
    models.check(nodes, {"x": random(1, 5, 4, 5)}, {"w": random(5, 6, 2, 2), "v": random(5, 1, 2, 2)})


def test_a_file_holds_the_weights_for_lines_of_blocks(by_lines, tmp_path):
    x = random(1, 5, 4, 5)
    model = models.check([models.node("ConvTranspose", "x w", strides=[2, 2])], {"x": x}, {"w": random(5, 6, 2, 2)})
    model.save(tmp_path / "lines.tw", {"x": x.shape}, targets=["baseline"])
    assert_close(tw.load(tmp_path / "lines.tw", jit=False)(x), model(x))
