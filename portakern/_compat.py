"""Every private name of JAX's that portakern uses, and what differs between jax versions.

A name is looked up when it is needed, so a jax that lacks one costs only the feature that uses it.
"""

import contextlib
import ctypes
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

# The upper bound in pyproject.toml.
NEWEST_TESTED_JAX = "0.12.1"

PARTITIONING = "Keeping kernels under automatic sharding"
CUDNN = "Attention in cuDNN"

# For each feature, the names that it takes from each of JAX's modules.
_PRIVATE_NAMES: dict[str, dict[str, Any]] = {
    "Dispatch": {"jax._src.core": ("Primitive", "jaxprs_in_params")},
    "vmap over an explicit mesh axis": {
        "jax._src.core": ("get_axis_env", "remove_explicit_mesh_axis_names"),
    },
    "Attention over a sharded sequence": {"jax._src.config": ("_check_vma",)},
    PARTITIONING: {
        "jax._src.config": ("traceback_in_locations_limit",),
        "jax._src.core": ("extend_axis_env_nd",),
        "jax._src.interpreters.mlir": (
            "build_mlir_module_helper",
            "custom_call",
            "module_to_bytecode",
        ),
        "jax._src.lib": ("xla_client.HloSharding", "xla_client.register_custom_call_partitioner"),
        "jax._src.lib.mlir.dialects": (
            "sdy.AxisRefAttr",
            "sdy.DimensionShardingAttr",
            "sdy.TensorShardingAttr",
        ),
        "jax._src.sharding_impls": ("SPMDAxisContext", "parse_flatten_op_sharding"),
        "jax.sharding": ("NamedSharding._to_xla_hlo_sharding",),
    },
    CUDNN: {
        "jax._src.cudnn.fused_attention_stablehlo": (
            "AttentionLayout",
            "MaskType",
            "_dot_product_attention_bwd_impl",
            "_dot_product_attention_fwd_impl",
            "check_cudnn_version",
        ),
    },
    "Verifying kernels in several processes": {"jax._src.distributed": ("global_state",)},
    "accelerate": {"jax._src.source_info_util": ("current_name_stack", "user_context")},
    "precompile": {"jax._src.config": ("trace_context",)},
    "The device module": {
        "jax._src.compiler": ("get_compile_options",),
        "jax._src.xla_bridge": (
            "_backend_errors",
            "_backend_factories",
            "_discover_and_register_pjrt_plugins",
            "backends",
            "backends_are_initialized",
            "logger",
        ),
    },
}

# These homes are public, but importing them imports part of Pallas, so they are the second choice.
_PUBLIC_TWINS = {
    "Primitive": "jax.extend.core",
    "jaxprs_in_params": "jax.extend.core",
    "backends": "jax.extend.backend",
}

_HOMES = {
    name: (module, feature)
    for feature, modules in _PRIVATE_NAMES.items()
    for module, names in modules.items()
    for name in names
}


class MissingInJaxError(ImportError):
    """The installed jax lacks a name that a feature needs."""


def private(name: str) -> Any:
    """What JAX has under one of the names in the table above."""
    module, feature = _HOMES[name]
    for home in filter(None, (module, _PUBLIC_TWINS.get(name))):
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(f"{home}:{name}")
    raise MissingInJaxError(
        f"{feature} needs {module}.{name}, which jax {jax.__version__} does not have. "
        f"portakern is tested with jax up to {NEWEST_TESTED_JAX}."
    )


def private_or(name: str, default: Any) -> Any:
    """`private`, for a name that its feature can do without."""
    try:
        return private(name)
    except MissingInJaxError:
        return default


def lacking(feature: str) -> str | None:
    """Why the installed jax rules out a feature, if it does."""
    try:
        for names in _PRIVATE_NAMES[feature].values():
            for name in names:
                private(name)
    except MissingInJaxError as error:
        return str(error)
    return None


# The one name that is needed on import, to define the ops' primitives.
Primitive: Any = private("Primitive")


def jaxprs_in_params(params: Any) -> Iterator[Any]:
    return private("jaxprs_in_params")(params)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def custom_call(target: str, **arguments: Any) -> Any:
    return private("custom_call")(target, **arguments)


def vmapped_mesh_axes() -> frozenset[Any]:
    """The explicit mesh axes that enclosing vmaps map over, which `shard_map` refuses."""
    return frozenset(private("get_axis_env")().explicit_mesh_axis_names)


