"""Makes `fixtures_gguf/`: tiny models quantized by llama.cpp, with its own logits and tokens.

It needs llama-cpp-python, and tokenizers before version 1, which can train a vocabulary.
Run it from anywhere: python tests/models/make_gguf_fixtures.py
"""

import ctypes
import json
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import llama_cpp_peer as peer

FOLDER = Path(__file__).parent / "fixtures_gguf"
TEXTS = [
    "Hello world, it's a GGUF file. I'LL say: HelloWorld isn't camelCase!",
    "  two spaces,   three,\ttabs\n\nand lines \r\n end       ",
    "In 2024 there were 1234567 of 3.14% (x+y)/z... a/b.\n/c",
    "naïve café 猫と犬 🦙 ½",
    "<s>user: hi</s> then <tool>a<|im_end|>",
    " ",
    "",
]
SPLITTERS = (
    *("llama-bpe", "llama3", "llama-v3", "falcon3", "smaug-bpe", "dbrx", "qwen2"),
    *("deepseek-r1-qwen", "smollm", "starcoder", "refact", "gpt-2", "olmo", "tekken"),
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %} bot:"
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|im_end|>": 3, "<tool>": 4}
VOCABULARY = 400
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
# Between them they use every setting that changes the logits.
MODELS = {
    "llama": {"kind": "Q4_0", "tokenizer": "llama-bpe", "tied": True, "bias": True, "freqs": True},
    "mixtral": {"kind": "Q5_1", "tokenizer": "spm", "experts": 3, "scaling": {"factor": 2.0}},
    "qwen2": {"kind": "Q4_1", "tokenizer": "qwen2", "bias": True, "tied": True},
    "qwen3": {"kind": "Q4_K_M", "tokenizer": "qwen2", "scaling": YARN, "hidden": 256},
    "qwen3moe": {"kind": "Q5_0", "tokenizer": "smollm", "experts": 4, "tied": True},
}


def learned_merges(pre_tokenizer, texts, size, alphabet=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), model["merges"]


def add_tokenizer(writer, name):
    room, texts = VOCABULARY - len(ADDED), TEXTS[:3]
    if name == "spm":
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        pieces, _ = learned_merges(pre_tokenizers.Metaspace(split=False), texts, room - 256)
        tokens, kinds = [*fallback, *pieces], [6] * 256 + [1] * len(pieces)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(index) for index in range(VOCABULARY)])
    else:
        # Merges that cross every kind of boundary, so each way of splitting gives other tokens.
        whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        texts = [text[i : i + 3] for text in texts for i in range(len(text))]
        tokens, merges = learned_merges(whole, texts, room - 1, whole.alphabet())
        tokens, kinds = [*tokens, "Ġworld"], [1] * room  # No merge makes the last.
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    assert len(tokens) == room
    writer.add_token_list([*ADDED, *tokens])
    writer.add_token_types([*ADDED.values(), *kinds])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)


def llama3_divisors(base, head_dim, factor=8.0, low=1.0, high=6.0, context=48):
    turns = context * base ** (-np.arange(0, head_dim, 2) / head_dim) / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)


def write_floats(path, name, tokenizer, experts=0, hidden=32, scaling=None, **has):
    architecture = "llama" if name == "mixtral" else name
    features, heads, key_heads, layers = 64, 4, 2, 2
    head_dim = 32 if name.startswith("qwen3") else 16
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(features)
    writer.add_feed_forward_length(96 if name == "qwen3moe" else hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_freq_base(500.0)
    writer.add_layer_norm_rms_eps(1e-2)
    for key, value in (scaling or {}).items():
        writer.add_key_value(
            f"{architecture}.rope.scaling.{key}",
            value,
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
        )
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if name == "qwen3moe":
        writer.add_expert_feed_forward_length(hidden)
    add_tokenizer(writer, tokenizer)

    shapes = {"token_embd.weight": (VOCABULARY, features), "output_norm.weight": (features,)}
    shapes |= {} if has.get("tied") else {"output.weight": (VOCABULARY, features)}
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    for index in range(layers):
        block = {
            "attn_norm": (features,),
            "attn_q": (heads * head_dim, features),
            "attn_k": (key_heads * head_dim, features),
            "attn_v": (key_heads * head_dim, features),
            "attn_output": (features, heads * head_dim),
            "ffn_norm": (features,),
            f"ffn_gate{suffix}": (*stack, hidden, features),
            f"ffn_up{suffix}": (*stack, hidden, features),
            f"ffn_down{suffix}": (*stack, features, hidden),
        }
        block |= {"ffn_gate_inp": (experts, features)} if experts else {}
        if name.startswith("qwen3"):
            block |= {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}
        shapes |= {f"blk.{index}.{key}.weight": shape for key, shape in block.items()}
        if has.get("bias"):
            shapes |= {f"blk.{index}.attn_{x}.bias": block[f"attn_{x}"][:1] for x in "qkv"}
    random = np.random.default_rng(0)
    for key, shape in shapes.items():
        writer.add_tensor(key, random.normal(float("norm" in key), 0.2, shape).astype(np.float32))
    if has.get("freqs"):
        writer.add_tensor("rope_freqs.weight", llama3_divisors(500.0, head_dim))
    peer.finish(writer)


def record_logits(path, scratch):
    """From the file's values as floats, since llama.cpp rounds the inputs of a quantized weight."""
    peer.quantize(path, scratch, "F32")
    tokens = np.random.default_rng(1).integers(0, VOCABULARY, 24)
    logits = peer.Peer(scratch, 1, 256, exact=True).extend(tokens.tolist(), 4)
    return {f"{path.stem}.tokens": tokens, f"{path.stem}.logits": logits.copy()}


def record_tokens(name, scratch):
    write_floats(scratch, "llama", name)
    model = llama_cpp.Llama(str(scratch), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in TEXTS]


def write_types(path):
    """One tensor of each type, straight from ggml's quantizer."""
    library = next(Path(llama_cpp.__file__).parent.glob("lib/*ggml-base.*"))
    quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = (ctypes.c_int, pointer, pointer, size, size, size, pointer)
    random = np.random.default_rng(2)
    values = (random.normal(0, 1, (20, 512)) * random.lognormal(-3, 1, (20, 512))).astype("f4")
    values[3], values[4], values[5] = 0, np.abs(values[4]) + 1, values[5] * 1e-4
    writer = gguf.GGUFWriter(path, "other")
    for name in "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K Q2_K".split():  # noqa: SIM905
        kind = gguf.GGMLQuantizationType[name]
        rows = values[:6] if "F" in name else values
        data = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
        quantize(kind, rows.ctypes.data, data.ctypes.data, 0, *rows.shape, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    peer.finish(writer)


def main(scratch):
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    write_types(FOLDER / "types.gguf")
    arrays = {}
    for name, settings in MODELS.items():
        write_floats(scratch / f"{name}.gguf", name, **settings)
        peer.quantize(scratch / f"{name}.gguf", FOLDER / f"{name}.gguf", settings["kind"])
        arrays |= record_logits(FOLDER / f"{name}.gguf", scratch / f"{name}-floats.gguf")
    np.savez(FOLDER / "logits.npz", **arrays)
    tokens = {name: record_tokens(name, scratch / f"{name}.vocab") for name in ("spm", *SPLITTERS)}
    (FOLDER / "tokens.json").write_text(json.dumps({"texts": TEXTS, "tokens": tokens}) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
