"""Runs a graph on one batch, an equation at a time, and pauses at each product with a weight."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._quantize_weights.pending import Pending
from portakern._rewrite import axes
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Graph, Node, Value, as_traced, bind
from portakern._rewrite.quantized import shards
from portakern._rewrite.quantized.frame import Frame, bodies, has_weight, loop_parts, unchanged_from
from portakern._rewrite.quantized.products import Product, needs_floats, spelled_out
from portakern._rewrite.quantized.run import floats
from portakern._rewrite.quantized.tracked import Tracked, follow

_LEAST_PICKED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Meeting:
    """A product of a weight, and its input.

    Attributes:
      numbers: [groups, any], the matrices that each group of the input's rows meets.
      sizes: the rows in each group.
    """

    weight: Pending
    product: Product
    numbers: np.ndarray
    sizes: np.ndarray

    @classmethod
    def read(cls, node: Node, operands: Sequence[Any]) -> "Meeting":
        product = Product.read(node, operands)
        tracked = product.weight
        if tracked.source is None or isinstance(product.x, Tracked):
            raise Mismatch
        product.check_folding()
        numbers = axes.arrange(
            np.asarray(tracked.matrices),
            tuple((label,) for label in tracked.stack),
            (product.batch, axes.without(tracked.stack, product.batch)),
        )
        if product.sizes is None:
            sizes = np.full(len(numbers), axes.size_of(axes.flat(*product.free)))
        else:
            sizes = np.clip(np.asarray(product.sizes), 0, product.x.shape[0])
        return cls(tracked.source, product, numbers, sizes)

    @property
    def waits_for(self) -> list[int]:
        return [int(n) for n in np.unique(self.numbers) if not self.weight.is_done(int(n))]

    def rows(self, number: int) -> tuple[jax.Array, int]:
        """The rows that one matrix meets, perhaps with rows of zeros after, and their count."""
        product = self.product
        labels = axes.flat(product.batch if product.sizes is None else (), *product.free)
        x = shards.unsharded(lambda x: product.inputs(jnp.asarray(x), labels), product.x)
        picked = np.flatnonzero(np.repeat((self.numbers == number).any(1), self.sizes)[: len(x)])
        if len(picked) == len(x):
            return x, len(x)
        # Each count of rows would otherwise be compiled anew.
        padded = np.full(max(_LEAST_PICKED_ROWS, 1 << len(picked).bit_length()), len(x))
        padded[: len(picked)] = picked
        return jnp.take(x, padded, axis=0, fill_value=0), len(picked)


Steps = Generator[Meeting, None, list[Any]]


def track_pending(weight: Pending) -> Tracked:
    """Its `matrices` are only their numbers."""
    numbers = np.arange(weight.count, dtype=np.int32).reshape(weight.stack_shape)
    return Tracked.of(numbers, weight.folding, weight)


class Stepper:
    """One serves all the batches, which take turns and so read the same weight in a row."""

    def __init__(self) -> None:
        self._last: tuple[Any, Any] = (None, None)

    def run(self, graph: Graph, arguments: Sequence[Any]) -> Steps:
        frame = Frame(graph, arguments)
        for node, operands in frame:
            if has_weight(operands):
                frame.set(node, (yield from self._apply(node, operands)))
            else:
                frame.set(node, self.bind(node, operands))
        return frame.results

    def _apply(self, node: Node, operands: list[Any]) -> Generator[Meeting, None, Sequence[Any]]:
        if bodies(node) and node.name != "shard_map":
            return (yield from self._control(node, operands))
        with contextlib.suppress(Mismatch):
            return follow(node, operands)
        with contextlib.suppress(Mismatch):
            if needs_floats(node):
                raise Mismatch
            graph = spelled_out(node)
            return list(map(self._floats, (yield from self.run(graph, operands)), graph.results))
        with contextlib.suppress(Mismatch):
            yield Meeting.read(node, operands)
        return self.bind(node, operands)

    def bind(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        arrays = list(map(self._floats, operands, node.inputs))
        with as_traced(node):
            return bind(node, arrays)

    def _floats(self, operand: Any, value: Value) -> Any:
        if not isinstance(operand, Tracked) or operand.source is None:
            return floats(operand, value)
        weight, numbers = operand.source, np.asarray(operand.matrices)
        key = (value, weight, numbers.tolist(), [*map(weight.is_done, np.unique(numbers))])
        if key != self._last[0]:
            self._last = (None, None)
            values = operand.arranged(weight.matrices(numbers)).astype(value.dtype)
            self._last = key, shards.sharded_as(value, values)
        return self._last[1]

    def _control(self, node: Node, operands: list[Any]) -> Steps:
        if node.name == "scan":
            return (yield from self._scan(node, operands))
        if node.name == "while":
            return (yield from self._while(node, operands))
        branch = 0
        if node.name == "cond":
            branch, operands = int(operands[0]), operands[1:]
        return (yield from self.run(bodies(node)[branch], operands))

    def _scan(self, node: Node, operands: list[Any]) -> Steps:
        whole, carried, sliced = ([operands[i] for i in part] for part in loop_parts(node))
        first = len(whole) + len(carried)
        sliced = list(map(self._scanned, sliced, node.inputs[first:]))
        outputs, (body,) = node.outputs[len(carried) :], bodies(node)
        stacked: dict[Value, list[Any]] = {
            value: [] for value in outputs if value.users or value.is_result
        }
        order = -1 if node.params["reverse"] else 1
        for step in range(node.params["length"])[::order]:
            slices = jax.tree.map(functools.partial(_slice, step), sliced)
            results = yield from self.run(body, [*whole, *carried, *slices])
            carried, rest = results[: len(carried)], results[len(carried) :]
            for value, result, inner in zip(
                outputs, rest, body.results[len(carried) :], strict=True
            ):
                if value in stacked and unchanged_from(value) is value:
                    stacked[value].append(self._floats(result, inner))

        def joined(value: Value) -> Any:
            if (same := unchanged_from(value)) is not value:
                return operands[node.inputs.index(same)]
            if value.shape[0] == 0:
                return jnp.zeros(value.shape, value.dtype)
            return jnp.stack(stacked[value][::order]) if value in stacked else None

        return [*carried, *map(joined, outputs)]

    def _scanned(self, operand: Any, value: Value) -> Any:
        if isinstance(operand, Tracked):
            with contextlib.suppress(Mismatch):
                return operand.scanned()
        return self._floats(operand, value)

    def _while(self, node: Node, operands: list[Any]) -> Steps:
        whole, carried, _ = ([operands[i] for i in part] for part in loop_parts(node))
        count, condition = node.params["cond_nconsts"], node.params["cond_jaxpr"]
        inputs = (*node.inputs[:count], *node.inputs[count + len(whole) :])
        while True:
            arrays = map(self._floats, (*operands[:count], *carried), inputs)
            if not jax.core.eval_jaxpr(condition.jaxpr, condition.consts, *arrays)[0]:
                return carried
            carried = yield from self.run(bodies(node)[0], [*whole, *carried])


def _slice(index: int, array: Any) -> Any:
    return array[index]
