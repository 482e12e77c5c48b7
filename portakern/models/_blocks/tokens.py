"""A model's tokens: their checks, and their rows of an embedding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from portakern._ops import arguments as check


def checked_tokens(tokens: Any, settings: Any, positions: int | None = None) -> Any:
    """`positions` is the most that a row may have."""
    tokens = check.as_array("tokens", tokens)
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [batch, length], got {check.describe(tokens)}.")
    if positions is not None and tokens.shape[1] > positions:
        raise ValueError(
            f"tokens has rows of {tokens.shape[1]}, but the model has only {positions} positions."
        )
    check_vocabulary(tokens, settings)
    return tokens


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
    check_range("tokens", tokens, settings.vocabulary_size, "the model's vocabulary")


def look_up(table: Any, ids: Any) -> jax.Array:
    """The rows of an embedding that may be split over a mesh."""
    mesh = jax.typeof(jax.tree.leaves(table)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return table(ids)
    spec = PartitionSpec(*jax.typeof(ids).sharding.spec)
    return table(ids, out_sharding=jax.NamedSharding(mesh, spec))
