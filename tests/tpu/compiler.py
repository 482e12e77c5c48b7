"""Compiles for TPUs that this machine lacks, with libtpu. `.ci/compile-tpu` isolates it."""

import functools
import os
import socket

import jax
from jax.experimental import topologies
from tpu.calls import kernels_in

TOPOLOGIES = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1"}


@functools.cache
def devices_of(chip):
    # As it starts, libtpu may query a cloud's metadata address.
    is_offline = [name for _, name in socket.if_nameindex()] == ["lo"]
    if not (is_offline and os.environ.get("TPU_SKIP_MDS_QUERY")):
        raise RuntimeError("libtpu must have no network. Run these tests with .ci/compile-tpu.")
    return topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices


def compile_for(chip, example):
    mesh = jax.sharding.Mesh(devices_of(chip)[:1], ("x",))
    place = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    arrays = jax.tree.map(lambda array: place(array.shape, array.dtype), example.arrays)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(lambda arrays: example(arrays)).lower(arrays)
    assert kernels_in(lowered.as_text()) == example.kernels
    compiled = lowered.compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') >= len(example.kernels)
    return compiled
