"""`group_norm` and `batch_norm` on the CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library
from portakern.extend import Call, Kernel, Slower

_FEW_ROWS, _FEW_CHANNELS, _MANY_VALUES = 16, 4, 1 << 12
_CEILINGS = {None: 0, "relu": math.inf, "relu6": 6}


def _call(
    handler: str,
    width: int,
    x: jax.Array,
    *others: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    groups: int | None = None,
    activation: str | None = None,
) -> list[jax.Array]:
    """An array like `x`, and [examples, 2, width]. With no `groups`, the batch is one example."""
    channels, examples = x.shape[-1], x.shape[0] if groups else 1
    results = (
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((examples, 2, width), jnp.float32),
    )
    weights = (
        jnp.full(channels, absent, jnp.float32) if w is None else w.astype(jnp.float32)
        for w, absent in ((scale, 1), (bias, 0))
    )
    return library.call(
        handler,
        results,
        x,
        *weights,
        *others,
        across_batch=groups is None,
        groups=np.int64(groups or channels),
        epsilon=np.float32(epsilon),
        ceiling=np.float32(_CEILINGS[activation]),
    )


def _gradients(x: jax.Array, *others: jax.Array, **options: Any) -> list[jax.Array | None]:
    d_x, each = _call("group_norm_backward", x.shape[-1], x, *others, **options)
    pairs = zip((options["scale"], options["bias"]), each.sum(0), strict=True)
    return [d_x, *(None if w is None else total.astype(w.dtype) for w, total in pairs)]


def _group_norm(x: jax.Array, **options: Any) -> jax.Array:
    return _call("group_norm", options["groups"], x, **options)[0]


def _group_norm_backward(cotangent: jax.Array, saved: Any, x: jax.Array, **options: Any) -> Any:
    return _gradients(x, cotangent, **options)


def _batch_norm(x: jax.Array, **options: Any) -> tuple[jax.Array, jax.Array]:
    y, statistics = _call("group_norm", x.shape[-1], x, **options)
    return y, statistics[0]


def _batch_norm_backward(cotangents: Any, saved: Any, x: jax.Array, **options: Any) -> Any:
    return _gradients(x, cotangents[0], saved[1][None], cotangents[1][None], **options)


def _objection(call: Call) -> str | None:
    (x,), weights = call.arrays, (call.options[name] for name in ("scale", "bias"))
    if reason := library.objection(call, [x, *(w for w in weights if w is not None)]):
        return reason
    *space, channels = x.shape[1:] if call.op == "group_norm" else x.shape
    if not isinstance(channels, int):
        return "its channels must not be symbolic"
    # A tiny call costs the same either way.
    rows, size = math.prod(space), math.prod(x.shape)
    is_large = isinstance(size, int) and size >= _MANY_VALUES
    if is_large and (rows < _FEW_ROWS or channels < _FEW_CHANNELS):
        return Slower("XLA is faster for few channels, or few values in each")
    return None


KERNELS = [
    Kernel(
        "group_norm",
        name="native",
        forward=_group_norm,
        backward=_group_norm_backward,
        options=("groups", "scale", "bias", "epsilon"),
        supports=_objection,
    ),
    Kernel(
        "batch_norm",
        name="native",
        forward=_batch_norm,
        backward=_batch_norm_backward,
        options=("scale", "bias", "epsilon", "activation"),
        supports=_objection,
    ),
]
