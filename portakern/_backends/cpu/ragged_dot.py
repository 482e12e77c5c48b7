"""`ragged_dot` on the CPU."""

from typing import Any

import jax

from portakern._backends.cpu import library, weights
from portakern.extend import Kernel, QuantizedArray, rounded_for


def _forward(lhs: Any, rhs: Any, group_sizes: Any, *, input_format: str | None) -> Any:
    return weights.product(lhs, rhs, input_format, dtype=lhs.dtype, group_sizes=group_sizes)


def _backward(
    cotangent: Any, saved: Any, lhs: Any, rhs: Any, group_sizes: Any, *, input_format: str | None
) -> Any:
    d_lhs = weights.product(
        cotangent, rhs, None, dtype=lhs.dtype, transposed=True, group_sizes=group_sizes
    )
    if isinstance(rhs, QuantizedArray):
        return d_lhs, None
    d_rhs = jax.ShapeDtypeStruct(rhs.shape, rhs.dtype)
    operands = (rounded_for(lhs, rhs, input_format), group_sizes, cotangent)
    _, numbers = weights.pack([rhs])
    return d_lhs, library.call("ragged_weight_gradient", d_rhs, *operands, weights=numbers)


KERNEL = Kernel(
    "ragged_dot",
    name="native",
    forward=_forward,
    backward=_backward,
    options=("input_format",),
    supports=lambda call: weights.objection(call, call.arrays[0], call.arrays[1:2]),
)
