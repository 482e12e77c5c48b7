"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the rest, and many experts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from portakern.models.extend import (
    FROM_HIDDEN,
    INTO_HEADS,
    INTO_HIDDEN,
    LINEAR_HEADS,
    Attention,
    Block,
    Cache,
    Config,
    Decoder,
    DeltaNetSettings,
    Family,
    GatedDeltaNet,
    GgufFile,
    Layer,
    OffsetRMSNorm,
    Parts,
    Stored,
    Weight,
    branch,
    config_from_gguf,
    count_layers,
    decoder_weights,
    feed_forward,
    in_layer,
    part,
    read_decoder,
    read_rope,
    rope_from_gguf,
    with_the_one,
)
from portakern.models.families.qwen3_moe import experts_by_layer
from portakern.nnx import MoE

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "moe_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
_LINEAR, _FULL = "linear_attention", "full_attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridLayer(Layer):
    is_linear: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(DeltaNetSettings):
    shared_hidden_features: int

    def norm(self, make: Parts, features: int) -> Any:
        return make.rms_norm(features, self.epsilon, OffsetRMSNorm)


def read(config: Config) -> Settings:
    config = config.under(_DEFAULTS, {"mlp_bias": False, "num_local_experts": None})
    key_heads = config.count("linear_num_key_heads", 16)
    if (heads := config.count("linear_num_value_heads", 32)) % key_heads:
        raise config.error(
            f"linear_num_key_heads, {key_heads}, must divide linear_num_value_heads, {heads}."
        )
    return read_decoder(
        config,
        Settings,
        layers=_layers(config),
        rope=read_rope(config, partial=True),
        query_key_norm=True,
        linear_key_heads=key_heads,
        linear_heads=heads,
        linear_key_dim=config.count("linear_key_head_dim", 128),
        linear_value_dim=config.count("linear_value_head_dim", 128),
        convolution_width=config.count("linear_conv_kernel_dim", 4),
        shared_hidden_features=config.count("shared_expert_intermediate_size", 512),
    )


def _layers(config: Config) -> tuple[HybridLayer, ...]:
    count, interval = count_layers(config), config.count("full_attention_interval", 4)
    kinds = config.expect(
        "layer_types",
        [_LINEAR if (index + 1) % interval else _FULL for index in range(count)],
        lambda x: isinstance(x, list) and len(x) == count and all(k in (_LINEAR, _FULL) for k in x),
        f"a list of {count} of {_LINEAR} or {_FULL}",
    )
    experts = experts_by_layer(config)
    return tuple(HybridLayer(None, experts(i), is_linear=x == _LINEAR) for i, x in enumerate(kinds))


