"""`matmul` on the CPU."""

from typing import Any

from portakern._backends.cpu import weights
from portakern._ops.matmul import weight_gradient
from portakern._plugins import Kernel
from portakern._quant import QuantizedArray


def _forward(x: Any, w: Any, *, input_format: str | None, transposed: bool) -> Any:
    return weights.product(x, w, input_format, dtype=x.dtype, transposed=transposed)


def _backward(
    cotangent: Any, saved: Any, x: Any, w: Any, *, input_format: str | None, transposed: bool
) -> Any:
    d_x = weights.product(cotangent, w, None, dtype=x.dtype, transposed=not transposed)
    if isinstance(w, QuantizedArray):
        return d_x, None
    return d_x, weight_gradient(x, cotangent, w, input_format, transposed)


KERNEL = Kernel(
    "matmul",
    name="native",
    forward=_forward,
    backward=_backward,
    options=("input_format", "transposed"),
    supports=lambda call: weights.objection(call, call.arrays[0], call.arrays[1:]),
)
