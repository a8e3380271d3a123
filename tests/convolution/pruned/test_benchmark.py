"""The benchmark's table and plot. No test looks at a time."""

from xml.etree import ElementTree

from benchmarks import pruning


def row(zeros, ours):
    seconds = {pruning.DENSE: 0.008, pruning.OURS: ours, "ONNX Runtime": 0.012, "OpenVINO": 0.010}
    return {"model": "net", "threads": 1, "zeros": zeros, "seconds": seconds, "difference": 1e-6}


ROWS = [row(0, 0.008), row(0.9, 0.002)]


def test_the_table_rates_a_model_against_the_faster_peer_and_its_dense_self():
    assert "| net | 1 | 90% | 2.00 | 12.00 | 10.00 | 5.00 | 4.00 |" in pruning.table(ROWS)


def test_the_plot_has_a_line_for_each_engine():
    lines = ElementTree.fromstring(pruning.drawing(ROWS)).findall("{*}polyline")
    assert [line.get("stroke") for line in lines] == list(pruning.COLOURS.values())
    assert lines[0].get("points").endswith(f",{pruning.TOP}")
