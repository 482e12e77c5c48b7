"""Causal attention of a packed batch over a paged cache."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import dispatch
from portakern._dispatch.names import Name
from portakern._ops import arguments as check
from portakern._ops.attention import checks, mods
from portakern._ops.define import op
from portakern._ops.paged import batch as packed
from portakern._ops.paged import portable
from portakern._ops.paged.cache import PagedCache, as_cache
from portakern._ops.paged.places import check_places

_PER_HEAD = (None, "heads", None)


def paged_attention(
    query: Any,
    cache: PagedCache,
    page_table: Any,
    lengths: Any,
    query_lengths: Any = None,
    *,
    scale: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: Any = None,
    return_residual: bool = False,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    implementation: str | None = None,
) -> Any:
    """Each new token attends to itself and to its sequence's earlier tokens, all in the cache.

    Call `write_cache` first. The time follows the tokens that are seen, and not the capacity.

    >>> cache = pk.PagedCache.empty(8, 16, 2, 64, device="cpu", dtype="bfloat16")
    >>> table, lengths, new = [[0, 1], [2, 3]], [5, 30], [5, 1]  # a prompt and a single token
    >>> pk.paged_attention(jnp.ones((6, 8, 64)), cache, table, lengths, new).shape
    (6, 8, 64)

    Args:
      query: floats [T, N, H]: the new tokens of one sequence after another.
      cache: a `PagedCache`. Its heads divide N, and its dtype need not be the query's.
      page_table: integers [B, pages a sequence]: each sequence's pages, in order. Entries that no
        query sees may hold anything.
      lengths: integers [B]: each sequence's tokens, the new ones included. Later places are not
        seen, whatever they hold.
      query_lengths: integers [B]: how many are new. None is one each. Rows past their sum are
        padding, and give zeros.
      scale: multiplies the logits. None is `1 / sqrt(H)`.
      local_window_size: how many earlier keys a query sees besides its own, or a (left, right)
        pair as for `dot_product_attention`.
      logits_soft_cap: `cap * tanh(logits / cap)`.
      sinks: floats [N]: one more logit for each head, which has no value.
      return_residual: also return the log of each softmax's denominator, [T, N]. It has no
        gradient, and is -inf for a query that sees nothing.
      score_mod: as for `dot_product_attention`. `batch` is the sequence's row in `page_table`, and
        the two indices are positions in that sequence.
      mask_mod: likewise. It can only hide more: no query sees a later key.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      [T, N, V] in the dtype of `query`; with `return_residual`, that and the residual.

    Raises:
      ValueError: if a token that is seen has no place in the cache. Traced values cannot be
        checked, and a page out of range is then clamped.
    """
    arrays = {"query": check.as_array("query", query), "cache": as_cache(cache)}
    window = checks.as_window(local_window_size)
    options = {
        "local_window_size": window,
        "logits_soft_cap": checks.as_soft_cap(logits_soft_cap),
        "return_residual": check.as_flag("return_residual", return_residual),
    }
    if sinks is not None:
        arrays["sinks"] = check.as_array("sinks", sinks)
    if isinstance(scale, jax.core.Tracer):
        arrays["scale"] = scale
    elif scale is not None:
        options["scale"] = check.as_number("scale", scale)
    arrays |= mods.traced(arrays, score_mod, mask_mod)
    batch = packed.as_batch(page_table, lengths, query_lengths)
    implementation = check.as_name("implementation", implementation)
    results = _checked(arrays, batch, tuple(options.items()), implementation)
    check_places(batch, arrays["query"].shape[0], arrays["cache"], window)
    return results


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _checked(
    arrays: dict[str, Any],
    batch: dict[str, Any],
    options: tuple[tuple[str, Any], ...],
    implementation: str | None,
) -> Any:
    query, cache = arrays["query"], arrays["cache"]
    check.check_float("query", query)
    _, _, key_heads, head_dim = cache.keys.shape
    got = f"Got query {query.shape} and {cache}."
    if query.ndim != 3 or query.shape[2] != head_dim:
        raise ValueError(
            f"query must be laid out as (tokens, heads, head_dim), with cache's head_dim. {got}"
        )
    if query.shape[1] % key_heads:
        raise ValueError(
            f"cache has {key_heads} heads, which does not divide query's {query.shape[1]}. {got}"
        )
    arrays = arrays | checks.scale_and_sinks(arrays, query.shape[1])
    arrays |= packed.normalised(batch, query.shape[0], cache.page_size, "query")
    arrays |= mods.placed(arrays, lambda: _positions(**arrays))
    defaults = {"scale": 1 / math.sqrt(head_dim)}
    out, *residual = dispatch(PAGED_ATTENTION, implementation, defaults, **arrays, **dict(options))
    return (out, jax.lax.stop_gradient(residual[0])) if residual else out


def _positions(
    query: Any,
    cache: PagedCache,
    page_table: Any,
    lengths: Any,
    query_lengths: Any = None,
    **_: Any,
) -> mods.Positions:
    """The queries' axis holds the packed rows."""
    (rows, heads, _), sequences = query.shape, page_table.shape[0]
    reach = jax.core.max_dim(page_table.shape[1] * cache.page_size, 1)
    queries = jnp.zeros(0, jnp.int32)
    if 0 not in (rows, sequences):
        queries = packed.query_tiles(rows, lengths, query_lengths, 1).position
    queries = jnp.pad(queries, (0, rows - queries.shape[0])).reshape(1, 1, rows, 1)
    origin = jnp.zeros((1, 1, 1, 1), jnp.int32)
    return mods.Positions((sequences, heads, rows, reach), queries, origin, 1 - reach, reach)


