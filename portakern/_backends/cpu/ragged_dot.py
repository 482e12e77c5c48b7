"""`ragged_dot` on the CPU."""

from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cpu import library, weights
from portakern.extend import Kernel, QuantizedArray, rounded_for


def _forward(lhs: Any, rhs: Any, group_sizes: Any, *, input_format: str | None) -> Any:
    sizes = _after(lhs, group_sizes)
    return weights.product(lhs, rhs, input_format, dtype=lhs.dtype, group_sizes=sizes)


def _after(lhs: Any, sizes: Any) -> Any:
    """The same sizes, which XLA cannot compute before `lhs`.

    Constant ones would be one more step that is ready when the program starts. With ten such steps
    XLA wakes a thread, which costs a very short program a fifth of its time.
    """
    return sizes + (lhs[:1, :1] > jnp.inf).sum(dtype=sizes.dtype)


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
