"""Calls every native kernel from many Python threads at once, on at most CORES cores."""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import portakern as pk

# More than the kernels have crews for.
THREADS = 24


def loss(x, w, packed, kernel):
    """Each op is large enough to be shared between threads."""
    given = {"implementation": kernel}
    x = pk.rms_norm(x, w[0], **given) + pk.matmul(x, packed, input_format="int8", **given)
    x = pk.gated_mlp(x, w, w, packed, **given)
    x = pk.ragged_dot(x, jnp.stack([w, w.T]), np.array([150, 50]), **given)
    heads = pk.layer_norm(x, **given).reshape(1, -1, 4, 64)
    decoded = pk.dot_product_attention(heads[:, :1], heads, heads, **given)
    heads = pk.dot_product_attention(heads, heads, heads, is_causal=True, **given) + decoded
    return pk.linear_cross_entropy(heads.reshape(x.shape), w, np.arange(len(x)), **given)


def affinities():
    """Of all the process's threads. It is empty where the system does not tell."""
    found = set()
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(ProcessLookupError):
            found.add(frozenset(os.sched_getaffinity(int(task.name))))
    return found


def main(cores):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    allowed = affinities()
    step = jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=3)
    random, devices = np.random.default_rng(0), jax.devices("cpu")
    w = random.standard_normal((256, 256), np.float32) / 16
    weights = w, pk.quantize(w, "int4")
    inputs = [
        jax.device_put((random.standard_normal((200, 256), np.float32), *weights), device)
        for device in devices * (THREADS // len(devices))
    ]
    alone = [jax.device_get(step(*arrays, "native")) for arrays in inputs]
    portable = step(*inputs[0], "xla")
    for got, wanted in zip(*map(jax.tree.leaves, (alone[0], portable)), strict=True):
        assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted)
    barrier = threading.Barrier(THREADS)

    def call(arrays, wanted):
        barrier.wait()
        for _ in range(3):
            jax.tree.map(np.testing.assert_array_equal, step(*arrays, "native"), wanted)

    with ThreadPoolExecutor(THREADS) as pool:
        finished = len(list(pool.map(call, inputs, alone)))
    # A helper that leaves its caller's core may still be on its way.
    assert any(affinities() <= allowed or time.sleep(0.1) for _ in range(100))
    print(f"{finished} threads agreed on {len(devices)} devices")


if __name__ == "__main__":
    main(int(sys.argv[1]))
