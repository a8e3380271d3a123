"""The backward kinds through the graph API, against torch's autograd in float64."""

import numpy as np
import pytest

from tests.graph.building import assert_close, f32, graph_of, normal, one_op, run_graph
from tilewright import InvalidArgumentError
from tilewright.graph import LogicalTensor, Op, Tensor

torch = pytest.importorskip("torch")
functional = torch.nn.functional

WINDOW = {"kernel": [3, 3], "strides": [2, 2], "pads_begin": [1, 1], "pads_end": [1, 1]}


def leaves(*arrays):
    return [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]


def results(kind, arrays, outputs=1, **attributes):
    inputs = [f32(id, x.shape) for id, x in enumerate(arrays)]
    op = Op(0, kind, inputs, [f32(10 + number) for number in range(outputs)], **attributes)
    values, _ = run_graph(graph_of(op), dict(enumerate(arrays)))
    return [values[10 + number] for number in range(outputs)]


@pytest.mark.parametrize("policy", ["fusion", "debug"])
def test_a_training_step_of_a_batch_norm_an_activation_and_two_pools(policy):
    arrays = [normal(3, 9, 11, 5), normal(5), normal(5) ** 2, normal(5, seed=1), normal(5, seed=2), normal(3, 3, 3, 5)]
    x, old_mean, old_variance, scale, shift, dy = (f32(id, each.shape) for id, each in enumerate(arrays))
    normed, new_mean, new_variance, mean, variance, active, dpooled, dactive, dnormed, dx, dscale, dshift = (
        f32(id, layout_type="any") for id in range(6, 18)
    )
    steps = [
        (
            "BatchNormForwardTraining",
            [x, old_mean, old_variance, scale, shift],
            [normed, new_mean, new_variance, mean, variance],
            {"epsilon": 1e-5, "momentum": 0.9},
        ),
        ("ReLU", [normed], [active], {}),
        ("AvgPoolBackward", [dy], [dpooled], WINDOW | {"exclude_pad": False, "src_shape": [3, 5, 6, 5]}),
        ("MaxPoolBackward", [active, dpooled], [dactive], WINDOW),
        ("ReLUBackward", [active, dactive], [dnormed], {}),
        ("BatchNormTrainingBackward", [x, dnormed, mean, variance, scale], [dx, dscale, dshift], {"epsilon": 1e-5}),
    ]
    graph = graph_of(*(Op(id, *step[:3], **step[3]) for id, step in enumerate(steps)))
    values, _ = run_graph(graph, dict(enumerate(arrays)), policy)

    given = leaves(arrays[0], *arrays[3:5])
    y = functional.batch_norm(given[0].permute(0, 3, 1, 2), None, None, *given[1:], training=True).relu()
    y = functional.avg_pool2d(functional.max_pool2d(y, 3, 2, 1), 3, 2, 1).permute(0, 2, 3, 1)
    for tensor, expected in zip((dx, dscale, dshift), torch.autograd.grad(y, given, torch.tensor(arrays[5]))):
        assert_close(values[tensor.id], expected.numpy())
    assert_close(values[new_variance.id], 0.9 * arrays[2] + 0.1 * arrays[0].var((0, 1, 2)))


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(("kind", "function"), [("SoftMax", torch.softmax), ("LogSoftmax", torch.log_softmax)])
def test_the_softmaxes(kind, function, axis):
    (x,) = leaves(normal(3, 19, 5))
    y = function(x, axis)
    dy = normal(3, 19, 5, seed=1)
    (dx,) = results(f"{kind}Backward", [dy, y.detach().float().numpy()], axis=axis)
    assert_close(dx, torch.autograd.grad(y, x, torch.tensor(dy))[0].numpy())


