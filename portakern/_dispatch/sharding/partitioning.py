"""Keeps a kernel on each shard when XLA shards the program automatically.

The call is lowered to a placeholder whose sharding rule comes from the op's `Axes`. Once XLA has
propagated the shardings, it calls back for the program that one device runs. This is how
`custom_partitioning` works, but that names its callback by a memory address, so a program that
holds one never hits the persistent compilation cache.

The TPU's compiler and many plugins' cannot call back. There the call becomes a `shard_map`, over
the shardings that `estimate` expects.
"""

import dataclasses
import functools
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
from portakern._dispatch.op import Axes, Site
from portakern._dispatch.rules.computation import Backward, Computation, Types, bare
from portakern._dispatch.rules.mapped import Mapped
from portakern._dispatch.rules.rewritten import call_of
from portakern._dispatch.sharding.estimate import Argument, estimate
from portakern._dispatch.sharding.shards import (
    Assignment,
    assign_mesh_axes,
    mesh_of,
    spec_for,
    splits_of,
    summed,
)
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


def lower(ctx: Any, args: Sequence[Any], computation: Computation, site: Site) -> tuple[Site, Any]:
    """The site, with any new obstacle, and the split call's results, or None to leave it whole."""
    if _compat.takes_partitioners(site.platform):
        splits = _is_worth_splitting(computation, site, ctx.avals_in)
        return site, _by_callback(ctx, args, computation, site) if splits else None
    module, types = ctx.module_context, [bare(aval) for aval in ctx.avals_in]
    if (mesh := mesh_of(ctx.avals_in)).empty:
        mesh = module.axis_context.abstract_mesh or mesh
    arguments = [Argument.of(*found) for found in _compat.sharded_arguments(module.module)]
    site, assigned = estimate(computation, site, types, mesh, arguments)
    if assigned is None or not _is_worth_splitting(computation, site, types):
        return site, None
    is_usual = computation.on_shard(splits_of(mesh, assigned), types) == computation
    if is_usual and not computation.choose(site, types).choice.kernel:
        return site, None  # XLA knows the shardings, so it splits the portable form best.
    in_specs, out_specs = ([spec_for(n, assigned) for n in g] for g in computation.axes(types))
    split = jax.shard_map(
        functools.partial(_on_shard, computation, _shard_site(site), types, mesh, assigned),
        mesh=mesh,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        check_vma=False,
    )
    return site, mlir.lower_fun(split)(ctx, *args)


def _is_worth_splitting(computation: Computation, site: Site, types: Types) -> bool:
    return bool(computation.choose(site, types).choice.kernel) or _portable_gathers(computation)


def _shard_site(site: Site) -> Site:
    return dataclasses.replace(site, auto_sharded=False, is_auto_shard=True)


def _on_shard(
    computation: Computation, site: Site, types: Types, mesh: Any, assigned: Assignment, *args: Any
) -> list[Any]:
    """One device's program. `types` are those of the whole operands."""
    own = computation.on_shard(splits_of(mesh, assigned), types)
    own.choose(site, args)
    with sized_for(site.platform):
        return summed(own.run(site, args), computation.axes(types)[1], assigned)


def _portable_gathers(computation: Computation) -> bool:
    """Whether XLA, left to split the portable form itself, would gather what need not be."""
    op = call_of(computation).op
    forward = computation.of if isinstance(computation, Backward) else computation
    folds = isinstance(forward, Mapped) and op.backward is not None
    return (bool(op.on_shard) or folds) and not op.auto_sharding_objection


def _by_callback(ctx: Any, args: Sequence[Any], computation: Computation, site: Site) -> Any:
    """The placeholder's results, or None for a kernel that has to run whole."""
    module = ctx.module_context
    placeholder = _Placeholder(
        computation,
        _shard_site(site),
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
        _compat.register_partitioner(site.platform, _TARGET, _partition)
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
    axes, site = computation.axes(placeholder.types), placeholder.site
    parts = computation, axes, site.platform, site.chip, mesh.axis_sizes, placeholder.x64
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

    site = placeholder.site
    local = functools.partial(_on_shard, computation, site, types, mesh, assigned)
    shards = [
        jax.ShapeDtypeStruct(sharding(names).shard_shape(t.shape), t.dtype)
        for t, names in zip(types, operand_axes, strict=True)
    ]
    with jax.enable_x64(placeholder.x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        module = _compat.per_device_module(local, shards, mesh, site.platform, placeholder.backend)
    inputs, outputs = (
        [_compat.hlo_sharding(sharding(names), len(names)) for names in group]
        for group in (operand_axes, result_axes)
    )
    return module, inputs, _compat.result_sharding(result_shape, outputs)
