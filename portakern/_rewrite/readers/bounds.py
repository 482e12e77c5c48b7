"""The least and the most that an expression can be, by interval arithmetic."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._rewrite.readers.expressions import Array, Expression, Number

Bounds = tuple[Any, Any]  # scalars of NumPy's, or traced ones
ANY: Bounds = (-math.inf, math.inf)
_INCREASING = {"exp": "exp", "max": "maximum", "min": "minimum", "tanh": "tanh"}


def bounds(
    expression: Expression, of_leaf: Callable[[Expression], Bounds], xp: ModuleType = np
) -> Bounds:
    """To rounding. `xp` is `jax.numpy` if `of_leaf` gives traced numbers."""

    @functools.cache
    def of(each: Expression) -> Bounds:
        if isinstance(each, Number):
            return -math.inf if each.is_limit else each.number, each.number
        if each.dtype == bool:
            return 0.0, 1.0
        if not each.inputs:
            return of_leaf(each)
        inputs = each.inputs[each.name == "select_n" :]
        with np.errstate(all="ignore"):
            low, high = _result(each.name, [of(x) for x in inputs], xp)
        if not jnp.issubdtype(each.dtype, jnp.integer):
            return xp.where(xp.isnan(low), -math.inf, low), xp.where(xp.isnan(high), math.inf, high)
        # Integers round towards zero, and wrap.
        least, most = float(jnp.iinfo(each.dtype).min), float(jnp.iinfo(each.dtype).max)
        fits = (low >= least) & (high <= most)
        return xp.where(fits, xp.floor(low), least), xp.where(fits, xp.ceil(high), most)

    return of(expression)


def known_bounds(leaf: Expression) -> Bounds:
    """Those of an array, as far as they are known now."""
    known = leaf.term.known if isinstance(leaf, Array) and leaf.term else None
    if known is None or not known[0].is_small:
        return ANY
    array = known[0].array().astype(float)
    return array.min(), array.max()


def _result(name: str | None, inputs: list[Bounds], xp: ModuleType) -> Bounds:
    (low, high), (least, most) = inputs[0], inputs[-1]
    if name in ("convert_element_type", "stop_gradient"):
        return low, high
    if name in _INCREASING:
        lows, highs = zip(*inputs, strict=True)
        return getattr(xp, _INCREASING[name])(*lows), getattr(xp, _INCREASING[name])(*highs)
    if name == "add":  # Plus infinity there would make NaN, which need not spread.
        is_hidden = xp.minimum(high, most) == -math.inf
        return low + least, xp.where(is_hidden, -math.inf, high + most)
    if name == "sub":
        return _result("add", [inputs[0], (-most, -least)], xp)
    if name == "neg":
        return -high, -low
    if name == "abs":
        return 0.0, xp.maximum(-low, high)
    if name in ("cos", "erf", "logistic", "sign", "sin"):
        return -1.0, 1.0
    if name == "clamp":
        return xp.minimum(low, least), most
    if name == "select_n":
        return _hull([end for each in inputs for end in each], xp)
    if name == "mul":
        return _hull([xp.multiply(a, b) for a in inputs[0] for b in inputs[1]], xp)
    if name == "div":
        ends = _hull([xp.divide(a, b) for a in inputs[0] for b in inputs[1]], xp)
        has_pole = xp.logical_and(least <= 0, most >= 0)
        return xp.where(has_pole, -math.inf, ends[0]), xp.where(has_pole, math.inf, ends[1])
    return ANY


def _hull(ends: list[Any], xp: ModuleType) -> Bounds:
    return functools.reduce(xp.minimum, ends), functools.reduce(xp.maximum, ends)
