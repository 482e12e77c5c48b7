"""Fine-tunes SmolLM2-135M in each `compute_format`, on Python's language reference."""

import argparse
import functools
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import numpy as np
import optax
import timing
from flax import nnx
from training import MODEL

import portakern as pk

TOKENS, HELD_OUT, LEARNING_RATE, SCORED_EVERY = 256, 16, 1e-4, 20


class Run(NamedTuple):
    losses: dict[int, float]  # on the held-out text, by step
    seconds: float  # of a step


def _chunks() -> np.ndarray:
    text = "\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))  # Topics overlap.
    tokens = pk.models.load_tokenizer(MODEL).encode(text)
    chunks = np.reshape(tokens[: len(tokens) // TOKENS * TOKENS], (-1, 1, TOKENS))
    return np.random.default_rng(0).permutation(chunks)


def _run(format: str, steps: int) -> Run:
    """Every run is scored in float32, so that only what it learned counts."""
    load = functools.partial(pk.models.load, MODEL, device="cpu", dtype="float32")
    layout = jax.tree.structure(load())
    model = load(compute_format=None if format == "float32" else format)
    held_out, chunks = np.split(_chunks(), [HELD_OUT])
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, steps // 10, steps)
    optimizer = optax.adamw(schedule, weight_decay=0.01)
    moments = jax.device_put(optimizer.init(model), jax.devices("cpu")[0])

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: nnx.Module, moments: optax.OptState, tokens: jax.Array) -> tuple:
        updates, moments = optimizer.update(
            jax.grad(type(model).loss)(model, tokens), moments, model
        )
        return optax.apply_updates(model, updates), moments

    score = jax.jit(lambda leaves: layout.unflatten(leaves).loss(held_out[:, 0]))
    losses, seconds = {0: float(score(jax.tree.leaves(model)))}, []
    for done in range(1, steps + 1):
        start = time.perf_counter()
        model, moments = jax.block_until_ready(step(model, moments, chunks[done % len(chunks)]))
        seconds.append(time.perf_counter() - start)
        if done % SCORED_EVERY == 0 or done == steps:
            losses[done] = float(score(jax.tree.leaves(model)))
    return Run(losses, statistics.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["float32", "bfloat16", "int8"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--chart", type=Path, help="draw the curves here")
    options = parser.parse_args()
    print(timing.machine())
    curves = {}
    for format in options.formats:
        curves[format], seconds = timing.in_new_process(_run, format, options.steps)
        first, *_, last = curves[format].values()
        print(
            f"{format}: held-out loss {first:.4f} to {last:.4f}, {seconds:.2f} s a step", flush=True
        )
    if options.chart:
        import chart

        chart.draw_losses(
            f"Fine-tuning SmolLM2-135M, {TOKENS} tokens a step", curves, options.chart
        )


if __name__ == "__main__":
    main()
