"""Keeps a kernel on each shard when XLA shards the program automatically.

The call is lowered to a placeholder whose sharding rule comes from the op's `Axes`. Once XLA has
propagated the shardings, it calls back for the program that one device runs. This is how
`custom_partitioning` works, but that names its callback by a memory address, so a program that
holds one never hits the persistent compilation cache.
"""

import dataclasses
import hashlib
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from portakern import _compat
from portakern._dispatch.computation import Backward, Computation, Types, bare
from portakern._dispatch.mapped import Mapped
from portakern._dispatch.op import Axes, Site
from portakern._dispatch.rewritten import call_of
from portakern._dispatch.sharding import assign_mesh_axes, spec_for, splits_of, summed
from portakern._dispatch.sizes import sized_for
from portakern._quant.sharding import units

_TARGET = "PortakernPartitioned"


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    computation: Computation
    site: Site
    types: Types
    mesh: AbstractMesh
    backend: Any
    x64: bool


# Each lowered module keeps its own entries alive.
_placeholders: weakref.WeakValueDictionary[str, _Placeholder] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def splits_portable_form(computation: Computation, site: Site) -> bool:
    """Whether XLA, left to split the portable form itself, would gather what need not be."""
    op = call_of(computation).op
    forward = computation.of if isinstance(computation, Backward) else computation
    folds = isinstance(forward, Mapped) and op.backward is not None
    return (bool(op.on_shard) or folds) and not (site.obstacle or op.auto_sharding_objection)


def lower(ctx: Any, args: Sequence[Any], computation: Computation, site: Site) -> Any:
    """The placeholder's results, or None for a kernel that has to run whole."""
    module = ctx.module_context
    placeholder = _Placeholder(
        computation,
        dataclasses.replace(site, auto_sharded=False, is_auto_shard=True),
        [bare(aval) for aval in ctx.avals_in],
        _finest_mesh(module.axis_context),
        module.backend,
        bool(jax.config.jax_enable_x64),
    )
    traced = jax.make_jaxpr(lambda *a: computation.run(placeholder.site, a))(*placeholder.types)
    code = str(traced)
    if "callback[" in code:
        return None  # Python callbacks are attached to a program before XLA compiles it.
    key = _fingerprint(placeholder, code, traced.consts)
    with _lock:
        _compat.register_partitioner(_TARGET, _partition)
        module.add_keepalive(_placeholders.setdefault(key, placeholder))
    rule = _sharding_rule(*computation.axes(placeholder.types), [*ctx.avals_in, *ctx.avals_out])
    results = [
        mlir.ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
        for aval in ctx.avals_out
    ]
    attributes = {"sdy.sharding_rule": mlir.ir.Attribute.parse(rule)}
    call = _compat.custom_call(
        _TARGET,
        result_types=results,
        operands=args,
        backend_config=key,
        extra_attributes=attributes,
    )
    return list(call.results)


def _finest_mesh(context: Any) -> AbstractMesh:
    """The program's mesh with its axes split into primes, as a reshape may shard by part of one."""
    mesh = context.abstract_mesh
    sizes = []
    for size in (context.num_devices,) if mesh is None or mesh.empty else mesh.axis_sizes:
        while size > 1:
            sizes.append(next(n for n in range(2, size + 1) if size % n == 0))
            size //= sizes[-1]
    return AbstractMesh(tuple(sizes), tuple(f"portakern{i}" for i in range(len(sizes))))


def _fingerprint(placeholder: _Placeholder, code: str, constants: Sequence[Any]) -> str:
    """The compilation cache sees only this, so it covers the kernel's code as well as its name."""
    computation, mesh = placeholder.computation, placeholder.mesh
    parts = computation, computation.axes(placeholder.types), mesh.axis_sizes, placeholder.x64
    digest = hashlib.sha256(f"{parts}{code}".encode())
    for constant in constants:
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _sharding_rule(operands: Sequence[Axes], results: Sequence[Axes], types: Types) -> str:
    """Shardy's einsum-like notation, whose factors must be called i to z, then z_1 and so on."""
    symbols = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
    named: dict[str | None, str] = {}
    sizes: dict[str, int] = {}
    mappings = []
    for names, t in zip([*operands, *results], types, strict=True):
        factors = []
        for name, size in zip(names, t.shape, strict=True):
            if name is None or name not in named:
                named[name] = next(symbols)
            factors.append(named[name])
            sizes[named[name]] = math.gcd(units(name, size), sizes.get(named[name], 0))
        mappings.append(f"[{', '.join(factors)}]")
    inputs, outputs = ", ".join(mappings[: len(operands)]), ", ".join(mappings[len(operands) :])
    extents = ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())
    return f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{extents}}}, custom>"


def _partition(_: Any, shardings: Any, result_shape: Any, result_sharding: Any, key: bytes) -> Any:
    """Gives XLA one device's program, and the shardings that it takes and gives."""
    placeholder = _placeholders[key.decode()]
    computation, mesh, types = placeholder.computation, placeholder.mesh, placeholder.types
    operand_axes, result_axes = computation.axes(types)
    every_type = [*types, *computation.result_types(types)]
    proposed = [*shardings, *(result_sharding.tuple_elements() or [result_sharding])]
    specs = [_compat.partition_spec(sharding, mesh) for sharding in proposed]
    specs += [()] * (len(every_type) - len(specs))
    assigned = assign_mesh_axes(mesh, every_type, specs, operand_axes, result_axes)

    def sharding(names: Axes) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, spec_for(names, assigned))

    def local(*shards: Any) -> list[Any]:
        own = computation.on_shard(splits_of(mesh, assigned), types)
        own.choose(placeholder.site, shards)
        with sized_for(placeholder.site.platform):
            return summed(own.run(placeholder.site, shards), result_axes, assigned)

    shards = [
        jax.ShapeDtypeStruct(sharding(names).shard_shape(t.shape), t.dtype)
        for t, names in zip(types, operand_axes, strict=True)
    ]
    with jax.enable_x64(placeholder.x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        module = _compat.per_device_module(local, shards, mesh, "cpu", placeholder.backend)
    inputs, outputs = (
        [_compat.hlo_sharding(sharding(names), len(names)) for names in group]
        for group in (operand_axes, result_axes)
    )
    return module, inputs, _compat.result_sharding(result_shape, outputs)
