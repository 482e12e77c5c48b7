"""Whisper: an encoder over a spectrogram, and a decoder that attends to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern.models.extend import (
    Attention,
    Block,
    Cache,
    Config,
    Encoded,
    EncoderBlock,
    EncoderSettings,
    Family,
    FullAttention,
    Layer,
    LayerNormSettings,
    Parts,
    PositionedDecoder,
    Stored,
    Weight,
    as_optional_array,
    block_rows,
    branch,
    count_layers,
    describe,
    is_at_hand,
    look_up,
    plain_mlp,
    read_activation,
)

_TAPS = 3
_EPSILON = 1e-5
_MOST_ENCODER_LAYERS = 256
_DEFAULTS = {"decoder_layers": 4, "eos_token_id": 50256}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(LayerNormSettings):
    encoder: EncoderSettings
    cross: EncoderSettings  # the decoder's attention to the encoder
    mels: int
    frames: int  # before the stride of 2

    @property
    def encoder_heads(self) -> int:
        return self.encoder.heads


def _side(config: Config, side: str, layers: int) -> EncoderSettings:
    features, heads = config.count("d_model", 384), config.count(f"{side}_attention_heads", 6)
    if features % heads:
        raise config.error(f"{side}_attention_heads, {heads}, must divide d_model, {features}.")
    return EncoderSettings(
        features=features,
        hidden_features=config.count(f"{side}_ffn_dim", 1536),
        heads=heads,
        head_dim=features // heads,
        layers=layers,
        activation=read_activation(config, "activation_function", "gelu"),
        epsilon=_EPSILON,
        biases=(True, False, True),
    )


def read(config: Config) -> Settings:
    config = config.under(_DEFAULTS)
    generation = config.file("generation_config.json")
    if (encoder_layers := config.count("encoder_layers", 4)) > _MOST_ENCODER_LAYERS:
        raise config.error(f"encoder_layers must be at most {_MOST_ENCODER_LAYERS}.")
    cross = _side(config, "decoder", count_layers(config, "decoder_layers"))
    return Settings(
        vocabulary_size=config.count("vocab_size", 51865),
        context_length=config.count("max_target_positions", 448),
        stop_tokens=generation.integers("eos_token_id") or config.integers("eos_token_id"),
        features=cross.features,
        hidden_features=cross.hidden_features,
        heads=cross.heads,
        key_heads=cross.heads,
        head_dim=cross.head_dim,
        layers=(Layer(None, None),) * cross.layers,
        activation=cross.activation,
        epsilon=_EPSILON,
        rope=None,
        query_key_value_bias=True,
        out_bias=True,
        mlp_bias=True,
        query_key_norm=False,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        needs_features=True,
        encoder=_side(config, "encoder", encoder_layers),
        cross=cross,
        mels=config.count("num_mel_bins", 80),
        frames=2 * config.count("max_source_positions", 1500),
    )


class Encoder(nnx.Module):
    def __init__(self, settings: Settings, make: Parts) -> None:
        own, features = settings.encoder, settings.features
        self.first = make.linear(settings.mels * _TAPS, features, use_bias=True)
        self.second = make.linear(features * _TAPS, features, use_bias=True)
        self.positions = make.embed(settings.frames // 2, features)
        self.layers = nnx.List([EncoderBlock(own, make) for _ in range(own.layers)])
        self.norm = make.layer_norm(features, _EPSILON)

    def __call__(self, x: Any) -> jax.Array:
        for stride, layer in enumerate((self.first, self.second), 1):
            x = jax.nn.gelu(layer(_windows(x, stride)), approximate=False)
        x = x + look_up(self.positions, np.arange(x.shape[1], dtype=np.int32)[None])
        for block in self.layers:
            x = block(x)
        return self.norm(x)


def _windows(x: Any, stride: int) -> jax.Array:
    """Each frame's channels with their neighbours', so that a convolution is a product."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    taps = jnp.stack([padded[:, tap : tap + x.shape[1] : stride] for tap in range(_TAPS)], -1)
    return taps.reshape(*taps.shape[:2], x.shape[2] * _TAPS)


