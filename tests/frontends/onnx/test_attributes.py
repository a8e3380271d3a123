"""No attribute is ignored: an unknown one is refused, and each known one is read or cannot change a result."""

from contextlib import suppress
from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, defs, helper

import tilewright as tw
from tests.frontends.onnx.test_functions import call, function, referring
from tests.frontends.onnx.test_functions import load as load_with_functions
from tests.models import branch, check, either, load, node
from tests.reference import random
from tilewright.frontends.onnx.attributes import UNCHECKED_OPS, attributes_of
from tilewright.frontends.onnx.node import Draft, OnnxNode
from tilewright.frontends.onnx.opsets import NEWEST_OPSETS, OLDEST_OPSET
from tilewright.frontends.onnx.rules import RULES, control_flow, microsoft, rule_for
from tilewright.frontends.onnx.tensors import Container

X = random(2, 5)
STANDARD_OPS = [*RULES, *control_flow.RULES, *microsoft.IN_DEFAULT_DOMAIN]
OPS = [*STANDARD_OPS, *(f"{microsoft.DOMAIN}.{name}" for name in microsoft.RULES)]
OPSETS = range(OLDEST_OPSET, min(NEWEST_OPSETS[""], defs.onnx_opset_version()) + 1)

# The attributes that no rule reads, by the reason why they cannot change a result.
WITHOUT_EFFECT = {
    "floats of under 16 bits are refused": (
        "Cast.saturate Cast.round_mode CastLike.saturate CastLike.round_mode QuantizeLinear.saturate"
    ),
    "text is refused": "Constant.value_string Constant.value_strings",
    "only training uses it": "Dropout.ratio Dropout.seed MatMulBnb4.training_mode",
    "it allows 16-bit or 8-bit arithmetic, where ours is float32": (
        "GroupNormalization.stash_type RMSNormalization.stash_type SimplifiedLayerNormalization.stash_type"
        " Range.stash_type QuantizeLinear.precision"
    ),
    "the result is always sorted": "TopK.sorted",
    "it only lifts a limit on the number of tokens": "RotaryEmbedding.is_packed_batching",
    "it only says whether the lengths are an output": "EmbedLayerNormalization.mask_index_type",
}
# Values that lead a rule to its other attributes. The rest get any value of their type.
LEADING_VALUES = {
    "activation": "Selu",
    "bits": 4,
    "k_quant_type": "NONE",
    "kv_cache_bit_width": 0,
    "sliding_window_cache": 0,
    "v_quant_type": "NONE",
    "direction": "LEFT",
    "equation": "i",
    "num_outputs": 2,
    "pads": [1, 1],
}
QUANTISED_INPUTS = {"GatherBlockQuantized": 0, "MatMulBnb4": 1}


@cache
def runtime_schemas():
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    return sorted(get_all_operator_schema(), key=lambda schema: -schema.since_version)


def schema_of(message, opset):
    """ONNX's schema for the op in this opset, or else ONNX Runtime's. It is None if neither has the op yet."""
    with suppress(defs.SchemaError):
        return defs.get_schema(message.op_type, opset, message.domain)
    own = (each for each in runtime_schemas() if (each.domain, each.name) == (message.domain, message.op_type))
    return next((each for each in own if each.since_version <= opset), None)


def versions_of(kind):
    """The op's schema in each opset that has one."""
    schemas = {opset: schema_of(node(kind, ""), opset) for opset in OPSETS}
    return {opset: schema for opset, schema in schemas.items() if schema is not None}


def test_the_known_attributes_are_those_of_the_schemas():
    for kind in set(OPS).difference(UNCHECKED_OPS):
        for opset, schema in versions_of(kind).items():
            assert sorted(attributes_of(node(kind, ""), opset)) == sorted(schema.attributes), (kind, opset)


def example_attribute(name, formal):
    examples = {
        AttributeProto.FLOAT: 1.0,
        AttributeProto.INT: 1,
        AttributeProto.STRING: "none",
        AttributeProto.TENSOR: helper.make_tensor("", TensorProto.FLOAT, [1], [1]),
        AttributeProto.GRAPH: helper.make_graph([], "body", *[[helper.make_empty_tensor_value_info("a")] * 2] * 2),
        AttributeProto.FLOATS: [1.0, 1.0],
        AttributeProto.INTS: [1, 1],
        AttributeProto.STRINGS: ["Tanh"],
        AttributeProto.TYPE_PROTO: helper.make_tensor_type_proto(TensorProto.FLOAT, []),
    }
    value = LEADING_VALUES.get(name, examples.get(int(formal.type)))
    return [] if value is None else [helper.make_attribute(name, value)]


class Asked(dict):
    """A node's attributes, which remember the names that a rule asked for."""

    def __init__(self, attributes, names):
        super().__init__(attributes)
        self.names = names

    def __contains__(self, name):
        self.names.add(name)
        return super().__contains__(name)


