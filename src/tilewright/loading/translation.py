"""An ONNX model as a program, after the passes, with the runners that plan it."""

from dataclasses import replace
from functools import lru_cache, partial

from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Program
from tilewright.compiler.runner import Runner, Units
from tilewright.compiler.single_copy import ShelvedProgram, make_recoverable
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.loading.options import Options
from tilewright.runtime.settings import Settings


class Translation:
    def __init__(self, message: Message, storage: Storage, options: Options, settings: Settings) -> None:
        imported = import_model(message, storage, options.outputs)
        self.inputs = imported.inputs
        self.outputs = imported.outputs
        self.defaults = imported.defaults
        program = optimise(imported.program, settings.exact)
        units = Units(program, settings)
        weights = make_recoverable(units)
        storage.make_recoverable(weights.block_of, program.constants.values())
        self.runner = Runner(units)
        self._program = ShelvedProgram(program, weights)
        # The weights as they were before folding are kept only if a caller could replace some.
        original = ShelvedProgram(imported.program, weights) if self.defaults else self._program
        self.overriding = lru_cache(4)(partial(_with_inputs, original, settings))
        """Gives the runner that takes the constants with these ids as further inputs."""

    @property
    def program(self) -> Program:
        """The program after the passes. While the caller keeps it, packed weights are in memory twice."""
        return self._program.recovered()

    def release(self) -> None:
        self.runner.release()
        self.overriding.cache_clear()


def _with_inputs(original: ShelvedProgram, settings: Settings, tensors: tuple[int, ...]) -> Runner:
    program = original.recovered()
    constants = {tensor: value for tensor, value in program.constants.items() if tensor not in tensors}
    program = replace(program, inputs=program.inputs + tensors, constants=constants)
    return Runner.of(optimise(program, settings.exact), settings)
