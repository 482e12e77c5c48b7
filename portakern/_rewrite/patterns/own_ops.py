"""Gives a `compute_format` to the ops that the code calls itself."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from portakern._dispatch import dispatch, registry
from portakern._dispatch.primitives import call_p
from portakern._dispatch.rules.computation import Computation
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.mapped import Mapped
from portakern._ops.compute_formats import ATTENTION, Choice, Product, attend_in
from portakern._ops.gated_mlp import gated_mlp
from portakern._ops.matmul import matmul, matmul_transposed
from portakern._ops.ragged_dot import ragged_dot
from portakern._rewrite import formats
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Role
from portakern._rewrite.match import Leave, Match, Operands, Pattern
from portakern._rewrite.terms import Term

# Each op's weights.
_WEIGHTS = {
    "matmul": ("w",),
    "gated_mlp": ("gate", "up", "down"),
    "ragged_dot": ("rhs",),
    "linear_cross_entropy": ("w",),
    ATTENTION: (),
}


def _find(term: Term) -> Match:
    node = term.node
    call, types = node.params["computation"], [value.aval for value in node.inputs]
    while isinstance(call, Mapped):
        types = list(call._example(types))
        call = call.of
    if not isinstance(call, Forward) or call.op.name not in _WEIGHTS or call.with_residual:
        raise Mismatch
    values, weights = call.arguments(node.inputs), _WEIGHTS[call.op.name]
    is_quantized = bool(weights) and all(values[n].role == Role.QUANTIZED for n in weights)
    if (given := values.get("compute_format")) and not is_quantized:
        # The graph has opened the call, and lost the derivative that keeps its input narrow.
        choice = Choice(given, f"in {given}, as the code asks")
    elif asked := formats.asked.get():
        product = _product(call.op.name, call.arguments(types))
        changes: dict[str, Any] = {"is_quantized": is_quantized, "precision": call.precision}
        choice = dataclasses.replace(product, **changes).choose(asked)
    else:
        raise Mismatch
    if choice.format is None:
        reason = Leave(f"it stays {choice.remark}")
        reason.op = call.op.name
        raise reason

    def compute(operands: Operands) -> Any:
        arrays = (operands[value] for value in node.inputs)
        results = _run(node.params["computation"], choice.format, *arrays)
        return results if results[1:] else results[0]

    return Match(term.value, node.inputs, compute, choice.remark, op=call.op.name)


def _product(op: str, given: dict[str, Any]) -> Product:
    if op == ATTENTION:
        return Product.of_attention(given["query"], given["key"])
    x, weights = given["lhs" if op == "ragged_dot" else "x"], map(given.get, _WEIGHTS[op])
    return Product.of("matmul" if op == "gated_mlp" else op, x, *weights)


def _run(call: Computation, format: str | None, *arrays: jax.Array) -> Sequence[jax.Array]:
    if isinstance(call, Mapped):
        mapped = tuple(0 if flag else None for flag in call.mapped)
        return jax.vmap(functools.partial(_run, call.of, format), mapped)(*arrays)
    assert isinstance(call, Forward)
    with jax.default_matmul_precision(call.precision), registry.preference(call.preferred):
        if call.op.name == ATTENTION:
            return _attend(call, format, call.tree.unflatten(arrays))
        given = call.op.localise(**call.arguments(arrays)) | {"compute_format": format}
        if call.op.name == "linear_cross_entropy":
            return dispatch(call.op, call.required, **given)
        functions: dict[str, Callable[..., jax.Array]] = {
            "matmul": matmul_transposed if given.pop("transposed", False) else matmul,
            "gated_mlp": gated_mlp,
            "ragged_dot": ragged_dot,
        }
        return [functions[call.op.name](**given, implementation=call.required)]


def _attend(call: Forward, format: str | None, arrays: dict[str, Any]) -> Sequence[jax.Array]:
    def attend(*narrow: jax.Array) -> Sequence[jax.Array]:
        changed = arrays | dict(zip(call.op.arrays, narrow, strict=True))
        return call_p.bind(*jax.tree.leaves(changed), computation=call)

    return attend_in(format, attend, [arrays[name] for name in call.op.arrays])


OWN_OP = Pattern("matmul", (call_p.name,), _find)
