"""One of two processes, with two devices each, that share a sequence."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from dispatch.helpers import assert_close, compiled, native_calls
from jax._src.lib import _jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import portakern as pk

address, index = sys.argv[1], int(sys.argv[2])
# Left alone, Gloo listens on the host's own address.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)


def with_gradients(attention, *arrays):
    out, pull_back = jax.vjp(functools.partial(attention, is_causal=True), *arrays)
    return out, *pull_back(jnp.cos(out))


whole = np.random.default_rng(0).normal(size=(3, 1, 16, 2, 8)).astype(np.float32)
wanted = compiled(functools.partial(with_gradients, jax.nn.dot_product_attention), *whole)(*whole)
for kind in (AxisType.Explicit, AxisType.Auto):
    mesh = Mesh(jax.devices(), ("sequence",), axis_types=(kind,))
    sharding = NamedSharding(mesh, PartitionSpec(None, "sequence"))
    arrays = [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in whole]
    program = compiled(functools.partial(with_gradients, pk.dot_product_attention), *arrays)
    assert "portakern_attention_backward" in native_calls(program.as_text())
    assert "all-gather" not in program.as_text()
    for got, expected in zip(program(*arrays), wanted, strict=True):
        for shard in got.addressable_shards:
            assert_close(shard.data, np.asarray(expected)[shard.index])
jax.distributed.shutdown()
print("equal")