def _result_types(query: Any, cache: PagedCache, return_residual: bool, **_: Any) -> list[Any]:
    out = jax.ShapeDtypeStruct((*query.shape[:2], cache.values.shape[3]), query.dtype)
    residual = jax.ShapeDtypeStruct(query.shape[:2], check.accumulator(query))
    return [out, residual] if return_residual else [out]


def _axes(cache: PagedCache, return_residual: bool, **options: Any) -> Any:
    key_heads = None if cache.keys.shape[2] == 1 else Name("heads", grouped=True)
    operands = {"query": _PER_HEAD, "cache": (None, None, key_heads, None), "sinks": ("heads",)} | {
        name: [mods.axes_of(array, _PER_HEAD) for array in jax.tree.leaves(options[name])]
        for name in ("score_mod", "mask_mod")
    }
    return operands, [_PER_HEAD, _PER_HEAD[:2]][: 1 + return_residual]


def _work(query: Any, cache: PagedCache, page_table: Any, **_: Any) -> int:
    return 2 * math.prod(query.shape) * page_table.shape[1] * cache.page_size


def _full_sequences(query: Any, cache: PagedCache, page_table: Any, **_: Any) -> dict[str, Any]:
    sequences, reach = page_table.shape[0], page_table.shape[1] * cache.page_size
    new = np.bincount(np.arange(query.shape[0]) % sequences, minlength=sequences)
    pages = np.arange(page_table.size).reshape(page_table.shape) % cache.keys.shape[0]
    values = {"page_table": pages, "lengths": reach, "query_lengths": np.minimum(new, reach)}
    return {**values, "scale": query.shape[2] ** -0.5, **dict.fromkeys(mods.NAMES)}


PAGED_ATTENTION = op(
    portable.attend,
    name="paged_attention",
    axes=_axes,
    cases=f"{__package__}.cases:CASES",
    probes=f"{__package__}.probes:probes",
    interface=paged_attention,
    result_types=_result_types,
    work=_work,
    stand_in=_full_sequences,
    kind=lambda call: {"rows": call.arrays[0].shape[0]},
)
