"""One of the two processes of test_verify.py. On the second, the kernel is wrong in float16."""

import functools
import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from dispatch.commands import rms_norm

import portakern as pk

address, index = sys.argv[1], int(sys.argv[2])
# No collectives are needed, and Gloo would listen on the host's own address.
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)


def forward(x):
    return rms_norm(x, scale=None, epsilon=1e-6, factor=1 + (index and x.dtype == np.float16))


pk.register("rms_norm", platform="acme", name="anvil", forward=forward, verify=True)
results = {}
for dtype in ("float32", "float16"):
    x = jax.device_put(np.full((2, 8), 64, dtype), jax.local_devices(backend="acme")[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = np.unique(np.round(np.asarray(pk.rms_norm(x)), 2)).tolist()
    results[dtype] = {
        "kernel": pk.explain(pk.rms_norm, x)[0].kernel,
        "values": values,
        "warnings": [str(warning.message) for warning in caught],
    }


def sine(x, repeats=0):
    """The repeats change nothing but the time."""
    wasted = jax.lax.fori_loop(0, repeats, lambda _, y: jnp.sin(y), x)
    return jnp.where(wasted > 2, 0, jnp.sin(x))


raced = pk.op(lambda x: jnp.sin(x), name="sine")
pk.register(raced, platform="acme", name="wrong", forward=jnp.negative, priority=3)
for slow in range(2):
    kernel = functools.partial(sine, repeats=50 * (slow == index))
    pk.register(raced, platform="acme", name=f"slow on {slow}", forward=kernel, priority=2 - slow)
with warnings.catch_warnings(action="ignore"):
    (record,) = pk.explain(raced, jax.ShapeDtypeStruct((1 << 20,), "float32"), platform="acme")
results["race"] = {name: getattr(record, name) for name in ("kernel", "times", "rejected")}
jax.distributed.shutdown()
print(json.dumps(results))
