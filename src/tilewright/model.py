"""A loaded model: it checks the caller's arrays, and runs them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import InvalidArgumentError, blame
from tilewright.frontends.onnx.containers import from_output
from tilewright.frontends.onnx.inputs import InputCheck
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.loading import model_cache, twfile
from tilewright.loading.archive import NotStoredError
from tilewright.loading.options import Options
from tilewright.loading.reading import read_source
from tilewright.loading.source import Source
from tilewright.loading.stored_runner import StoredRunner
from tilewright.runtime.machine import Machine
from tilewright.runtime.requests import RunLog
from tilewright.runtime.settings import Settings
from tilewright.runtime.step import Step
from tilewright.support import progress
from tilewright.support.forking import imported
from tilewright.support.pickling import check_version, versioned

if TYPE_CHECKING:
    from tilewright.compiler.program import Program
    from tilewright.compiler.runner import Runner
    from tilewright.loading.compiled_part import Catalogue
    from tilewright.loading.shapes import Shapes
    from tilewright.loading.translation import Translation
    from tilewright.profiling import Explanation


def load(
    path_or_bytes: str | os.PathLike[str] | bytes,
    *,
    threads: int | None = None,
    exact: bool = False,
    tune: bool = False,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    jit: bool = True,
) -> Model:
    """Load an ONNX model, or a `.tw` file that `Model.save` wrote.

    A path that ends in `.tw` names a program: load only trusted ones. From any other path, and from bytes, only the
    ONNX model is used.

    `threads` defaults to the cores that this process may use. `exact` rules out Winograd, FFT and the other rewrites
    that round differently. `tune` picks algorithms by timing them. `outputs` may name any tensors of the model.
    `precision` is "float32", or "fast" to allow 16-bit integer products.
    A `.tw` file keeps the options that it was saved with, except `threads`.
    With `jit=False`, nothing is compiled or planned: whatever the `.tw` file lacks raises `UnsupportedError`.
    """
    options = Options.checked(threads, exact, tune, outputs, precision)
    if isinstance(path_or_bytes, bytes | bytearray | memoryview):
        with blame("The model's bytes"):
            return Model(read_source(bytes(path_or_bytes), options, jit=bool(jit)))
    if not isinstance(path_or_bytes, str | os.PathLike):
        raise InvalidArgumentError(
            f"A model is loaded from a path or bytes, not from a {type(path_or_bytes).__name__}."
        )
    path = Path(path_or_bytes)
    with blame(path), progress.activity("loading the model"):
        return Model(read_source(path, options, jit=bool(jit)))


class Model:
    """A model, as `load` returns it. It takes inputs of any size that the model allows, from any number of threads."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.threads = source.settings.threads
        ports: Catalogue | Translation
        self._runner: Machine
        if source.compiled is not None:
            ports = source.compiled.catalogue
            self._runner = StoredRunner(source, source.compiled)
        else:
            ports = source.translation()
            self._runner = ports.runner
        self._inputs = ports.inputs
        self._outputs = ports.outputs
        self._defaults = dict(ports.defaults)
        self._checks = list(map(InputCheck, self._inputs))
        self._input_names = {info.name for info in self._inputs}
        self.inputs = list(self._inputs)
        self.outputs = list(self._outputs)
        if source.cache_entry is not None and source.storage.path is not None:
            # By the model's end, or the process's, all its templates are known, and no run waits for the disk.
            origin = source.storage.path.absolute()
            weakref.finalize(self, model_cache.update, source.cache_entry, source, origin, os.getpid())

    def __call__(self, *inputs: Any) -> Any:
        """Run on arrays in the order of `inputs`. The result is an array, or a tuple if there are several outputs."""
        results = self._runner.run(self._checked(inputs))
        if len(results) == 1:
            return from_output(self._outputs[0], results[0])
        return tuple(map(from_output, self._outputs, results))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on arrays by name, and give the outputs by name."""
        return self._run_by_name(inputs)

    def _run_by_name(self, inputs: Mapping[str, Any], log: RunLog | None = None) -> dict[str, np.ndarray]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InvalidArgumentError(f"run takes a dict of arrays by name, not a {type(inputs).__name__}.")
        runner = self._runner
        checks = self._checks
        if inputs.keys() != self._input_names:
            runner, checks = self._runner_for(inputs)
        # Each comprehension would add 3% to a tiny model's call.
        arrays = []
        for check in checks:
            arrays.append(check.take(inputs.get(check.name)))
        outputs = {}
        for info, result in zip(self._outputs, runner.run(arrays, None, log)):
            outputs[info.name] = from_output(info, result)
        return outputs

    def explain(self, *inputs: Any) -> Explanation:
        """Run several times, and report each step's ops, algorithm and time.

        The inputs are arrays in order, as for a call, or one dict of them by name, as for `run`.
        """
        if len(inputs) == 1 and isinstance(by_name := inputs[0], Mapping):
            runner, checks = self._runner_for(by_name)
            arrays = [check.take(by_name.get(check.name)) for check in checks]
        else:
            runner = self._runner
            arrays = self._checked(inputs)
        explain = imported("tilewright.profiling").explain
        return explain(lambda seconds: runner.traced(arrays, seconds)[1], self._source.settings)

    def save(
        self, path: str | os.PathLike[str], shapes: Shapes | None = None, targets: Sequence[str] | None = None
    ) -> None:
        """Compile the model to one `.tw` file, which `load` opens without compiling anything.

        `shapes` gives inputs' shapes by name, in which a pair is a range of sizes: `{"x": (1, 3, (32, 1280), 640)}`.
        An array in place of a shape is a sample, for an input whose values set shapes.
        A list of such dicts gives several samples. Sizes that were guessed or only sampled give a warning.
        `targets` names instruction sets, such as "avx2", which this CPU need not have. The default is its own.
        The file runs at other sizes and on other CPUs too, by compiling.
        """
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgumentError(f"A model is saved to a path, not to a {type(path).__name__}.")
        trials = imported("tilewright.loading.shapes").trials_of(self._inputs, shapes)
        imported("tilewright.loading.saving").save(self._source, Path(path), trials, targets).warn()

    def warm(self, shapes: Shapes | None = None) -> None:
        """Plan and compile for `shapes`, which are as in `save`, so that no later run at those sizes has to."""
        planning = imported("tilewright.loading.shapes")
        trials = planning.trials_of(self._inputs, shapes)
        try:
            coverage = planning.cover_trials(runner_of(self), trials, self._runner)
        except NotStoredError as missing:
            self._source.plan_again(f"it lacks {missing}")
            coverage = planning.cover_trials(runner_of(self), trials)
        coverage.warn()

    def release(self) -> None:
        """Free the memory that runs work in. The next run takes it again."""
        self._runner.release()
        self._source.release()

    def __getstate__(self) -> dict[str, Any]:
        source = self._source
        blocks = {place: bytes(block) for place, block in source.storage.blocks.items()}
        options = source.options._asdict()
        return versioned(source=source.graph, blocks=blocks, options=options, file=source.file, jit=source.jit)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("model", state)
        options = Options.checked(**state["options"])
        # Workers that can reach the model's .tw file load that, and so share its weights.
        source = twfile.read_again(state["file"], options, state.get("jit", True)) if state.get("file") else None
        Model.__init__(self, source or Source(state["source"], Storage(None, dict(state["blocks"])), options))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_signature, infos)) for infos in (self._inputs, self._outputs))
        return f"<Model ({inputs}) -> ({outputs})>"

    def _checked(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        if len(inputs) != len(self._inputs):
            names = [info.name for info in self._inputs]
            raise InvalidArgumentError(f"The model has the inputs {names}, but {len(inputs)} arrays were given.")
        return list(map(InputCheck.take, self._checks, inputs))

    def _runner_for(self, inputs: Mapping[str, Any]) -> tuple[Machine, list[InputCheck]]:
        """The runner that takes these names, which may replace initializers, and the checks of its inputs."""
        fed = self._fed_defaults(inputs)
        if not fed:
            return self._runner, self._checks
        self._source.plan_again("a run replaces an initializer")
        checks = [*self._checks, *(InputCheck(self._defaults[tensor]) for tensor in fed)]
        return self._source.translation().overriding(fed), checks

    def _fed_defaults(self, inputs: Mapping[str, Any]) -> tuple[int, ...]:
        names = [info.name for info in self._inputs]
        if unknown := inputs.keys() - names - {info.name for info in self._defaults.values()}:
            raise InvalidArgumentError(f"The model has no input named {unknown.pop()!r}. Its inputs are {names}.")
        for info in self._inputs:
            if info.name not in inputs and not info.is_optional:
                raise InvalidArgumentError(f"The input {info.name!r} is missing. The model's inputs are {names}.")
        return tuple(tensor for tensor, info in self._defaults.items() if info.name in inputs)


def source_of(model: Model) -> Source:
    return model._source


def program_of(model: Model) -> tuple[Program, Settings]:
    """The model's program after the passes, and the settings that it is compiled with."""
    return model._source.translation().program, model._source.settings


def runner_of(model: Model) -> Runner:
    return model._source.translation().runner


def run_timed(model: Model, inputs: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], list[Step]]:
    """The outputs of `model.run`, and the steps of that one run with their times."""
    log = RunLog(reports=True)
    results = model._run_by_name(inputs, log)
    return results, [replace(step, seconds=log.seconds.get(id(step), 0.0)) for step in log.steps]


def fingerprint(model: Model) -> str:
    """A hash that is equal for two models with the same graph, weights and options, whatever their threads."""
    source = model._source
    return source.digest(repr(source.options.deciding_results()))


def _signature(info: TensorInfo) -> str:
    wrapping = ("optional " if info.is_optional else "") + ("sequence of " if info.is_sequence else "")
    return f"{info.name!r}: {wrapping}{info.dtype}" + ("" if info.shape is None else str(list(info.shape)))
