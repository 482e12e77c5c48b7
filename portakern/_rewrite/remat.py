"""Fits the ops to `jax.checkpoint`, whose policies know nothing of them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.ad_checkpoint

from portakern._dispatch.primitives import times_one
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.control import CONTROLS
from portakern._rewrite.graph import Graph, Node, Role, Value, as_traced, bind, differentiated_as
from portakern._rewrite.match import Leave, Match, describe
from portakern._rewrite.readers.logits import is_product, paths
from portakern._rewrite.terms import Term

_PRODUCTS = ("conv_general_dilated", "dot_general", "ragged_dot_general")


def check_policy(match: Match, keeps_no_products: bool) -> None:
    """Leaves a pattern whose op would do away with a value that the code asks to be saved."""
    assert match.result.node is not None
    callers = match.result.node.callers
    policies = [p for c in callers if c.primitive.name == "remat2" and (p := c.params["policy"])]
    kinds = ("name",) if keeps_no_products else ("name", *_PRODUCTS)
    for node in _inner_nodes(match) if policies else ():
        types = [value.aval for value in node.inputs]
        for policy in policies if node.name in kinds else ():
            verdict = policy(node.equation.primitive, *types, **node.params)
            if verdict is not False and verdict is not jax.ad_checkpoint.Recompute:
                raise Leave(f"a checkpoint policy saves the result of {describe(node)}")


def _inner_nodes(match: Match) -> Iterator[Node]:
    assert match.result.node is not None
    waiting, seen = list(match.result.node.inputs), set(match.inputs)
    while waiting:
        if (value := waiting.pop()) not in seen and value.node is not None:
            seen.add(value)
            waiting += value.node.inputs
            yield value.node


def as_saveable(array: jax.Array, original: Value) -> jax.Array:
    """`array`, which a policy saves if it would save the product that it stands for.

    The policy may stand outside `pk.accelerate`, so only a derivative's equations can reach it.
    """
    node = original.node
    if node is None or node.name not in _PRODUCTS[:2]:
        return array
    is_batched = node.name != "dot_general" or bool(node.params["dimension_numbers"][1][0])
    return differentiated_as(lambda x: x, functools.partial(times_one, is_batched=is_batched))(
        array
    )


class Reopen(Mismatch):
    """Asks for the patterns to be tried again, with `jaxpr` in the place of `node`."""

    def __init__(self, node: Node, jaxpr: Any) -> None:
        self.node, self.jaxpr = node, jaxpr


def last_product_outside(result: Term) -> Mismatch:
    """What to raise so that a checkpoint ends before the product that gives `result`."""
    call = result.node
    (body,) = CONTROLS["remat2"].bodies(call)
    graph = Graph(*body, (call.equation, *call.callers))
    inside = Term.of(graph.results[call.outputs.index(result.value)], result.constants)
    product = next((start.node for start, _ in paths(inside, is_product)), None)
    if product not in graph.nodes or call.equation.effects:
        return Mismatch()
    after = {product}
    for node in graph.nodes:
        if any(value.node in after for value in node.inputs):
            after.add(node)
    # A weight is arranged there too, so that it is still seen to be one.
    tail = [n for n in graph.nodes if n in after or n.outputs[0].role != Role.COMPUTED]
    needed = [*graph.results, *(value for node in tail for value in node.inputs)]
    between = list(dict.fromkeys(v for v in needed if v.node is not None and v.node not in tail))

    def head(*arguments: Any) -> list[Any]:
        nodes = [node for node in graph.nodes if node not in after]
        return _evaluate(nodes, dict(zip(graph.arguments, arguments, strict=True)), between)

    def function(*arguments: Any) -> list[Any]:
        arrays = [*arguments, *CONTROLS["remat2"].call(call, [head], list(arguments))]
        known = dict(zip([*graph.arguments, *between], arrays, strict=True))
        return _evaluate(tail, known, graph.results)

    with as_traced(call):
        return Reopen(call, jax.make_jaxpr(function)(*(value.aval for value in call.inputs)))


def _evaluate(
    nodes: Sequence[Node], arrays: dict[Value, Any], wanted: Sequence[Value]
) -> list[Any]:
    def read(values: Sequence[Value]) -> list[Any]:
        return [arrays[value] if value.known is None else value.known for value in values]

    for node in nodes:
        with as_traced(node):
            arrays.update(zip(node.outputs, bind(node, read(node.inputs)), strict=True))
    return read(wanted)
