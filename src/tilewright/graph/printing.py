"""A graph as text for a terminal, and in Graphviz's language. Names stay text in both."""

from collections.abc import Sequence

from tilewright.graph.partition import Partition
from tilewright.logical_tensor import Encoding, LayoutType, LogicalTensor, Property, row_major
from tilewright.op import Op


def as_text(ops: Sequence[Op]) -> str:
    lines = [f"input {_tensor(x)}" for x in _graph_inputs(ops)]
    for op in ops:
        arguments = ["None" if x is None else f"%{x.id}" for x in op.inputs]
        arguments += [f"{name}={value!r}" for name, value in op.attributes.items()]
        results = f"{', '.join(map(_tensor, op.outputs))} = " if op.outputs else ""
        name = f" {op.name!r}" if op.name else ""
        lines.append(f"{results}{op.kind}({', '.join(arguments)})  # op {op.id}{name}")
    return "\n".join(map(_printable, lines))


def as_dot(ops: Sequence[Op], partitions: Sequence[Partition]) -> str:
    lines = ["digraph {", "  node [shape=box];"]
    lines += [f"  tensor{x.id} [shape=plain, label={_label(_tensor(x))}];" for x in _graph_inputs(ops)]
    lines += [f"  op{op.id} [label={_label(op.kind, op.name or f'op {op.id}')}];" for op in ops]
    for number, partition in enumerate(partitions):
        title = f"partition {number}" if partition.is_supported else f"partition {number} (not supported)"
        style = "solid" if partition.is_supported else "dashed"
        members = " ".join(f"op{op.id};" for op in partition.ops)
        lines.append(f"  subgraph cluster_{number} {{ label={_label(title)}; style={style}; {members} }}")
    writers = {x.id: op for op in ops for x in op.outputs}
    read = {x.id for op in ops for x in op.reads}
    for op in ops:
        for x in op.reads:
            if x.id in writers:
                lines.append(f"  op{writers[x.id].id} -> op{op.id} [label={_label(_tensor(x))}];")
            else:
                lines.append(f"  tensor{x.id} -> op{op.id};")
        for x in op.outputs:
            if x.id not in read:
                lines.append(f"  tensor{x.id} [shape=plain, label={_label(_tensor(x))}]; op{op.id} -> tensor{x.id};")
    return "\n".join([*lines, "}\n"])


def _graph_inputs(ops: Sequence[Op]) -> list[LogicalTensor]:
    made = {x.id for op in ops for x in op.outputs}
    return list({x.id: x for op in ops for x in op.reads if x.id not in made}.values())


def _tensor(x: LogicalTensor) -> str:
    words = [f"%{x.id}: {x.data_type}{_sizes(x.dims)}"]
    if x.layout_type != LayoutType.STRIDED:
        words.append(x.layout_type)
    elif x.dims is not None and x.strides != row_major(x.dims):
        words.append(f"strides {_sizes(x.strides)}")
    if x.encoding != Encoding.DENSE:
        words.append(x.encoding)
    if x.property != Property.UNDEF:
        words.append(x.property)
    return " ".join(words)


def _sizes(sizes: Sequence[int | None] | None) -> str:
    return "[...]" if sizes is None else f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _label(*lines: str) -> str:
    """A quoted label. It is escaped, because Graphviz reads backslashes and HTML entities even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_printable(line).translate(escapes) for line in lines) + '"'
