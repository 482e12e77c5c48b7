"""Scaled dot-product attention."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._dispatch.names import Name
from portakern._dispatch.op import BATCH, Axes
from portakern._ops import arguments as check
from portakern._ops.attention import checks, dropout, mods, portable, ring
from portakern._ops.define import op
from portakern._ops.padding import cleared

# With any of these, a query's result depends on its position.
_BY_POSITION = ("is_causal", "local_window_size", "query_seq_lengths", "dropout_key", *mods.NAMES)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    query_offset: Any = 0,
    logits_soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    segment_ids: Any = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    implementation: str | None = None,
) -> Any:
    """`softmax(query @ key.T * scale + bias) @ value`, in memory linear in the length.

    It gives the result of `jax.nn.dot_product_attention`, except that a query which sees no key
    gives zeros and zero gradients, and that the residual is float32.

    >>> query, cache = jnp.ones((2, 1, 8, 16)), jnp.ones((2, 100, 2, 16))
    >>> pk.dot_product_attention(query, cache, cache, is_causal=True, query_offset=41).shape
    (2, 1, 8, 16)

    Args:
      query: floats [B, T, N, H], or [T, N, H].
      key: [B, S, K, H] of the same dtype. K divides N: each key head serves N / K query heads.
      value: [B, S, K, V] of the same dtype.
      bias: added to the logits; broadcasts to [B, N, T, S].
      mask: booleans that broadcast to [B, N, T, S]; True means attend.
      scale: multiplies the logits. None is `1 / sqrt(H)`.
      is_causal: a query sees no key after its own position.
      query_seq_lengths: integers [B]. Later queries give zeros, whatever they hold.
      key_value_seq_lengths: integers [B]. Later keys are not seen, whatever they hold.
      local_window_size: (left, right): how many keys a query sees on each side of its own
        position. One number is both.
      return_residual: also return the log of each softmax's denominator, [B, T, N]. It has no
        gradient, and is -inf for a query that sees nothing.
      query_offset: query `i` stands at position `i + query_offset`. An integer or [B]; it may be
        traced or negative.
      logits_soft_cap: `cap * tanh(logits / cap)`, applied before the bias and the masks.
      dropout_rate: the share of the attention weights to drop.
      dropout_key: a random key. The pattern depends only on it and on the position.
      segment_ids: int32 values [B, T], or a (query, key) pair. Only equal ids attend.
      sinks: floats [N]: one more logit for each head, which has no value.
      score_mod: `score_mod(score, batch, head, query_index, key_index)` gives each new logit, after
        the bias and before the masks. It is written for scalars, in `jax.numpy`. `head` is the
        query's, and `query_index` includes `query_offset`. It may capture and index arrays, traced
        ones too, and the float ones get gradients.
      mask_mod: `mask_mod(batch, head, query_index, key_index)` is True where the key is seen. It
        is written likewise, and the blocks that it hides are skipped.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      [B, T, N, V] in the dtype of `query`; with `return_residual`, that and the residual.
    """
    arrays = {
        "query": check.as_array("query", query),
        "key": check.as_array("key", key),
        "value": check.as_array("value", value),
        "bias": check.as_optional_array("bias", bias),
        "mask": check.as_optional_array("mask", mask),
        "sinks": check.as_optional_array("sinks", sinks),
        "segment_ids": checks.as_segment_pair(segment_ids),
        "query_seq_lengths": checks.as_positions("query_seq_lengths", query_seq_lengths),
        "key_value_seq_lengths": checks.as_positions(
            "key_value_seq_lengths", key_value_seq_lengths
        ),
    }
    options = {
        "is_causal": check.as_flag("is_causal", is_causal),
        "local_window_size": checks.as_window(local_window_size),
        "logits_soft_cap": checks.as_soft_cap(logits_soft_cap),
        "return_residual": check.as_flag("return_residual", return_residual),
        "dropout_rate": checks.as_dropout_rate(dropout_rate, dropout_key),
    }
    if options["dropout_rate"]:
        arrays["dropout_key"] = dropout_key
    if not (check.is_integer(query_offset) and query_offset == 0):
        arrays["query_offset"] = checks.as_positions("query_offset", query_offset)
    if isinstance(scale, jax.core.Tracer):
        arrays["scale"] = scale
    elif scale is not None:
        options["scale"] = check.as_number("scale", scale)
    dropout_mod = dropout_key if isinstance(dropout_key, mods.Elementwise) else None
    arrays |= mods.traced(arrays, score_mod, mask_mod, dropout_mod)
    return _checked(arrays, tuple(options.items()), check.as_name("implementation", implementation))


def attend(*arrays: Any, dropout_mod: mods.Elementwise | None = None, **options: Any) -> Any:
    """`dot_product_attention`, which drops the very weights that some other code would."""
    return dot_product_attention(*arrays, **{"dropout_key": dropout_mod, **options})


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _checked(
    arrays: dict[str, Any], options: tuple[tuple[str, Any], ...], implementation: str | None
) -> Any:
    leading = arrays["query"].shape[:-1]
    arrays = checks.normalised(arrays)
    batch, _, heads, head_dim = arrays["query"].shape
    if "dropout_key" in arrays:
        arrays["dropout_key"] = dropout.head_seeds(arrays["dropout_key"], batch, heads)
    arrays |= mods.placed(arrays, lambda: _positions(arrays))
    defaults = {"scale": 1 / math.sqrt(max(head_dim, 1))}
    lengths = arrays.get("query_seq_lengths")
    arrays["query"] = _within(arrays["query"], lengths)
    out, *residual = dispatch(ATTENTION, implementation, defaults, **arrays, **dict(options))
    # Those rows are zeros already. This clears their cotangent.
    out = _within(out, lengths).reshape(*leading, out.shape[-1])
    return (out, jax.lax.stop_gradient(residual[0]).reshape(leading)) if residual else out


def _positions(arrays: dict[str, Any]) -> mods.Positions:
    (batch, length, heads, _), keys = arrays["query"].shape, arrays["key"].shape[1]
    queries, origin = None, jnp.zeros((1, 1, 1, 1), jnp.int32)
    if "query_offset" in arrays:
        origin = arrays["query_offset"][:, None, None, None]
        queries = origin + mods.counting(length, mods.Index.QUERY)
    distances = jax.core.max_dim(length + keys - 1, 1)
    return mods.Positions((batch, heads, length, keys), queries, origin, 1 - length, distances)


def _within(rows: jax.Array, lengths: jax.Array | None) -> jax.Array:
    if lengths is None:
        return rows
    positions = jnp.arange(rows.shape[1], dtype=jnp.int32)
    return cleared(rows, (BATCH, ring.QUERIES, "heads", None), positions[None] < lengths[:, None])


def _result_types(query: Any, value: Any, return_residual: bool, **_: Any) -> list[Any]:
    out = jax.ShapeDtypeStruct((*query.shape[:3], value.shape[3]), query.dtype)
    residual = jax.ShapeDtypeStruct(query.shape[:3], check.accumulator(query))
    return [out, residual] if return_residual else [out]


def _axes(**arguments: Any) -> Any:
    is_placed = any(arguments[n] is not None and arguments[n] is not False for n in _BY_POSITION)
    _, length, key_heads, _ = arguments["key"].shape
    queries, keys = Name(ring.QUERIES, placed=is_placed), None if length == 0 else ring.KEYS
    per_head = (BATCH, queries, "heads", None)
    per_key_head = (BATCH, keys, None if key_heads == 1 else Name("heads", grouped=True), None)
    operands: dict[str, Any] = {
        "query": per_head,
        "key": per_key_head,
        "value": per_key_head,
        "sinks": ("heads",),
        "segment_ids": [(BATCH, queries), (BATCH, keys)],
        "dropout_key": (BATCH, "heads"),
        **dict.fromkeys(checks.POSITION_ARGUMENTS, (BATCH,)),
    }

    def per_logit(array: Any) -> Axes:
        # A shard's queries meet every key, so their rows keep all the columns.
        return mods.axes_of(array, (BATCH, "heads", queries, keys if array.shape[2] == 1 else None))

    for name in ("bias", "mask", *mods.NAMES):
        operands[name] = list(map(per_logit, jax.tree.leaves(arguments[name])))
    return operands, [per_head, per_head[:3]][: 1 + arguments["return_residual"]]


def _work(query: Any, value: Any, **_: Any) -> int:
    return math.prod(query.shape[:3]) * value.shape[1] * (query.shape[3] + value.shape[3])


def _everything_seen(query: Any, key: Any, **_: Any) -> dict[str, Any]:
    """Nothing is known of what a mod reads, so a race leaves those out."""
    queries, keys = query.shape[1], key.shape[1]
    values = {"mask": True, "segment_ids": 0, "query_offset": keys - queries}
    values |= {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    return {**values, "scale": query.shape[3] ** -0.5, **dict.fromkeys(mods.NAMES)}


ATTENTION = op(
    portable.forward,
    name="dot_product_attention",
    cases=f"{__name__}.small_cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=dot_product_attention,
    kind=lambda call: {"rows": call.arrays[0].shape[1]},
    arrays=("query", "key", "value"),
    options={
        "bias": None,
        "mask": None,
        "scale": None,
        "is_causal": False,
        "query_seq_lengths": None,
        "key_value_seq_lengths": None,
        "local_window_size": None,
        "return_residual": False,
        "query_offset": 0,
        "logits_soft_cap": None,
        "dropout_rate": 0.0,
        "dropout_key": None,
        "segment_ids": None,
        "sinks": None,
        **dict.fromkeys(mods.NAMES),
    },
    backward=portable.backward,
    result_types=_result_types,
    axes=_axes,
    differentiable_options=("bias", "sinks", "score_mod"),
    residual_option="return_residual",
    work=_work,
    stand_in=_everything_seen,
    on_shard=ring.on_shard,
)
