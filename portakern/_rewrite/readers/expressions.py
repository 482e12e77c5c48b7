"""Reads elementwise code as a function of scalars, in its own order and dtypes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch.sharding.shards import vary_alike
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.constants import ELEMENTWISE
from portakern._rewrite.graph import Node, Value, opened
from portakern._rewrite.match import Operands
from portakern._rewrite.terms import Term

PRIMITIVES = frozenset({
    *ELEMENTWISE, "acos", "asin", "asinh", "atan", "atan2", "atanh", "bitcast_convert_type", "cbrt",
    "ceil", "clamp", "cos", "cosh", "exp2", "expm1", "floor", "is_finite", "log1p",
    "reduce_precision", "round", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "sin", "sinh", "stop_gradient", "tan",
})  # fmt: skip
# Those of JAX's functions that have a derivative of their own.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "logaddexp": jnp.logaddexp,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
}
_MOST_DEPTH = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """`apply` of the `inputs`. `name` is that of the primitive, if it is just one."""

    dtype: Any
    apply: Callable[..., Any] = lambda: None
    inputs: Sequence["Expression"] = ()
    name: str | None = None

    @functools.cached_property
    def leaves(self) -> list["Expression"]:
        found = (leaf for each in self.inputs for leaf in each.leaves)
        return list(dict.fromkeys(found)) if self.inputs else [self]

    @property
    def arrays(self) -> list["Array"]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Array)]

    @functools.cached_property
    def has_gradient(self) -> bool:
        is_smooth = jnp.issubdtype(self.dtype, jnp.floating) and self.name != "stop_gradient"
        return is_smooth and any(each.has_gradient for each in self.inputs)

    def evaluate(self, given: Mapping["Expression", Any]) -> Any:
        known = dict(given)

        def value(each: Expression) -> Any:
            if each not in known:
                known[each] = each.apply(*map(value, each.inputs))
            return known[each]

        return value(self)

    def cast(self, dtype: Any) -> "Expression":
        if dtype == self.dtype:
            return self
        convert = functools.partial(jax.lax.convert_element_type, new_dtype=dtype)
        return Expression(dtype, convert, [self], "convert_element_type")


@dataclasses.dataclass(frozen=True, eq=False)
class Number(Expression):
    """A scalar that is known now. With `is_limit`, any that is no higher."""

    number: float = 0.0
    is_limit: bool = False

    @classmethod
    def of(cls, scalar: Any, dtype: Any, *, is_limit: bool = False) -> "Number":
        with np.errstate(over="ignore"):
            array = np.asarray(scalar, dtype)
        return cls(dtype, lambda: array, number=float(array), is_limit=is_limit)


@dataclasses.dataclass(frozen=True, eq=False)
class Array(Expression):
    """An element of what `apply` makes of `values`, which is laid out as `layout`."""

    values: Sequence[Value] = ()
    layout: Sequence[Sequence[Axis]] = ()
    term: Term | None = None

    @classmethod
    def of(cls, term: Term) -> "Array":
        return cls(term.dtype, jnp.asarray, values=[term.value], layout=term.layout, term=term)

    @classmethod
    def counting(cls, dtype: Any, labels: Sequence[Axis]) -> "Array":
        return cls(dtype, lambda: jax.lax.iota(dtype, axes.size_of(labels)), layout=[labels])

    @property
    def axes(self) -> list[Axis]:
        return axes.flat(*self.layout)

    @functools.cached_property
    def has_gradient(self) -> bool:
        return self.term is not None and _has_gradient(self.term.value)

    def load(self, operands: Operands, target: Sequence[Sequence[Axis]]) -> jax.Array:
        array = self.apply(*(operands[value] for value in self.values))
        return axes.arrange(array, tuple(map(tuple, self.layout)), target, compact=True)


def _bind(primitive: Any, params: Mapping[str, Any], *operands: Any) -> jax.Array:
    return primitive.bind(*vary_alike(operands), **params)


def _has_gradient(value: Value, depth: int = 8) -> bool:
    node = value.node
    if not jnp.issubdtype(value.dtype, jnp.floating) or (node and node.name == "stop_gradient"):
        return False
    if node is None or not depth:
        return value.known is None or isinstance(value.known, jax.core.Tracer)
    return any(_has_gradient(each, depth - 1) for each in node.inputs)


class Reader:
    """Follows values back for as long as `is_wide` holds of them, and takes the rest as arrays.

    Args:
      given: what stands for each of some terms.
      special: reads a term whose primitive is not elementwise, or gives None.
    """

    def __init__(
        self,
        is_wide: Callable[[Term], bool],
        given: Sequence[tuple[Term, Expression]] = (),
        special: Callable[[Term], Expression | None] = lambda _: None,
    ) -> None:
        self._is_wide, self._given, self._special = is_wide, given, special
        self._read: dict[Any, Expression] = {}

    def assuming(self, *given: tuple[Term, Expression]) -> "Reader":
        return Reader(self._is_wide, [*self._given, *given], self._special)

    def __call__(self, term: Term, depth: int = _MOST_DEPTH) -> Expression:
        key = (term.value, *term.axes)
        if key not in self._read:
            self._read[key] = self._expression(term, depth)
        return self._read[key]

    def _expression(self, term: Term, depth: int) -> Expression:
        for known, expression in self._given:
            if known.value is term.value and known.axes == term.axes:
                return expression
        if (scalar := term.constants.scalar(term.value)) is not None:
            return Number.of(scalar, term.dtype)
        if (earlier := term.earlier) is not None:
            return self(earlier, depth)
        node = term.value.node
        if node is None or not depth or not self._is_wide(term):
            return Array.of(term)
        if node.name == "iota":
            return Array.counting(term.dtype, term.layout[node.params["dimension"]])
        found = self._operation(term, node, depth - 1) or self._special(term) or Array.of(term)
        return Array.of(term) if self._is_better_whole(term, found) else found

    def _operation(self, term: Term, node: Node, depth: int) -> Expression | None:
        if node.name == "dot_general" and not node.params["dimension_numbers"][0][0]:
            sides = [self(side, depth).cast(term.dtype) for side in term.multiplied()[:2]]
            return Expression(term.dtype, jax.lax.mul, sides, "mul")
        ranks = {len(value.shape) for value in node.inputs} - {0}
        function = term.value.inside and opened(node.params["call_jaxpr"]).debug_info.func_name
        if not (node.name in PRIMITIVES or function in _FUNCTIONS) or ranks - {len(term.layout)}:
            return None
        inputs = [self(term.beside(value), depth) for value in node.inputs]
        if function:
            return Expression(term.dtype, _FUNCTIONS[function], inputs)
        if node.name == "convert_element_type":
            return inputs[0].cast(term.dtype)
        if node.name == "select_n" and isinstance(inputs[0], Number):
            return inputs[1 + int(np.clip(inputs[0].number, 0, len(inputs) - 2))]
        apply = functools.partial(_bind, node.equation.primitive, node.params)
        return Expression(term.dtype, apply, inputs, node.name)

    def _is_better_whole(self, term: Term, found: Expression) -> bool:
        """Whether it is a mask that needs an array of its own size, as most random ones do."""
        if term.dtype != bool or any(given in found.leaves for _, given in self._given):
            return False
        return any(not axes.without(term.axes, array.axes) for array in found.arrays)
