"""Runs a mixture of experts on each shard of a mesh, so that the experts stay where they are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from portakern._dispatch.names import Name
from portakern._dispatch.op import Axes, leading_axes
from portakern._dispatch.rules.splits import Split, Splits
from portakern._dispatch.sharding.shards import per_split
from portakern._ops.matmul import depth_axis
from portakern._quant import QuantizedArray

_EXPERTS = Name("experts", stays=True)
_HIDDEN = "hidden"


class Place(NamedTuple):
    """The numbers of a shard's first expert and first hidden feature."""

    expert: Any
    hidden: Any


def over_shards(
    mix: Callable[..., jax.Array],
    by_token: Sequence[jax.Array],
    experts: Sequence[Any],
    whole: Any,
    input_format: str | None,
) -> jax.Array:
    """The sum over the shards of `mix(place, *by_token, experts, whole)`.

    A shard has some of the tokens, and some of the experts or of their hidden features. Tokens that
    want the same mesh axis as the experts go to them, and come back. `experts` is gate, up and
    down, and `whole` a tree of small arrays that every shard gets.
    """
    leaves, structure = jax.tree.flatten((experts, whole))
    given = len(by_token)

    def on_shard(splits: Splits, *arrays: jax.Array) -> list[jax.Array]:
        own, small = jax.tree.unflatten(structure, arrays[given:])
        expert, hidden = (splits.get(name, Split()).index() for name in (_EXPERTS, _HIDDEN))
        place = Place(expert * own[0].shape[0], hidden * own[0].shape[-1])
        return [mix(place, *arrays[:given], own, small)]

    def axes() -> tuple[list[Axes], list[Axes]]:
        tokens = (*leading_axes(by_token[0].ndim - 1), None)
        hidden = depth_axis(Name(_HIDDEN, stays=True), experts[2], input_format)
        # Packing may keep the hidden features of one weight whole, and so of all.
        if not all(_HIDDEN in each[0] for each in _weight_axes(experts, hidden)):
            hidden = None
        weights = [names for each in _weight_axes(experts, hidden) for names in each]
        weights += [(None,) * leaf.ndim for leaf in jax.tree.leaves(whole)]
        return [tokens] * given + weights, [tokens]

    return per_split(on_shard, [*by_token, *leaves], axes)[0]


def _weight_axes(experts: Sequence[Any], hidden: str | None) -> list[list[Axes]]:
    """For each weight, the `Axes` of its leaves."""
    every = (_EXPERTS, None, hidden), (_EXPERTS, None, hidden), (_EXPERTS, hidden, None)
    return [
        weight._leaf_axes(axes) if isinstance(weight, QuantizedArray) else [axes]
        for weight, axes in zip(experts, every, strict=True)
    ]
