"""`ragged_dot` on the CPU."""

from typing import Any

from portakern._backends.cpu import weights
from portakern.extend import Kernel, QuantizedArray, rounded_for


def _forward(
    lhs: Any, rhs: Any, sizes: Any, *, input_format: str | None, compute_format: str | None
) -> Any:
    own, _, _ = weights.roundings(compute_format, rhs)
    return weights.product(lhs, rhs, input_format, dtype=lhs.dtype, group_sizes=sizes, rounding=own)


def _backward(
    cotangent: Any,
    saved: Any,
    lhs: Any,
    rhs: Any,
    sizes: Any,
    *,
    input_format: str | None,
    compute_format: str | None,
) -> Any:
    _, of_lhs, of_rhs = weights.roundings(compute_format, rhs)
    d_lhs = weights.product(
        cotangent, rhs, None, dtype=lhs.dtype, transposed=True, group_sizes=sizes, rounding=of_lhs
    )
    if isinstance(rhs, QuantizedArray):
        return d_lhs, None
    rows = rounded_for(lhs, rhs, input_format)
    return d_lhs, weights.sum_over_rows(rows, cotangent, rhs.dtype, of_rhs, sizes)


KERNEL = Kernel(
    "ragged_dot",
    name="native",
    forward=_forward,
    backward=_backward,
    options=("input_format", "compute_format"),
    supports=lambda call: weights.objection(call, call.arrays[0], call.arrays[1:2]),
)
