"""Runs a model that Tilewright refuses on the real ONNX Runtime, if that is installed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from enum import Enum
from types import ModuleType
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.onnxruntime import environment, errors, real
from tilewright.onnxruntime.descriptions import Description, ModelMetadata, NodeArg
from tilewright.onnxruntime.options import RunOptions, SessionOptions
from tilewright.onnxruntime.providers import CPU

_SWITCH = "TILEWRIGHT_FALLBACK"


class FallbackWarning(RuntimeWarning):
    """A session runs on the real ONNX Runtime, because Tilewright refused its model."""


def fallback_engine() -> ModuleType | None:
    """The real package, unless it is absent or the fallback is switched off."""
    return real.load() if _is_on() else None


def leave_optimising_to_real_package(options: SessionOptions, caller: str) -> None:
    """Refuse a session that one of the real package's tools makes for its optimised file, if it can fall back.

    Tilewright would write the model unchanged, and a tool such as `quant_pre_process` would silently fold nothing.
    """
    if options.optimized_model_filepath and _is_on() and real.has_file(caller):
        raise UnsupportedError(f"{os.path.basename(caller)} asks for the file that ONNX Runtime's optimiser writes.")


def advice() -> str:
    """What to tell the user when Tilewright refuses a model, and the session cannot fall back."""
    if _is_on():
        return "With the onnxruntime package installed, this session would fall back to it."
    return f"{_SWITCH}=0 keeps this session from falling back to ONNX Runtime."


def _is_on() -> bool:
    return environment.is_switched_on(_SWITCH, default=True)


class RealSession:
    """The real session, which takes our options and raises our exceptions."""

    def __init__(self, engine: ModuleType, source: str | bytes, options: SessionOptions, **keywords: Any) -> None:
        self._engine = engine
        if environment.seed is not None:
            engine.set_seed(environment.seed)
        with _our_exceptions():
            self._weights = {name: engine.OrtValue.ortvalue_from_numpy(x) for name, x in options._initializers.items()}
            self._session = engine.InferenceSession(source, self._session_options(options), [CPU], **keywords)

    def describe(self) -> Description:
        session = self._session
        metadata = self._session.get_modelmeta()
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        inputs, outputs, overridable = (
            [NodeArg(arg.name, arg.type, tuple(arg.shape or ()), None) for arg in group] for group in groups
        )
        copied = ModelMetadata(**{field.name: getattr(metadata, field.name) for field in fields(ModelMetadata)})
        return Description(inputs, outputs, overridable, copied)

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        with _our_exceptions(), self._run_options(options) as theirs:
            return list(self._session.run(names, dict(feeds), theirs))

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def _session_options(self, ours: SessionOptions) -> Any:
        theirs = self._with_values(self._engine.SessionOptions(), ours)
        for key, value in ours._entries.items():
            theirs.add_session_config_entry(key, value)
        for name, size in ours._sizes_by_name.items():
            theirs.add_free_dimension_override_by_name(name, size)
        for denotation, size in ours._sizes_by_denotation.items():
            theirs.add_free_dimension_override_by_denotation(denotation, size)
        for library in ours._libraries:
            theirs.register_custom_ops_library(library)
        for name, value in self._weights.items():
            if name in ours._external_initializers:
                theirs.add_external_initializers([name], [value])
            else:
                theirs.add_initializer(name, value)
        if files := ours._files:
            sizes = [len(file) for file in files.values()]
            theirs.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
        return theirs

    @contextmanager
    def _run_options(self, ours: RunOptions | None) -> Iterator[Any]:
        """The real options for one run. Setting `ours.terminate` during the run reaches them."""
        if ours is None:
            yield None
            return
        theirs = self._engine.RunOptions()
        ours._real_options.append(theirs)
        try:
            for key, value in ours._entries.items():
                theirs.add_run_config_entry(key, value)
            yield self._with_values(theirs, ours)
        finally:
            ours._real_options.remove(theirs)

    def _with_values(self, theirs: Any, ours: SessionOptions | RunOptions) -> Any:
        """Copy the options that the program has set."""
        for name, value in list(vars(ours).items()):
            if not name.startswith("_"):
                if isinstance(value, Enum):
                    value = getattr(getattr(self._engine, type(value).__name__), value.name)
                setattr(theirs, name, value)
        return theirs


@contextmanager
def _our_exceptions() -> Iterator[None]:
    """Turn the real package's exceptions into ours, which the program's `except` clauses name."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.endswith("onnxruntime_pybind11_state"):
            name = type(error).__name__
            raise (getattr(errors, name) if name in errors.__all__ else errors.Fail)(str(error)) from None
        raise
