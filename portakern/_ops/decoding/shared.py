"""What the decoding ops have in common."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import Op, dispatch

EPSILON = 1e-6
FIELDS: dict[str, Any] = {
    "cases": f"{__package__}.cases:CASES",
    "probes": f"{__package__}.probes:probes",
    "composite": True,
    "auto_sharding_objection": "the ops that it fuses can be split in more ways",
}


def call(op: Op, implementation: str | None, **arguments: Any) -> Sequence[jax.Array]:
    def traced(leaf: Any) -> Any:
        return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

    return dispatch(op, implementation, **jax.tree.map(traced, arguments))


def check_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    """A user may have replaced one of a model's layers, and a kernel must not read past it."""
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
