"""Phi-3, Phi-3.5 and Phi-4: Llama with fused tensors, and LongRoPE."""

import dataclasses
import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern.models.extend import (
    INTO_HEADS,
    INTO_HIDDEN,
    ORIGINAL_CONTEXT,
    Attention,
    Block,
    Cache,
    Config,
    Decoder,
    DecoderSettings,
    Family,
    GgufFile,
    Layer,
    Parts,
    Stored,
    config_from_gguf,
    decoder_weights,
    in_layer,
    part,
    project,
    read_decoder,
    read_layers,
    read_rope,
    rope_frequencies,
    rotate_pairs,
)

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 32000}
_FIXED = {"attention_bias": False, "mlp_bias": False, "layer_types": None}
_FACTORS = ("short_factor", "long_factor")


@dataclasses.dataclass(frozen=True)
class LongRope:
    """Each pair's radians a position, in a sequence of up to `limit` tokens and in a longer one."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    limit: int
    magnitude: float

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def __call__(self, x: jax.Array, positions: Any, sequence_lengths: Any) -> jax.Array:
        short, long = (
            rotate_pairs(x, positions, np.array(radians), self.magnitude)
            for radians in (self.short, self.long)
        )
        return jnp.where(sequence_lengths[..., None, None] > self.limit, long, short)


@dataclasses.dataclass(frozen=True)
class Settings(DecoderSettings):
    long_rope: LongRope | None = None


def read(config: Config) -> Settings:
    config = config.under(_DEFAULTS, _FIXED)
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given, layers = config.section(key), read_layers(config, slides=lambda index: True)
    if given.get("rope_type", given.get("type")) not in ("longrope", "su", "yarn"):
        return read_decoder(config, Settings, layers=layers, rope=read_rope(config, partial=True))
    plain = {x: given.get(x, config.get(x)) for x in ("rope_theta", "partial_rotary_factor")}
    config = config.under({}, plain | {"rope_scaling": None, "rope_parameters": None})
    settings = read_decoder(config, Settings, layers=layers, rope=read_rope(config, partial=True))
    long_rope = _long_rope(config, given, settings)
    return dataclasses.replace(
        settings, rope=None, long_rope=long_rope, recomputed_past=long_rope.limit
    )


def _long_rope(config: Config, given: Any, settings: Any) -> LongRope:
    size = int(settings.head_dim * settings.rope.get("partial_rotary_factor", 1))

    def is_valid(factors: Any) -> bool:
        return (
            isinstance(factors, list)
            and len(factors) == size // 2
            and all(type(x) in (int, float) and 0 < x <= sys.float_info.max for x in factors)
        )

    factors = [given.expect(x, None, is_valid, f"{size // 2} positive numbers") for x in _FACTORS]
    plain, _ = rope_frequencies(settings.rope["rope_theta"], size, None)
    short, long = (tuple((plain / np.array(x, float)).tolist()) for x in factors)
    limit = config.count(ORIGINAL_CONTEXT, 4096, least=2)
    stretch = given.number("factor", settings.context_length / limit, above=0)
    usual = math.sqrt(1 + math.log(max(stretch, 1), limit))
    return LongRope(short, long, limit, given.number("attention_factor", usual, above=0))


def from_gguf(file: GgufFile) -> dict[str, Any]:
    config, settings = (
        config_from_gguf(file, own=("rope",), in_each_layer="attn_qkv"),
        file.settings,
    )
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    size = settings.count("rope.dimension_count", head_dim)
    rope: dict[str, Any] = {"rope_theta": settings.number("rope.freq_base", 1e4, above=1)}
    if size != head_dim:  # Transformers rounds the product down.
        rope["partial_rotary_factor"] = (size + 1e-6) / head_dim
    if "rope_factors_long.weight" in file.tensors:
        rope |= {
            f"{x}_factor": file.take_numbers(f"rope_factors_{x}.weight") for x in ("short", "long")
        }
        magnitude = settings.number("rope.scaling.attn_factor", 1, above=0)
        rope |= {"rope_type": "longrope", "attention_factor": magnitude}
    return config | {
        "rope_parameters": rope,
        ORIGINAL_CONTEXT: settings.count("rope.scaling.original_context_length", 4096),
        "sliding_window": settings.count("attention.sliding_window", 0, least=0) or None,
        "pad_token_id": None,
    }


class LongAttention(Attention):
    def __init__(self, settings: Settings, layer: Layer, make: Parts) -> None:
        super().__init__(settings, layer, make)
        self.long_rope: Any = settings.long_rope

    def attend(
        self, x: jax.Array, positions: Any, cache: Cache | None, *, norm: Any = None
    ) -> tuple[jax.Array, Cache | None]:
        query, key, value = (
            y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim)
            for y in project((self.query, self.key, self.value), x, norm=norm)
        )
        lengths = np.full((1, 1), x.shape[1]) if cache is None else cache.sequence_lengths
        query, key = (self.long_rope(y, positions, lengths) for y in (query, key))
        out, cache = self.state(query, key, value, positions, cache)
        return out.reshape(*x.shape[:2], query.shape[2] * self.head_dim), cache


def module(settings: Settings, make: Parts) -> Decoder:
    attention = Attention if settings.long_rope is None else LongAttention
    return Decoder(settings, make, functools.partial(Block, attention=attention))


def _fused(path: str, theirs: str, gguf: str, rows: Any, axes: Any) -> Any:
    return in_layer(path, Stored(theirs, rows=rows), Stored(gguf, rows=rows), axes)


def _heads(settings: Settings) -> list[int]:
    return [n * settings.head_dim for n in (settings.heads, settings.key_heads, settings.key_heads)]


def _halves(settings: Settings) -> list[int]:
    return [settings.hidden_features] * 2


WEIGHTS = decoder_weights(
    *(
        _fused(f"attention.{name}", "self_attn.qkv_proj", "attn_qkv", part(i, _heads), INTO_HEADS)
        for i, name in enumerate(("query", "key", "value"))
    ),
    *(
        _fused(f"mlp.{name}", "mlp.gate_up_proj", "ffn_up", part(i, _halves), INTO_HIDDEN)
        for i, name in enumerate(("gate", "up"))
    ),
)

FAMILY = Family("phi3", ["Phi3ForCausalLM"], read, module, WEIGHTS, gguf={"phi3": from_gguf})
