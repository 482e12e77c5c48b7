"""Puts new tokens' keys and values into a paged cache."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.paged import batch as packed
from portakern._ops.paged.cache import CODES, LARGEST_CODE, LEVELS, PagedCache, as_cache
from portakern._ops.paged.places import check_places


def write_cache(
    cache: PagedCache,
    key: Any,
    value: Any,
    page_table: Any,
    lengths: Any,
    query_lengths: Any = None,
    *,
    implementation: str | None = None,
) -> PagedCache:
    """The cache with each sequence's new tokens at its end. A donated cache is updated in place.

    >>> cache = pk.PagedCache.empty(4, 2, 1, 1, device="cpu", dtype="float32")
    >>> new = jnp.array([5.0, 6.0, 7.0]).reshape(3, 1, 1)
    >>> pk.write_cache(cache, new, new, [[3, 1]], [3], [3]).keys.ravel().tolist()
    [0.0, 0.0, 7.0, 0.0, 0.0, 0.0, 5.0, 6.0]

    Args:
      cache: a `PagedCache`.
      key: floats [T, K, H]: the new tokens of one sequence after another.
      value: floats [T, K, V].
      page_table: integers [B, pages a sequence]: each sequence's pages, in order. Entries that hold
        no new token may hold anything.
      lengths: integers [B]: each sequence's tokens, the new ones included.
      query_lengths: integers [B]: how many are new. None is one each. Rows past their sum are
        padding, and are not written.
      implementation: the kernel that must run, or None for the best one.

    Raises:
      ValueError: if a new token has no place in the cache. Traced values cannot be checked, and
        such a token is then dropped.
    """
    new = check.as_array("key", key), check.as_array("value", value)
    batch = packed.as_batch(page_table, lengths, query_lengths)
    cache = _checked(as_cache(cache), *new, batch, check.as_name("implementation", implementation))
    check_places(batch, new[0].shape[0], cache, window=(0, 0))
    return cache


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _checked(
    cache: PagedCache, key: Any, value: Any, batch: dict[str, Any], implementation: str | None
) -> PagedCache:
    new = {}
    for name, array, stored in (("key", key, cache.keys), ("value", value, cache.values)):
        check.check_float(name, array)
        if array.shape != (wanted := (*key.shape[:1], *stored.shape[2:])):
            raise ValueError(
                f"{name} must have shape {wanted}, which is (tokens, heads, head_dim), to fit "
                f"{cache}; got {array.shape}."
            )
        new[name] = _placed_like(_constant(array) if cache.format else array, stored)
    batch = packed.normalised(batch, key.shape[0], cache.page_size, "key")
    return PagedCache(*dispatch(WRITE_CACHE, implementation, cache=cache, **new, **batch))


def _placed_like(new: jax.Array, stored: jax.Array) -> jax.Array:
    """So that the cache keeps its explicit sharding, whatever the new tokens' is."""
    sharding = jax.typeof(stored).sharding
    if not sharding.mesh.explicit_axes:
        return new
    return jax.reshard(new, sharding.update(spec=jax.P(None, sharding.spec[2])))


@jax.custom_jvp
def _constant(array: jax.Array) -> jax.Array:
    return array


@_constant.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    # What came back through the scales alone would look like a gradient.
    raise TypeError(
        "write_cache has no gradient into a cache with a format, because its codes are rounded. "
        "Use a cache of floats, or write jax.lax.stop_gradient of key and value."
    )


def _portable(
    cache: PagedCache,
    key: jax.Array,
    value: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    query_lengths: jax.Array | None = None,
) -> PagedCache:
    if 0 in (key.shape[0], *page_table.shape):
        return cache
    tokens = packed.query_tiles(key.shape[0], lengths, query_lengths, 1)
    entry, place = jnp.divmod(tokens.position, cache.page_size)
    page = page_table.at[tokens.sequence, entry].get(
        mode="fill", fill_value=-1, wrap_negative_indices=False
    )
    page = jnp.where(tokens.size > 0, page, -1)

    def put(stored: jax.Array, new: jax.Array) -> jax.Array:
        rows = new[: page.shape[0]].astype(stored.dtype)
        return stored.at[page, place].set(rows, mode="drop", wrap_negative_indices=False)

    if cache.format is None:
        return jax.tree.map(put, cache, PagedCache(key, value))
    (keys, key_scales), (values, value_scales) = (_encoded(a, cache.format) for a in (key, value))
    return jax.tree.map(put, cache, PagedCache(keys, values, key_scales, value_scales))


def _encoded(vectors: jax.Array, format: str) -> tuple[jax.Array, jax.Array]:
    """A vector that is not finite gets such a scale, and so reads back as NaN."""
    vectors, largest = vectors.astype(jnp.float32), LARGEST_CODE[format]
    scales = jnp.abs(vectors).max(-1, keepdims=True) * (1 / largest)
    levels = jnp.where((scales > 0) & jnp.isfinite(scales), vectors / scales, 0)
    levels = jnp.clip(jnp.round(levels) if format == "int8" else levels, -largest, largest)
    return levels.astype(LEVELS[format]).view(CODES[format]), scales


def _axes(cache: PagedCache, **_: Any) -> Any:
    stored, new = (None, None, "heads", None), (None, "heads", None)
    return {"cache": stored, "key": new, "value": new}, [stored] * len(jax.tree.leaves(cache))


def _result_types(cache: PagedCache, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(cache)]


WRITE_CACHE = op(
    _portable,
    name="write_cache",
    axes=_axes,
    cases=f"{__package__}.cases:CASES",
    probes=f"{__package__}.probes:probes",
    interface=write_cache,
    result_types=_result_types,
    work=lambda **_: 0,  # A race would time a copy of the cache, which a model donates.
    kind=lambda call: {"rows": call.arrays[1].shape[0]},
)
