"""Takes a graph from Dynamo, and decides whether PyTorch must run all of it."""

import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.autograd import forward_ad

from tilewright.frontends.torch.formats import keep_formats
from tilewright.frontends.torch.interpolation import keep_interpolations
from tilewright.torch.options import Options, checked_options
from tilewright.torch.recording import pytorch_step, recorded_steps
from tilewright.torch.stitching import StitchedGraph

_GRADIENTS = "gradients are needed. For the speed-up, call the model under torch.no_grad() or torch.inference_mode()"
_TANGENTS = "forward-mode gradients are being computed"


class Backend:
    """What `backend="tilewright"` names."""

    __name__ = "tilewright"

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: Any = None,
    ) -> Callable[..., Any]:
        checked = checked_options(options or {}, mode)
        if reason := _why_not(module, inputs):
            return partial(self._run_in_pytorch, module, reason)
        keep_formats(module)
        keep_interpolations(module)
        traced = self._trace(module, inputs, checked)

        def run(*inputs: Any) -> Any:
            # Dynamo neither sees tangents nor guards on them, and the kernels would drop them.
            if forward_ad._current_level >= 0:
                return self._run_in_pytorch(module, _TANGENTS, *inputs)
            return traced(*inputs)

        return run

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        self._warned.clear()

    def _trace(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
        is_traced = False
        parameters = {PlainAOTInput(number) for number, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}

        def compile_traced(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            nonlocal is_traced
            is_traced = True
            return _compile(graph, parameters, options)

        # Tracing removes in-place ops, and gives a wrapper that updates changed inputs and restores views of them.
        trace = aot_autograd(
            inference_compiler=compile_traced,
            fw_compiler=lambda graph, _: make_boxed_func(partial(self._run_in_pytorch, graph, _GRADIENTS)),
            bw_compiler=lambda graph, _: make_boxed_func(graph),
            keep_inference_input_mutations=False,
        )
        try:
            return trace(module, inputs)
        except Exception as error:
            # Dynamo steers itself by its own exceptions, and a fault in our translation must not be hidden.
            if is_traced or isinstance(error, TorchDynamoException):
                raise
            summary = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            reason = f"torch cannot trace it without in-place ops ({type(error).__name__}: {summary})"
            return partial(self._run_in_pytorch, module, reason)

    def _run_in_pytorch(self, module: fx.GraphModule, reason: str, *inputs: Any) -> Any:
        # Python's own filter forgets what it has shown whenever Dynamo compiles, and a model may have many graphs.
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"Tilewright leaves this model to PyTorch, because {reason}.", stacklevel=1)
        started = time.perf_counter()
        outputs = module(*inputs)
        if (steps := recorded_steps()) is not None:
            steps.append(pytorch_step("a whole graph", "", reason, None, time.perf_counter() - started))
        return outputs


backend = Backend()


def _why_not(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    for x in inputs:
        if isinstance(x, torch.Tensor) and x.device.type != "cpu":
            return f"a tensor is on the device {x.device.type!r}, and not on the CPU"
    values = {node: node.meta.get("example_value") for node in module.graph.nodes}
    # An input may bring a history with it, even under no_grad.
    given = {id(value) for node, value in values.items() if node.op == "placeholder"}
    if any(getattr(value, "grad_fn", None) is not None and id(value) not in given for value in values.values()):
        return _GRADIENTS
    return ""


def _compile(module: fx.GraphModule, parameters: Collection[PlainAOTInput], options: Options) -> Callable[..., Any]:
    """`parameters` describes the inputs of Dynamo's graph that are a module's parameters. Tracing forgets that."""
    facts: Any = TracingContext.get().fw_metadata
    lasting = set(facts.static_input_indices).difference(facts.mutated_inp_runtime_indices)
    inputs = module.graph.find_nodes(op="placeholder")
    parameter_nodes = {node for node in inputs if node.meta.get("desc") in parameters}
    return make_boxed_func(StitchedGraph(module, lasting, parameter_nodes, options))
