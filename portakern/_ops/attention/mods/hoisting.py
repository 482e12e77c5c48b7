"""Splits a function of each logit into arrays that XLA computes once, and what a kernel must run.

Whatever does not need both the query and the key, or needs only their distance, is computed ahead
in plain JAX. It takes memory linear in the length, and JAX carries its gradient on to the arrays
that the function captured. What is left sees only operands, which shard as a bias does.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.op import Axes
from portakern._ops.attention.mods import graph
from portakern._ops.attention.mods.function import Function, bind, compute
from portakern._ops.attention.mods.graph import BATCH, HEAD, KEY, QUERY, SCORE, Node
from portakern._ops.attention.mods.mod import Mod, Read, over_logits


@dataclasses.dataclass(frozen=True)
class Positions:
    """Where a call's logits lie. The arrays are int32, and broadcast to [B, N, T, S].

    Attributes:
      queries: each query's position, or None if it is its index.
      origin: a query's position, for each sequence.
      distances: how many keys a table of distances holds. The first is `nearest`, and all of them
        are seen from `origin`.
    """

    shape: tuple[Any, ...]
    queries: jax.Array | None
    origin: jax.Array
    nearest: Any
    distances: Any

    def nodes(self) -> list[Node]:
        """The batch, the head, the query and the key."""
        found = []
        for axis in (BATCH, HEAD, QUERY, KEY):
            given = self.queries if axis == QUERY else None
            node = graph.leaf(counting(self.shape[axis], axis) if given is None else given)
            node.slope, node.counts = int(axis >= QUERY), axis if given is None else None
            found.append(node)
        return found


def counting(size: Any, axis: int) -> jax.Array:
    """0, 1, 2 and so on, along one of the logits' axes."""
    return jax.lax.broadcasted_iota(jnp.int32, [size if i == axis else 1 for i in range(4)], axis)


def axes_of(array: Any, names: Axes) -> Axes:
    """The names of those of an operand's first four axes that it does not broadcast along."""
    padded = (*names, *[None] * (array.ndim - len(names)))
    return tuple(None if size == 1 else n for n, size in zip(padded, array.shape, strict=True))


def hoisted(result: Node, score: Node, positions: Positions, indices: Sequence[Node]) -> Mod:
    """`indices` are the nodes of `positions`."""
    query, key = indices[QUERY], indices[KEY]
    reached = graph.ancestors([result], _is_hoisted)
    needed = {result} | {
        each
        for node in reached
        if node.step and not _is_hoisted(node)
        for each in node.step.inputs[node.step.name == graph.TAKE :]
    }
    ready = [n for n in reached if n in needed and _is_hoisted(n) and n.constant is None]
    takes = [n for n in reached if n.step and n.step.name == graph.TAKE and not _is_hoisted(n)]
    takes.sort(key=lambda node: _step(node).number)

    distant = {query: positions.origin, key: positions.nearest + counting(positions.distances, KEY)}
    operands: list[jax.Array] = []
    reads = []
    for node in (*ready, *takes):
        reads.append(Read("element", len(operands)))
        if node in takes:
            reads[-1] = Read("take", len(operands))
            operands.append(_array(_step(node).inputs[0], {}))
        elif node.step and _is_pairwise(node):
            reads[-1] = Read("diagonal", len(operands))
            operands.append(_array(node, distant)[:, :, :, None])
        else:
            operands.append(_array(node, {}))
    diagonal: tuple[int, ...] = ()
    if any(read.kind == "diagonal" for read in reads):
        diagonal = len(operands), len(operands) + 1
        rows = counting(positions.shape[QUERY], QUERY)
        rows = rows if positions.queries is None else positions.queries - positions.origin
        operands += [rows + positions.nearest, key.array]

    outputs = [result, *(_step(node).inputs[1] for node in takes)]
    function = _function_of([score, *ready, *takes], outputs)
    return Mod(tuple(operands), tuple(reads), function, diagonal)


def _step(node: Node) -> graph.Step:
    assert node.step is not None
    return node.step


def _is_pairwise(node: Node) -> bool:
    return {QUERY, KEY} <= node.varies


def _is_hoisted(node: Node) -> bool:
    if SCORE in node.varies:
        return False
    return node.step is None or not _is_pairwise(node) or (node.slope == 0 and not node.shape)


def _function_of(inputs: Sequence[Node], outputs: Sequence[Node]) -> Function:
    def function(*values: jax.Array) -> list[Any]:
        return graph.evaluate(outputs, dict(zip(inputs, values, strict=True)), bind)

    return Function.of(function, inputs)


def _array(node: Node, replaced: Mapping[Node, jax.Array]) -> jax.Array:
    """The node's value at each place along the axes that it varies on."""
    if node.step is None:
        return node.array
    leaves = [n for n in graph.ancestors([node], lambda _: False) if n.array is not None]

    def element(*values: jax.Array) -> jax.Array:
        return graph.evaluate([node], dict(zip(leaves, values, strict=True)), compute)[0]

    return over_logits(element, [_whole(replaced.get(each, each.array)) for each in leaves])


def _whole(array: jax.Array) -> jax.Array:
    """Under explicit sharding, `vmap` needs its arrays sharded alike. These are small."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return array
    return jax.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))
