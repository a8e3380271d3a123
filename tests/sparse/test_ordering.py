"""Each way of sorting gives the stable order on every target, does no needless pass, and trusts no index."""

import itertools
import threading

import numpy as np
import pytest

from tests.sparse.naive import as_csr, assert_is_transpose, in_format, random_coo
from tilewright import InvalidArgumentError, sparse
from tilewright.errors import OutOfMemoryError
from tilewright.sparse import native, rows, schedule
from zoo.sparse_tensors import cube, matrix, peak_memory

ENTRIES = 100_003


@pytest.fixture
def calls(monkeypatch):
    """The arguments of the kernels that have been called, by kernel."""
    seen, add = {}, native.Calls.add

    def record(self, function, options, tasks, **arguments):
        seen[function.__name__] = arguments
        add(self, function, options, tasks, **arguments)

    monkeypatch.setattr(native.Calls, "add", record)
    return seen


@pytest.fixture(params=["one task", "in stages"])
def either_way(request, monkeypatch):
    if request.param == "in stages":
        monkeypatch.setattr(schedule, "ONE_TASK_SIZE", 0)
        monkeypatch.setattr(schedule, "FEW_ENTRIES", 0)


@pytest.mark.parametrize(
    ("format", "shape", "perm", "index", "dtype", "kernel"),
    [
        ("csr", (900, 70), (1, 0), np.int32, np.float32, "scatter_rows"),
        ("csr", (900, 5000), (0, 1), np.int32, np.int8, "sort_buckets"),
        ("csr", (7, 300, 5000), (2, 0, 1), np.int64, np.float64, "sort_buckets"),
        ("coo", (50, 3000, 20), (2, 1, 0), np.int32, np.float32, "sort_buckets"),
        ("coo", (2**31 - 1, 2**30), (1, 0), np.int32, np.complex128, "sort_buckets"),
        ("coo", (2**40, 2**62, 3, 2**50), (3, 2, 0, 1), np.int64, np.float32, "move_rows"),
    ],
    ids=str,
)
def test_each_path_on_each_target(target, calls, monkeypatch, format, shape, perm, index, dtype, kernel):
    monkeypatch.setattr(schedule, "ONE_TASK_SIZE", 0)
    x = in_format(random_coo(shape, ENTRIES, index=index, dtype=dtype), format)
    assert_is_transpose(sparse.transpose(x, perm, threads=3), x, perm)
    assert kernel in calls


@pytest.mark.parametrize(("index", "dtype"), [(np.int32, np.float32), (np.int64, np.int8), (np.int32, np.complex64)])
def test_a_small_matrix_takes_one_call(target, calls, index, dtype):
    for shape, entries in itertools.product(
        [(0, 3), (3, 0), (1, 1), *((5, size) for size in range(2, 35))], [0, 1, 60]
    ):
        x = as_csr(random_coo(shape, entries, index=index, dtype=dtype))
        assert_is_transpose(x.T, x, (1, 0))
    assert not calls


@pytest.mark.parametrize("band", [3, 30_000], ids=["local", "scattered"])
def test_rows_of_any_length_across_stretches_and_chunks(target, either_way, band):
    index, rng = np.int32, np.random.default_rng(0)
    lengths = rng.choice([0, 1, 5, 15, 16, 17, 9000], 3000, p=[0.6, 0.2, 0.17, 0.009, 0.009, 0.009, 0.003])
    lengths[:700] = lengths[-700:] = 0
    lengths[1500] = ENTRIES
    crows = np.concatenate([[0], np.cumsum(lengths)]).astype(index)
    cols = (np.repeat(np.arange(3000), lengths) + rng.integers(0, band, crows[-1])).astype(index)
    x = sparse.csr(crows, cols, rng.random(len(cols), np.float32), (3000, 3000 + band))
    assert_is_transpose(sparse.transpose(x, threads=3), x, (1, 0))