@pytest.mark.parametrize(("shape", "aligned"), [((4,), (4, 1)), ((1,), (1,)), ((3, 1, 5),) * 2, ((3, 4, 5),) * 2])
def test_prelu(shape, aligned):
    arrays = [normal(3, 4, 5), normal(*shape, seed=1), normal(3, 4, 5, seed=2)]
    x, slope, dy = leaves(*arrays)
    expected = torch.autograd.grad(torch.where(x > 0, x, x * slope.reshape(aligned)), (x, slope), dy)
    for found, wanted in zip(results("PReLUBackward", arrays, 2, data_format="NCX"), expected):
        assert_close(found, wanted.numpy())


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("kind", ["Convolution", "ConvTranspose"])
def test_both_gradients_of_a_grouped_convolution_with_a_stride(kind, is_channels_last):
    is_plain = kind == "Convolution"
    arrays = [normal(2, 4, 9, 11), normal(6, 2, 3, 3) if is_plain else normal(4, 3, 3, 3)]
    given = leaves(*arrays)
    y = (functional.conv2d if is_plain else functional.conv_transpose2d)(*given, stride=2, padding=1, groups=2)
    dy = normal(*y.shape)
    dx, dweights = (each.numpy() for each in torch.autograd.grad(y, given, torch.tensor(dy)))
    x, weights = arrays
    attributes = {"strides": [2, 2], "pads_begin": [1, 1], "pads_end": [1, 1], "groups": 2}
    if is_channels_last:
        x, dy, dx = (each.transpose(0, 2, 3, 1).copy() for each in (x, dy, dx))
        weights, dweights = (each.transpose(2, 3, 1, 0).copy() for each in (weights, dweights))
    else:
        attributes |= {"data_format": "NCX", "weights_format": "OIX" if is_plain else "IOX"}
    shape = {"dst_shape": x.shape} if is_plain else {}
    assert_close(*results(f"{kind}BackwardData", [dy, weights], **attributes, **shape), dx)
    assert_close(*results(f"{kind}BackwardWeights", [x, dy], **attributes, weights_shape=weights.shape), dweights)


def test_a_pools_shape_may_be_an_input():
    compiled = one_op(
        "AvgPoolBackward", [f32(0, (1, 2, 2, 1)), LogicalTensor(1, "s32", (4,))], **WINDOW, exclude_pad=True
    )
    for size in (3, 4):
        arrays = [np.ones((1, 2, 2, 1), np.float32), np.int32([1, size, size, 1])]
        (dx,) = compiled.execute([Tensor(compiled.query_logical_tensor(id), x) for id, x in enumerate(arrays)])
        assert dx.numpy().shape == (1, size, size, 1)
        assert dx.numpy().sum() == pytest.approx(4)


X = (2, 6, 6, 3)
WRONG = (2, 5, 6, 3)
WRONG_DY = [
    ("TanhBackward", [X, WRONG], {}),
    ("SoftMaxBackward", [WRONG, X], {}),
    ("PReLUBackward", [X, (3,), WRONG], {}),
    ("MaxPoolBackward", [X, WRONG], WINDOW),
    ("AvgPoolBackward", [WRONG], WINDOW | {"exclude_pad": True, "src_shape": X}),
    ("BatchNormTrainingBackward", [X, WRONG, (3,), (3,)], {"epsilon": 1e-5}),
    ("ConvolutionBackwardData", [WRONG, (1, 1, 3, 3)], {"dst_shape": X}),
    ("ConvolutionBackwardWeights", [X, WRONG], {"weights_shape": (1, 1, 3, 3)}),
    ("ConvTransposeBackwardWeights", [X, WRONG], {"weights_shape": (1, 1, 3, 3)}),
]


@pytest.mark.parametrize(("kind", "shapes", "attributes"), WRONG_DY, ids=[case[0] for case in WRONG_DY])
def test_a_wrong_dy_is_named(kind, shapes, attributes):
    with pytest.raises(
        InvalidArgumentError, match=rf"{kind}.*dy has shape \(2, 5, 6, 3\), but the forward op's result"
    ):
        one_op(kind, [f32(id, shape) for id, shape in enumerate(shapes)], **attributes)
    integers = [LogicalTensor(id, "s32" if shape == WRONG else "f32", shape) for id, shape in enumerate(shapes)]
    (partition,) = graph_of(Op(0, kind, integers, [f32(9)], **attributes)).get_partitions()
    assert not partition.is_supported and "int32" in partition.reason
