"""Shows which parts of a model ran on Tilewright's kernels, and which in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from tilewright.errors import InvalidArgumentError
from tilewright.profiling import Explanation, measure_peak
from tilewright.runtime.planner import Settings
from tilewright.runtime.threads import resolve_threads
from tilewright.torch.compiler import backend
from tilewright.torch.recording import recording


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Explanation:
    """Call `model` once under `no_grad`, and report its steps. PyTorch's steps have the algorithm "pytorch".

    A model that is compiled already keeps its options. Any other model is compiled with the defaults.
    """
    if not callable(model):
        raise InvalidArgumentError(f"explain takes a module or a function, not a {type(model).__name__}.")
    if not _is_compiled(model):
        # Dynamo keeps only a few graphs for a function, and all of torch's own modules count as one function.
        isolated: dict[str, Any] = {"backend": backend, "isolate_recompiles": True}
        model = torch.compile(model, **isolated)
    with torch.no_grad(), recording() as steps:
        model(*inputs, **keywords)
    if not steps:
        raise InvalidArgumentError(
            "No graph reached Tilewright. The model is compiled with another backend, or Dynamo captured none of it, "
            "or it has reached torch._dynamo.config.recompile_limit."
        )
    settings = Settings(resolve_threads(torch.get_num_threads()))
    return Explanation(steps, measure_peak(settings), settings.target.name, settings.threads)


def _is_compiled(model: Any) -> bool:
    """Whether the module or function has been through `torch.compile` or `Module.compile`."""
    marks = ("_orig_mod", "_torchdynamo_orig_callable", "_compiled_call_impl")
    return any(getattr(model, mark, None) is not None for mark in marks)
