"""Proves that padding a batch leaves a function's real rows as they were.

The function is traced at two batch sizes, and the two jaxprs are walked in step. An axis whose
length differs between them holds the batch, and a constant that differs is made from its size.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from portakern._compat import scan_counts
from portakern._dispatch.leaves import is_inexact
from portakern._precompile.mixing import ROWS_APART, keeps_apart

# The parameter that holds each one's body.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_SAME_VALUES = ("broadcast_in_dim", "convert_element_type", "reshape")


class Pair(NamedTuple):
    """Something at the padded size, and its twin at the other."""

    own: Any
    twin: Any

    def get(self, name: str) -> "Pair":
        return Pair(getattr(self.own, name), getattr(self.twin, name))

    def param(self, name: str) -> "Pair":
        return Pair(self.own.params.get(name), self.twin.params.get(name))

    def each(self) -> list["Pair"]:
        return list(map(Pair, *self))


@dataclasses.dataclass(frozen=True)
class Rows:
    """What is known of a value.

    Attributes:
      fault: why its real rows may depend on the padding.
      run: how many consecutive entries of its batch axis belong to one row. None if it has no such
        axis, or is the same all along it.
      is_number: whether each entry is its row's number, as in `jnp.arange(batch)`.
      numbered: the columns of which that is true.
      is_false: whether it is False throughout, as the test for a negative row number is.
    """

    fault: str | None = None
    run: int | None = None
    is_number: bool = False
    numbered: frozenset[int] = frozenset()
    is_false: bool = False


_SIZED = Rows("it is computed from the batch size")
_UNLIKE = Rows("the function takes other steps at another batch size")
_NUMBERS = Rows(run=1, is_number=True, numbered=frozenset([0]))


def results(jaxprs: Pair, sizes: Pair, leaf_is_batched: Sequence[bool]) -> list[Rows]:
    return _walk(jaxprs, sizes, [Rows(run=1 if batched else None) for batched in leaf_is_batched])


def _walk(closed: Pair, sizes: Pair, operands: Sequence[Rows]) -> list[Rows]:
    jaxprs = Pair(*(getattr(each, "jaxpr", each) for each in closed))
    steps = ([e.primitive for e in jaxpr.eqns] + [len(jaxpr.constvars)] for jaxpr in jaxprs)
    if next(steps) != next(steps):
        return [_UNLIKE] * len(jaxprs.own.outvars)
    known = dict(zip(jaxprs.own.invars, operands, strict=True))
    constants = Pair(*(getattr(each, "consts", ()) for each in closed)).each()
    known |= zip(jaxprs.own.constvars, (_constant(c, sizes) for c in constants), strict=True)

    def read(variables: Pair) -> list[Rows]:
        return [
            _constant(each.get("val"), sizes) if hasattr(each.own, "val") else known[each.own]
            for each in variables.each()
        ]

    for equations in jaxprs.get("eqns").each():
        step = _vouched if ROWS_APART in str(equations.own.source_info.name_stack) else _step
        found = step(equations, sizes, read(equations.get("invars")))
        known |= zip(equations.own.outvars, found, strict=True)
    return read(jaxprs.get("outvars"))


def _constant(values: Pair, sizes: Pair) -> Rows:
    if values.own is values.twin:
        return Rows()
    if jax.dtypes.issubdtype(jax.typeof(values.own).dtype, jax.dtypes.prng_key):
        values = Pair(*map(jax.random.key_data, values))
    own, twin = map(np.asarray, values)
    shared = tuple(map(slice, map(min, own.shape, twin.shape)))
    if own.ndim != twin.ndim or own[shared].tobytes() != twin[shared].tobytes():
        return _SIZED
    if not (axes := batch_axes(Pair(own, twin))):
        return Rows()
    if np.array_equal(own.ravel(), np.arange(sizes.own)):
        return _NUMBERS
    rows = Rows(run=own.shape[axes[0]] // sizes.own, is_false=own.dtype == bool and not own.any())
    return _checked(rows, Pair(own, twin), sizes, _SIZED)


def batch_axes(arrays: Pair) -> list[int]:
    """The axes that follow the batch size. Equal lengths would prove nothing."""
    shapes = (getattr(each, "shape", ()) for each in arrays)
    return [axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]


def _checked(rows: Rows, arrays: Pair, sizes: Pair, otherwise: Rows) -> Rows:
    """`rows`, if the value has one batch axis and that holds whole rows."""
    if len(axes := batch_axes(arrays)) != 1 or rows.run == 0:
        return otherwise
    own, twin = (array.shape[axes[0]] for array in arrays)
    is_whole = own * sizes.twin == twin * sizes.own and own % (sizes.own * (rows.run or 1)) == 0
    return rows if is_whole else otherwise


def _vouched(equations: Pair, sizes: Pair, operands: list[Rows]) -> list[Rows]:
    """A step in `ROWS_APART`, whose own literals and counts may follow the batch."""
    pairs = zip(equations.own.invars, operands, strict=True)
    fault = next((r.fault for each, r in pairs if r.fault and not hasattr(each, "val")), None)
    reads_rows = any(map(batch_axes, _types(equations, "invars")))

    def result(output: Pair) -> Rows:
        if axes := batch_axes(output):
            return Rows(fault, output.own.shape[axes[0]] // sizes.own)
        if reads_rows and is_inexact(output.own):  # as a weight's gradient is
            return Rows("it is a sum over the rows of the batch")
        return Rows(fault)

    return list(map(result, _types(equations, "outvars")))


def _types(equations: Pair, side: str) -> list[Pair]:
    return [each.get("aval") for each in equations.get(side).each()]


def _step(equations: Pair, sizes: Pair, operands: list[Rows]) -> list[Rows]:
    name, count = equations.own.primitive.name, len(equations.own.outvars)
    if name in _CALLS:
        return _walk(equations.param(_CALLS[name]), sizes, operands)
    if name in _CONTROL:
        return _CONTROL[name](equations, sizes, operands)
    if name == "select_n" and operands[0].is_false:  # Indexing wraps negative numbers round.
        return [operands[1]]
    if faulty := next((each for each in operands if each.fault), None):
        return [faulty] * count
    if len(set(equations.param("y"))) > 1:  # The exponent of `integer_pow`.
        return [_SIZED] * count

    inputs, outputs = _types(equations, "invars"), _types(equations, "outvars")
    batched = {i: axes[0] for i, each in enumerate(inputs) if (axes := batch_axes(each))}
    if not batched:
        return [_made(equations, each, sizes) if batch_axes(each) else Rows() for each in outputs]
    label = getattr(getattr(equations.own.params.get("computation"), "op", None), "name", name)
    mixed = Rows(f"`{label}` may combine the rows of the batch")
    numbered = operands[1].numbered if len(operands) > 1 else frozenset()
    runs = {each.run for each in operands} - {None}
    if len(runs) > 1 or not all(
        keeps_apart(equation, i, axis, numbered)
        for equation in equations
        for i, axis in batched.items()
    ):
        return [mixed] * count
    rows = Rows(run=next(iter(runs), None))
    if name == "reshape" and rows.run and (after := batch_axes(outputs[0])):
        stride = rows.run * math.prod(inputs[0].own.shape[batched[0] + 1 :])
        run, rest = divmod(stride, math.prod(outputs[0].own.shape[after[0] + 1 :]) or 1)
        if rest or equations.own.params["dimensions"]:
            return [mixed]
        rows = Rows(run=run)
    rows = _with_numbers(rows, equations.own, operands)
    return [_checked(rows, each, sizes, mixed) for each in outputs]


def _made(equations: Pair, output: Pair, sizes: Pair) -> Rows:
    """A value that has a batch axis, though none of its operands has."""
    name, params, shape = equations.own.primitive.name, equations.own.params, output.own.shape
    axis = batch_axes(output)[0]
    rows = Rows(run=shape[axis] // sizes.own)
    if name == "iota" and params["dimension"] == axis:
        rows = _NUMBERS if rows.run == 1 else rows
    elif name in ("iota", "broadcast_in_dim", "empty"):
        rows = Rows()
    elif name in ("random_bits", "random_split"):
        # Only Threefry's bits follow from the key and the flat index alone.
        is_threefry = str(equations.own.invars[0].aval.dtype) == "key<fry>"
        counts = is_threefry and jax.threefry_partitionable.value
        if not counts or math.prod(shape[equations.own.invars[0].aval.ndim : axis]) != 1:
            return Rows("its random numbers change with the batch size")
    elif name != "tile":
        return _SIZED
    return _checked(rows, output, sizes, _SIZED)


def _with_numbers(rows: Rows, equation: Any, operands: Sequence[Rows]) -> Rows:
    """Follows the row numbers in `x[jnp.arange(batch), columns]` as far as the gather."""
    name, output = equation.primitive.name, equation.outvars[0].aval
    if name in _SAME_VALUES and operands[0].is_number and rows.run == 1:
        return _NUMBERS if output.dtype.itemsize >= 4 else rows
    if (
        name == "lt"
        and operands[0].is_number
        and np.all(getattr(equation.invars[1], "val", 1) == 0)
    ):
        return dataclasses.replace(rows, is_false=True)
    if name == "concatenate" and output.shape[equation.params["dimension"] :] == (len(operands),):
        columns = frozenset(i for i, each in enumerate(operands) if each.is_number)
        return dataclasses.replace(rows, numbered=columns)
    return rows


def _either(*choices: Rows) -> Rows:
    """What holds of a value that is any one of these."""
    runs = {each.run for each in choices} - {None}
    fault = next((each.fault for each in choices if each.fault), None)
    if fault or len(runs) > 1:
        return Rows(fault or "a loop or a branch moves the rows of the batch")
    return Rows(run=next(iter(runs), None))


def _settled(
    bodies: Pair, sizes: Pair, fixed: list[Rows], carry: list[Rows], slices: list[Rows]
) -> list[Rows]:
    """A loop's results, after any number of steps."""
    while True:
        found = _walk(bodies, sizes, [*fixed, *carry, *slices])
        before, carry = carry, list(map(_either, carry, found))
        if carry == before:
            return carry + found[len(carry) :]


