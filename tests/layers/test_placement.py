"""With `device=` on the last of four devices, nothing touches another."""

import gc

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layers.support import normal

import portakern as pk

X = normal(2, 1, 8)


def attend_and_decode(layer):
    layer.init_cache((2, 3, 8))
    return layer(X, decode=True, deterministic=False, mask=np.ones((2, 1, 1, 3)))


def quantize_and_call(layer):
    pk.nnx.quantize(layer, "int8")
    return layer.attend(layer(np.arange(3)))


LAYERS = {
    "Linear": ((8, 8), {}, lambda layer: layer(X)),
    "Embed": ((8, 8), {}, lambda layer: layer.attend(layer(np.arange(3)))),
    "Embed quantized": ((8, 8), {}, quantize_and_call),
    "RMSNorm": ((8,), {}, lambda layer: layer(X)),
    "LayerNorm": ((8,), {}, lambda layer: layer(X)),
    "GatedMLP": ((8, 8), {}, lambda layer: layer(X)),
    "GatedMLP with biases": ((8, 8), {"use_bias": True}, lambda layer: layer(X)),
    "MultiHeadAttention": ((2, 8), {"dropout_rate": 0.1, "normalize_qk": True}, attend_and_decode),
    "MoE": ((8, 8, 8, 2), {}, lambda layer: (layer(X), layer.balance_loss(X))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_stays_on_its_device(name):
    sizes, options, use = LAYERS[name]
    last = jax.devices("cpu")[3]
    rngs = nnx.Rngs(jax.device_put(jax.random.key(0), jax.devices("cpu")[0]))
    before = jax.live_arrays()
    with jax.transfer_guard_device_to_device("disallow"):
        layer = getattr(pk.nnx, name.split()[0])(*sizes, rngs=rngs, device="cpu:3", **options)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        out = use(layer)
    assert all(a.committed and a.devices() == {last} for a in jax.tree.leaves((layer, out)))
    gc.collect(1)
    known = {id(array) for array in (*before, *jax.tree.leaves(rngs))}
    assert [a for a in jax.live_arrays() if id(a) not in known and a.devices() != {last}] == []


def test_initialisers_run_on_the_device():
    seen = []

    def init(key, shape, dtype):
        seen.append(key.devices() | (zeros := jax.numpy.zeros(shape, dtype)).devices())
        return zeros

    rngs = nnx.Rngs(jax.device_put(jax.random.key(0), jax.devices("cpu")[0]))
    pk.nnx.Linear(8, 8, kernel_init=init, bias_init=init, rngs=rngs, device="cpu:3")
    assert seen == [{jax.devices("cpu")[3]}] * 2


def test_a_mesh_replicates_and_a_sharding_splits():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[2:])
    norm = pk.nnx.RMSNorm(8, rngs=nnx.Rngs(0), device=mesh)
    layer = pk.nnx.Linear(8, 8, rngs=nnx.Rngs(0), device=NamedSharding(mesh, P(None, "x")))
    assert norm.scale.sharding == layer.bias.sharding == NamedSharding(mesh, P())
    assert layer.kernel.sharding == NamedSharding(mesh, P(None, "x"))
    assert layer(norm(X)).devices() == set(mesh.devices)
