"""`linear_cross_entropy` on the CPU."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library, weights
from portakern.extend import Kernel, cross_entropy_backward, cross_entropy_forward


def _sweep(
    x: Any,
    w: Any,
    labels: Any,
    coefficients: Any,
    wanted: Collection[str],
    soft_cap: float | None,
    transposed: bool,
    extended: bool = False,
    compute_format: str | None = None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    shapes = {"x": x.shape, "w": w.shape}
    results = [(*labels.shape, 5 if extended else 3)]
    results += [shape if name in wanted else (0,) for name, shape in shapes.items()]
    x, w = weights.in_format(compute_format, x, w)
    own, of_x, of_w = map(weights.describe, weights.roundings(compute_format, w, transposed))
    operands, numbers = weights.pack([w], transposed)
    statistics, *gradients = library.call(
        "cross_entropy",
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in results],
        x,
        *operands,
        labels,
        *(() if coefficients is None else (coefficients,)),
        weights=numbers,
        soft_cap=np.float32(soft_cap or 0),
        extended=extended,
        rounding=own,
        x_rounding=of_x,
        weight_rounding=of_w,
        in_bfloat16=compute_format == "bfloat16",
    )
    return statistics, dict(zip(shapes, gradients, strict=True))


KERNEL = Kernel(
    "linear_cross_entropy",
    name="native",
    forward=functools.partial(cross_entropy_forward, _sweep),
    backward=functools.partial(cross_entropy_backward, _sweep),
    options=(
        "ignore_index",
        "reduction",
        "label_smoothing",
        "z_loss",
        "logits_soft_cap",
        "transposed",
        "return_statistics",
        "return_gradients",
        "extended",
        "compute_format",
    ),
    supports=lambda call: weights.objection(call, call.arrays[0], call.arrays[1:2]),
)
