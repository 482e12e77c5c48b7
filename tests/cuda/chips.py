"""Lowers for GPUs that this machine lacks."""

import jax

H100, A100, T4 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "Tesla T4"
# One for each compute capability.
CARDS = {75: T4, 80: A100, 86: "NVIDIA A10", 89: "NVIDIA L4", 90: H100, 100: "NVIDIA B200"}
CARDS[120] = RTX_5090 = "NVIDIA GeForce RTX 5090"
HAS_MOSAIC, HAS_MMA = (jax.__version_info__ >= least for least in ((0, 11, 2), (0, 12, 1)))


def lowered_for(chip, function, *types):
    device = jax.sharding.AbstractDevice(chip, num_cores=None, platform="cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
