"""A call's bias and mods, as the operands and programs that `handlers_mods.h` reads."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu.program import Program, UnsupportedError, Value, lane_dtype
from portakern.extend import Mod

# The operands follow one another in this order.
NAMES = ("bias", "score_mod", "mask_mod", "dropout_mod")


def objection(options: Mapping[str, Any]) -> str | None:
    for name in NAMES[1:]:
        try:
            if (mod := options.get(name)) is not None:
                programs({name: mod}, [True] * len(mod.operands) if name == "score_mod" else None)
        except UnsupportedError as error:
            return f"it cannot run {error}, which {name} uses"
    return None


def operands(options: Mapping[str, Any]) -> list[jax.Array]:
    def in_lanes(array: jax.Array) -> jax.Array:
        if array.dtype == bool:
            return array if array.ndim == 4 else -array.astype(jnp.int32)
        return array.astype(lane_dtype(array.dtype))

    bias = [] if options.get("bias") is None else [options["bias"].astype(jnp.float32)]
    return bias + list(map(in_lanes, jax.tree.leaves([options.get(name) for name in NAMES[1:]])))


def programs(options: Mapping[str, Any], wanted: Sequence[bool] | None = None) -> dict[str, Any]:
    """In a backward pass, `wanted` flags which operands of the bias and score_mod get gradients."""
    bias, mods, first = options.get("bias"), {}, int(options.get("bias") is not None)
    for name in NAMES[1:]:
        if (mod := options.get(name)) is not None:
            mods[name] = _Placed(mod, first)
            first += len(mod.operands)
    score = mods.pop("score_mod", None)
    found = {name: _text(mod, has_bias=False) for name, mod in mods.items()}
    if score or bias is not None:
        found["score_mod"] = _text(score, has_bias=bias is not None)
    if wanted is not None and (score or any(wanted)):
        found["score_gradient"] = _gradient_text(score, wanted, has_bias=bias is not None)
    return found


@dataclasses.dataclass(frozen=True)
class _Placed:
    """A mod whose operands are the call's from number `first` on."""

    mod: Mod
    first: int

    def inputs(self, program: Program, score: Value) -> tuple[list[Value], list[list[Value]]]:
        """What its function takes, and the index, if any, of each read."""
        types = [each.aval for each in self.mod.function.jaxpr.invars[1:]]
        if any(each.shape for each in types):
            raise UnsupportedError("arithmetic on arrays")
        values, indices, takes = [score, *(program.constant(0, t.dtype) for t in types)], [], 0
        for number, read in enumerate(self.mod.reads, 1):
            index = []
            if read.kind == "take":
                takes += 1
                index = [self.mod.function.inlined(values, program.constant, program.apply)[takes]]
            indices.append(index)
            dtype = values[number].dtype
            values[number] = program.emit(read.kind, dtype, *index, numbers=self.operands_of(read))
        return values, indices

    def operands_of(self, read: Any) -> list[int]:
        own = (read.operand, *(self.mod.diagonal if read.kind == "diagonal" else ()))
        return [self.first + number for number in own]


def _biased(program: Program, *, has_bias: bool) -> Value:
    score = program.emit("input", jnp.float32, numbers=[0])
    bias = program.emit("element", jnp.float32, numbers=[0])
    return program.arithmetic("add", score, bias) if has_bias else score


def _text(placed: _Placed | None, *, has_bias: bool) -> str:
    program = Program()
    result = _biased(program, has_bias=has_bias)
    if placed:
        inputs, _ = placed.inputs(program, result)
        result = placed.mod.function.inlined(inputs, program.constant, program.apply)[0]
    return program.text(result)


def _gradient_text(placed: _Placed | None, wanted: Sequence[bool], *, has_bias: bool) -> str:
    program = Program()
    d_score = cotangent = program.emit("input", jnp.float32, numbers=[1])
    add = functools.partial(program.emit, outputs=0)
    if placed:
        inputs, indices = placed.inputs(program, _biased(program, has_bias=has_bias))
        zero = program.constant(0, np.float32)

        def seen(gradient: Value) -> Value:
            """A slope need not be finite at a key that is hidden."""
            if gradient == cotangent:
                return gradient
            return program.select(program.compare("eq", cotangent, zero), zero, gradient)

        pull_back = placed.mod.pull_back()
        found = pull_back.inlined([*inputs, cotangent], program.constant, program.apply)
        d_score, *d_reads = map(seen, found)
        for read, index, gradient in zip(placed.mod.reads, indices, d_reads, strict=True):
            if wanted[(numbers := placed.operands_of(read))[0]]:
                add(f"add_to_{read.kind}", bool, *index, gradient, numbers=numbers)
    if has_bias and wanted[0]:
        add("add_to_element", bool, d_score, numbers=[0])
    return program.text(d_score)
