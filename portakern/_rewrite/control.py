"""Loops, branches and other calls, whose bodies are rewritten while they stay what they are."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from portakern._compat import scan_counts
from portakern._rewrite.graph import Node, Value, opened

Body = tuple[Any, list[Value]]  # a jaxpr, and the values of its arguments
Function = Callable[..., list[Any]]


@dataclasses.dataclass(frozen=True)
class Control:
    """`bodies` lists a node's jaxprs, and `call` makes the node again from a function for each."""

    bodies: Callable[[Node], list[Body]]
    call: Callable[[Node, Sequence[Function], list[Any]], Sequence[Any]]


def _body(jaxpr: Any, operands: Sequence[Value], same: int) -> Body:
    """The first `same` arguments are the operands. The rest are slices, shards or carried."""
    pairs = enumerate(zip(opened(jaxpr).invars, operands, strict=True))
    return jaxpr, [
        Value(variable.aval, role=operand.role, outside=operand if index < same else None)
        for index, (variable, operand) in pairs
    ]


def _whole_body(node: Node) -> list[Body]:
    return [_body(node.params["jaxpr"], node.inputs, len(node.inputs))]


def _scan(node: Node, functions: Sequence[Function], operands: list[Any]) -> list[Any]:
    fixed, carried = scan_counts(node.params)

    def step(carry: list[Any], slices: list[Any]) -> Any:
        results = functions[0](*operands[:fixed], *carry, *slices)
        return results[:carried], results[carried:]

    options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(
        step, operands[fixed : fixed + carried], operands[fixed + carried :], **options
    )
    return [*carry, *stacked]


def _while_bodies(node: Node) -> list[Body]:
    # Under vmap each example has its own condition, which `while_loop` cannot be given.
    if node.params["cond_jaxpr"].out_avals[0].shape:
        return []
    operands, fixed = node.inputs[node.params["cond_nconsts"] :], node.params["body_nconsts"]
    return [_body(node.params["body_jaxpr"], operands, fixed)]


def _while(node: Node, functions: Sequence[Function], operands: list[Any]) -> list[Any]:
    first = node.params["cond_nconsts"]
    last = first + node.params["body_nconsts"]
    condition = node.params["cond_jaxpr"]
    return jax.lax.while_loop(
        lambda carry: jax.core.eval_jaxpr(
            condition.jaxpr, condition.consts, *operands[:first], *carry
        )[0],
        lambda carry: functions[0](*operands[first:last], *carry),
        operands[last:],
    )


def _branches(node: Node) -> list[Body]:
    # A choice by platform may hold branches that lower nowhere else.
    if node.params.get("branches_platforms") is not None:
        return []
    return [_body(b, node.inputs[1:], len(node.inputs) - 1) for b in node.params["branches"]]


def _checkpoint(node: Node, functions: Sequence[Function], operands: list[Any]) -> list[Any]:
    options = {name: node.params[name] for name in ("prevent_cse", "policy")}
    return jax.checkpoint(functions[0], **options)(*operands)


def _jit(node: Node, functions: Sequence[Function], operands: list[Any]) -> Sequence[Any]:
    shardings: dict[str, Any] = {
        name: tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in node.params[name])
        for name in ("in_shardings", "out_shardings")
    }
    return jax.jit(lambda *arrays: tuple(functions[0](*arrays)), **shardings)(*operands)


def _shard_map(node: Node, functions: Sequence[Function], operands: list[Any]) -> Sequence[Any]:
    options = {name: node.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return jax.shard_map(
        lambda *shards: tuple(functions[0](*shards)),
        axis_names=node.params["newly_manual_axes"],
        **options,
    )(*operands)


CONTROLS = {
    "scan": Control(
        lambda node: [_body(node.params["jaxpr"], node.inputs, scan_counts(node.params)[0])], _scan
    ),
    "while": Control(_while_bodies, _while),
    "cond": Control(
        _branches,
        lambda _, functions, operands: jax.lax.switch(operands[0], functions, *operands[1:]),
    ),
    "remat2": Control(_whole_body, _checkpoint),
    "jit": Control(_whole_body, _jit),
    "shard_map": Control(lambda node: [_body(node.params["jaxpr"], node.inputs, 0)], _shard_map),
}
