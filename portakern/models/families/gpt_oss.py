"""GPT-OSS: attention sinks, a window in every other layer, and experts with biases and a clamp."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from portakern.models.extend import (
    FROM_HIDDEN,
    INTO_HIDDEN,
    ORIGINAL_CONTEXT,
    Block,
    Config,
    Decoder,
    DecoderSettings,
    Family,
    GgufFile,
    Parts,
    RoutedExperts,
    Stored,
    Weight,
    config_from_gguf,
    decoder_weights,
    in_layer,
    read_decoder,
    read_experts,
    read_layers,
)

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu:
    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


@dataclasses.dataclass(frozen=True)
class Settings(DecoderSettings):
    gating: ClampedSwiglu


def read(config: Config) -> Settings:
    rope = {"rope_parameters": _YARN} if config.get("rope_parameters") is None else {}
    config = config.under(_DEFAULTS, rope | {"hidden_act": None})
    hidden = config.count("intermediate_size")
    experts = read_experts(config, ["num_experts", "num_local_experts"], hidden, True)
    if experts is None:
        raise config.error("num_local_experts must be at least 1.")
    layers = read_layers(config, slides=lambda index: index % 2 == 0, experts=lambda index: experts)
    gating = ClampedSwiglu(
        config.number("swiglu_alpha", 1.702, above=0), config.number("swiglu_limit", 7, above=0)
    )
    return read_decoder(config, Settings, layers=layers, sinks=True, gating=gating)


def from_gguf(file: GgufFile) -> dict[str, Any]:
    config = config_from_gguf(file)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # Older converters left it out.
    hidden = config.pop("moe_intermediate_size", None)
    return config | {
        "intermediate_size": hidden,
        "sliding_window": file.settings.count("attention.sliding_window"),
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
    }


def _experts(settings: Settings, layer: Any, make: Parts) -> RoutedExperts:
    sizes = layer.experts.hidden_features, layer.experts.count, layer.experts.top_k
    return RoutedExperts(settings.features, *sizes, make, gating=settings.gating, use_bias=True)


def module(settings: Settings, make: Parts) -> Decoder:
    return Decoder(settings, make, functools.partial(Block, mlp=_experts))


def _alternate(name: str, start: int) -> list[Weight]:
    """The gate's outputs alternate with up's. The importer of MXFP4 has already parted them."""

    def rows(settings: Settings) -> slice:
        return slice(start, None, 2)

    both = "mlp.experts.gate_up_proj"
    forms = Stored(both, rows=rows, transposed=True), f"mlp.experts.{name}_proj"
    return [
        in_layer(f"mlp.{name}", forms, f"ffn_{name}_exps.weight", (None, *INTO_HIDDEN)),
        in_layer(f"mlp.{name}_bias", Stored(f"{both}_bias", rows=rows), f"ffn_{name}_exps.bias"),
    ]


_DOWN = Stored("mlp.experts.down_proj", transposed=True)
WEIGHTS = decoder_weights(
    in_layer("attention.sinks", "self_attn.sinks", "attn_sinks.weight"),
    in_layer("mlp_norm", "post_attention_layernorm", "post_attention_norm"),
    in_layer("mlp.router", "mlp.router", "ffn_gate_inp", quantize=False),
    *_alternate("gate", 0),
    *_alternate("up", 1),
    in_layer("mlp.down", _DOWN, "ffn_down_exps.weight", (None, *FROM_HIDDEN)),
    in_layer("mlp.down_bias", "mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
)

FAMILY = Family(
    "gpt_oss", ["GptOssForCausalLM"], read, module, WEIGHTS, gguf={"gpt-oss": from_gguf}
)
