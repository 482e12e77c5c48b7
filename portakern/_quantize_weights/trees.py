"""Takes the arrays out of any tree of weights or arguments, and traces a function of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from portakern._quant import QuantizedArray
from portakern._quantize_weights.pending import Pending
from portakern._rewrite.arguments import float_type, imported_nnx, is_array
from portakern._rewrite.graph import Graph
from portakern._rewrite.quantized.frame import graph_of


class Flat:
    """A tree's arrays with their dotted paths. A variable that NNX modules share appears once.

    Attributes:
      is_state: for each array, whether NNX marks it as a cache or a statistic.
    """

    def __init__(self, tree: Any) -> None:
        self._graph, state = None, []
        if (nnx := imported_nnx()) is not None:
            if _instances(tree, nnx.Pytree):
                self._graph, tree = nnx.split(tree)
            state = _instances(tree, nnx.Cache | nnx.BatchStat | nnx.Intermediate)
        items, self._structure = jax.tree.flatten_with_path(tree, is_leaf=_is_quantized)
        self._places = [i for i, (_, x) in enumerate(items) if is_array(x) or type(x) is Pending]
        self._others = dict(enumerate(leaf for _, leaf in items))
        self.arrays = [self._others.pop(index) for index in self._places]
        self.paths = [_dotted(items[index][0]) for index in self._places]
        held = set(map(id, jax.tree.leaves(state)))
        self.is_state = [id(array) in held for array in self.arrays]

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """A new tree, with these in the arrays' places."""
        leaves = self._others | dict(zip(self._places, arrays, strict=True))
        tree = jax.tree.unflatten(self._structure, [leaves[index] for index in range(len(leaves))])
        return tree if self._graph is None else imported_nnx().merge(self._graph, tree)

    @property
    def types(self) -> list[Any]:
        return [x.type if isinstance(x, Pending) else float_type(x) for x in self.arrays]

    @property
    def signature(self) -> Any:
        """Equal for two trees on which a function has the same trace."""
        types = list(map(jax.typeof, self.types))
        return self._graph, self._structure, self._others, types


@dataclasses.dataclass
class Program:
    """`fn(weights, *args)`, as graphs that take the weights' arrays and then the arguments'."""

    fn: Callable[..., Any]
    weights: Flat
    _traced: list[tuple[Any, Graph]] = dataclasses.field(default_factory=list)

    def graph(self, args: Flat) -> Graph:
        signature = args.signature
        for known, graph in self._traced:
            if known == signature:
                return graph

        def flat(weights: list[Any], arrays: list[Any]) -> list[Any]:
            given = (self.weights.rebuilt(weights), *args.rebuilt(arrays))
            returned = self.fn(*given)
            # What it writes into an NNX object counts as a result.
            return [*Flat(returned).arrays, *Flat(given).arrays]

        graph = graph_of(jax.make_jaxpr(flat)(self.weights.types, args.types))
        while graph.results:  # Nobody reads them, and a cache would grow with each layer.
            graph.results.pop().is_result = False
        self._traced.append((signature, graph))
        return graph


def _is_quantized(leaf: Any) -> bool:
    return isinstance(leaf, QuantizedArray)


def _instances(tree: Any, kind: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda item: isinstance(item, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _dotted(path: tuple[Any, ...]) -> str:
    """Flax boxes an array as its `.value`, which is no part of the weight's name."""
    is_boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    return jax.tree_util.keystr(path[:-1] if is_boxed else path, simple=True, separator=".")
