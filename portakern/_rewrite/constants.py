"""Evaluates, in NumPy, the parts of a program that depend on no argument."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._rewrite.graph import Node, Value

# A mask for 16,384 tokens. A larger one is left for the device to compute.
_MOST_ELEMENTS = 1 << 28


def _divide(a: Any, b: Any) -> Any:
    return np.trunc(a / b) if np.issubdtype(a.dtype, np.integer) else a / b


def _select(which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if which.dtype == bool else np.choose(which, cases)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint"), np.asarray
    ),
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": _divide,
    "eq": np.equal,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "le": np.less_equal,
    "log": np.log,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": _select,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_LAYOUT = ("broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose")


def elementwise(node: Node, operands: list[Any]) -> Any:
    exponent = [node.params["y"]] if node.name == "integer_pow" else []
    with np.errstate(all="ignore"):
        return ELEMENTWISE[node.name](*operands, *exponent)


class Constants:
    """Evaluates each distinct computation once, however many layers repeat it."""

    def __init__(self) -> None:
        self._arrays: dict[Value, np.ndarray | None] = {}
        self._shared: dict[Any, np.ndarray] = {}
        self._facts: dict[Any, Any] = {}

    def array(self, value: Value) -> np.ndarray | None:
        """The value, with size 1 along the dimensions that it is broadcast over, if it is known."""
        # A loop, since the chain behind an activation is as long as the program.
        waiting = [value]
        while waiting:
            if (current := waiting[-1]) in self._arrays:
                waiting.pop()
                continue
            needs = _needs(current)
            if needs is None or any(self._arrays.get(v, True) is None for v in needs):
                self._arrays[current] = None
            elif missing := [v for v in needs if v not in self._arrays]:
                waiting.append(missing[0])
            else:
                self._arrays[current] = self._evaluate(current, [self._arrays[v] for v in needs])
        return self._arrays[value]

    def number(self, value: Value) -> float | None:
        """The one number that fills the value, if that is known."""
        array = self.array(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def remember(self, key: Any, compute: Callable[[], Any]) -> Any:
        """A fact about constants. The key may hold their `id`s, since they are kept alive."""
        if key not in self._facts:
            self._facts[key] = compute()
        return self._facts[key]

    def _evaluate(self, value: Value, operands: list[Any]) -> np.ndarray:
        if value.outside is not None:
            return operands[0]
        if (node := value.node) is None:
            is_scalar = value.shape == ()
            key: Any = (value.dtype, repr(float(value.known)) if is_scalar else id(value.known))
            if key not in self._shared:
                with np.errstate(all="ignore"):
                    self._shared[key] = np.asarray(value.known).astype(value.dtype, copy=False)
            return self._shared[key]
        key = (node.name, str(node.params), value.shape, *map(id, operands))
        if key not in self._shared:
            if node.name in ELEMENTWISE:
                array = elementwise(node, operands)
            else:
                array = _laid_out(node, value.shape, node.params, *operands)
            with np.errstate(all="ignore"):
                self._shared[key] = np.asarray(array).astype(value.dtype, copy=False)
        return self._shared[key]


def _needs(value: Value) -> list[Value] | None:
    """What the value is computed from, or None if it cannot be."""
    if not all(isinstance(size, int) for size in value.shape):
        is_broadcast = value.node is not None and value.node.name == "broadcast_in_dim"
        return value.node.inputs if value.node and is_broadcast else None
    if not (jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.kind in "biu"):
        return None
    if value.outside is not None:
        return [value.outside]
    if (node := value.node) is None:
        is_concrete = value.known is not None and not isinstance(value.known, jax.core.Tracer)
        return [] if is_concrete and getattr(value.known, "is_fully_addressable", True) else None
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return None
    is_free = node.name in ("broadcast_in_dim", "iota")
    is_understood = node.name in ELEMENTWISE or node.name in _LAYOUT
    fits = is_free or math.prod(value.shape) <= _MOST_ELEMENTS
    return node.inputs if is_understood and fits else None


def _laid_out(node: Node, shape: tuple[int, ...], params: Mapping[str, Any], x: Any = None) -> Any:
    if node.name in ("iota", "broadcast_in_dim"):
        is_iota = node.name == "iota"
        kept = [params["dimension"]] if is_iota else list(params["broadcast_dimensions"])
        x = np.arange(shape[kept[0]]) if is_iota else x
        x = x.transpose(np.argsort(kept)) if x.ndim else x
        return np.expand_dims(x, tuple(d for d in range(len(shape)) if d not in kept))
    if node.name == "transpose":
        return x.transpose(params["permutation"])
    if node.name == "squeeze":
        return x.squeeze(tuple(params["dimensions"]))
    if x.size == 1:
        return x.reshape([1] * len(shape))
    whole = np.broadcast_to(x, node.inputs[0].shape)
    if node.name == "reshape":
        return whole.reshape(shape)
    strides = params["strides"] or [1] * x.ndim
    return whole[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
