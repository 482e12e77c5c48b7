"""Tells the patterns in which format a product of the code is to be computed."""

import contextvars
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from portakern._ops.compute_formats import Choice, Product
from portakern._rewrite.graph import Node, Role, Value
from portakern._rewrite.match import precision_name

# The `compute_format` of `accelerate`, while the patterns are tried.
asked = contextvars.ContextVar[str | None]("asked", default=None)


def choose(
    op: str, sizes: Sequence[Any], x: Value, weights: Sequence[Value], products: Sequence[Node]
) -> Choice:
    """`sizes` are the rows, the depth and the columns of the first of `products`."""
    if (format := asked.get()) is None:
        return Choice(None, "")
    dtype = jnp.result_type(x.dtype, *(w.dtype for w in weights))
    is_quantized = all(w.role == Role.QUANTIZED for w in weights)
    return Product(op, tuple(sizes), dtype, is_quantized, precision_name(*products)).choose(format)
