"""Runs a Llama checkpoint in llama.cpp, quantized by llama.cpp itself.

For a fair peer, build llama-cpp-python from its source package on the machine that is measured.
"""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open


def gguf_file(name: str, kind: str, folder: Path) -> Path:
    """The hub model as a GGUF file of a type such as "F32" or "Q4_K_M", made on first use."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name.replace('/', '--')}-{kind}.gguf"
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if kind == "F32":
        _convert(name, partial)
    else:
        quantize(gguf_file(name, "F32", folder), partial, kind)
    return partial.rename(path)


def quantize(source: Path, path: Path, kind: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    settings.allow_requantize = True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source}.")


def weight_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _convert(name: str, path: Path) -> None:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, name, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(hf_hub_download(name, "model.safetensors"), "numpy") as file:
        for key in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(key).astype(np.float32)
            if count := {"q_proj": heads, "k_proj": key_heads}.get(key.split(".")[-2]):
                # llama.cpp rotates neighbouring features, and Transformers the two halves.
                halves = tensor.reshape(count, 2, -1, tensor.shape[1])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), tensor)
    finish(writer)


def _add_tokenizer(writer: gguf.GGUFWriter, name: str, config: dict) -> None:
    """As SmolLM2's. It only makes the file whole: both libraries are given the same tokens."""
    tokenizer, settings = (
        json.loads(Path(hf_hub_download(name, file)).read_text("utf-8"))
        for file in ("tokenizer.json", "tokenizer_config.json")
    )
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    if len(ids) != config["vocab_size"] or "SmolLM" not in name:
        writer.add_tokenizer_model("none")
        return
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, state: ctypes.c_void_p) -> None:
    pass


llama_cpp.llama_log_set(_silence, None)


class Peer:
    """Calls the C API directly, as llama-bench does, with flash attention on.

    With `exact`, it is off and the cache is float32, so that nothing is rounded to 16 bits.
    """

    def __init__(
        self, path: Path, threads: int, context: int = 1024, exact: bool = False, sequences: int = 1
    ) -> None:
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = context, sequences
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        if exact:
            settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
            settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(context, 0, 1)
        self._length = 0

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._length = 0

    def extend(self, tokens: list[int], outputs: int = 1) -> np.ndarray:
        """The logits after each of the last `outputs` tokens, valid until the next call."""
        return self.extend_each([tokens], outputs)

    def extend_each(self, rows: list[list[int]], outputs: int = 1) -> np.ndarray:
        """As `extend`, for each sequence. The rows are equally long."""
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for sequence, tokens in enumerate(rows):
            for i, token in enumerate(tokens, sequence * width):
                batch.token[i], batch.pos[i] = token, self._length + i % width
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.logits[i] = i % width >= width - outputs
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode.")
        self._length += width
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(rows) * outputs, self._vocabulary))


def system_info() -> str:
    return f"{llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}"
