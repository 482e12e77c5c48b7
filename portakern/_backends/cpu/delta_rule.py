"""`gated_delta_rule` and its gradients on the CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library
from portakern.extend import Call, Kernel

_STATE = 5  # among the operands


def _operands(arrays: tuple[Any, ...], state: Any, lengths: Any) -> list[Any]:
    return [
        *arrays[:3],
        *(gate.astype(jnp.float32) for gate in arrays[3:]),
        np.zeros(0, np.float32) if state is None else state.astype(jnp.float32),
        np.zeros(0, np.int32) if lengths is None else lengths,
    ]


def _forward(*arrays: Any, state: Any, lengths: Any, scale: float) -> Any:
    query, _, value = arrays[:3]
    batch, _, heads, value_size = value.shape
    results = (
        jax.ShapeDtypeStruct(value.shape, query.dtype),
        jax.ShapeDtypeStruct((batch, heads, query.shape[3], value_size), jnp.float32),
    )
    operands, aliases = _operands(arrays, state, lengths), {} if state is None else {_STATE: 1}
    return library.call("delta_rule", results, *operands, aliases=aliases, scale=np.float32(scale))


def _backward(
    cotangents: Any, saved: Any, *arrays: Any, state: Any, lengths: Any, scale: float
) -> Any:
    operands = _operands(arrays, state, lengths)
    results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (*operands[:_STATE], cotangents[1])]
    gradients = library.call(
        "delta_rule_backward", results, *operands, *cotangents, scale=np.float32(scale)
    )
    pairs = zip(gradients, (*arrays, state), strict=True)
    return [None if array is None else gradient.astype(array.dtype) for gradient, array in pairs]


def _objection(call: Call) -> str | None:
    return library.objection(call, call.arrays[:3])


KERNEL = Kernel(
    "gated_delta_rule",
    name="native",
    forward=_forward,
    backward=_backward,
    options=("state", "lengths", "scale"),
    supports=_objection,
)
