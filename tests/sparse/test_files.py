"""Files read the same however they were saved, round-trip exactly, and name their damage."""

import bz2
import gc
import gzip
import io
import itertools
import os
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sparse.naive import as_csr, assert_is_transpose, assert_same, dense_of, random_coo
from tilewright import Error, InvalidArgumentError, UnsupportedError, sparse
from tilewright.sparse.files import plain_text, text

MATRICES = Path(__file__).parents[3] / "shared" / "matrices"
needs_matrices = pytest.mark.skipif(not MATRICES.exists(), reason="needs LAGraph's matrices in ../shared/matrices")

BANNER = "%%MatrixMarket matrix coordinate real general\n"
SAMPLES = {"x.mtx": BANNER + "2 3 2\n2 3 1.5e1\n1 1 -inf\n", "x.tns": "2 3 1.5e1\n1 1 -inf\n"}
SAVED_AS = {
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "bom": lambda content: content.encode("utf-8-sig"),
    "utf-16": lambda content: content.encode("utf-16"),
    "tabs": lambda content: content.replace(" ", "\t").replace("\n", "\t\n  ").encode(),
    "upper case": lambda content: content.upper().encode(),
    "fortran": lambda content: content.replace("5e1", "5D+01").encode(),
    "ctrl-z": lambda content: f"{content}\x1a".encode(),
    "indices as reals": lambda content: content.replace("\n1 1 ", "\n1.000e+00 1. ").encode(),
    "no last newline": lambda content: content.strip().encode(),
    "comments": lambda content: f"\n{content}".replace("\n", "\n\n% café\n \n# 1 2\n").encode("latin-1"),
    "bzip2": lambda content: bz2.compress(content.encode()),
    "gzip": lambda content: gzip.compress(content.encode()),
}


@pytest.fixture(params=["numpy", "scipy"])
def either_library(request, monkeypatch):
    """Small tables go through SciPy too, or no table does."""
    least = 0 if request.param == "scipy" else 1 << 60
    monkeypatch.setattr(plain_text, "LEAST_CHARACTERS", least)
    monkeypatch.setattr(plain_text, "LEAST_ROWS", least)