@pytest.mark.parametrize("place", [0, 1, 17, 38, 39])
def test_every_one_of_the_crows_is_checked(place):
    x = sparse.csr([0, *[3] * 39], [0, 1, 0], [1, 2, 3], (39, 2))
    x.crows[place] = 4
    with pytest.raises(InvalidArgumentError, match="crows"):
        sparse.transpose(x)


def test_crows_that_stop_short_leave_no_entry_unwritten(either_way):
    x = sparse.csr([0, 1, 3], [0, 1, 0], [1, 2, 3], (2, 2))
    x.crows[-1] = 2
    with pytest.raises(InvalidArgumentError, match="crows counts 2 entries"):
        sparse.transpose(x)


def test_rows_of_every_width_are_moved(target):
    for width in (3, 5, 7, 9, 15, 17, 33):
        x = random_coo((4, 5, width), 30, dense_dims=1)
        assert_is_transpose(sparse.transpose(x, (1, 0, 2)), x, (1, 0, 2))


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_one_entry_out_of_order_is_found_wherever_it_is(target, index):
    for axis, place in itertools.product(range(3), range(1, 36)):
        indices = np.ones((3, 36), index)
        indices[axis, place:] = 0
        assert native.ordered_axes(indices, threads=2) == axis
    assert native.ordered_axes(np.ones((3, 36), index), threads=2) == 3


def test_one_repeat_is_found_wherever_it_is(target):
    indices = np.stack(np.divmod(np.arange(36), 5))
    assert native.is_coalesced(indices, threads=2)
    for place in range(36):
        assert not native.is_coalesced(np.insert(indices, place, indices[:, place], axis=1).copy(), threads=2)


@pytest.mark.parametrize(("index", "dtype"), [(np.int32, np.complex128), (np.int64, np.float32)])
def test_few_entries_take_one_call(target, calls, index, dtype):
    for entries, is_sorted in itertools.product([*range(1, 20), 300, 9000], [False, True]):
        x = random_coo((5, 70_000, 300), entries, index=index, dtype=dtype, is_sorted=is_sorted)
        for perm in itertools.permutations(range(3)):
            assert_is_transpose(sparse.transpose(x, perm), x, perm)
    assert set(calls) <= {"move_rows"}


@pytest.mark.parametrize("entries", [8, 9])
def test_keys_that_leave_three_bits_for_the_positions(entries):
    x = random_coo((2**30, 2**30), entries)
    assert_is_transpose(x.T, x, (1, 0))


def test_a_merge_finds_each_key_that_is_wanted(target):
    rng = np.random.default_rng(0)
    for wanted_count, key_count in itertools.product([0, 1, 40], [0, 1, 90]):
        wanted = np.sort(rng.choice(60, wanted_count, replace=False))
        keys = np.sort(rng.integers(0, 60, key_count))
        expected = [wanted.tolist().index(key) if key in wanted else len(wanted) for key in keys]
        assert native.merged_places(wanted, keys, threads=3).tolist() == expected


