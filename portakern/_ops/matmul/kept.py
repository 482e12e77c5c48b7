"""Derivatives of rounded products that keep their inputs narrow for the backward pass.

An op's own derivative keeps its arguments as they came. But a product is linear in each operand, so
its derivative is two more products, and the one that meets the weight's tangent can take a narrow
copy of the input. Transposing those runs the ops' backward kernels.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from portakern._dispatch import dispatch, leading_axes, registry
from portakern._ops.define import op
from portakern._ops.matmul.rounding import Rounded, Rounding, rounded

Function = Callable[..., jax.Array]


def bilinear(multiply: Function, multiply_kept: Function, *arrays: jax.Array) -> jax.Array:
    """`multiply(x, w, *integers)`. `multiply_kept` stands in for it where `w` is a tangent."""
    either = jax.custom_jvp(lambda *arrays: multiply(*arrays))
    preferred = registry.preference.value  # The derivative is traced later.

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        (x, w, *integers), (d_x, d_w) = primals, tangents[:2]
        with registry.preference(preferred):
            terms = [] if isinstance(d_x, SymbolicZero) else [multiply(d_x, w, *integers)]
            terms += [] if isinstance(d_w, SymbolicZero) else [multiply_kept(x, d_w, *integers)]
            result = either(*primals)
        return result, functools.reduce(jnp.add, terms or [jnp.zeros_like(result)])

    either.defjvp(jvp, symbolic_zeros=True)
    return either(*arrays)


def from_bfloat16(function: Function, kept: Sequence[jax.Array], *others: jax.Array) -> jax.Array:
    """`function(*kept, *others)`, whose backward pass holds `kept` in 16 bits, and nothing else."""
    dtypes = [array.dtype for array in kept]

    @jax.checkpoint
    def widened(narrow: list[jax.Array], *others: jax.Array) -> jax.Array:
        return function(*map(jnp.astype, narrow, dtypes), *others)

    narrow = [a if a.dtype.itemsize == 2 else rounded(a, "bfloat16", ()).levels for a in kept]
    return widened(narrow, *others)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def keeping_bfloat16(function: Function, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, whose slopes the backward pass finds from 16-bit copies of those."""
    return function(*arrays)


@keeping_bfloat16.defjvp
def _slopes_from_copies(
    function: Function, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def change(*arrays: jax.Array) -> jax.Array:
        return jax.jvp(function, arrays[: len(primals)], arrays[len(primals) :])[1]

    return keeping_bfloat16(function, *primals), from_bfloat16(change, primals, *tangents)


def kept_matmul(
    x: jax.Array,
    w: jax.Array,
    *,
    compute_format: str,
    transposed: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`matmul` of `x` as the weight's gradient rounds it: with a scale for each feature."""
    tokens = tuple(range(x.ndim - 1))
    levels, scales = (rounded if compute_format == "bfloat16" else _to_8_bits)(
        x, compute_format, tokens
    )
    arrays = {"levels": levels, "w": w, "scales": None if scales is None else scales.ravel()}
    options = {"compute_format": compute_format, "transposed": transposed, "dtype": x.dtype.name}
    return dispatch(KEPT_MATMUL, implementation, **arrays, **options)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _to_8_bits(x: jax.Array, format: str, axes: tuple[int, ...]) -> Rounded:
    return rounded(x, format, axes)


@_to_8_bits.defjvp
def _refuse(format: str, *_: object) -> NoReturn:
    raise TypeError(
        f"With compute_format={format!r}, a weight's gradient has no derivative in the layer's "
        "input, which is kept in 8 bits. Use 'bfloat16' or None for second derivatives."
    )


def _portable(
    levels: jax.Array,
    w: jax.Array,
    *,
    scales: jax.Array | None = None,
    compute_format: str = "bfloat16",
    transposed: bool = False,
    dtype: str = "float32",
) -> jax.Array:
    """Only forward-mode derivatives run this."""
    x = levels.astype(jnp.float32) * (1 if scales is None else scales)
    return (x @ (w.T if transposed else w)).astype(dtype)


def _backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, ...],
    wanted: Collection[str],
    levels: jax.Array,
    w: jax.Array,
    scales: jax.Array | None,
    compute_format: str,
    transposed: bool,
    dtype: str,
) -> dict[str, jax.Array]:
    found = rounded_weight_gradient(levels, cotangent, compute_format)
    found = found if scales is None else found * scales[:, None]
    return {"w": (found.T if transposed else found).astype(w.dtype)}


def rounded_weight_gradient(x: jax.Array, cotangent: jax.Array, format: str) -> jax.Array:
    """`x.T @ cotangent` over all the rows, in float32."""
    rows = math.prod(x.shape[:-1])
    left, right = (array.reshape(rows, array.shape[-1]).T for array in (x, cotangent))
    return Rounding.of_weight_gradient(format).dot(left, right)


def _axes(levels: jax.Array, transposed: bool, **_: Any) -> Any:
    leading, weight = (
        leading_axes(levels.ndim - 1),
        ("depth", "columns")[:: -1 if transposed else 1],
    )
    named = {"levels": (*leading, "depth"), "scales": ("depth",), "w": weight}
    return named, [(*leading, "columns")]


KEPT_MATMUL = op(
    _portable,
    name="kept_matmul",
    axes=_axes,
    cases=f"{__package__}.rounded_cases:KEPT_CASES",
    probes=f"{__package__}.probes:kept_probes",
    interface=kept_matmul,
    kind=lambda call: {"compute_format": call.options["compute_format"]},
    result_types=lambda levels, w, transposed, dtype, **_: [
        jax.ShapeDtypeStruct((*levels.shape[:-1], w.shape[not transposed]), dtype)
    ],
    backward=_backward,
    work=lambda levels, w, **_: math.prod(levels.shape[:-1]) * math.prod(w.shape),
)
