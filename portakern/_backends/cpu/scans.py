"""`linear_scan`, `selective_scan` and their gradients on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cpu import library
from portakern.extend import Call, Kernel

_FEW_CHANNELS = 7
# The backward kernel has about this many tasks, of at least this many channels.
_TASKS, _STRIP_CHANNELS = 32, 64


def _types(*arrays: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def _state(state: Any, *shape: int) -> jax.Array:
    return jnp.zeros(shape, jnp.float32) if state is None else state.astype(jnp.float32)


def _like(gradients: Sequence[jax.Array], arrays: Sequence[Any]) -> list[Any]:
    pairs = zip(gradients, arrays, strict=True)
    return [None if array is None else gradient.astype(array.dtype) for gradient, array in pairs]


def _linear(handler: str, rows: list[Any], states: list[Any], count: int, reverse: bool) -> Any:
    """Calls a handler with arrays like x, then ones like the state. It gives `count` and one."""
    (batch, tokens, *rest), dtype = rows[0].shape, jnp.result_type(*rows)
    channels = math.prod(rest)
    # The vectors run along the channels, so with few of those the sequences stand in.
    is_turned = isinstance(channels, int) and channels <= _FEW_CHANNELS
    shape = (1, tokens, batch * channels) if is_turned else (batch, tokens, channels)
    rows = [(x.swapaxes(0, 1) if is_turned else x).astype(dtype).reshape(shape) for x in rows]
    states = [_state(x, batch, *rest).reshape(shape[::2]) for x in states]
    types = _types(*rows[:count], states[0])
    *results, last = library.call(handler, types, *rows, *states, reverse=reverse)
    if is_turned:
        results = [x.reshape(tokens, batch, channels).swapaxes(0, 1) for x in results]
    return [*(x.reshape(batch, tokens, *rest) for x in results), last.reshape(batch, *rest)]


def _linear_forward(decay: jax.Array, x: jax.Array, *, state: Any, reverse: bool) -> Any:
    every, last = _linear("linear_scan", [decay, x], [state], 1, reverse)
    return every.astype(x.dtype), last


def _linear_backward(
    cotangents: Any, saved: Any, decay: jax.Array, x: jax.Array, *, state: Any, reverse: bool
) -> Any:
    rows, states = [decay, saved[0], cotangents[0]], [state, cotangents[1]]
    return _like(_linear("linear_scan_backward", rows, states, 2, reverse), (decay, x, state))


def _selective_operands(arrays: Sequence[jax.Array], state: Any, lengths: Any) -> list[jax.Array]:
    batch, tokens, _ = arrays[0].shape
    return [
        *arrays[:2],
        *(array.astype(jnp.float32) for array in arrays[2:]),
        _state(state, batch, *arrays[2].shape),
        jnp.full(batch, tokens, jnp.int32) if lengths is None else lengths,
    ]


def _selective_forward(*arrays: jax.Array, state: Any, lengths: Any) -> Any:
    operands = _selective_operands(arrays, state, lengths)
    types = _types(operands[0], operands[5])
    return library.call("selective_scan", types, *operands, aliases={5: 1})


def _selective_backward(
    cotangents: Any, saved: Any, *arrays: jax.Array, state: Any, lengths: Any
) -> Any:
    operands = _selective_operands(arrays, state, lengths)
    (batch, tokens, channels), size, states = arrays[0].shape, arrays[2].shape[1], operands[5]
    parts = 1
    if isinstance(batch * channels, int):
        parts = max(min(_TASKS // max(batch, 1), -(-channels // _STRIP_CHANNELS)), 1)
    partial = jax.ShapeDtypeStruct((batch, parts, tokens, size), jnp.float32)
    types = _types(*arrays[:2], states, partial, partial, states)
    d_x, d_step, d_a, d_b, d_c, d_state = library.call(
        "selective_scan_backward", types, *operands, *cotangents, parts=parts
    )
    return _like((d_x, d_step, d_a.sum(0), d_b.sum(1), d_c.sum(1), d_state), (*arrays, state))


def _objection(call: Call) -> str | None:
    return library.objection(call, call.arrays[:2])


KERNELS = (
    Kernel(
        "linear_scan",
        name="native",
        forward=_linear_forward,
        backward=_linear_backward,
        options=("state", "reverse"),
        supports=_objection,
    ),
    Kernel(
        "selective_scan",
        name="native",
        forward=_selective_forward,
        backward=_selective_backward,
        options=("state", "lengths"),
        supports=_objection,
    ),
)
