"""Says which keys each query sees in cuDNN's terms: a causal flag, a window, lengths and a bias.

cuDNN promises nothing for a query that sees no key, here called blind, nor past a length. So this
also says where those are.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from portakern.extend import key_range

# The bias of a hidden key. cuDNN mishandles differences of larger ones, so these are JAX's too.
_HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}
_SMALL_BIAS = 4
_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths")

Options = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Masks:
    """Each part that a call does not need is None.

    Attributes:
      lengths: of the queries and of the keys, [B] each, and never 0.
      bias: [B or 1, N or 1, T, S], and 0 for a blind query.
      shift: what was taken from each query's bias, [B or 1, T, N or 1].
      blind: booleans [B or 1, T, N or 1].
      unseen: booleans [B or 1, S]: the keys past the last that any query sees.
    """

    is_causal: bool
    window: int | None
    lengths: Any = None
    bias: Any = None
    shift: Any = None
    blind: Any = None
    unseen: Any = None

    def padded_bias(self, queries: int, keys: int) -> jax.Array | None:
        """Added keys are hidden, and added queries see something."""
        if self.bias is None:
            return None
        rows, columns = queries - self.bias.shape[2], keys - self.bias.shape[3]
        whole, hidden = [(0, 0)] * 2, _HIDDEN[self.bias.dtype.name]
        bias = jnp.pad(self.bias, [*whole, (0, 0), (0, columns)], constant_values=hidden)
        return jnp.pad(bias, [*whole, (0, rows), (0, 0)])


def bias_shape(query: Any, key: Any, options: Options) -> tuple[int, ...] | None:
    """That of the bias which spells out what the flag, the window and the lengths cannot say."""
    given = [options[name].shape for name in ("bias", "mask") if options[name] is not None]
    window, is_plain = options["local_window_size"], _is_diagonal(query, key, options)
    if window:
        is_plain = is_plain and min(window) >= 0
    is_positional = window or options["is_causal"]
    if not given and options["segment_ids"] is None and (is_plain or not is_positional):
        return None
    by_sequence = [options[name] for name in (*_LENGTHS, "query_offset", "segment_ids")]
    given += [(a.shape[0], 1, 1, 1) for a in jax.tree.leaves(by_sequence) if hasattr(a, "shape")]
    return jnp.broadcast_shapes((1, 1, query.shape[1], key.shape[1]), *given)


def masks_of(query: jax.Array, key: jax.Array, options: Options) -> Masks:
    (batch, queries), keys = query.shape[:2], key.shape[1]
    shape, window = bias_shape(query, key, options), options["local_window_size"]
    # Before 9.10.2, cuDNN takes no window together with a bias.
    width = min(window[0] + 1, keys) if window and not shape else None
    masks = Masks(_is_diagonal(query, key, options), width)
    has_lengths = _has_offset(options) or any(options[name] is not None for name in _LENGTHS)
    if not (shape or has_lengths):
        return masks

    first, end = key_range(query, key, **options)
    parts: dict[str, Any] = {"blind": (first >= end)[..., None]}
    if has_lengths:
        # With an offset this also spares cuDNN the part of a cache that is not yet filled.
        seen, asked = end.max(-1), options["query_seq_lengths"]
        parts["unseen"] = jnp.arange(keys) >= seen[:, None]
        parts["lengths"] = tuple(
            jnp.broadcast_to(jnp.clip(length, 1, most).astype(jnp.int32), (batch,))
            for length, most in ((queries if asked is None else asked, queries), (seen, keys))
        )
    if shape:
        parts |= _spelled_out(shape, first, end, query.dtype, options)
    return dataclasses.replace(masks, **parts)


def _spelled_out(
    shape: tuple[int, ...], first: jax.Array, end: jax.Array, dtype: Any, options: Options
) -> dict[str, jax.Array]:
    positions = jnp.arange(shape[3])
    visible = (first[:, None, :, None] <= positions) & (positions < end[:, None, :, None])
    if options["mask"] is not None:
        visible &= options["mask"]
    if (ids := options["segment_ids"]) is not None:
        visible &= ids[0][:, None, :, None] == ids[1][:, None, None, :]
    given = jnp.float32(0) if options["bias"] is None else options["bias"].astype(jnp.float32)
    bias = jnp.broadcast_to(jnp.where(visible, given, -jnp.inf), shape)
    peak = bias.max(-1, keepdims=True)
    blind = peak == -jnp.inf
    # Softmax ignores a shift, and 16 bits hold the differences of large values only after one.
    shift = jnp.where(blind | (jnp.abs(peak) <= _SMALL_BIAS), 0, peak)
    bias = jnp.where(blind, 0, jnp.maximum(bias - shift, _HIDDEN[dtype.name]))
    parts = {"bias": bias.astype(dtype), "blind": blind[..., 0].mT}
    return parts if options["bias"] is None else parts | {"shift": shift[..., 0].mT}


def _has_offset(options: Options) -> bool:
    return hasattr(options["query_offset"], "shape")


def _is_diagonal(query: Any, key: Any, options: Options) -> bool:
    """Whether query `i` sees no key after key `i`, in a shape for which cuDNN has that flag."""
    window = options["local_window_size"]
    ends_at_query = options["is_causal"] or bool(window and window[1] == 0)
    return ends_at_query and not _has_offset(options) and query.shape[1] <= key.shape[1]
