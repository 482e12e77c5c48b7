"""`matmul` on the CPU."""

import math
from typing import Any

from portakern._backends.cpu import weights
from portakern.extend import Call, Kernel, QuantizedArray, Slower

_MANY_ROWS, _TINY_WEIGHT, _WIDE = 4096, 4096, 16


def _forward(x: Any, w: Any, *, input_format: str | None, transposed: bool) -> Any:
    return weights.product(x, w, input_format, dtype=x.dtype, transposed=transposed)


def _backward(
    cotangent: Any, saved: Any, x: Any, w: Any, *, input_format: str | None, transposed: bool
) -> Any:
    d_x = weights.product(cotangent, w, None, dtype=x.dtype, transposed=not transposed)
    if isinstance(w, QuantizedArray):
        return d_x, None
    return d_x, weights.weight_gradient(x, cotangent, w, input_format, transposed)


def _objection(call: Call) -> str | None:
    x, w = call.arrays
    if reason := weights.objection(call, x, [w]):
        return reason
    rows = math.prod(x.shape[:-1])
    if not isinstance(w, QuantizedArray) and x.dtype == "float32" and min(w.shape) >= _WIDE:
        return None
    # The kernel passes other rows through a scratch buffer, which is then most of the work.
    many = isinstance(rows, int) and rows >= _MANY_ROWS
    if many and math.prod(w.shape) <= _TINY_WEIGHT and call.options["input_format"] is None:
        return Slower("XLA is faster for thousands of rows by a tiny weight")
    return None


KERNEL = Kernel(
    "matmul",
    name="native",
    forward=_forward,
    backward=_backward,
    options=("input_format", "transposed"),
    supports=_objection,
)
