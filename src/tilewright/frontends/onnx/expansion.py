"""Measures what a model's own functions expand to, before any is inlined."""

from collections import Counter
from collections.abc import Callable, Iterable

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.ordering import subgraphs

# Real models nest a few levels deep, and have some thousands of nodes. Functions can multiply a small file's nodes.
MAX_DEPTH = 32
MAX_NODES = 200_000
# Each call copies its function's body, with the constants in it. No ONNX file is larger than this.
MAX_BYTES = 2 << 30
# A call's attribute is copied for each mention of it, so one that holds a graph could double at every level.
MAX_ATTRIBUTE_BYTES = 256 << 20


def check_expansion(nodes: Iterable[Message], body_of: Callable[[Message], Message | None]) -> None:
    sizes: dict[int, Counter[str]] = {}

    def measure(nodes: Iterable[Message], depth: int) -> Counter[str]:
        total = Counter[str]()
        for node in nodes:
            total["nodes"] += 1
            if depth > MAX_DEPTH:
                break  # The importer refuses it, and names the calls that lead here.
            for graph in subgraphs(node):
                total += measure(graph.node, depth + 1)
            if (body := body_of(node)) is not None:
                if id(body) not in sizes:
                    sizes[id(body)] = Counter()  # A function that calls itself is refused when it is inlined.
                    sizes[id(body)] = measure(body.node, depth + 1) + Counter(bytes=body.ByteSize())
                total += sizes[id(body)]
                # The call's name goes in front of that of every node inside.
                total["bytes"] += sizes[id(body)]["nodes"] * len(node.name or next(iter(node.output), ""))
        return total

    total = measure(nodes, 0)
    if total["nodes"] > MAX_NODES or total["bytes"] > MAX_BYTES:
        raise UnsupportedError(
            f"its functions expand to over {MAX_NODES:,} nodes, or to over {MAX_BYTES >> 30} GiB."
            " Split it into smaller models."
        )
