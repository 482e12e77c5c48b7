"""`pk.accelerate` on a plain JAX decoder: int4 decoding, and the time that the rewrite takes.

`run.py accelerated` runs these, and `run.py training` the training step.
"""

import functools
import time
from typing import Any

import jax
import numpy as np
import plain_decoder
import timing
import training
from timing import ACCELERATED, OURS

import portakern as pk

TOKENS, DEPTHS = 128, (8, 32, 128)


def decoding(rounds: int) -> dict[str, timing.Timing]:
    """Each is a whole call, from one token and an empty cache to the new tokens on the host."""
    model = pk.models.load(training.MODEL, device="cpu", quantize="int4", input_format="int8")
    floats = pk.models.load(training.MODEL, device="cpu", dtype="float32")
    generate = functools.partial(plain_decoder.Decoder().generate, count=TOKENS)
    weights, first = plain_decoder.weights_of(floats), np.array([[504]], np.int32)
    # As `load` does, this keeps 8 bits for the table that is also the head.
    weights = pk.quantize_weights(generate, weights, first, format="int8", include="embed")
    weights = pk.quantize_weights(generate, weights, first, format="int4")
    fast = jax.jit(pk.accelerate(generate, input_format="int8"))

    def ours() -> list[int]:
        return pk.models.generate(model, first, max_new_tokens=TOKENS, stop_tokens=())[0].tolist()

    rivals = {OURS: ours, ACCELERATED: lambda: fast(weights, first).tolist()}
    starts = [run()[:4] for run in rivals.values()]
    if starts[0] != starts[1]:
        raise RuntimeError(f"The two decoders disagree: {starts}.")
    return timing.in_turns(rivals, rounds)


def rewrite_seconds(depth: int) -> float:
    """The CPU time that `accelerate` adds to tracing the loss of `depth` unrolled layers."""
    sizes = {"query": 576, "key": 192, "value": 192, "out": 576, "gate": 1536, "up": 1536}
    shapes = {name: (576, size) for name, size in sizes.items()}
    shapes |= {"down": (1536, 576), "attention_norm": (576,), "mlp_norm": (576,)}
    floats = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    layer = {name: floats(shape) for name, shape in shapes.items()}
    weights = {"embed": floats((49152, 576)), "layers": [layer] * depth, "norm": floats((576,))}
    tokens = jax.ShapeDtypeStruct((1, training.TOKENS), np.int32)

    def seconds(function: Any) -> float:
        jax.clear_caches()
        start = time.process_time()
        jax.make_jaxpr(function)(weights, tokens)
        return time.process_time() - start

    loss = plain_decoder.Decoder().loss
    return seconds(pk.accelerate(loss)) - seconds(loss)


def show_rewrite() -> None:
    rewrite_seconds(1)  # The first use imports the backends.
    for depth in DEPTHS:
        print(f"The rewrite of {depth} unrolled layers: {rewrite_seconds(depth):.2f} s", flush=True)


if __name__ == "__main__":
    show_rewrite()
