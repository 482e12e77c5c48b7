"""Prefill and decode speed beside llama.cpp, in turns, on the same threads."""

import argparse
import tempfile
from pathlib import Path

import llama_cpp_peer
import numpy as np
import timing

import portakern as pk

PEER_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}
PREFILL_TOKENS, DECODE_TOKENS = 512, 128
MODEL, GGUF_FOLDER = "HuggingFaceTB/SmolLM2-360M-Instruct", Path(tempfile.gettempdir(), "gguf")


def compare(
    name: str, quantize: str, rounds: int, folder: Path
) -> dict[str, dict[str, timing.Timing]]:
    model = pk.models.load(name, device="cpu", quantize=quantize, input_format="int8")
    path = llama_cpp_peer.gguf_file(name, PEER_TYPES[quantize], folder)
    peer = llama_cpp_peer.Peer(path, timing.threads())

    def ours(prompt: list[int], count: int) -> list[int]:
        new = pk.models.generate(model, [prompt], max_new_tokens=count, stop_tokens=())
        return new[0].tolist()

    def theirs(prompt: list[int], count: int) -> list[int]:
        peer.reset()
        new = [int(peer.extend(prompt).argmax())]
        while len(new) < count:
            new.append(int(peer.extend(new[-1:]).argmax()))
        return new

    tokenizer = pk.models.load_tokenizer(name)
    question = tokenizer.encode_chat("What is the capital of France?")
    for run in (ours, theirs):
        if "Paris" not in (answer := tokenizer.decode(run(question, 12))):
            raise RuntimeError(f"{run.__name__} answered {answer!r}.")

    # Each is a whole call, from an empty cache to the chosen tokens on the host.
    prompt = np.random.default_rng(0).integers(100, 30_000, PREFILL_TOKENS).tolist()
    work = {"prefill": (prompt, 1), "decode": (prompt[:1], DECODE_TOKENS)}
    return {
        phase: timing.in_turns(
            {"portakern": lambda a=args: ours(*a), "llama.cpp": lambda a=args: theirs(*a)}, rounds
        )
        for phase, args in work.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantize", choices=PEER_TYPES, default="int4")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--gguf-folder", type=Path, default=GGUF_FOLDER)
    arguments = parser.parse_args()
    results = compare(arguments.model, arguments.quantize, arguments.rounds, arguments.gguf_folder)
    print(f"{timing.machine()}\nllama-cpp-python {llama_cpp_peer.system_info()}")
    for (phase, times), count in zip(results.items(), (PREFILL_TOKENS, DECODE_TOKENS), strict=True):
        rates = (
            f"{n} {count / t.median:.1f} tokens/s (spread {t.spread:.0%})" for n, t in times.items()
        )
        ratio = times["llama.cpp"].median / times["portakern"].median
        print(f"{phase} of {count}: {', '.join(rates)}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
