"""The softmax of a few rows, kept in scratch memory while their keys go by."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.tpu.pallas.logits import Base
from portakern._backends.tpu.pallas.vectors import finite


def scratch(rows: int, value_size: int) -> dict[str, Any]:
    statistic = pltpu.VMEM((rows, 1), jnp.float32)
    weighted = pltpu.VMEM((rows, value_size), jnp.float32)
    return {"peak": statistic, "total": statistic, "weighted": weighted}


def head_of(index: jax.Array, key_heads: int) -> jax.Array:
    """`index` counts the keys of all heads, a token at a time."""
    is_power = key_heads & (key_heads - 1) == 0
    return index & (key_heads - 1) if is_power else jax.lax.rem(index, key_heads)


def start(sinks: Any, peak: Any, total: Any, weighted: Any) -> None:
    peak[...] = sinks[...]
    total[...] = jnp.where(sinks[...] == -jnp.inf, 0.0, 1.0)
    weighted[...] = jnp.zeros_like(weighted)


def weigh(
    base: Base, blocks: Sequence[jax.Array], peak: Any, total: Any, weighted: Any
) -> list[jax.Array]:
    """Takes in blocks of logits and gives their weights. The caller adds the weighted values."""
    old_peak = peak[...]
    new_peak = old_peak
    for logits in blocks:
        new_peak = jnp.maximum(new_peak, logits.max(1, keepdims=True))
    decay, *weights = (base.power(each - finite(new_peak)) for each in (old_peak, *blocks))
    peak[...] = new_peak
    total[...] = total[...] * decay + sum(each.sum(1, keepdims=True) for each in weights)
    weighted[...] *= decay
    return weights


def finish(base: Base, out: Any, residual: Any, peak: Any, total: Any, weighted: Any) -> None:
    sums = total[...]
    out[...] = (weighted[...] * (1 / jnp.where(sums == 0, 1, sums))).astype(out.dtype)
    residual[...] = peak[...] * (1 / base.unit) + jnp.log(sums)
