"""The Wildcard example, run as a reader would."""

import numpy as np

from examples import wildcard
from tests.graph.building import assert_close, convolved, normal


def test_the_example_runs_a_network_around_its_own_op(capsys):
    wildcard.main()
    assert "images (2, 45, 60, 3) give scores (2, 10)" in capsys.readouterr().out
    weights, image = wildcard.seeded_weights(np.random.default_rng(1)), normal(2, 9, 7, 3)
    active = np.maximum(convolved(image, weights[wildcard.FIRST_WEIGHTS]), 0)
    expected = (np.sort(active) @ weights[wildcard.SECOND_WEIGHTS][0, 0]).mean((1, 2))
    assert_close(wildcard.Network(wildcard.build(), weights)(image), expected)
