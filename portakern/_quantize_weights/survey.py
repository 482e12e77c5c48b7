"""Finds from a function's products and look-ups how each of its weights is best stored."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from portakern._quant.layout import ROW_BLOCK
from portakern._quant.view import Folding
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Graph, Node
from portakern._rewrite.match import describe
from portakern._rewrite.quantized.frame import Frame, bodies, has_weight, loop_parts
from portakern._rewrite.quantized.products import Product, is_users_op, needs_floats, spelled_out
from portakern._rewrite.quantized.tracked import SCALINGS, Gather, Tracked, follow

# A smaller table holds biases or token types, and would be stored as mostly padding.
_LEAST_TABLE_SIDE = 16


class Kind(enum.IntEnum):
    """The first kind of use that a weight has decides how it is stored.

    Trees are restored by this order, so a new kind must come last.
    """

    PRODUCT = enum.auto()
    LOOK_UP = enum.auto()
    INDIRECT_PRODUCT = enum.auto()  # by a number times the weight, in a user's op, or by windows
    ROUNDED = enum.auto()  # any other that has rows and columns, but no input to calibrate with


class Use(NamedTuple):
    kind: Kind
    rows: set[int]
    columns: set[int]


class Uses:
    """The axes of one weight that are the rows and the columns in each of its uses.

    Attributes:
      is_reused: whether several products, or several steps of a loop, meet the same part of it.
      obstacle: why the first use that does not count was passed over.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.layout = axes.fresh(shape)
        self.origins = {label: axis for axis, group in enumerate(self.layout) for label in group}
        self.is_reused = False
        self.obstacle: str | None = None
        self._found: list[Use] = []
        self._places: set[Any] = set()

    @property
    def is_multiplied(self) -> bool:
        return any(use.kind in (Kind.PRODUCT, Kind.INDIRECT_PRODUCT) for use in self._found)

    @property
    def is_direct(self) -> bool:
        return any(use.kind <= Kind.LOOK_UP for use in self._found)

    def axes_of(self, labels: Iterable[Axis]) -> set[int]:
        return {axis for label, axis in self.origins.items() if axes.among([label], labels)}

    def add_product(self, product: Product, weight: "_Unfolded") -> None:
        columns = axes.without(axes.flat(*weight.layout), product.contracted + product.batch)
        if product.windows:
            self.add_windows(max(weight.kind, Kind.INDIRECT_PRODUCT), product.contracted, columns)
        else:
            self._add(weight.kind, product.contracted, columns)
        self.is_reused |= weight.is_in_loop or weight.place in self._places
        self._places.add(weight.place)

    def add_windows(self, kind: Kind, rows: Sequence[Axis], columns: Sequence[Axis]) -> None:
        if axes.size_of(rows) < ROW_BLOCK or axes.size_of(columns) < _LEAST_TABLE_SIDE:
            self.pass_over("its convolution is so narrow that it would be stored as mostly padding")
        else:
            self._add(kind, rows, columns)

    def add_look_up(
        self, weight: "_Unfolded", features: Sequence[Axis], entries: Sequence[Axis]
    ) -> None:
        if min(axes.size_of(features), axes.size_of(entries)) < _LEAST_TABLE_SIDE:
            self.pass_over("it is so narrow a table that it would be stored as mostly padding")
        else:
            kind = Kind.LOOK_UP if weight.kind == Kind.PRODUCT else Kind.ROUNDED
            self._add(kind, features, entries)

    def pass_over(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _add(self, kind: Kind, rows: Sequence[Axis], columns: Sequence[Axis]) -> None:
        use = Use(kind, self.axes_of(rows), self.axes_of(columns))
        is_own = not axes.without(rows, self.origins)
        if is_own and use.rows and use.columns and use.rows.isdisjoint(use.columns):
            self._found.append(use)
        else:
            self.pass_over("its product does not sum over some of its axes and keep the others")

    def folding(self) -> Folding | None:
        """The last product decides: a tied table's head matters more than its one-hot look-up."""
        if not self._found:
            return None
        first = min(use.kind for use in self._found)
        uses = [use for use in self._found if use.kind == first]
        _, rows, columns = uses[-1]
        # An axis that any product indexes has to stack the matrices.
        columns = columns.intersection(*(c for _, r, c in uses if r == rows)) or columns
        stack = set(range(len(self.shape))) - rows - columns
        return Folding(self.shape, tuple(sorted(stack)), tuple(sorted(rows)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Unfolded(Tracked):
    """Has no matrices yet, so any of its dimensions can be indexed. Its `source` is its `Uses`.

    Attributes:
      place: the slices that led to this part of the weight.
      is_in_loop: whether a loop meets this same part at each of its steps.
      kind: that of a product which it now meets.
    """

    place: tuple[Any, ...] = ()
    is_in_loop: bool = False
    kind: Kind = Kind.PRODUCT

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
        try:
            results = (has_weight(operands) and _visit(node, operands)) or results
        except Mismatch:
            for weight in (operand for operand in operands if isinstance(operand, Tracked)):
                weight.source.pass_over(f"it goes into {describe(node)}")
        frame.set(node, results)


def _visit(node: Node, operands: list[Any]) -> list[Any] | None:
    if bodies(node):
        for body in bodies(node):
            _walk(body, _entering(node, operands, body))
        return None
    with contextlib.suppress(Mismatch):
        product = Product.read(node, operands)
        return product.weight.source.add_product(product, product.weight)
    if node.name == "conv_general_dilated" and isinstance(kernel := operands[1], Tracked):
        _add_grouped(node, kernel)
        return None
    if node.name == "stop_gradient":
        return operands
    if node.name == "rev":  # A transposed convolution may flip its window.
        return [_at_best(Kind.ROUNDED, operands[0])]
    if node.name in SCALINGS:
        return [_scaled(node, operands)]
    if node.name == "gather" and isinstance(table := operands[0], _Unfolded):
        picked = table.layout[Gather.read(node).dimension]
        rest = axes.without(axes.flat(*table.layout), picked)
        # With more axes left, it has picked matrices, such as a token's experts.
        if len(table.source.axes_of(rest)) == 1:
            return table.source.add_look_up(table, rest, picked)
    with contextlib.suppress(Mismatch):
        return follow(node, operands)
    graph, kind = spelled_out(node), Kind.PRODUCT
    if is_users_op(node):
        kind = Kind.ROUNDED if needs_floats(node) else Kind.INDIRECT_PRODUCT
    _walk(graph, [_at_best(kind, operand) for operand in operands])
    return None


def _add_grouped(convolution: Node, kernel: Tracked) -> None:
    columns, channels, *window = (
        kernel.layout[d] for d in convolution.params["dimension_numbers"][1]
    )
    if axes.size_of(channels) == 1:
        kernel.source.pass_over("its convolution is depthwise")
    else:
        kernel.source.add_windows(Kind.ROUNDED, axes.flat(channels, *window), columns)


def _scaled(node: Node, operands: list[Any]) -> Any:
    """The weight times a number, or times a smaller array such as a gain for each column."""
    with contextlib.suppress(Mismatch):
        return _at_best(Kind.INDIRECT_PRODUCT, *follow(node, operands))
    is_whole = [value.shape == node.outputs[0].shape for value in node.inputs]
    if is_whole != [True, False] and (is_whole, node.name) != ([False, True], "mul"):
        raise Mismatch
    weight = operands[is_whole.index(True)]
    if not isinstance(weight, Tracked):
        raise Mismatch
    return _at_best(Kind.ROUNDED, weight)


def _at_best(kind: Kind, operand: Any) -> Any:
    if not isinstance(operand, _Unfolded):
        return operand
    return operand.replace(kind=max(kind, operand.kind))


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
