"""Makes tiny checkpoints of the decoders that are not of Llama's shape, in `fixtures/`.

Transformers writes each, and its logits and continuation. With LLAMA_CPP set to a copy of
llama.cpp's source, its converter also writes the files in `fixtures_gguf/converted/`.
It needs the `bench` extra: python tests/models/make_family_fixtures.py [NAME...]
"""

import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HERE = Path(__file__).parent
ORIGINAL = "original_max_position_embeddings"
# The others drop a cap on the attention logits, and refuse odd sizes.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
COMMON = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {
    "hidden_size": 24,
    "intermediate_size": 38,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-2,
}
GPT2 = {"n_embd": 20, "n_head": 4, "n_layer": 2, "n_positions": 29, "layer_norm_epsilon": 1e-2}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 24, "rope_theta": 300.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.5, 3.0, 7.0],
    "partial_rotary_factor": 0.75,
    "rope_theta": 200.0,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.5,
}
GEMMA = {"head_dim": 10, "query_pre_attn_scalar": 7, "sliding_window": 5}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 10, "sliding_window": 6}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 14,
    "q_lora_rank": 18,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 10,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 1.5},
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5},
}
SECTIONS = {"rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [1, 1, 1]}}
SPARSE = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "shared_expert_intermediate_size": 14,
}
BLOCKS = {"hidden_size": 32, "intermediate_size": 32}  # which MXFP4 and Q8_0 need
# A name starts with its model_type. Between them they use every setting that changes the logits.
CHECKPOINTS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "gpt2-unscaled": {
        "scale_attn_weights": False,
        "n_inner": 26,
        "activation_function": "relu",
        "tie_word_embeddings": False,
    },
    "phi3": {
        "hidden_size": 40,
        "sliding_window": 6,
        "rope_parameters": {"rope_theta": 200.0, "partial_rotary_factor": 0.6},
    },
    # The continuation, from 20 tokens to 28, passes the length at which the factors change.
    "phi3-longrope": {"hidden_size": 32, "rope_parameters": LONGROPE, ORIGINAL: 23},
    "ministral": {
        "head_dim": 10,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "gemma2": GEMMA | CAPS | {"attention_bias": True},
    "gemma3_text": GEMMA
    | {
        "rope_parameters": GEMMA3_ROPE,
        "layer_types": ["full_attention", "sliding_attention"],
        "final_logit_softcapping": 3.0,
        "hidden_activation": "gelu",
    },
    "gemma3": GEMMA | {"rope_parameters": GEMMA3_ROPE, "sliding_window_pattern": 2},
    "gpt_oss": GPT_OSS
    | {"rope_parameters": YARN | {"truncate": False}, "swiglu_limit": 0.8, "swiglu_alpha": 1.2},
    "gpt_oss-mxfp4": GPT_OSS | BLOCKS | {"num_local_experts": 4},
    "deepseek_v3": DEEPSEEK | {"attention_bias": True},
    "qwen3_next": HYBRID
    | SPARSE
    | {"norm_topk_prob": False, "mlp_only_layers": [1], "attention_bias": True},
    "qwen3_5_text": HYBRID | SECTIONS | {"tie_word_embeddings": True},
    "qwen3_5": HYBRID | SECTIONS | {"linear_conv_kernel_dim": 4},
    "qwen3_5_moe_text": HYBRID | SECTIONS | SPARSE,
    "qwen3_5_moe": HYBRID | SECTIONS | SPARSE,
    "olmo2": {},  # for the example in docs/families.md
    "deepseek_v3-plain": DEEPSEEK
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "norm_topk_prob": False,
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_theta": 300.0},
    },
}
# These have only the settings that a GGUF file can hold.
NARROW = BLOCKS | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
WIDE = BLOCKS | {"head_dim": 16, "linear_value_head_dim": 8, "full_attention_interval": 2}
WIDE_SECTIONS = {"rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
CONVERTED = {
    "qwen3_next": HYBRID | SPARSE | WIDE,
    "qwen3_5_text": HYBRID | WIDE | WIDE_SECTIONS,
    "qwen3_5_moe_text": HYBRID | SPARSE | WIDE | WIDE_SECTIONS,
    "gpt2": {"n_embd": 32, "n_ctx": 29},
    "phi3": BLOCKS | {"rope_parameters": LONGROPE, ORIGINAL: 23, "sliding_window": 9},
    "granite": BLOCKS | GRANITE,
    "gemma2": NARROW | CAPS,
    "gemma3_text": NARROW
    | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE, "final_logit_softcapping": 3.0},
    "gpt_oss-mxfp4": CHECKPOINTS["gpt_oss-mxfp4"]
    | {"head_dim": 8, "rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": DEEPSEEK
    | BLOCKS
    | {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 8}
    | {"rope_parameters": YARN | {"mscale": 1.25, "mscale_all_dim": 1.25}},
}


def new_model(name, settings):
    model_type = name.partition("-")[0]
    values = json.loads(json.dumps(COMMON | (GPT2 if model_type == "gpt2" else SIZES) | settings))
    if model_type == "gemma3":
        vision = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        vision |= {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
        values = {"text_config": values, "vision_config": vision, "mm_tokens_per_image": 1}
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1}
        vision |= {"patch_size": 1, "out_hidden_size": 24, "num_position_embeddings": 4}
        config = transformers.AutoConfig.for_model(
            model_type, text_config=values, vision_config=vision
        )
        return transformers.AutoModelForImageTextToText.from_config(config)
    config = transformers.AutoConfig.for_model(model_type, **values)
    return transformers.AutoModelForCausalLM.from_config(config)


def fill(model):
    """With values that bfloat16 and Q8_0 hold exactly, along either axis."""
    for key, tensor in model.state_dict().items():
        is_scale = (
            "norm" in key.lower() or "ln_" in key
        ) and "gemma" not in model.config.model_type
        levels = (torch.randn(tensor.shape) * 45).round().clip(-127, 127)
        if tensor.ndim > 1:
            rows, columns = (torch.arange(size) for size in tensor.shape[-2:])
            levels[..., (rows[:, None] - columns) % 32 == 0] = 127
        tensor.copy_((levels / 256 + (is_scale and key.endswith("weight"))).bfloat16())


def pack_experts(model, folder):
    """In the released files' layout. Transformers unpacks MXFP4 on a CPU, but cannot pack it."""
    tensors = load_file(folder / "model.safetensors")
    for key, parameter in model.named_parameters():
        if key.endswith(("gate_up_proj", "down_proj")):
            count, inputs, outputs = tensors.pop(key).shape
            groups = (count, outputs, inputs // 32)
            blocks = torch.randint(0, 256, (*groups, 16), dtype=torch.uint8)
            scales = torch.randint(122, 125, groups, dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            parameter.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write(name, settings, folder):
    """Gives what Transformers computes from the folder."""
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    fill(model := new_model(name, settings))
    model.to(torch.bfloat16).save_pretrained(folder)
    model = type(model).from_pretrained(folder, dtype=torch.float32, **EAGER)
    if name.endswith("mxfp4"):
        pack_experts(model, folder)
    tokens = continued = torch.randint(3, COMMON["vocab_size"], (2, 20))
    result = model(tokens, labels=tokens)
    for _ in range(8):
        continued = torch.cat([continued, model(continued).logits[:, -1:].argmax(-1)], 1)
    arrays = {"tokens": tokens, "logits": result.logits, "loss": result.loss}
    arrays |= {"greedy": continued[:, 20:], "later_logits": model(continued).logits[:, -1]}
    return {key: array.numpy() for key, array in arrays.items()}


def convert(folder, path):
    """As convert_hf_to_gguf.py does, but with no vocabulary."""
    source = Path(os.environ["LLAMA_CPP"])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    vocabulary = {str(token): token for token in range(COMMON["vocab_size"])}
    definition = {"model": {"vocab": vocabulary}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(definition))  # Gemma 3's counts its tokens.
    kind = conversion.get_model_class(architecture)
    kind.no_mtp = architecture.startswith("Qwen3")  # Transformers writes no drafting layer.
    writer = kind(folder, gguf.LlamaFileType.MOSTLY_Q8_0, path)
    writer.set_vocab = writer._set_vocab_none
    writer.write()


def record_gpt2():
    """Every 61st logit of the real model, which keeps the file small."""
    name = "openai-community/gpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.tensor([tokens])
    greedy = model.generate(tokens, max_new_tokens=8, do_sample=False)[:, -8:]
    arrays = {"tokens": tokens, "logits": model(tokens).logits[..., ::61], "greedy": greedy}
    np.savez(HERE / "fixtures" / "gpt2.npz", **{key: a.numpy() for key, a in arrays.items()})


def main(names):
    for name in (name for name in CHECKPOINTS if not names or name in names):
        folder = HERE / ("example" if name == "olmo2" else "fixtures") / name
        np.savez(folder / "expected.npz", **write(name, CHECKPOINTS[name], folder))
    for name in (name for name in CONVERTED if not names or name in names):
        if "LLAMA_CPP" in os.environ:
            (path := HERE / "fixtures_gguf" / "converted" / name).parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                np.savez(path, **write(name, CONVERTED[name], Path(scratch) / name))
                convert(Path(scratch) / name, path.with_suffix(".gguf"))
    if not names:
        record_gpt2()


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:])
