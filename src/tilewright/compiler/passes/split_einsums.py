"""Spells an Einsum that is a batched matrix product as a MatMul, so that attention written with it can be joined."""

from typing import NamedTuple

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.ops.einsum import Einsum, EinsumProduct, parse_equation
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.softmax import SoftMax


class _Product(NamedTuple):
    """The labels of a batched product: `batch + rows + inner` times `batch + inner + columns`."""

    batch: str
    rows: str
    inner: str
    columns: str


def split_einsums(editor: Editor) -> None:
    if not editor.nodes(SoftMax):
        return
    for node in editor.visit(Einsum):
        if type(node.operator) is Einsum and len(node.reads) == 2:
            _split(editor, node, node.operator.equation)


def _split(editor: Editor, node: Node, equation: str) -> None:
    inputs, output = parse_equation(equation)
    terms = [term.replace("...", ".") for term in (*inputs, output)]
    if len(terms) != 3 or (product := _as_product(*terms)) is None:
        return
    left, right, result = terms
    batch, rows, inner, columns = product
    # A product can take the last two axes in either order, even after an ellipsis.
    left_order, right_order = (batch + "".join(x for x in term if x not in batch) for term in (left, right))
    order = batch + rows + columns
    matmul = EinsumProduct(
        equation=f"{left_order},{right_order}->{order}".replace(".", "..."),
        transpose_a=left_order[-1] != inner,
        transpose_b=right_order[-1] == inner,
    )

    def moved(tensor: int, labels: str, wanted: str) -> int:
        if labels == wanted:
            return tensor
        return editor.add(StaticTranspose(order=tuple(map(labels.index, wanted))), [tensor], node.ops)

    operands = [moved(node.reads[0], left, left_order), moved(node.reads[1], right, right_order)]
    editor.replace_uses(node.outputs[0], moved(editor.add(matmul, operands, node.ops), order, result))


def _as_product(left: str, right: str, result: str) -> _Product | None:
    """The roles of the labels, if the equation is a batched product. An ellipsis is the label ".".

    An ellipsis has to come first and stay there. Its rank is not known, so no transpose could move it. That rank may
    also differ between the operands, whose axes a product aligns from the end.
    """
    terms = (left, right, result)
    if any(len(set(term)) < len(term) for term in terms):
        return None
    # The batch keeps the order of a term that ends in its matrix. In attention, that is the scores.
    shared = set(left) & set(right) & set(result)
    model = next((term for term in (result, left, right) if shared.isdisjoint(term[-2:])), result)
    batch = "".join(label for label in model if label in shared)
    own_left, own_right, own_result = (set(term) - shared for term in terms)
    if {len(own_left), len(own_right), len(own_result)} != {2} or own_left ^ own_right != own_result:
        return None
    product = _Product(batch, *own_left & own_result, *own_left & own_right, *own_right & own_result)
    is_in_place = all(term.startswith(batch) for term in terms) and result.endswith(product.columns)
    return product if "." not in "".join(terms) or (batch.startswith(".") and is_in_place) else None
