"""Runs a fast form that is nearly always right, and a slow one only when it is in doubt."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

Arrays = Sequence[Any]


def repaired(
    attempt: Callable[[Arrays], tuple[jax.Array, jax.Array]],
    repair: Callable[[Arrays, jax.Array, jax.Array], jax.Array],
    arrays: Arrays,
) -> jax.Array:
    """`attempt` gives a result and booleans. If any is set, `repair` gets both, and decides.

    Differentiating a plain `cond` would give zeros for each gradient of `repair`, and add those to
    the others. Here one branch or the other gives them all.
    """

    def settled(arrays: Arrays, result: jax.Array, doubts: jax.Array) -> jax.Array:
        return jax.lax.cond(_any(doubts), lambda: repair(arrays, result, doubts), lambda: result)

    @jax.custom_jvp
    def attempt_or_repair(*arrays: Any) -> jax.Array:
        return settled(arrays, *attempt(arrays))

    def jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        changes = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        varied = {i: primals[i] for i in changes}

        def whole(varied: dict[int, Any]) -> Arrays:
            return [varied.get(i, array) for i, array in enumerate(primals)]

        result, linear, doubts = jax.linearize(lambda v: attempt(whole(v)), varied, has_aux=True)

        def repaired_change(changes: dict[int, Any]) -> jax.Array:
            again = jax.checkpoint(lambda v, result: repair(whole(v), result, doubts))
            return jax.jvp(again, (varied, result), (changes, linear(changes)))[1]

        change = jax.lax.cond(_any(doubts), repaired_change, linear, changes)
        return settled(primals, result, doubts), change

    attempt_or_repair.defjvp(jvp, symbolic_zeros=True)
    return attempt_or_repair(*arrays)


@jax.custom_batching.custom_vmap
def _any(doubts: jax.Array) -> jax.Array:
    return doubts.any()


@_any.def_vmap
def _any_example(size: int, batched: Sequence[bool], doubts: jax.Array) -> tuple[jax.Array, bool]:
    """With one answer for each example, `cond` would run both of its branches."""
    return _any(doubts), False
