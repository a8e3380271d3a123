"""Code on open sizes gives, for any other sizes that meet its guards, what it would on those plain numbers."""

import operator
from functools import lru_cache

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilewright.sizes.classes import NARROW, WIDE, span_of
from tilewright.sizes.program import extract_program
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import Size, Trace, always_equal, is_open, maximum, minimum, typical

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div, minimum, maximum]
BRANCHING = [
    min,
    max,
    lambda a, b: a if a == b else a + 1,
    lambda a, b: abs(a) if a <= b else -b,
    lambda a, b: a or b,
    lambda a, b: {2: a, 3: 7}.get(b, 5),
    lambda a, b: int(a * 0.5) + b,
]
LOW, HIGH = 2, 12


def computed(code, variables):
    values = [*variables, -3, -1, 0, 1, 2, 3, 4, 6]
    for function, left, right in code:
        values.append(function(values[-1 - left % len(values)], values[right % len(values)]))
    return values


def evaluated(trace, results, variables):
    opened = [x for x in results if isinstance(x, Size)]
    program, slots = extract_program(trace, opened)
    values = program.evaluate(variables)
    assert program.admits([np.array([x]) for x in variables]) == (values is not None)
    remaining = iter(slots)
    return values and [values[next(remaining)] if isinstance(x, Size) else x for x in results]


instructions = st.tuples(st.sampled_from(ARITHMETIC * 3 + BRANCHING), st.integers(0, 11), st.integers(0, 30))
points = st.lists(st.integers(LOW, HIGH), min_size=2, max_size=2)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(instructions, min_size=3, max_size=12), points, st.lists(points, min_size=4, max_size=4))
def test_any_code_is_right_wherever_its_guards_hold(code, first, others):
    trace = Trace()
    try:
        results = computed(code, [trace.variable(value, 7, LOW, HIGH) for value in first])
    except ZeroDivisionError:
        assume(False)
    assert evaluated(trace, results, first) == computed(code, first)
    for other in others:
        if (values := evaluated(trace, results, other)) is not None:
            assert values == computed(code, other)


@pytest.fixture
def trace():
    return Trace()


def guards_of(trace):
    return len(extract_program(trace, [])[0].guards)


def test_shape_arithmetic_needs_no_guard(trace):
    height, width = (trace.variable(value, 224, 129, 512) for value in (200, 300))
    assert (height + 2 - 3) // 1 + 1 is height and 3 * height * width // width is height * 3
    assert (2 * height + 1) // 2 is height and height * width % width == 0
    assert height > 1 and height != 64 and not always_equal(height, 200)
    assert typical((ceil_div(height, 32), 3)) == (7, 3) and is_open(minimum(height, width))
    assert guards_of(trace) == 0


@pytest.mark.parametrize("use", [hash, range, float, np.zeros, lambda n: np.array([n, 1]), lambda n: np.ones(2) * n])
def test_any_other_use_pins_a_size_and_says_where(trace, use):
    size = trace.variable(5, 3, 2, 8)
    use(size)
    program = extract_program(trace, [])[0]
    assert program.evaluate([5]) and program.evaluate([6]) is None
    assert type(size + 1) is int and len(trace.pins) == 1


def test_a_size_that_a_cache_hands_to_another_lowering_acts_as_an_int(trace):
    same = lru_cache(lambda sizes: sizes)
    same((trace.variable(5, 3, 2, 8),))
    other = Trace()
    (old,), new = same((other.variable(5, 3, 2, 8),)), other.variable(4, 3, 2, 8)
    operations = len(trace.operations)
    assert evaluated(other, [old * new + old], [5, 8]) == [45] and len(trace.operations) == operations


@pytest.mark.parametrize("ratio", [WIDE, NARROW])
def test_classes_tile_the_sizes_and_hold_their_representatives(ratio):
    assert (span_of(0, ratio), span_of(1, ratio)) == (0, 1)
    for size in range(2, 3000):
        low, high, usual = span = span_of(size, ratio)
        assert low <= size <= high <= ratio * low and low <= usual <= high and span == span_of(low, ratio)


def test_a_layer_chooses_its_algorithm_at_a_size_near_its_own():
    for size in range(9, 3000):
        assert 0.8 <= span_of(size, NARROW).typical / size <= 1.3
