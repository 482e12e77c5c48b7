"""The share of rounding's added loss that is left after calibration.

The start of the text is scored as in perplexity.py, and the chunks after it calibrate. Unrelated
text is scored too, which shows how much of the gain belongs to the calibration's subject.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from perplexity import CHUNK, SCORED

import portakern as pk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@jax.jit
def _chunk_loss(model: Any, chunk: np.ndarray) -> jax.Array:
    return model.loss(chunk[None], np.arange(CHUNK)[None] > SCORED)


def _chunks(model: str, text: str, count: int) -> np.ndarray:
    tokens = pk.models.load_tokenizer(model).encode(text)
    if len(tokens) < count * CHUNK:
        raise SystemExit(f"a text has {len(tokens) // CHUNK} chunks of {CHUNK} tokens, not {count}")
    return np.reshape(tokens[: count * CHUNK], (-1, CHUNK))


def compare(
    text: Path,
    unrelated: Path | None = None,
    model: str = MODEL,
    format: str = "int4",
    chunks: int = 16,
    calibration_chunks: int = 32,
) -> None:
    related = _chunks(model, text.read_text("utf-8"), chunks + calibration_chunks)
    other = unrelated.read_text("utf-8") if unrelated else "\n".join(topics.values())
    scored = {"same source": related[:chunks], "unrelated": _chunks(model, other, chunks)}
    ways: dict[str, dict[str, Any]] = {
        "float32": {"dtype": "float32"},
        "rounded": {"quantize": format},
        "calibrated": {"quantize": format, "calibration": related[chunks:]},
    }
    losses: dict[str, list[float]] = {name: [] for name in scored}
    for way, options in ways.items():
        start, cpu_start = time.perf_counter(), time.process_time()
        loaded = pk.models.load(model, device="cpu", **options)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        print(f"{way}: loaded in {seconds:.0f} s, with {cpu_seconds:.0f} s of CPU time", flush=True)
        for name, rows in scored.items():
            losses[name].append(float(np.mean([_chunk_loss(loaded, row) for row in rows])))
    print(f"{'perplexity':12}", *(f"{name:>10}" for name in (*ways, "share left")))
    for name, (exact, rounded, calibrated) in losses.items():
        cells = (*map(math.exp, losses[name]), (calibrated - exact) / (rounded - exact))
        print(f"{name:12}", *(f"{cell:10.2f}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("text", type=Path, help="such as the test split of WikiText-2")
    parser.add_argument("--unrelated", type=Path, help="by default, Python's language reference")
    parser.add_argument("--model")
    parser.add_argument("--format")
    parser.add_argument("--chunks", type=int, help="how many of each text are scored")
    parser.add_argument("--calibration-chunks", type=int)
    compare(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
