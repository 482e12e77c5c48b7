"""What vendors' entry points give, sound and not."""

import jax.numpy as jnp

import portakern as pk


def doubled(x):
    return x * 2


acme = pk.Backend(
    "acme",
    kernels=[
        pk.Kernel(pk.rms_norm, name="anvil", forward=doubled, backward=lambda g, saved, x: g * 5),
        pk.Kernel("matmul", name="anvil", forward=jnp.dot, supports=lambda call: call.chip),
    ],
)
careless = pk.Backend(
    "cpu",
    kernels=[
        "rms_norm",
        pk.Kernel("convolution", name="careless", forward=doubled),
        pk.Kernel("rope", name="careless", forward=doubled, options=None),
        pk.Kernel("matmul", name="native", forward=doubled, priority=9),
        pk.Kernel("layer_norm", name="careless", forward=doubled),
        pk.Kernel("layer_norm", name="careless", forward=jnp.negative),
    ],
)
nameless = pk.Backend(None)
lone_kernel = pk.Backend("cpu", kernels=acme.kernels[0])
kernel_list = acme.kernels


def registers():
    pk.register("rope", platform="cpu", name="registered", forward=lambda x, positions: -x)