def _scan(equations: Pair, sizes: Pair, operands: list[Rows]) -> list[Rows]:
    fixed, carried = scan_counts(equations.own.params)
    constants, carry = operands[:fixed], operands[fixed : fixed + carried]
    slices, bodies = list(map(_either, operands[fixed + carried :])), equations.param("jaxpr")
    if len(set(lengths := equations.param("length"))) == 1:
        return _settled(bodies, sizes, constants, carry, slices)
    # Each step takes one row, as in `jax.lax.map`.
    mixed = Rows("a loop carries a value from one row of the batch to the next")
    if lengths != sizes:
        return [mixed] * len(equations.own.outvars)
    found = _walk(bodies, sizes, [*constants, *[mixed] * carried, *(Rows(s.fault) for s in slices)])
    return [mixed] * carried + [
        rows if rows.fault else _checked(Rows(run=1), output, sizes, mixed)
        for rows, output in zip(found, _types(equations, "outvars"), strict=True)
    ][carried:]


def _while(equations: Pair, sizes: Pair, operands: list[Rows]) -> list[Rows]:
    first = equations.own.params["cond_nconsts"]
    last = first + equations.own.params["body_nconsts"]
    carry = _settled(
        equations.param("body_jaxpr"), sizes, operands[first:last], operands[last:], []
    )
    (goes_on,) = _walk(equations.param("cond_jaxpr"), sizes, operands[:first] + carry)
    return [_either(rows, goes_on if goes_on.fault else rows) for rows in carry]


def _cond(equations: Pair, sizes: Pair, operands: list[Rows]) -> list[Rows]:
    branches = [_walk(each, sizes, operands[1:]) for each in equations.param("branches").each()]
    return [_either(operands[0], *choices) for choices in zip(*branches, strict=True)]


def _shard_map(equations: Pair, sizes: Pair, operands: list[Rows]) -> list[Rows]:
    """A shard's body sees a smaller batch."""
    bodies, shards = equations.param("jaxpr"), set()
    pairs = zip(equations.get("invars").each(), bodies.own.invars, operands, strict=True)
    for whole, part, rows in pairs:
        for axis in batch_axes(whole.get("aval")):
            length = whole.own.aval.shape[axis]
            is_in_order = rows.run is None or rows.run * sizes.own == length
            shards.add(length // part.aval.shape[axis] if is_in_order else 0)
    count = shards.pop() if shards else 1
    if shards or not count or any(size % count for size in sizes):
        return [Rows("`shard_map` may combine the rows of the batch")] * len(equations.own.outvars)
    return _walk(bodies, Pair(*(size // count for size in sizes)), list(map(_either, operands)))


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
