"""`tw.im2col` and `tw.col2im`."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.reference import assert_close, random

# Shape, kernel, stride, (begin, end) padding and dilation.
CASES = [
    ((2, 3, 37), (4,), (1,), [(0, 0)], (1,)),
    ((1, 2, 37), (3,), (4,), [(5, 2)], (3,)),
    ((2, 3, 9, 21), (3, 3), (1, 1), [(1, 1), (1, 1)], (1, 1)),
    ((2, 3, 11, 20), (3, 2), (2, 3), [(0, 4), (2, 1)], (2, 1)),
    ((1, 2, 8, 12), (4, 4), (4, 4), [(0, 0), (0, 0)], (1, 1)),
    ((1, 2, 3, 3), (3, 1), (50, 50), [(0, 0), (0, 0)], (1, 1)),
    ((2, 2, 9, 50), (2, 7), (3, 6), [(1, 0), (8, 9)], (1, 1)),
    ((1, 1, 5, 6), (1, 1), (1, 1), [(0, 0), (0, 0)], (1, 1)),
    ((2, 2, 5, 6, 7), (2, 3, 2), (1, 2, 1), [(1, 0), (0, 0), (2, 2)], (2, 1, 3)),
]


def sources(shape, kernel, stride, padding, dilation):
    """For each element of the columns, its flat index in the image, or -1 in the padding."""
    padded = np.pad(np.arange(np.prod(shape)).reshape(shape), [(0, 0), (0, 0), *padding], constant_values=-1)
    rows = []
    for tap in np.ndindex(kernel):
        axes = zip(tap, kernel, padded.shape[2:], stride, dilation)
        seen = padded[(..., *(slice(t * gap, size - (n - 1 - t) * gap, step) for t, n, size, step, gap in axes))]
        rows.append(seen.reshape(*shape[:2], -1))
    return np.stack(rows, 2).reshape(shape[0], shape[1] * len(rows), -1)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_both_match_the_reference(target, case):
    shape, kernel, stride, padding, dilation = case
    index, x, options = sources(*case), random(*shape), {"stride": stride, "padding": padding, "dilation": dilation}
    np.testing.assert_array_equal(tw.im2col(x, kernel, **options), np.append(x, 0)[index])
    columns = random(*index.shape)
    expected = np.bincount(index.ravel() + 1, columns.ravel(), x.size + 1)[1:].reshape(shape)
    assert_close(tw.col2im(columns, shape[2:], kernel, **options), expected, 1e-6)


def test_both_match_torch():
    torch = pytest.importorskip("torch")
    x, options = random(2, 3, 13, 13), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    columns = torch.nn.functional.unfold(torch.from_numpy(x), 3, **options)
    np.testing.assert_array_equal(tw.im2col(x, 3, **options), columns.numpy())
    assert_close(tw.col2im(columns, 13, 3, **options), torch.nn.functional.fold(columns, 13, 3, **options), 1e-6)


@pytest.mark.parametrize(("name", "pads"), [("same", (1, 2)), ("same_lower", (2, 1)), ("valid", (0, 0))])
def test_padding_by_name(name, pads):
    x = random(1, 2, 9)
    np.testing.assert_array_equal(tw.im2col(x, 4, padding=name), tw.im2col(x, 4, padding=[pads]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_type_is_kept(dtype, stride):
    x, options = np.round(4 * random(1, 2, 6, 19)), {"padding": 1, "stride": stride}
    expected = tw.im2col(x, 3, **options)
    columns = tw.im2col(x.astype(dtype), 3, **options)
    image = tw.col2im(columns, (6, 19), 3, **options)
    assert columns.dtype == image.dtype == dtype
    np.testing.assert_array_equal(columns.astype(np.float32), expected)
    np.testing.assert_array_equal(image.astype(np.float32), tw.col2im(expected, (6, 19), 3, **options))


@pytest.mark.parametrize(
    "rearrange", [np.asfortranarray, lambda x: x[:, ::-1, ::-1], lambda x: np.broadcast_to(x[..., :1], x.shape)]
)
def test_any_strides(rearrange):
    x, columns = rearrange(random(2, 3, 6, 7)), rearrange(random(2, 27, 20))
    np.testing.assert_array_equal(tw.im2col(x, 3), tw.im2col(x.copy(), 3))
    np.testing.assert_array_equal(tw.col2im(columns, (6, 7), 3), tw.col2im(columns.copy(), (6, 7), 3))


@pytest.mark.parametrize("order", "CF")
def test_out_is_overwritten_and_returned(order):
    x = random(2, 3, 6, 7)
    columns, image = (np.full(shape, np.nan, np.float32, order) for shape in [(2, 27, 20), x.shape])
    assert tw.im2col(x, 3, out=columns) is columns
    assert tw.col2im(columns, (6, 7), 3, out=image) is image
    np.testing.assert_array_equal(columns, tw.im2col(x, 3))
    np.testing.assert_array_equal(image, tw.col2im(columns, (6, 7), 3))


def test_out_may_overlap_the_input():
    memory = random(2 * 27 * 20)
    x, columns = memory[: 2 * 3 * 6 * 7].reshape(2, 3, 6, 7), memory.reshape(2, 27, 20)
    expected = tw.im2col(x, 3)
    np.testing.assert_array_equal(tw.im2col(x, 3, out=columns), expected)
    np.testing.assert_array_equal(tw.col2im(columns, (6, 7), 3, out=x), tw.col2im(expected, (6, 7), 3))


def test_empty_arrays():
    assert tw.im2col(random(0, 3, 6, 7), 3).shape == (0, 27, 20)
    assert tw.col2im(random(0, 27, 20), (6, 7), 3).shape == (0, 3, 6, 7)
    np.testing.assert_array_equal(tw.im2col(random(1, 1, 0), 2, padding=2), np.zeros((1, 2, 3)))


IMAGE, COLUMNS = random(1, 2, 5, 5), random(1, 18, 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.im2col(IMAGE[0, 0], 3), "1 to 3 spatial axes"),
        (lambda: tw.im2col(IMAGE.astype(int), 3), "dtype int"),
        (lambda: tw.im2col(IMAGE, 0), "kernel_size is 0"),
        (lambda: tw.im2col(IMAGE, (3, 3, 3)), "2 spatial axes"),
        (lambda: tw.im2col(IMAGE, 6), "does not fit"),
        (lambda: tw.im2col(IMAGE, 3, stride=0), "stride is 0"),
        (lambda: tw.im2col(IMAGE, 3, out=[]), "out is a list"),
        (lambda: tw.im2col(IMAGE, 3, out=IMAGE), r"float32 of \(1, 18, 9\)"),
        (lambda: tw.im2col(IMAGE, 3, out=COLUMNS.astype(float)), "out is float64"),
        (lambda: tw.im2col(IMAGE, 3, out=np.broadcast_to(COLUMNS, COLUMNS.shape)), "read-only"),
        (lambda: tw.col2im(IMAGE, 5, 3), "columns has shape"),
        (lambda: tw.col2im(COLUMNS, (5, 5, 5, 5), 3), "4 spatial axes"),
        (lambda: tw.col2im(COLUMNS, 5, 4), "18 rows"),
        (lambda: tw.col2im(COLUMNS, 6, 3), "9 positions"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        call()
