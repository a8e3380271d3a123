"""Rebuilds an FX graph with one call for each partition, between the nodes that stay in PyTorch."""

import operator
import time
from collections.abc import Collection
from typing import Any

from torch import fx

from tilewright.frontends.torch.importer import import_graph
from tilewright.graph.partitioning import partitions_of
from tilewright.runtime.step import Step
from tilewright.torch.options import Options
from tilewright.torch.partition import TorchPartition
from tilewright.torch.recording import pytorch_step, recorded_steps
from tilewright.torch.team import workspaces


class StitchedGraph:
    """A callable that takes and gives what the original graph does.

    `lasting` numbers the inputs that are a module's parameters and buffers. `parameters` leaves out the buffers.
    """

    def __init__(
        self, module: fx.GraphModule, lasting: Collection[int], parameters: Collection[fx.Node], options: Options
    ) -> None:
        imported = import_graph(module.graph, lasting)
        graph = fx.Graph()
        arenas = workspaces()
        copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
        for partition in partitions_of(imported.entries, "fusion"):
            if partition.is_supported:
                ours = TorchPartition(partition, imported, parameters, options, arenas)
                call = graph.call_function(ours.run, tuple(copies[node] for node in ours.arguments))
                for number, node in enumerate(ours.results):
                    copies[node] = graph.call_function(operator.getitem, (call, number))
            else:
                node = imported.nodes[partition.ops[0].outputs[0].id]
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op == "call_function" and node.target is not operator.getitem:
                    copies[node].meta["reason"] = partition.reason
        graph.node_copy(module.graph.output_node(), copies.__getitem__)
        self._module = fx.GraphModule(module, graph)

    def __call__(self, *inputs: Any) -> Any:
        steps = recorded_steps()
        return self._module.forward(*inputs) if steps is None else _Timer(self._module, steps).run(*inputs)


class _Timer(fx.Interpreter):
    """Records the nodes that PyTorch runs. Partitions record themselves."""

    def __init__(self, module: fx.GraphModule, steps: list[Step]) -> None:
        super().__init__(module)
        self._steps = steps

    def run_node(self, node: fx.Node) -> Any:
        started = time.perf_counter()
        result = super().run_node(node)
        if "reason" in node.meta:
            op = str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target)))
            self._steps.append(pytorch_step(op, node.name, node.meta["reason"], result, time.perf_counter() - started))
        return result
