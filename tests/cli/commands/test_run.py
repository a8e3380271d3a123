"""`tilewright run`, as a user calls it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

LEFT = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
RIGHT = np.full((2, 3), -10, np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path):
    np.save(tmp_path / "left.npy", LEFT)
    np.save(tmp_path / "right.npy", RIGHT)
    np.savez(tmp_path / "both.npz", right=RIGHT, left=LEFT)
    for colour in ("red", "blue"):
        Image.new("RGB", (12, 9), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")


@pytest.mark.parametrize("inputs", [["left.npy", "right.npy"], ["both.npz"]])
def test_outputs_are_written_by_name(command, pair_model, inputs):
    assert command("run", pair_model, *inputs, "-o", "out.npz") == (0, "", "")
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["sum"]
        np.testing.assert_array_equal(outputs["sum"], np.maximum(LEFT, 0) + RIGHT)


def test_a_sequence_is_written_as_its_items(command, write_model):
    model = write_model([helper.make_node("SplitToSequence", ["left"], ["rows"])], {"left": [2, 3]}, ["rows"])
    assert command("run", model, "left.npy", "-o", "out.npz") == (0, "", "")
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["rows[0]", "rows[1]"]
        np.testing.assert_array_equal(outputs["rows[1]"], LEFT[1:])


def test_with_no_option_the_outputs_are_summarised(command, pair_model):
    last_line = command("run", pair_model, "both.npz").stdout.splitlines()[-1]
    assert last_line.split() == ["sum", "float32", "[2,", "3]", "-10", "-9.5", "-8"]


def test_each_photo_gets_its_top_classes(command, colour_model):
    outcome = command("run", colour_model, "red.png", "blue.png", "--labels", "labels.txt", "--top", 1, "--size", 8)
    # e^5 / (e^5 + 2) = 0.987
    assert outcome == (0, "red.png\n  0.987  red (class 0)\nblue.png\n  0.987  blue (class 2)\n", "")


@pytest.mark.parametrize(
    ("options", "red"),
    [
        ([], 1),
        (["--normalize", "imagenet"], (1 - 0.485) / 0.229),
        (["--normalize", "raw"], 255),
        (["--normalize", "signed", "--std", "0.25"], 2),
        (["--mean", "0.25,0,0", "--std", "0.5"], 1.5),
        (["--bgr", "--exact", "--threads", "1"], 0),
    ],
)
def test_normalisation_reaches_the_model(command, colour_model, options, red):
    assert command("run", colour_model, "red.png", "-o", "out.npz", *options).status == 0
    with np.load("out.npz") as outputs:
        assert outputs["scores"][0, 0] == pytest.approx(5 * red, rel=2e-5)


@pytest.mark.parametrize(("mean", "is_warned"), [("123.7,116.3,103.5", True), ("1", False)])
def test_a_mean_for_pixels_of_0_to_255_draws_a_warning(command, colour_model, mean, is_warned):
    status, _, stderr = command("run", colour_model, "red.png", "--mean", mean)
    assert (status, "by 255" in stderr) == (0, is_warned)


def test_a_file_may_be_named_by_a_number(command, colour_model):
    Path("red.png").rename("8")
    assert command("run", colour_model, "8").status == 0


def test_size_is_height_then_width(command, write_model):
    model = write_model([helper.make_node("Relu", ["x"], ["y"])], {"x": [1, 3, "h", "w"]}, ["y"])
    assert "[1, 3, 5, 7]" in command("run", model, "red.png", "--size", "5x7").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.npy"], ["absent.npy", "No such file"]),
        (["absent.png"], ["absent.png", "No such file"]),
        (["labels.txt"], ["labels.txt", "not a .npy file"]),
        (["both.npz"], ["both.npz", "no input 'right'", "'image'"]),
        (["left.npy"], ["left.npy", "'image'"]),
        (["red.png", "--size", "0"], ["--size", "'0'"]),
        (["red.png", "--mean", "grey"], ["--mean", "'grey'"]),
        (["red.png", "--std", "1,0,1"], ["--std", "divided by 0"]),
        (["red.png", "--size", "4", "8"], ["no file '8'", "commas"]),
        (["red.png", "--mean", "0.5", "0.4", "0.3"], ["no file '0.4'", "commas"]),
        (["red.png", "--top", "3"], ["--top", "--labels"]),
        (["red.png", "--threads", "0"], ["threads", "positive"]),
        (["red.png", "--labels", "absent.txt"], ["absent.txt", "No such file"]),
        (["red.png", "-o", "out.png"], ["out.png", ".npz"]),
        (["red.png", "-o", "absent/out.npz"], ["absent", "out.npz", "No such file"]),
        (["red.png", "blue.png", "-o", "out.npz"], ["one run", "2 files"]),
    ],
)
def test_a_mistake_is_named(refusal, colour_model, arguments, words):
    message = refusal("run", colour_model, *arguments)
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize(
    ("array", "word"), [(np.zeros((1, 5, 8, 8), np.float32), "5"), (np.zeros((1, 3, 8, 8), np.int32), "int32")]
)
def test_an_array_of_the_wrong_size_or_type_is_named(refusal, colour_model, array, word):
    np.save("wrong.npy", array)
    message = refusal("run", colour_model, "wrong.npy")
    assert "'image'" in message
    assert word in message


def test_a_sample_with_too_few_files_is_refused(command, refusal, pair_model):
    assert "'right'" in refusal("run", pair_model, "left.npy")
    status, stdout, stderr = command("run", pair_model, "left.npy", "right.npy", "left.npy")
    assert status == 1 and stdout.count("sum") == 1 and "left.npy: The input 'right' is missing" in stderr


@pytest.mark.parametrize("name", ["absent.onnx", "cut.onnx", "red.png"])
def test_a_bad_model_file_is_named(refusal, colour_model, name):
    Path("cut.onnx").write_bytes(Path(colour_model).read_bytes()[:100])
    assert name in refusal("run", name, "left.npy")


def test_names_from_a_model_stay_text(command, refusal, write_model):
    name, shown = "[/bold]:smile:\x1b[2J", r"[/bold]:smile:\x1b[2J"
    node = helper.make_node("Relu", [f"in{name}"], [name], name=name)
    model = write_model([node], {f"in{name}": [2, 3]}, [name])
    for text in (
        command("run", model, "left.npy").stdout,
        command("explain", model).stdout,
        command("bench", model, "--seconds", 0).stdout,
        refusal("run", model, "both.npz"),
    ):
        assert shown in text
        assert "\x1b" not in text


def test_a_real_process_fails_with_one_line_and_no_traceback():
    process = subprocess.run(
        [sys.executable, "-m", "tilewright", "run", "absent.onnx", "left.npy"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.startswith("Error: ")
    assert process.stderr.count("\n") == 1


def test_starting_the_command_imports_nothing_heavy():
    program = "import sys, tilewright.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert set(modules.split()) & {"onnx", "ml_dtypes", "onnxruntime", "openvino", "PIL", "rich", "torch"} == set()
