"""The graph of ops and logical tensors, its passes, and its compilation into plans. `__all__` is the public part."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op

if TYPE_CHECKING:
    from tilewright.graph.api.compiled import CompiledPartition
    from tilewright.graph.api.constant_cache import set_constant_cache_capacity
    from tilewright.graph.api.graph import Graph
    from tilewright.graph.api.partition import Partition
    from tilewright.graph.api.tensor import Tensor

__all__ = ["CompiledPartition", "Graph", "LogicalTensor", "Op", "Partition", "Tensor", "set_constant_cache_capacity"]

# Every model imports this package, and most need none of these.
_MODULES = {
    "CompiledPartition": "compiled",
    "Graph": "graph",
    "Partition": "partition",
    "Tensor": "tensor",
    "set_constant_cache_capacity": "constant_cache",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.api.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
