"""The calls of the scans that are tuned."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from portakern._ops.scans import LINEAR_SCAN, SELECTIVE_SCAN
from portakern._trials.probe import Floats, Model, Probe

_STATE_SIZE = 16


def _gated(gate: jax.Array, x: jax.Array) -> jax.Array:
    return LINEAR_SCAN(jnp.abs(gate) / 2, x)[0]


def _mamba(x: jax.Array, step: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return SELECTIVE_SCAN(x, jnp.abs(step) / 8, -jnp.abs(a), b, b)[0]


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    a = Floats((model.width, _STATE_SIZE), "float32")
    for rows in model.rows:
        x, b = (Floats((1, rows, size), dtype) for size in a.shape)
        trains = rows == model.rows[-1]
        yield Probe("linear_scan", _gated, (x, x), 2 * trains)
        yield Probe("selective_scan", _mamba, (x, x, a, b), 4 * trains)
