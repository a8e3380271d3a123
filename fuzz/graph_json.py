"""Reads, prints, compiles and runs mutations of small graphs in oneDNN's JSON format."""

import json
import math

import tilewright as tw
from fuzz.values import FLOATS, INTEGERS
from tilewright.graph import Graph, LogicalTensor, Op, Tensor
from tilewright.ops.operator import PUBLIC_KINDS

IMAGE, VECTOR, WEIGHTS = (1, 4, 4, 2), (2,), (3, 3, 2, 2)
WINDOW = {"strides": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1], "auto_pad": "none", "data_format": "NXC"}
OPS = [
    ("Convolution", [IMAGE, WEIGHTS, VECTOR], WINDOW | {"dilations": [1, 1], "groups": 1}),
    ("ConvTranspose", [IMAGE, WEIGHTS], WINDOW | {"dilations": [1, 1], "output_padding": [0, 0]}),
    ("MaxPool", [IMAGE], WINDOW | {"kernel": [2, 2], "rounding_type": "ceil"}),
    ("AvgPool", [IMAGE], WINDOW | {"kernel": [2, 2], "exclude_pad": False}),
    ("MatMul", [(2, 3, 4), (4, 2)], {"transpose_a": False}),
    ("Add", [IMAGE, VECTOR], {"auto_broadcast": "numpy"}),
    ("Concat", [IMAGE, IMAGE], {"axis": 1}),
    ("SoftMax", [IMAGE], {"axis": 1}),
    ("ReduceMean", [IMAGE], {"axes": [1], "keep_dims": True}),
    ("StaticReshape", [IMAGE], {"shape": [0, -1], "special_zero": True}),
    ("StaticTranspose", [IMAGE], {"order": [0, 3, 1, 2]}),
    ("Interpolate", [IMAGE], {"mode": "linear", "sizes": [5, 3]}),
    ("Interpolate", [IMAGE], {"mode": "nearest", "scales": [2.0, 0.5]}),
    ("BatchNormInference", [IMAGE, *[VECTOR] * 4], {"epsilon": 1e-5}),
    ("LayerNorm", [IMAGE, VECTOR, VECTOR], {"begin_norm_axis": -1, "keep_stats": False}),
    ("GroupNorm", [IMAGE, VECTOR, VECTOR], {"groups": 2, "keep_stats": False}),
    ("Clamp", [IMAGE], {"min": 0.0, "max": 6.0}),
]
WORDS = ["f32", "f16", "bf16", "s8", "u8", "s32", "s4", "boolean", "undef", "any", "opaque", "constant", "csr", "NCX"]
WORDS += ["same_upper", "s64", "s64[]", "f32[]", "End", "Wildcard", "", "\ud800", '"\x1b']


def seeds(folder):
    texts = []
    for kind, shapes, attributes in OPS:
        graph, inputs = Graph(), [LogicalTensor(id, "f32", shape) for id, shape in enumerate(shapes)]
        graph.add_op(Op(0, kind, inputs, [result := LogicalTensor(8, "f32")], name="first", **attributes))
        graph.add_op(Op(1, "ReLU", [result], [LogicalTensor(9, "f32")]))
        texts.append(json.dumps(json.loads(graph.to_json())).encode())
    return texts


def consume(data, folder):
    (path := folder / "input.json").write_bytes(data)
    graph = Graph.from_json(path)
    "".join([str(graph), graph.to_dot(), graph.to_json()]).encode()
    for partition in graph.get_partitions():
        compiled = partition.compile(partition.input_ports, partition.output_ports)
        ports = [compiled.query_logical_tensor(x.id) for x in partition.input_ports]
        if any(math.prod(size or 1 for size in x.dims or ()) > 1 << 18 for x in ports):
            raise tw.Error("The inputs are too large to be worth filling.")
        inputs = [Tensor(x) for x in ports]
        for x in inputs:
            x.numpy()[...] = 1
        compiled.execute(inputs)


def mutate(data, rng):
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return data
    for _ in range(rng.choice([1, 1, 2, 3])):
        if places := list(_places(document)):
            parent, key = rng.choice(places)
            parent[key] = _changed(parent[key], key, rng)
            if rng.random() < 0.05:
                del parent[key]
    return json.dumps(document).encode()


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        # Most of a file is keys whose every change is refused at once, so its numbers are given more turns.
        yield from [(value, key)] * (6 if isinstance(key, int) or key in ("value", "kind", "dtype") else 1)
        yield from _places(value[key])


def _changed(old, key, rng):
    if rng.random() < 0.1:
        return rng.choice([None, True, [], {}, [old], 10**30, 0.5, "1"])
    if isinstance(old, list):
        return rng.choice([old[1:], old + old[-1:], old[::-1], old * 9])
    choices = {int: INTEGERS, float: FLOATS, str: sorted(PUBLIC_KINDS) if key == "kind" else WORDS}
    return rng.choice(choices.get(type(old), [old]))
