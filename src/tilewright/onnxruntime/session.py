"""ONNX Runtime's session, around a Tilewright model."""

import logging
import os
import sys
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from numpy import ndarray

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.model import Model, run_timed
from tilewright.onnxruntime import fallback
from tilewright.onnxruntime.background import Callback, run_in_background
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.descriptions import ModelMetadata, NodeArg
from tilewright.onnxruntime.errors import Fail, InvalidArgument, InvalidGraph, WrongType, not_offered, translated
from tilewright.onnxruntime.feeds import as_arrays, check_feeds, check_required
from tilewright.onnxruntime.loading import load
from tilewright.onnxruntime.options import RunOptions, SessionOptions
from tilewright.onnxruntime.providers import CPU, ProviderOptions, Providers, check_providers
from tilewright.onnxruntime.tracing import Trace
from tilewright.onnxruntime.values import OrtValue, unwrapped
from tilewright.runtime.interruption import Interrupted, interruptible
from tilewright.support.forking import lock

_SHRINK = "memory.enable_memory_arena_shrinkage"
_TERMINATED = "Exiting due to terminate flag being set to true."


class InferenceSession:
    """A loaded model, which many threads may run at once. Like ONNX Runtime's, it ignores unknown keywords.

    Programs read the real session's private attributes, such as `_model_path` and `_providers`, so they are here too.
    """

    _model: Model
    _real_session: fallback.RealSession | None = None
    """The real ONNX Runtime's session, once Tilewright has refused the model."""
    _trace: Trace | None = None

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        try:
            check_providers(providers, provider_options)
        except InvalidArgumentError as error:
            # ONNX Runtime goes on with the CPU, so programs in use have such mistakes.
            if isinstance(error, TypeError) or not int(kwargs.get("enable_fallback", 1)):
                raise
            warnings.warn(f"{error} Falling back to {CPU!r}.", stacklevel=2)
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise WrongType(f"A model is loaded from a path or bytes, not from a {type(path_or_bytes).__name__}.")
        if not isinstance(sess_options, SessionOptions | None):
            raise WrongType(f"sess_options is {sess_options!r}, but must be a SessionOptions of this module.")
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_bytes = self._source if isinstance(self._source, bytes) else None
        self._model_path = self._source if isinstance(self._source, str) else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options._snapshot()
        self._keywords = kwargs
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}

        trace = Trace(self._sess_options.profile_file_prefix) if self._sess_options.enable_profiling else None
        self._profiling_start_time_ns = trace.start_time_ns if trace else 0
        started = time.perf_counter()
        try:
            fallback.leave_optimising_to_real_package(self._sess_options, caller=sys._getframe(1).f_code.co_filename)
            self._model, description = load(self._source, self._sess_options)
        except (UnsupportedError, InvalidGraph) as refusal:
            description = self._fall_back(refusal).describe()
        self._inputs_meta, self._outputs_meta, self._overridable_initializers, self._model_meta = description
        self._feedable = {arg.name: arg for arg in (*self._inputs_meta, *self._overridable_initializers)}
        self._output_names = [arg.name for arg in self._outputs_meta]
        if trace is not None and self._real_session is None:
            trace.add_phase("session_initialization", started)
            # A trace that is never ended is written when its session goes.
            self._trace = trace
            self._write_trace = weakref.finalize(self, trace.write)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Run the model, and return the named outputs, or all of them if none is named."""
        # A streaming model's whole run takes tens of microseconds. So the model checks the feeds, as it must anyway,
        # and only a run that fails pays for finding ONNX Runtime's words.
        if type(input_feed) is not dict:
            _check_mapping(input_feed)
        if type(output_names) is str:
            raise WrongType(f"output_names is {output_names!r}, but must be a list of names, or None.")
        if run_options is not None:
            _check_run_options(run_options)
        if self._real_session is not None:
            feeds = {name: unwrapped(value) for name, value in input_feed.items()}
            return self._real_session.run(output_names, feeds, run_options)
        for value in input_feed.values():
            if type(value) is not ndarray:
                input_feed = as_arrays(input_feed, self._feedable)
                break
        try:
            results = self._run_model(input_feed) if run_options is None else self._run_under(run_options, input_feed)
        except Interrupted:
            raise Fail.saying(_TERMINATED) from None
        except Error as error:
            failure = translated(error, Fail)
        else:
            if not output_names and len(results) == len(self._output_names):
                return [*results.values()]
            try:
                return [results[name] for name in output_names or self._output_names]
            except KeyError as error:
                raise InvalidArgument.saying(f"Invalid output name:{error.args[0]}") from None
        check_feeds(input_feed, self._inputs_meta, self._feedable)
        if not isinstance(failure, UnsupportedError):
            raise failure
        # Ops meet their types and shapes in a run, so a refusal may come this late.
        return self._fall_back(failure).run(output_names, input_feed, run_options)

    # As in ONNX Runtime, the other ways to run do not go through a subclass's own `run`.
    _run = run

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread runs the model, and then calls `callback(outputs, user_data, error)`."""
        _check_mapping(input_feed)
        check_required(input_feed, self._inputs_meta)
        if not callable(callback):
            raise WrongType(f"callback is {callback!r}, but must be a function.")
        run_in_background(partial(self._run, output_names, dict(input_feed), run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InvalidArgumentError("IOBinding must be used with the session that created it.")
        iobinding._run(run_options)

    def end_profiling(self) -> str:
        """Write the trace, and give its file's name. That is empty if no profile is being taken."""
        own_file = "" if self._trace is None else self._write_trace() or ""
        self._trace = None
        return own_file if self._real_session is None else self._real_session.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """Do nothing: this switches ONNX Runtime's fallback between providers, and there is only one here."""

    def disable_fallback(self) -> None:
        """Do nothing: this switches ONNX Runtime's fallback between providers, and there is only one here."""

    def __getattr__(self, name: str) -> Any:
        raise not_offered("InferenceSession", name)

    def _run_model(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if (trace := self._trace) is None:
            return self._model.run(feeds)
        started = time.perf_counter()
        results, steps = run_timed(self._model, feeds)
        trace.add_run(started, steps)
        return results

    def _run_under(self, options: RunOptions, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with interruptible(lambda: options.terminate):
            results = self._run_model(feeds)
        if options._entries.get(_SHRINK):
            self._model.release()
        return results

    def _fall_back(self, refusal: Error) -> fallback.RealSession:
        """Hand the model to the real ONNX Runtime for good, with one warning, or else raise the refusal."""
        if (engine := fallback.fallback_engine()) is None:
            if isinstance(refusal, UnsupportedError):
                refusal = type(refusal)(f"{refusal} {fallback.advice()}")
            raise refusal from None
        real_session = fallback.RealSession(engine, self._source, self._sess_options, **self._keywords)
        with lock:  # Several threads may have met the refusal at once.
            is_first = self._real_session is None
            real_session = self._real_session = self._real_session or real_session
        if is_first:
            cause = str(refusal).split(" : ", 3)[-1]
            message = f"This session runs on ONNX Runtime, because Tilewright refused its model: {cause}"
            logging.getLogger("tilewright").info(message)
            warnings.warn(message, fallback.FallbackWarning, stacklevel=3)
        return real_session


def _check_mapping(input_feed: object) -> None:
    if not isinstance(input_feed, Mapping):
        raise WrongType(f"input_feed is a {type(input_feed).__name__}, but must be a dict of arrays by name.")


def _check_run_options(options: RunOptions) -> None:
    if not isinstance(options, RunOptions):
        raise WrongType(f"run_options is {options!r}, but must be a RunOptions of this module.")
    if options.terminate:
        raise Fail.saying(_TERMINATED)
