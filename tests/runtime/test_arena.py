"""The arena reuses memory, but never that of a buffer which is still alive."""

import sys
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.runtime.arena import lay_out
from tilewright.runtime.array import Buffer


def buffer(size, first, last, replaces=None):
    result = Buffer(size)
    result.first, result.last, result.replaces = first, last, replaces
    return result


@st.composite
def lifetimes(draw):
    buffers, moment = [], 0
    for _ in range(draw(st.integers(1, 20))):
        moment += draw(st.integers(0, 1))
        size, replaces = draw(st.sampled_from([0, 1, 64, 100, 1000])), draw(st.sampled_from([None, *buffers[-3:]]))
        buffers.append(buffer(size, moment, moment + draw(st.integers(0, 4)), replaces))
    return buffers


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(lifetimes())
def test_live_buffers_never_overlap(buffers):
    total = lay_out(buffers)
    assert all(each.offset % 64 == 0 and 0 <= each.offset <= total - each.size for each in buffers)
    for early, late in combinations(buffers, 2):
        if min(early.offset + early.size, late.offset + late.size) > max(early.offset, late.offset):
            in_place = late.replaces is early and (late.first, late.offset) == (early.last, early.offset)
            assert early.last < late.first or in_place


def test_a_chain_of_layers_takes_two_buffers():
    assert lay_out([buffer(640, moment, moment + 1) for moment in range(10)]) == 2 * 640


def test_a_buffer_is_replaced_only_by_its_last_reader():
    for last, buffers in [(1, 1), (2, 2)]:
        old = buffer(640, 0, last)
        assert lay_out([old, buffer(640, 1, 3, replaces=old)]) == buffers * 640


def lines_run_to_lay_out(buffers):
    lines, previous = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    sys.settrace(count)
    try:
        lay_out(buffers)
    finally:
        sys.settrace(previous)
    return lines


def test_the_work_is_linear_with_half_of_the_buffers_alive_at_once():
    few, many = ([buffer(64 * (1 + n % 7), n, n + count // 2) for n in range(count)] for count in (100, 1000))
    assert lines_run_to_lay_out(many) < 12 * lines_run_to_lay_out(few)
