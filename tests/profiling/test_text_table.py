"""Tables fit their width."""

import pytest

from tilewright.profiling.text_table import Column, table_lines


@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("/encoder/layer.{}/attention/self/{}/MatMul", "layer.0/query"),
        ("model.backbone.stages.{}.{}.conv.weight", "stages.0.query"),
    ],
)
def test_a_long_name_keeps_what_tells_it_from_the_others(pattern, first):
    rows = [{"name": pattern.format(number, kind)} for number in range(4) for kind in ("query", "key", "value")]
    _, *lines = table_lines([Column("name", least_width=14, keeps_end=True)], rows, 14, ())
    assert lines[0] == [first] and len({line for (line,) in lines}) == len(rows)
