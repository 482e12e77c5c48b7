"""A convolution whose windows tile its input, as a vision transformer's first layer does."""

import math
from typing import Any

import jax

from portakern._ops.matmul import matmul, matmul_transposed
from portakern._rewrite import axes, formats
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Role
from portakern._rewrite.match import (
    Match,
    Operands,
    Pattern,
    at_most,
    float_type,
    precision_of,
    type_name,
)
from portakern._rewrite.patterns.conv import CONV
from portakern._rewrite.terms import Term, attempt

_FEW_PATCHES = 127


def _find(term: Term) -> Match:
    node, params = term.node, term.node.params
    image, kernel = (Term.of(value, term.constants).narrow for value in node.inputs)
    ours, theirs, result = params["dimension_numbers"]
    window = tuple(kernel.value.shape[d] for d in theirs[2:])
    ones = (params["feature_group_count"], params["batch_group_count"])
    if (
        kernel.value.role == Role.COMPUTED
        or window != tuple(params["window_strides"])
        or any(size != 1 for size in (*ones, *params["lhs_dilation"], *params["rhs_dilation"]))
        or any(size != 0 for sides in params["padding"] for size in sides)
    ):
        raise Mismatch
    # The patches would be copied whole, where the convolution gathers a few at a time.
    outputs = term.value.shape[result[1]]
    count, size = (math.prod(each.value.shape) // outputs for each in (term, kernel))
    float_type(kernel)
    choice = formats.choose("matmul", (count, size, outputs), image.value, [kernel.value], [node])
    is_copied = not at_most(count, _FEW_PATCHES) and math.prod(window) > 1
    if is_copied and not choice.format and attempt(CONV.find, term):
        raise Mismatch
    dtype, precision = float_type(image, term), precision_of(node)
    columns = term.layout[result[1]]
    stored = tuple(columns if d == theirs[0] else g for d, g in enumerate(kernel.layout))
    kernel = kernel.with_(kernel.value, stored)
    depth = axes.without(kernel.axes, columns)
    rows = tuple(group for d, group in enumerate(term.layout) if d != result[1])
    groups = {ours[0]: term.layout[result[0]], ours[1]: stored[theirs[1]]}
    for dimension, inner, outer in zip(ours[2:], theirs[2:], result[2:], strict=True):
        groups[dimension] = (*term.layout[outer], *stored[inner])
    layout = tuple(groups[d] for d in sorted(groups))

    def compute(operands: Operands) -> Any:
        # No window reaches a remainder at the edge.
        x = jax.lax.slice(operands[image.value], [0] * len(layout), list(map(axes.size_of, layout)))
        x = axes.arrange(x, layout, (*rows, depth)).astype(dtype)
        # Or else XLA gathers the patches again, and slowly, for each rounding of them.
        x = jax.lax.optimization_barrier(x) if choice.format else x
        function, order = (matmul_transposed, -1) if theirs[0] == 0 else (matmul, 1)
        w = operands.arranged(kernel, *(depth, columns)[::order])
        with precision():
            y = function(x, w, compute_format=choice.format)
        return axes.arrange(y, (*rows, columns), term.layout)

    detail = f"patches by {type_name(kernel.dtype, *kernel.value.shape)}"
    return Match(term.value, [image.value, kernel.value], compute, choice.after(detail))


PATCHES = Pattern("matmul", ("conv_general_dilated",), _find)
