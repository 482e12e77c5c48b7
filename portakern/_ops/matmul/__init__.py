"""The product of activations and a float or quantized weight."""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import BlockSize, Call, Op, dispatch, leading_axes
from portakern._dispatch.leaves import format_of
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.sizes import as_left_factor
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.matmul.kept import bilinear, kept_matmul, rounded_weight_gradient
from portakern._ops.matmul.rounding import Rounding, check_compute_format
from portakern._ops.mixing import as_stored
from portakern._quant import QuantizedArray
from portakern._quant.inputs import check_input_format, round_input
from portakern._quant.layout import ROW_BLOCK

# How much of a quantized weight is expanded at a time.
_SLAB_ELEMENTS = BlockSize(cpu=1 << 20, accelerator=1 << 24)
# XLA's CPU code may add a narrow product's terms in one chain, which drifts if it is longer.
_MOST_SLAB_ROWS = BlockSize(cpu=512, accelerator=1 << 24)


def matmul(
    x: Any,
    w: Any,
    *,
    input_format: str | None = None,
    compute_format: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ w`, summed in float32 or wider. A quantized weight is never expanded whole.

    >>> w = pk.quantize(jnp.ones((64, 3)), "int4")
    >>> pk.matmul(jnp.ones((1, 64)), w, input_format="int8").round().tolist()
    [[64.0, 64.0, 64.0]]

    Args:
      x: floats [..., K].
      w: floats [K, N] of any width, or a `QuantizedArray`.
      input_format: "int8" or "fp8" rounds `x` first, scaling each row by its largest magnitude
        within each of the weight's groups. A float weight is one group. The gradient passes
        straight through the rounding.
      compute_format: "bfloat16", "int8" or "fp8" rounds both operands of this product, and of its
        two gradients, on any device. It does nothing for a quantized weight.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      [..., N], in the dtype of `x`.
    """
    check_input_format(input_format)
    check_compute_format(compute_format)
    return _checked(
        check.as_array("x", x),
        check.as_weight("w", w),
        input_format,
        compute_format,
        False,
        check.as_name("implementation", implementation),
    )


def matmul_transposed(
    x: Any,
    w: Any,
    *,
    input_format: str | None = None,
    compute_format: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ w.T` for a float `w`, with no copy of it: a tied embedding serves as the output head."""
    return _checked(x, w, input_format, compute_format, True, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _checked(
    x: Any,
    w: Any,
    input_format: str | None,
    compute_format: str | None,
    transposed: bool,
    implementation: str | None,
) -> jax.Array:
    check_activations(x)
    check_weight("w", w, x.shape[-1], f"the last axis of x {x.shape}", transposed=transposed)
    x, w = as_stored(x, w)
    if not is_rounded_by(compute_format, x, w):
        arguments = {"w": w, "input_format": input_format, "transposed": transposed}
        return call_on_rows(MATMUL, implementation, x, arguments)
    options: dict[str, Any] = {"compute_format": compute_format, "transposed": transposed}

    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        return dispatch(MATMUL, implementation, x=x, w=w, **options)[0]

    # A kernel that is asked for by name need not have a private op.
    portable = PORTABLE if implementation == PORTABLE else None
    multiply_kept = functools.partial(kept_matmul, **options, implementation=portable)
    rows = jnp.atleast_2d(rounded_for(x, w, input_format).astype(x.dtype))
    out = bilinear(multiply, multiply_kept, rows, w)
    return out[0] if x.ndim == 1 else out


def is_rounded_by(compute_format: str | None, x: Any, w: Any) -> bool:
    """Whether the format changes their product. If not, the op keeps all its kernels."""
    if compute_format is None or isinstance(w, QuantizedArray):
        return False
    return not x.dtype.name == w.dtype.name == compute_format


def check_activations(x: Any) -> None:
    check.check_float("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., K], got a scalar.")


def check_weight(name: str, w: Any, rows: int, source: str, *, transposed: bool = False) -> None:
    check.check_weight_type(name, w)
    if w.ndim != 2 or w.shape[transposed] != rows:
        expected = f"(N, {rows})" if transposed else f"({rows}, N)"
        raise ValueError(f"{name} must have shape {expected} to match {source}; got {w.shape}.")


def call_on_rows(
    called: Op, implementation: str | None, x: Any, arguments: dict[str, Any]
) -> jax.Array:
    """Gives a lone vector a batch axis, so that kernels always get rows."""
    if x.ndim == 1:
        return call_on_rows(called, implementation, x[None], arguments)[0]
    return dispatch(called, implementation, x=x, **arguments)[0]


def rounded_for(x: jax.Array, w: Any, input_format: str | None) -> jax.Array:
    """The activations as the product with `w` sees them."""
    if input_format is None:
        return x
    group_size = w.group_size if isinstance(w, QuantizedArray) else max(x.shape[-1], 1)
    return round_input(x.astype(check.accumulator(x)), input_format, group_size)


def product(
    x: jax.Array,
    w: Any,
    input_format: str | None,
    transposed: bool = False,
    compute_format: str | None = None,
) -> jax.Array:
    """The portable product, left in float32 or wider."""
    x = rounded_for(x, w, input_format)
    if isinstance(w, QuantizedArray):
        return _quantized_product(x, w)
    if compute_format:
        found = Rounding.of_result(compute_format).dot(x, w if transposed else w.T)
        return found.astype(check.accumulator(x, w))
    return wide_dot(x, w.T if transposed else w)


def input_gradient(
    cotangent: jax.Array, w: Any, transposed: bool = False, compute_format: str | None = None
) -> jax.Array:
    """`cotangent @ w.T`, left in float32 or wider."""
    if compute_format:
        w = w.T if transposed else w
        found = Rounding.of_input_gradient(compute_format, *w.shape).dot(cotangent, w)
        return found.astype(check.accumulator(cotangent, w))
    if not isinstance(w, QuantizedArray):
        return wide_dot(cotangent, w if transposed else w.T)
    cotangent = cotangent.astype(check.accumulator(cotangent))
    x = jnp.zeros((*cotangent.shape[:-1], w.shape[0]), cotangent.dtype)
    return jax.vjp(lambda x: _quantized_product(x, w), x)[1](cotangent)[0]


def weight_gradient(
    x: jax.Array,
    cotangent: jax.Array,
    w: Any,
    input_format: str | None,
    transposed: bool = False,
    compute_format: str | None = None,
) -> jax.Array:
    """`x.T @ cotangent` over all the rows, as the gradient of a float `w`."""
    x = rounded_for(x, w, input_format)
    left, right = (cotangent, x) if transposed else (x, cotangent)
    if compute_format:
        return rounded_weight_gradient(left, right, compute_format).astype(w.dtype)
    dtype = left.dtype if left.dtype == right.dtype else check.accumulator(left, right)
    rows = tuple(range(x.ndim - 1))
    return jax.lax.dot_general(
        left.astype(dtype),
        right.astype(dtype),
        ((rows, rows), ((), ())),
        preferred_element_type=check.accumulator(left, right),
    ).astype(w.dtype)


def wide_dot(x: jax.Array, w: jax.Array) -> jax.Array:
    dtype = x.dtype if x.dtype == w.dtype else check.accumulator(x, w)
    factors = as_left_factor(x.astype(dtype)), w.astype(dtype)
    return jnp.dot(*factors, preferred_element_type=check.accumulator(x, w))


def _quantized_product(x: jax.Array, w: QuantizedArray) -> jax.Array:
    """Expands a slab of rows at a time, which leaves any sharding of the columns intact."""
    rows, columns = w._stored_rows, w.shape[1]
    slab = _slab_rows(x, columns)

    # Without the checkpoint, the gradient would keep every slab.
    @functools.partial(jax.checkpoint, static_argnums=3, prevent_cse=False)
    def part(x: jax.Array, w: QuantizedArray, start: Any, count: int) -> jax.Array:
        values = w._rows(start, count)[: x.shape[-1]]
        # float16 has too little range for a scale times a code.
        values = values.astype(x.dtype) if x.dtype == jnp.bfloat16 else values
        return wide_dot(jax.lax.dynamic_slice_in_dim(x, start, len(values), -1), values)

    if rows <= slab:
        return part(x, w, 0, rows)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, w.padding[0])])
    total = jnp.zeros((*x.shape[:-1], columns), check.accumulator(x))
    total = jax.lax.fori_loop(0, rows // slab, lambda i, t: t + part(x, w, i * slab, slab), total)
    rest = rows % slab
    return total + part(x, w, rows - rest, rest) if rest else total


def _slab_rows(x: jax.Array, columns: int) -> int:
    # Each slab rereads the result, so one as large as the result costs no more memory than that.
    batch = x.size // max(x.shape[-1], 1)
    wanted = max(
        _SLAB_ELEMENTS() // max(columns, 1), min(batch, 512) if isinstance(batch, int) else 0
    )
    return max(min(wanted, _MOST_SLAB_ROWS()) // ROW_BLOCK, 1) * ROW_BLOCK


def _portable(
    x: jax.Array,
    w: Any,
    *,
    input_format: str | None = None,
    transposed: bool = False,
    compute_format: str | None = None,
) -> jax.Array:
    return product(x, w, input_format, transposed, compute_format).astype(x.dtype)


def _rounded_backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, ...],
    wanted: Collection[str],
    x: jax.Array,
    w: jax.Array,
    input_format: str | None,
    **options: Any,
) -> dict[str, jax.Array]:
    d_x = input_gradient(cotangent, w, **options).astype(x.dtype)
    return {"x": d_x, "w": weight_gradient(x, cotangent, w, input_format, **options)}


def _result_types(x: Any, w: Any, transposed: bool, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[not transposed]), x.dtype)]


def depth_axis(name: str, w: Any, input_format: str | None) -> str | None:
    """Rounding for a float weight takes its scale from the whole row, which must stay whole."""
    return name if input_format is None or isinstance(w, QuantizedArray) else None


def _axes(x: Any, w: Any, input_format: str | None, transposed: bool, **_: Any) -> Any:
    leading, depth = leading_axes(x.ndim - 1), depth_axis("depth", w, input_format)
    weight = ("columns", depth) if transposed else (depth, "columns")
    return {"x": (*leading, depth), "w": weight}, [(*leading, "columns")]


def product_kind(call: Call) -> dict[str, Any]:
    """What sets a product with a weight apart for tuning."""
    options = {
        name: call.options.get(name) for name in ("input_format", "compute_format", "transposed")
    }
    return {"weight": format_of(call.arrays[1])} | {k: v for k, v in options.items() if v}


def multiply_adds(x: Any, *weights: Any) -> int:
    """Of each row of `x` with one matrix of each weight."""
    sizes = (math.prod(w.shape[-2:]) for w in weights if w is not None)
    return math.prod(x.shape[:-1]) * sum(sizes)


MATMUL = op(
    _portable,
    name="matmul",
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=matmul,
    result_types=_result_types,
    kind=product_kind,
    work=lambda x, w, **_: multiply_adds(x, w),
    backward=_rounded_backward,
    backward_option="compute_format",
)
