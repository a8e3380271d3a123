"""Compares a compiled model with eager mode, and says what ran where."""

import pytest

torch = pytest.importorskip("torch")


def compiled(model, **keywords):
    return torch.compile(model, backend="tilewright", **keywords)


def assert_same(actual, expected, tolerance=1e-4):
    """The same shapes, types and strides, and values within the promise for a whole model."""
    leaves = torch.utils._pytree.tree_leaves
    for number, (ours, theirs) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride()), number
        scale = theirs.detach().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        limit = tolerance * scale if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=limit, equal_nan=True, msg=f"{number}: {{}}".format)


def steps(model, *inputs, **keywords):
    from tilewright.torch import explain

    return explain(model, *inputs, **keywords).steps


def left_to_pytorch(model, *inputs):
    return [step.ops[0] for step in steps(model, *inputs) if step.algorithm == "pytorch"]


def our_convolutions(model, *inputs):
    return sum(op in ("Convolution", "ConvTranspose") for step in steps(model, *inputs) for op in step.ops)


def small_network(seed=0):
    from zoo.torch_models import conv_norm, seeded

    return seeded(torch.nn.Sequential(conv_norm(8, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 8, 1)), seed)
