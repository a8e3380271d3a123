"""`tilewright bench --sparsity`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.reference import random
from tilewright.cli.measuring.pruning import pruned_copy

WEIGHTS = {"stem": random(16, 3, 1, 1), "body": random(20, 16, 1, 1)}


@pytest.fixture
def model(write_model):
    nodes = [helper.make_node("Conv", ["x", "stem"], ["t"]), helper.make_node("Conv", ["t", "body"], ["y"])]
    return write_model(nodes, {"x": [1, 3, 8, 8]}, ["y"], WEIGHTS)


def test_a_copy_loses_its_smallest_weights_but_not_its_stem(model):
    before = Path(model).read_bytes()
    stem, body = map(numpy_helper.to_array, onnx.load_from_string(pruned_copy(Path(model), 0.75)).graph.initializer)
    sizes = np.abs(WEIGHTS["body"])
    np.testing.assert_array_equal(body, np.where(sizes > np.quantile(sizes, 0.75), WEIGHTS["body"], 0))
    np.testing.assert_array_equal(stem, WEIGHTS["stem"])
    assert Path(model).read_bytes() == before


def test_each_share_gets_a_row_and_the_caveat(command, model):
    status, stdout, stderr = command("bench", model, "--sparsity", "0.5,0.9", "--seconds", 0)
    assert (status, stderr) == (0, "")
    assert [line.split()[0] for line in stdout.splitlines() if "%" in line] == ["50%", "90%"]
    assert "needs retraining" in stdout
    report = json.loads(command("bench", model, "--sparsity", "0.9", "--seconds", 0, "--json").stdout)
    assert [copy["zeros"] for copy in report["pruned"]] == [0.9]


@pytest.mark.parametrize("shares", ["90", "-0.1", "half", "0.5,", "nan"])
def test_bad_shares_are_refused(refusal, model, shares):
    assert "must be shares from 0 to 1" in refusal("bench", model, "--sparsity", shares)


def test_it_needs_something_to_prune(refusal, pair_model):
    assert "found nothing to prune" in refusal("bench", pair_model, "--sparsity", "0.5")
    assert "no --exact" in refusal("bench", pair_model, "--sparsity", "0.5", "--exact")
