"""The example's network learns, and its loss follows eager mode's."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("skimage")

from examples import training


def test_the_loss_falls_as_in_eager_mode(capsys):
    eager, ours = training.main(epochs=3)
    assert ours.losses == pytest.approx(eager.losses, rel=0.02)
    assert ours.losses[-1] < 0.6 * ours.losses[0]
    assert "Held-out accuracy" in capsys.readouterr().out