@pytest.fixture
def read(tmp_path, either_library):
    def call(content, name="x.mtx"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sparse.read(tmp_path / name)

    return call


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", SAMPLES)
def test_files_as_people_save_them(read, name, saved_as):
    expected = sparse.coo([[1, 0], [2, 0]], [15, -np.inf], (2, 3))
    assert_same(read(SAVED_AS[saved_as](SAMPLES[name]), name.upper()), expected)


@pytest.mark.parametrize(
    ("header", "body", "dense"),
    [
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1", [[1.0, 1], [1, 0]]),
        ("coordinate integer skew-symmetric", "2 2 1\n2 1 9007199254740993", [[0, -(2**53) - 1], [2**53 + 1, 0]]),
        ("coordinate complex hermitian", "2 2 2\n1 1 3 0\n2 1 1 2", [[3, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate complex symmetric", "2 2 1\n2 1 1 2", [[0, 1 + 2j], [1 + 2j, 0]]),
        ("array double general", "2 3\n1\n2\n0\n4\n5\n6", [[1.0, 0, 5], [2, 4, 6]]),
        ("array integer symmetric", "3 3\n1\n2\n3\n4\n5\n6", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("array integer skew-symmetric", "3 3\n1\n2\n3", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        ("array real general", "2 0", [[], []]),
    ],
)
def test_every_field_and_symmetry(read, header, body, dense):
    found = dense_of(read(f"%%MatrixMarket matrix {header}\n{body}"))
    np.testing.assert_array_equal(found, np.array(dense), strict=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.mtx", "", "line 1: the file has no '%%MatrixMarket' banner"),
        ("x.mtx", "\n2 2 0\n", "line 2: a banner"),
        ("x.mtx", BANNER.replace("real", "quaternion"), "line 1: the field is 'quaternion'"),
        ("x.mtx", BANNER + "%\n2 2\n", "line 3: '2 2' must be the rows, columns and entries"),
        ("x.mtx", BANNER + f"2 {10**19} 0\n", "line 2: .*below 2"),
        ("x.mtx", BANNER.replace("general", "symmetric") + "2 3 0\n", "line 2: .*must be square"),
        ("x.mtx", BANNER + "2 2 2\n1 1 1\n\n%\n1 3 1\n", "line 6: column 2 has the index 3, but the size .* is 2"),
        ("x.mtx", BANNER + "2 2 2\n1 1 1\n0 1 1\n", "line 4: .*count from 1"),
        ("x.mtx", BANNER + "2 2 2\n1 1 1,5\n1 1 1\n", "line 3: '1,5' is not a number"),
        ("x.mtx", BANNER + "2 2 2\n1 1 1\n1.5 1 1\n", "line 4: '1.5' is not a whole number"),
        ("x.mtx", BANNER + "2 2 2\n1 1 1\n1 1\n", "line 4: '1 1' has 2 columns.*needs 3"),
        ("x.mtx", BANNER + "2 2 2\n1 1 1\n", "line 3: the file ends after 1 entries, but its header says 2"),
        ("x.mtx", BANNER + "2 2 1\n1 1 1\n\n1 1 1\n", "line 5: there are more entries"),
        ("x.mtx", BANNER + "% tilewright: dtype=int8\n2 2 0\n", "dtype=int8, but the banner says real"),
        ("x.mtx.bz2", bz2.compress(SAMPLES["x.mtx"].encode())[:-9], "cannot read the file"),
        ("x.mtx", gzip.compress(SAMPLES["x.mtx"].encode(), mtime=0)[:-9], "cannot read the file"),
        ("x.mtx", BANNER + "2 2 1\n1 1 Bad\n", "line 3: 'Bad' is not a number"),
        ("x.mtx", BANNER.replace("real general", "integer skew-symmetric") + f"2 2 1\n2 1 {-(2**63)}", "the mirror"),
        *(
            ("x.tns", f"1 1\n{word} 1\n", "line 2: .*whole number")
            for word in ("nan", "inf", "1e19", "1e999999999", "1_0")
        ),
        ("x.tns", "# nothing\n", "line 1: .*shape is unknown"),
        ("x.tns", "1,1,1\n", "line 1: an entry needs"),
        ("x.tns", "#\n1 1 1\n1 1 1 1\n", "line 3: .*has 4 columns"),
        ("x.tns", "# tilewright: dtype=object\n1 1\n", "line 1: dtype=object"),
        ("x.tns", "# tilewright: dtype=int8\n1 1\n1 300\n", "line 3: the value 300 does not fit int8"),
        ("x.tns", "# tilewright: shape=2 entries=2\n1 1\n", "line 2: the file ends"),
        pytest.param("x.tns", "1 1\n" + "1" * 3_000_000, "line 2: the line is longer", id="long line"),
        ("x.npz", "text", "cannot read the archive"),
        ("x.txt", "", "must end in .mtx"),
    ],
)
def test_a_damaged_file_names_itself_and_its_line(read, name, content, message):
    with pytest.raises(InvalidArgumentError, match=f"{name}: .*{message}"):
        read(content, name)


def test_whole_numbers_spelt_as_reals_are_exact(read):
    x = read(BANNER.replace("real", "integer") + "2 2 1\n2.0 1e0 9.007199254740993e15\n")
    assert_same(x, sparse.coo([[1], [0]], [2**53 + 1], (2, 2)))


def words_near_numbers():
    """Every word of up to four characters from those that numbers are made of, and some longer ones."""
    short = ("".join(letters) for length in range(1, 5) for letters in itertools.product("1.-+e", repeat=length))
    extremes = ["-0", "-0.0", "1e999", "-1e-999", "4.9e-324", "9007199254740993", "18446744073709551616", "007"]
    return [*short, *extremes, "1.5-300", "1.5D+02", "1,5", "1.5e+3e2", "1.5f", "0x10", "1 2", "1\0", "-1.25E-07"]


@pytest.mark.parametrize(
    ("sizes", "dtype", "value_columns"),
    [((9, 2**62), "f8", 1), ((9, 9), "i8", 1), ((9, 9), "u8", 1), ((9, 9), "f8", 2), ((2**62,) * 3, "f8", 1)],
    ids=str,
)
def test_scipy_gets_only_what_it_reads_as_numpy_does(monkeypatch, sizes, dtype, value_columns):
    monkeypatch.setattr(plain_text, "LEAST_CHARACTERS", 0)
    row = np.dtype([("index", "i8", (len(sizes),)), ("value", dtype, (value_columns,))])
    plain = ["1"] * (len(sizes) + value_columns)
    taken = 0
    for word, column in itertools.product(words_near_numbers(), range(len(plain))):
        lines = [
            " ".join(plain),
            " " + "\t ".join([*plain[:column], word, *plain[column + 1 :]]),
            " ".join(plain) + " ",
        ]
        if parsed := plain_text.parse("\n".join(lines) + "\n", sizes, np.dtype(dtype), value_columns):
            taken += 1
            expected = text._load(lines, row)
            np.testing.assert_array_equal(parsed[0], expected["index"].T - 1, err_msg=word)
            assert parsed[1].tobytes() == expected["value"].tobytes(), word
    assert taken >= 8


def test_a_file_reads_the_same_without_scipys_private_parts(read, monkeypatch):
    monkeypatch.setattr("tilewright.support.internals._attribute_or_none", lambda *_: None)
    x = read(BANNER + "2 3 3\n2 3 1.5\n1 1 0\n2 3 -2e1\n")
    assert_same(x, sparse.coo([[1, 0, 1], [2, 0, 2]], [1.5, 0, -20], (2, 3)))


def test_the_grammar_holds_at_every_place_in_a_vector(target):
    for shift in range(70):
        lines = f"{'1' * (shift + 1)} 2 -3.5e+10\n" * 3
        assert plain_text._count_plain_lines(lines.encode(), (False, False, True)) == 3
        assert plain_text._count_plain_lines(lines.replace("e+", "+").encode(), (False, False, True)) == 0


def test_a_large_file_may_have_odd_lines_among_plain_ones(read, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 100)
    lines = [f"{number} 2 {number}.5\n" for number in range(1, 200)]
    lines[77] = "78 2 7.85D+1 % odd\n\n"
    header = BANNER + "199 2 199\n"
    assert read(header + "".join(lines)).values.tolist() == [number + 0.5 for number in range(1, 200)]
    lines[150] = "151 2 1,5\n"
    with pytest.raises(InvalidArgumentError, match="line 154: '1,5' is not a number"):
        read(header + "".join(lines))


def test_lines_are_counted_across_blocks(read, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 50)
    lines = ["1 2 3\n", "\n", "# comment\n"] * 30
    assert read("".join(lines), "x.tns").nnz == 30
    for number, bad in enumerate(["0 1 1\n", "1 x 1\n"] * 40, start=2):
        with pytest.raises(InvalidArgumentError, match=f"line {number}: "):
            read("".join([*lines[: number - 1], bad, *lines]), "x.tns")


def test_a_header_that_claims_a_huge_size_allocates_nothing(read):
    member, archive = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**9,)})
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("format.npy", member.getvalue())
    array_banner = BANNER.replace("coordinate", "array")
    tracemalloc.start()
    try:
        assert read(BANNER + f"{10**18} {10**9} 1\n1 1 1").shape == (10**18, 10**9)
        for name, content in [
            ("x.mtx", BANNER + f"9 9 {10**9}\n1 1 1"),
            ("x.mtx", array_banner.replace("general", "symmetric") + f"{10**9} {10**9}\n1"),
            ("x.npz", archive.getvalue()),
        ]:
            with pytest.raises(InvalidArgumentError, match="header says"):
                read(content, name)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["x.mtx", "x.tns", "x.npz"])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(place=st.integers(0, 2000), noise=st.binary(min_size=1, max_size=3))
def test_any_damage_gives_a_tensor_or_our_error(tmp_path_factory, name, place, noise):
    path, whole = tmp_path_factory.getbasetemp() / name, io.BytesIO()
    sparse.files.format_of(name).write(whole, random_coo((3, 4), 5))
    content = bytearray(whole.getvalue())
    content[place % len(content) : place % len(content) + len(noise)] = noise
    path.write_bytes(content)
    try:
        assert sparse.read(path).nnz <= 7
    except Error as error:
        assert name in str(error)


@pytest.mark.parametrize("dtype", [bool, "i1", "i8", "u8", "f2", ml_dtypes.bfloat16, "f4", "f8", "g", "c8", "c16"])
@pytest.mark.parametrize("name", ["x.mtx", "x.mtx.gz", "x.tns", "x.tns.gz", "x.mtx.bz2", "x.npz"])
def test_a_round_trip_is_exact(tmp_path, either_library, name, dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, 99 * np.dtype(dtype).itemsize, np.uint8)
    values = np.arange(99, dtype=dtype) / 7 if dtype == "g" else bits.view(dtype)
    with np.errstate(invalid="ignore"):
        x = random_coo((2**62, 9), 99).with_values(np.where(values == values, values, values.dtype.type(0)))
    if (x.dtype.kind == "c" and "tns" in name) or (dtype is ml_dtypes.bfloat16 and "npz" in name):
        with pytest.raises(UnsupportedError, match=x.dtype.name):
            sparse.write(tmp_path / name, x)
        return
    sparse.write(tmp_path / name, x)
    assert_same(sparse.read(tmp_path / name), x)
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")
    assert (tmp_path / name).read_bytes().startswith(b"BZh") == name.endswith(".bz2")


def test_shapes_and_formats_round_trip(tmp_path):
    matrix, batched = as_csr(random_coo((9, 9), 5)), as_csr(random_coo((3, 9, 9), 5))
    for name, x in [("a.mtx", matrix), ("a.tns", batched), ("a.tns", random_coo((4, 0, 2), 0))]:
        sparse.write(tmp_path / name, x)
        assert_same(sparse.read(tmp_path / name), x.to_coo())
    for x in (matrix, batched.to_coo()):
        sparse.write(tmp_path / "a.npz", x)
        assert_same(sparse.read(tmp_path / "a.npz"), x)
        np.testing.assert_array_equal(scipy.sparse.load_npz(tmp_path / "a.npz").toarray(), dense_of(x))
    np.testing.assert_array_equal(scipy.io.mmread(tmp_path / "a.mtx", spmatrix=False).toarray(), dense_of(matrix))


@pytest.mark.parametrize("format", ["coo", "csr", "csc", "bsr", "dia"])
def test_what_scipy_saves_is_read(tmp_path, format):
    dense = dense_of(random_coo((4, 6), 12))
    array = scipy.sparse.coo_array(dense)
    scipy.sparse.save_npz(tmp_path / "x.npz", array.tobsr((2, 3)) if format == "bsr" else array.asformat(format))
    np.testing.assert_array_equal(dense_of(sparse.read(tmp_path / "x.npz")), dense)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "x.mtx").write_text("old")
    monkeypatch.setattr("tilewright.sparse.files.matrix_market.write_table", fill_the_disk)
    with pytest.raises(InvalidArgumentError, match="x.mtx: cannot write the file: No space"):
        sparse.write(tmp_path / "x.mtx", random_coo((2, 2), 2))
    with pytest.raises(UnsupportedError, match="holds 2 sparse axes"):
        sparse.write(tmp_path / "x.mtx", random_coo((2, 2, 2), 2))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("x.mtx", "old")]


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_a_write_follows_a_link_and_keeps_a_private_file_private(tmp_path):
    x, real, link = random_coo((2, 2), 2), tmp_path / "real.mtx", tmp_path / "link.mtx"
    real.touch(0o600)
    link.symlink_to(real)
    sparse.write(link, x)
    assert_same(sparse.read(real), x)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "x.tns")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        sparse.write(pipe, sparse.coo([[1]], [5], (2,)))
        assert reader.read().endswith(b"\n2 5\n")
    assert pipe.is_fifo()


