"""How likely a decoder finds given tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check
from portakern.models import _prompts
from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.tokens import check_range, is_at_hand
from portakern.models._state import NoCache

_LEAST_WIDTH = 32


def score(
    model: Decoder, tokens: Any, *, prompt_lengths: Any = None, features: Any = None
) -> jax.Array:
    """The log probability of each token after the first, given those before it.

    The function compiles itself, and also works under `jax.jit` and `jax.grad`.

    Args:
      model: a decoder from `load`.
      tokens: integers [B, T], padded on the right with anything.
      prompt_lengths: integers [B], or None if no row is padded.
      features: for a speech model, floats [B, frames, mels].

    Returns:
      float32 [B, T - 1], with 0 in the padding.
    """
    _prompts.check_decoder(model)
    tokens = check.as_array("tokens", tokens)
    if tokens.ndim != 2 or not tokens.shape[1]:
        raise ValueError(
            f"tokens must be [batch, length] with at least one token a row; got {tokens.shape}."
        )
    batch, width = tokens.shape
    lengths = check.as_optional_array("prompt_lengths", prompt_lengths)
    lengths = np.full(batch, width, np.int32) if lengths is None else lengths
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"prompt_lengths must be {batch} integers, got {check.describe(lengths)}.")
    check_range("prompt_lengths", lengths, width + 1, "the length of a row")
    if is_at_hand(tokens) and is_at_hand(lengths):
        model._checked(tokens, mask=np.arange(width) < np.asarray(lengths)[:, None])
    model = model._given(features, batch)
    if not all(map(is_at_hand, (tokens, *jax.tree.leaves(model.embed)))):
        return _score(model, tokens, lengths)
    padding = (0, 0), (0, _padded(width, model._config.context_length) - width)
    return _score(model, np.pad(tokens, padding), lengths)[:, : width - 1]


def _padded(width: int, context: int) -> int:
    """One of few widths, so that a new length seldom compiles. At most a third is padding."""
    unit = max(1 << (width - 1).bit_length() >> 2, _LEAST_WIDTH)
    return max(min(-(-width // unit) * unit, context), width)


@jax.jit
def _score(model: Decoder, tokens: Any, lengths: Any) -> jax.Array:
    is_real = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
    tokens = model._checked(tokens, mask=is_real)
    x = model._features(tokens, cache=NoCache(sequence_lengths=lengths[:, None]))
    return 0 - model._losses(x, tokens, is_real, "none")[:, :-1]
