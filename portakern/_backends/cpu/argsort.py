"""`argsort` on the CPU."""

import math

import jax

from portakern._backends.cpu import library
from portakern.extend import Kernel


def _forward(keys: jax.Array) -> jax.Array:
    rows = keys.reshape(math.prod(keys.shape[:-1]), keys.shape[-1])
    order = library.call("argsort", jax.ShapeDtypeStruct(rows.shape, "int32"), rows)
    return order.reshape(keys.shape)


KERNEL = Kernel(
    "argsort", name="native", forward=_forward, supports=lambda _: library.load().problem
)
