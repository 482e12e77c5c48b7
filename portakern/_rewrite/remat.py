"""Keeps what a policy of `jax.checkpoint` saves, though it knows nothing of the ops."""

import functools
from collections.abc import Iterator

import jax
import jax.ad_checkpoint
import jax.numpy as jnp

from portakern._rewrite.graph import Node, Value, differentiated_as
from portakern._rewrite.match import Leave, Match, describe

_PRODUCTS = ("conv_general_dilated", "dot_general", "ragged_dot_general")


def check_policy(match: Match, keeps_no_products: bool) -> None:
    """Leaves a pattern whose op would do away with a value that the code asks to be saved."""
    assert match.result.node is not None
    callers = match.result.node.callers
    policies = [p for c in callers if c.primitive.name == "remat2" and (p := c.params["policy"])]
    kinds = ("name",) if keeps_no_products else ("name", *_PRODUCTS)
    for node in _inner_nodes(match) if policies else ():
        types = [value.aval for value in node.inputs]
        for policy in policies if node.name in kinds else ():
            verdict = policy(node.equation.primitive, *types, **node.params)
            if verdict is not False and verdict is not jax.ad_checkpoint.Recompute:
                raise Leave(f"a checkpoint policy saves the result of {describe(node)}")


def _inner_nodes(match: Match) -> Iterator[Node]:
    assert match.result.node is not None
    waiting, seen = list(match.result.node.inputs), set(match.inputs)
    while waiting:
        if (value := waiting.pop()) not in seen and value.node is not None:
            seen.add(value)
            waiting += value.node.inputs
            yield value.node


def as_saveable(array: jax.Array, original: Value) -> jax.Array:
    """`array`, which a policy saves if it would save the product that it stands for.

    The policy may stand outside `pk.accelerate`, so all that can reach it is a `dot_general`.
    Hence a derivative multiplies by 1 with one, which XLA removes.
    """
    node = original.node
    if node is None or node.name not in _PRODUCTS[:2]:
        return array
    is_batched = node.name != "dot_general" or bool(node.params["dimension_numbers"][1][0])
    return differentiated_as(lambda x: x, functools.partial(_times_one, is_batched))(array)


def _times_one(is_batched: bool, array: jax.Array) -> jax.Array:
    batch = (0,) * is_batched
    one = jnp.ones((1,) * is_batched, array.dtype)
    x = array[None] if is_batched else array
    product = jax.lax.dot_general(x, one, (((), ()), (batch, batch)), precision="highest")
    return product[0] if is_batched else product
