"""One call of attention, as the TPU kernels take it."""

import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Problem:
    """The arrays, and then the options that the kernels honour."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    scale: Any
    is_causal: bool
    query_seq_lengths: Any
    key_value_seq_lengths: Any
    local_window_size: tuple[int, int] | None
    return_residual: bool
    query_offset: Any
    logits_soft_cap: float | None
    segment_ids: Any
    sinks: Any
