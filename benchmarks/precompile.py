"""Times a precompiled call of a two-layer MLP against a warm `jax.jit` call.

Run it with `python benchmarks/precompile.py`. The target is a ratio of at most 1.1.
"""

import argparse

import jax
import numpy as np
import timing

from portakern import device, precompile


def mlp(x: jax.Array, weights: dict[str, jax.Array]) -> jax.Array:
    hidden = jax.nn.relu(x @ weights["w1"] + weights["b1"])
    return hidden @ weights["w2"] + weights["b2"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda:0; by default, JAX's")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=25)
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

    rivals = {
        "jax.jit": lambda: jitted(*arguments).block_until_ready(),
        "precompile": lambda: precompiled(*arguments).block_until_ready(),
    }
    times = timing.in_turns(rivals, options.rounds)
    print(f"{info.kind}, jax {jax.__version__}, width {width}, batch {options.batch}")
    for name, taken in times.items():
        print(f"{name:<12}{taken.median * 1e6:8.1f} us a call")
    print(f"ratio       {times['precompile'].median / times['jax.jit'].median:8.3f}")


if __name__ == "__main__":
    main()
