"""Threefry's random bits, which XLA's CPU backend draws in a loop over whole arrays.

On the CPU they become elementwise steps, which fuse with those that make a mask or a float of them.
A barrier follows, or XLA would draw them again for each user and for the backward pass.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops.threefry import bits_at
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.constants import ELEMENTWISE
from portakern._rewrite.graph import Node, Value, bind
from portakern._rewrite.match import Match, Operands, Pattern, at_most, type_name
from portakern._rewrite.terms import Term

_STEPS = (*ELEMENTWISE, "bitcast_convert_type", "erf_inv", "log1p", "shift_right_logical")
_FEW_VALUES, _MOST_WORDS = 1 << 12, 2**32 - 2
_SHORT_ROW = 32


def _find(term: Term) -> Match:
    node = term.node
    (key,), bits = node.inputs, term.value
    words = math.prod(node.params["shape"]) * max(node.params["bit_width"] // 32, 1)
    if key.dtype != jax.random.key_dtype("threefry2x32") or len(node.outputs) > 1:
        raise Mismatch
    if at_most(math.prod(bits.shape), _FEW_VALUES) or not at_most(words, _MOST_WORDS):
        raise Mismatch
    steps = list(_steps(bits))
    chain = [bits, *(step.outputs[0] for step in steps)]

    def compute(operands: Operands) -> jax.Array:
        array = _bits(operands[key], node.equation.primitive, tuple(node.params.items()))
        for step in steps:
            (array,) = bind(step, [array if v in chain else operands[v] for v in step.inputs])
        return _stored(array)

    others = [value for step in steps for value in step.inputs if value not in chain]
    detail = f"for {type_name(chain[-1].dtype, *bits.shape)}, on the CPU"
    return Match(chain[-1], [key, *others], compute, detail)


def _steps(value: Value) -> Iterator[Node]:
    """What turns the bits into a sample, up to a mask, which is the cheapest to store."""
    while value.dtype != bool and (user := value.only_user) and user.name in _STEPS:
        result = user.outputs[0]
        are_scalars = all(v is value or math.prod(v.shape) == 1 for v in user.inputs)
        if result.shape != value.shape or not (are_scalars or result.dtype == bool):
            return
        yield user
        value = result


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bits(key: jax.Array, primitive: Any, params: tuple[tuple[str, Any], ...]) -> jax.Array:
    def original(key: jax.Array) -> jax.Array:
        return jax.tree.leaves(primitive.bind(key, **dict(params)))[0]

    fused = functools.partial(_fused, jax.make_jaxpr(original)(key).out_avals[0])
    return jax.lax.platform_dependent(key, cpu=fused, default=original)


def _fused(result: Any, key: jax.Array) -> jax.Array:
    shape = result.shape
    sharding = result.sharding if any(result.sharding.spec) else None
    # XLA vectorises only along the last axis. The first of three or more stays apart, as a mesh
    # may split it.
    kept = max(key.ndim, int(len(shape) > 2))
    is_merged = sharding is None and len(shape) > kept + 1 and shape[-1] < _SHORT_ROW
    if is_merged:
        shape = (*shape[:kept], math.prod(shape[kept:]))
    index = jnp.zeros(shape, np.uint32, out_sharding=sharding)
    for axis in range(key.ndim, len(shape)):
        count = jax.lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=sharding)
        index += count * np.uint32(math.prod(shape[axis + 1 :]))
    data = jnp.expand_dims(jax.random.key_data(key), range(key.ndim, len(shape)))
    size, width = math.prod(shape[key.ndim :]), 8 * result.dtype.itemsize
    bits = bits_at(data[..., 0], data[..., 1], index, size, width)
    return _barrier(bits).reshape(result.shape) if is_merged else bits


@jax.jit
def _stored(array: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(array, cpu=_barrier, default=lambda x: x)


def _barrier(array: jax.Array) -> jax.Array:
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(array)
    # An older XLA drops barriers just before it fuses, but a branch that one has hidden stays.
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, jnp.zeros_like, array)


RANDOM_BITS = Pattern("random_bits", ("random_bits",), _find)
