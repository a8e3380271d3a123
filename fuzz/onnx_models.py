"""Loads and runs mutations of ONNX's node tests.

A seed's inputs are initializers too, so one file holds a model and its data. Loading it computes the ops in NumPy, and
feeding the same values runs their kernels.
"""

import contextlib
import math
import warnings
from collections import defaultdict

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import tilewright as tw
import tilewright.model
from fuzz.values import FLOATS, INTEGERS
from tilewright.frontends.onnx.rules import RULES
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.tensors import decode

TYPES = ["float32", "float32", "float64", "float16", "int64", "int64", "int32", "int8", "uint8", "uint64", "bool"]
CASES_OF_AN_OP = 8


def seeds(folder):
    if not (folder := folder / "seeds").exists():
        folder.mkdir()
        for name, model in _node_cases():
            (folder / name).write_bytes(model.SerializeToString())
    groups = defaultdict(list)
    for path in sorted(folder.iterdir()):
        groups[path.name.split("-")[0]].append(path.read_bytes())
    # An op with more cases has more attributes, but a few ops have hundreds.
    return [data for group in groups.values() for data in group[:: -(-len(group) // CASES_OF_AN_OP)]]


def _node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph, inputs = case.model.graph, case.data_sets[0][0]
        if len(graph.node) > 1 or not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
            continue
        for value, x in zip(graph.input, inputs):
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), value.name))
        for value in (*graph.input, *graph.output):
            value.ClearField("type")
        if case.model.ByteSize() < 20_000:
            with contextlib.suppress(tw.Error):
                tw.load(case.model.SerializeToString())
                yield f"{graph.node[0].op_type}-{case.name}", case.model


def consume(data, folder):
    model = tilewright.model.load(data)
    fed = {info.name: np.ones((2, 3), info.dtype or np.float32) for info in model.inputs}
    graph = onnx.ModelProto.FromString(data).graph
    listed = {value.name for value in graph.input}
    model.run(fed | {tensor.name: decode(tensor, Storage()) for tensor in graph.initializer if tensor.name in listed})


def mutate(data, rng):
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return data
    for _ in range(rng.choice([1, 1, 2, 3]) if model.graph.node else 0):
        move = rng.choice([_attribute] * 4 + [_tensor] * 6 + [_wiring])
        # Bytes that were mutated earlier may leave nothing for a move to work on.
        with contextlib.suppress(IndexError, KeyError, TypeError, ValueError, tw.Error, onnx.defs.SchemaError):
            move(model, rng.choice(model.graph.node), rng)
    return model.SerializeToString()


def _attribute(model, node, rng):
    name, declared = rng.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
    old = next((each for each in node.attribute if each.name == name), onnx.AttributeProto())
    kind = declared.type.name if rng.random() < 0.9 else rng.choice(["INT", "INTS", "FLOAT", "FLOATS", "STRINGS"])
    words = [
        "",
        "SAME_UPPER",
        "SAME_LOWER",
        "cubic",
        "linear",
        "reflect",
        "wrap",
        "edge",
        "max",
        "bidirectional",
        "a,a",
    ]
    choices = {"INT": INTEGERS, "FLOAT": FLOATS, "STRING": words}[kind.removesuffix("S")]
    value = rng.choice(choices)
    if kind.endswith("S"):
        value = list(old.ints or old.floats or old.strings) or [value] * rng.choice([1, 2, 2, 4])
        for _ in range(rng.choice([1, 1, 4])):
            value[rng.randrange(len(value))] = rng.choice(choices)
        value = rng.choice([value] * 6 + [value[1:], value * 2, [value[0]] * len(value)])
    new = helper.make_attribute(name, value, attr_type=getattr(onnx.AttributeProto, kind))
    (old if old.name else node.attribute.add()).CopyFrom(new)


def _tensor(model, node, rng):
    tensor = rng.choice(model.graph.initializer)
    x, move = decode(tensor, Storage()).copy(), rng.random()
    with np.errstate(all="ignore"):
        if move < 0.5:
            for _ in range(rng.choice([1, 1, 4])):
                value = np.array(rng.choice(FLOATS if x.dtype.kind == "f" else INTEGERS)).astype(x.dtype)
                x.flat[rng.randrange(x.size)] = value
        elif move < 0.57:
            # An empty tensor may have any size on its other axes.
            x = np.empty(rng.sample([0, rng.choice([70_000, 2**31, 2**36]), *x.shape[2:]], max(x.ndim, 2)), x.dtype)
        elif move < 0.67:
            x = x.astype(rng.choice(TYPES))
        else:
            shape, axis = list(x.shape), rng.randrange(x.ndim + 1)
            shape[axis : axis + rng.choice([0, 1, 1, 1, 9])] = rng.choice([[], [0], [0], [1], [2], [17], [1] * 28])
            x = np.resize(x, shape) if math.prod(shape) < 20_000 else x
    tensor.CopyFrom(numpy_helper.from_array(x, tensor.name))


def _wiring(model, node, rng):
    names, move = rng.choice([node.input, node.output]), rng.random()
    if move < 0.3:
        node.op_type = rng.choice(sorted(RULES))
    elif move < 0.5:
        model.opset_import[0].version = rng.choice([*range(6, 26), *INTEGERS])
    else:
        place = rng.randrange(len(names) + 1)
        new = rng.choice([[], [""], ["other"], [rng.choice(model.graph.input).name]])
        names[:] = [*names[:place], *new, *names[place + 1 :]]
