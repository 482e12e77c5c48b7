"""A decoder layer's query, key and value on the CPU, with the norm before them."""

from typing import Any

import jax
import numpy as np

from portakern._backends.cpu import library, weights
from portakern.extend import Call, Kernel

_ABSENT = np.zeros(0, np.float32)


def _supports(call: Call) -> str | None:
    x, *matrices = call.arrays
    if reason := weights.objection(call, x, matrices):
        return reason
    if (name := call.options["input_format"]) and not weights.rounds_inside(name, *matrices):
        return "it rounds inputs only to int8, for integer weights"
    vectors = [call.options[name] for name in ("norm_scale", "biases")]
    return library.objection(call, jax.tree.leaves(vectors))


def _forward(
    x: Any, *matrices: Any, norm_scale: Any, epsilon: float, biases: Any, input_format: str | None
) -> Any:
    operands, numbers = weights.pack(matrices)
    operands += [_ABSENT if a is None else a for a in (norm_scale, *(biases or [None] * 3))]
    results = [jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[1]), x.dtype) for w in matrices]
    attributes: Any = {"as_int8": input_format is not None, "epsilon": np.float32(epsilon)}
    return library.call("qkv_projection", results, x, *operands, weights=numbers, **attributes)


KERNELS = [
    Kernel(
        "qkv_projection",
        name="native",
        forward=_forward,
        options=("norm_scale", "epsilon", "biases", "input_format"),
        supports=_supports,
    )
]
