"""`rms_norm` and `layer_norm` on the CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library
from portakern.extend import Call, Kernel


def _call(
    handler: str,
    results: Any,
    x: Any,
    weights: tuple[Any, Any],
    *others: Any,
    epsilon: float,
    traced_epsilon: jax.Array | None,
    centred: bool,
) -> Any:
    vectors = (np.zeros(0, np.float32) if array is None else array for array in weights)
    added = jnp.float32(epsilon if traced_epsilon is None else traced_epsilon)
    return library.call(handler, results, x, *vectors, added, *others, centred=centred)


def _forward(x: Any, *, scale: Any, bias: Any = None, **options: Any) -> Any:
    return _call("norm", jax.ShapeDtypeStruct(x.shape, x.dtype), x, (scale, bias), **options)


def _backward(
    cotangent: Any, saved: Any, x: Any, *, scale: Any, bias: Any = None, **options: Any
) -> Any:
    results = (
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((2, x.shape[-1]), jnp.float32),
    )
    d_x, sums = _call("norm_backward", results, x, (scale, None), cotangent, **options)
    weights = (scale, bias) if options["centred"] else (scale,)
    return d_x, *(None if w is None else sums[i].astype(w.dtype) for i, w in enumerate(weights))


def _objection(call: Call) -> str | None:
    weights = (call.options.get(name) for name in ("scale", "bias"))
    return library.objection(call, [call.arrays[0], *(w for w in weights if w is not None)])


KERNELS = [
    Kernel(
        op,
        name="native",
        forward=functools.partial(_forward, centred=centred),
        backward=functools.partial(_backward, centred=centred),
        options=(*weights, "epsilon", "traced_epsilon"),
        supports=_objection,
    )
    for op, weights, centred in (
        ("rms_norm", ("scale",), False),
        ("layer_norm", ("scale", "bias"), True),
    )
]
