"""Which versions of each domain's ops the rules understand."""

from collections.abc import Mapping, Sequence

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.functions import PREVIEW_DOMAIN, domain_of, schema_of
from tilewright.support.forking import imported

Opsets = Mapping[str, int]
"""The version of each domain. ONNX's own domain is the empty string."""

OLDEST_OPSET = 7
NEWEST_OPSETS: Opsets = {"": 29, "com.microsoft": 1, PREVIEW_DOMAIN: 1}
"""The newest supported versions. As in ONNX Runtime, they also serve for a domain that a model does not import."""


def with_imports(outer: Opsets, imports: Sequence[Message]) -> Opsets:
    """The opsets inside a model or a function. Of two entries for one domain, ONNX Runtime takes the last."""
    return {**outer, **{domain_of(entry): int(entry.version) for entry in imports}}


def check_opset(node: Message, opsets: Opsets) -> None:
    """Refuse a node of a known domain that may mean something else in its opset than its rule assumes."""
    domain = domain_of(node)
    opset = opsets[domain]
    newest = NEWEST_OPSETS[domain]
    if opset > newest and not _means_the_same(node, opset, newest):
        raise UnsupportedError(
            f"the model has opset {opset} of {domain or 'ai.onnx'}, but the newest supported is {newest}."
            " Export it with an older opset, or upgrade Tilewright."
        )
    if not domain and opset < OLDEST_OPSET and not _means_the_same(node, opset, OLDEST_OPSET):
        raise UnsupportedError(
            f"the model has opset {opset}, but the oldest supported is {OLDEST_OPSET}."
            " Export it again, or raise its opset with onnx.version_converter."
        )


def _means_the_same(node: Message, opset: int, supported: int) -> bool:
    """Whether the installed onnx package knows `opset`, and gives the op one definition in both opsets."""
    if opset > imported("onnx.defs").onnx_opset_version():
        return False
    stated, known = (schema_of(node, version) for version in (opset, supported))
    return stated is not None and known is not None and stated.since_version == known.since_version
