"""Times a precompiled call of a two-layer MLP against a warm `jax.jit` call.

Run it with `python benchmarks/precompile.py`. The target is a ratio of at most 1.1.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from portakern import device, precompile


def mlp(x: jax.Array, weights: dict[str, jax.Array]) -> jax.Array:
    hidden = jax.nn.relu(x @ weights["w1"] + weights["b1"])
    return hidden @ weights["w2"] + weights["b2"]


def microseconds(call: Callable[..., jax.Array], arguments: Any, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call(*arguments).block_until_ready()
    return (time.perf_counter() - start) / calls * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda:0; by default, JAX's")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--calls", type=int, default=20, help="calls in each round")
    options = parser.parse_args()

    info = device.DeviceInfo(options.device)
    random, width = np.random.default_rng(0), options.width

    def array(*shape: int) -> jax.Array:
        return jax.device_put(random.standard_normal(shape, np.float32), info.jax_device)

    weights = {f"w{i}": array(width, width) for i in (1, 2)}
    weights |= {f"b{i}": array(width) for i in (1, 2)}
    arguments = array(options.batch, width), weights
    jitted = jax.jit(mlp)
    precompiled = precompile(mlp, *arguments, batch_sizes=[1, options.batch])
    np.testing.assert_allclose(precompiled(*arguments), jitted(*arguments), rtol=1e-5)

    # Short rounds in alternating order, so that a drifting clock speed affects both alike.
    times: dict[Any, list[float]] = {jitted: [], precompiled: []}
    for round_number in range(options.rounds):
        for call in list(times)[:: -1 if round_number % 2 else 1]:
            times[call].append(microseconds(call, arguments, options.calls))
    ratios = [ours / theirs for ours, theirs in zip(times[precompiled], times[jitted], strict=True)]

    print(f"{info.kind}, jax {jax.__version__}, width {width}, batch {options.batch}")
    print(f"jax.jit     {statistics.median(times[jitted]):8.1f} us a call")
    print(f"precompile  {statistics.median(times[precompiled]):8.1f} us a call")
    print(f"ratio       {statistics.median(ratios):8.3f}")


if __name__ == "__main__":
    main()
