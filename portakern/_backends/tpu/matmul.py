"""`matmul` with a quantized weight on TPUs."""

from typing import Any

import jax

from portakern._backends.tpu import products
from portakern.extend import Call, Kernel, QuantizedArray, rounded_for


def _supports(call: Call) -> str | None:
    if not isinstance(call.arrays[1], QuantizedArray):
        return "it takes quantized weights, and leaves float ones to XLA"
    return products.objection(call)


def _multiply(x: Any, w: Any, dtype: Any, transposed: bool, settings: dict[str, Any]) -> Any:
    from portakern._backends.tpu.pallas.product import product

    rows, stack = x.reshape(-1, x.shape[-1]), jax.tree.map(lambda leaf: leaf[None], w)
    return product(rows, stack, None, dtype, transposed, **settings).reshape(*x.shape[:-1], -1)


def _forward(x: Any, w: Any, *, input_format: str | None, **settings: Any) -> Any:
    return _multiply(rounded_for(x, w, input_format), w, x.dtype, False, settings)


def _backward(
    cotangent: Any, saved: Any, x: Any, w: Any, *, input_format: str | None, **settings: Any
) -> Any:
    return _multiply(cotangent, w, x.dtype, True, settings), None


KERNEL = Kernel(
    "matmul",
    name="mosaic_tpu",
    forward=_forward,
    backward=_backward,
    options=("input_format",),
    supports=_supports,
    configure=products.configure,
    verify=True,
)
