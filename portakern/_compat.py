"""What differs between jax versions, or has no public home."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import core, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

# Their public home, jax.extend, imports part of Pallas, which `import portakern` must not.
Primitive: Any = core.Primitive
jaxprs_in_params = core.jaxprs_in_params

custom_call = mlir.custom_call


def vmapped_mesh_axes() -> frozenset[Any]:
    """The explicit mesh axes that enclosing vmaps map over, which `shard_map` refuses."""
    return frozenset(core.get_axis_env().explicit_mesh_axis_names)


def outside_vmap(axis_data: Any) -> AbstractContextManager[Any]:
    """Gives a batching rule back the explicit mesh axes that its vmap maps over."""
    return core.remove_explicit_mesh_axis_names(axis_data.explicit_mesh_axis)


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """Has XLA's built-in CPU backend call `partition` for each custom call to `target`."""
    # The other two callbacks serve the partitioner that Shardy replaced.
    xla_client.register_custom_call_partitioner(
        target, lambda sharding, *_: sharding, partition, lambda *_: None
    )


def partition_spec(sharding: Any, mesh: Any) -> Any:
    """XLA's sharding in terms of the mesh, or replicated if the mesh cannot express it."""
    try:
        return sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]
    except Exception:  # JAX reports this in several ways, bare assertions among them.
        return jax.sharding.PartitionSpec()


def hlo_sharding(sharding: jax.NamedSharding, ndim: int) -> Any:
    return sharding._to_xla_hlo_sharding(ndim)


def result_sharding(shape: Any, shardings: list[Any]) -> Any:
    if shape.is_tuple():
        return xla_client.HloSharding.tuple_sharding(shape, shardings)
    return shardings[0]


def per_device_module(
    function: Callable[..., Any], types: Sequence[Any], mesh: Any, platform: str, backend: Any
) -> bytes:
    """Lowers a function of shards, which may use collectives over the mesh's axes."""
    axes = list(mesh.shape.items())
    jaxpr = jax.make_jaxpr(function, axis_env=axes)(*types)
    context = sharding_impls.SPMDAxisContext(mesh, frozenset(mesh.axis_names))
    with core.extend_axis_env_nd(axes):
        module = mlir.build_mlir_module_helper(
            jaxpr, name="shard", platforms=[platform], backend=backend, axis_context=context
        )
    return mlir.module_to_bytecode(module)
