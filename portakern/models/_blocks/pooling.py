"""How a sentence-transformers checkpoint makes one vector of a text."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.arguments import accumulator
from portakern.models._family import Config

_POOLING_FILE = "1_Pooling/config.json"
FILES = (
    "modules.json",
    _POOLING_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# Each mode's flag in older files. Several modes' results are joined in this order.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_USUAL_MODULES = ("Transformer", "Pooling", "Normalize")


@dataclasses.dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    is_normalised: bool = False
    obstacle: str | None = None  # The model is still of use without its embeddings.

    def __call__(self, x: jax.Array, is_real: Any) -> jax.Array:
        """[B, D] in float32, from states [B, T, D] and booleans [B, T]."""
        x = jnp.where(is_real[..., None], x.astype(accumulator(x)), 0)
        pooled = jnp.concatenate([_pooled(mode, x, is_real[..., None]) for mode in self.modes], 1)
        if not self.is_normalised:
            return pooled
        return pooled * jax.lax.rsqrt(jnp.square(pooled).sum(1, keepdims=True).clip(min=1e-24))


def _pooled(mode: str, x: jax.Array, is_real: Any) -> jax.Array:
    count = is_real.sum(1).clip(min=1)
    if mode == "max":
        return jnp.where(is_real.any(1), jnp.where(is_real, x, -jnp.inf).max(1), 0)
    if mode in ("mean", "mean_sqrt_len_tokens"):
        return x.sum(1) / (count if mode == "mean" else jnp.sqrt(count))
    ranks = is_real.cumsum(1)
    if mode == "weightedmean":
        weights = is_real * (ranks > 0).cumsum(1)
        return (x * weights).sum(1) / weights.sum(1).clip(min=1)
    return jnp.where(ranks == (1 if mode == "cls" else count[:, None]), x, 0).sum(1)


def read_pooling(config: Config) -> Pooling:
    """Without modules.json, sentence-transformers takes the mean."""
    if not (modules := config.listed("modules.json")):
        return Pooling()
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds != list(_USUAL_MODULES[: max(len(kinds), 2)]):
        return Pooling(obstacle=f"its modules.json lists {', '.join(kinds):.200}")
    if _POOLING_FILE not in config.texts:
        return Pooling(obstacle=f"it lacks {_POOLING_FILE}")
    file = config.file(_POOLING_FILE)

    def listed(modes: Any) -> list[Any]:
        return modes if isinstance(modes, list) else [modes]

    modes = file.expect(
        "pooling_mode",
        [mode for mode, flag in _FLAGS.items() if file.flag(f"pooling_mode_{flag}")] or "mean",
        lambda modes: modes and all(mode in list(_FLAGS) for mode in listed(modes)),
        f"one or more of {', '.join(_FLAGS)}",
    )
    return Pooling(tuple(listed(modes)), is_normalised="Normalize" in kinds)
