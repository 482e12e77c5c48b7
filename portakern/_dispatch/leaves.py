"""The arrays in an op's arguments, where a quantized weight counts as one."""

from typing import Any

import jax
import jax.numpy as jnp

from portakern._quant import QuantizedArray


def is_quantized(value: Any) -> bool:
    return isinstance(value, QuantizedArray)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def arrays_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_quantized) if hasattr(leaf, "shape")]


def format_of(array: Any) -> str:
    """A number format's name, or a dtype's."""
    return array.format if is_quantized(array) else str(array.dtype)


def leading_dtype(tree: Any) -> str | None:
    """That of the first float array: the activations' dtype."""
    plain = (array for array in arrays_in(tree) if not is_quantized(array))
    return next((str(a.dtype) for a in plain if jnp.issubdtype(a.dtype, jnp.floating)), None)
