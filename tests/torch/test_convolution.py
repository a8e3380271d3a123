"""`tilewright.torch.conv` is torch's convolution, with its derivatives."""

import pytest

import tilewright as tw
from tests.torch.checks import assert_same, torch

conv = pytest.importorskip("tilewright.torch").conv


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.enable_grad()
def test_the_result_and_the_gradients_are_torchs(layout):
    x, weight, bias = tensors((2, 8, 12, 12), (8, 8, 3, 3), (8,))
    x, weight = (each.contiguous(memory_format=layout) for each in (x, weight))
    results = (
        conv(x, weight, bias, padding=1, activation="silu"),
        torch.nn.functional.silu(torch.conv2d(x, weight, bias, padding=1)),
    )
    assert_same(*((y, torch.autograd.grad(y.sum(), (x, weight, bias))) for y in results))
    with torch.no_grad():
        assert_same(conv(x, weight, bias, padding=1, activation="silu"), results[1])


@torch.enable_grad()
def test_first_and_second_derivatives():
    def layer(*given):
        return conv(*given, stride=2, padding=1, padding_mode="reflect", groups=2)

    given = tensors((2, 4, 6), (6, 2, 3), (6,), dtype=torch.float64)
    assert torch.autograd.gradcheck(layer, given, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, given, fast_mode=True)


@torch.enable_grad()
def test_only_the_gradients_that_are_needed_in_bfloat16():
    x, weight = tensors((2, 8, 12, 12), (8, 8, 3, 3), dtype=torch.bfloat16)
    y = conv(x.detach(), weight, padding=1)
    y.sum().backward()
    (expected,) = torch.autograd.grad(torch.conv2d(x.float(), weight.float(), padding=1).sum(), weight)
    assert y.dtype == torch.bfloat16 and x.grad is None
    assert_same(weight.grad, expected, 2**-7)


@torch.enable_grad()
def test_a_forced_algorithm_need_not_apply_to_the_gradients():
    given = tensors((2, 8, 12, 12), (8, 8, 3, 3))
    assert_same(*(torch.autograd.grad(y.sum(), given) for y in (conv(*given, algorithm="fft"), torch.conv2d(*given))))


@torch.enable_grad()
def test_batched_gradients_are_refused_by_name():
    x, weight = tensors((2, 8, 12, 12), (8, 8, 3, 3))
    with pytest.raises(tw.UnsupportedError, match="batched gradients"):
        torch.autograd.functional.jacobian(lambda x: conv(x, weight).sum((1, 2, 3)), x, vectorize=True)


def test_bad_arguments_are_named():
    x, weight = torch.randn(1, 8, 6, 6), torch.randn(8, 8, 3, 3)
    for given, message in [
        ((x.numpy(), weight), "x is a ndarray, but must be a torch.Tensor"),
        ((x, weight.double()), "weight is torch.float64, but x is torch.float32"),
        ((x.to("meta"), weight), "must be dense on the CPU"),
        ((x[:, :5], weight), "the input has 5 channels"),
    ]:
        with pytest.raises(tw.InvalidArgumentError, match=message):
            conv(*given)
