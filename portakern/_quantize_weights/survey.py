"""Finds from a function's products and look-ups how each of its weights is best stored."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

from portakern._quant.view import Folding
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Graph, Node
from portakern._rewrite.quantized.frame import Frame, bodies, has_weight, loop_parts
from portakern._rewrite.quantized.products import Product, spelled_out
from portakern._rewrite.quantized.tracked import Gather, Tracked, follow

# A smaller table holds biases or token types, and would be stored as mostly padding.
_LEAST_TABLE_SIDE = 16


class Uses:
    """The axes of one weight that are the rows and the columns in each of its uses.

    Attributes:
      is_reused: whether several products, or several steps of a loop, meet the same part of it.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.layout = axes.fresh(shape)
        self.origins = {label: axis for axis, group in enumerate(self.layout) for label in group}
        self.products: list[tuple[set[int], set[int]]] = []
        self.look_ups: list[tuple[set[int], set[int]]] = []
        self.is_reused = False
        self._places: set[Any] = set()

    def axes_of(self, labels: Iterable[Axis]) -> set[int]:
        return {axis for label, axis in self.origins.items() if axes.among([label], labels)}

    def add_product(self, product: Product, weight: "_Unfolded") -> None:
        columns = axes.without(axes.flat(*weight.layout), product.contracted + product.batch)
        self._add(self.products, product.contracted, columns)
        self.is_reused |= weight.is_in_loop or weight.place in self._places
        self._places.add(weight.place)

    def add_look_up(self, features: Sequence[Axis], entries: Sequence[Axis]) -> None:
        if min(axes.size_of(features), axes.size_of(entries)) >= _LEAST_TABLE_SIDE:
            self._add(self.look_ups, features, entries)

    def _add(self, kind: list[Any], rows: Sequence[Axis], columns: Sequence[Axis]) -> None:
        found = self.axes_of(rows), self.axes_of(columns)
        is_own = not axes.without(rows, self.origins)
        if is_own and all(found) and found[0].isdisjoint(found[1]):
            kind.append(found)

    def folding(self) -> Folding | None:
        """The last product decides: a tied table's head matters more than its one-hot look-up."""
        if not (uses := self.products or self.look_ups):
            return None
        rows, columns = uses[-1]
        # An axis that any product indexes has to stack the matrices.
        columns = columns.intersection(*(c for r, c in uses if r == rows)) or columns
        stack = set(range(len(self.shape))) - rows - columns
        return Folding(self.shape, tuple(sorted(stack)), tuple(sorted(rows)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Unfolded(Tracked):
    """Has no matrices yet, so any of its dimensions can be indexed. Its `source` is its `Uses`.

    Attributes:
      place: the slices that led to this part of the weight.
      is_in_loop: whether a loop meets this same part at each of its steps.
    """

    place: tuple[Any, ...] = ()
    is_in_loop: bool = False

    def sliced(self, dimension: int, start: Any, size: int) -> Self:
        (new,), origins = axes.fresh([size]), self.source.axes_of(self.layout[dimension][:1])
        self.source.origins.update(zip(new, origins, strict=False))
        if not isinstance(start, int):  # such as the layer that a loop has reached
            return self.relabelled(dimension, new, is_in_loop=False)
        return self.relabelled(dimension, new, place=(*self.place, (*origins, start)))

    def taken(self, dimension: int, indices: Any, labels: Sequence[Axis]) -> Self:
        return self.relabelled(dimension, labels)

    def scanned(self) -> Self:
        return self.replace(layout=self.layout[1:])


def survey(graph: Graph, wanted: Sequence[bool]) -> list[Uses | None]:
    """The uses of each wanted argument."""
    pairs = zip(graph.arguments, wanted, strict=True)
    uses = [Uses(value.shape) if is_wanted else None for value, is_wanted in pairs]
    _walk(graph, [u and _Unfolded(None, u.layout, source=u) for u in uses])
    return uses


def _walk(graph: Graph, arguments: Sequence[Any]) -> None:
    frame = Frame(graph, arguments)
    for node, operands in frame:
        results: Sequence[Any] = [None] * len(node.outputs)
        if has_weight(operands):
            with contextlib.suppress(Mismatch):
                results = _visit(node, operands) or results
        frame.set(node, results)


def _visit(node: Node, operands: list[Any]) -> list[Tracked] | None:
    if bodies(node):
        for body in bodies(node):
            _walk(body, _entering(node, operands, body))
        return None
    with contextlib.suppress(Mismatch):
        product = Product.read(node, operands)
        return product.weight.source.add_product(product, product.weight)
    if node.name == "stop_gradient":
        return operands
    if node.name == "gather" and isinstance(table := operands[0], Tracked):
        picked = table.layout[Gather.read(node).dimension]
        rest = axes.without(axes.flat(*table.layout), picked)
        # With more axes left, it has picked matrices, such as a token's experts.
        if len(table.source.axes_of(rest)) == 1:
            return table.source.add_look_up(rest, picked)
    with contextlib.suppress(Mismatch):
        return follow(node, operands)
    _walk(spelled_out(node), operands)
    return None


def _entering(node: Node, operands: list[Any], body: Graph) -> list[Any]:
    _, carried, sliced = loop_parts(node)
    entering: list[Any] = []
    for index, argument in enumerate(body.arguments, len(operands) - len(body.arguments)):
        weight = operands[index]
        if not isinstance(weight, Tracked) or index in carried:
            entering.append(None)
            continue
        if index in sliced:
            weight = weight.scanned()
        elif node.name in ("scan", "while"):
            weight = weight.replace(is_in_loop=True)
        for dimension, size in enumerate(argument.shape):
            if size != axes.size_of(weight.layout[dimension]):  # a shard
                weight = weight.sliced(dimension, 0, size)
        entering.append(weight)
    return entering
