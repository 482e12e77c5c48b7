"""Measures the peak memory of `pk.models.load`, on Linux.

    python benchmarks/loading.py                 # SmolLM2-135M, and quantized checkpoints
    python benchmarks/loading.py model.gguf      # any sources, as they are stored

Each load runs in a new process. Its peak is the resident memory beyond what the process held with
the library imported and the CPU backend started, so it includes any compiling. The limit is the
loaded size plus twice the largest tensor in float32, and the script fails if a load passes it.
"""

import argparse
import json
import math
import multiprocessing
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import portakern as pk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
# One layer of Llama 3 8B. The vocabulary is small, so the largest tensor is a quantized one.
FEATURES, HIDDEN, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 256, 128
CONFIGS = {
    "GPTQ, act-order": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "FP8, blocks": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def random_layer(method: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
    random, groups = np.random.default_rng(0), inputs // GROUP

    def words(*shape: int) -> np.ndarray:
        return random.integers(0, 2**31, shape, np.int32)

    def small_bytes(*shape: int) -> np.ndarray:
        return random.integers(0, 120, shape, np.uint8)

    if method == "fp8":
        return {
            "weight": small_bytes(outputs, inputs).view(jnp.float8_e4m3fn),
            "weight_scale_inv": np.ones((outputs // GROUP, groups), np.float32),
        }
    if method == "modelopt":
        return {
            "weight": small_bytes(outputs, inputs // 2),
            "weight_scale": small_bytes(outputs, inputs // 16).view(jnp.float8_e4m3fn),
            "weight_scale_2": np.ones((), np.float32),
        }
    shared = {"qzeros": words(groups, outputs // 8), "scales": np.ones((groups, outputs), "f2")}
    if method == "awq":
        return shared | {"qweight": words(inputs, outputs // 8)}
    return shared | {
        "qweight": words(inputs // 8, outputs),
        "g_idx": random.permutation(inputs) // GROUP,
    }


def write_checkpoint(folder: Path, quantization: dict[str, Any]) -> None:
    config = {
        "model_type": "llama",
        "hidden_size": FEATURES,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
        "quantization_config": quantization,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {"model.embed_tokens.weight": np.ones((VOCABULARY, FEATURES), np.float16)}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}.weight"] = np.ones(FEATURES, np.float16)
    matrices = {f"self_attn.{name}": (FEATURES, FEATURES) for name in "qo"}
    matrices |= {f"self_attn.{name}": (FEATURES, KEYS) for name in "kv"}
    matrices |= {f"mlp.{name}": (FEATURES, HIDDEN) for name in ("gate", "up")}
    for name, shape in (matrices | {"mlp.down": (HIDDEN, FEATURES)}).items():
        for part, array in random_layer(quantization["quant_method"], *shape).items():
            tensors[f"model.layers.0.{name}_proj.{part}"] = array
    save_file(tensors, folder / "model.safetensors")


def write_gguf(path: Path) -> None:
    """The same layer, with every matrix in Q4_K."""
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q4_K
    writer.add_block_count(1)
    writer.add_context_length(8192)
    writer.add_embedding_length(FEATURES)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(FEATURES, np.float32))
    matrices = {f"blk.0.attn_{name}": (FEATURES, FEATURES) for name in ("q", "output")}
    matrices |= {f"blk.0.attn_{name}": (KEYS, FEATURES) for name in "kv"}
    matrices |= {f"blk.0.ffn_{name}": (HIDDEN, FEATURES) for name in ("gate", "up")}
    matrices |= {"blk.0.ffn_down": (FEATURES, HIDDEN), "token_embd": (VOCABULARY, FEATURES)}
    for name, shape in matrices.items():
        # Small bytes make finite scales.
        size = gguf.quant_shape_to_byte_shape(shape, kind)
        blocks = np.random.default_rng(0).integers(0, 120, size, np.uint8)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(source: Any, options: dict[str, str]) -> tuple[int, int, int]:
    """The loaded size, the largest tensor in float32, and the peak."""
    load = pk.models.load
    pk.device.reset_peak_memory_stats("cpu")
    before = pk.device.memory_reserved("cpu")
    model = load(source, device="cpu", **options)
    peak = pk.device.max_memory_reserved("cpu") - before
    weights = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, pk.QuantizedArray))
    return sum(w.nbytes for w in weights), 4 * max(math.prod(w.shape) for w in weights), peak


def usual_cases() -> Iterator[tuple[str, Any, dict[str, str]]]:
    yield "SmolLM2-135M as stored", MODEL, {}
    yield "SmolLM2-135M in float32", MODEL, {"dtype": "float32"}
    for format in ("int8", "int4"):
        yield f"SmolLM2-135M to {format}", MODEL, {"quantize": format}
    with tempfile.TemporaryDirectory() as folder:
        pk.models.save(pk.models.load(MODEL, device="cpu", quantize="int4"), Path(folder, "saved"))
        yield "SmolLM2-135M saved as int4", Path(folder, "saved"), {}
        for name, quantization in CONFIGS.items():
            write_checkpoint(Path(folder), quantization)
            yield f"8B layer, {name}", folder, {}
        write_gguf(path := Path(folder, "layer.gguf"))
        yield f"8B layer, Q4_K in a file of {path.stat().st_size / MIB:.0f}", path, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="*", help="hub names, folders or .gguf files")
    parser.add_argument("--quantize", help="a format to load the sources into")
    arguments = parser.parse_args()
    options = {"quantize": arguments.quantize}
    cases = [(Path(source).name, source, options) for source in arguments.sources]

    report(cases or usual_cases())


def report(cases: Iterable[tuple[str, Any, dict[str, str]]]) -> None:
    print(f"jax {jax.__version__}; MiB")
    print(f"{'':40}{'loaded':>8}{'largest':>8}{'peak':>8}{'limit':>8}")
    over = []
    for name, source, options in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            loaded, largest, peak = process.submit(measure, source, options).result()
        limit = loaded + 2 * largest
        figures = "".join(f"{size / MIB:8.0f}" for size in (loaded, largest, peak, limit))
        print(f"{name:40}{figures}", flush=True)
        if peak > limit:
            over.append(name)
    if over:
        raise SystemExit(f"Over the limit: {'; '.join(over)}.")


if __name__ == "__main__":
    main()
