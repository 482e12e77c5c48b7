"""Reads what multiplies attention's weights, and the random bits behind it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.random_bits import bits_at, is_counted
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.match import Leave, describe
from portakern._rewrite.readers.expressions import Array, Expression, Reader
from portakern._rewrite.readers.logits import Step
from portakern._rewrite.terms import Term

_WORD = jnp.dtype("uint32")


def multiplier(steps: Sequence[Step], read: Reader, dtype: Any) -> Expression:
    """What the steps make of a weight of 1."""
    factor = Expression(dtype, lambda: jnp.ones((), dtype))
    for step in steps:
        if step.is_select and step.other.number == 0:
            keep = _kept_where if step.index == 2 else _dropped_where
            factor = Expression(dtype, keep, [factor, read(step.operands[0])])
        elif step.is_scaling and not (other := read(step.other)).has_gradient:
            apply = operator.mul if step.name == "mul" else operator.truediv
            factor = Expression(dtype, apply, [factor, other.cast(dtype)])
        else:
            why = ", with floats that may need a gradient" * step.is_scaling
            raise Leave(f"the weights pass through {describe(step.node)}{why}")
    return factor


def _kept_where(factor: jax.Array, condition: jax.Array) -> jax.Array:
    return jnp.where(condition, factor, 0)


def _dropped_where(factor: jax.Array, condition: jax.Array) -> jax.Array:
    return jnp.where(condition, 0, factor)


def random_bits(term: Term, keys: Sequence[Axis]) -> Expression | None:
    """Threefry's bits, each from the random key and its flat index, as JAX computes them."""
    node = term.node
    if node.name != "random_bits" or node.params.get("num_streams", 1) != 1:
        return None
    (key,), size = node.inputs, math.prod(node.params["shape"])
    if not is_counted(key.dtype, size, node.params["bit_width"]):
        return None

    def word(index: int) -> Array:
        def load(array: jax.Array) -> jax.Array:
            return jax.random.key_data(array)[..., index]

        return Array(_WORD, load, values=[key], layout=term.layout[: len(key.shape)])

    def bits(first: jax.Array, second: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        return bits_at(size, first, second, row + column).astype(term.dtype)

    labels = axes.flat(*term.layout[len(key.shape) :])
    parts = (_offsets(labels, part(labels, keys)) for part in (axes.without, axes.among))
    return Expression(term.dtype, bits, [word(0), word(1), *parts], "random_bits")


def _offsets(labels: list[Axis], some: list[Axis]) -> Array:
    """What `some` of the labels add to the flat index of an array that has them all."""
    sizes = [axis.size for axis in some]
    strides = [axes.size_of(labels[labels.index(axis) + 1 :]) for axis in some]

    def load() -> jax.Array:
        counts = (jax.lax.broadcasted_iota(_WORD, sizes, d) for d in range(len(sizes)))
        return sum(map(operator.mul, counts, map(jnp.uint32, strides)), jnp.zeros(sizes, _WORD))

    return Array(_WORD, load, layout=[(axis,) for axis in some])
