"""Each rule equals eager mode, and what a rule cannot take stays in PyTorch."""

import pytest

from tests.torch.checks import assert_same, compiled, left_to_pytorch, torch

F = torch.nn.functional
LAYER_TOLERANCE = 2e-5


def activations(x, w):
    plain = [F.relu6, F.silu, F.mish, F.elu, F.selu, F.softplus, F.hardtanh, torch.erf, torch.sin, torch.cos, torch.exp]
    return [f(x) for f in plain] + [F.gelu(x, approximate="tanh"), F.prelu(x, w[:, 0, 0, 0]), F.softplus(x, 2)]


def arithmetic(x, w):
    sums = [torch.add(x, x[:1], alpha=2), 1 - x, torch.sub(x, 3, alpha=0.5), -x / 3, 2 / x, torch.maximum(x, x[0])]
    return *sums, x**2, x.abs() ** 1.5, x.rsqrt(), x.log(), x.clamp(min=0.1), x.clamp(max=0), x.clamp(1, -1)


def reductions(x, w):
    sums = [x.abs().mean(), x.mean((2, 3)), x.sum(1, keepdim=True), x.amax((0, -1)), x.amin(1), x.max(1, True)[0]]
    return (
        *sums,
        x.softmax(1),
        x.log_softmax(-1),
        x[0] @ x[1].mT,
        F.linear(x, x[0, 0]),
        F.linear(x, x[0, 0], x[0, 0, :, 0]),
    )


def convolutions(x, w):
    grouped = F.conv2d(x, w[:, :2], w[:, 0, 0, 0], (2, 1), (0, 2), (1, 2), 2)
    return grouped, F.conv_transpose2d(x, w, None, 2, 1, 1), F.conv2d(x, w[..., :2], padding="same")


def pools(x, w):
    means = [F.avg_pool2d(x, 3, 2, 1, ceil, padded) for ceil in (False, True) for padded in (False, True)]
    largest = [F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 3, 1, 1, 2), F.adaptive_max_pool2d(x, 1)]
    return *means, *largest, F.adaptive_avg_pool2d(x, (3, 5))


def norms(x, w):
    scale, shift = w[0, :, 0, 0], w[1, :, 0, 0]
    own = [F.instance_norm(x), F.instance_norm(x, weight=scale, bias=shift), F.group_norm(x, 2)]
    return *own, F.layer_norm(x, (9, 10), bias=x[0, 0]), F.batch_norm(x, shift, scale.abs())


def movements(x, w):
    views = [x[:, 1:, ::2, -3:], x[:, -1], x.flatten(2), x.mT, x[:1].expand(3, -1, -1, -1), *x.split([1, 3], 1)]
    pads = [F.pad(x, (1, 2, 0, 3), mode) for mode in ("reflect", "replicate")] + [F.pad(x, (1, -2), value=3)]
    shuffles = [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :8, :], 2)]
    return *(view + 1 for view in views), *pads, *shuffles, x.repeat(2, 1, 2, 1, 1), torch.cat([x, x], -1), x.clone()


def interpolations(x, w):
    modes = [(mode, None) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
    sizes = [{"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}, {"size": (21, 1)}, {"size": (6, 82)}]
    sizes += [{"scale_factor": 1.7, "recompute_scale_factor": True}]
    modes += [("bilinear", True), ("bicubic", True)]
    others = [F.interpolate(x[0], 25, mode="linear"), F.interpolate(x[None], scale_factor=2, mode="trilinear")]
    return others + [
        F.interpolate(x, mode=mode, align_corners=align, **size) for mode, align in modes for size in sizes
    ]


FAMILIES = [activations, arithmetic, reductions, convolutions, pools, norms, movements, interpolations]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_equal_eager_mode(family):
    x, w, fast = torch.randn(2, 4, 9, 10), torch.randn(4, 4, 3, 3), compiled(family)
    assert_same(fast(x, w), family(x, w), LAYER_TOLERANCE)
    # A norm's result is a view, and PyTorch makes those that it hands back.
    assert set(left_to_pytorch(fast, x, w)) <= {"aten.view"}


def test_forms_that_we_lack_stay_in_pytorch():
    def forms(x):
        pooled = [F.avg_pool2d(x, 2, divisor_override=3), F.adaptive_avg_pool2d(x, 4), F.max_pool2d(x[0], 2)]
        others = [F.softplus(x, threshold=1), F.interpolate(x, 5, mode="bilinear", antialias=True), x[:0] + 1]
        others += [F.interpolate(x, scale_factor=scale) for scale in (1.05, 2.05)]
        return *pooled, *others, *F.max_pool2d(x, 2, return_indices=True), torch.div(x, 0.3, rounding_mode="floor")

    x = torch.randn(2, 4, 9, 10)
    assert_same(compiled(forms)(x), forms(x), 0)


def test_types_are_promoted_as_in_eager_mode():
    def mixed(x, counts):
        halves = x.bfloat16() * 3
        return x + counts, counts / 2, x * x.double(), halves + x, x * (x > 0), x.sum(1, dtype=torch.float64), x * 1j

    x, counts = torch.randn(3, 5), torch.arange(5)
    assert_same(compiled(mixed)(x, counts), mixed(x, counts))


def test_special_values_give_what_eager_mode_gives():
    def functions(x):
        powers = [x**exponent for exponent in (2.5, -2.5, 0.5, -0.5, 0.25, -0.75, 1.5, 3, -1, -2, 0, 1.7)]
        return [*powers, x.rsqrt(), x.log(), x.exp(), x.tanh(), x.sigmoid(), x.erf(), F.elu(x), F.softplus(x)]

    x = torch.tensor([-torch.inf, -1e30, -2, -1, -0.0, 0, 0.5, 1, 1e30, torch.inf, torch.nan])
    torch.testing.assert_close(compiled(functions)(x), functions(x), equal_nan=True)


def test_a_bound_of_nan_gives_nan():
    assert compiled(lambda x: x.clamp(torch.nan, 1))(torch.randn(5)).isnan().all()


def test_strides_that_tracing_foresees_wrongly():
    def layers(sequence, image, volume, mean):
        norms = [F.batch_norm(x, mean, mean.abs()).relu() for x in (sequence.mT, image.mT, image, volume)]
        pads = [F.pad(x, [1] * 6, mode) for x in (volume, volume.contiguous()) for mode in ("reflect", "replicate")]
        return *norms, *pads, F.interpolate(image, (1, 1), mode="bilinear")

    inputs = torch.randn(2, 5, 4), torch.randn(2, 5, 6, 4).movedim(-1, 1), torch.randn(2, 3, 5, 6, 4).movedim(-1, 1)
    mean = torch.randn(4)
    assert_same(compiled(layers)(*inputs, mean), layers(*inputs, mean), LAYER_TOLERANCE)
