"""The calls of `gated_delta_rule` that are tuned."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from portakern._ops.delta_rule import gated_delta_rule
from portakern._trials.probe import Floats, Model, Probe


def _layer(query: Any, key: Any, value: Any, gate: Any, state: Any) -> Any:
    return gated_delta_rule(query, key, value, -jnp.abs(gate), jnp.abs(gate) / 2, state=state)[0]


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    size = model.width // model.heads
    state = Floats((1, model.heads, size, size), "float32")
    for rows in model.rows:
        key = Floats((1, rows, model.key_heads, size), dtype, depth=size)
        value = Floats((1, rows, model.heads, size), dtype)
        gate = Floats((1, rows, model.heads), "float32")
        trains = rows == model.rows[-1]
        yield Probe("gated_delta_rule", _layer, (key, key, value, gate, state), 3 * trains)
