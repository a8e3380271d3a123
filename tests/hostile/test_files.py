"""Graph and sparse files that are small, but deep or densely packed."""

import gzip
import sys

import numpy as np
import pytest

import tilewright as tw
from tilewright import sparse
from tilewright.graph import Graph


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deep_json_is_refused_whatever_the_recursion_limit(opening, tmp_path):
    (path := tmp_path / "graph.json").write_text(opening * 500_000)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**6)
    try:
        with pytest.raises(tw.InvalidArgumentError, match="nests over 64 deep"):
            Graph.from_json(path)
    finally:
        sys.setrecursionlimit(limit)


def test_brackets_in_a_string_are_not_nesting(tmp_path):
    (path := tmp_path / "graph.json").write_text('{"version": "3.0", "graph": [], "note": "\\"' + "[" * 100 + '"}')
    assert Graph.from_json(path).ops == []


def test_a_gzip_bomb_is_refused(tmp_path):
    padding = gzip.compress((b"#" * 65_535 + b"\n") * 256)
    (path := tmp_path / "x.tns.gz").write_bytes(gzip.compress(b"1 1 1\n") + padding * 20)
    with pytest.raises(tw.InvalidArgumentError, match="unpack to"):
        sparse.read(path)


def test_a_zip_bomb_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "x.npz", format=np.zeros(100 << 20, np.uint8))
    with pytest.raises(tw.InvalidArgumentError, match="unpack to"):
        sparse.read(path)


@pytest.mark.parametrize("name", ["x.mtx.gz", "x.tns.gz"])
def test_an_endless_header_is_refused(name, tmp_path):
    (path := tmp_path / name).write_bytes(gzip.compress(b"\n" * 1_000_000))
    with pytest.raises(tw.InvalidArgumentError, match="header is longer"):
        sparse.read(path)
