"""Checks attention's arguments, and puts them in the one form that kernels get."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch.op import BATCH
from portakern._dispatch.sharding.shards import per_shard
from portakern._ops import arguments as check

POSITION_ARGUMENTS = ("query_seq_lengths", "key_value_seq_lengths", "query_offset")
# Positions and windows are clipped to this, so that the sum of two cannot overflow int32.
POSITION_LIMIT = 2**30 - 1
_LAYOUT = "laid out as (batch, length, heads, head_dim)"


def as_positions(name: str, value: Any) -> Any:
    if check.is_integer(value):
        value = np.int32(min(max(value, -POSITION_LIMIT), POSITION_LIMIT))
    return None if value is None else check.as_indices(name, value)


def as_window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(check.is_integer, sides)):
        raise ValueError(
            f"local_window_size must be an integer, a (left, right) pair or None; got {size!r}."
        )
    left, right = (min(max(int(side), -POSITION_LIMIT), POSITION_LIMIT) for side in sides)
    return left, right


def as_soft_cap(cap: Any) -> float | None:
    return None if cap is None else check.as_number("logits_soft_cap", cap, minimum=0, strict=True)


def as_segment_pair(ids: Any) -> tuple[Any, Any] | None:
    if ids is None:
        return None
    is_pair = isinstance(ids, tuple) or (isinstance(ids, list) and ids and np.ndim(ids[0]) == 2)
    if is_pair and len(ids) != 2:
        raise ValueError(
            f"segment_ids must be an array or a (query, key) pair, got {len(ids)} items."
        )
    first, second = ids if is_pair else (ids, ids)
    return _as_segments(first), _as_segments(second)


def _as_segments(ids: Any) -> Any:
    array = check.as_array("segment_ids", ids)
    # Narrowing drops the high bits, which would join segments without a word.
    is_wide = isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize > 4
    if is_wide and array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise ValueError(
            f"segment_ids must fit in int32, got {array.min()} to {array.max()}. Renumber them, "
            "as np.unique does with return_inverse=True."
        )
    return array


def as_dropout_rate(rate: Any, key: Any) -> float:
    number = check.as_number("dropout_rate", rate, minimum=0)
    if number >= 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate!r}.")
    if number and not isinstance(key, jax.Array | np.ndarray):
        raise ValueError(
            f"dropout_rate={number} needs a dropout_key such as jax.random.key(0), got {key!r}."
        )
    return number


def normalised(arrays: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what is unset, and makes tensors 4-D and positions int32 [B]."""
    arrays = {name: array for name, array in arrays.items() if array is not None}
    for name in ("query", "key", "value", "bias", "mask"):
        if name in arrays:
            arrays[name] = _four_dimensional(name, arrays[name])
    _check_query_key_value(arrays["query"], arrays["key"], arrays["value"])
    batch, length, heads, _ = arrays["query"].shape
    logits_shape = (batch, heads, length, arrays["key"].shape[1])

    for name in ("bias", "mask"):
        if name in arrays:
            _check_broadcasts(name, arrays[name], logits_shape)
    if "mask" in arrays and arrays["mask"].dtype != jnp.bool_:
        raise ValueError(
            f"mask must hold booleans, got {check.describe(arrays['mask'])}. Pass `mask != 0`, or "
            "pass an additive mask as bias."
        )
    if "bias" in arrays:
        if jnp.issubdtype(arrays["bias"].dtype, jnp.integer) or arrays["bias"].dtype == jnp.bool_:
            arrays["bias"] = arrays["bias"].astype(jnp.float32)
        check.check_float("bias", arrays["bias"])
    arrays |= scale_and_sinks(arrays, heads)
    for name in POSITION_ARGUMENTS:
        if name in arrays:
            arrays[name] = per_sequence(name, arrays[name], batch)
    if "segment_ids" in arrays:
        sides = zip(("query", "key"), arrays["segment_ids"], logits_shape[2:], strict=True)
        pair = [_segments(side, ids, (batch, size)) for side, ids, size in sides]
        if any(ids.dtype.itemsize > 4 for ids in pair):
            axes = [(BATCH, None)] * 2
            pair = list(per_shard(_renumbered, pair, lambda: (axes, axes)))
        arrays["segment_ids"] = tuple(ids.astype(jnp.int32) for ids in pair)
    return arrays


