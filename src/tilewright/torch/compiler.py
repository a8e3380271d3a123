"""Takes a graph from Dynamo, and decides whether PyTorch must run all of it."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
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
from tilewright.frontends.torch.saved_tensors import split_step
from tilewright.torch.backward import call_once_differentiable, with_pytorch_fallback
from tilewright.torch.options import Options, checked_options
from tilewright.torch.recording import pytorch_step, recorded_steps
from tilewright.torch.recycling import recycler
from tilewright.torch.stitching import StitchedGraph
from tilewright.torch.team import workspaces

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
        if reason := _why_not(inputs):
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
        recycler.release()

    def _trace(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
        compilers = _Compilers(inputs, options)
        # Tracing removes in-place ops, and gives a wrapper that updates changed inputs and restores views of them.
        trace = aot_autograd(
            inference_compiler=compilers.inference,
            partition_fn=compilers.split,
            fw_compiler=compilers.forward,
            bw_compiler=compilers.backward,
            keep_inference_input_mutations=False,
        )
        try:
            return partial(call_once_differentiable, trace(module, inputs))
        except Exception as error:
            # Dynamo steers itself by its own exceptions, and a fault in our translation must not be hidden.
            if compilers.has_begun or isinstance(error, TorchDynamoException):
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


def _why_not(inputs: Sequence[Any]) -> str:
    for x in inputs:
        if isinstance(x, torch.Tensor) and x.device.type != "cpu":
            return f"a tensor is on the device {x.device.type!r}, and not on the CPU"
    return ""


class _Compilers:
    """Compiles what tracing makes of one graph from Dynamo: a graph for inference, or the two of a training step."""

    def __init__(self, inputs: Sequence[Any], options: Options) -> None:
        self.has_begun = False
        self._options = options
        # Tracing forgets which inputs are a module's parameters.
        self._parameters = {PlainAOTInput(n) for n, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}
        self._arenas = workspaces()
        self._returned = 0

    def inference(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        self.has_begun = True
        facts: Any = TracingContext.get().fw_metadata
        lasting = set(facts.static_input_indices).difference(facts.mutated_inp_runtime_indices)
        inputs = module.graph.find_nodes(op="placeholder")
        parameters = {node for node in inputs if node.meta.get("desc") in self._parameters}
        return make_boxed_func(StitchedGraph(module, self._options, self._arenas, lasting, parameters))

    def split(self, joint: fx.GraphModule, inputs: Any, **keywords: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        self.has_begun = True
        self._returned = keywords["num_fwd_outputs"]
        return split_step(joint, inputs, **keywords)

    def forward(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        """The weights are plain inputs here and in `backward`, so an optimiser's step plans nothing again."""
        facts: Any = TracingContext.get().fw_metadata
        # The kernels overwrite no saved tensor, so a graph may be kept for a second backward pass.
        facts.bw_donated_idxs = []
        return make_boxed_func(StitchedGraph(module, self._options, self._arenas, returned=self._returned))

    def backward(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        (gradients,) = module.graph.output_node().args
        assert isinstance(gradients, list | tuple)
        saved = module.graph.find_nodes(op="placeholder")
        stitched = StitchedGraph(module, self._options, self._arenas, returned=len(gradients), saved=saved)
        return make_boxed_func(with_pytorch_fallback(stitched, module))
