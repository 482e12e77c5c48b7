"""One vector for each text."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from portakern.models._blocks.text_encoder import TextEncoder
from portakern.models._blocks.tokens import is_at_hand
from portakern.models._model import check_model

# The packed rows are a multiple of this share of the batch, so few programs are ever compiled.
_STEPS = 16


def embed(model: TextEncoder, tokens: Any, mask: Any = None) -> jax.Array:
    """Embeds texts, pooled and normalised as the checkpoint's sentence-transformers files say.

    A checkpoint without those files gives the mean of its last hidden states. The function compiles
    itself. It also works under `jax.jit` and `jax.grad`, but a mask that is traced saves no work.

    Args:
      model: a text encoder from `load`. Any head is passed over.
      tokens: integers [B, T].
      mask: [B, T], or None. Tokens where it is zero are padding.

    Returns:
      float32 [B, D]. A row that is all padding gives zeros.
    """
    check_model(model)
    if not isinstance(model, TextEncoder):
        raise ValueError(
            f"model must be a text encoder, and {model._origin.model_type} is not one."
        )
    if obstacle := model._config.pooling.obstacle:
        raise ValueError(
            f"embed takes a Transformer, a Pooling and perhaps a Normalize, but {obstacle}."
        )
    tokens, is_real = model._checked(tokens, mask)
    sharding = jax.typeof(jax.tree.leaves(model.embed_norm)[0]).sharding
    is_spread = isinstance(sharding, NamedSharding) and sharding.mesh.size > 1
    may_pack = is_real is not None and is_at_hand(is_real) and not is_spread
    return _embed(model, tokens, is_real, _packing(np.asarray(is_real)) if may_pack else None)


def _packing(is_real: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Fits the texts into fewer rows, the longest first, so that padding costs nothing.

    It gives each packed token's place in the flat batch and its text, and the first's inverse.
    """
    (batch, width), lengths = is_real.shape, is_real.sum(1)
    filled, starts = np.zeros(batch, int), np.zeros(batch, int)
    for text in np.argsort(-lengths):
        row = np.argmax(filled + lengths[text] <= width)
        starts[text] = row * width + filled[row]
        filled[row] += lengths[text]
    step = max(batch // _STEPS, 1)
    rows = -(-np.count_nonzero(filled) // step) * step
    if not 0 < rows < batch:
        return None
    places = np.where(is_real, starts[:, None] + is_real.cumsum(1) - 1, 0).astype(np.int32)
    sources, texts = np.zeros(rows * width, np.int32), np.full(rows * width, -1, np.int32)
    sources[places[is_real]], texts[places[is_real]] = np.flatnonzero(is_real), is_real.nonzero()[0]
    return sources.reshape(rows, width), texts.reshape(rows, width), places


@jax.jit
def _embed(model: TextEncoder, tokens: Any, is_real: Any, packing: Any) -> jax.Array:
    x = model._embedded(tokens)
    if packing is None:
        x = model._hidden(x, is_real)
    else:
        (sources, texts, places), features = packing, x.shape[2]
        x = model._hidden(x.reshape(-1, features)[sources], segment_ids=texts)
        x = x.reshape(-1, features)[places]
    return model._config.pooling(x, np.ones(tokens.shape, bool) if is_real is None else is_real)
