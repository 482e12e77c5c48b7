"""`jax.lax.ragged_dot`."""

from typing import Any

from portakern._ops.ragged_dot import ragged_dot
from portakern._rewrite import axes, formats
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    float_type,
    precision_of,
    type_name,
)
from portakern._rewrite.terms import Term


def _find(term: Term) -> Match:
    node = term.node
    numbers = node.params["ragged_dot_dimension_numbers"]
    (inputs, depth), batch = numbers.dot_dimension_numbers
    is_usual = (
        [len(value.shape) for value in node.inputs] == [2, 3, 1]
        and (tuple(inputs), tuple(numbers.lhs_ragged_dimensions)) == ((1,), (0,))
        and len(numbers.rhs_group_dimensions) == 1
        and not any(batch)
        and node.params["group_offset"] is None
    )
    if not is_usual:
        raise Leave("the op takes rows [M, K] in groups, weights [E, K, N] and no group_offset")
    lhs, rhs = (Term.of(value, term.constants).narrow for value in node.inputs[:2])
    float_type(rhs)
    dtype, precision, sizes = float_type(lhs, term), precision_of(node), node.inputs[2]
    order = (*numbers.rhs_group_dimensions, *depth)
    stack = [rhs.layout[d] for d in (*order, 3 - sum(order))]

    experts, *matrix = map(axes.size_of, stack)
    rows = lhs.value.shape[0] // experts
    choice = formats.choose("ragged_dot", (rows, *matrix), lhs.value, [rhs.value], [node])

    def compute(operands: Operands) -> Any:
        x, w = operands.arranged(lhs, *lhs.layout).astype(dtype), operands.arranged(rhs, *stack)
        with precision():
            return ragged_dot(x, w, operands[sizes], compute_format=choice.format)

    detail = f"by {type_name(rhs.dtype, *rhs.value.shape)}"
    return Match(term.value, [lhs.value, rhs.value, sizes], compute, choice.after(detail))


RAGGED_DOT = Pattern("ragged_dot", ("ragged_dot_general",), _find)
