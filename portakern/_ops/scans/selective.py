"""`selective_scan`: Mamba's state space model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._dispatch.sizes import BlockSize
from portakern._ops import arguments as check
from portakern._ops.chunks import in_chunks
from portakern._ops.define import op
from portakern._ops.scans import linear

_CHUNK = BlockSize(cpu=16, accelerator=64)


def selective_scan(
    x: Any,
    step: Any,
    a: Any,
    b: Any,
    c: Any,
    *,
    state: Any = None,
    lengths: Any = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Mamba's recurrence. Each channel has a state `h` of N values, and each token in turn does:

        h = exp(step * a) * h + step * x * b
        y = h @ c

    Neither it nor its gradient stores a state for each token.

    >>> x, b = jnp.ones((1, 3, 1)), jnp.ones((1, 3, 2))
    >>> y, state = pk.selective_scan(x, x / 2, jnp.zeros((1, 2)), b, b)
    >>> y.ravel().tolist(), state.tolist()
    ([1.0, 2.0, 3.0], [[[1.5, 1.5]]])

    Args:
      x: floats [B, T, D].
      step: floats [B, T, D]: Mamba's delta, after its softplus.
      a: finite floats [D, N]. Models keep them negative.
      b: floats [B, T, N].
      c: floats [B, T, N].
      state: floats [B, D, N], such as an earlier call returned. None is zeros.
      lengths: integers [B]. Later tokens give zeros and leave the state alone, whatever they hold.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      `y` in the shape and dtype of `x`, and the last state in float32 or wider.
    """
    floats = {"x": x, "step": step, "a": a, "b": b, "c": c}
    if state is not None:
        floats["state"] = state
    return _checked(
        {name: check.as_array(name, array) for name, array in floats.items()},
        None if lengths is None else check.as_indices("lengths", lengths),
        check.as_name("implementation", implementation),
    )


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _checked(
    floats: dict[str, Any], lengths: Any, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    for name, array in floats.items():
        check.check_float(name, array)
    x, a = floats["x"].shape, floats["a"].shape
    got = f"x {x} and a {a}, laid out as (batch, length, channels) and (channels, state_size)"
    if len(x) != 3 or len(a) != 2 or x[2] != a[0]:
        raise ValueError(f"x and a must have 3 and 2 dimensions, and the same channels. Got {got}.")
    shapes = {"step": x, "b": (*x[:2], a[1]), "c": (*x[:2], a[1]), "state": (x[0], *a)}
    check.check_shapes(floats | {"lengths": lengths}, shapes | {"lengths": x[:1]}, got)
    lengths = check.clipped_lengths(lengths, x[1])
    y, state = dispatch(SELECTIVE_SCAN, implementation, **floats, lengths=lengths)
    return y, state


def _portable(
    x: jax.Array,
    step: jax.Array,
    a: jax.Array,
    b: jax.Array,
    c: jax.Array,
    *,
    state: Any = None,
    lengths: Any = None,
) -> tuple[jax.Array, jax.Array]:
    wide = check.accumulator(x)
    state = jnp.zeros((x.shape[0], *a.shape), wide) if state is None else state.astype(wide)

    def within(array: jax.Array) -> jax.Array:
        """A token of zeros changes nothing. A select keeps NaN out of the gradient too."""
        if lengths is None:
            return array
        kept = jnp.arange(x.shape[1], dtype=jnp.int32) < lengths[:, None]
        return jnp.where(kept[..., None], array, 0)

    # The channels go last, to fill the vectors. The gradient keeps one state a chunk.
    rates = a.T.astype(wide)

    @jax.checkpoint
    def advance(state: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        inputs, steps = (array.astype(wide)[:, :, None] for array in chunk[:2])
        writes, reads = (array.astype(wide)[..., None] for array in chunk[2:])
        every, state = linear.portable(jnp.exp(steps * rates), steps * inputs * writes, state=state)
        return state, (every * reads).sum(2).astype(x.dtype)

    arrays = [within(array) for array in (x, step, b, c)]
    state, y = in_chunks(advance, state.swapaxes(1, 2), arrays, [0] * 4, _CHUNK())
    return within(y), state.swapaxes(1, 2)


def _result_types(x: Any, a: Any, **_: Any) -> tuple[Any, Any]:
    state = jax.ShapeDtypeStruct((x.shape[0], *a.shape), check.accumulator(x))
    return jax.ShapeDtypeStruct(x.shape, x.dtype), state


def _axes(**_: Any) -> Any:
    rows, shared, state = (BATCH, None, "channels"), (BATCH, None, None), (BATCH, "channels", None)
    arrays = {"x": rows, "step": rows, "a": state[1:], "b": shared, "c": shared}
    return arrays | {"state": state, "lengths": (BATCH,)}, [rows, state]


SELECTIVE_SCAN = op(
    _portable,
    name="selective_scan",
    axes=_axes,
    cases=f"{__package__}.cases:CASES",
    probes=f"{__package__}.probes:probes",
    interface=selective_scan,
    work=lambda x, a, **_: 4 * x.size * a.shape[1],
    stand_in=lambda x, **_: {"step": abs, "a": lambda a: -abs(a), "lengths": x.shape[1]},
    kind=lambda call: {"rows": call.arrays[0].shape[1]},
    result_types=_result_types,
    differentiable_options=("state",),
)
