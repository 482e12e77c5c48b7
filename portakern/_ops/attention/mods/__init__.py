"""The user's own functions of each logit: `score_mod` and `mask_mod`, and the code's dropout.

A function is traced once, for scalars. `graph` finds what each of its values depends on, `hoisting`
computes ahead all that it can, and kernels get the rest as a `Mod`.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch.sharding.shards import vary_alike
from portakern._ops import arguments as check
from portakern._ops.attention.mods import graph
from portakern._ops.attention.mods.function import Function
from portakern._ops.attention.mods.hoisting import Positions, axes_of, counting, hoisted
from portakern._ops.attention.mods.mod import Mod

__all__ = [
    "NAMES",
    "Elementwise",
    "Index",
    "Mod",
    "Positions",
    "axes_of",
    "counting",
    "placed",
    "traced",
]

# The private `dropout_mod` gives the factor of each weight after the softmax, with no gradient.
NAMES = ("score_mod", "mask_mod", "dropout_mod")


class Index(enum.IntEnum):
    """Stands for the int32 positions along one axis of the logits."""

    BATCH, HEAD, QUERY, KEY = graph.BATCH, graph.HEAD, graph.QUERY, graph.KEY


class Elementwise:
    """A function of one element of each array, after the score if it takes that.

    The arrays have four dimensions and broadcast to the logits. Any of them may be an `Index`.
    """

    def __init__(self, function: Callable[..., Any], *arrays: Any) -> None:
        self.function, self.arrays = function, arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """`function` takes `captured`, the score, and for each of `sources` an index or an array's."""

    captured: list[Any]
    arrays: list[Any]
    function: Function = dataclasses.field(metadata={"static": True})
    sources: tuple[Index | None, ...] = dataclasses.field(metadata={"static": True})

    def at(self, positions: Positions) -> Mod:
        indices, arrays = positions.nodes(), map(graph.leaf, self.arrays)
        dtype = self.function.jaxpr.invars[0].aval.dtype
        score = graph.Node((), dtype, frozenset({graph.SCORE}), slope=None)
        elements = [next(arrays) if each is None else indices[each] for each in self.sources]
        inputs = [*map(graph.captured, self.captured), score, *elements]
        return hoisted(graph.follow(self.function, inputs), score, positions, indices)


def traced(arrays: Mapping[str, Any], *functions: Any) -> dict[str, Traced]:
    """Those of the functions, in the order of `NAMES`, that are set. Call it outside any `jit`."""
    given = ((n, each) for n, each in zip(NAMES, functions, strict=False) if each is not None)
    return {name: _traced(name, function, arrays) for name, function in given}


def placed(arguments: Mapping[str, Any], positions: Callable[[], Positions]) -> dict[str, Mod]:
    """What kernels get for the results of `traced`, among the `arguments`."""
    return {name: arguments[name].at(positions()) for name in NAMES if name in arguments}


def _traced(name: str, given: Any, others: Mapping[str, Any]) -> Traced:
    dtype = check.accumulator(others["query"])
    is_score, is_mask = name == "score_mod", name == "mask_mod"
    usage = f"{name}({'score, ' * is_score}batch, head, query_index, key_index)"
    if not isinstance(given, Elementwise):
        if not callable(given):
            advice = f" Pass an array as {'bias' if is_score else 'mask'}."
            raise ValueError(f"{name} must be a function, {usage}; got {given!r:.80}.{advice}")
        given = Elementwise(given, *Index)

    def checked(score: jax.Array, *elements: jax.Array) -> jax.Array:
        try:
            result = given.function(*[score] * is_score, *elements)
        except Exception as error:  # The user's code may raise anything.
            error.add_note(
                f"portakern calls {usage} once, with traced scalars. Write it in jax.numpy, with "
                "jnp.where in place of `if`. To index a NumPy array, pass it through jnp.asarray."
            )
            raise
        is_array = isinstance(result, bool | int | float) or hasattr(result, "dtype")
        found = jnp.asarray(result) if is_array else None
        kind, wanted = (jnp.bool_, "boolean") if is_mask else (jnp.floating, "float")
        if found is None or found.shape or not jnp.issubdtype(found.dtype, kind):
            got = f"{result!r:.80}" if found is None else f"{found.dtype}{list(found.shape)}"
            raise ValueError(f"{usage} must return one {wanted}, as a scalar; got {got}.")
        return found if is_mask else found.astype(dtype)

    sources = tuple(each if isinstance(each, Index) else None for each in given.arrays)
    dtypes = (jnp.int32 if isinstance(each, Index) else each.dtype for each in given.arrays)
    arrays = [each for each in given.arrays if not isinstance(each, Index)]
    # Under `shard_map`, any of the scalars may differ between the shards.
    zeros = [np.zeros((), each) for each in (dtype, *dtypes)]
    scalars = vary_alike([*zeros, *jax.tree.leaves([arrays, others])])[: len(zeros)]
    function, captured = Function.trace(checked, *scalars)
    found = Traced(captured, arrays, function, sources)
    return found if is_score else jax.lax.stop_gradient(found)
