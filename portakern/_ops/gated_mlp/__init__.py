"""The gated feed-forward block of Llama and its kin."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from portakern._dispatch import leading_axes
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.matmul import (
    call_on_rows,
    check_activations,
    check_weight,
    depth_axis,
    is_rounded_by,
    matmul,
    multiply_adds,
    product_kind,
)
from portakern._ops.matmul.inner import InnerProduct
from portakern._ops.matmul.kept import keeping_bfloat16
from portakern._ops.matmul.rounding import check_compute_format
from portakern._ops.mixing import is_mixed
from portakern._quant.inputs import check_input_format

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


def gated_mlp(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: str = "silu",
    input_format: str | None = None,
    compute_format: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`(activation(x @ gate) * (x @ up)) @ down`.

    >>> gate = up = jnp.ones((8, 32))
    >>> pk.gated_mlp(jnp.ones((2, 8)), gate, up, pk.quantize(gate.T, "int8")).shape
    (2, 8)

    Args:
      x: floats [..., K].
      gate: [K, F], floats or a `QuantizedArray`.
      up: [K, F], likewise.
      down: [F, N], likewise.
      activation: "silu", "gelu" (the tanh form, as `jax.nn.gelu`), "gelu_exact" or "relu".
      input_format: as in `matmul`, for the input of each of the three products.
      compute_format: as in `matmul`, which then computes each of them.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      [..., N], in the dtype of `x`.
    """
    check_activation(activation)
    check_input_format(input_format)
    check_compute_format(compute_format)
    return _checked(
        check.as_array("x", x),
        check.as_weight("gate", gate),
        check.as_weight("up", up),
        check.as_weight("down", down),
        activation,
        input_format,
        compute_format,
        check.as_name("implementation", implementation),
    )


def check_activation(activation: Any) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}.")


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _checked(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    activation: str,
    input_format: str | None,
    compute_format: str | None,
    implementation: str | None,
) -> jax.Array:
    check_activations(x)
    for name, weight in (("gate", gate), ("up", up)):
        check_weight(name, weight, x.shape[-1], f"the last axis of x {x.shape}")
    if up.shape != gate.shape:
        raise ValueError(f"up must have the shape of gate, {gate.shape}; got {up.shape}.")
    check_weight("down", down, gate.shape[1], f"the columns of gate {gate.shape}")
    if any(is_mixed(w) or is_rounded_by(compute_format, x, w) for w in (gate, up, down)):
        # Each of the products then has an input of its own.
        options = input_format, compute_format, implementation
        return by_three_matmuls(x, gate, up, down, activation, *options)
    weights = {"gate": gate, "up": up, "down": down}
    settings = {"activation": activation, "input_format": input_format}
    return call_on_rows(GATED_MLP, implementation, x, weights | settings)


def by_three_matmuls(
    x: jax.Array,
    gate: Any,
    up: Any,
    down: Any,
    activation: str,
    input_format: str | None = None,
    compute_format: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    formats: dict[str, Any] = {"input_format": input_format, "compute_format": compute_format}
    multiply: Callable[..., jax.Array] = functools.partial(
        matmul, **formats, implementation=implementation
    )
    wide = x if x.dtype == jax.numpy.bfloat16 else x.astype(check.accumulator(x))
    gating, both = functools.partial(_gated, activation), (multiply(wide, w) for w in (gate, up))
    hidden = keeping_bfloat16(gating, *both) if compute_format else gating(*both)
    return multiply(hidden, down).astype(x.dtype)


def _gated(activation: str, gates: jax.Array, ups: jax.Array) -> jax.Array:
    return ACTIVATIONS[activation](gates) * ups


def _portable(
    x: jax.Array,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: str = "silu",
    input_format: str | None = None,
) -> jax.Array:
    gates, ups = (InnerProduct(x, w, x.dtype, input_format).value() for w in (gate, up))
    hidden = _gated(activation, gates, ups)
    hidden = hidden if input_format else _narrowed(hidden, x)
    return InnerProduct(hidden, down, x.dtype, input_format).value().astype(x.dtype)


def _narrowed(wide: jax.Array, x: jax.Array) -> jax.Array:
    # Matrix units want bfloat16 operands; in float16 the hidden values could overflow.
    return wide.astype(x.dtype) if x.dtype == jax.numpy.bfloat16 else wide


def gradients(
    cotangent: jax.Array,
    result: jax.Array,
    wanted: Collection[str],
    x: jax.Array,
    weights: dict[str, Any],
    activation: str,
    input_format: str | None,
    product: Callable[..., InnerProduct] = InnerProduct,
) -> dict[str, jax.Array]:
    """Computes the hidden values again, so that the forward pass keeps none of them."""
    first = {name: product(x, weights[name], x.dtype, input_format) for name in ("gate", "up")}
    values = {name: each.value() for name, each in first.items()}
    hidden, pull_back = jax.vjp(lambda v: _gated(activation, v["gate"], v["up"]), values)
    factor = hidden if input_format else _narrowed(hidden, x)
    last = product(factor, weights["down"], x.dtype, input_format)
    each = {"down": last.gradients(cotangent, result, ("x", "w") if "down" in wanted else ("x",))}
    (d_values,) = pull_back(each["down"]["x"].astype(hidden.dtype))
    for name in first:
        own = [operand for operand, whose in (("x", "x"), ("w", name)) if whose in wanted]
        each[name] = first[name].gradients(_narrowed(d_values[name], x), values[name], own)
    found = {name: each[name]["w"] for name in wanted if name != "x"}
    if "x" in wanted:
        found["x"] = (each["gate"]["x"] + each["up"]["x"]).astype(x.dtype)
    return found


def _backward(
    cotangent: jax.Array,
    saved: Any,
    wanted: Collection[str],
    x: jax.Array,
    activation: str,
    input_format: str | None,
    **weights: Any,
) -> dict[str, jax.Array]:
    # Otherwise XLA sees that the forward pass had these products, and keeps them after all.
    x, cotangent = jax.lax.optimization_barrier((x, cotangent))
    return gradients(cotangent, saved[0], wanted, x, weights, activation, input_format)


def _axes(x: Any, down: Any, input_format: str | None, **_: Any) -> Any:
    leading, hidden = leading_axes(x.ndim - 1), depth_axis("hidden", down, input_format)
    weights = {"gate": (None, hidden), "up": (None, hidden), "down": (hidden, "columns")}
    return {"x": (*leading, None), **weights}, [(*leading, "columns")]


GATED_MLP = op(
    _portable,
    name="gated_mlp",
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=gated_mlp,
    result_types=lambda x, down, **_: [
        jax.ShapeDtypeStruct((*x.shape[:-1], down.shape[1]), x.dtype)
    ],
    backward=_backward,
    kind=product_kind,
    work=lambda x, gate, up, down, **_: multiply_adds(x, gate, up, down),
    composite=True,
)
