"""A subroutine does what the same code would do in place, and is compiled once for all the kernels that have it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.launch import launch
from tilewright import InvalidArgumentError
from tilewright.jit import FLOAT32, INT64, RegisterTile, Status, codegen, compile_kernel, current_target
from tilewright.jit.kernel import trace
from tilewright.kernels.convolution.winograd import WinogradOptions, winograd
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.products.gemm import Gemm
from tilewright.routines.formats.plain import plain


def test_it_uses_the_values_variables_and_local_tensors_of_its_kernel(target):
    def kernel(k):
        x, out = k.tensor("x", FLOAT32, 2), k.tensor("out", FLOAT32, 2)
        first = x.vector(0, 0, lanes=4)
        total = k.variable(first)
        last = k.local(FLOAT32, 4)
        with k.loop(2):
            with k.subroutine(), k.loop(x.shape[0]) as row:
                total.value += x.vector(row, 0, lanes=4) * first + k.task.astype(FLOAT32)
                last.store(0, value=x.vector(row, 0, lanes=4))
            with k.subroutine():
                total.value += last.vector(0, lanes=4)
        out.store(k.task, 0, value=total.value)

    x, out = np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros((2, 4), np.float32)
    launch(kernel, tasks=2, x=x, out=out)
    assert_array_equal(out, [x[0] + 2 * ((x * x[0] + task).sum(0) + x[-1]) for task in range(2)])


def test_one_inside_another_uses_what_both_of_its_callers_have(target):
    def kernel(k):
        out = k.tensor("out", INT64, 1)
        total = k.variable(k.task + 1)
        with k.subroutine(), k.loop(1, 4) as factor:
            calls = k.variable(10)
            with k.subroutine():
                total.value *= factor
                calls.value += factor
            out.store(factor, value=calls.value)
        out.store(0, value=total.value)

    out = np.zeros(4, np.int64)
    launch(kernel, out=out)
    assert out.tolist() == [6, 11, 12, 13]


def test_a_failure_inside_ends_the_whole_task():
    def kernel(k):
        out = k.tensor("out", INT64, 1)
        with k.subroutine():
            out.store(0, value=1)
            with k.subroutine():
                k.fail_if(k.task.equals(0), Status.BAD_INDEX)
            out.store(0, value=2)
        out.store(1, value=1)

    out = np.zeros(2, np.int64)
    with pytest.raises(InvalidArgumentError):
        launch(kernel, out=out)
    assert out.tolist() == [1, 0]


def test_a_value_that_it_made_cannot_be_used_by_another():
    def kernel(k):
        out = k.tensor("out", INT64, 1)
        with k.subroutine():
            first = k.task + 1
        with k.subroutine():
            out.store(0, value=(k.task + 2) * first)

    with pytest.raises(RuntimeError, match="undefined value"):
        compile_kernel(current_target(), kernel)


def test_kernels_that_differ_elsewhere_compile_it_once(tmp_path, monkeypatch):
    def kernel(k, number):
        out = k.tensor("out", INT64, 1)
        start = sum([k.task + 1] * number)
        with k.subroutine():
            out.store(0, value=start + 271828)

    texts, object_code = [], codegen.object_code
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(codegen, "object_code", lambda text, target: texts.append(text) or object_code(text, target))
    out = np.zeros(1, np.int64)
    for number in (1, 2, 3):
        launch(kernel, number, out=out)
        assert out[0] == 271828 + number
    assert sum("271828" in text for text in texts) == 1


def test_winograd_kernels_of_two_tiles_share_both_transforms():
    target = current_target()
    options = WinogradOptions(Scheme((4, 4), (3, 3)), FLOAT32, target.lanes(FLOAT32), False, checks_accuracy=True)
    gemms = [Gemm(plain(FLOAT32), RegisterTile(rows, 2), False, EpilogueOptions()) for rows in (4, 5)]
    first, second = (trace(target, winograd, gemm, options).subroutines for gemm in gemms)
    assert len(set(first) - set(second)) == 1


def test_winograd_kernels_of_two_filter_sizes_share_both_rare_paths_of_the_check():
    target = current_target()
    gemm = Gemm(plain(FLOAT32), RegisterTile(4, 2), False, EpilogueOptions())
    schemes = [Scheme((4, 4), (taps, taps)) for taps in (2, 3)]
    options = [WinogradOptions(each, FLOAT32, target.lanes(FLOAT32), False, checks_accuracy=True) for each in schemes]
    first, second = (trace(target, winograd, gemm, each).subroutines for each in options)
    assert len(set(first) & set(second)) == 2
