"""Reads the body of a `jax.lax.scan` with one carry, and evaluates it for all tokens at once."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._compat import scan_counts
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.constants import ELEMENTWISE, Constants, elementwise
from portakern._rewrite.control import CONTROLS
from portakern._rewrite.graph import Graph, Node, Value, bind
from portakern._rewrite.match import Operands, at_most
from portakern._rewrite.readers.expressions import PRIMITIVES
from portakern._rewrite.terms import LOOKED_THROUGH, Term

# Under `vmap` these mean the same, and cost no more.
_MAPPABLE = frozenset({
    *PRIMITIVES, *LOOKED_THROUGH, "concatenate", "custom_jvp_call", "dot_general", "dynamic_slice",
    "reduce_max", "reduce_sum", "slice", "split", "unstack",
})  # fmt: skip
_MOST_NODES, _MOST_GROWTH = 200, 8


class Loop:
    """A scan's body. `carry` is its argument, and `new` what it hands on.

    With `inlines_checkpoints`, it reads through those that save nothing, for an op that stores
    less than they do.

    Attributes:
      carried: the values that follow from the carry.
      moving: those, and the others that differ between tokens.
    """

    def __init__(self, node: Node, constants: Constants, inlines_checkpoints: bool = False) -> None:
        fixed, carried = scan_counts(node.params)
        if carried != 1 or node.equation.effects or at_most(node.params["length"], 1):
            raise Mismatch
        self.node, self._constants = node, constants
        ((jaxpr, arguments),) = CONTROLS["scan"].bodies(node)
        self.graph = Graph(jaxpr, arguments, (node.equation, *node.callers))
        checkpoints = {
            id(each.equation): each.params["jaxpr"]
            for each in self.graph.nodes
            if inlines_checkpoints and each.name == "remat2" and each.params["policy"] is None
        }
        self.graph = self.graph.with_(checkpoints) if checkpoints else self.graph
        nodes, arguments = self.graph.nodes, self.graph.arguments
        if len(nodes) > _MOST_NODES or any(each.name not in _MAPPABLE for each in nodes):
            raise Mismatch
        self.carry, self.initial = arguments[fixed], node.inputs[fixed]
        self.new, *self.outputs = self.graph.results
        self.carried, self.moving = {self.carry}, set(arguments[fixed:])
        # For each value that is a token's slice: the whole array, and its axis of tokens.
        self.slices = {v: (node.inputs[i], 0) for i, v in enumerate(arguments) if i > fixed}
        self._indexed: set[Value] = set()
        for each in nodes:
            for found in (self.carried, self.moving):
                found.update(() if found.isdisjoint(each.inputs) else each.outputs)
            if each.name == "dynamic_slice" and each.outputs[0] in self.moving:
                self._read_indexing(each)

    def _read_indexing(self, node: Node) -> None:
        """`array[:, t]`, where the scan counts `t` through all of that axis."""
        (array, *starts), (result,) = node.inputs, node.outputs
        cut = [d for d, size in enumerate(array.shape) if result.shape[d] != size]
        if array.outside is None or len(cut) != 1 or result.shape[cut[0]] != 1:
            raise Mismatch
        count = array.shape[cut[0]]
        if not isinstance(count, int) or count != self.node.params["length"]:
            raise Mismatch
        if not np.array_equal(self._numbers(starts[cut[0]]), np.arange(count)):
            raise Mismatch
        self.slices[result] = array.outside, cut[0]
        self._indexed.add(result)

    def _numbers(self, value: Value) -> np.ndarray:
        """A scalar's value at each token, if that is known now."""
        whole = self.slices[value][0] if value in self.slices else value
        if not value.shape and (constant := self._constants.of(whole)):
            return constant.array()
        if value.shape or value.node is None or value.node.name not in ELEMENTWISE:
            raise Mismatch
        numbers = elementwise(value.node, list(map(self._numbers, value.node.inputs)))
        return np.asarray(numbers).astype(value.dtype)

    def layout(self, term: Term, time: tuple[Axis, ...]) -> Layout:
        """That of the term's values for all tokens."""
        return (time, *term.layout) if term.value in self.moving else term.layout

    def outside(self, term: Term, time: tuple[Axis, ...]) -> Term | None:
        """The array around the loop that the term is, or is a slice of."""
        if term.value in self.slices:
            whole, axis = self.slices[term.value]
            rest = term.layout[axis + (term.value in self._indexed) :]
            return term.with_(whole, (*term.layout[:axis], time, *rest))
        is_fixed = term.value in self.graph.arguments and term.value.outside is not None
        return term.with_(term.value.outside, term.layout) if is_fixed else None  # type: ignore[arg-type]

    def inputs(self, values: Iterable[Value], given: Collection[Value], size: Any) -> list[Value]:
        """What `values` need from around the loop. No token may hold much more than `size`."""
        waiting, seen, found = list(values), set(given), []
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            if value is self.carry:
                raise Mismatch
            if value in self.slices:
                found.append(self.slices[value][0])
            elif value in self.graph.arguments and value.outside is not None:
                found.append(value.outside)
            elif value.node is None or value.node not in self.graph.nodes:
                found.append(value)
            elif value in self.moving and not at_most(math.prod(value.shape) // size, _MOST_GROWTH):
                raise Mismatch
            else:
                waiting += value.node.inputs
        return found

    def stacked(self, value: Value, operands: Operands, known: dict[Value, Any]) -> Any:
        """The value for each token, if it moves. `known` keeps what has been computed."""
        if value in known:
            return known[value]
        if value in self.slices:
            whole, axis = self.slices[value]
            array = jnp.moveaxis(operands[whole], axis, 0)
            return jnp.expand_dims(array, axis + 1) if value in self._indexed else array
        if value in self.graph.arguments and value.outside is not None:
            return operands[value.outside]
        if (node := value.node) is None or node not in self.graph.nodes:
            return operands[value]

        def apply(*arrays: Any) -> Sequence[Any]:
            with node.equation.ctx.manager:
                return bind(node, list(arrays))

        mapped = [0 if each in self.moving else None for each in node.inputs]
        arrays = [self.stacked(each, operands, known) for each in node.inputs]
        results = (jax.vmap(apply, tuple(mapped)) if 0 in mapped else apply)(*arrays)
        known.update(zip(node.outputs, results, strict=True))
        return known[value]

    def results(self, last: jax.Array, operands: Operands, known: dict[Value, Any]) -> Any:
        """The scan's own, in the form that a `Match` gives them."""
        pairs = zip(self.outputs, self.node.outputs[1:], strict=True)
        stacks = [jnp.broadcast_to(self.stacked(v, operands, known), out.shape) for v, out in pairs]
        return [last, *stacks] if stacks else last

    def relabelled(self, term: Term) -> Term:
        """`new` with the labels of `term`, which must be the same numbers."""
        new = Term.of(self.new, self._constants)
        if term.core.value is not new.core.value:
            raise Mismatch
        labels = dict(zip(new.core.layout, term.core.layout, strict=True)) | {(): ()}
        if not labels.keys() >= set(new.layout):
            raise Mismatch
        return term.with_(self.new, (labels[group] for group in new.layout))
