"""`gated_mlp` with quantized weights, as three Mosaic GPU products."""

from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cuda import matmul, tiling
from portakern.extend import ACTIVATIONS, Kernel


def _forward(
    x: Any, gate: Any, up: Any, down: Any, *, activation: str, input_format: Any, **settings: int
) -> jax.Array:
    gates, ups = (matmul.product(x, w, input_format, jnp.float32, **settings) for w in (gate, up))
    hidden = ACTIVATIONS[activation](gates) * ups
    return matmul.product(hidden, down, input_format, x.dtype, **settings)


KERNEL = Kernel(
    "gated_mlp",
    name=tiling.NAME,
    forward=_forward,
    options=("activation", "input_format"),
    supports=matmul.supports,
    configure=matmul.configure,
    verify=True,
)
