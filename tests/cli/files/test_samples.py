"""Every command finds its samples, and prepares its images, in the same way."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tilewright as tw
from tests.models import node
from tilewright.cli.files.images import Fit, ImageOptions, load_image


@pytest.fixture
def photos():
    Path("photos/inner").mkdir(parents=True)
    Path("photos/a.png").write_text("not a photo")
    for name in ("b.png", "inner/c.png"):
        Image.new("RGB", (9, 6), "red").save(f"photos/{name}")
    return "photos"


@pytest.mark.parametrize("arguments", [["bench", "--seconds", "0"], ["explain"], ["warm"], ["compile"]])
def test_a_command_takes_a_folder_and_the_image_options(command, colour_model, photos, arguments):
    status, stdout, stderr = command(*arguments, colour_model, photos, "--size", "4x8", "--fit", "letterbox", "--bgr")
    assert status == 0 and stdout.count("[1, 3, 4, 8]") == 1
    assert "a.png: it is not a .npy file" in stderr


@pytest.mark.parametrize("name", ["bench", "explain", "warm", "compile", "export"])
@pytest.mark.parametrize("shape", ["1 3 8 8", "1, 3, 8, 8"])
def test_a_shape_with_spaces_is_explained(refusal, colour_model, name, shape):
    assert "commas and no spaces" in refusal(name, colour_model, "--shape", *shape.split())


def test_run_goes_on_after_an_unreadable_file(command, colour_model, photos):
    for inputs in ([photos], ["photos/a.png", "photos/b.png", "photos/inner/c.png"]):
        status, stdout, stderr = command("run", colour_model, *inputs)
        assert status == 1 and stdout.count("scores") == 2 and "a.png" in stderr


def test_a_letterbox_holds_the_whole_image_between_grey_bars():
    Image.new("RGB", (20, 10), "red").save("wide.png")
    x = load_image(Path("wide.png"), (1, 3, 8, 8), np.dtype(np.uint8), ImageOptions(fit=Fit.LETTERBOX))
    expected = np.full((1, 3, 8, 8), 114, np.uint8)
    expected[0, :, 2:6] = np.array([255, 0, 0])[:, None, None]
    np.testing.assert_array_equal(x, expected, strict=True)


@pytest.mark.filterwarnings("error")
def test_a_compiled_file_of_one_shape_needs_no_shape(command, colour_model, photos):
    tw.load(colour_model).save("model.tw", {"image": (1, 3, 5, 7)})
    for arguments in (["bench", "--seconds", "0", "--exact"], ["warm"]):
        with pytest.warns(UserWarning, match="planned again") if "--exact" in arguments else nullcontext():
            status, stdout, _ = command(*arguments, "model.tw")
        assert status == 0 and "[1, 3, 5, 7]" in stdout
    assert command("run", "model.tw", "photos/b.png").status == 0


@pytest.mark.filterwarnings("error")
def test_a_folder_job_resizes_to_the_shape_of_a_compiled_file(command, refusal, write_model, photos):
    model = tw.load(write_model([node("Relu", "x")], {"x": [1, 3, "height", "width"]}, ["y"]))
    model.save("small.tw", {"x": (1, 3, 5, 7)})
    model.save("large.tw", {"x": (1, 3, 6, 7)})
    command("run", "small.tw", photos, "-o", "out")
    assert np.load("out/b.png.npz")["y"].shape == (1, 3, 5, 7)
    assert "2 already done" in command("run", "small.tw", photos, "-o", "out").stdout
    assert "differs in its compiled shapes" in refusal("run", "large.tw", photos, "-o", "out")
