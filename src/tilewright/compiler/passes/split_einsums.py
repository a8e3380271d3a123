"""Spells an Einsum that is a batched matrix product as a MatMul, so that attention written with it can be joined."""

from typing import NamedTuple

from tilewright.compiler.passes.matching import Apply, Emit, Match, Tensor, rewrite
from tilewright.compiler.program import Program
from tilewright.ops.einsum import EinsumProduct, parse_equation
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.softmax import SoftMax


class _Product(NamedTuple):
    """The labels of a batched product: `batch + rows + inner` times `batch + inner + columns`."""

    batch: str
    rows: str
    inner: str
    columns: str


def split_einsums(program: Program) -> Program:
    if not any(isinstance(node.operator, SoftMax) for node in program.nodes):
        return program
    a = Tensor()
    b = Tensor()
    einsum = Apply("Einsum", a, b)

    def multiply(match: Match) -> Emit | None:
        inputs, output = parse_equation(match.operator(einsum).equation)
        terms = [term.replace("...", ".") for term in (*inputs, output)]
        if len(terms) != 3 or (product := _as_product(*terms)) is None:
            return None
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
        whole = Emit(matmul, _moved(match[a], left, left_order), _moved(match[b], right, right_order))
        return whole if order == result else Emit(_transpose(order, result), whole)

    return rewrite(program, (einsum, multiply))


def _as_product(left: str, right: str, result: str) -> _Product | None:
    """An ellipsis is the label ".". Its rank is not known, so no transpose could move it.

    It also has to come first. Its rank may differ between the operands, and a product aligns their axes from the end.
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


def _moved(tensor: int, labels: str, order: str) -> int | Emit:
    return tensor if labels == order else Emit(_transpose(labels, order), tensor)


def _transpose(labels: str, order: str) -> StaticTranspose:
    return StaticTranspose(order=tuple(map(labels.index, order)))
