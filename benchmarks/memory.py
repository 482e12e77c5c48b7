"""The memory that gradients need beyond their inputs and results, native scratch included."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing

import portakern as pk

_random = np.random.default_rng(0)


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(_random.standard_normal(shape, np.float32) / 8)


def _report(name: str, function: Any, *arrays: jax.Array) -> None:
    for kernel in ("native", "xla"):
        gradients = jax.value_and_grad(
            functools.partial(function, implementation=kernel), range(len(arrays))
        )
        compiled = jax.jit(gradients).lower(*arrays).compile()
        # The first call, in which threads allocate the scratch that they keep.
        with pk.device.track_memory("cpu") as usage:
            results = jax.block_until_ready(compiled(*arrays))
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(results)):
            raise RuntimeError(f"{name} is not finite on {kernel}.")
        extra = usage.increase - sum(array.nbytes for array in arrays)
        print(f"{name}, {kernel}: {extra / 2**20:.1f} MiB", flush=True)
        del results


def _attention(*arrays: Any, implementation: str) -> jax.Array:
    out = pk.dot_product_attention(*arrays, is_causal=True, implementation=implementation)
    return jnp.square(out).sum()


def main() -> None:
    print(timing.machine())
    loss = functools.partial(pk.linear_cross_entropy, labels=_random.integers(0, 49152, 2048))
    _report("loss at 2048 x 576 x 49152", loss, _normal(2048, 576), _normal(576, 49152))
    for tokens in (2048, 20_480):
        arrays = (_normal(1, tokens, heads, 64) for heads in (16, 4, 4))
        _report(f"causal attention at {tokens} tokens", _attention, *arrays)


if __name__ == "__main__":
    main()
