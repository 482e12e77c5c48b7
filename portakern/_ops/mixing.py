"""Moves a weight's rotation or row order to its input, so that no kernel need know of them."""

from typing import Any

import jax

from portakern._dispatch import leading_axes
from portakern._dispatch.op import Axes
from portakern._dispatch.sharding.shards import per_shard
from portakern._quant import QuantizedArray
from portakern._quant.array import reorder
from portakern._quant.hadamard import rotate
from portakern._quant.sharding import InUnits


def is_mixed(w: Any) -> bool:
    return isinstance(w, QuantizedArray) and w._is_mixed


def as_stored(x: Any, w: Any, experts: Any = None) -> tuple[Any, Any]:
    """An input and a plain weight with the same product. `experts` picks each row's weight."""
    if not is_mixed(w):
        return x, w

    def mix(x: Any, order: Any = None, *experts: Any) -> list[jax.Array]:
        if w.rotation is not None:
            x = rotate(x, w.rotation).astype(x.dtype)
        return [x if order is None else reorder(x, order[experts])]

    rows = leading_axes(x.ndim - 1)
    operands: list[tuple[Any, Axes]]
    if w.row_order is None:
        operands = [(x, (*rows, InUnits("depth", x.shape[-1] // w.rotation)))]
    else:
        operands = [(x, (*rows, None)), (w.row_order, (None,) * w.row_order.ndim)]
        operands += [] if experts is None else [(experts, rows)]
    arrays, axes = zip(*operands, strict=True)
    return per_shard(mix, arrays, lambda: (axes, axes[:1]))[0], w._as_stored()
