"""Finds the bodies of ops that are defined as functions, by the model itself or by the ONNX standard."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.files import Message, messages
from tilewright.frontends.onnx.ordering import subgraphs

STANDARD_DOMAINS = ("", "ai.onnx")


class Functions:
    def __init__(self, model: Message) -> None:
        self._model = model
        self._local = {(_domain(each), each.name, each.overload): each for each in model.functions}

    def local(self, node: Message) -> Message | None:
        return self._local.get((_domain(node), node.op_type, node.overload))

    def is_standard(self, node: Message, opset: int) -> bool:
        schema = schema_of(node, opset)
        return schema is not None and (schema.has_function or schema.has_context_dependent_function)

    def standard(self, node: Message, opset: int) -> Message:
        """The standard's body for this node, with the defaults of its attributes."""
        schema, body = schema_of(node, opset), messages().FunctionProto()
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max([each for each in versions if each <= opset] or [min(versions)])
        try:
            if schema.has_function:
                body.ParseFromString(schema.get_function_with_opset_version(version))
            else:
                types = [self._type_of(name) for name in node.input]
                make = schema.get_context_dependent_function_with_opset_version
                body.ParseFromString(make(version, node.SerializeToString(), types))
        except Exception as error:  # onnx raises several kinds from C++.
            if isinstance(error, UnsupportedError):
                raise
            raise InvalidArgumentError(f"ONNX cannot expand its definition: {error}") from None
        if not body.node:
            raise UnsupportedError("ONNX gives no definition for it with these inputs and attributes.")
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        for default in defaults:
            if default.name:
                body.attribute_proto.add().ParseFromString(default.SerializeToString())
        return body

    def _type_of(self, name: str) -> bytes:
        if name and name not in self._types:
            raise UnsupportedError(f"its definition depends on the type of {name!r}, which is not known.")
        return self._types.get(name, b"")

    @cached_property
    def _types(self) -> dict[str, bytes]:
        import onnx

        model = onnx.load_from_string(self._model.SerializeToString())
        with contextlib.suppress(Exception):  # The types that the file states may be enough.
            model = onnx.shape_inference.infer_shapes(model)
        graph = model.graph
        types = {each.name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer}
        types |= {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
        return {name: each.SerializeToString() for name, each in types.items()}


def called(body: Message, call: Message) -> Sequence[Message]:
    """The nodes of a function's body, with the call's attributes in place of the references to them."""
    given = {attribute.name: attribute for attribute in (*body.attribute_proto, *call.attribute)}
    copy = type(body)()
    copy.CopyFrom(body)
    for node in list(_all_nodes(copy.node)):
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.ParseFromString(given[attribute.ref_attr_name].SerializeToString())
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
    return list(copy.node)


def _all_nodes(nodes: Iterable[Message]) -> Iterator[Message]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _all_nodes(graph.node)


def _domain(message: Message) -> str:
    return "" if message.domain in STANDARD_DOMAINS else str(message.domain)


def schema_of(node: Message, opset: int) -> Any:
    if _domain(node) or not isinstance(node.op_type, str):
        return None
    from onnx import defs

    try:
        return defs.get_schema(node.op_type, min(opset, defs.onnx_opset_version()))
    except defs.SchemaError:
        return None
