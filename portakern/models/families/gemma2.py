"""Gemma 2: norms on both sides of each branch, capped logits, a window in every other layer."""

import dataclasses
from typing import Any

import jax

from portakern.models.extend import (
    Block,
    Cache,
    Config,
    Decoder,
    DecoderSettings,
    Family,
    GgufFile,
    Layer,
    OffsetRMSNorm,
    Parts,
    Weight,
    branch,
    config_from_gguf,
    decoder_weights,
    in_layer,
    read_activation,
    read_decoder,
    read_layers,
    with_the_one,
)

DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


@dataclasses.dataclass(frozen=True)
class Settings(DecoderSettings):
    def norm(self, make: Parts, features: int) -> Any:
        return make.rms_norm(features, self.epsilon, OffsetRMSNorm)


def read(config: Config) -> Settings:
    config = config.under(DEFAULTS | _CAPS)
    return read_gemma(
        config,
        read_layers(config, slides=lambda index: index % 2 == 0),
        attention_soft_cap=_cap(config, "attn_logit_softcapping"),
    )


def read_gemma(config: Config, layers: tuple[Layer, ...], **own: Any) -> Settings:
    config.refuse("use_bidirectional_attention")
    scale = config.number("query_pre_attn_scalar", 256, above=0) ** -0.5
    return read_decoder(
        config.under({}, {"hidden_act": None, "mlp_bias": False}),
        Settings,
        layers=tuple(dataclasses.replace(layer, scale=scale) for layer in layers),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        logits_soft_cap=_cap(config, "final_logit_softcapping"),
        **own,
    )


def _cap(config: Config, key: str) -> float | None:
    return None if config.get(key) is None else config.number(key, 0, above=0)


def from_gguf(file: GgufFile) -> dict[str, Any]:
    config = gemma_from_gguf(file, layers_of_27b=46)
    caps = {key: file.settings.get(key, usual) or None for key, usual in _CAPS.items()}
    return config | caps | {"sliding_window": file.settings.count("attention.sliding_window", 4096)}


def gemma_from_gguf(file: GgufFile, layers_of_27b: int) -> dict[str, Any]:
    """The file lacks the attention's scale, so llama.cpp tells it from the number of layers."""
    config = config_from_gguf(file, own=tuple(_CAPS))
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": scalar}


class SandwichBlock(Block):
    def __init__(self, settings: Settings, layer: Layer, make: Parts) -> None:
        super().__init__(settings, layer, make)
        self.attention_out_norm = settings.norm(make, settings.features)
        self.mlp_out_norm = settings.norm(make, settings.features)

    def __call__(
        self, x: jax.Array, positions: Any, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        attended, cache = branch(self.attention, x, positions, cache, norm=self.attention_norm)
        x = x + self.attention_out_norm(attended)
        return x + self.mlp_out_norm(self.mlp(self.mlp_norm(x))), cache


class Gemma(Decoder):
    def __init__(self, settings: Settings, make: Parts) -> None:
        super().__init__(settings, make, SandwichBlock)

    def before_layers(self, embedded: jax.Array, positions: Any) -> jax.Array:
        return embedded * self._config.features**0.5


_NORMS = (
    ("attention_norm", "input_layernorm", "attn_norm"),
    ("attention_out_norm", "post_attention_layernorm", "post_attention_norm"),
    ("mlp_norm", "pre_feedforward_layernorm", "ffn_norm"),
    ("mlp_out_norm", "post_feedforward_layernorm", "post_ffw_norm"),
    ("attention.query_norm", "self_attn.q_norm", "attn_q_norm"),
    ("attention.key_norm", "self_attn.k_norm", "attn_k_norm"),
)
WEIGHTS = decoder_weights(
    *(in_layer(path, theirs, with_the_one(gguf)) for path, theirs, gguf in _NORMS),
    Weight("norm", "model.norm", with_the_one("output_norm")),
)

FAMILY = Family("gemma2", ["Gemma2ForCausalLM"], read, Gemma, WEIGHTS, gguf={"gemma2": from_gguf})
