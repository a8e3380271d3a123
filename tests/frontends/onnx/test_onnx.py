"""ONNX files, good and bad."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import build, check, load, node
from tests.reference import random

X, C = random(2, 3), random(3)


def adder():
    return build([node("Add", "x c")], {"x": X}, {"c": C})


def save_with_external_data(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(adder(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"some text\n", "not an ONNX model"),
        (b"version https://git-lfs", "Git LFS"),
        (b"PK\x03\x04 and more", "zip archive"),
        (adder().SerializeToString()[:40], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(tw.InvalidArgumentError, match=f"bad.onnx: .*{cause}"):
        tw.load(tmp_path / "bad.onnx")


def test_every_truncation_is_refused():
    data = adder().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(tw.Error):
            tw.load(data[:length])


def test_a_damaged_file_runs_or_raises_one_of_our_errors(tmp_path):
    path, rng, refused = save_with_external_data(tmp_path), np.random.default_rng(0), 0
    data = path.read_bytes()
    for place in range(len(data)):
        for byte in (0, 0xFF, *rng.integers(1, 128, 2)):
            path.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
            try:
                tw.load(path)(X)
            except tw.Error:
                refused += 1
    assert refused > len(data)


def test_all_unknown_ops_are_listed_at_once():
    nodes = [node("Foo", "x", "a"), node("Foo", "a", "b"), node("Relu", "b", domain="custom")]
    with pytest.raises(tw.UnsupportedError, match=r"Foo \(2 times\), custom.Relu"):
        load(nodes, {"x": X})


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Relu", "ghost")], "reads 'ghost'"),
        ([node("Relu", "x"), node("Relu", "x")], "two nodes write the tensor 'y'"),
        ([node("Relu", "y", "a"), node("Relu", "a")], "cycle"),
        ([node("Relu", "x", "z")], "no tensor named 'y'"),
    ],
)
def test_a_broken_graph_is_refused(nodes, cause):
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        load(nodes, {"x": X})


def test_two_inputs_of_one_name_are_refused():
    model = adder()
    model.graph.input.append(model.graph.input[0])
    with pytest.raises(tw.InvalidArgumentError, match="two inputs are named 'x'"):
        tw.load(model.SerializeToString())


def test_an_old_opset_is_refused():
    with pytest.raises(tw.UnsupportedError, match="opset 6"):
        load([node("Add", "x x")], {"x": X}, opset=6)


def test_nodes_may_come_in_any_order():
    np.testing.assert_array_equal(load([node("Relu", "a"), node("Add", "x x", "a")], {"x": X})(X), (X + X).clip(0))


def test_what_no_output_needs_may_be_unsupported():
    model = build([node("Add", "x c", "a"), node("Foo", "a names")], {"x": X}, {"c": C, "names": np.array(["cat"])})
    np.testing.assert_array_equal(tw.load(model.SerializeToString(), outputs=["a"])(X), X + C)


def test_an_empty_list_of_strides_or_pads_means_the_default():
    conv = node("Conv", "x w")
    for name in ("strides", "pads", "dilations"):
        conv.attribute.append(helper.make_attribute(name, [], attr_type=onnx.AttributeProto.INTS))
    x = random(1, 1, 4)
    np.testing.assert_array_equal(load([conv], {"x": x}, {"w": np.float32([[[2]]])})(x), 2 * x)


@pytest.mark.parametrize("name", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT8", "UINT64", "BOOL"])
def test_a_tensor_may_hold_its_values_as_a_list(name):
    value = helper.make_tensor("value", getattr(TensorProto, name), [3], [1, 0, 1])
    assert load([node("Constant", "", value=value)], {})().tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "value", [{"value_float": 1.5}, {"value_floats": [1.5]}, {"value_int": 3}, {"value_ints": [3]}]
)
def test_a_constant_may_be_a_plain_attribute(value):
    check([node("Constant", "", **value)], {})


def test_external_data_is_read_from_beside_the_model(tmp_path):
    path = save_with_external_data(tmp_path)
    np.testing.assert_array_equal(tw.load(path)(X), X + C)
    with pytest.raises(tw.InvalidArgumentError, match="loaded by its path"):
        tw.load(path.read_bytes())
    (tmp_path / "m.data").write_bytes(b"cut")
    with pytest.raises(tw.InvalidArgumentError, match="'m.data' is missing or truncated"):
        tw.load(path)


def test_external_data_may_be_linked_only_to_where_the_model_really_lies(tmp_path):
    real, linked = save_with_external_data(tmp_path / "blobs"), tmp_path / "snapshot" / "m.onnx"
    linked.parent.mkdir()
    linked.symlink_to(real)
    linked.with_name("m.data").symlink_to(real.with_name("m.data"))
    np.testing.assert_array_equal(tw.load(linked)(X), X + C)
    linked.unlink()
    linked.write_bytes(real.read_bytes())
    with pytest.raises(tw.InvalidArgumentError, match="outside the model's folder"):
        tw.load(linked)
