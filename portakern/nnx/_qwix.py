"""Lets Qwix's LoRA and quantization act on these layers, for NNX and Linen alike.

Qwix works by intercepting JAX's own products, which the ops never call. So a layer that one of its
rules covers runs Flax's code for as long as Qwix is watching.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from portakern._ops.matmul import rounded_for
from portakern._ops.mixing import as_stored
from portakern._quant import QuantizedArray
from portakern.nnx._functional import value_of


def _rules(self: Any = None) -> list[Any]:
    """Qwix takes the innermost variable named `self` that holds a layer for the current one."""
    if sys.modules.get("qwix") is None:
        return []
    from qwix.pallas import get_current_rule

    return [rule for op in ("dot_general", "einsum") if (rule := get_current_rule(op))]


def covers(layer: Any) -> bool:
    return bool(_rules(layer))


def rounds_attention() -> bool:
    """Attention has no weights, so a rule that changes only those leaves it to the kernels."""
    return any(rule.act_qtype or getattr(rule, "bwd_qtype", None) for rule in _rules())


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the ops' own products from Qwix, whose changes would stay in JAX's caches of them."""

    def call(*args: Any, **options: Any) -> Any:
        if (interception := sys.modules.get("qwix._src.interception")) is None:
            return function(*args, **options)
        return interception.disable_interceptions(function)(*args, **options)

    return call


@unseen
def rounded(layer: Any, weight: Any, x: Any) -> Any:
    """`x` as the layer's `input_format` leaves it, since Flax's code knows of no such thing."""
    x, weight = value_of(x), value_of(weight)
    if (input_format := getattr(layer, "input_format", None)) is None:
        return x
    axes = getattr(layer, "axis", (-1,))
    rows, stored = as_stored(x.reshape(*x.shape[: -len(axes)], -1), weight)
    rows = rounded_for(rows, stored, input_format)
    if isinstance(weight, QuantizedArray):
        rows = weight._unmix(rows.reshape(-1, rows.shape[-1]))
    return rows.reshape(x.shape).astype(x.dtype)


@contextlib.contextmanager
def in_floats(layer: Any, name: str) -> Iterator[None]:
    """Lends an NNX layer its quantized weight in floats. Qwix looks for it among the attributes."""
    variable = getattr(layer, name)
    if not isinstance(weight := value_of(variable), QuantizedArray):
        yield
        return
    floats = unseen(weight.dequantize)(layer.param_dtype)
    if isinstance(layer, nnx.LinearGeneral):
        floats = floats.reshape(*layer.in_features, *layer.out_features)
    vars(layer)[name] = lent = nnx.Param(floats.T if isinstance(layer, nnx.Embed) else floats)
    try:
        yield
    finally:
        if getattr(layer, name) is lent:  # or else Qwix has quantized it in its own way
            vars(layer)[name] = variable
