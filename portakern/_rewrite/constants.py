"""Evaluates, in NumPy, the parts of a program that depend on no argument."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._rewrite.graph import Node, Value

# A constant with more is evaluated only a window at a time, unless it is a vector.
MOST_ELEMENTS = 1 << 18
_MOST_STEPS = 100

Window = tuple[range, ...]  # the indices along each dimension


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
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": _select,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}
_LAYOUT = ("broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose")


def elementwise(node: Node, operands: list[Any]) -> Any:
    exponent = [node.params["y"]] if node.name == "integer_pow" else []
    with np.errstate(all="ignore"):
        return ELEMENTWISE[node.name](*operands, *exponent)


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """How to compute a value. All the layers that repeat a computation share one of these.

    Attributes:
      shape: the value's, with 1 along the dimensions that it is broadcast over.
      steps: the length of the longest chain of equations behind it.
    """

    value: Value
    operands: Sequence["Constant"]
    shape: tuple[int, ...]
    steps: int

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= max((MOST_ELEMENTS, *self.shape))

    def array(self, window: Window | None = None) -> np.ndarray:
        """The numbers in the window, or else all of them, in no more than `shape`."""
        return self._part(window or tuple(map(range, self.shape)), {})

    def _part(self, window: Window, done: dict[Any, np.ndarray]) -> np.ndarray:
        window = tuple(range(1) if n == 1 else r for n, r in zip(self.shape, window, strict=False))
        if (self, window) not in done:
            with np.errstate(all="ignore"):
                array = self._evaluate(
                    window, [functools.partial(o._part, done=done) for o in self.operands]
                )
                done[self, window] = np.asarray(array).astype(self.value.dtype, copy=False)
        return done[self, window]

    def _evaluate(self, window: Window, operands: Sequence[Callable[[Window], np.ndarray]]) -> Any:
        slices = tuple(slice(r.start, r.stop, r.step) for r in window)
        if (node := self.value.node) is None:
            return np.asarray(self.value.known)[slices]
        if node.name in ELEMENTWISE:
            return elementwise(node, [operand(window) for operand in operands])
        sizes = tuple(map(len, window))
        if node.name == "iota":
            return np.reshape(window[node.params["dimension"]], sizes)
        if node.name == "slice":
            strides = node.params["strides"] or [1] * len(window)
            whole = map(range, node.params["start_indices"], node.params["limit_indices"], strides)
            return operands[0](tuple(r[part] for r, part in zip(whole, slices, strict=True)))
        if (places := _places(node)) is None:
            whole_part = operands[0](tuple(map(range, self.operands[0].shape)))
            if whole_part.size == 1:
                return whole_part.reshape(sizes)
            return np.broadcast_to(whole_part, node.inputs[0].shape).reshape(self.shape)[slices]
        part = operands[0](tuple(range(1) if d is None else window[d] for d in places))
        return part.transpose(np.argsort([d or 0 for d in places]).tolist()).reshape(sizes)


class Constants:
    """Finds out which values are constants. It keeps none of their arrays."""

    def __init__(self) -> None:
        self._found: dict[Value, Constant | None] = {}
        self._shared: dict[Any, Constant | None] = {}
        self._facts: dict[Any, Any] = {}

    def of(self, value: Value) -> Constant | None:
        # A loop, since the chain behind an activation is as long as the program.
        waiting = [value]
        while waiting:
            if (current := waiting[-1]) in self._found:
                waiting.pop()
                continue
            needs = _needs(current)
            if needs is None or any(self._found.get(v, True) is None for v in needs):
                self._found[current] = None
            elif missing := [v for v in needs if v not in self._found]:
                waiting.append(missing[0])
            else:
                self._found[current] = self._share(current, [self._found[v] for v in needs])
        return self._found[value]

    def scalar(self, value: Value) -> np.ndarray | None:
        """The one element that fills the value, if that is known."""
        constant = self.of(value)
        if constant is None or math.prod(constant.shape) != 1:
            return None
        return self.remember(constant, lambda: constant.array().reshape(()))

    def number(self, value: Value) -> float | None:
        scalar = self.scalar(value)
        return None if scalar is None else float(scalar)

    def remember(self, key: Any, compute: Callable[[], Any]) -> Any:
        """A fact about constants, which the key names."""
        if key not in self._facts:
            self._facts[key] = compute()
        return self._facts[key]

    def _share(self, value: Value, operands: list[Any]) -> Constant | None:
        if value.outside is not None:
            return operands[0]
        key: Any
        if (node := value.node) is not None:
            key = (node.name, str(node.params), value.shape, *operands)
        else:
            key = (
                value.dtype,
                id(value.known) if value.shape else repr(np.asarray(value.known).item()),
            )
        if key not in self._shared:
            shape = _varying_shape(value, operands)
            steps = 1 + max((operand.steps for operand in operands), default=0)
            is_cheap = shape is not None and steps <= _MOST_STEPS
            self._shared[key] = Constant(value, operands, shape, steps) if is_cheap else None
        return self._shared[key]


def _needs(value: Value) -> list[Value] | None:
    """What the value is computed from, or None if it cannot be."""
    if not all(isinstance(size, int) for size in value.shape):
        is_broadcast = value.node is not None and value.node.name == "broadcast_in_dim"
        return value.node.inputs if value.node and is_broadcast else None
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        return None
    if 0 in value.shape:
        return None
    if value.outside is not None:
        return [value.outside]
    if (node := value.node) is None:
        is_concrete = value.known is not None and not isinstance(value.known, jax.core.Tracer)
        return [] if is_concrete and getattr(value.known, "is_fully_addressable", True) else None
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return None
    return node.inputs if node.name in ELEMENTWISE or node.name in _LAYOUT else None


def _places(node: Node) -> list[int | None] | None:
    """The dimension of the result that each of the operand's becomes, unless some are merged."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.name == "broadcast_in_dim":
        return list(node.params["broadcast_dimensions"])
    if node.name == "transpose":
        return list(np.argsort(node.params["permutation"]))
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = (d for d, size in enumerate(after) if size != 1)
    return [None if size == 1 else next(kept) for size in before]


def _varying_shape(value: Value, operands: Sequence[Constant]) -> Any:
    """None if no window of the value can be had without the whole of a large array."""
    if (node := value.node) is None:
        return value.shape
    if node.name == "iota":
        varying = {node.params["dimension"]}
    elif node.name in ELEMENTWISE or node.name == "slice":
        varying = {d for operand in operands for d, size in enumerate(operand.shape) if size != 1}
    elif (places := _places(node)) is not None:
        varying = {d for d, size in zip(places, operands[0].shape, strict=True) if size != 1}
    elif math.prod(operands[0].shape) == 1:
        varying = set()
    else:
        return value.shape if math.prod(value.shape) <= MOST_ELEMENTS else None
    return tuple(size if d in varying else 1 for d, size in enumerate(value.shape))
