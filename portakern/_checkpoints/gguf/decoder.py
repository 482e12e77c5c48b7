"""Reads a decoder's config from a GGUF file, and gives its tensors Transformers' names."""

import re
from collections.abc import Iterable, Iterator

from portakern._checkpoints.config import Config, Experts, Layer, stretched
from portakern._checkpoints.gguf.blocks import Tensor
from portakern._checkpoints.gguf.container import Container
from portakern._checkpoints.gguf.metadata import Metadata
from portakern._checkpoints.gguf.rope import read_rope
from portakern._checkpoints.gguf.token_types import read_vocabulary

_ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe")  # Mistral and Mixtral are "llama"
_EMBEDDING, _DIVISORS = "token_embd.weight", "rope_freqs.weight"
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_EXPERTS = {f"ffn_{n}_exps.weight": f"mlp.experts.{n}_proj" for n in ("gate", "up", "down")}
# Keys that would change the logits, with the values that do not.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_weights_scale": (0, 1),
}


def read_decoder(container: Container) -> tuple[Config, dict[str, Tensor]]:
    architecture = Metadata(container, "general").one_of("architecture", None, _ARCHITECTURES)
    config = _config(container, architecture)
    _require(container, _needed(config))
    permuted = {"attn_q": config.heads, "attn_k": config.key_heads}
    tensors = {}
    for name, stored in container.tensors.items():
        if name == _DIVISORS:
            continue
        if (theirs := _transformers_name(name)) is None:
            raise ValueError(f"{stored.path}: tensor {name} is not supported for {architecture}.")
        heads = permuted.get(name.split(".")[-2]) if architecture == "llama" else None
        tensors[theirs] = Tensor(stored, heads)
    return config, tensors


def _needed(config: Config) -> Iterator[str]:
    """The loader would miss these too, but under names that the file does not use."""
    yield "output_norm.weight"
    for index, layer in enumerate(config.layers):
        attention = ["attn_q", "attn_k", "attn_v"]
        mlp = [f"ffn_{name}{'_exps' if layer.experts else ''}" for name in ("gate", "up", "down")]
        weights = ["attn_norm", *attention, "attn_output", "ffn_norm", *mlp]
        weights += ["attn_q_norm", "attn_k_norm"] * config.query_key_norm
        weights += ["ffn_gate_inp"] if layer.experts else []
        biases = attention * config.query_key_value_bias + ["attn_output"] * config.out_bias
        biases += mlp if config.mlp_bias and not layer.experts else []
        yield from (f"blk.{index}.{name}.weight" for name in weights)
        yield from (f"blk.{index}.{name}.bias" for name in biases)


def _require(container: Container, names: Iterable[str]) -> None:
    for name in names:
        if name not in container.tensors:
            raise ValueError(f"{container.path} lacks tensor {name}.")


def _transformers_name(name: str) -> str | None:
    match = re.fullmatch(r"(?:blk\.([0-9]+)\.)?((\w+)\.(weight|bias))", name)
    if match is None:
        return None
    layer, whole, stem, suffix = match.groups()
    if layer is None:
        return f"{_OUTER[stem]}.{suffix}" if stem in _OUTER else None
    inner = f"{_INNER[stem]}.{suffix}" if stem in _INNER else _EXPERTS.get(whole)
    return inner and f"model.layers.{layer}.{inner}"


def _config(container: Container, architecture: str) -> Config:
    settings, tensors = Metadata(container, architecture), container.tensors
    for key, neutral in _NEUTRAL.items():
        if key in settings and settings.get(key) not in neutral:
            raise settings.error(f"{key} is not supported; got {settings.get(key)!r}.")
    features, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    key_heads = settings.count("attention.head_count_kv", heads)
    if heads % key_heads:
        raise settings.error(
            f"attention.head_count_kv, {key_heads}, must divide the {heads} heads."
        )
    head_dim = settings.count("attention.key_length", features // heads)
    if head_dim % 2 or settings.count("attention.value_length", head_dim) != head_dim:
        raise settings.error(
            f"attention.key_length, {head_dim}, must be even, and the value's too."
        )

    # The layers are built before their tensors are matched, so the file must bound their number.
    layers = settings.count("block_count")
    _require(container, [_EMBEDDING])
    _require(container, (f"blk.{index}.attn_q.weight" for index in range(layers)))
    divisors = Tensor(tensors[_DIVISORS]) if _DIVISORS in tensors else None
    rope = read_rope(settings, head_dim, divisors)
    experts = _experts(settings)
    return Config(
        vocabulary_size=tensors[_EMBEDDING].shape[0],
        context_length=stretched(settings.count("context_length"), rope),
        stop_tokens=read_vocabulary(Metadata(container, "tokenizer.ggml")).stops,
        features=features,
        hidden_features=settings.count("feed_forward_length"),
        heads=heads,
        key_heads=key_heads,
        head_dim=head_dim,
        layers=tuple(
            Layer(None, None if f"blk.{index}.ffn_up.weight" in tensors else experts)
            for index in range(layers)
        ),
        activation="silu",
        epsilon=settings.number("attention.layer_norm_rms_epsilon", 0, above=0),
        rope=rope,
        query_key_value_bias="blk.0.attn_q.bias" in tensors,
        out_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        query_key_norm=architecture.startswith("qwen3"),
        tied_embeddings="output.weight" not in tensors,
    )


def _experts(settings: Metadata) -> Experts | None:
    if not (count := settings.count("expert_count", 0, least=0)):
        return None
    if (top_k := settings.count("expert_used_count")) > count:
        raise settings.error(f"expert_used_count, {top_k}, is more than the {count} experts.")
    hidden = settings.count("expert_feed_forward_length", settings.count("feed_forward_length"))
    return Experts(count, top_k, hidden, settings.flag("expert_weights_norm", True))
