"""The public graph API, on the model of oneDNN's: describe ops, get partitions, compile them, execute them."""

from tilewright.graph.compiled import CompiledPartition
from tilewright.graph.constant_cache import set_constant_cache_capacity
from tilewright.graph.graph import Graph
from tilewright.graph.partition import Partition
from tilewright.graph.tensor import Tensor
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op

__all__ = ["CompiledPartition", "Graph", "LogicalTensor", "Op", "Partition", "Tensor", "set_constant_cache_capacity"]
