"""Evaluates a function of floats with quantized weights in their place."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from portakern._quant import QuantizedArray
from portakern._rewrite import axes
from portakern._rewrite.arguments import float_type
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.control import CONTROLS
from portakern._rewrite.graph import Graph, Node, Value, as_traced, bind
from portakern._rewrite.match import at_most
from portakern._rewrite.quantized import kernels, shards
from portakern._rewrite.quantized.frame import Frame, bodies, graph_of, has_weight, loop_parts
from portakern._rewrite.quantized.products import Product, needs_floats, spelled_out, weighted_op
from portakern._rewrite.quantized.tracked import Gather, Tracked, follow
from portakern._rewrite.report import Finding


@dataclasses.dataclass(frozen=True)
class WithQuantized:
    """Calls `function`, from flat arrays to others, with some of them quantized.

    Attributes:
      expanded: each node for which a weight had to be dequantized, with the weight's type.
    """

    function: Callable[..., Sequence[Any]]
    input_format: str | None
    expanded: list[tuple[Node, Any]] = dataclasses.field(default_factory=list)

    def __call__(self, *leaves: Any) -> list[Any]:
        if not any(isinstance(leaf, QuantizedArray) for leaf in leaves):
            return list(self.function(*leaves))
        graph = graph_of(jax.make_jaxpr(self.function)(*map(float_type, leaves)))
        tracked = list(map(track, leaves))
        given = {id(t): leaf for t, leaf in zip(tracked, leaves, strict=True)}
        # A weight that is returned as it came, as NNX's state is, stays quantized.
        return [
            given[id(result)] if _is_whole(result, value, given) else floats(result, value)
            for result, value in zip(self._run(graph, tracked), graph.results, strict=True)
        ]

    def findings(self, *leaves: Any) -> list[Finding]:
        """Where a call with these leaves would expand a weight."""
        if any(isinstance(leaf, QuantizedArray) for leaf in leaves):
            jax.eval_shape(lambda *leaves: self(*leaves), *leaves)
        advice = "which is not a product over its rows or a look-up; exclude it if that is slow"
        return [
            Finding(
                "dequantize",
                node.source,
                f"a quantized weight {list(aval.shape)} is expanded for `{node.name}`, {advice}",
            )
            for node, aval in self.expanded
        ]

    def _run(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        frame = Frame(graph, arguments)
        for node, operands in frame:
            with as_traced(node):
                apply = self._apply if has_weight(operands) else bind
                frame.set(node, apply(node, operands))
        return frame.results

    def _body(self, graph: Graph, *arguments: Any) -> list[Any]:
        return list(map(floats, self._run(graph, arguments), graph.results))

    def _apply(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        for way in (self._control, self._gather, follow, self._product, self._op):
            with contextlib.suppress(Mismatch):
                return way(node, operands)
        return bind(node, [self._expanded(node, operands, i) for i in range(len(operands))])

    def _expanded(self, node: Node, operands: list[Any], index: int) -> Any:
        if isinstance(operands[index], Tracked):
            self.expanded.append((node, node.inputs[index].aval))
        return floats(operands[index], node.inputs[index])

    def _control(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if not bodies(node):
            raise Mismatch
        functions = [functools.partial(self._body, body) for body in bodies(node)]
        expand = functools.partial(self._expanded, node, operands)
        if node.name == "shard_map":
            return shards.shard_map(node, functions[0], operands, expand)
        if node.name == "jit":  # Its shardings are those of the floats.
            return shards.constrained(functions[0](*operands), node.params["out_shardings"])
        whole, _, sliced = loop_parts(node)

        def entering(index: int, operand: Any) -> Any:
            if index in sliced and isinstance(operand, Tracked):
                with contextlib.suppress(Mismatch):
                    return operand.scanned()
            return operand if index in whole else expand(index)

        return CONTROLS[node.name].call(
            node, functions, [entering(*p) for p in enumerate(operands)]
        )

    def _gather(self, node: Node, operands: list[Any]) -> list[Any]:
        look_up = functools.partial(kernels.look_up, Gather.read(node))
        return [shards.typed_as(node.outputs[0], look_up, operands)]

    def _product(self, node: Node, operands: list[Any]) -> list[Any]:
        product = Product.read(node, operands)
        product.check_folding()
        if product.windows and self.input_format is None and _has_many_windows(product):
            return list(bind(node, list(map(floats, operands, node.inputs))))
        if all(isinstance(operand, Tracked) for operand in operands[:2]):
            operands = [self._expanded(node, operands, 0), *operands[1:]]
        multiply = functools.partial(kernels.multiply, node, self.input_format)
        return [shards.typed_as(node.outputs[0], multiply, operands)]

    def _op(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        computation = weighted_op(node)
        with contextlib.suppress(Mismatch):
            results = kernels.call_op(computation, self.input_format, operands)
            return list(map(shards.varying_as, node.outputs, results))
        if needs_floats(node) or any(value.aval.mat.varying for value in node.inputs):
            raise Mismatch
        return self._body(spelled_out(node), *operands)


def _has_many_windows(product: Product) -> bool:
    """Whether copying them out, for `matmul`, would take more memory than the weight's floats."""
    return not at_most(axes.size_of(axes.flat(*product.free)), axes.size_of(product.weight.columns))


def _is_whole(result: Any, value: Value, given: dict[int, Any]) -> bool:
    is_given = isinstance(result, Tracked) and id(result) in given
    return is_given and given[id(result)].dtype == value.dtype


def track(leaf: Any) -> Any:
    return Tracked.of(leaf._matrices, leaf._folding) if isinstance(leaf, QuantizedArray) else leaf


def floats(operand: Any, value: Value) -> Any:
    """The operand as the array that `value` describes."""
    if not isinstance(operand, Tracked):
        return operand
    return shards.typed_as(value, lambda w: w.arranged(w.matrices.dequantize()), operand)
