"""Inputs may have any strides, be read-only or be empty, and are never changed. Outputs are fresh."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.reference import assert_close, conv, random


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def with_gaps(x):
    """A view with NaN all around it."""
    return np.pad(x, 1, constant_values=np.nan)[(slice(1, -1),) * x.ndim]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "second axis reversed": lambda x: np.flip(x, min(1, x.ndim - 1)),
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "gaps": with_gaps,
    "broadcast": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "broadcast rows": lambda x: np.broadcast_to(x[:1, :1, :1] if x.ndim > 1 else x, x.shape),
    "second axis last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 1 else x,
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
}
CALLS = {
    "direct": (tw.conv, [(29, 19, 3, 3), (29,)], {"algorithm": "direct", "padding": 1}),
    "im2col": (tw.conv, [(29, 19, 3, 3), (29,)], {"algorithm": "im2col", "padding": 1}),
    "winograd": (tw.conv, [(29, 19, 3, 3), (29,)], {"algorithm": "winograd4", "padding": 1}),
    "pointwise": (tw.conv, [(29, 19, 1, 1), (29,)], {"algorithm": "pointwise"}),
    "depthwise": (tw.conv, [(19, 1, 3, 3), (19,)], {"algorithm": "depthwise", "groups": 19, "padding": 1}),
    "transposed": (tw.conv_transpose, [(19, 29, 3, 3), (29,)], {"stride": 2}),
    "separable": (tw.separable_conv, [(19, 1, 3, 3), (29, 19, 1, 1), (29,)], {"padding": 1}),
}


@pytest.mark.parametrize("data_format", ["NCX", "NXC"])
@pytest.mark.parametrize("call", CALLS)
def test_any_layout_gives_the_bits_of_a_contiguous_copy(call, data_format):
    function, shapes, options = CALLS[call]
    for name, layout in LAYOUTS.items():
        arrays = [layout(random(*shape)) for shape in ((2, 19, 19, 19), *shapes)]
        copies = [np.array(array, np.float32, order="C") for array in arrays]
        result = function(*arrays, data_format=data_format, **options)
        assert all(np.array_equal(array, copy) for array, copy in zip(arrays, copies)), name
        assert np.array_equal(result, function(*copies, data_format=data_format, **options)), name


@pytest.mark.parametrize("call", CALLS)
def test_an_empty_batch_leaves_the_next_call_unharmed(call):
    function, shapes, options = CALLS[call]
    x, parameters = random(2, 19, 19, 19), [random(*shape) for shape in shapes]
    expected = function(x, *parameters, **options)
    for batch in (0, 2, 0, 2):
        np.testing.assert_array_equal(function(x[:batch], *parameters, **options), expected[:batch], strict=True)


@pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col"])
@pytest.mark.parametrize(
    ("x", "weight"), [((2, 0, 5, 5), (3, 0, 3, 3)), ((2, 4, 5, 5), (0, 4, 3, 3)), ((2, 4, 0, 5), (3, 4, 3, 3))]
)
def test_other_empty_axes(algorithm, x, weight):
    arrays = random(*x), random(*weight), random(weight[0])
    assert_close(tw.conv(*arrays, padding=2, algorithm=algorithm), conv(*arrays, padding=2))


def test_a_result_is_fresh_and_writable():
    x, layer = read_only(random(1, 1, 9)), tw.Conv(np.ones((1, 1, 1), np.float32))
    first = layer(x)
    first += 1
    np.testing.assert_array_equal(layer(x), x)
    np.testing.assert_array_equal(first, x + 1)


def test_a_result_is_channels_last_only_if_the_input_is():
    x, layer = random(2, 19, 9, 10), tw.Conv(random(29, 19, 3, 3))
    assert layer(x).flags.c_contiguous and layer(np.asfortranarray(x)).flags.c_contiguous
    assert np.moveaxis(layer(LAYOUTS["second axis last"](x)), 1, -1).flags.c_contiguous


def test_a_layer_copies_its_weights_and_a_function_reads_them_anew():
    x, weight, bias = random(2, 19, 9, 10), random(29, 19, 3, 3), random(29)
    layer, expected = tw.Conv(weight, bias), conv(x, weight, bias)
    assert_close(tw.conv(x, weight, bias), expected)
    weight *= -1
    bias *= -1
    assert_close(layer(x), expected)
    assert_close(tw.conv(x, weight, bias), -expected)


def test_one_layer_serves_several_threads_and_sizes_at_once():
    weight, inputs = random(29, 19, 3, 3), [random(1, 19, 20 + n % 3, 24, seed=n) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(tw.Conv(weight), inputs)):
            assert_close(result, conv(x, weight))


def test_torch_tensors_come_through_dlpack():
    torch = pytest.importorskip("torch")
    x, weight = random(2, 19, 9, 10), random(29, 19, 3, 3)
    tensors = (torch.from_numpy(array).contiguous(memory_format=torch.channels_last) for array in (x, weight))
    assert_close(tw.conv(*tensors), conv(x, weight))
