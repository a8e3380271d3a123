"""Checks a text of numbers against a grammar, at several gigabytes a second."""

from tilewright.jit import INT64, UINT8, Builder
from tilewright.jit.value import UINT16
from tilewright.kernels.loops import whole_and_ragged

# The bytes whose marks fill one word.
_STRIP = 64


def follow_grammar(k: Builder) -> None:
    """Run a state machine from state 0 over `text`. `out` gets the last state, and the number of line feeds.

    Only the bytes that are not digits take a step: to steps[state + 256 * follows_digit + byte]. So a state is a
    multiple of 512.
    """
    text = k.tensor("text", UINT8, 1)
    steps = k.tensor("steps", UINT16, 1)
    out = k.tensor("out", INT64, 1)
    state = k.variable(0)
    line_feeds = k.variable(0)
    after_last_step = k.variable(0)
    for strip_loop in whole_and_ragged(k, k.index(text.shape[0]), _STRIP):
        with strip_loop as (start, count):
            is_mark = ~(text.vector(start, count=count, lanes=_STRIP) - ord("0")).within(10)
            if count is not None:
                is_mark &= k.first_lanes(count, _STRIP)
            marks = k.variable(k.mask_bits(is_mark).astype(INT64))
            with k.repeat() as leave_if:
                leave_if(marks.value.equals(0))
                position = start + k.trailing_zeros(marks.value)
                byte = text.load(position).astype(INT64)
                column = k.select(position > after_last_step.value, byte + 256, byte)
                state.value = steps.moved(column).load(state.value).astype(INT64)
                line_feeds.value += byte.equals(ord("\n")).astype(INT64)
                after_last_step.value = position + 1
                marks.value &= marks.value - 1
    out.store(0, value=state.value)
    out.store(1, value=line_feeds.value)
