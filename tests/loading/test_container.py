"""A container gives back what was written, and refuses a file of which any byte has changed."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.service.harness import network
from tilewright.loading import container
from tilewright.loading.container import PAGE, Container, checksum

SECTIONS = [b"", b"short", np.random.default_rng(0).bytes(40_000), b"end"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("container") / "file.tw"
    with path.open("wb") as file:
        container.write(file, {"key": [1, "two"]}, SECTIONS)
    return path.read_bytes()


def test_sections_come_back_and_large_ones_start_on_a_page(data):
    stored = Container(data)
    assert stored.contents == {"key": [1, "two"]}
    assert [bytes(stored.section(number)) for number in range(4)] == SECTIONS
    assert data.index(SECTIONS[2]) % PAGE == 0


def test_a_flipped_bit_anywhere_is_found(data):
    for position in (*range(300), *range(300, len(data), 37), len(data) - 1):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(tw.InvalidArgumentError, match="damaged"):
            Container(bytes(damaged))


def test_a_file_of_format_1_is_still_checked_in_full():
    data = Path(__file__).with_name("format_1.tw").read_bytes()
    assert data[8] == 1 and Container(data).contents["options"]["exact"]
    for position in range(0, len(data), 499):
        damaged = bytearray(data)
        damaged[position] ^= 1
        with pytest.raises(tw.InvalidArgumentError, match="damaged"):
            Container(bytes(damaged))


def test_a_file_of_another_length_is_refused(data):
    for length in (*range(1, 40), PAGE, len(data) - 1):
        assert container.is_container(data[:length])
        with pytest.raises(tw.InvalidArgumentError, match="truncated"):
            Container(data[:length])
    with pytest.raises(tw.InvalidArgumentError, match="was written with"):
        Container(data + b"\0")


def test_pages_that_changed_places_or_were_zeroed_change_the_checksum():
    pages = np.random.default_rng(0).integers(0, 256, (64, PAGE), np.uint8)
    sums = {checksum(pages.tobytes())}
    for number in range(1, len(pages)):
        swapped, zeroed = pages.copy(), pages.copy()
        swapped[[0, number]], zeroed[number] = pages[[number, 0]], 0
        sums |= {checksum(swapped.tobytes()), checksum(zeroed.tobytes())}
    assert len(sums) == 2 * len(pages) - 1


def test_a_later_format_asks_for_a_later_release(data):
    fields = data[:8] + struct.pack("<I", 3) + data[12:32]
    with pytest.raises(tw.UnsupportedError, match="format 3.*Upgrade"):
        Container(fields + struct.pack("<I", zlib.crc32(fields)) + data[36:])


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(handle):
        raise OSError("No space left on device")

    (path := tmp_path / "file.tw").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(tw.Error, match="No space left"):
        tw.load(network(width=8).SerializeToString()).save(path, {"x": (1, 8, 6, 6)})
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("file.tw", b"old")]