class ListeningBlock(Block):
    def __init__(self, settings: Settings, layer: Layer, make: Parts) -> None:
        super().__init__(settings, layer, make, Attention, plain_mlp)
        self.attention.key = make.linear(settings.features, settings.features)
        self.cross_norm = settings.norm(make, settings.features)
        self.cross = FullAttention(settings.cross, make)
        self.memory: Any = nnx.data(None)
        self.state = Encoded(settings.heads, settings.head_dim, settings.frames // 2)

    def __call__(
        self, x: jax.Array, positions: Any, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        x, cache = branch(self.attention, x, positions, cache, norm=self.attention_norm, residual=x)
        if self.memory is None:
            query = self.cross.query(self.cross_norm(x))
            out, cache = self.state(query.reshape(*x.shape[:2], self.state.key_heads, -1), cache)
            x = branch(self.cross.out, out.reshape(query.shape), residual=x)
        else:
            x = x + self.cross(self.cross_norm(x), self.memory)
        return x + self.mlp(self.mlp_norm(x)), cache


class Whisper(PositionedDecoder):
    def __init__(self, settings: Settings, make: Parts) -> None:
        super().__init__(settings, make, ListeningBlock)
        self.encoder: Any = Encoder(settings, make)

    def _given(self, features: Any, batch: int) -> "Whisper":
        """A copy with no encoder, whose blocks hold the keys and values of these features."""
        memories = _memories(self, self._checked_features(features, batch))
        listening = jax.tree.map(lambda leaf: leaf, self)
        listening.encoder = None
        for block, memory in zip(listening.layers, memories, strict=True):
            block.memory = nnx.data(memory)
        return listening

    def _encoded(self, features: Any) -> list[tuple[jax.Array, jax.Array]]:
        heard = self.encoder(features)
        return [block.cross.keys_and_values(heard) for block in self.layers]

    def _checked_features(self, features: Any, *batch: int) -> Any:
        shape = *batch, self._config.frames, self._config.mels
        features = as_optional_array("features", features)
        if (
            features is None
            or features.shape != shape
            or jnp.issubdtype(features.dtype, jnp.integer)
        ):
            raise ValueError(
                f"features must be floats {list(shape)}, with frames before mels; got "
                f"{None if features is None else describe(features)}. Transformers' feature "
                "extractor gives such values, after .transpose(0, 2, 1)."
            )
        if is_at_hand(features) and not np.isfinite(np.asarray(features)).all():
            raise ValueError("features holds NaN or infinity.")
        return features


_memories = jax.jit(Whisper._encoded)


def _attention_names(ours: str, theirs: str) -> dict[str, str]:
    letters = {"query": "q", "key": "k", "value": "v", "out": "out"}
    names = {f"{ours}.{name}": f"{theirs}.{letter}_proj" for name, letter in letters.items()}
    return names | {f"{ours}_norm": f"{theirs}_layer_norm"}


def _weights() -> Iterator[Weight]:
    block = _attention_names("attention", "self_attn")
    block |= {"mlp.up": "fc1", "mlp.down": "fc2", "mlp_norm": "final_layer_norm"}
    for path, side, heads, names in (
        ("", "decoder", "key_heads", block | _attention_names("cross", "encoder_attn")),
        ("encoder.", "encoder", "encoder_heads", block),
    ):
        names = {ours: f"model.{side}.layers.*.{theirs}" for ours, theirs in names.items()}
        yield from block_rows(f"{path}layers.*", names, heads)
        yield Weight(f"{path}positions", f"model.{side}.embed_positions", quantize=False)
        yield Weight(f"{path}norm", f"model.{side}.layer_norm")
    for number, name in enumerate(("first", "second"), 1):
        taps = Stored(
            f"model.encoder.conv{number}",
            read=lambda kernel, _: kernel.reshape(len(kernel), -1),
            write=lambda kernel, _: kernel.reshape(len(kernel), -1, _TAPS),
        )
        yield Weight(f"encoder.{name}", taps, quantize=False)
    yield Weight("embed", "model.decoder.embed_tokens", axes=("vocabulary", None))
    yield Weight("head", "proj_out", axes=(None, "vocabulary"), tied_to="embed")


FAMILY = Family(
    "whisper",
    ["WhisperForConditionalGeneration"],
    read,
    Whisper,
    tuple(_weights()),
    files=("generation_config.json", "preprocessor_config.json", "processor_config.json"),
)
