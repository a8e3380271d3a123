"""Builds small ONNX models, and compares what Tilewright and ONNX Runtime make of them."""

import numpy as np
from onnx import helper, numpy_helper

import tilewright as tw
from tests.reference import assert_close
from tilewright.runtime.requests import RunLog


def node(kind, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and "_" is an input left out. A kind may start with its domain."""
    domain, _, kind = kind.rpartition(".")
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(kind, names, outputs.split(), **{"domain": domain or None, **attributes})


def branch(nodes, outputs, constants=None):
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    return helper.make_graph(nodes, "branch", [], results, weights)


def either(condition, then, otherwise, outputs="y"):
    """An If. A branch is a graph, or one node that gives its outputs."""
    graphs = [each if hasattr(each, "node") else branch([each], " ".join(each.output)) for each in (then, otherwise)]
    return node("If", condition, outputs, then_branch=graphs[0], else_branch=graphs[1])


def build(nodes, inputs, constants=None, outputs="y", opset=19, fixed=False):
    """A model whose inputs have the types and ranks of the arrays in `inputs`, and any sizes unless it is `fixed`."""
    described = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape if fixed else [None] * x.ndim
        )
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", described, results, weights)
    opsets = [helper.make_opsetid("", opset)]
    if any(each.domain == "com.microsoft" for each in nodes):
        opsets.append(helper.make_opsetid("com.microsoft", 1))
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def load(nodes, inputs, constants=None, outputs="y", opset=19, fixed=False, **options):
    return tw.load(build(nodes, inputs, constants, outputs, opset, fixed).SerializeToString(), **options)


def run(nodes, inputs, constants=None, outputs="y", opset=19, **options):
    return load(nodes, inputs, constants, outputs, opset, **options)(*inputs.values())


def onnx_runtime(model, inputs):
    """The outputs by name, with every op run as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    results = session.run(None, {name: np.array(x, order="C") for name, x in inputs.items()})
    return {output.name: result for output, result in zip(session.get_outputs(), results)}


def check(nodes, inputs, constants=None, outputs="y", opset=19, tolerance=2e-5, fixed=False, **options):
    """Assert that the outputs are ONNX Runtime's, and return the loaded model."""
    source = build(nodes, inputs, constants, outputs, opset, fixed)
    model = tw.load(source.SerializeToString(), **options)
    results = model.run(inputs)
    for name, expected in onnx_runtime(source, inputs).items():
        assert results[name].dtype == expected.dtype, name
        assert_close(results[name], expected, tolerance if expected.dtype.kind == "f" else 0)
    return model


def check_each(nodes, cases, constants=None, outputs="y"):
    """One model gives ONNX Runtime's outputs for each of the inputs in turn, and again once it has seen them all."""
    source = build(nodes, cases[0], constants, outputs)
    model = tw.load(source.SerializeToString())
    for inputs in cases * 2:
        results = model.run(inputs)
        for name, expected in onnx_runtime(source, inputs).items():
            assert results[name].dtype == expected.dtype
            assert_close(results[name], expected)
    return model


def host_steps(model, *inputs):
    """The titles of the steps of a run that NumPy computes."""
    return [step.title for step in model.explain(*inputs).steps if step.is_host]


def steps(model, *inputs, reorders=False):
    """The ops of each step of a run, joined by "+"."""
    arrays = model._checked(inputs)  # `explain` gives the same steps, but spends time on measuring them.
    names = ["+".join(step.ops) for step in model._runner.traced(arrays)[1]]
    return [name for name in names if reorders or name != "Reorder"]


def plans_of(model, *arrays):
    """The plans that one call runs."""
    log = RunLog()
    model._runner.run(arrays, None, log)
    return log.plans
