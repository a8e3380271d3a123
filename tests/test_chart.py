"""The README's chart shows the figures of the manual."""

from scripts import draw_speed


def test_the_chart_is_current():
    assert draw_speed.CHART.read_text("utf-8") == draw_speed.chart(), "Run python -m scripts.draw_speed"


def test_a_panel_takes_its_column_and_its_cpu_from_the_first_table_of_its_section(tmp_path, monkeypatch):
    monkeypatch.setattr(draw_speed, "DOCS", tmp_path)
    other = "## Accuracy\n\n| Model | Threads | Ratio |\n|---|---|---|\n| a | 1 | 9 |\n\nFrom `x`, on a Zen.\n\n"
    table = "| Model | Threads | Ratio | ms |\n|---|---|---|---|\n| a.qdq | 1 | 1.5 | 7 |\n| a.qdq | 2 | 0.9 | 4 |"
    (tmp_path / "page.md").write_text(f"{other}## Speed\n\nWords.\n\n{table}\n\nFrom `y`, on a Xeon\n(2 GHz).\n")
    panel = draw_speed.read_panel(draw_speed.Source("title", "baseline", "page.md", "Speed"))
    assert (panel.cpu, panel.ratios) == ("a Xeon (2 GHz)", {"a": {"1": 1.5, "2": 0.9}})
