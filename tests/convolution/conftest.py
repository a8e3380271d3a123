import pytest

from tilewright.convolution import selector
from tilewright.layers.stack import shared_stack


@pytest.fixture
def take_form(monkeypatch):
    """`take_form("fft", "by pixels")` leaves an algorithm only that form. The plain form's name is empty."""

    def forget_choices():
        shared_stack.cache_clear()
        selector.select.cache_clear()

    def take(algorithm, form):
        if form:
            monkeypatch.setitem(selector.ALGORITHMS, algorithm, selector.OTHER_FORMS[algorithm][form])
        monkeypatch.setitem(selector.OTHER_FORMS, algorithm, {})
        forget_choices()

    yield take
    forget_choices()
