"""`linear_scan`: the recurrence of RG-LRU, minGRU and other gated linear RNNs."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._dispatch.sizes import BlockSize
from portakern._ops import arguments as check
from portakern._ops.chunks import in_chunks
from portakern._ops.define import op

# A chunk is an associative scan, which fills an accelerator but is three times the work.
_CHUNK = BlockSize(cpu=1, accelerator=4096)


def linear_scan(
    decay: Any,
    x: Any,
    *,
    state: Any = None,
    reverse: bool = False,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`h = decay * h + x` for each token in turn, along axis 1.

    >>> every, last = pk.linear_scan(0.5, jnp.full((1, 3), 8.0))
    >>> every.tolist(), last.tolist()
    ([[8.0, 12.0, 14.0]], [14.0])

    Args:
      decay: floats that broadcast to the shape of `x`.
      x: floats [B, T, ...].
      state: floats [B, ...], the `h` before the first token. None is zeros.
      reverse: whether to go from the last token to the first.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      Every `h` in the shape and dtype of `x`, and the last one [B, ...] in float32 or wider.
    """
    return _checked(
        check.as_array("decay", decay),
        check.as_array("x", x),
        check.as_optional_array("state", state),
        check.as_flag("reverse", reverse),
        check.as_name("implementation", implementation),
    )


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _checked(
    decay: Any, x: Any, state: Any, reverse: bool, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    check.check_float("decay", decay)
    check.check_float("x", x)
    got = f"x {x.shape}, laid out as (batch, length, ...)"
    if x.ndim < 2:
        raise ValueError(f"x must have at least 2 dimensions. Got {got}.")
    sizes = zip(decay.shape[::-1], x.shape[::-1], strict=False)
    if decay.ndim > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"decay must broadcast to {got}; got {decay.shape}.")
    if state is not None:
        check.check_float("state", state)
        if state.shape != (shape := _state_shape(x)):
            raise ValueError(f"state must have shape {shape} for {got}; got {state.shape}.")
    decay = jnp.broadcast_to(decay, x.shape)
    every, last = dispatch(
        LINEAR_SCAN, implementation, decay=decay, x=x, state=state, reverse=reverse
    )
    return every, last


def _state_shape(x: Any) -> tuple[int, ...]:
    return (x.shape[0], *x.shape[2:])


def portable(
    decay: jax.Array, x: jax.Array, *, state: Any = None, reverse: bool = False
) -> tuple[jax.Array, jax.Array]:
    wide = check.accumulator(x)
    state = jnp.zeros(_state_shape(x), wide) if state is None else state.astype(wide)

    def join(first: Any, second: Any) -> list[jax.Array]:
        return [first[0] * second[0], second[0] * first[1] + second[1]]

    def advance(state: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        decays, inputs = (array.astype(wide) for array in chunk)
        first = decays[:, :1] * state[:, None] + inputs[:, :1]
        inputs = jnp.concatenate([first, inputs[:, 1:]], 1)
        _, every = jax.lax.associative_scan(join, [decays, inputs], axis=1)
        return every[:, -1], every.astype(x.dtype)

    def ordered(array: jax.Array) -> jax.Array:
        return jnp.flip(array, 1) if reverse else array

    last, every = in_chunks(advance, state, [ordered(decay), ordered(x)], (1, 0), _CHUNK())
    return ordered(every), last


def _backward(
    cotangents: Any,
    saved: Any,
    names: Collection[str],
    decay: jax.Array,
    x: jax.Array,
    state: Any,
    reverse: bool,
) -> dict[str, jax.Array]:
    """The cotangent of `h` follows the same recurrence the other way, with the next decay."""
    wide = check.accumulator(x)

    def shifted(array: jax.Array, edge: jax.Array, later: bool) -> tuple[jax.Array, jax.Array]:
        """Moves the tokens one place, with `edge` coming in. It also gives the one that left."""
        parts = [edge[:, None].astype(wide), array.astype(wide)]
        whole = jnp.concatenate(parts if later else parts[::-1], 1)
        return (whole[:, :-1], whole[:, -1]) if later else (whole[:, 1:], whole[:, 0])

    d_every, d_last = cotangents
    next_decay, first_decay = shifted(decay, jnp.ones_like(d_last), reverse)
    d_h, d_first = portable(next_decay, d_every.astype(wide), state=d_last, reverse=not reverse)
    before, _ = shifted(saved[0], jnp.zeros_like(d_last) if state is None else state, not reverse)
    gradients = {"decay": (d_h * before).astype(decay.dtype), "x": d_h.astype(x.dtype)}
    if state is not None:
        gradients["state"] = (first_decay * d_first).astype(state.dtype)
    return gradients


def _result_types(x: Any, **_: Any) -> tuple[Any, Any]:
    last = jax.ShapeDtypeStruct(_state_shape(x), check.accumulator(x))
    return jax.ShapeDtypeStruct(x.shape, x.dtype), last


def _axes(x: Any, **_: Any) -> Any:
    channels = tuple(f"channels{i}" for i in range(x.ndim - 2))
    every, last = (BATCH, None, *channels), (BATCH, *channels)
    return {"x": every, "decay": every, "state": last}, [every, last]


LINEAR_SCAN = op(
    portable,
    name="linear_scan",
    axes=_axes,
    cases=f"{__package__}.cases:CASES",
    probes=f"{__package__}.probes:probes",
    interface=linear_scan,
    kind=lambda call: {"rows": call.arrays[1].shape[1]},
    result_types=_result_types,
    backward=_backward,
    differentiable_options=("state",),
)
