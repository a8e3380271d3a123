"""`tilewright compare` measures one model's outputs against another's."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.models import build, node
from tests.reference import random


def save(name, nodes, x, constants=None, outputs="y"):
    Path(name).write_bytes(build(nodes, {"x": x}, constants, outputs).SerializeToString())
    return name


def scaling(name, x, factors):
    return save(name, [node("Mul", "x factors")], x, {"factors": np.asarray(factors, np.float32)})


def write_samples(arrays):
    Path("samples").mkdir()
    for number, x in enumerate(arrays):
        np.save(f"samples/{number}.npy", x.astype(np.float32))
    return "samples"


@pytest.fixture
def report(command):
    def call(*arguments):
        status, stdout, _ = command("compare", *arguments, "--json")
        assert status == 0
        return json.loads(stdout)

    return call


def test_errors_are_over_all_samples_and_the_worst_sample_comes_first(report):
    samples = random(12, 1, 10) * np.linspace(1, 2, 12, dtype=np.float32)[:, None, None]
    samples[7, 0, 3] = 9
    factors = np.ones(10)
    factors[3] = -1
    found = report(scaling("a.onnx", samples[0], 1), scaling("b.onnx", samples[0], factors), write_samples(samples))
    (output,) = found["outputs"]
    errors = samples * factors - samples
    assert output["name"] == "y" and output["parts"] == []
    assert output["rms_error"] == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(samples))
    assert output["max_error"] == 18
    assert output["top1_agreement"] == np.mean(samples.argmax(-1) == (samples * factors).argmax(-1))
    assert found["samples"] == 12 and Path(found["worst_samples"][0]["name"]).name == "7.npy"
    assert found["ratio"] == found["seconds"]["reference"] / found["seconds"]["candidate"]


@pytest.mark.parametrize("axis", [1, 2])
def test_an_error_in_the_scores_shows_beside_far_larger_boxes(command, report, axis):
    samples = np.random.default_rng(0).uniform(size=(3, 1, 9, 50))
    samples[:, :, :4] *= 640
    factors = np.where(np.arange(9) < 4, 1, 0.5)[:, None]
    if axis == 2:
        samples = samples.swapaxes(2, 3)
        factors = factors.T
    x = samples[0].astype(np.float32)
    arguments = scaling("a.onnx", x, 1), scaling("b.onnx", x, factors), write_samples(samples)
    (output,) = report(*arguments)["outputs"]
    assert output["rms_error"] < 2e-3 and output["top1_agreement"] is None
    before = ":, " * axis
    parts = {part["name"]: part["rms_error"] for part in output["parts"]}
    assert parts == {f"y[{before}0:4]": 0, f"y[{before}4:9]": pytest.approx(0.5)}
    assert [f"y[{before}4:9]".replace(" ", ""), "0.5"] in [
        line.replace(", ", ",").split()[:2] for line in command("compare", *arguments).stdout.splitlines()
    ]


def test_probabilities_are_one_part_and_agree_by_their_axis(report):
    samples = random(2, 1, 3, 8, 8)
    samples[:, :, 0] += 9
    first = save("a.onnx", [node("Softmax", "x", axis=1)], samples[0])
    second = save("b.onnx", [node("Neg", "x", "n"), node("Softmax", "n", axis=1)], samples[0])
    (output,) = report(first, second, write_samples(samples))["outputs"]
    assert output["parts"] == [] and output["top1_agreement"] == 0


def test_one_model_is_compared_in_two_precisions(report, command):
    x = random(1, 256, 8, 8)
    model = save("a.onnx", [node("Conv", "x w")], x, {"w": random(256, 256, 1, 1, seed=1)})
    np.save("x.npy", x)
    assert report(model, model, "x.npy")["outputs"][0]["rms_error"] == 0
    assert report(model, model, "x.npy", "--precision", "fast")["outputs"][0]["rms_error"] < 2e-3
    assert "a.onnx (fast) against a.onnx" in command("compare", model, model, "x.npy", "--precision", "fast").stdout


def test_a_nan_on_one_side_is_an_infinite_error_and_on_both_is_none(report):
    x = np.array([[-1, 4, np.nan]], np.float32)
    np.save("x.npy", x)
    root = save("root.onnx", [node("Sqrt", "x")], x)
    assert report(root, root, "x.npy")["outputs"][0]["rms_error"] == 0
    (output,) = report(scaling("same.onnx", x, 1), root, "x.npy")["outputs"]
    assert output["rms_error"] is None and output["max_error"] is None


def test_outputs_of_other_names_go_by_order_and_missing_elements_count_as_zeros(report):
    x = np.array([3, 4], np.float32)
    np.save("x.npy", x)
    shorter = save("b.onnx", [node("Compress", "x keep", "z")], x, {"keep": np.array([True, False])}, "z")
    (output,) = report(scaling("a.onnx", x, 1), shorter, "x.npy")["outputs"]
    assert (output["name"], output["rms_error"], output["other_shapes"]) == ("y", 0.8, 1)


def test_an_unreadable_sample_is_named_and_the_rest_go_on(command, colour_model):
    Path("photos").mkdir()
    for name in ("a.png", "c.png"):
        Image.new("RGB", (9, 6), "red").save(f"photos/{name}")
    Path("photos/b.png").write_text("not a photo")
    status, stdout, stderr = command(
        "compare", colour_model, colour_model, "photos", "--size", "8", "--fit", "letterbox"
    )
    assert status == 0 and "samples: 2" in stdout and "100.0%" in stdout
    assert "b.png: it is not a .npy file" in stderr


def test_models_and_samples_that_do_not_fit_are_refused(refusal, command):
    x = random(2, 3)
    one = scaling("one.onnx", x, 1)
    two = save("two.onnx", [node("Neg", "x", "a"), node("Abs", "x", "b")], x, outputs="a b")
    np.save("x.npy", x)
    assert "has the outputs ['y'], but the candidate has ['a', 'b']" in refusal("compare", one, two, "x.npy")
    Path("empty").mkdir()
    assert "holds no files" in refusal("compare", one, one, "empty")
    status, _, stderr = command("compare", one, one, "absent.npy", "missing.npy")
    assert status == 1 and "None of the 2 samples" in stderr


def test_outputs_of_the_same_name_are_matched_before_the_others(report):
    x = random(2, 3)
    np.save("x.npy", x)
    first = save("a.onnx", [node("Neg", "x", "boxes"), node("Abs", "x", "scores")], x, outputs="boxes scores")
    second = save("b.onnx", [node("Neg", "x", "other"), node("Abs", "x", "scores")], x, outputs="scores other")
    assert [output["rms_error"] for output in report(first, second, "x.npy")["outputs"]] == [0, 0]