def test_a_name_with_a_null_character_is_refused():
    with pytest.raises(InvalidArgumentError, match="null character"):
        sparse.read("x\0.mtx")


@needs_matrices
def test_real_matrices(tmp_path, either_library):
    paths = sorted(MATRICES.glob("*.mtx"))
    assert paths
    for path in paths:
        x = sparse.read(path)
        # SciPy cannot read the jumbled file, which holds the same matrix as the plain one.
        expected = scipy.io.mmread(path.with_name(path.name.replace("_jumbled", "")), spmatrix=False)
        if scipy.sparse.issparse(expected):
            assert x.nnz == expected.nnz
            expected = expected.toarray()
        for tensor in (x, x.to_csr()):
            assert_is_transpose(tensor.T, tensor, (1, 0))
            np.testing.assert_array_equal(tensor.T.to_dense(), expected.T)
        sparse.write(tmp_path / path.name, x)
        assert_same(sparse.read(tmp_path / path.name), x)


@pytest.mark.parametrize("name", ["x.mtx", "x.tns", "x.tns.gz", "x.tns.bz2", "x.npz"])
def test_reading_leaves_no_stream_open(tmp_path, name, recwarn):
    # What earlier tests left open is not this one's.
    gc.collect()
    recwarn.clear()
    sparse.write(tmp_path / name, sparse.CooTensor([[0], [1]], [2.0], (2, 2)))
    sparse.read(tmp_path / name)
    gc.collect()
    assert not recwarn.list
