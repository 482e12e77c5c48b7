"""The calls of `group_norm` and `batch_norm` that are tuned."""

import math
from collections.abc import Iterator

import jax

from portakern._ops.group_norm import batch_norm, group_norm
from portakern._trials.probe import Floats, Model, Probe


def _in_groups(
    x: jax.Array, scale: jax.Array, bias: jax.Array, implementation: str | None = None
) -> jax.Array:
    return group_norm(x, math.gcd(32, x.shape[-1]), scale, bias, implementation=implementation)


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    channels = model.width // 8
    makers = (
        Floats((model.rows[-1] // 128, 32, 32, channels), dtype),
        *[Floats((channels,), dtype)] * 2,
    )
    yield Probe("group_norm", _in_groups, makers, 3)
    yield Probe("batch_norm", batch_norm, makers, 3)
