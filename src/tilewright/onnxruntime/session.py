"""ONNX Runtime's session, around a Tilewright model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from numpy import ndarray

from tilewright.errors import Error, InvalidArgumentError
from tilewright.onnxruntime.descriptions import ModelMetadata, NodeArg
from tilewright.onnxruntime.errors import Fail, InvalidArgument, WrongType, not_offered, translated
from tilewright.onnxruntime.feeds import as_arrays, check_feeds
from tilewright.onnxruntime.loading import Source, load
from tilewright.onnxruntime.options import RunOptions, SessionOptions
from tilewright.onnxruntime.providers import CPU, ProviderOptions, Providers, check_providers

_SHRINK = "memory.enable_memory_arena_shrinkage"


class InferenceSession:
    """It may be run from many threads at once. Like ONNX Runtime's, it ignores keywords that it does not know."""

    def __init__(
        self,
        path_or_bytes: Source,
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
        self._options = SessionOptions() if sess_options is None else sess_options
        self._model, description = load(path_or_bytes, self._options)
        self._inputs, self._outputs, self._overridable, self._metadata = description
        self._feedable = {arg.name: arg for arg in (*self._inputs, *self._overridable)}
        self._output_names = [arg.name for arg in self._outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[ndarray]:
        """The outputs that are named, or all of them if none is."""
        # A streaming model's whole run takes tens of microseconds. So the model checks the feeds, as it must anyway,
        # and only a run that fails pays for finding ONNX Runtime's words.
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise WrongType(f"input_feed is a {type(input_feed).__name__}, but must be a dict of arrays by name.")
        if type(output_names) is str:
            raise WrongType(f"output_names is {output_names!r}, but must be a list of names, or None.")
        for value in input_feed.values():
            if type(value) is not ndarray:
                input_feed = as_arrays(input_feed, self._feedable)
                break
        if run_options is not None:
            _check_run_options(run_options)
        try:
            results = self._model.run(input_feed)
        except Error as error:
            failure = translated(error, Fail)
        else:
            if run_options is not None and run_options._entries.get(_SHRINK):
                self._model.release()
            try:
                return [results[name] for name in output_names or self._output_names]
            except KeyError as error:
                raise InvalidArgument.saying(f"Invalid output name:{error.args[0]}") from None
        check_feeds(input_feed, self._inputs, self._feedable)
        raise failure

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """With one provider, there is no other to fall back on."""

    def disable_fallback(self) -> None:
        """With one provider, there is no other to fall back on."""

    def __getattr__(self, name: str) -> Any:
        raise not_offered("InferenceSession", name)


def _check_run_options(options: RunOptions) -> None:
    if not isinstance(options, RunOptions):
        raise WrongType(f"run_options is {options!r}, but must be a RunOptions of this module.")
    if options.terminate:
        raise Fail.saying("Exiting due to terminate flag being set to true.")
