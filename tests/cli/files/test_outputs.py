"""Output files appear whole or not at all."""

import os
from pathlib import Path

import numpy as np
import pytest

from tilewright.cli.files.outputs import write_arrays
from tilewright.support.atomic import open_atomically


def test_any_output_name_reads_back():
    names = ["file", "allow_pickle", "/head/Conv_output_0", "Identity:0"]
    write_arrays(Path("out.npz"), {name: np.array([number]) for number, name in enumerate(names)})
    with np.load("out.npz") as arrays:
        assert {name: array.item() for name, array in arrays.items()} == dict(zip(names, range(4)))


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else():
    Path("out.npz").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomically(Path("out.npz")) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir() == ["out.npz"]
    assert Path("out.npz").read_bytes() == b"old"


def test_the_file_gets_ordinary_permissions():
    Path("ordinary").touch()
    write_arrays(Path("out.npz"), {})
    assert Path("out.npz").stat().st_mode == Path("ordinary").stat().st_mode
