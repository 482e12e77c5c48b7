"""Reads a GGUF file's keys as the config.json that Transformers would have."""

from typing import Any

from portakern._checkpoints.gguf.file import GgufFile
from portakern._checkpoints.gguf.rope import read_rope

# Keys that would change the logits, with the values that do not.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_weights_scale": (0, 1),
}


def biases_in(file: GgufFile) -> dict[str, bool]:
    """The keys that only the tensors show."""
    return {
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }


def config_from_gguf(
    file: GgufFile, *, own: tuple[str, ...] = (), in_each_layer: str = "attn_q"
) -> dict[str, Any]:
    """The keys that Llama and its kin share.

    Args:
      file: whose tensor of RoPE's divisors is taken out.
      own: the keys that the family reads itself. Others that change the logits are refused.
      in_each_layer: a weight by which the file bears out its number of layers.
    """
    settings, tensors = file.settings, file.tensors
    for key, neutral in _NEUTRAL.items():
        if key in settings and key not in own and settings.get(key) not in neutral:
            raise settings.error(f"{key} is not supported; got {settings.get(key)!r}.")
    features, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    key_heads = settings.count("attention.head_count_kv", heads)
    if heads % key_heads:
        raise settings.error(
            f"attention.head_count_kv, {key_heads}, must divide the {heads} heads."
        )
    config: dict[str, Any] = {
        "vocab_size": file.require("token_embd.weight").shape[0],
        "max_position_embeddings": settings.count("context_length"),
        "eos_token_id": list(file.stop_tokens()) or None,
        "hidden_size": features,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": settings.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    for index in range(settings.count("block_count")):
        file.require(f"blk.{index}.{in_each_layer}.weight")
    if "attention.layer_norm_rms_epsilon" not in own:
        config["rms_norm_eps"] = settings.number("attention.layer_norm_rms_epsilon", 0, above=0)
    if "rope" not in own:
        head_dim = settings.count("attention.key_length", features // heads)
        if head_dim % 2 or settings.count("attention.value_length", head_dim) != head_dim:
            raise settings.error(
                f"attention.key_length, {head_dim}, must be even, and the value's too."
            )
        rope = read_rope(settings, head_dim, tensors.pop("rope_freqs.weight", None))
        config |= {"head_dim": head_dim, "rope_parameters": dict(rope)}
    if count := settings.count("expert_count", 0, least=0):
        if (top_k := settings.count("expert_used_count")) > count:
            raise settings.error(f"expert_used_count, {top_k}, is more than the {count} experts.")
        hidden = settings.count("expert_feed_forward_length", settings.count("feed_forward_length"))
        config |= {
            "num_local_experts": count,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": hidden,
        }
    return config