def scale_and_sinks(arrays: dict[str, Any], heads: int) -> dict[str, Any]:
    """Checks those two, and gives a traced scale in the dtype of the sums."""
    if "sinks" in arrays:
        check.check_float("sinks", arrays["sinks"])
        _check_shape("sinks", arrays["sinks"], (heads,), "one for each query head")
    if "scale" not in arrays:
        return {}
    if arrays["scale"].shape:
        raise ValueError(f"scale must be a scalar, got shape {arrays['scale'].shape}.")
    return {"scale": arrays["scale"].astype(check.accumulator(arrays["query"]))}


def _four_dimensional(name: str, array: Any) -> Any:
    lowest = 0 if name in ("bias", "mask") else 1
    if not lowest <= array.ndim <= 4:
        layout = (
            "(batch, heads, queries, keys)" if lowest == 0 else "(batch, length, heads, head_dim)"
        )
        raise ValueError(f"{name} must have up to 4 dimensions, {layout}; got shape {array.shape}.")
    return array[(None,) * (4 - array.ndim)]


def _check_query_key_value(query: Any, key: Any, value: Any) -> None:
    check.check_float("query", query)
    for name, array in (("key", key), ("value", value)):
        if array.dtype != query.dtype:
            raise ValueError(f"{name} must have query's dtype, {query.dtype}; got {array.dtype}.")
    got = f"Got query {query.shape} and key {key.shape}, {_LAYOUT}."
    if key.shape[0] != query.shape[0] or key.shape[3] != query.shape[3]:
        raise ValueError(f"key must have query's batch size and head size. {got}")
    if key.shape[2] == 0 or query.shape[2] % key.shape[2]:
        raise ValueError(
            f"key has {key.shape[2]} heads, which does not divide query's {query.shape[2]}. {got}"
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value must have key's batch size, length and heads. Got key {key.shape} and value "
            f"{value.shape}, {_LAYOUT}."
        )


def _check_broadcasts(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"{name} must broadcast to {shape}, which is (batch, heads, queries, keys); "
            f"got {array.shape}."
        )


def _check_shape(name: str, array: Any, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}; got {array.shape}.")


def per_sequence(name: str, array: Any, batch: int) -> jax.Array:
    check.check_integer(name, array)
    if name != "query_offset" or array.ndim:
        _check_shape(name, array, (batch,), "one for each sequence")
    return jnp.broadcast_to(narrowed(array), (batch,))


def narrowed(array: jax.Array) -> jax.Array:
    """Integers as int32, clipped to `POSITION_LIMIT`."""
    limits = jnp.iinfo(array.dtype)
    array = jnp.clip(array, max(limits.min, -POSITION_LIMIT), min(limits.max, POSITION_LIMIT))
    return array.astype(jnp.int32)


def _segments(side: str, ids: Any, shape: tuple[int, int]) -> jax.Array:
    check.check_integer("segment_ids", ids)
    ids = ids[None] if ids.ndim == 1 and shape[0] == 1 else ids
    _check_shape("segment_ids", ids, shape, f"one for each {side} (pass a pair if lengths differ)")
    return ids


def _renumbered(*pair: jax.Array) -> list[jax.Array]:
    """Each id's rank in its sequence. A traced id cannot be refused, and must not be narrowed."""
    ids = jnp.concatenate([side.astype(jnp.int64) for side in pair], 1)
    ranks = jax.vmap(functools.partial(jnp.searchsorted, method="sort"))(jnp.sort(ids), ids)
    return [ranks[:, : pair[0].shape[1]], ranks[:, pair[0].shape[1] :]]
