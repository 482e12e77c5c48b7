"""The two primitives that carry every op.

`call_p` picks the kernel in its lowering rule. Its JVP emits `tangent_p`, which is linear in its
last operands: it evaluates as the portable form's JVP and transposes to the backward kernel.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from portakern._compat import Primitive, outside_vmap, unchecked_variance
from portakern._dispatch import registry
from portakern._dispatch.leaves import is_inexact
from portakern._dispatch.op import BATCH, Axes, Op, Site
from portakern._dispatch.rules.computation import (
    Arrays,
    Backward,
    Computation,
    Tangent,
    bare,
)
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.mapped import mapped_over
from portakern._dispatch.rules.splits import Splits
from portakern._dispatch.sharding import partitioning
from portakern._dispatch.sharding.shards import mesh_of, per_shard, per_split
from portakern._dispatch.site import site_for
from portakern._dispatch.sizes import sized_for
from portakern._quant import QuantizedArray

call_p = Primitive("portakern")
tangent_p = Primitive("portakern_tangent")


def dispatch(
    op: Op,
    implementation: str | None,
    defaults: Mapping[str, Any] | None = None,
    /,
    **arguments: Any,
) -> Arrays:
    """Calls an op with checked arguments, and returns its results as a list.

    `defaults` gives the options whose default depends on the call, so that kernels get values.
    """
    registry.check_name(implementation, "implementation")
    forward, args = forward_for(op, implementation, defaults, arguments)

    def bind(splits: Splits, *shards: Any) -> Arrays:
        return call_p.bind(*shards, computation=forward.on_shard(splits, [*map(bare, args)]))

    return per_split(bind, args, lambda: forward.axes(args))


def forward_for(
    op: Op,
    implementation: str | None,
    defaults: Mapping[str, Any] | None,
    arguments: Mapping[str, Any],
) -> tuple[Forward, Arrays]:
    """The call in the contexts that are in force, and its operands."""
    defaults = {**op.options, **(defaults or {})}
    arrays, static = {}, dict(defaults)
    for name, value in arguments.items():
        if any(isinstance(leaf, jax.Array | QuantizedArray) for leaf in jax.tree.leaves(value)):
            arrays[name] = value
        else:
            static[name] = value
    args, tree = jax.tree.flatten(arrays)
    forward = Forward(
        op,
        tree,
        tuple(static.items()),
        tuple(name for name in op.options if name in arrays or static[name] != defaults[name]),
        required=implementation,
        preferred=registry.preference.value,
        precision=jax.config.jax_default_matmul_precision,
    )
    return forward, args


def _abstract_eval(*avals: Any, computation: Computation) -> list[Any]:
    mesh = mesh_of(avals)
    return [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=NamedSharding(mesh, PartitionSpec()),
            manual_axis_type=avals[0].manual_axis_type,
        )
        for result in computation.result_types([bare(aval) for aval in avals])
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, computation: Computation, *args: Any) -> Arrays:
    return primitive.bind(*args, computation=computation)


def _impl(primitive: Primitive, *args: Any, computation: Computation) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(primitive, computation, *args)


def _lower(ctx: Any, *args: Any, computation: Computation) -> Any:
    # One generic rule, because a rule for a plugin's platform is refused until that is loaded.
    module = ctx.module_context
    context = module.axis_context
    if manual_axes := getattr(context, "manual_axes", ()):
        mesh, devices = context.mesh.abstract_mesh, context.mesh.size
    else:
        mesh, devices = mesh_of(ctx.avals_in), getattr(context, "num_devices", 1)
    exporting = module.lowering_parameters.for_export or len(module.platforms) > 1
    sites = {
        platform: site_for(platform, mesh, manual_axes, devices, exporting=exporting)
        for platform in ctx.platforms or module.platforms
    }
    for platform, site in sites.items():
        if site.auto_sharded and not site.obstacle:
            sites[platform], split = partitioning.lower(ctx, args, computation, site)
            if split:
                return split
        computation.choose(sites[platform], ctx.avals_in)

    def run(*operands: Any) -> Arrays:
        def run_at(site: Site) -> Arrays:
            variance = unchecked_variance() if manual_axes else contextlib.nullcontext()
            with sized_for(site.platform), variance:
                return list(computation.run(site, operands))

        branches = {platform: functools.partial(run_at, site) for platform, site in sites.items()}
        if len(branches) == 1:
            return branches.popitem()[1]()
        return jax.lax.platform_dependent(**branches)

    unvarying = [jax.core.ShapedArray(a.shape, a.dtype, sharding=a.sharding) for a in ctx.avals_in]
    return mlir.lower_fun(run)(ctx.replace(avals_in=unvarying), *args)


def times_one(array: jax.Array, is_batched: bool = False) -> jax.Array:
    """`array` as the result of a `dot_general`, for checkpoint policies. XLA removes that."""
    batch = (0,) * is_batched
    one = jnp.ones((1,) * is_batched, array.dtype)
    x = array[None] if is_batched else array
    product = jax.lax.dot_general(x, one, (((), ()), (batch, batch)), precision="highest")
    return product[0] if is_batched else product


def _jvp(
    primitive: Primitive, primals: Arrays, tangents: Arrays, *, computation: Computation
) -> tuple[Arrays, Arrays]:
    wrt = tuple(
        i for i, t in enumerate(tangents) if type(t) is not ad.Zero and t.dtype != jax.dtypes.float0
    )
    saving = computation.saving()
    results = primitive.bind(*primals, computation=saving or computation)
    if saving and saving.saves_products():
        results = list(map(times_one, results))
    saved = results if saving else []
    results = results[: len(computation.result_types([bare(jax.typeof(p)) for p in primals]))]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not wrt:
        return results, zeros
    tangent = Tangent(computation, wrt, len(primals), len(saved))
    linear = (tangents[i] for i in wrt)
    found = tangent_p.bind(*primals, *saved, *linear, computation=tangent)
    return results, [t if is_inexact(t) else zero for t, zero in zip(found, zeros, strict=True)]


def _transpose(cotangents: Arrays, *args: Any, computation: Computation) -> Arrays:
    unknown = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    types = computation.result_types([bare(getattr(a, "aval", a)) for a in args])
    cotangents = [
        ad.zeros_like_aval(c.aval.update(dtype=t.dtype)) if type(c) is ad.Zero else c
        for c, t in zip(cotangents, types, strict=True)
    ]
    if isinstance(computation, Tangent):
        primals, saved, _ = computation.split(args)
        known = [*primals, *saved]
        wrt = tuple(computation.wrt[i - len(known)] for i in unknown)
        backward = Backward(computation.of, wrt, len(primals), len(saved))
    else:
        # A vmapped tangent is linear, as is a product. Its gradient at zero is its transpose.
        known = [ad.zeros_like_aval(a.aval) if i in unknown else a for i, a in enumerate(args)]
        saved = [ad.zeros_like_aval(jax.typeof(c)) for c in cotangents if computation.saving()]
        backward = Backward(computation, tuple(unknown), len(known), len(saved))
        known += saved
    gradients = iter(call_p.bind(*known, *cotangents, computation=backward))
    return [next(gradients) if i in unknown else None for i in range(len(args))]


def _batch(
    primitive: Primitive, axis_data: Any, args: Arrays, dims: Arrays, *, computation: Computation
) -> tuple[Arrays, Arrays]:
    mapped = tuple(dim is not None for dim in dims)
    if not any(mapped):
        results = primitive.bind(*args, computation=computation)
        return results, [None] * len(results)
    args = [
        a if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(args, dims, strict=True)
    ]
    computation = mapped_over(computation, mapped, args)

    def axes() -> tuple[list[Axes], list[Axes]]:
        def names(array: Any, is_mapped: bool = True) -> Axes:
            return (BATCH,) * is_mapped + (None,) * (len(array.shape) - is_mapped)

        return list(map(names, args, mapped)), list(map(names, computation.result_types(args)))

    with outside_vmap(axis_data):
        results = per_shard(functools.partial(primitive.bind, computation=computation), args, axes)
    return results, [0] * len(results)


for _primitive in (call_p, tangent_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_abstract_eval)
    _primitive.def_impl(functools.partial(_impl, _primitive))
    mlir.register_lowering(_primitive, _lower)
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    ad.primitive_transposes[_primitive] = _transpose
