"""RoPE together with the write of new keys and values into pages."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._ops.decoding.shared import EPSILON, FIELDS, call, check_shape
from portakern._ops.define import op
from portakern._ops.norms import rms_norm
from portakern._ops.paged.cache import PagedCache
from portakern._ops.paged.write import WRITE_CACHE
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
    places: Any,
    *,
    scaling: Scaling,
    implementation: str | None = None,
    **options: Any,
) -> Sequence[jax.Array]:
    """The rotated query, and the caches with the rotated key and the value written into them.

    Args:
      query: [T, N, H].
      key, value: [T, K, H].
      keys, values: the caches, [pages, page_size, K, H] in the query's dtype.
      positions: integers [T].
      places: int32 [T], among those of all the pages. A token whose place is outside is dropped.
      scaling: as in `rope`. A kernel gets one that has a `rope_theta`.
      implementation: the kernel that must run, or None for the best one.
      **options: `interleaved`, as in `rope`; `norm_scales` and `epsilon`, a pair of [H] for an RMS
        norm of each head of the query and of the key, which comes first.
    """
    new = (query.shape[0], *keys.shape[2:])
    for name, array in (("key", key), ("value", value)):
        check_shape(name, array, new)
    for scale in options.get("norm_scales") or ():
        check_shape("a norm's scale", scale, query.shape[2:])
    arrays = dict(zip(_HEADS, (query, key, value, keys, values), strict=True))
    arrays |= {"positions": positions, "places": places}
    scaling = Scaling({"rope_theta": ROPE.options["base"], **scaling})
    return call(ROPE_WRITE, implementation, **arrays, scaling=scaling, **options)


def _portable(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    places: jax.Array,
    *,
    scaling: Scaling | None = None,
    interleaved: bool = False,
    norm_scales: Any = None,
    epsilon: float = EPSILON,
) -> list[jax.Array]:
    def rotated(x: jax.Array, scale: Any) -> jax.Array:
        x = x if scale is None else rms_norm(x, scale, epsilon=epsilon)
        return rope(x[None], positions, scaling=scaling, interleaved=interleaved)[0]

    query, key = map(rotated, (query, key), norm_scales or (None, None))
    # Each token is the last of a sequence of its own, on one page.
    pages, before = jnp.divmod(places, keys.shape[1])
    new = {"key": key, "value": value, "page_table": pages[:, None], "lengths": before + 1}
    return [query, *dispatch(WRITE_CACHE, None, cache=PagedCache(keys, values), **new)]


def _axes(**_: Any) -> Any:
    query, new = (None, "query_heads", None), (None, "heads", None)
    held = (None, *new)
    return dict(zip(_HEADS, (query, new, new, held, held), strict=True)), [query, held, held]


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
    kind=lambda made: {"rows": made.arrays[0].shape[0]},
    **FIELDS,
)
