"""Granite: Llama with a multiplier on the embedding, the attention, each branch and the logits."""

import dataclasses
from typing import Any

import jax

from portakern.models.extend import (
    PAIRED_IN_GGUF,
    Block,
    Cache,
    Config,
    Decoder,
    DecoderSettings,
    Family,
    GgufFile,
    Layer,
    Parts,
    branch,
    config_from_gguf,
    decoder_weights,
    read_decoder,
    read_layers,
)

_IN_GGUF = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attention_multiplier": "attention.scale",
}


@dataclasses.dataclass(frozen=True)
class Settings(DecoderSettings):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float


def read(config: Config) -> Settings:
    config = config.under({"max_position_embeddings": 2048, "eos_token_id": 2})
    numbers = {key: config.number(key, 1, above=0) for key in _IN_GGUF}
    scale = numbers.pop("attention_multiplier")
    layers = tuple(dataclasses.replace(layer, scale=scale) for layer in read_layers(config))
    return read_decoder(config, Settings, layers=layers, **numbers)


def from_gguf(file: GgufFile) -> dict[str, Any]:
    config, settings = config_from_gguf(file, own=("attention.scale",)), file.settings
    if not settings.flag("rope.scaling.finetuned", True):
        raise settings.error("rope.scaling.finetuned must be true: it turns RoPE on for Granite.")
    config |= {
        key: settings.number(x, 1, above=0) for key, x in _IN_GGUF.items() if settings.get(x)
    }
    return (
        {"attention_multiplier": config["head_dim"] ** -0.5}
        | config
        | {
            "attention_bias": "blk.0.attn_q.bias" in file.tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        }
    )


class ScaledBlock(Block):
    def __init__(self, settings: Settings, layer: Layer, make: Parts) -> None:
        super().__init__(settings, layer, make)
        self.multiplier = settings.residual_multiplier

    def __call__(
        self, x: jax.Array, positions: Any, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        attended, cache = branch(self.attention, x, positions, cache, norm=self.attention_norm)
        x = x + self.multiplier * attended
        return x + self.multiplier * self.mlp(self.mlp_norm(x)), cache


class Granite(Decoder):
    def __init__(self, settings: Settings, make: Parts) -> None:
        super().__init__(settings, make, ScaledBlock)

    def before_layers(self, embedded: jax.Array, positions: Any) -> jax.Array:
        return embedded * self._config.embedding_multiplier

    def after_layers(self, x: jax.Array) -> jax.Array:
        return self.norm(x) / self._config.logits_scaling


FAMILY = Family(
    "granite",
    ["GraniteForCausalLM"],
    read,
    Granite,
    decoder_weights(*PAIRED_IN_GGUF),
    gguf={"granite": from_gguf},
)
