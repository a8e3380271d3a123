"""Reads and writes oneDNN's graph format."""

import json
import numbers
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.graph.support import END, Entry
from tilewright.logical_tensor import UNKNOWN, Dims, Encoding, LayoutType, LogicalTensor
from tilewright.op import Op

VERSION = "3.7.0"
"""The format carries the number of the oneDNN release that wrote it."""
_NEWEST_MAJOR = 3
# The format nests 6 deep. Python's parser recurses in C, and overflows the stack if the recursion limit was raised.
_MAX_DEPTH = 64

_ATTRIBUTE_TYPES: dict[str, tuple[type, ...]] = {
    "s64": (int,),
    "f32": (float, int),
    "bool": (bool, int),
    "string": (str,),
}
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
# JSON cannot spell inf or NaN. oneDNN writes C's words for them, and Python reads JavaScript's.
# Strings are matched only to be skipped.
_STRING_OR_WORD = re.compile(r'"(?:[^"\\]|\\.)*+"?|-?nan\b|\binf\b|\bInfinity\b', re.DOTALL)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|([][{}])', re.DOTALL)
_READ_WORDS = {"inf": "Infinity", "nan": "NaN", "-nan": "NaN"}
_WRITTEN_WORDS = {"Infinity": "1e999"}


def read_ops(path: Path) -> Iterator[Op]:
    document = _parse(path)
    version = _field(document, "version", str)
    if not (match := re.fullmatch(r"([0-9]{1,9})(\.[0-9]+)*", version)):
        raise InvalidArgumentError(f"'version' is {version!r}, but must be like {VERSION!r}.")
    if int(match[1]) > _NEWEST_MAJOR:
        raise UnsupportedError(f"its format has version {version}, but the newest known is {_NEWEST_MAJOR}.x.")
    ops = []
    for position, record in enumerate(_field(document, "graph", list)):
        with blame(f"graph[{position}]"):
            ops.append(_read_op(record))
    yield from ops
    # The dump of a partition names its outputs, and ops inside it may read some of them too.
    made = {x.id: x for op in ops for x in op.outputs}
    ids = {op.id for op in ops}
    inner = {x.id for op in ops for x in op.reads} - {op.reads[0].id for op in ops if op.kind == END}
    free_ids = (id for id in count() if id not in ids)
    for port in _field(document, "output_ports", list, []):
        if type(port) is not int or port not in made:
            raise InvalidArgumentError(f"'output_ports' holds {port!r}, which is not the id of any op's output.")
        if port in inner:
            yield Op(next(free_ids), END, [made[port]], [])


def text_of(entries: Sequence[Entry]) -> str:
    made = [x.id for entry in entries for x in entry.op.outputs]
    read = dict.fromkeys(x.id for entry in entries for x in entry.op.reads)
    document = {
        "version": VERSION,
        "engine_kind": "cpu",
        "fpmath_mode": "strict",
        "fpmath_mode_apply_to_int": "false",
        "input_ports": sorted(read.keys() - made),
        "output_ports": [tensor for tensor in made if tensor not in read],
        "graph": [_op_record(entry) for entry in entries],
    }
    return _respelled(json.dumps(document, indent=2), _WRITTEN_WORDS) + "\n"


def _respelled(text: str, words: dict[str, str]) -> str:
    return _STRING_OR_WORD.sub(lambda match: words.get(match[0], match[0]), text)


