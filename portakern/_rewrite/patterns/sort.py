"""`sort`, `argsort` and `top_k`, which XLA runs on the CPU by calling a comparison for each pair.

On the CPU each key becomes an int32 of the same order, and the operands are gathered by its sort.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.argsort import argsort
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.match import Match, Operands, Pattern, at_most, type_name
from portakern._rewrite.platforms import only_on_the_cpu
from portakern._rewrite.terms import FLOATS, Term

_INTEGERS = ("int8", "int16", "int32", "int64")
_FEW_VALUES = 1 << 10
# XLA's own `top_k` of float32 or integers wins while k is a small part of a row.
_SMALL_PART = 8


def _find(term: Term) -> Match:
    node = term.node
    first, params = node.inputs[0], node.params
    keys = node.inputs[: params.get("num_keys", 1)]
    length = first.shape[params["dimension" if node.name == "sort" else "axis"]]
    is_real = all(k.dtype in (*FLOATS, bool) or k.dtype.name.lstrip("u") in _INTEGERS for k in keys)
    # An unstable sort leaves ties in an order that only XLA knows.
    if not is_real or not params.get("is_stable", True) or not at_most(length, 2**31 - 1):
        raise Mismatch
    if length < 2 or at_most(math.prod(first.shape), _FEW_VALUES):
        raise Mismatch
    if any(entry is not None for entry in first.aval.sharding.spec):
        raise Mismatch
    # Under `shard_map`, jax 0.10 takes an argsort's indices to be the same on every device.
    if len({value.aval.mat.varying for value in node.outputs}) > 1:
        raise Mismatch
    has_own = node.name == "top_k" and (first.dtype == "float32" or first.dtype not in FLOATS)
    if has_own and not at_most(length // _SMALL_PART, params["k"]):
        raise Mismatch

    def compute(operands: Operands) -> Any:
        results = only_on_the_cpu(_sort if node.name == "sort" else _top_k, node, operands)
        return results if len(results) > 1 else results[0]

    detail = f"of {type_name(first.dtype, *first.shape)}, on the CPU"
    return Match(node.outputs[0], node.inputs, compute, detail, op=node.name)


def _sort(*arrays: jax.Array, dimension: int, num_keys: int, is_stable: bool) -> list[jax.Array]:
    words = [word for key in arrays[:num_keys] for word in _words(_canonical(key))]
    order = _order(words, dimension)
    return [_taken(array, order, dimension) for array in arrays]


def _top_k(array: jax.Array, k: int, axis: int, is_stable: bool = True) -> list[jax.Array]:
    order = jax.lax.slice_in_dim(_order([~word for word in _words(array)], axis), 0, k, axis=axis)
    return [_taken(array, order, axis), order]


def _canonical(key: jax.Array) -> jax.Array:
    """As JAX's sort has it: both zeros are equal, and any NaN is the greatest."""
    if key.dtype not in FLOATS:
        return key
    return jnp.where(jnp.isnan(key), jnp.nan, jnp.where(key == 0, 0, key))


def _words(key: jax.Array) -> list[jax.Array]:
    """int32 arrays, the most significant first, that order as `key`'s bits do."""
    key = jax.lax.stop_gradient(key)
    width = 8 * key.dtype.itemsize
    if key.dtype in FLOATS:
        key = jax.lax.bitcast_convert_type(key, f"int{width}")
        key = jnp.where(key < 0, key ^ jnp.iinfo(key.dtype).max, key)
    if width < 32:
        return [key.astype(jnp.int32)]
    # Flipping the top bit orders unsigned integers as signed ones.
    top = jnp.iinfo(jnp.int32).min
    high = (key >> width - 32).astype(jnp.int32)
    high = high ^ top if jnp.issubdtype(key.dtype, jnp.unsignedinteger) else high
    return [high] if width == 32 else [high, key.astype(jnp.int32) ^ top]


def _order(words: Sequence[jax.Array], axis: int) -> jax.Array:
    """Stable sorts by each word, the least significant first."""
    *others, last = (jnp.moveaxis(word, axis, -1) for word in words)
    order = argsort(last)
    for word in reversed(others):
        order = _taken(order, argsort(_taken(word, order, -1)), -1)
    return jnp.moveaxis(order, -1, axis)


def _taken(array: jax.Array, order: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(array, order.astype(jnp.uint32), axis, mode="promise_in_bounds")


SORT = Pattern("sort", ("sort", "top_k"), _find)
