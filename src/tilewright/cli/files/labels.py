"""Naming the classes that a classifier finds likeliest."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.cli.terminal import format_shape, show
from tilewright.errors import InvalidArgumentError


class Guess(NamedTuple):
    number: int
    label: str
    probability: float


def read_labels(path: Path) -> list[str]:
    """Read one label a line, or any form of JSON that `_labels_in` takes."""
    text = _text_of(path)
    if not text:
        raise InvalidArgumentError(f"{path}: the file holds no labels.")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in text.splitlines()]
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: it is not valid JSON: {error}") from None
    if (labels := _labels_in(table)) is None:
        raise InvalidArgumentError(
            f"{path}: labels in JSON must be a list of names, or a map between names and the numbers 0, 1, ..."
        )
    return labels


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        # DOS tools end a file with Ctrl-Z.
        return data.decode(json.detect_encoding(data)).replace("\x1a", "").rstrip()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{path}: line {line} is not Unicode text. Save the file as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{path}: cannot read labels: {getattr(error, 'strerror', None) or error}") from None


def _labels_in(table: Any) -> list[str] | None:
    """The labels in a list, in a map from class numbers or to them, or in a config with an `id2label`."""
    if isinstance(table, dict):
        table = table.get("id2label", table)
    if isinstance(table, dict):
        by_number = table
        if all(type(number) is int for number in table.values()):
            by_number = {str(number): name for name, number in table.items()}
        table = [by_number.get(str(number)) for number in range(len(table))]
    if not isinstance(table, list) or not table:
        return None
    # Keras gives each class as its WordNet id and then its name.
    labels = [entry[-1] if isinstance(entry, list) and entry else entry for entry in table]
    return labels if all(isinstance(label, str) for label in labels) else None


def top_classes(scores: np.ndarray, labels: Sequence[str], count: int) -> list[list[Guess]]:
    """The `count` likeliest classes of each item in the batch. Scores that are not yet probabilities get a softmax."""
    class_sizes = [size for size in (scores.shape[1:] or scores.shape) if size != 1] or [1]
    if class_sizes != [len(labels)]:
        raise InvalidArgumentError(
            f"There are {len(labels)} labels, but the model's first output, of shape {format_shape(scores.shape)}, "
            "does not hold one score for each."
        )
    return [
        [Guess(int(number), labels[number], float(row[number])) for number in np.argsort(-row, kind="stable")[:count]]
        for row in map(_probabilities, scores.astype(np.float64).reshape(-1, len(labels)))
    ]


def show_classes(guesses: Sequence[Guess]) -> None:
    for guess in guesses:
        show(f"  {guess.probability:.3f}  {guess.label} (class {guess.number})")


def _probabilities(scores: np.ndarray) -> np.ndarray:
    # A float16 softmax sums to 1 within about 1e-3.
    if scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2:
        return scores
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max())
    return weights / weights.sum()
