"""Steps through a graph, for the passes that follow weights into loops and calls."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from portakern._compat import scan_counts
from portakern._rewrite.control import CONTROLS
from portakern._rewrite.graph import Graph, Node, Value, opened
from portakern._rewrite.quantized.tracked import Tracked

_bodies: "weakref.WeakKeyDictionary[Node, list[Graph]]" = weakref.WeakKeyDictionary()


def graph_of(jaxpr: Any) -> Graph:
    return Graph(jaxpr, [Value(variable.aval) for variable in opened(jaxpr).invars], ())


class Frame:
    """Gives each node with its operands, and keeps a value only until its last use."""

    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        self._graph = graph
        self._values = dict(zip(graph.arguments, arguments, strict=True))

    def __iter__(self) -> Iterator[tuple[Node, list[Any]]]:
        for node in self._graph.nodes:
            yield node, self._read(node.inputs)
            for value in (*node.inputs, *node.outputs):
                if not value.is_result and all(u.position <= node.position for u in value.users):
                    self._values.pop(value, None)

    def set(self, node: Node, results: Sequence[Any]) -> None:
        for value, result in zip(node.outputs, results, strict=True):
            # NNX's transformations return the weights that they were given.
            given = self._values.get(unchanged_from(value))
            self._values[value] = given if isinstance(given, Tracked) else result

    @property
    def results(self) -> list[Any]:
        return self._read(self._graph.results)

    def _read(self, values: Sequence[Value]) -> list[Any]:
        return [self._values[v] if v.known is None else v.known for v in values]


def has_weight(operands: Sequence[Any]) -> bool:
    return any(isinstance(operand, Tracked) for operand in operands)


def bodies(node: Node) -> list[Graph]:
    """Those of a loop, a branch or a call. Each takes the last of the node's operands."""
    if node.name not in CONTROLS:
        return []
    if node not in _bodies:
        callers = (node.equation, *node.callers)
        _bodies[node] = [
            Graph(jaxpr, [Value(value.aval) for value in arguments], callers)
            for jaxpr, arguments in CONTROLS[node.name].bodies(node)
        ]
    return _bodies[node]


def loop_parts(node: Node) -> tuple[range, range, range]:
    """Which operands a body gets as they are, which are carried, and which it gets in slices."""
    count = len(node.inputs)
    if node.name == "scan":
        fixed, carried = scan_counts(node.params)
        return range(fixed), range(fixed, fixed + carried), range(fixed + carried, count)
    if node.name == "while":
        first = node.params["cond_nconsts"]
        last = first + node.params["body_nconsts"]
        return range(first, last), range(last, count), range(0)
    return range(node.name == "cond", count), range(0), range(0)


def unchanged_from(value: Value) -> Value:
    """The operand that a loop, a branch or a call returns as this value, or else the value."""
    node = value.node
    if node is None or node.name == "shard_map" or not bodies(node):
        return value
    index, (whole, carried, sliced) = node.outputs.index(value), loop_parts(node)
    places = set()
    for body in bodies(node):
        result = body.results[index]
        while (earlier := unchanged_from(result)) is not result:
            result = earlier
        if result not in body.arguments:
            return value
        places.add(len(node.inputs) - len(body.arguments) + body.arguments.index(result))
    allowed = sliced if node.name in ("scan", "while") else whole
    is_same = len(places) == 1 and index >= len(carried) and places <= set(allowed)
    return node.inputs[places.pop()] if is_same else value
