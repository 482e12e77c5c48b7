"""One of the two processes of test_distributed.py."""

import functools
import sys

import jax
import numpy as np
from jax._src.lib import _jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from models.checkpoints import FIXTURES, expected

import portakern as pk

address, index, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
# Left alone, Gloo listens on the host's own address.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)

results = {}
# Each process holds half of the batch in one, and half of every weight in the other.
for names, kind in ((("data", "model"), AxisType.Auto), (("model", "data"), AxisType.Explicit)):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), names, axis_types=(kind, kind))
    model = pk.models.load(FIXTURES / "qwen3", device=mesh, dtype="float32")
    tokens = expected("qwen3")["tokens"].astype(np.int32)
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    batch = jax.make_array_from_callback(tokens.shape, by_row, tokens.__getitem__)

    def loss_and_gradients(model, batch):
        return jax.tree.leaves(jax.value_and_grad(lambda model: model.loss(batch))(model))

    whole = NamedSharding(mesh, PartitionSpec())
    leaves = jax.jit(loss_and_gradients, out_shardings=whole)(model, batch)
    results[kind.name] = np.concatenate([np.asarray(leaf).ravel() for leaf in leaves])
results["greedy"] = pk.models.generate(model, tokens, max_new_tokens=8, stop_tokens=())
np.savez(output, **results)
jax.distributed.shutdown()
