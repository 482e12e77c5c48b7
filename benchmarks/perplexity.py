"""Perplexity and size of each weight format beside llama.cpp's, on the same tokens.

As llama-perplexity does, it scores the second half of each chunk of 512 tokens.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import llama_cpp_peer
import numpy as np
import timing

import portakern as pk

CHUNK = 512
SCORED = CHUNK // 2
PEER_TYPES = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}


def perplexity(last_logits: Callable[[np.ndarray], np.ndarray], chunks: np.ndarray) -> float:
    losses = []
    for chunk in chunks:
        logits = np.asarray(last_logits(chunk), np.float64)[:-1]
        logits -= logits.max(-1, keepdims=True)
        chosen = logits[np.arange(SCORED - 1), chunk[-SCORED + 1 :]]
        losses.append(np.log(np.exp(logits).sum(-1)) - chosen)
    return float(np.exp(np.mean(losses)))


def our_logits(model: Callable[[np.ndarray], jax.Array], chunk: np.ndarray) -> np.ndarray:
    return np.asarray(model(chunk[None]))[0, -SCORED:]


def peer_logits(peer: llama_cpp_peer.Peer, chunk: np.ndarray) -> np.ndarray:
    peer.reset()
    return peer.extend(chunk.tolist(), SCORED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as the test split of WikiText-2")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--gguf-folder", type=Path, default=Path(tempfile.gettempdir(), "gguf"))
    arguments = parser.parse_args()
    tokens = pk.models.load_tokenizer(arguments.model).encode(arguments.text.read_text("utf-8"))
    if len(tokens) < arguments.chunks * CHUNK:
        parser.error(f"the text has only {len(tokens) // CHUNK} chunks of {CHUNK} tokens")
    chunks = np.reshape(tokens[: arguments.chunks * CHUNK], (-1, CHUNK))

    for name in arguments.formats:
        quantized = {"quantize": name, "input_format": "int8"}
        options = {"dtype": name} if name == "float32" else quantized
        model = pk.models.load(arguments.model, device="cpu", **options)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
        ours = perplexity(functools.partial(our_logits, model), chunks)
        path = llama_cpp_peer.gguf_file(arguments.model, PEER_TYPES[name], arguments.gguf_folder)
        peer = llama_cpp_peer.Peer(path, timing.threads())
        theirs = perplexity(functools.partial(peer_logits, peer), chunks)
        print(
            f"{name}: {ours:.2f} in {size / 1e6:.1f} MB; llama.cpp {PEER_TYPES[name]}: "
            f"{theirs:.2f} in {llama_cpp_peer.weight_bytes(path) / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
