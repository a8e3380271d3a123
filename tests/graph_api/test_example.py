"""The Wildcard example and the manual's page, run as a reader would."""

import re
from pathlib import Path

import numpy as np

from examples import wildcard
from tests.graph_api.building import assert_close, convolved, normal


def test_the_example_runs_a_network_around_its_own_op(capsys):
    wildcard.main()
    assert "images (2, 45, 60, 3) give scores (2, 10)" in capsys.readouterr().out
    weights, image = wildcard.seeded_weights(np.random.default_rng(1)), normal(2, 9, 7, 3)
    active = np.maximum(convolved(image, weights[wildcard.FIRST_WEIGHTS]), 0)
    expected = (np.sort(active) @ weights[wildcard.SECOND_WEIGHTS][0, 0]).mean((1, 2))
    assert_close(wildcard.Network(wildcard.build(), weights)(image), expected)


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/graph.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks), names)
    assert names["result"].numpy().shape == (1, 16, 32, 32)
    assert np.array_equal(names["out"], names["result"].numpy())
    assert_close(names["values"][names["pooled"].id].numpy(), names["out"].mean((2, 3), np.float64))
