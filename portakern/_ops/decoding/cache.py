"""RoPE together with the write of new keys and values into a dense cache."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from portakern._dispatch.op import BATCH
from portakern._ops.decoding.shared import EPSILON, FIELDS, call, check_shape
from portakern._ops.define import op
from portakern._ops.norms import rms_norm
from portakern._ops.rope import ROPE, rope
from portakern._ops.rope_scaling import Scaling

_HEADS = ("query", "key", "value", "keys", "values")


def rope_write(
    query: Any,
    key: Any,
    value: Any,
    keys: Any,
    values: Any,
    positions: Any,
    starts: Any,
    *,
    scaling: Scaling,
    implementation: str | None = None,
    **options: Any,
) -> Sequence[jax.Array]:
    """The rotated query, and the caches with the rotated key and the value written into them.

    Args:
      query: [B, T, N, H].
      key, value: [B, T, K, H].
      keys, values: the caches, [B, capacity, K, H] in the query's dtype.
      positions: integers [B, T].
      starts: int32 [B], each sequence's first new place, read as `dynamic_update_slice` does.
      scaling: as in `rope`. A kernel gets one that has a `rope_theta`.
      implementation: the kernel that must run, or None for the best one.
      **options: `interleaved`, as in `rope`; `norm_scales` and `epsilon`, a pair of [H] for an RMS
        norm of each head of the query and of the key, which comes first.
    """
    new = (*query.shape[:2], *keys.shape[2:])
    for name, array in (("key", key), ("value", value)):
        check_shape(name, array, new)
    for scale in options.get("norm_scales") or ():
        check_shape("a norm's scale", scale, query.shape[3:])
    arrays = dict(zip(_HEADS, (query, key, value, keys, values), strict=True))
    arrays |= {"positions": positions, "starts": starts}
    scaling = Scaling({"rope_theta": ROPE.options["base"], **scaling})
    return call(ROPE_WRITE, implementation, **arrays, scaling=scaling, **options)


def written(cache: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
    """`cache` [B, capacity, ...] with `new` [B, T, ...] from each sequence's start on."""
    if starts.shape[0] == 1:
        return jax.lax.dynamic_update_slice_in_dim(cache, new, starts[0], 1)
    per_row = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
    return jax.vmap(per_row)(cache, new, starts)


def _portable(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    starts: jax.Array,
    *,
    scaling: Scaling | None = None,
    interleaved: bool = False,
    norm_scales: Any = None,
    epsilon: float = EPSILON,
) -> list[jax.Array]:
    def rotated(x: jax.Array, scale: Any) -> jax.Array:
        x = x if scale is None else rms_norm(x, scale, epsilon=epsilon)
        return rope(x, positions, scaling=scaling, interleaved=interleaved)

    query, key = map(rotated, (query, key), norm_scales or (None, None))
    return [query, written(keys, key, starts), written(values, value, starts)]


def _axes(**_: Any) -> Any:
    heads = (BATCH, None, None, None)
    named = dict.fromkeys(_HEADS, heads) | {"positions": (BATCH, None), "starts": (BATCH,)}
    return named, [heads] * 3


ROPE_WRITE = op(
    _portable,
    name="rope_write",
    interface=rope_write,
    axes=_axes,
    result_types=lambda query, keys, values, **_: [
        jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (query, keys, values)
    ],
    differentiable_options=("norm_scales",),
    work=lambda **_: 0,  # A race would time a copy of the cache, which a model donates.
    kind=lambda made: {"rows": made.arrays[0].shape[1]},
    **FIELDS,
)
