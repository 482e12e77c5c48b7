"""A decoder layer's products on the CPU, with the norm before them and the residual after them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from portakern._backends.cpu import library, weights
from portakern.extend import Call, Kernel

_ABSENT = np.zeros(0, np.float32)


def _objection(count: int, call: Call) -> str | None:
    """`count` weights follow the input."""
    x, matrices, rest = call.arrays[0], call.arrays[1 : 1 + count], call.arrays[1 + count :]
    vectors = [call.options.get(name) for name in ("norm_scale", "bias", "biases")]
    if reason := weights.objection(call, x, matrices):
        return reason
    if (name := call.options["input_format"]) and not weights.rounds_inside(name, *matrices):
        return "it rounds inputs only to int8, for integer weights"
    return library.objection(call, [*rest, *jax.tree.leaves(vectors)])


def _call(
    handler: str,
    x: Any,
    matrices: Sequence[Any],
    others: Sequence[Any],
    outputs: Sequence[Any],
    input_format: str | None,
    epsilon: float = 0,
    **attributes: Any,
) -> Any:
    """There is a result as wide as each weight in `outputs`."""
    operands, numbers = weights.pack(matrices)
    operands += [_ABSENT if array is None else array for array in others]
    results = [jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[1]), x.dtype) for w in outputs]
    attributes |= {"as_int8": input_format is not None, "epsilon": np.float32(epsilon)}
    return library.call(handler, results, x, *operands, weights=numbers, **attributes)


def _qkv_projection(x: Any, *matrices: Any, norm_scale: Any, biases: Any, **options: Any) -> Any:
    others = [norm_scale, *(biases or [None] * 3)]
    return _call("qkv_projection", x, matrices, others, matrices, **options)


def _residual_matmul(x: Any, w: Any, residual: Any, *, bias: Any, **options: Any) -> Any:
    return _call("residual_matmul", x, [w], [bias, residual], [w], **options)


def _residual_gated_mlp(x: Any, gate: Any, up: Any, down: Any, scale: Any, **options: Any) -> Any:
    return _call("residual_gated_mlp", x, [gate, up, down], [scale], [down], **options)


KERNELS = [
    Kernel(
        op,
        name="native",
        forward=forward,
        options=(*options, "input_format"),
        supports=functools.partial(_objection, count),
    )
    for op, forward, count, options in (
        ("qkv_projection", _qkv_projection, 3, ("norm_scale", "epsilon", "biases")),
        ("residual_matmul", _residual_matmul, 1, ("bias",)),
        ("residual_gated_mlp", _residual_gated_mlp, 3, ("epsilon", "activation")),
    )
]
