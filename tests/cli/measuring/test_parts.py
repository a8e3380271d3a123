"""The scores in a detector's output are measured apart from its boxes, and other outputs stay whole."""

import numpy as np
import pytest

from tilewright.cli.measuring.agreement import Agreement, Pair
from tilewright.cli.measuring.parts import find_parts

ANCHORS = 300


def uniform(count, high, low=0):
    return np.random.default_rng(count).uniform(low, high, (ANCHORS, count))


def scores(count):
    """Nearly all are close to 0. Only the first two classes are ever found."""
    values = uniform(count, 1e-3)
    values[7, :2] = 0.9
    return values


def integers(high):
    return np.floor(uniform(1, high))


KEYPOINT = [uniform(2, 640), uniform(1, 1)]
HEADS = {
    "one class": ([uniform(4, 640), scores(1)], ["0:4", "4"]),
    "80 classes": ([uniform(4, 640), scores(80)], ["0:4", "4:84"]),
    "undecoded boxes": ([uniform(4, 3, -1), scores(81)], ["0:4", "4:85"]),
    "undecoded boxes, one class": ([uniform(4, 2, -1), scores(1), uniform(1, 1)], ["0:4", "4:6"]),
    "boxes as shares of the image": ([uniform(4, 1), scores(80)], ["0:4", "4:84"]),
    "masks": ([uniform(4, 640), scores(3), uniform(32, 3, -3)], ["0:4", "7:39", "4:7"]),
    "pose": ([uniform(4, 640), scores(1), *KEYPOINT * 2], ["0:4 5:7 8:10", "4 7 10"]),
    "after NMS": ([uniform(4, 320), uniform(1, 1), integers(80)], ["0:4 5", "4"]),
    "after NMS, with few classes": ([uniform(4, 32), uniform(1, 1), integers(7)], ["0:4 5", "4"]),
    "scores cut at a threshold": ([uniform(4, 640), scores(1).round(1)], ["0:4", "4"]),
}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_scores_are_one_part(head, is_transposed):
    columns, expected = HEADS[head]
    x = np.hstack(columns)
    parts = find_parts([x.T[None] if is_transposed else x[None]])
    before = ":, " if is_transposed else ":, :, "
    assert list(map(str, parts)) == [f"[{before}{runs}]" for runs in expected]


@pytest.mark.parametrize("size", [1, 40])
def test_a_channel_that_is_nearly_always_shut_is_no_part(size):
    features = np.maximum(np.random.default_rng(0).standard_normal((20, 1, 64)), 0) * size
    features[:, :, 9] = 0
    features[3, :, 9] = 0.01
    assert find_parts(list(features)) == []


def test_independent_probabilities_with_one_common_class_are_no_parts():
    x = scores(80)
    x[:, 0] = 0.9
    assert find_parts([x]) == []


def test_scores_are_found_when_the_first_samples_have_no_detections():
    found = np.hstack(HEADS["after NMS"][0])
    pairs = [Pair("", {"y": x}, {"y": x * [1, 1, 1, 1, 0, 1]}) for x in [found[:0]] * 10 + [found]]
    assert max(errors.rms_error for errors in Agreement(pairs).all_errors()) == 1