@pytest.mark.parametrize("perm", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("format", ["coo", "csr"])
def test_large_sorted_tensors_on_any_number_of_threads(format, perm):
    x = in_format(random_coo((40, 300, 200), 2 * ENTRIES, is_sorted=True), format)
    for threads in (1, 5):
        assert_is_transpose(sparse.transpose(x, perm, threads=threads), x, perm)


@pytest.mark.parametrize(
    ("pattern", "kernel"), [("uniform", "sort_buckets"), ("power-law", "sort_buckets"), ("banded", "scatter_rows")]
)
def test_a_matrix_larger_than_the_cache_takes_two_passes_unless_it_is_banded(calls, monkeypatch, pattern, kernel):
    x = matrix(pattern, 600_000)
    monkeypatch.setattr(schedule, "SMALL_BYTES", 0)
    calls.clear()
    assert_is_transpose(sparse.transpose(x, threads=2), x, (1, 0))
    assert {"sort_buckets", "scatter_rows"} & set(calls) == {kernel}


def test_few_buckets_take_one_pass_at_any_size(calls, monkeypatch):
    monkeypatch.setattr(schedule, "SMALL_BYTES", 0)
    x = random_coo((300, 50, 40), ENTRIES, is_sorted=True)
    assert_is_transpose(sparse.transpose(x, (2, 0, 1)), x, (2, 0, 1))
    assert "sort_buckets" not in calls


def test_all_entries_in_one_bucket():
    x = sparse.coo(random_coo((30, 30), ENTRIES).indices, np.arange(ENTRIES), (2**30, 2**30))
    assert_is_transpose(sparse.transpose(x, threads=4), x, (1, 0))


def test_axes_that_are_in_order_are_not_sorted(calls):
    x = random_coo((64, 32, 16), ENTRIES, is_sorted=True)
    sparse.transpose(x, (0, 1, 2))
    assert set(calls) == {"ordered_axes"}
    sparse.transpose(x, (2, 0, 1))
    assert set(calls) == {"ordered_axes", "count", "add_up", "scatter_fields"}
    sparse.transpose(x, (1, 2, 0))
    assert calls["sort_buckets"]["sorted_bits"] == 6


def test_more_axes_than_one_key_takes():
    x = random_coo((2, 1, 3) * 12, 300)
    assert_is_transpose(x.T, x, range(35, -1, -1))


def test_csr_whose_indices_fit_no_key():
    x = as_csr(random_coo((3, 50, 2**62), 200))
    assert_is_transpose(sparse.transpose(x, (1, 0, 2)), x, (1, 0, 2))
    with pytest.raises(OutOfMemoryError):
        sparse.transpose(x)


def test_indices_are_widened_when_the_result_needs_it(monkeypatch):
    monkeypatch.setattr(rows, "INT32_MAX", 100)
    narrow, wide = (as_csr(random_coo((size, 9), 50, index=np.int32)) for size in (100, 101))
    assert (narrow.T.cols.dtype, wide.T.cols.dtype, wide.to_coo().indices.dtype) == (np.int32, np.int64, np.int64)
    assert_is_transpose(wide.T, wide, (1, 0))


def test_memory_stays_within_three_times_the_result(monkeypatch):
    monkeypatch.setattr(schedule, "SMALL_BYTES", 0)
    tensors = [matrix("uniform", 600_000), matrix("power-law", 600_000), cube(300_000), random_coo((2**60,) * 2, 10**5)]
    for x in tensors:
        sparse.transpose(x, threads=2)
        assert 1 <= peak_memory(lambda x=x: sparse.transpose(x, threads=2)) <= 3


@pytest.mark.parametrize("bad", [-1, 2**31 - 1])
@pytest.mark.parametrize(("format", "name"), [("coo", "indices"), ("csr", "cols"), ("csr", "crows")])
@pytest.mark.parametrize("shape", [(30, 20), (4, 30, 20)], ids=str)
def test_an_index_changed_afterwards_is_named_and_never_followed(monkeypatch, either_way, shape, format, name, bad):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    x = in_format(random_coo(shape, 500), format)
    getattr(x, name)[..., 7] = bad
    for use in (sparse.transpose, type(x).to_dense, type(x).coalesce):
        with pytest.raises(InvalidArgumentError, match=r"Entry 7 |crows\[[78]\]"):
            use(x)


@pytest.mark.parametrize("shape", [(30, 20), (4, 30, 20)], ids=str)
def test_indices_that_change_during_the_call_cause_no_stray_access(monkeypatch, either_way, shape):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    x, done = as_csr(random_coo(shape, ENTRIES)), threading.Event()
    sparse.transpose(x)

    def scribble():
        for column in itertools.cycle([0, 19]):
            x.cols[:] = column
            if done.is_set():
                return

    writer = threading.Thread(target=scribble)
    writer.start()
    try:
        for _ in range(10):
            try:
                assert sparse.transpose(x, threads=1).nnz == ENTRIES
            except InvalidArgumentError as error:
                assert "out of range" in str(error)
    finally:
        done.set()
        writer.join()
