"""The gated delta rule: linear attention whose state fades, and is corrected by each token."""

import functools
import math
from typing import Any

import jax

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.delta_rule import portable

_LAYOUT = "laid out as (batch, length, heads, head_dim)"


def gated_delta_rule(
    query: Any,
    key: Any,
    value: Any,
    log_decay: Any,
    beta: Any,
    *,
    state: Any = None,
    lengths: Any = None,
    scale: float | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The recurrence of Gated DeltaNet. For each head, each token in turn does:

        state = exp(log_decay) * state
        state = state + outer(key, beta * (value - key @ state))
        out = scale * query @ state

    Queries and keys are used as they are given. Models normalise both to unit length first.

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> out, state = pk.gated_delta_rule(x, x, 8 * x, jnp.zeros((1, 2, 1)), beta)
    >>> out.ravel().tolist(), state.item()
    ([4.0, 6.0], 6.0)

    Args:
      query: floats [B, T, K, H].
      key: floats [B, T, K, H].
      value: floats [B, T, N, V]. K divides N, and each key head serves N / K heads in a row.
      log_decay: floats [B, T, N], at most 0. With -inf the state is forgotten.
      beta: floats [B, T, N]: how much of its value each token writes.
      state: floats [B, N, H, V], such as an earlier call returned. None is zeros.
      lengths: integers [B]. Later tokens give zeros and leave the state alone, whatever they hold.
      scale: multiplies the result. None is `1 / sqrt(H)`.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      The result [B, T, N, V] in the query's dtype, and the last state in float32 or wider.
    """
    floats = {"query": query, "key": key, "value": value, "log_decay": log_decay, "beta": beta}
    if state is not None:
        floats["state"] = state
    return _checked(
        {name: check.as_array(name, array) for name, array in floats.items()},
        None if lengths is None else check.as_indices("lengths", lengths),
        None if scale is None else check.as_number("scale", scale),
        check.as_name("implementation", implementation),
    )


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _checked(
    floats: dict[str, Any], lengths: Any, scale: float | None, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    for name, array in floats.items():
        check.check_float(name, array)
    _check_shapes(floats if lengths is None else floats | {"lengths": lengths})
    _, tokens, _, key_size = floats["key"].shape
    lengths = check.clipped_lengths(lengths, tokens)
    defaults = {"scale": 1 / math.sqrt(max(key_size, 1))}
    scale = defaults["scale"] if scale is None else scale
    out, state = dispatch(
        DELTA_RULE, implementation, defaults, **floats, lengths=lengths, scale=scale
    )
    return out, state


def _check_shapes(arrays: dict[str, Any]) -> None:
    key, value = arrays["key"].shape, arrays["value"].shape
    got = f"key {key} and value {value}, {_LAYOUT}"
    if len(key) != 4 or len(value) != 4 or key[:2] != value[:2]:
        raise ValueError(f"key and value must have 4 dimensions, the first two alike. Got {got}.")
    if not key[2] or not value[2] or value[2] % key[2]:
        raise ValueError(
            f"key has {key[2]} heads, which does not divide value's {value[2]}. Got {got}."
        )
    shapes = {
        "query": key,
        "log_decay": value[:3],
        "beta": value[:3],
        "state": (value[0], value[2], key[3], value[3]),
        "lengths": value[:1],
    }
    check.check_shapes(arrays, shapes, got)


def _result_types(query: Any, value: Any, **_: Any) -> tuple[Any, Any]:
    batch, _length, heads, value_size = value.shape
    state = (batch, heads, query.shape[3], value_size)
    return (
        jax.ShapeDtypeStruct(value.shape, query.dtype),
        jax.ShapeDtypeStruct(state, check.accumulator(query)),
    )


def _axes(key: Any, **_: Any) -> Any:
    keys = (BATCH, None, None if key.shape[2] == 1 else "heads", None)
    values, state = (BATCH, None, "heads", None), (BATCH, "heads", None, None)
    operands = {"query": keys, "key": keys, "value": values, "state": state, "lengths": (BATCH,)}
    return operands | {"log_decay": values[:3], "beta": values[:3]}, [values, state]


def _stable(key: Any, **_: Any) -> dict[str, Any]:
    """Values with which the state does not grow."""
    keys = {"key": lambda values: values * key.shape[3] ** -0.5, "lengths": key.shape[1]}
    return {**keys, "log_decay": lambda values: -abs(values), "beta": abs}


DELTA_RULE = op(
    portable.forward,
    name="gated_delta_rule",
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=gated_delta_rule,
    kind=lambda call: {"rows": call.arrays[0].shape[1]},
    result_types=_result_types,
    work=lambda query, value, **_: 3 * value.size * query.shape[3],
    stand_in=_stable,
    differentiable_options=("state",),
)