def _parse(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    try:
        text = data.decode(json.detect_encoding(data))
        steps = (1 if bracket in "[{" else -1 for bracket in _STRING_OR_BRACKET.findall(text) if bracket)
        if max(accumulate(steps), default=0) > _MAX_DEPTH:
            raise ValueError(f"it nests over {_MAX_DEPTH} deep")
        return json.loads(_respelled(text, _READ_WORDS), object_pairs_hook=_object)
    except ValueError as error:
        raise InvalidArgumentError(f"it is not valid JSON: {error}.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"an object has the key {key!r} twice")
        record[key] = value
    return record


def _field(record: Any, key: str, kind: type, default: Any = None) -> Any:
    if type(record) is not dict:
        raise InvalidArgumentError(f"an object with the key {key!r} was expected, not {_brief(record)}.")
    if key not in record and default is None:
        raise InvalidArgumentError(f"the key {key!r} is missing.")
    value = record.get(key, default)
    if type(value) is not kind:
        raise InvalidArgumentError(f"{key!r} is {_brief(value)}, but must be {_JSON_NAMES[kind]}.")
    return value


def _brief(value: Any) -> str:
    return _JSON_NAMES[type(value)] if type(value) in (list, dict) else repr(value)[:80]


def _read_op(record: Any) -> Op:
    inputs = [None if x is None else _read_tensor(x) for x in _field(record, "inputs", list)]
    outputs = [_read_tensor(x) for x in _field(record, "outputs", list)]
    name = _field(record, "name", str, "") or None
    op = Op(_field(record, "id", int), _field(record, "kind", str), inputs, outputs, name=name)
    for key, attribute in _field(record, "attrs", dict, {}).items():
        with blame(f"{op}, attribute {key!r}"):
            op.attributes[key] = _read_attribute(attribute)
    return op


def _read_attribute(record: Any) -> Any:
    name = _field(record, "type", str)
    types = _ATTRIBUTE_TYPES.get(name.removesuffix("[]"))
    is_list = name.endswith("[]")
    if types is None:
        raise InvalidArgumentError(f"its type is {name!r}, but must be s64, s64[], f32, f32[], bool or string.")
    items = _field(record, "value", list) if is_list else [record.get("value")]
    for item in items:
        is_in_range = type(item) is not int or (item in (0, 1) if bool in types else abs(item) <= 2**63)
        if type(item) not in types or not is_in_range:
            raise InvalidArgumentError(f"its value holds {_brief(item)}, but its type is {name}.")
    values = [types[0](item) for item in items]
    return values if is_list else values[0]


def _read_tensor(record: Any) -> LogicalTensor:
    id = _field(record, "id", int)
    with blame(f"tensor {id}"):
        data_type = _field(record, "dtype", str)
        layout = _field(record, "layout_type", str, "strided")
        property = _field(record, "property_type", str, "undef")
        encoding = _field(record, "encoding", str, "dense")
        dims: list[Any] | None = _read_sizes(_field(record, "shape", list))
        strides = _read_sizes(_field(record, "stride", list)) if "stride" in record else None
    # oneDNN writes one unknown entry for a shape or strides that are unknown in any way.
    if dims == [None] and record.get("ndims") != 1:
        dims = None
        strides = None
    elif dims is not None and (strides == [None] or layout == "undef"):
        strides = [None] * len(dims)
    layout_id = record.get("layout_id")
    # oneDNN does not write which of its own opaque layouts a tensor had, so the choice is ours again.
    layout = {"undef": "strided", "opaque": "any" if layout_id is None else "opaque"}.get(layout, layout)
    strides = strides if layout == LayoutType.STRIDED and encoding == Encoding.DENSE else None
    return LogicalTensor(
        id,
        data_type,
        dims,
        layout_type=layout,
        strides=strides,
        layout_id=layout_id,
        property=property,
        encoding=encoding,
    )


def _read_sizes(sizes: list[Any]) -> list[Any]:
    """A list of dims or strides. oneDNN before 3.0 wrote -1 for an unknown one."""
    return [None if type(size) is int and size in (UNKNOWN, -1) else size for size in sizes]


def _op_record(entry: Entry) -> dict[str, Any]:
    op = entry.op
    attributes = {}
    for name, value in op.attributes.items():
        # The operator holds the value in its declared type and spelling, which oneDNN insists on.
        value = getattr(entry.node.operator, name) if entry.node else value
        if name == "auto_pad" and isinstance(value, str):
            value = "None" if value.lower() == "none" else value.upper()
        if value is not None:
            with blame(f"{op}, attribute {name!r}"):
                attributes[name] = _attribute_record(value)
    return {
        "id": op.id,
        "name": op.name or "",
        "kind": op.kind,
        "attrs": attributes,
        "inputs": [x and _tensor_record(x) for x in op.inputs],
        "outputs": [_tensor_record(x) for x in op.outputs],
    }


def _attribute_record(value: Any) -> dict[str, Any]:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, str):
        return {"type": "string", "value": value}
    if isinstance(value, bool):
        return {"type": "bool", "value": int(value)}
    is_list = isinstance(value, list | tuple)
    for name, kind, convert in (("s64", numbers.Integral, int), ("f32", numbers.Real, float)):
        if all(isinstance(item, kind) for item in (value if is_list else [value])):
            if is_list:
                return {"type": f"{name}[]", "value": list(map(convert, value))}
            return {"type": name, "value": convert(value)}
    raise InvalidArgumentError(f"the format has no type for {value!r}.")


def _tensor_record(x: LogicalTensor) -> dict[str, Any]:
    record = {
        "id": x.id,
        "dtype": x.data_type,
        "shape": _written_sizes(x.dims),
        "stride": _written_sizes(x.strides if x.layout_type == LayoutType.STRIDED else None),
        "layout_type": x.layout_type,
        "property_type": x.property,
    }
    # Facts that oneDNN's format would lose.
    if x.encoding != Encoding.DENSE:
        record["encoding"] = x.encoding
    if x.dims == (None,):
        record["ndims"] = 1
    if x.layout_type == LayoutType.OPAQUE:
        record["layout_id"] = x.layout_id
    return record


def _written_sizes(sizes: Dims | None) -> list[int]:
    return [UNKNOWN] if sizes is None else [UNKNOWN if size is None else size for size in sizes]
