"""A function of scalars as a graph whose nodes know along which axes of the logits they vary."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops.attention.mods.function import Function, interpret, literal, with_its_derivative

BATCH, HEAD, QUERY, KEY, SCORE = range(5)
TAKE = "take"

_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`rule` is an equation of a jaxpr, or else a function that gives a list of results."""

    name: str
    rule: Any
    inputs: Sequence["Node"]
    number: int = dataclasses.field(default_factory=_numbers.__next__)


@dataclasses.dataclass(eq=False)
class Node:
    """Result `index` of `step`, or else an element of `array` [B, N, T, S, ...], or a `constant`.

    Attributes:
      slope: how much it grows when the query and the key both move on by one, if that is fixed.
        With 0, it depends on the two only through their distance.
      counts: the axis along which it counts up from zero, if it does.
      parts: the scalars that a short vector is made of.
      view: the array that it is a slice of, and the index, or None, for each axis of that.
    """

    shape: tuple[int, ...]
    dtype: Any
    varies: frozenset[int] = frozenset()
    slope: int | None = 0
    step: Step | None = None
    index: int = 0
    array: Any = None
    constant: Any = None
    counts: int | None = None
    parts: Sequence["Node"] = ()
    view: tuple["Node", Sequence["Node | None"]] | None = None


def leaf(array: Any) -> Node:
    varies = frozenset(axis for axis in range(SCORE) if array.shape[axis] != 1)
    slope = None if varies & {QUERY, KEY} else 0
    return Node(array.shape[SCORE:], array.dtype, varies, slope, array=array)


def captured(value: Any) -> Node:
    if isinstance(value, np.ndarray) and not value.shape:
        return Node((), value.dtype, constant=value)
    return leaf(jnp.expand_dims(value, range(SCORE)))


def follow(function: Function, inputs: Sequence[Node]) -> Node:
    return interpret(function.jaxpr, inputs, captured, _apply)[0]


def evaluate(
    nodes: Sequence[Node], known: Mapping[Node, Any], apply: Callable[..., Any]
) -> list[Any]:
    """Their values, given those of `known`, which stand between them and every array."""
    results: dict[Step, Sequence[Any]] = {}

    def value(node: Node) -> Any:
        if node in known:
            return known[node]
        return literal(node.constant) if node.step is None else results[node.step][node.index]

    reached = ancestors(nodes, known.__contains__)
    steps = {node.step for node in reached if node.step and node not in known}
    for step in sorted(steps, key=lambda step: step.number):
        inputs = list(map(value, step.inputs))
        results[step] = step.rule(*inputs) if callable(step.rule) else apply(step.rule, inputs)
    return list(map(value, nodes))


def ancestors(nodes: Sequence[Node], stops: Callable[[Node], bool]) -> list[Node]:
    """The nodes and all that they are computed from, but for the inputs of those that `stops`."""
    found, pending = dict.fromkeys(nodes), list(nodes)
    while pending:
        if (node := pending.pop()).step and not stops(node):
            pending += [each for each in dict.fromkeys(node.step.inputs) if each not in found]
            found |= dict.fromkeys(node.step.inputs)
    return list(found)


def _nodes(step: Step, types: Sequence[Any]) -> list[Node]:
    varies = frozenset[int]().union(*(each.varies for each in step.inputs))
    return [
        Node(t.shape, t.dtype, varies, _slope(step, t.dtype), step, index)
        for index, t in enumerate(types)
    ]


def _slope(step: Step, dtype: Any) -> int | None:
    slopes = [each.slope for each in step.inputs if each.slope is not None]
    if len(slopes) < len(step.inputs):
        return None
    if not any(slopes) or (step.name in _COMPARISONS and slopes[0] == slopes[1]):
        return 0
    if dtype not in (jnp.int32, jnp.int64):
        return None
    if step.name in ("add", "sub"):
        return slopes[0] + (slopes[1] if step.name == "add" else -slopes[1])
    return {"convert_element_type": slopes[0], "neg": -slopes[0]}.get(step.name)


def _computed(function: Callable[..., Any], *inputs: Node) -> Node:
    types = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs)
    traced, arrays = Function.trace(function, *types)
    return follow(traced, [*map(captured, arrays), *inputs])


def _apply(equation: Any, inputs: list[Node]) -> list[Node]:
    name, types = equation.primitive.name, [each.aval for each in equation.outvars]
    if types and (same := _simplified(name, inputs, types[0].dtype)):
        return [same]
    rule = with_its_derivative(equation) if name == "custom_jvp_call" else equation
    nodes = _nodes(Step(name, rule, inputs), types)
    if len(nodes) == 1 and inputs:
        _follow_indexing(nodes[0], name, equation.params, inputs)
        if nodes[0].parts and not nodes[0].shape:
            return list(nodes[0].parts)
    return nodes


