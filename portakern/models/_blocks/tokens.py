"""A model's tokens: their checks, and their rows of an embedding."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from portakern._ops import arguments as check

_VOCABULARY = "the model's vocabulary"


def checked_tokens(tokens: Any, settings: Any, positions: int | None = None, **masks: Any) -> Any:
    """`positions` is the most that a row may have. Where a mask is zero, any token will do."""
    tokens = check.as_array("tokens", tokens)
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [batch, length], got {check.describe(tokens)}.")
    if positions is not None and tokens.shape[1] > positions:
        raise ValueError(
            f"tokens has rows of {tokens.shape[1]}, but the model has only {positions} positions."
        )
    given = [beside_tokens(name, x, tokens) != 0 for name, x in masks.items() if x is not None]
    is_used = functools.reduce(operator.and_, given) if given else None
    return checked_ids("tokens", tokens, settings.vocabulary_size, _VOCABULARY, is_used)


def checked_ids(name: str, ids: Any, count: int, meaning: str, is_used: Any = None) -> Any:
    """Rows of a table of `count`. An id outside it becomes 0 where it is not used.

    Elsewhere it is refused or, if its value cannot be seen, becomes `count`, which gives NaN.
    """
    if is_at_hand(ids) and is_at_hand(is_used):
        seen = np.asarray(ids)
        check_range(name, seen if is_used is None else seen[np.asarray(is_used)], count, meaning)
        if ((seen >= 0) & (seen < count)).all():
            return ids
    return _inside(check.as_indices(name, ids), is_used, count)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _inside(ids: jax.Array, is_used: jax.Array | None, count: int) -> jax.Array:
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids  # It must hold `count`.
    outside = count if is_used is None else jnp.where(is_used, count, 0).astype(ids.dtype)
    return jnp.where((ids >= 0) & (ids < count), ids, outside)


def beside_tokens(name: str, given: Any, tokens: Any) -> Any:
    """An optional array with a value for each token."""
    array = check.as_optional_array(name, given)
    if array is not None and array.shape != tokens.shape:
        raise ValueError(f"{name} must have tokens' shape, {tokens.shape}; got {array.shape}.")
    return array


def is_at_hand(array: Any) -> bool:
    """Whether the host can read its values."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def check_range(name: str, ids: Any, count: int, meaning: str) -> None:
    if is_at_hand(ids):
        ids = np.asarray(ids)
        if (outside := ids[(ids < 0) | (ids >= count)]).size:
            raise ValueError(f"{name} must be from 0 to {count - 1}, {meaning}; got {outside[0]}.")


def check_vocabulary(tokens: Any, settings: Any) -> None:
    check_range("tokens", tokens, settings.vocabulary_size, _VOCABULARY)


def look_up(table: Any, ids: Any) -> jax.Array:
    """The rows of an embedding that may be split over a mesh."""
    mesh = jax.typeof(jax.tree.leaves(table)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return table(ids)
    spec = PartitionSpec(*jax.typeof(ids).sharding.spec)
    return table(ids, out_sharding=jax.NamedSharding(mesh, spec))
