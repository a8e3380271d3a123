"""An ONNX model as a program, after the passes, with the runners that plan it."""

from dataclasses import replace
from functools import lru_cache, partial

from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Program
from tilewright.compiler.runner import Runner
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.loading.options import Options
from tilewright.runtime.planner import Settings


class Translation:
    def __init__(self, message: Message, storage: Storage, options: Options, settings: Settings) -> None:
        imported = import_model(message, storage, options.outputs)
        self.inputs = imported.inputs
        self.outputs = imported.outputs
        self.defaults = imported.defaults
        self.program = optimise(imported.program, settings.exact)
        self.runner = Runner.of(self.program, settings)
        # The weights as they were before folding are kept only if a caller could replace some.
        original = imported.program if self.defaults else self.program
        self.overriding = lru_cache(4)(partial(_with_inputs, original, settings))
        """Gives the runner that takes the constants with these ids as further inputs."""

    def release(self) -> None:
        self.runner.release()
        self.overriding.cache_clear()


def _with_inputs(program: Program, settings: Settings, tensors: tuple[int, ...]) -> Runner:
    constants = {tensor: value for tensor, value in program.constants.items() if tensor not in tensors}
    program = replace(program, inputs=program.inputs + tensors, constants=constants)
    return Runner.of(optimise(program, settings.exact), settings)
