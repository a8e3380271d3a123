"""The README's chart shows the figures of the manual."""

from scripts import draw_speed


def test_the_chart_is_current():
    assert draw_speed.CHART.read_text("utf-8") == draw_speed.chart(), "Run python -m scripts.draw_speed"
