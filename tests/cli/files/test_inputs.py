"""Files and --shape find their way to the right inputs."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.samples import first_sample


def sample_inputs(ports, paths, shapes):
    return first_sample(ports, paths, shapes, ImageOptions())


def port(name, shape, dtype=np.float32):
    return SimpleNamespace(name=name, shape=shape, dtype=np.dtype(dtype))


PORTS = [port("rate", (), np.int64), port("image", ("n", 3, "h", "w")), port("mask", ("n", "h", "w"), np.uint8)]


@pytest.mark.parametrize("shape", ["2,3,4,5", "2x3x4x5", "image=2,3,4,5", "[2, 3, 4, 5]"])
def test_one_shape_settles_the_symbols_that_other_inputs_share(shape):
    feeds = sample_inputs(PORTS, [], [shape])
    assert [(name, array.shape, array.dtype) for name, array in feeds.items()] == [
        ("rate", (), np.int64),
        ("image", (2, 3, 4, 5), np.float32),
        ("mask", (2, 4, 5), np.uint8),
    ]


def test_an_open_batch_is_one_and_the_data_is_seeded():
    first, second = (sample_inputs([port("x", ("batch", 50))], [], [])["x"] for _ in range(2))
    assert first.shape == (1, 50)
    assert first.std() > 0.5
    np.testing.assert_array_equal(first, second)


def test_named_arrays_are_placed_first_and_other_files_fill_the_gaps():
    np.save("image.npy", np.full((1, 3, 2, 2), 7, np.float32))
    np.savez("named.npz", rate=np.int64(16000))
    feeds = sample_inputs(PORTS, [Path("image.npy"), Path("named.npz")], [])
    assert feeds["rate"] == 16000
    assert (feeds["image"] == 7).all()
    assert feeds["mask"].shape == (1, 2, 2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], r"'image' has the shape \[n, 3, h, w\].*--shape image=1,3,224,224"),
        (["picture=1,3,4,5"], "no input 'picture'.*'rate', 'image', 'mask'"),
        (["image=1,3,4,5", "image=1,3,4,5"], "'image' is given twice"),
        (["1,3,-4,5"], "'1,3,-4,5'.*whole numbers"),
        (["1,3,4,5", "1,4,5", "", "1"], "has a shape already"),
        (["1,3,99999999999,99999999999"], "Cannot make the input 'image'"),
    ],
)
def test_a_bad_shape_is_refused(shapes, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        sample_inputs(PORTS, [], shapes)


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
@pytest.mark.parametrize("length", [0, 20, 200])
def test_a_truncated_array_file_is_refused_by_name(name, length):
    (np.save if name.endswith("npy") else np.savez)(name, np.zeros(100))
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    with pytest.raises(tw.InvalidArgumentError, match=f"^{name}: it is not a readable"):
        sample_inputs(PORTS, [Path(name)], [])


def test_pickled_objects_are_not_loaded():
    np.save("objects.npy", np.array([{}], object))
    with pytest.raises(tw.InvalidArgumentError, match="objects.npy.*Object arrays"):
        sample_inputs(PORTS, [Path("objects.npy")], [])
