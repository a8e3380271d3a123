"""The generated page of ops."""

from scripts.list_ops import PATH, page
from tilewright.frontends.onnx.rules import RULES


def test_the_page_is_current_and_lists_every_rule():
    text = PATH.read_text(encoding="utf-8")
    assert text == page(), "run `python -m scripts.list_ops`"
    assert [name for name in RULES if f"`{name}`" not in text] == []
