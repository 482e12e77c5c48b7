"""Many rows by a quantized weight, in plain JAX that XLA turns into expansions and cuBLAS calls."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cuda import chips, limits, matmul, ragged_dot
from portakern._backends.cuda.cublas import operands
from portakern._backends.cuda.cublas.slabs import Products
from portakern.extend import ACTIVATIONS, Call, Kernel, QuantizedArray, Slower, gated_mlp_backward

_SLABS = (1 << 24, 1 << 26)  # in elements
_MOST_UNEXPANDED = 512  # rows. With more, writing the weight out costs little beside the product.


def _weights(call: Call) -> tuple[Any, ...]:
    return call.arrays[1:2] if call.op == "ragged_dot" else call.arrays[1:]


def _supports(call: Call) -> str | None:
    weights = _weights(call)
    if not all(isinstance(w, QuantizedArray) for w in weights):
        return "it takes only quantized weights"
    if reason := limits.objection(call, (*limits.HALVES, "float32")):
        return reason
    rows = math.prod(call.arrays[0].shape[:-1]) / math.prod(weights[0].shape[:-2])
    if rows <= limits.FEW_ROWS:
        return Slower(f"it is meant for more than {limits.FEW_ROWS} rows a weight")
    in_registers = (ragged_dot if call.op == "ragged_dot" else matmul).supports(call) is None
    if rows <= _MOST_UNEXPANDED and in_registers and not _is_eight_bit(call):
        return Slower("it would expand the weight in memory, which mosaic_gpu does not")
    return None


def _is_eight_bit(call: Call) -> bool:
    weights, input_format = _weights(call), call.options["input_format"]
    types = (operands.level_type(w, input_format, call.arrays[0].dtype) for w in weights)
    has_levels = any(dtype is not None for dtype in types)
    return has_levels and chips.chip_of(call).capability >= chips.FIRST_WITH_8_BITS[input_format]


def _configure(call: Call) -> list[dict[str, Any]]:
    weights, eight_bit = _weights(call), _is_eight_bit(call)
    is_large = max(math.prod(w.shape) for w in weights) > _SLABS[0]
    return [{"slab": slab, "eight_bit": eight_bit} for slab in _SLABS[: 1 + is_large]]


def _product(x: Any, w: Any, sizes: Any = None, *, input_format: Any, **settings: Any) -> jax.Array:
    return Products(x.dtype, group_sizes=sizes, **settings).forward(x, w, input_format, x.dtype)


def _product_backward(
    cotangent: Any,
    saved: Any,
    x: Any,
    w: Any,
    sizes: Any = None,
    *,
    input_format: Any,
    **settings: Any,
) -> jax.Array:
    return Products(x.dtype, group_sizes=sizes, **settings).backward(cotangent, w, x.dtype)


def _mlp(
    x: Any, gate: Any, up: Any, down: Any, *, activation: str, input_format: Any, **settings: Any
) -> jax.Array:
    multiply = Products(x.dtype, **settings).forward
    # float16 could overflow, and a value that is rounded twice may land on another level.
    narrow = x.dtype if x.dtype == jnp.bfloat16 and not input_format else jnp.float32
    gates, ups = (multiply(x, w, input_format, narrow).astype(jnp.float32) for w in (gate, up))
    return multiply(ACTIVATIONS[activation](gates) * ups, down, input_format, x.dtype)


def _mlp_backward(
    cotangent: Any, saved: Any, x: Any, *weights: Any, slab: int, eight_bit: bool, **options: Any
) -> Any:
    products = Products(x.dtype, slab, eight_bit)
    # Otherwise XLA may compute every layer's hidden values again during the forward pass.
    x, cotangent = jax.lax.optimization_barrier((x, cotangent))
    return gated_mlp_backward(
        products.forward, products.backward, cotangent, x, *weights, **options
    )


_kernel = functools.partial(
    Kernel, name="cublas", supports=_supports, configure=_configure, verify=True
)
KERNELS = (
    _kernel("matmul", forward=_product, backward=_product_backward, options=("input_format",)),
    _kernel("ragged_dot", forward=_product, backward=_product_backward, options=("input_format",)),
    _kernel(
        "gated_mlp", forward=_mlp, backward=_mlp_backward, options=("activation", "input_format")
    ),
)
