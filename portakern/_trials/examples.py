"""Turns calls that are given as plain arguments into cases and probes."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import Op
from portakern._dispatch.leaves import is_quantized, leading_dtype
from portakern._trials.case import FLOATS, Case, Draw, Maker, is_traced
from portakern._trials.probe import Probe
from portakern._trials.weights import Quantized

# Nothing is known of how often a function rounds, or of how it magnifies errors.
_ROUNDINGS = _CONDITION = 8
# For an op that gives no cases: each of its arrays gets floats of one shape.
_GUESSES = ((5, 48), (32, 32), (160, 128), (2, 16, 16), (2, 8, 8, 8), (64,))
_MOST_GUESSES = 3
_LEAST_TRAINED_ROWS = 129


def as_cases(op: Op, examples: Iterable[Any]) -> Iterator[Case]:
    """Each call in every dtype that the op takes, and the first with each setting changed."""
    calls = _calls(op, "cases", examples)
    for index, arguments in enumerate(calls):
        changed = tuple(name for name in op.options if _is_set(op, name, arguments))
        for case in _in_dtypes(op, f"case_{index}", arguments):
            yield from (case, dataclasses.replace(case, shows=changed))
    for name, value in op.options.items() if calls else ():
        if isinstance(value, int | float):
            for case in _in_dtypes(op, f"other_{name}", calls[0] | {name: _other(value)}):
                yield dataclasses.replace(case, shows=(name,))


def as_probes(op: Op, examples: Iterable[Any], dtype: str) -> Iterator[Probe]:
    for arguments in _calls(op, "probes", examples):
        for case in _in_dtypes(op, "probe", arguments):
            if case.dtype == dtype:
                yield _probe(op, case)


def case_of(op: str, name: str, function: Any, arguments: Mapping[str, Any], dtype: str) -> Case:
    """A case that is judged by the portable form. Arrays of `dtype` follow the case's own."""
    makers = {key: _maker(value, dtype) for key, value in arguments.items()}
    wrt = tuple(key for key, value in arguments.items() if _holds_floats(value))
    return Case(op, name, function, None, makers, wrt, _ROUNDINGS, _CONDITION, dtype=dtype)


def _calls(op: Op, argument: str, examples: Iterable[Any]) -> list[dict[str, Any]]:
    signature, calls = inspect.signature(op), []
    for index, example in enumerate(examples):
        try:
            if isinstance(example, tuple | list):
                example = signature.bind_partial(*example).arguments
            if not isinstance(example, Mapping):
                raise TypeError(f"got {type(example).__name__}.")
            _trace(op, example)
        except Exception as error:  # The op's function may raise anything.
            raise ValueError(
                f"{argument}[{index}] of {op.name} must be a call of it, as a tuple of its arrays "
                f"or a dict of arguments: {error}"
            ) from error
        calls.append(dict(example))
    if calls:
        return calls
    needed = [n for n in op.arrays if signature.parameters[n].default is inspect.Parameter.empty]
    types = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in _GUESSES)
    guesses = (dict.fromkeys(needed or op.arrays[:1], each) for each in types)
    return [guess for guess in guesses if _takes(op, guess)][:_MOST_GUESSES]


def _by_name(op: Op) -> Any:
    defaults = {name: each.default for name, each in inspect.signature(op).parameters.items()}

    def call(**arguments: Any) -> Any:
        arrays = [arguments.pop(name, defaults[name]) for name in op.arrays]
        if any(array is inspect.Parameter.empty for array in arrays):
            raise TypeError(f"it lacks one of {', '.join(op.arrays)}.")
        return op(*arrays, **arguments)

    return call


def _trace(op: Op, arguments: Mapping[str, Any]) -> None:
    traced = {name: value for name, value in arguments.items() if is_traced(value)}
    jax.eval_shape(lambda traced: _by_name(op)(**{**arguments, **traced}), traced)


def _takes(op: Op, arguments: Mapping[str, Any]) -> bool:
    try:
        _trace(op, arguments)
    except Exception:  # However it refuses, the call is not one of the op's.
        return False
    return True


def _in_dtypes(op: Op, name: str, arguments: dict[str, Any]) -> Iterator[Case]:
    own = leading_dtype([arguments.get(array) for array in op.arrays])
    case = case_of(op.name, name, _by_name(op), arguments, own or "float32")
    for each in case.in_dtypes(FLOATS if own else FLOATS[:1]):
        retype = functools.partial(_type_of, own=own, dtype=each.dtype)
        if _takes(op, jax.tree.map(retype, arguments, is_leaf=is_quantized)):
            yield each


def _type_of(leaf: Any, own: str | None, dtype: Any) -> Any:
    if is_quantized(leaf) or not is_traced(leaf):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, dtype if str(leaf.dtype) == own else leaf.dtype)


def _maker(value: Any, own: str) -> Maker:
    def made(draw: Draw, leaf: Any) -> Any:
        if is_quantized(leaf) and isinstance(leaf.codes, jax.ShapeDtypeStruct):
            return Quantized.like(leaf).maker(*leaf.shape)(draw)
        if is_quantized(leaf) or not is_traced(leaf):
            return leaf
        dtype = _type_of(leaf, own, draw.dtype).dtype
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            is_type = isinstance(leaf, jax.ShapeDtypeStruct)
            return jax.random.split(jax.random.key(0), leaf.shape) if is_type else leaf
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return np.asarray(leaf).astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            return np.asarray(draw.rng.standard_normal(leaf.shape)).astype(dtype)
        return np.asarray(draw.rng.integers(0, 2, leaf.shape)).astype(dtype)  # a safe index

    def make(draw: Draw) -> Any:
        return jax.tree.map(lambda leaf: made(draw, leaf), value, is_leaf=is_quantized)

    return make


def _holds_floats(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_quantized)
    return bool(leaves) and all(is_traced(leaf) and leading_dtype(leaf) for leaf in leaves)


def _is_set(op: Op, name: str, arguments: Mapping[str, Any]) -> bool:
    return name in arguments and (is_traced(arguments[name]) or arguments[name] != op.options[name])


def _other(value: float) -> float:
    """A value that is far enough from a setting's default to show, and likely to be allowed."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    return value / 2 if abs(value) >= 0.25 else 0.5


def _probe(op: Op, case: Case) -> Probe:
    made = case.draw().made
    names = [*case.wrt, *(n for n, value in made.items() if is_traced(value) and n not in case.wrt)]

    def function(*arrays: Any) -> list[jax.Array]:
        results = case.function(**made | dict(zip(names, arrays, strict=True)))
        # Each result gets a cotangent.
        return [r * 1.0 for r in jax.tree.leaves(results)]

    def constant(name: str) -> Any:
        return lambda key: jax.tree.map(jnp.asarray, made[name])

    first = jax.tree.leaves([made.get(name) for name in op.arrays], is_quantized)[0]
    trains = math.prod(np.shape(first)[:-1]) >= _LEAST_TRAINED_ROWS
    return Probe(op.name, function, tuple(map(constant, names)), len(case.wrt) * trains)