def _simplified(name: str, inputs: Sequence[Node], dtype: Any) -> Node | None:
    """Sees through the wrapping of negative indices, where an index cannot be negative."""
    if name == "convert_element_type" and inputs[0].dtype == dtype:
        return inputs[0]
    if name == "lt" and inputs[0].counts is not None and inputs[1].constant == 0:
        return captured(np.asarray(False))
    if name == "select_n" and inputs[0].constant is not None and inputs[0].dtype == bool:
        return inputs[1 + int(inputs[0].constant)]
    return None


def _parts(node: Node) -> Sequence[Node]:
    return node.parts if node.shape else (node,)


def _long_axes(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if size != 1]


def _follow_indexing(node: Node, name: str, params: Any, inputs: Sequence[Node]) -> None:
    """Every way to index an array by scalars ends in one `TAKE` from the flat array."""
    first = inputs[0]
    if name in _RESHAPES and _long_axes(first.shape) == _long_axes(node.shape):
        if name != "reshape" or params["dimensions"] is None:
            node.parts, node.view = _parts(first), first.view
    elif name == "convert_element_type" and first.parts:
        node.parts = [_computed(lambda part: part.astype(node.dtype), p) for p in first.parts]
    elif name == "concatenate" and len(_long_axes(node.shape)) <= 1 and all(map(_parts, inputs)):
        node.parts = [part for each in inputs for part in _parts(each)]
    elif name == "dynamic_slice":
        _slice(node, first, dict(enumerate(inputs[1:])), params["slice_sizes"])
    elif name == "slice" and params["strides"] is None:
        corner = (captured(np.asarray(i, np.int32)) for i in params["start_indices"])
        _slice(node, first, dict(enumerate(corner)), node.shape)
    elif name == "gather" and len(inputs[1].parts) == inputs[1].shape[-1]:
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        if numbers.operand_batching_dims or (fills and _long_axes(sizes)):
            return
        starts = dict(zip(numbers.start_index_map, inputs[1].parts, strict=True))
        _slice(node, first, starts, sizes)
        for axis, start in starts.items() if fills and node.parts else ():
            filled = functools.partial(_filled, first.shape[axis], params["fill_value"])
            node.parts = [_computed(filled, start, *node.parts)]


def _filled(size: Any, fill: Any, index: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.where(index == _clamped(size, index), value, jnp.asarray(fill, value.dtype))


def _clamped(size: Any, index: jax.Array) -> jax.Array:
    return jnp.clip(index, 0, jax.core.min_dim(size - 1, min(jnp.iinfo(index.dtype).max, 2**31)))


def _slice(node: Node, of: Node, starts: Mapping[int, Node], sizes: Sequence[Any]) -> None:
    base, old = of.view or (of, [None] * len(of.shape))
    indices, zero = list(old), captured(np.zeros((), np.int32))
    free = (i for i, size in enumerate(base.shape) if size != 1 and old[i] is None)
    for axis, (size, taken) in enumerate(zip(of.shape, sizes, strict=True)):
        if taken not in (1, size):
            return
        if size != 1:
            indices[next(free)] = starts.get(axis, zero) if taken == 1 else None
    node.view = base, indices
    count = math.prod(base.shape)
    is_flat = not (base.varies - {BATCH, HEAD} or (isinstance(count, int) and count >= 2**31))
    if is_flat and not _long_axes(node.shape):
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        node.parts = [_aligned(base, given) or _taken(base, given)]


def _aligned(base: Node, indices: Mapping[int, Node]) -> Node | None:
    """An array that is indexed by the positions themselves is read in place, as a bias is."""
    places = {each.counts: axis for axis, each in indices.items() if each.counts is not None}
    if base.array is None or base.varies or len(places) < len(indices):
        return None
    array = base.array[(0,) * SCORE]
    for place, axis in places.items():
        size = indices[axis].array.shape[place]
        if size != array.shape[axis]:
            return None
    order = [places[place] for place in sorted(places)]
    array = array.transpose(order + [axis for axis in range(array.ndim) if axis not in order])
    return leaf(array.reshape([base.shape[places[p]] if p in places else 1 for p in range(SCORE)]))


def _taken(base: Node, indices: Mapping[int, Node]) -> Node:
    def term(axis: int) -> Node:
        size, stride = base.shape[axis], math.prod(base.shape[axis + 1 :])
        return _computed(lambda i: _clamped(size, i).astype(jnp.int32) * stride, indices[axis])

    # In this order, as much of the sum as possible is the same for many logits.
    terms = sorted(map(term, indices), key=lambda term: len(term.varies & {QUERY, KEY, SCORE}))
    index = functools.reduce(
        functools.partial(_computed, jnp.add), terms or [captured(np.zeros((), np.int32))]
    )
    flat = _nodes(
        Step("ravel", lambda array: [array.ravel()], [base]),
        [jax.ShapeDtypeStruct((math.prod(base.shape),), base.dtype)],
    )
    return _nodes(Step(TAKE, _take, [*flat, index]), [jax.ShapeDtypeStruct((), base.dtype)])[0]


def _take(table: jax.Array, index: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_slice(table, [index], [1], allow_negative_indices=False)[0]]
