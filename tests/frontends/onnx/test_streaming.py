"""Reading the weights straight from a file gives what protobuf gives, also for damaged and unusual files."""

import io

import numpy as np
import pytest

import tilewright as tw
from tests.models import build, node
from tilewright.frontends.onnx import streaming
from tilewright.frontends.onnx.files import parse_model
from tilewright.frontends.onnx.storage import Storage

X = np.ones(300, np.float32)


@pytest.fixture(autouse=True)
def small_files_too(monkeypatch):
    monkeypatch.setattr(streaming, "_BYTES_PER_FIELD", 1)


def model_bytes(scale=1):
    constants = {"a": np.arange(300, dtype=np.float32) * scale, "b": np.float32(2), "c": X * 3}
    return build([node("Sum", "x a b c")], {"x": X}, constants).SerializeToString()


def outcome(read):
    storage = Storage()
    try:
        storage.take_weights(message := read(storage))
    except tw.Error as error:
        return str(error)
    return message.SerializeToString(), storage.blocks


def assert_read_alike(data):
    streamed = outcome(lambda storage: streaming.read_model(io.BytesIO(data), storage))
    assert streamed == outcome(lambda _: parse_model(data))


def test_large_initializers_go_straight_to_the_storage():
    streaming.read_model(io.BytesIO(model_bytes()), storage := Storage())
    assert list(storage.blocks) == [("", "0"), ("", "2")]
    assert_read_alike(model_bytes())


def test_two_messages_in_a_row_merge():
    assert_read_alike(model_bytes() + model_bytes(5))


def test_every_damaged_byte_and_every_truncation_has_the_same_outcome():
    data = model_bytes()
    for position in range(len(data)):
        assert_read_alike(data[:position])
        assert_read_alike(data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :])
