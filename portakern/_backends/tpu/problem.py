"""One call of attention, as the TPU kernels take it."""

import dataclasses
from typing import Any

import jax

from portakern._backends.blockwise.mods import given
from portakern.extend import Mod


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A grid step holds `rows` rows and `span` keys, and loops over those `keys` at a time."""

    rows: int
    keys: int
    span: int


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
    score_mod: Mod | None
    mask_mod: Mod | None
    dropout_mod: Mod | None

    @property
    def mods(self) -> dict[str, Mod]:
        return given(vars(self))

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.query.shape[2] // self.key.shape[2]