def outside_vmap(axis_data: Any) -> AbstractContextManager[Any]:
    """Gives a batching rule back the explicit mesh axes that its vmap maps over."""
    if not axis_data.explicit_mesh_axis:
        return contextlib.nullcontext()
    return private("remove_explicit_mesh_axis_names")(axis_data.explicit_mesh_axis)


def unchecked_variance() -> AbstractContextManager[Any]:
    """Lets a lowering rule use collectives on types that do not say where they vary."""
    return private_or("_check_vma", contextlib.nullcontext)(False)


class _Extension(ctypes.Structure):
    """`PJRT_Extension_Base` of pjrt_c_api.h."""

    CUSTOM_PARTITIONER = 2
    _fields_ = (("size", ctypes.c_size_t), ("type", ctypes.c_int), ("next", ctypes.c_void_p))


def _plugin_api(platform: str) -> Any:
    """The capsule of a plugin's `PJRT_Api`. JAX keeps none for the CPU or the TPU."""
    return getattr(private_or("_backend_factories", {}).get(platform), "c_api", None)


def takes_partitioners(platform: str) -> bool:
    """Whether the platform's compiler can call back. JAX drops the callback in silence if not."""
    if (capsule := _plugin_api(platform)) is None:
        return platform == "cpu"
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"pjrt_c_api")
    address = ctypes.c_void_p.from_address(api + ctypes.sizeof(ctypes.c_size_t)).value
    while address and (extension := _Extension.from_address(address)):
        if extension.type == _Extension.CUSTOM_PARTITIONER:
            return True
        address = extension.next
    return False


@functools.cache
def register_partitioner(platform: str, target: str, partition: Callable[..., Any]) -> None:
    """Has the platform's compiler call `partition` for each custom call to `target`."""
    # The other two callbacks serve the partitioner that Shardy replaced.
    private("xla_client.register_custom_call_partitioner")(
        target,
        lambda sharding, *_: sharding,
        partition,
        lambda *_: None,
        c_api=_plugin_api(platform),
    )


def sharded_arguments(module: Any) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
    """The shape, and each dimension's mesh axes, of the arguments of a module being lowered."""
    main = next(op for op in module.body if op.attributes["sym_name"].value == "main")
    every = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    for argument, attributes in zip(main.arguments, every, strict=False):
        if "sdy.sharding" in attributes:
            sharding = private("sdy.TensorShardingAttr")(attributes["sdy.sharding"])
            dimensions = map(private("sdy.DimensionShardingAttr"), sharding.dimension_shardings)
            axis = private("sdy.AxisRefAttr")
            yield argument.type.shape, [tuple(axis(a).name for a in d.axes) for d in dimensions]


def partition_spec(sharding: Any, mesh: Any) -> Any:
    """XLA's sharding in terms of the mesh, or replicated if the mesh cannot express it."""
    parse = private("parse_flatten_op_sharding")
    try:
        return parse(sharding, mesh)[0]
    except Exception:  # JAX reports this in several ways, bare assertions among them.
        return jax.sharding.PartitionSpec()


def hlo_sharding(sharding: jax.NamedSharding, ndim: int) -> Any:
    return private("NamedSharding._to_xla_hlo_sharding")(sharding, ndim)


def result_sharding(shape: Any, shardings: list[Any]) -> Any:
    if shape.is_tuple():
        return private("xla_client.HloSharding").tuple_sharding(shape, shardings)
    return shardings[0]


def per_device_module(
    function: Callable[..., Any], types: Sequence[Any], mesh: Any, platform: str, backend: Any
) -> bytes:
    """Lowers a function of shards, which may use collectives over the mesh's axes."""
    axes = list(mesh.shape.items())
    jaxpr = jax.make_jaxpr(function, axis_env=axes)(*types)
    context = private("SPMDAxisContext")(mesh, frozenset(mesh.axis_names))
    # XLA loses this module's table of frames, and then logs a warning for each use of one.
    with private("extend_axis_env_nd")(axes), private("traceback_in_locations_limit")(0):
        module = private("build_mlir_module_helper")(
            jaxpr, name="shard", platforms=[platform], backend=backend, axis_context=context
        )
    return private("module_to_bytecode")(module)


def job() -> tuple[Any, int, int]:
    """The store of keys that a job's processes share, this one's index, and their count.

    `jax.process_count` would ask the default backend, and a plugin may know of no other process.
    """
    state = private("global_state")
    return state.client, state.process_id, state.num_processes if state.client else 1


def raw_platform(client: Any) -> str:
    """The name that a client gave itself, where JAX says "gpu" for all of them."""
    return str(getattr(client, "_raw_platform", "gpu"))
