"""DeepSeek-V3 and R1: latent attention, and experts that are chosen by groups."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern.models.extend import (
    FROM_HIDDEN,
    INTO_HIDDEN,
    LATENT_WEIGHTS,
    Block,
    Config,
    Decoder,
    DecoderSettings,
    Family,
    GgufFile,
    LatentAttention,
    LatentSizes,
    Parts,
    RoutedExperts,
    config_from_gguf,
    decoder_weights,
    feed_forward,
    in_layer,
    read_decoder,
    read_experts,
    read_layers,
    read_rope,
    rope_from_gguf,
)

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rope_interleave": True,
}


@dataclasses.dataclass(frozen=True)
class GroupedRouting:
    """A token's experts come from its best groups. The bias sways the choice, not the weights."""

    top_k: int
    groups: int
    top_groups: int
    normalize: bool
    multiplier: float

    def __call__(self, logits: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(logits)
        grouped = (scores + bias[None]).reshape(len(scores), self.groups, len(bias) // self.groups)
        if self.top_groups < self.groups:
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), self.top_groups)
            is_open = jax.nn.one_hot(best, self.groups, dtype=bool).any(1)
            grouped = jnp.where(is_open[..., None], grouped, -jnp.inf)
        _, chosen = jax.lax.top_k(grouped.reshape(scores.shape), self.top_k)
        weights = jnp.take_along_axis(scores, chosen, -1)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
        return weights * self.multiplier, chosen


@dataclasses.dataclass(frozen=True)
class Settings(DecoderSettings):
    latent: LatentSizes
    routing: GroupedRouting | None
    shared_experts: int


def read(config: Config) -> Settings:
    fixed = {"num_key_value_heads": None, "head_dim": config.count("qk_rope_head_dim", 64)}
    config = config.under(_DEFAULTS, fixed | {"mlp_bias": False})
    latent = LatentSizes(
        query_rank=None if config.get("q_lora_rank") is None else config.count("q_lora_rank"),
        rank=config.count("kv_lora_rank", 512),
        plain_dim=config.count("qk_nope_head_dim", 128),
        value_dim=config.count("v_head_dim", 128),
        interleaved=config.flag("rope_interleave"),
    )
    rope, scale = read_rope(config), (latent.plain_dim + config.count("head_dim")) ** -0.5
    if rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    keys, hidden = (
        ["num_local_experts", "n_routed_experts"],
        config.count("moe_intermediate_size", 2048),
    )
    experts = read_experts(config, keys, hidden, config.flag("norm_topk_prob"))
    dense = config.count("first_k_dense_replace", 3, least=0)
    layers = read_layers(config, experts=lambda index: None if index < dense else experts)
    return read_decoder(
        config,
        Settings,
        layers=tuple(dataclasses.replace(layer, scale=scale) for layer in layers),
        rope=rope,
        latent=latent,
        routing=None if experts is None else _routing(config, experts),
        shared_experts=config.count("n_shared_experts", 1, least=0),
    )


def _routing(config: Config, experts: Any) -> GroupedRouting:
    groups, top_groups = config.count("n_group", 8), config.count("topk_group", 4)
    size, spare = divmod(experts.count, groups)
    if spare or top_groups > groups or (size < 2 and top_groups < groups):
        raise config.error(
            f"n_group, {groups}, must part the {experts.count} experts into equal groups of two or "
            f"more, and be at least topk_group, {top_groups}."
        )
    if experts.top_k > size * top_groups:
        raise config.error(f"topk_group, {top_groups}, leaves fewer than num_experts_per_tok.")
    multiplier = config.number("routed_scaling_factor", 2.5, above=0)
    return GroupedRouting(experts.top_k, groups, top_groups, experts.normalize_weights, multiplier)


def from_gguf(file: GgufFile) -> dict[str, Any]:
    settings, own = file.settings, ("rope", "expert_weights_scale")
    config = config_from_gguf(file, own=own, in_each_layer="attn_kv_a_mqa")
    # The converter omits the key if the config did. DeepSeek-V2 has no such bias.
    usual = 2 if any(name.endswith("exp_probs_b.bias") for name in file.tensors) else None
    settings.expect("expert_gating_func", usual, lambda x: x == 2, "2, DeepSeek-V3's sigmoid")
    rotated, size = settings.count("rope.dimension_count"), "attention.key_length"
    mla = "_mla" if f"{size}_mla" in settings else ""
    # The converter keeps a tenth of mscale_all_dim, and mscale is taken to be the same.
    growth = 10 * settings.number("rope.scaling.yarn_log_multiplier", 0, above=-1)
    settings.values.pop("rope.scaling.yarn_log_multiplier", None)
    rope = dict(rope_from_gguf(settings, rotated, None))
    if rope["rope_type"] == "yarn" and growth:
        rope |= {"mscale": growth, "mscale_all_dim": growth}
    count = config.pop("num_local_experts", 0)
    return config | {
        "n_routed_experts": count,
        "num_key_value_heads": config["num_attention_heads"],
        "rope_parameters": rope,
        "q_lora_rank": settings.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": settings.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": settings.count(size + mla, least=rotated + 1) - rotated,
        "v_head_dim": settings.count(f"attention.value_length{mla}"),
        "first_k_dense_replace": settings.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": settings.count("expert_shared_count", 0, least=0),
        "n_group": settings.count("expert_group_count", 1),
        "topk_group": settings.count("expert_group_used_count", 1),
        "routed_scaling_factor": settings.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": settings.flag("expert_weights_norm"),
    }


class Experts(RoutedExperts):
    """Routed experts, and an MLP that every token runs."""

    def __init__(self, settings: Settings, experts: Any, make: Parts) -> None:
        features, hidden, activation = (
            settings.features,
            experts.hidden_features,
            settings.activation,
        )
        sizes = features, hidden, experts.count, experts.top_k
        super().__init__(*sizes, make, activation=activation, route=settings.routing)
        self.router.dtype = jnp.promote_types(make.dtype, np.float32)
        self.choice_bias = make.parameter(experts.count)
        shared = settings.shared_experts * hidden
        self.shared = make.gated_mlp(features, shared, activation) if shared else None

    def __call__(self, x: jax.Array) -> jax.Array:
        routed = self.mix(x, self.choice_bias.get_value())
        return routed if self.shared is None else routed + self.shared(x)


def _mlp(settings: Settings, layer: Any, make: Parts) -> Any:
    if layer.experts is None:
        return feed_forward(settings, layer, make)
    return Experts(settings, layer.experts, make)


def module(settings: Settings, make: Parts) -> Decoder:
    return Decoder(settings, make, functools.partial(Block, attention=LatentAttention, mlp=_mlp))


WEIGHTS = decoder_weights(
    *LATENT_WEIGHTS,
    in_layer("mlp.choice_bias", "mlp.gate.e_score_correction_bias", "exp_probs_b.bias", cast=False),
    *(
        in_layer(f"mlp.shared.{x}", f"mlp.shared_experts.{x}_proj", f"ffn_{x}_shexp", axes)
        for x, axes in (("gate", INTO_HIDDEN), ("up", INTO_HIDDEN), ("down", FROM_HIDDEN))
    ),
)


def _drafting_layer(settings: Settings) -> str:
    """The layer after the last predicts a second token, and Transformers does without it too."""
    return rf"layers\.{len(settings.layers)}\.|rotary_emb\.inv_freq$"


FAMILY = Family(
    "deepseek_v3",
    ["DeepseekV3ForCausalLM"],
    read,
    module,
    WEIGHTS,
    gguf={"deepseek2": from_gguf},
    ignored=_drafting_layer,
)