def from_gguf(file: GgufFile) -> dict[str, Any]:
    settings = file.settings
    # A file of only experts need not give the size of a dense MLP.
    settings.values.setdefault("feed_forward_length", 1)
    settings.values.pop("rope.dimension_sections", None)  # They differ only for images.
    config = config_from_gguf(file, own=("rope",), in_each_layer="attn_norm")
    head_dim = settings.count("attention.key_length")
    rotated = settings.count("rope.dimension_count", head_dim)
    share = rotated / head_dim
    share = share if int(head_dim * share) == rotated else math.nextafter(share, 1)

    # Any last layers only guess tokens further ahead.
    blocks = config["num_hidden_layers"]
    count = blocks - settings.count("nextn_predict_layers", 0, least=0)
    unused = tuple(f"blk.{index}." for index in range(max(count, 0), blocks))
    file.tensors = {name: x for name, x in file.tensors.items() if not name.startswith(unused)}
    for name, tensor in file.tensors.items():
        if name.endswith("ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:
            matrix = dataclasses.replace(tensor.stored, shape=(1, *tensor.shape))
            file.tensors[name] = dataclasses.replace(tensor, stored=matrix)

    heads = settings.count("ssm.time_step_rank")
    kinds = [_LINEAR if f"blk.{index}.ssm_a" in file.tensors else _FULL for index in range(count)]
    config["num_experts"] = config.pop("num_local_experts", 0)
    return config | {
        "num_hidden_layers": count,
        "layer_types": kinds,
        "head_dim": head_dim,
        "rope_parameters": dict(rope_from_gguf(settings, rotated, None)),
        "partial_rotary_factor": share,
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "shared_expert_intermediate_size": settings.count(
            "expert_shared_feed_forward_length", settings.count("feed_forward_length")
        ),
    }


class GatedAttention(Attention):
    def __init__(self, settings: Settings, layer: Layer, make: Parts) -> None:
        super().__init__(settings, layer, make)
        wide = settings.heads * settings.head_dim
        self.gate = make.linear(settings.features, wide, settings.query_key_value_bias)

    def __call__(
        self,
        x: jax.Array,
        positions: Any,
        cache: Cache | None = None,
        *,
        norm: Any = None,
        residual: Any = None,
    ) -> tuple[jax.Array, Cache | None]:
        x = x if norm is None else norm(x)  # The gate reads it too.
        out, cache = self.attend(x, positions, cache)
        return branch(self.out, out * jax.nn.sigmoid(self.gate(x)), residual=residual), cache


class MoEWithGatedSharedExpert(MoE):
    shared: Any
    shared_gate: Any

    def __call__(self, x: Any) -> jax.Array:
        return super().__call__(x) + jax.nn.sigmoid(self.shared_gate(x)) * self.shared(x)


def _mixer(settings: Settings, layer: HybridLayer, make: Parts) -> Any:
    return (
        GatedDeltaNet(settings, make) if layer.is_linear else GatedAttention(settings, layer, make)
    )


def _mlp(settings: Settings, layer: Layer, make: Parts) -> Any:
    if (experts := layer.experts) is None:
        return feed_forward(settings, layer, make)
    features, activation = settings.features, settings.activation
    mlp = make.experts(
        *(features, experts.hidden_features, experts.count, experts.top_k),
        kind=MoEWithGatedSharedExpert,
        activation=activation,
        normalize_weights=experts.normalize_weights,
    )
    mlp.shared = make.gated_mlp(features, settings.shared_hidden_features, activation)
    mlp.shared_gate = make.linear(features, 1)
    return mlp


def module(settings: Settings, make: Parts) -> Decoder:
    return Decoder(settings, make, functools.partial(Block, attention=_mixer, mlp=_mlp))


def _in_each(heads: str, index: int, sizes: Callable[[Any], list[int]]) -> Any:
    """For `Stored.rows`: the tensor holds weights of these sizes for one head, then the next."""

    def rows(settings: Settings) -> np.ndarray:
        count, own = getattr(settings, heads), part(index, sizes)(settings)
        return np.arange(count * sum(sizes(settings))).reshape(count, -1)[:, own].reshape(-1)

    return rows


def _projection_sizes(settings: Settings) -> list[int]:
    keys, _, values = (size // settings.linear_key_heads for size in settings.channels)
    return [keys, keys, values, values]


def _gate_sizes(settings: Settings) -> list[int]:
    return [settings.linear_heads // settings.linear_key_heads] * 2


def channels_of(index: int) -> Any:
    """For `Stored.rows`: the query's, the key's or the value's, where they follow one another."""
    return part(index, lambda settings: settings.channels)


def _weights() -> Iterator[Weight]:
    for path, theirs, gguf in (
        ("attention_norm", "input_layernorm", "attn_norm"),
        ("mlp_norm", "post_attention_layernorm", "post_attention_norm"),
        ("attention.query_norm", "self_attn.q_norm", "attn_q_norm"),
        ("attention.key_norm", "self_attn.k_norm", "attn_k_norm"),
    ):
        yield in_layer(path, theirs, with_the_one(gguf))
    yield Weight("norm", "model.norm", with_the_one("output_norm"))

    for index, name in enumerate(("query", "gate")):
        rows = _in_each("heads", index, lambda settings: [settings.head_dim] * 2)
        forms = Stored("self_attn.q_proj", rows=rows), Stored("attn_q", rows=rows)
        yield in_layer(f"attention.{name}", *forms, INTO_HEADS)

    for name, axes in (("gate", INTO_HIDDEN), ("up", INTO_HIDDEN), ("down", FROM_HIDDEN)):
        names = f"mlp.shared_expert.{name}_proj", f"ffn_{name}_shexp"
        yield in_layer(f"mlp.shared.{name}", *names, axes)
    yield in_layer(
        "mlp.shared_gate", "mlp.shared_expert_gate", "ffn_gate_inp_shexp", quantize=False
    )

    for index, name in enumerate(("query", "key", "value", "gate")):
        rows = _in_each(LINEAR_HEADS, index, _projection_sizes)
        split = Stored("attn_qkv", rows=channels_of(index)) if index < 3 else "attn_gate"
        fused = Stored("linear_attn.in_proj_qkvz", rows=rows)
        yield in_layer(
            f"attention.to_{name}",
            fused,
            (split, Stored("ssm_in", rows=rows)),
            (None, LINEAR_HEADS),
        )
    for index, name in enumerate(("beta", "decay")):
        rows = _in_each(LINEAR_HEADS, index, _gate_sizes)
        forms = Stored("linear_attn.in_proj_ba", rows=rows), Stored("ssm_ba", rows=rows)
        yield in_layer(f"attention.to_{name}", *forms, (None, LINEAR_HEADS), quantize=False)
    taps = Stored(
        "linear_attn.conv1d.weight", read=lambda x, _: x[:, 0].T, write=lambda x, _: x.T[:, None]
    )
    yield in_layer("attention.convolution", taps, Stored("ssm_conv1d.weight", transposed=True))
    rate = Stored("ssm_a", read=lambda negated, _: np.log(-negated))
    yield in_layer("attention.log_rate", "linear_attn.A_log", rate)
    yield in_layer("attention.decay_bias", "linear_attn.dt_bias", "ssm_dt.bias")
    yield in_layer("attention.norm", "linear_attn.norm", "ssm_norm")
    yield in_layer("attention.to_out", "linear_attn.out_proj", "ssm_out", (LINEAR_HEADS, None))


FAMILY = Family(
    "qwen3_next",
    ["Qwen3NextForCausalLM"],
    read,
    module,
    decoder_weights(*_weights()),
    gguf={"qwen3next": from_gguf},
    ignored=rf"^mtp\.|{Family.ignored}",
)
