"""`matmul`, `gated_mlp` and `ragged_dot` for a few rows and quantized weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from portakern._backends.cuda import limits
from portakern._backends.cuda.nvrtc import launcher, product, weights
from portakern._backends.cuda.nvrtc.product import Product
from portakern.extend import Call, Kernel

_FLOATS = (*limits.HALVES, "float32")

kernel = functools.partial(Kernel, name=launcher.NAME, configure=product.configure, verify=True)


def objection(
    call: Call, parts: Sequence[Any], dtypes: Sequence[str] = limits.HALVES, experts: Any = 1
) -> str | None:
    """What rules out multiplying the call's first array by `parts`."""
    x = call.arrays[0]
    if reason := weights.objection(parts) or launcher.objection(call, dtypes):
        return reason
    if call.precision == "F32_F32_F32":
        return "it multiplies float32 as two parts of float16, not as F32_F32_F32"
    if x.dtype == "float32" and any(map(weights.has_table, parts)):
        return f"it takes {parts[0].format} only with 16-bit inputs"
    if math.prod(x.shape[:-1]) > limits.FEW_ROWS * experts:
        return f"it takes at most {limits.FEW_ROWS} rows for each weight"
    return None


def as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def shaped_like(x: jax.Array, rows: jax.Array) -> jax.Array:
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


def _matmul(x: jax.Array, w: Any, *, input_format: str | None, **settings: Any) -> jax.Array:
    return shaped_like(x, Product(**settings).plain(as_rows(x), w, input_format))


def _gated_mlp(
    x: jax.Array, gate: Any, up: Any, down: Any, *, activation: str, input_format: Any, **rest: Any
) -> jax.Array:
    out = Product(**rest).gated(as_rows(x), gate, up, down, activation, input_format)
    return shaped_like(x, out)


def _supports_gated_mlp(call: Call) -> str | None:
    _, gate, up, _ = call.arrays
    if reason := objection(call, call.arrays[1:]):
        return reason
    if call.options["input_format"] and gate.group_size != up.group_size:
        return "it takes input_format only if gate and up have one size of group"
    return None


def _ragged_dot(lhs: Any, rhs: Any, sizes: Any, *, input_format: Any, **settings: Any) -> jax.Array:
    return Product(**settings).plain(lhs, rhs, input_format, sizes)


def _supports_ragged_dot(call: Call) -> str | None:
    lhs, rhs, sizes = call.arrays
    if reason := objection(call, [rhs], _FLOATS, sizes.shape[0]):
        return reason
    rows = lhs.shape[0] * (2 if lhs.dtype == "float32" else 1)
    if product.most_tiles(rows, sizes.shape[0]) > launcher.LONGEST_SIDE:
        return f"it takes at most {launcher.LONGEST_SIDE} tiles of rows"
    return None


KERNELS = (
    kernel(
        "matmul",
        forward=_matmul,
        options=("input_format",),
        supports=lambda call: objection(call, call.arrays[1:], _FLOATS),
    ),
    kernel(
        "gated_mlp",
        forward=_gated_mlp,
        options=("activation", "input_format"),
        supports=_supports_gated_mlp,
    ),
    kernel(
        "ragged_dot", forward=_ragged_dot, options=("input_format",), supports=_supports_ragged_dot
    ),
)
