"""Label files, and the ranking of classes."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli.files.labels import read_labels, top_classes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "tea\ncafé\n"),
        ("windows.txt", "tea\r\ncafé\r\n\r\n"),
        ("list.json", '["tea", "café"]'),
        ("map.json", '{"1": "café", "0": "tea"}'),
        ("keras.json", '{"0": ["n01", "tea"], "1": ["n02", "café"]}'),
        ("class_to_idx.json", '{"café": 1, "tea": 0}'),
        ("config.json", '{"depths": [2], "id2label": {"0": "tea", "1": "café"}}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_each_form_of_label_file_reads_the_same(name, content, encoding):
    Path(name).write_bytes(content.encode(encoding))
    assert read_labels(Path(name)) == ["tea", "café"]


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
def test_a_file_in_a_legacy_code_page_is_refused_with_its_line_and_the_remedy(encoding):
    Path("labels.txt").write_bytes("tea\r\ncafé\r\n".encode(encoding))
    with pytest.raises(tw.InvalidArgumentError, match="^labels.txt: line 2 is not Unicode.*UTF-8"):
        read_labels(Path("labels.txt"))


@pytest.mark.parametrize("name", ["labels.txt", "labels.json"])
def test_an_empty_file_is_refused(name):
    Path(name).write_bytes("\r\n".encode("utf-8-sig"))
    with pytest.raises(tw.InvalidArgumentError, match="holds no labels"):
        read_labels(Path(name))


@pytest.mark.parametrize("content", ["{", "3", '{"0": "tea", "2": "coffee"}', "[1, 2]", '{"a": 0, "b": 0}', "[[]]"])
def test_other_json_is_refused(content):
    Path("labels.json").write_text(content)
    with pytest.raises(tw.InvalidArgumentError, match="^labels.json: "):
        read_labels(Path("labels.json"))


@pytest.mark.parametrize("scores", [np.array([0.1, 0.7, 0.2]), np.log([0.1, 0.7, 0.2]) + 1000])
@pytest.mark.parametrize("shape", [(3,), (1, 3), (1, 3, 1, 1)])
def test_logits_and_probabilities_rank_alike(scores, shape):
    assert top_classes(scores.reshape(shape), ["a", "b", "c"], 2) == [
        [(1, "b", pytest.approx(0.7)), (2, "c", pytest.approx(0.2))]
    ]


@pytest.mark.parametrize("shape", [(1, 4), (2, 6), (1, 3, 3)])
def test_scores_that_do_not_match_the_labels_are_refused(shape):
    with pytest.raises(tw.InvalidArgumentError, match="3 labels"):
        top_classes(np.zeros(shape), ["a", "b", "c"], 1)
