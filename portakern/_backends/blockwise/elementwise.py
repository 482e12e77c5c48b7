"""Runs a jaxpr of scalars on whole blocks, in the operations that Mosaic has for vectors.

Every value is a boolean or has 32 bits. A bfloat16 one is held in float32 and rounded at each step.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

StandIns = Mapping[str, Callable[..., Any]]  # by the name of a primitive

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call"})
_COPIES = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze", "stage", "stop_gradient"})
_ANY = _COPIES | {"convert_element_type", "select_n", "eq", "ne", "lt", "le", "gt", "ge"}
_LOGIC = {"and", "or", "xor", "not"}
_NUMBERS = _ANY | {"add", "add_any", "sub", "mul", "neg", "square", "integer_pow"}
_BITS = _LOGIC | {"shift_left", "shift_right_logical", "bitcast_convert_type"}
_SIGNED = {"abs", "sign", "max", "min", "clamp", "div"}
_FLOATS = {
    *("floor", "ceil", "round", "is_finite", "sqrt", "rsqrt", "pow", "one_minus_square"),
    *("exp", "exp2", "log", "log1p", "tanh", "logistic", "sin", "cos"),
}
# By the dtype of the last input. Any other of up to 32 bits can only be compared or converted.
_PRIMITIVES = {
    "bool": _ANY | _LOGIC,
    "uint32": _NUMBERS | _BITS | {"threefry2x32"},
    "int32": _NUMBERS | _BITS | _SIGNED | {"rem", "shift_right_arithmetic"},
    "float32": _NUMBERS | _SIGNED | _FLOATS | {"bitcast_convert_type"},
    "bfloat16": _NUMBERS | _SIGNED | _FLOATS,
}
_ALL = frozenset[str]().union(*_PRIMITIVES.values())


def held_as(dtype: Any) -> np.dtype[Any]:
    """The dtype of 32 bits in which such values lie in memory."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.uint32 if dtype == jnp.uint32 else np.int32)


def lacking(jaxpr: Any, without: Collection[str] = ()) -> Iterator[str]:
    """Names whatever `evaluate` cannot run."""
    if jaxpr.constvars:
        yield "an array in a custom derivative"
    for dtype in (each.aval.dtype for each in jaxpr.invars):
        if not (dtype == jnp.bool_ or _is_real(dtype)) or dtype.itemsize > 4:
            yield str(dtype)
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        types = [each.aval for each in (*equation.invars, *equation.outvars)]
        if any(each.shape for each in types):
            yield f"{name} of vectors"
        elif name in _CALLS:
            yield from lacking(_body(equation), without)
        elif len(types) < 2 or name in without or name not in _ALL:
            yield name
        elif name not in _PRIMITIVES.get(str(types[-2].dtype), _ANY) or types[0].dtype.itemsize > 4:
            yield f"{name} of {types[-2].dtype}"
        elif str(types[-1].dtype) not in _PRIMITIVES and name not in _COPIES | {"select_n"}:
            yield f"{name} to {types[-1].dtype}"
        elif name == "select_n" and (len(types) != 4 or types[0].dtype != jnp.bool_):
            yield "select_n by an integer"
        elif option := next((n for n in ("accuracy", "out_dtype") if params.get(n)), None):
            yield f"{name} with {option}"


def evaluate(
    jaxpr: Any,
    blocks: Sequence[jax.Array],
    shape: tuple[int, ...],
    stand_ins: StandIns | None = None,
) -> list[jax.Array]:
    """The results, of `shape`. There is a block for each input, which broadcasts to that."""
    pairs = zip(blocks, jaxpr.invars, strict=True)
    inputs = [_loaded(block, each.aval.dtype, shape) for block, each in pairs]
    return _run(jaxpr, inputs, shape, stand_ins or {})


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)


def _body(equation: Any) -> Any:
    body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    return getattr(body, "jaxpr", body)


def _loaded(block: Any, dtype: Any, shape: tuple[int, ...]) -> jax.Array:
    """Booleans come as integers, because Mosaic can neither store nor broadcast a mask."""
    block = jnp.broadcast_to(block.astype(held_as(dtype)), shape)
    return block != 0 if dtype == jnp.bool_ else block


def _run(
    jaxpr: Any, inputs: Sequence[jax.Array], shape: tuple[int, ...], stand_ins: StandIns
) -> list[jax.Array]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> jax.Array:
        if not hasattr(atom, "val"):
            return values[atom]
        return _loaded(np.asarray(atom.val, atom.aval.dtype)[()], atom.aval.dtype, shape)

    for equation in jaxpr.eqns:
        given = list(map(read, equation.invars))
        own = functools.partial(equation.primitive.bind, **equation.params)
        bind = stand_ins.get(equation.primitive.name, own)
        if equation.primitive.name in _CALLS:
            results = _run(_body(equation), given, shape, stand_ins)
        elif equation.primitive.multiple_results:
            results = bind(*given)
        else:
            results = [_apply(equation, bind, *given)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _negated(mask: jax.Array) -> jax.Array:
    """Mosaic GPU cannot lower `~` of a mask."""
    return jnp.where(mask, jnp.int32(0), jnp.int32(1)) != 0


def _apply(equation: Any, bind: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if name in _COPIES:
        return inputs[0]
    if name == "not" and dtype == jnp.bool_:
        return _negated(inputs[0])
    if name == "ne":  # Mosaic's own is False for NaN.
        return _negated(inputs[0] == inputs[1])
    if name == "select_n" and dtype == jnp.bool_:
        return (_negated(inputs[0]) & inputs[1]) | (inputs[0] & inputs[2])
    if name == "convert_element_type" and dtype == jnp.bool_:  # Mosaic GPU's keeps the lowest bit.
        return inputs[0] if inputs[0].dtype == jnp.bool_ else _negated(inputs[0] == 0)
    result = inputs[0].astype(held_as(dtype)) if name == "convert_element_type" else bind(*inputs)
    return result.astype(dtype).astype(jnp.float32) if dtype == jnp.bfloat16 else result
