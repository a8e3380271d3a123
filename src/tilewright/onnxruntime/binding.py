"""`IOBinding`: the inputs and outputs of a session's runs, named once."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import Error
from tilewright.onnxruntime.descriptions import type_name
from tilewright.onnxruntime.errors import WrongType, WrongValue, not_offered
from tilewright.onnxruntime.options import RunOptions
from tilewright.onnxruntime.values import OrtValue, array_at, check_device, unwrapped

if TYPE_CHECKING:
    from tilewright.onnxruntime.session import InferenceSession

__all__ = ["IOBinding"]


class IOBinding:
    """The inputs and outputs bound to a session. Memory is shared wherever ONNX Runtime shares it.

    A contiguous input is read where it lies, at each run, and any other is copied when it is bound. A result is copied
    into its output's memory, which is the caller's or else that of the first run's result.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._feeds: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._buffers: dict[str, np.ndarray] = {}
        """The caller's memory, for the outputs that have some."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._session._feedable:
            raise WrongValue(f"The model has no input named {name!r}. Its inputs are {list(self._session._feedable)}.")
        is_array = isinstance(arr_on_cpu, np.ndarray)
        self._feeds[name] = np.asarray(arr_on_cpu, order="C") if is_array else arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrapped(_checked(ortvalue)))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, the next run gives a new array, which later runs fill again if it fits."""
        check_device(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None))
        elif element_type is None or shape is None:
            raise WrongValue(f"The output {name!r} has a buffer_ptr, so it needs an element_type and a shape too.")
        else:
            self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, shape, element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = _checked(ortvalue)
        if ortvalue.is_tensor():
            self._buffers[name] = ortvalue.numpy()
        else:
            self._buffers.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(unwrapped(value)) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffers.clear()

    def synchronize_inputs(self) -> None:
        """A CPU's memory needs no synchronising."""

    def synchronize_outputs(self) -> None:
        """A CPU's memory needs no synchronising."""

    def _run(self, run_options: RunOptions | None) -> None:
        """Run the session. As in ONNX Runtime, every failure is a RuntimeError. A failed run changes no output."""
        if not self._outputs:
            raise WrongValue("Error in execution: At least one output should be requested.")
        try:
            names = list(self._outputs)
            results = dict(zip(names, self._session._run(names, self._feeds, run_options)))
            for name, buffer in self._buffers.items():
                _check_fits(name, results[name], buffer)
        except Error as error:
            raise WrongValue(f"Error in execution: {error}") from None
        for name, result in results.items():
            held = unwrapped(self._outputs[name])
            if _can_hold(held, result):
                held[...] = result
            else:
                self._outputs[name] = OrtValue(result)

    def __getattr__(self, name: str) -> Any:
        raise not_offered("IOBinding", name)


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise WrongType(f"ortvalue is a {type(value).__name__}, but must be an OrtValue of this module.")
    return value


def _can_hold(held: object, result: object) -> bool:
    if not isinstance(held, np.ndarray) or not isinstance(result, np.ndarray):
        return False
    return held.dtype == result.dtype and held.shape == result.shape and held.flags.writeable


def _check_fits(name: str, result: object, buffer: np.ndarray) -> None:
    if not isinstance(result, np.ndarray):
        raise WrongValue(f"The output {name!r} is not a tensor, so it cannot be bound to memory.")
    if result.dtype != buffer.dtype:
        types = f"Actual: ({type_name(buffer.dtype)}) , expected: ({type_name(result.dtype)})"
        raise WrongValue(f"Unexpected output data type. {types}, for output: {name}")
    if result.shape != buffer.shape:
        raise WrongValue(f"The output {name!r} has shape {result.shape}, but is bound with shape {buffer.shape}.")
    if not buffer.flags.writeable:
        raise WrongValue(f"The output {name!r} is bound to read-only memory.")
