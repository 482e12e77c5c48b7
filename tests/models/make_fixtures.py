"""Makes the tiny checkpoints in `fixtures/`, and Transformers' logits and continuations for them.

It needs the `bench` extra. Run it from anywhere: python tests/models/make_fixtures.py
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FIXTURES = Path(__file__).parent / "fixtures"
SIZES = {
    "vocab_size": 260,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
# Between them they use every setting that changes the logits.
CHECKPOINTS = {
    "llama": {
        "rope_parameters": {**LLAMA3, ORIGINAL: 32, "rope_theta": 500.0},
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "mistral": {
        "sliding_window": 7,
        "head_dim": 16,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 16,
        "rms_norm_eps": 1e-2,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256, "rope_theta": 1e4},
    },
    "mixtral": {"num_local_experts": 4, "intermediate_size": 24},
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [0],
    },
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def make_checkpoint(name, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        # Large enough that every weight, bias and scale shows in the logits.
        parameter.data.normal_(1.0 if "norm" in key else 0.0, 0.2)
    stored = torch.float16 if name == "qwen2" else torch.bfloat16
    shard_size = "40KB" if name == "mistral" else "1GB"
    model.to(stored).save_pretrained(FIXTURES / name, max_shard_size=shard_size)

    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=torch.float32)
    tokens = torch.randint(0, 256, (2, 20))
    result = model(tokens, labels=tokens)
    continued = tokens
    for _ in range(8):
        continued = torch.cat([continued, model(continued).logits[:, -1:].argmax(-1)], 1)
    arrays = {
        "tokens": tokens,
        "logits": result.logits,
        "loss": result.loss,
        "greedy": continued[:, 20:],
    }
    np.savez(FIXTURES / name / "expected.npz", **{key: a.numpy() for key, a in arrays.items()})


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(FIXTURES / "llama")


def record_pretrained():
    """Every 61st logit, which keeps the file small."""
    question = [{"role": "user", "content": "What is the capital of France?"}]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    logits = model(tokens).logits[..., ::61]
    np.savez(FIXTURES / "smollm2.npz", tokens=tokens.numpy(), logits=logits.numpy())


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    with torch.no_grad():
        for name, settings in CHECKPOINTS.items():
            make_checkpoint(name, settings)
        make_tokenizer()
        record_pretrained()
