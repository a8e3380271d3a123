"""Finds the bodies of ops that are defined as functions, by the model itself or by the ONNX standard."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.frontends.onnx.expansion import MAX_ATTRIBUTE_BYTES, check_expansion
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.ordering import subgraphs
from tilewright.support.forking import imported
from tilewright.support.internals import onnx_messages

STANDARD_DOMAINS = ("", "ai.onnx")
PREVIEW_DOMAIN = "ai.onnx.preview"
"""The standard's domain for new ops. It has one version."""
DEFINED_ON_LAST_AXIS = ("Pack", "Unpack")
"""The ops whose functions for any other axis depend on their input's rank, which is not known."""


class Functions:
    def __init__(self, model: Message) -> None:
        self._local = {(domain_of(each), each.name, each.overload): each for each in model.functions}
        if self._local:
            check_expansion(model.graph.node, self.local)

    def local(self, node: Message) -> Message | None:
        return self._local.get((domain_of(node), node.op_type, node.overload))

    def is_standard(self, node: Message, opset: int) -> bool:
        schema = schema_of(node, opset)
        return schema is not None and (schema.has_function or schema.has_context_dependent_function)

    def standard(self, node: Message, opset: int, type_of: Callable[[int], int]) -> Message:
        """The standard's body for this node, with the defaults of its attributes.

        `type_of` gives ONNX's number for the element type of the input at a position, or 0 if that is not known.
        """
        schema = schema_of(node, opset)
        body = onnx_messages().FunctionProto()
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max([each for each in versions if each <= opset] or [min(versions)])
        try:
            if schema.has_function:
                body.ParseFromString(schema.get_function_with_opset_version(version))
            else:
                types = [_tensor_type(name, type_of(number)) if name else b"" for number, name in enumerate(node.input)]
                make = schema.get_context_dependent_function_with_opset_version
                body.ParseFromString(make(version, node.SerializeToString(), types))
        except Exception as error:  # onnx raises several kinds from C++.
            if isinstance(error, UnsupportedError):
                raise
            raise InvalidArgumentError(f"ONNX cannot expand its definition: {error}") from None
        if not body.node:
            raise UnsupportedError(
                "ONNX defines it only for other attributes and types, or where its inputs' shapes are stated."
                " Check those, or export the model with an older opset, which spells the op out."
            )
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        for default in defaults:
            if default.name:
                body.attribute_proto.add().ParseFromString(default.SerializeToString())
        return body


def _tensor_type(name: str, element: int) -> bytes:
    if not element:
        raise UnsupportedError(
            f"its definition depends on the type of {name!r}, which is not known."
            " Put a Cast before the op, or export the model with an older opset."
        )
    return bytes(onnx_messages().TypeProto(tensor_type={"elem_type": element}).SerializeToString())


def called(body: Message, call: Message) -> Sequence[Message]:
    """The nodes of a function's body, with the call's attributes, and without the inputs that it leaves out."""
    absent = set(body.input).difference(inner for inner, outer in zip(body.input, call.input) if outer)
    given = {attribute.name: attribute for attribute in (*body.attribute_proto, *call.attribute)}
    mentions = (each.ref_attr_name for node in _all_nodes(body.node) for each in node.attribute)
    sizes = {name: attribute.ByteSize() for name, attribute in given.items()}
    if sum(sizes.get(name, 0) for name in mentions) > MAX_ATTRIBUTE_BYTES:
        raise UnsupportedError(f"the copies of its attributes take over {MAX_ATTRIBUTE_BYTES >> 20} MiB.")
    copy = type(body)()
    copy.CopyFrom(body)
    for node in list(_all_nodes(copy.node)):
        node.input[:] = ["" if name in absent else name for name in node.input]
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.ParseFromString(given[attribute.ref_attr_name].SerializeToString())
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
    return list(copy.node)


def without_attribute(node: Message, name: str) -> Message:
    copy = type(node)()
    copy.CopyFrom(node)
    del copy.attribute[:]
    copy.attribute.extend(attribute for attribute in node.attribute if attribute.name != name)
    return copy


def _all_nodes(nodes: Iterable[Message]) -> Iterator[Message]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _all_nodes(graph.node)


def domain_of(message: Message) -> str:
    """The domain of a node, a function or an opset. ONNX's own is the empty string."""
    return "" if message.domain in STANDARD_DOMAINS else str(message.domain)


def schema_of(node: Message, opset: int) -> Any:
    if domain_of(node) not in ("", PREVIEW_DOMAIN) or not isinstance(node.op_type, str):
        return None
    defs = imported("onnx.defs")

    try:
        return defs.get_schema(node.op_type, min(max(opset, 0), defs.onnx_opset_version()), domain_of(node))
    except defs.SchemaError:
        return None
