"""One vector for each text."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from portakern._checkpoints.tokenizer import Tokenizer
from portakern.models._blocks.sentence import SentenceSettings, sentence_vectors
from portakern.models._blocks.text_encoder import TextEncoder
from portakern.models._blocks.tokens import is_at_hand
from portakern.models._model import check_model

# The packed rows are a multiple of this share of the batch, so few programs are ever compiled.
_STEPS = 16
# Texts go through in batches of about this many tokens, which bounds the memory.
_BATCH_TOKENS = 8192
_LEAST_WIDTH = 16


def embed(
    model: TextEncoder,
    tokens: Any = None,
    mask: Any = None,
    *,
    texts: Iterable[str] | None = None,
    tokenizer: Tokenizer | None = None,
    prompt_name: str | None = None,
) -> jax.Array:
    """Gives the vectors that sentence-transformers gives, for a list of texts or for tokens.

    `embed(model, texts, tokenizer=tokenizer)` applies the checkpoint's prompt, case and length.
    `embed(model, tokens, mask)` takes the tokens as they are, and also works under `jax.jit` and
    `jax.grad`. Either compiles itself. A checkpoint without sentence-transformers' files gives the
    mean of its last hidden states.

    Args:
      model: a text encoder from `load`. Any head is passed over.
      tokens: integers [B, T], or the texts.
      mask: [B, T], or None. Tokens where it is zero are padding.
      texts: B strings, to give them by name.
      tokenizer: from `load_tokenizer`. Texts need it.
      prompt_name: which of the checkpoint's prompts goes before each text, such as "query". None
        is its default, if it has one.

    Returns:
      float32 [B, D]. A row that is all padding gives zeros.
    """
    check_model(model)
    if not isinstance(model, TextEncoder):
        raise ValueError(
            f"model must be a text encoder, and {model._origin.model_type} is not one."
        )
    settings = model._config.sentence
    if settings.obstacle:
        raise ValueError(f"embed cannot give this checkpoint's vectors: {settings.obstacle}")
    if (tokens is None) == (texts is None):
        raise ValueError("embed takes either tokens or texts.")
    given = tokens if texts is None else texts
    if texts is not None or tokenizer is not None or prompt_name is not None or _is_text(given):
        if not isinstance(tokenizer, Tokenizer):
            raise ValueError(
                "Texts and prompt_name need tokenizer, from pk.models.load_tokenizer; got "
                f"{type(tokenizer).__name__}."
            )
        if mask is not None:
            raise ValueError("mask goes with tokens. Texts need none.")
        return _embed_texts(model, _checked_texts(given), tokenizer, _prompt(settings, prompt_name))
    if not settings.include_prompt and _prompt(settings, None):
        raise ValueError(
            "The checkpoint has a default prompt and include_prompt=false, and tokens do not show "
            "where a prompt ends. Give embed the texts and the tokenizer."
        )
    return _embed_tokens(model, tokens, mask, 0)


def _is_text(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.dtype.kind in "UT"
    first = given[0] if isinstance(given, list | tuple) and given else given
    return isinstance(first, str)


def _checked_texts(texts: Any) -> list[str]:
    if isinstance(texts, str | bytes | dict | set) or not isinstance(texts, Iterable):
        raise ValueError(f"texts must be a list of strings, got {type(texts).__name__}.")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise ValueError(f"texts[{index}] must be a string, got {type(text).__name__}.")
    return listed


def _prompt(settings: SentenceSettings, name: str | None) -> str:
    prompts, name = dict(settings.prompts), settings.default_prompt_name if name is None else name
    if name is not None and name not in list(prompts):
        raise ValueError(f"prompt_name must be None or one of {', '.join(prompts)}; got {name!r}.")
    return "" if name is None else prompts[name]


def _embed_texts(
    model: TextEncoder, texts: list[str], tokenizer: Tokenizer, prompt: str
) -> jax.Array:
    config = model._config
    longest = config.sentence.max_length or tokenizer._max_length or config.context_length
    longest = min(longest, config.context_length)

    def encode(text: str) -> list[int]:
        return tokenizer._encode_within(text, longest, config.sentence.lower_case)

    rows, start = [encode(prompt + text) for text in texts], encode(prompt) if prompt else []
    # The special token that ends the prompt alone comes after the text.
    prompt_length = len(start) - sum(map(tokenizer._is_special, start[-1:]))
    order = np.argsort([-len(row) for row in rows], kind="stable")
    batches = _batches([rows[index] for index in order] or [[]], longest)
    parts = [(_embed_tokens(model, x, mask, prompt_length), count) for x, mask, count in batches]
    # On the host, since each new number of texts would compile a program on the device.
    vectors = np.concatenate([np.asarray(part)[:count] for part, count in parts])
    return jax.device_put(vectors[np.argsort(order)], parts[0][0].sharding)


def _batches(rows: list[list[int]], longest: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Tokens, their mask and their number of texts, in few shapes. The longest row is first."""

    def rounded_up(size: int) -> int:
        return 1 << (size - 1).bit_length()

    start = 0
    while start < len(rows):
        width = min(rounded_up(max(len(rows[start]), _LEAST_WIDTH)), longest)
        own = rows[start : start + rounded_up(-(-_BATCH_TOKENS // width))]
        tokens = np.zeros((rounded_up(len(own)), width), np.int32)
        is_real = np.zeros(tokens.shape, bool)
        for index, row in enumerate(own):
            tokens[index, : len(row)], is_real[index, : len(row)] = row, True
        yield tokens, is_real, len(own)
        start += len(own)


def _embed_tokens(model: TextEncoder, tokens: Any, mask: Any, prompt_length: int) -> jax.Array:
    tokens, is_real = model._checked(tokens, mask)
    is_real = np.ones(tokens.shape, bool) if mask is None else is_real
    packing, longest = None, model._config.sentence.max_length
    if is_at_hand(is_real):
        seen = np.asarray(is_real)
        if longest and (length := seen.sum(1).max(initial=0)) > longest:
            raise ValueError(
                f"tokens has a text of {length}, but the checkpoint's max_seq_length is {longest}. "
                "Give embed the texts and the tokenizer, and it cuts them."
            )
        sharding = jax.typeof(jax.tree.leaves(model.embed_norm)[0]).sharding
        is_spread = isinstance(sharding, NamedSharding) and sharding.mesh.size > 1
        packing = None if is_spread or mask is None else _packing(seen)
    return _embed(model, tokens, None if mask is None else is_real, packing, prompt_length)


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
def _embed(
    model: TextEncoder, tokens: Any, is_real: Any, packing: Any, prompt_length: Any
) -> jax.Array:
    x = model._embedded(tokens, is_real)
    if packing is None:
        x = model._hidden(x, is_real)
    else:
        (sources, texts, places), features = packing, x.shape[2]
        x = model._hidden(x.reshape(-1, features)[sources], segment_ids=texts)
        x = x.reshape(-1, features)[places]
    settings, modules = model._config.sentence, getattr(model, "sentence_modules", ())
    is_real = jnp.ones(tokens.shape, bool) if is_real is None else is_real
    vectors = sentence_vectors(settings, modules, x, is_real, prompt_length)
    # A mask that is traced cannot be refused.
    fits = is_real.sum(1, keepdims=True) <= (settings.max_length or tokens.shape[1])
    return jnp.where(fits, vectors, jnp.nan)
