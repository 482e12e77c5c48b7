"""Perplexity and size of each weight format beside llama.cpp's, on the same tokens.

As llama-perplexity does, it scores the second half of each chunk of 512 tokens. Quantized weights
get int8 inputs. Each GGUF file is made by llama.cpp, and is then scored by both libraries.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import timing

import portakern as pk

CHUNK = 512
SCORED = CHUNK // 2


def perplexity(last_logits: Callable[[np.ndarray], np.ndarray], chunks: np.ndarray) -> float:
    losses = []
    for chunk in chunks:
        logits = np.asarray(last_logits(chunk), np.float64)[:-1]
        logits -= logits.max(-1, keepdims=True)
        chosen = logits[np.arange(SCORED - 1), chunk[-SCORED + 1 :]]
        losses.append(np.log(np.exp(logits).sum(-1)) - chosen)
    return float(np.exp(np.mean(losses)))


def report(name: str, score: float, size: int, remark: str = "") -> None:
    print(f"{name:18} {score:7.3f} in {size / 1e6:5.1f} MB{remark}", flush=True)


def ours(source: str | Path, chunks: np.ndarray, **options: str) -> tuple[float, int]:
    """The perplexity, and the bytes of the weights in memory."""
    model = pk.models.load(source, device="cpu", **options)
    score = perplexity(lambda chunk: np.asarray(model(chunk[None]))[0, -SCORED:], chunks)
    return score, sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def compare_gguf(kind: str, chunks: np.ndarray, arguments: argparse.Namespace) -> None:
    import llama_cpp_peer  # Here, so that the other formats need no llama.cpp.

    path = llama_cpp_peer.gguf_file(arguments.model, kind, arguments.gguf_folder)
    peer = llama_cpp_peer.Peer(path, arguments.peer_threads)

    def last_logits(chunk: np.ndarray) -> np.ndarray:
        peer.reset()
        return peer.extend(chunk.tolist(), SCORED)

    theirs = perplexity(last_logits, chunks)
    report(f"llama.cpp {kind}", theirs, llama_cpp_peer.weight_bytes(path))
    score, size = ours(path, chunks, input_format="int8")
    ratios = f"{score / theirs - 1:+.2%}, in {size / path.stat().st_size:.2f} times the file's size"
    report(f"portakern {kind}", score, size, f": {ratios}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as the test split of WikiText-2")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="*", default=["float32", "int8", "int4"])
    parser.add_argument("--gguf-types", nargs="*", default=["Q4_0", "Q4_K_M", "Q8_0"])
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--peer-threads", type=int, default=timing.threads())
    parser.add_argument("--gguf-folder", type=Path, default=Path(tempfile.gettempdir(), "gguf"))
    arguments = parser.parse_args(argv)
    tokens = pk.models.load_tokenizer(arguments.model).encode(arguments.text.read_text("utf-8"))
    if len(tokens) < arguments.chunks * CHUNK:
        parser.error(f"the text has only {len(tokens) // CHUNK} chunks of {CHUNK} tokens")
    chunks = np.reshape(tokens[: arguments.chunks * CHUNK], (-1, CHUNK))

    for name in arguments.formats:
        quantized = {"quantize": name, "input_format": "int8"}
        options = {"dtype": name} if name == "float32" else quantized
        report(f"portakern {name}", *ours(arguments.model, chunks, **options))
    for kind in arguments.gguf_types:
        compare_gguf(kind, chunks, arguments)


if __name__ == "__main__":
    main()
