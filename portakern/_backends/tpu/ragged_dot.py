"""`ragged_dot` and its gradients on TPUs."""

from typing import Any

from portakern._backends.tpu import products
from portakern._backends.tpu.chips import LANES
from portakern.extend import Call, Kernel, QuantizedArray, rounded_for


def _supports(call: Call) -> str | None:
    if reason := products.objection(call):
        return reason
    lhs, rhs, _ = call.arrays
    is_narrow = isinstance(rhs, QuantizedArray) and rhs.codes.shape[-1] < LANES
    if is_narrow and lhs.shape[0] < rhs.shape[0]:
        return f"it would copy every weight into tiles of {LANES} columns, and use only a few"
    return None


def _forward(
    lhs: Any, rhs: Any, group_sizes: Any, *, input_format: str | None, **settings: Any
) -> Any:
    from portakern._backends.tpu.pallas.product import product

    rounded = rounded_for(lhs, rhs, input_format)
    return product(rounded, rhs, group_sizes, lhs.dtype, False, **settings)


def _backward(
    cotangent: Any,
    saved: Any,
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    *,
    input_format: str | None,
    **settings: Any,
) -> Any:
    from portakern._backends.tpu.pallas.product import product
    from portakern._backends.tpu.pallas.weight_gradient import weight_gradient

    d_lhs = product(cotangent, rhs, group_sizes, lhs.dtype, True, **settings)
    if isinstance(rhs, QuantizedArray):
        return d_lhs, None
    rounded = rounded_for(lhs, rhs, input_format)
    return d_lhs, weight_gradient(rounded, cotangent, rhs, group_sizes, **settings)


KERNEL = Kernel(
    "ragged_dot",
    name="mosaic_tpu",
    forward=_forward,
    backward=_backward,
    options=("input_format",),
    supports=_supports,
    configure=products.configure,
    verify=True,
)
