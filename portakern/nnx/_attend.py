"""Attention with the arguments that Flax passes, for NNX and Linen alike."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._ops import arguments as check
from portakern._ops.attention import ATTENTION, checks, dot_product_attention, dropout
from portakern.nnx import _arguments, _qwix


@_qwix.unseen
def attend(
    *,
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    broadcast_dropout: bool,
    dropout_rng: Any,
    dropout_rate: float,
    deterministic: bool,
    dtype: Any,
    precision: Any,
    module: Any,
    is_causal: bool,
    **hooks: Any,
) -> jax.Array:
    arrays = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    _arguments.check(hooks | {"dtype": dtype, "precision": precision})
    if module is not None:
        raise ValueError(
            "sow_weights=True (module=) needs all the attention weights, which these kernels never "
            "form. Set attention_fn to Flax's own dot_product_attention to see them."
        )
    rate = 0.0 if deterministic else check.as_number("dropout_rate", dropout_rate, minimum=0)
    if rate and dropout_rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng or deterministic=True.")
    with _arguments.precision_scope(_arguments.precision_name(precision)):
        return _attend(
            {name: check.as_array(name, a) for name, a in arrays.items() if a is not None},
            dropout_rng if rate else None,
            dtype,
            check.as_flag("is_causal", is_causal),
            checks.as_dropout_rate(rate, dropout_rng),
            bool(broadcast_dropout),
        )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _attend(
    arrays: dict[str, Any], rng: Any, dtype: Any, is_causal: bool, rate: float, shared: bool
) -> jax.Array:
    tensors = {name: arrays[name] for name in ("query", "key", "value")}
    batch = arrays["query"].shape[:-3]
    if any(a.ndim < 3 or a.shape[:-3] != batch for a in tensors.values()):
        shapes = ", ".join(f"{name} {a.shape}" for name, a in tensors.items())
        raise ValueError(
            "query, key and value must be (*batch, length, heads, head_dim), with the same batch "
            f"dimensions; got {shapes}."
        )
    if dtype is None:
        dtype = jnp.result_type(*tensors.values())
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    flat = {n: a.astype(dtype).reshape(math.prod(batch), *a.shape[-3:]) for n, a in tensors.items()}
    if "bias" in arrays:
        flat["bias"] = _one_batch_axis("bias", arrays["bias"], batch)
    if "mask" in arrays:
        flat["mask"] = _one_batch_axis("mask", arrays["mask"].astype(bool), batch)

    def run(arrays: dict[str, Any], is_causal: bool) -> jax.Array:
        if rate and shared:
            return _with_shared_dropout(arrays, rng, is_causal=is_causal, dropout_rate=rate)
        return dot_product_attention(
            **arrays, is_causal=is_causal, dropout_rate=rate, dropout_key=rng
        )

    if "mask" not in flat or not flat["key"].shape[1]:
        out = run(flat, is_causal)
    elif rate or not (is_causal or "bias" in flat):
        out = run(_with_empty_rows_shown(checks.normalised(flat), is_causal), False)
    else:  # Showing those rows would widen a mask or a bias that is only broadcast.
        out = _with_means(run(flat, is_causal), flat["value"], flat["mask"], is_causal)
    return out.reshape(*batch, *out.shape[1:])


def _with_empty_rows_shown(arrays: dict[str, Any], is_causal: bool) -> dict[str, Any]:
    """Flax weighs all keys alike for a query that sees none, as a zero query that sees all does."""
    query, mask = arrays["query"], arrays["mask"]
    if is_causal:
        mask &= jnp.tri(query.shape[1], arrays["key"].shape[1], dtype=bool)[None, None]
    empty = ~mask.any(-1, keepdims=True)
    shown = {"query": jnp.where(empty.swapaxes(1, 2), 0, query), "mask": mask | empty}
    if "bias" in arrays:
        shown["bias"] = jnp.where(empty, 0, arrays["bias"])
    return arrays | shown


def _with_means(out: jax.Array, value: jax.Array, mask: jax.Array, is_causal: bool) -> jax.Array:
    """`out`, with the mean of the values for each query that sees no key."""
    batch, queries, heads, width = out.shape
    empty = ~mask.any(-1)
    if is_causal:
        empty |= mask.argmax(-1) > jnp.arange(queries)[None, None]
    mean = value.mean(1)[:, :, None]
    mean = jnp.broadcast_to(mean, (batch, value.shape[2], heads // value.shape[2], width))
    return jnp.where(empty.swapaxes(1, 2)[..., None], mean.reshape(batch, 1, heads, width), out)


def _one_batch_axis(name: str, array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (len(batch) + 3 - array.ndim) + array.shape
    leading, trailing = shape[:-3], shape[-3:]
    if len(leading) != len(batch) or any(
        size not in (1, full) for size, full in zip(leading, batch, strict=True)
    ):
        raise ValueError(
            f"{name} must broadcast to (*{batch}, heads, queries, keys); got {array.shape}."
        )
    if math.prod(leading) == 1:
        return array.reshape(1, *trailing)
    if leading != batch:
        array = jnp.broadcast_to(array, (*batch, *trailing))
    return array.reshape(math.prod(batch), *trailing)


def _with_shared_dropout(arrays: dict[str, Any], rng: Any, **options: Any) -> jax.Array:
    """Kernels get a seed for each sequence and head, so equal seeds give them all one pattern."""
    arrays = checks.normalised(arrays)
    batch, _, heads, head_dim = arrays["query"].shape
    seeds = jnp.broadcast_to(dropout.head_seeds(rng, 1, 1), (batch, heads))
    defaults = {"scale": 1 / math.sqrt(max(head_dim, 1))}
    return dispatch(ATTENTION, None, defaults, **arrays, dropout_key=seeds, **options)[0]
