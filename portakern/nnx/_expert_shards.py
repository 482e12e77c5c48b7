"""Runs a mixture of experts on each shard of a mesh, so that the experts stay where they are."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from portakern._dispatch.names import Name
from portakern._dispatch.op import Axes, leading_axes
from portakern._dispatch.sharding import per_split
from portakern._dispatch.splits import Split, Splits
from portakern._ops.matmul import depth_axis
from portakern._quant import QuantizedArray

_EXPERTS = Name("experts", stays=True)
_HIDDEN = "hidden"


def over_shards(
    mix: Callable[..., jax.Array],
    by_token: Sequence[jax.Array],
    experts: Sequence[Any],
    input_format: str | None,
) -> jax.Array:
    """The sum over the shards of `mix(first, *by_token, experts)`.

    A shard has some of the tokens, and the experts from number `first` on, or some of their hidden
    features. Tokens that want the same mesh axis as the experts go to them, and come back.
    `experts` is gate, up and down.
    """
    leaves, structure = jax.tree.flatten(experts)
    count, given = experts[0].shape[0], len(by_token)

    def on_shard(splits: Splits, *arrays: jax.Array) -> list[jax.Array]:
        split = splits.get(_EXPERTS, Split())
        first = split.index() * (count // split.count)
        return [mix(first, *arrays[:given], jax.tree.unflatten(structure, arrays[given:]))]

    def axes() -> tuple[list[Axes], list[Axes]]:
        tokens = (*leading_axes(by_token[0].ndim - 1), None)
        hidden = depth_axis(Name(_HIDDEN, stays=True), experts[2], input_format)
        # Packing may keep the hidden features of one weight whole, and so of all.
        if not all(_HIDDEN in each[0] for each in _weight_axes(experts, hidden)):
            hidden = None
        weights = [names for each in _weight_axes(experts, hidden) for names in each]
        return [tokens] * given + weights, [tokens]

    return per_split(on_shard, [*by_token, *leaves], axes)[0]


def _weight_axes(experts: Sequence[Any], hidden: str | None) -> list[list[Axes]]:
    """For each weight, the `Axes` of its leaves."""
    every = (_EXPERTS, None, hidden), (_EXPERTS, None, hidden), (_EXPERTS, hidden, None)
    return [
        weight._leaf_axes(axes) if isinstance(weight, QuantizedArray) else [axes]
        for weight, axes in zip(experts, every, strict=True)
    ]
