"""Rearranges the groups of rows, for a shard that has only some of them and for `vmap`."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.rules.computation import Arrays, Computation
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.rewritten import Rewrite, Rewritten, by_hook
from portakern._dispatch.rules.splits import Splits

EXPERTS = "experts"


def localise(
    group_sizes: jax.Array, row_numbers: jax.Array, group_numbers: jax.Array, **others: Any
) -> dict[str, Any]:
    return {"group_sizes": _within_rows(group_sizes, row_numbers), **others}


def _within_rows(sizes: jax.Array, row_numbers: jax.Array) -> jax.Array:
    """Cuts the groups to the rows that this shard has."""
    ends = jnp.cumsum(sizes, -1, jnp.int32) - row_numbers[:1].sum(dtype=jnp.int32)
    starts, ends = (jnp.clip(e, 0, row_numbers.shape[0]) for e in (ends - sizes, ends))
    return ends - starts


def on_shard(call: Forward, splits: Splits, whole: dict[str, Any]) -> Computation:
    return Rewritten(call, _on_own_experts) if EXPERTS in splits else call


def _on_own_experts(call: Forward, args: Arrays) -> Rewrite | None:
    """Rolls the rows of this shard's experts to the front. The others then give zeros."""

    def rolled(lhs: Any, group_sizes: Any, row_numbers: Any, group_numbers: Any, **_: Any) -> Any:
        sizes = _within_rows(group_sizes, row_numbers)
        start = (jnp.cumsum(sizes, dtype=jnp.int32) - sizes)[group_numbers[0]]
        changes = {
            "lhs": jnp.roll(lhs, -start, 0),
            "group_sizes": sizes[group_numbers],
            "row_numbers": row_numbers - row_numbers[:1],
        }
        return changes, lambda out: jnp.roll(out, start, 0)

    return by_hook(call, args, rolled)


def fold(
    mapped: Collection[str], lhs: Any, rhs: Any, group_sizes: Any, row_numbers: Any, **_: Any
) -> Any:
    """Sorts all the examples' rows by group, so that each weight is read once."""
    if "rhs" in mapped:
        return None
    examples, rows = (lhs if "lhs" in mapped else group_sizes).shape[0], row_numbers.shape[0]
    sizes = jnp.broadcast_to(_within_rows(group_sizes, row_numbers), (examples, rhs.shape[0]))
    ends, positions = jnp.cumsum(sizes, 1, jnp.int32), jnp.arange(rows, dtype=jnp.int32)
    order = jnp.argsort((ends[:, None] <= positions[:, None]).sum(-1).ravel())
    inverse = jnp.argsort(order)
    lhs = jnp.broadcast_to(lhs, (examples, *lhs.shape[-2:])).reshape(order.size, lhs.shape[-1])
    changes = {
        "lhs": _permuted(lhs, order, inverse),
        "group_sizes": sizes.sum(0, dtype=jnp.int32),
        "row_numbers": jnp.arange(order.size, dtype=jnp.int32),
    }
    shape = examples, rows, rhs.shape[2]
    return changes, lambda out: _permuted(out, inverse, order).reshape(shape)


@jax.custom_vjp
def _permuted(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is a gather too. Autodiff's scatter would not fuse with what surrounds it."""
    return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")


_permuted.defvjp(
    lambda rows, order, inverse: (_permuted(rows, order, inverse), (inverse, order)),
    lambda orders, cotangent: (_permuted(cotangent, *orders), None, None),
)