def example_attributes(schema):
    """Sets of attributes that between them lead a rule down each of its branches."""
    given = {each.name: each for item in schema.attributes.items() for each in example_attribute(*item)}
    required = {name: given[name] for name, formal in schema.attributes.items() if formal.required}
    # Selu takes activation_gamma, and HardSigmoid activation_beta.
    other_activation = {"activation": helper.make_attribute("activation", "HardSigmoid")}
    return [given, required, {**given, **other_activation}]


def example_inputs(draft, kind, count):
    types = [np.uint8 if number == QUANTISED_INPUTS.get(kind) else np.float32 for number in range(count)]
    inputs = [draft.constant(np.ones(1, dtype)) for dtype in types]
    if inputs and kind in ("ConcatFromSequence", "SequenceMap"):
        draft.containers[inputs[0].id] = Container.SEQUENCE
    return inputs


def attributes_read(kind, opset, schema):
    """The attributes that the op's rule asks for, over nodes with any number of inputs."""
    message = node(kind, "", "y z")
    names = set()
    for attributes, count in product(example_attributes(schema), (0, 1, 2, 3, 5, 12)):
        draft = Draft(None)
        example = OnnxNode(draft, message, example_inputs(draft, message.op_type, count), opset)
        example._attributes = Asked(attributes, names)
        with suppress(tw.Error):
            if kind in control_flow.RULES:
                control_flow.RULES[kind](example, subgraphs_for(draft))
            else:
                rule_for(message)(example)
    return names


def subgraphs_for(draft):
    def translate(graph, inputs=()):
        return control_flow.Subgraph(None, [draft.tensor() for _ in graph.output])

    return SimpleNamespace(captured=[], translate=translate)


def test_every_known_attribute_is_read_or_has_no_effect():
    unread = set()
    for kind in OPS:
        distinct = {schema.since_version: (opset, schema) for opset, schema in versions_of(kind).items()}
        for opset, schema in distinct.values():
            names = schema.attributes.keys() - attributes_read(kind, opset, schema)
            unread |= {f"{schema.name}.{name}" for name in names}
    assert sorted(unread.difference(" ".join(WITHOUT_EFFECT.values()).split())) == []


def test_every_op_refuses_an_unknown_attribute_by_name():
    for kind in set(OPS).difference(UNCHECKED_OPS):
        with pytest.raises(tw.InvalidArgumentError, match="no attribute 'dim'"):
            load([node(kind, "x", dim=0)], {"x": X})


def test_the_message_lists_the_attributes_that_there_are():
    with pytest.raises(tw.InvalidArgumentError, match=r"Softmax 'y'.*no attribute 'dim' in opset 19\. It has axis\."):
        load([node("Softmax", "x", dim=0)], {"x": X})


@pytest.mark.parametrize(
    ("kind", "attributes", "opset"),
    [("Clip", {"min": 0.0}, 11), ("ReduceMean", {"axes": [0]}, 18), ("Shape", {"start": 1}, 14)],
)
def test_an_attribute_of_another_opset_is_refused(kind, attributes, opset):
    with pytest.raises(tw.InvalidArgumentError, match=f"no attribute '{next(iter(attributes))}' in opset {opset}"):
        load([node(kind, "x", **attributes)], {"x": X}, opset=opset)


def test_an_op_that_the_standard_defines_as_a_function_refuses_an_unknown_attribute():
    with pytest.raises(tw.InvalidArgumentError, match="no attribute 'symmetric'.*periodic"):
        load([node("HannWindow", "size", symmetric=1)], {}, {"size": 4})


def test_an_unknown_attribute_is_refused_in_a_branch_that_is_never_taken():
    wrong = branch([node("Softmax", "x", "b", dim=0)], "b")
    with pytest.raises(tw.InvalidArgumentError, match="no attribute 'dim'"):
        load([either("yes", node("Relu", "x", "a"), wrong)], {"x": X}, {"yes": True})


def test_an_unknown_attribute_is_refused_in_a_function():
    body = function("Leaky", "a", "b", [referring(node("LeakyRelu", "a", "b"), slope="slope")])
    with pytest.raises(tw.InvalidArgumentError, match="no attribute 'slope'"):
        load_with_functions([call("Leaky", "x", slope=0.5)], [body])


@pytest.mark.parametrize(
    "lenient", [node("Softmax", "x", __note=1), node("LayerNormalization", "x scale", note=1)], ids=["prefix", "op"]
)
def test_what_onnx_runtime_lets_pass_loads(lenient):
    check([lenient], {"x": X}, {"scale": random(5)})


@pytest.mark.parametrize("attributes", [{"across_channels": 1}, {"normalize_variance": 0}])
def test_mean_variance_normalization_obeys_the_attributes_of_its_experimental_form(attributes):
    check([node("MeanVarianceNormalization", "x", **attributes)], {"x": random(2, 3, 4, 5)}, opset=8)


def test_stash_type_is_the_type_of_a_layer_norms_statistics():
    norm = node("LayerNormalization", "x scale", "y mean", stash_type=TensorProto.BFLOAT16)
    mean = load([norm], {"x": X}, {"scale": random(5)}, "mean")(X)
    assert mean.dtype.name == "bfloat16"
    np.testing.assert_array_equal(mean, X.mean(1, keepdims=True).astype(mean.dtype))
