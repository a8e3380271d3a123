"""Runs a reference and a candidate on the same samples, and reports their errors and times."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.outputs import tensors_of
from tilewright.cli.measuring.agreement import Agreement, Errors, OutputErrors, Outputs
from tilewright.cli.measuring.comparison import time_in_turns
from tilewright.cli.terminal import describe_speed, finite, show, show_table
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.tensors import TensorInfo

_WORST_SHOWN = 3
_TIMED_SECONDS = 0.5


class Candidate:
    """A model that takes and gives tensors under the reference's names. Those whose names differ go by order."""

    def __init__(self, model: tw.Model, reference: tw.Model) -> None:
        self._model = model
        self._inputs = _matched("inputs", reference.inputs, model.inputs)
        self._outputs = _matched("outputs", reference.outputs, model.outputs)

    def run(self, feeds: Feeds) -> Outputs:
        results = self._model.run(self._own_feeds(feeds))
        return tensors_of({name: results[own_name] for name, own_name in self._outputs.items()})

    def times_beside(self, reference: tw.Model, feeds: Feeds) -> "Times":
        calls = partial(reference.run, feeds), partial(self._model.run, self._own_feeds(feeds))
        return Times(*time_in_turns(calls, _TIMED_SECONDS, pauses=False))

    def _own_feeds(self, feeds: Feeds) -> Feeds:
        return {self._inputs[name]: x for name, x in feeds.items()}


def _matched(kind: str, reference: Sequence[TensorInfo], candidate: Sequence[TensorInfo]) -> dict[str, str]:
    """The candidate's name for each of the reference's inputs or outputs."""
    wanted = [info.name for info in reference]
    offered = [info.name for info in candidate]
    if kind == "outputs" and set(wanted) < set(offered):
        return dict(zip(wanted, wanted))
    if len(wanted) != len(offered):
        raise InvalidArgumentError(f"The reference has the {kind} {wanted}, but the candidate has {offered}.")
    others = (name for name in offered if name not in wanted)
    return {name: name if name in offered else next(others) for name in wanted}


class Times(NamedTuple):
    """The median seconds of a run."""

    reference: float
    candidate: float

    @property
    def gain(self) -> float:
        return self.reference / self.candidate


def show_report(agreement: Agreement, times: Times) -> None:
    rows = [row for output in agreement.outputs.values() for row in _rows(output)]
    titles = ["Output", "RMS error", "Max error", "Top-1 agreement"]
    columns = len(titles) if any(row[-1] for row in rows) else len(titles) - 1
    show_table(titles[:columns], [row[:columns] for row in rows])
    for name, output in agreement.outputs.items():
        if output.other_shapes:
            show(f"{name} differs in shape on {output.other_shapes} of the samples. Missing elements count as 0.")
    if agreement.samples > 1 and (worst := agreement.worst_samples(_WORST_SHOWN)):
        show()
        rows = [[row.title, row.output, f"{row.rms_error:.3g}"] for row in worst]
        show_table(["Worst samples", "Output", "RMS error"], rows, text_columns=2)
    show(f"\nThe reference takes {times.reference * 1e3:.3f} ms, and the candidate {times.candidate * 1e3:.3f} ms.")
    show(f"The candidate is {describe_speed(times.gain)} the reference.")


def _rows(output: OutputErrors) -> Iterable[list[str]]:
    def figures(errors: Errors) -> list[str]:
        return [f"{errors.rms_error:.3g}", f"{errors.max_error:.3g}"]

    agreeing = output.top1_agreement
    yield [output.whole.name, *figures(output.whole), "" if agreeing is None else f"{agreeing:.1%}"]
    for _, errors in output.parts:
        yield [f"  {errors.name}", *figures(errors), ""]


def show_json(facts: Mapping[str, Any], agreement: Agreement, times: Times) -> None:
    """Print one object, which starts with `facts`."""

    def figures(errors: Errors) -> dict[str, Any]:
        return {"name": errors.name, "rms_error": finite(errors.rms_error), "max_error": finite(errors.max_error)}

    outputs = [
        {
            **figures(output.whole),
            "top1_agreement": output.top1_agreement,
            "other_shapes": output.other_shapes,
            "parts": [figures(errors) for _, errors in output.parts],
        }
        for output in agreement.outputs.values()
    ]
    worst = [
        {"name": row.title, "output": row.output, "rms_error": finite(row.rms_error)}
        for row in agreement.worst_samples(_WORST_SHOWN)
    ]
    record = {**facts, "samples": agreement.samples, "outputs": outputs, "worst_samples": worst}
    print(json.dumps(record | {"seconds": times._asdict(), "ratio": times.gain}, indent=2))
