"""Rebuilds an FX graph with one call for each partition, between the nodes that stay in PyTorch."""

import operator
import time
from collections.abc import Collection
from typing import Any

from torch import fx

from tilewright.frontends.torch.importer import import_graph
from tilewright.graph.partitioning import partitions_of
from tilewright.runtime.step import Step
from tilewright.runtime.workspace import Workspaces
from tilewright.torch.options import Options
from tilewright.torch.partition import TorchPartition
from tilewright.torch.private_tensors import is_read_by_pytorch, is_traced_as_planes, private_layouts
from tilewright.torch.recording import pytorch_step, recorded_steps


class StitchedGraph:
    """A callable that takes and gives what the original graph does.

    `lasting` numbers the inputs that are a module's parameters and buffers. `parameters` leaves out the buffers.
    For a graph of a training step, `returned` counts the outputs that the caller sees. The others are saved for
    the backward graph, whose inputs they are as `saved`.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        arenas: Workspaces,
        lasting: Collection[int] = (),
        parameters: Collection[fx.Node] = (),
        returned: int | None = None,
        saved: Collection[fx.Node] = (),
    ) -> None:
        imported = import_graph(module.graph, lasting)
        graph = fx.Graph()
        private = None if returned is None else private_layouts(module.graph, imported.ours, returned)
        copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
        for node in saved:
            if is_traced_as_planes(node) and is_read_by_pytorch(node, imported.ours):
                copies[node] = graph.call_method("contiguous", (copies[node],))
        for partition in partitions_of(imported.entries, "fusion"):
            if partition.is_supported:
                ours = TorchPartition(partition, imported, parameters, private, options, arenas)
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
