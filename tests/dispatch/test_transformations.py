"""Every op, on every kernel, under every transformation: the values and the compiled program."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch import decoding_table, paged_table
from dispatch.helpers import assert_close, compiled, native_calls
from dispatch.op_table import ROWS
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern._dispatch import registry


def is_float(argument):
    return not isinstance(argument, pk.QuantizedArray) and argument.dtype == np.float32


def in_floats(f, args):
    """`f` as a function of the list of its float arguments, and that list."""
    places = [i for i, argument in enumerate(args) if is_float(argument)]

    def restricted(floats):
        replaced = dict(zip(places, floats, strict=True))
        return f(*(replaced.get(i, argument) for i, argument in enumerate(args)))

    return restricted, [args[i] for i in places]


def with_gradients(f):
    def function(*args):
        restricted, floats = in_floats(f, args)
        out, pull_back = jax.vjp(restricted, floats)
        return out, pull_back(jnp.cos(out))[0]

    return function


def jvp(f):
    def function(*args):
        restricted, floats = in_floats(f, args)
        return jax.jvp(restricted, (floats,), (jax.tree.map(jnp.cos, floats),))

    return function


def slope(f):
    """A scalar that depends on all the gradients."""
    return lambda *args: sum(jnp.sin(g).mean() for g in with_gradients(f)(*args)[1])


def jacrev(f):
    def function(*args):
        restricted, floats = in_floats(f, args)
        return jax.jacrev(lambda floats: jnp.sin(restricted(floats)).ravel()[-3:])(floats)

    return function


def scan(f):
    def function(*args):
        return jax.lax.scan(lambda _, s: (None, f(args[0] * s, *args[1:])), None, steps)[1]

    steps = np.float32([1, 0.5])
    return function


def every(args):
    return (0,) * len(args)


def first(args):
    return (0, *[None] * (len(args) - 1))


def others(args):
    return (None, *[0] * (len(args) - 1)) if len(args) > 1 else (0,)


def vmap(f, subset):
    return lambda *args: jax.vmap(f, subset(args))(*args)


def nested_vmap(f):
    """An op of one argument has no others, so its batch serves as the inner axis."""
    return vmap(vmap(f, first), others)


def stacked(row, subset):
    pairs = zip(row.arguments(0), row.arguments(1), subset(row.makers), strict=True)
    return [
        a if axis is None else jax.tree.map(lambda *x: np.stack(x), a, b) for a, b, axis in pairs
    ]


def spec(dimension, axis):
    return P() if dimension is None else P(*[None] * dimension, axis)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("batch", "model"), axis_types=(kind,) * 2)


def shard_map(f, row):
    in_specs = tuple(spec(dimension, "batch") for dimension in row.batch)
    options = {"mesh": mesh_of(AxisType.Auto), "in_specs": in_specs, "out_specs": P("batch")}
    return jax.shard_map(lambda *args: f(*args)[None], check_vma=True, **options)


def loop_over_shards(f, row):
    def shard(i, argument, dimension):
        return argument if dimension is None else jnp.split(argument, 2, dimension)[i]

    return lambda *args: jnp.stack(
        [f(*map(shard, [i] * len(args), args, row.batch)) for i in (0, 1)]
    )


@dataclasses.dataclass(frozen=True)
class Transformation:
    """`apply(f, row)` is to the op what `reference` (by default the same) is to plain JAX.

    Attributes:
      mapped: the arguments that gain a leading axis.
      backward: whether the backward kernel runs.
      sharding: the kind of mesh and the dimensions that are split over it.
    """

    apply: Callable
    reference: Callable | None = None
    mapped: Callable | None = None
    backward: bool = True
    sharding: tuple = ()

    def arguments(self, row):
        return stacked(row, self.mapped) if self.mapped else row.arguments()


def value(f, row):
    return f


def gradients(f, row):
    return with_gradients(f)


def mapped_gradients(f, row):
    return with_gradients(vmap(f, first))


T = Transformation
TRANSFORMATIONS = {
    "jit": T(value, backward=False),
    "grad": T(gradients),
    "jvp": T(lambda f, _: jvp(f), backward=False),
    "forward_over_reverse": T(lambda f, _: jvp(slope(f))),
    "reverse_over_reverse": T(lambda f, _: with_gradients(slope(f))),
    "jacrev": T(lambda f, _: jacrev(f), backward=False),
    "remat": T(lambda f, _: with_gradients(jax.checkpoint(f)), gradients),
    "scan": T(lambda f, _: with_gradients(scan(f))),
    "vmap_of_grad": T(lambda f, _: vmap(with_gradients(f), every), mapped=every),
    "grad_of_vmap": T(mapped_gradients, mapped=first),
    "grad_of_nested_vmap": T(lambda f, _: with_gradients(nested_vmap(f)), mapped=every),
    "shard_map": T(
        lambda f, row: with_gradients(shard_map(f, row)),
        lambda f, row: with_gradients(loop_over_shards(f, row)),
    ),
}
for name, kind in {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}.items():
    TRANSFORMATIONS |= {
        f"{name}_batch": T(gradients, sharding=(kind, "batch")),
        f"{name}_model": T(gradients, sharding=(kind, "model")),
        f"{name}_contraction": T(gradients, sharding=(kind, "inner")),
        f"{name}_vmap": T(mapped_gradients, mapped=first, sharding=(kind, "mapped")),
    }


def placed(row, args, mesh, split):
    """Heads or columns are split over one mesh axis while the batch is over the other."""
    if split == "mapped":
        specs = [spec(dimension, "batch") for dimension in first(args)]
    elif split == "model":
        specs = [
            P(*({b: "batch", m: "model"}.get(i) for i in range(max(b or 0, m or 0) + 1)))
            for b, m in zip(row.batch, row.model, strict=True)
        ]
    else:
        axes = ("batch", "model") if split == "batch" else "model"
        specs = [spec(dimension, axes) for dimension in getattr(row, split)]

    def put(argument, spec):
        sharding = NamedSharding(mesh, spec)
        if isinstance(argument, pk.QuantizedArray):
            sharding = argument.leaf_shardings(sharding)
        return jax.device_put(argument, sharding)

    return list(map(put, args, specs))


@functools.cache
def expected(row, reference, mapped=None):
    args = T(reference, mapped=mapped).arguments(row)
    return compiled(reference(row.plain, row), *args)(*args)


def check_compiled(row, kernel, f, transformation):
    args, context, split = transformation.arguments(row), contextlib.nullcontext, None
    if transformation.sharding:
        kind, split = transformation.sharding
        args = placed(row, args, mesh_of(kind), split)
        if kind == AxisType.Explicit:
            context = functools.partial(jax.set_mesh, mesh_of(kind))
    function = jax.jit(transformation.apply(f, row))
    with context():
        program, records = compiled(function, *args), pk.explain(function, *args)
    reference = transformation.reference or transformation.apply
    assert_close(program(*args), expected(row, reference, transformation.mapped))

    calls = native_calls(program.as_text())
    if kernel == "native":
        assert len(calls) >= (row.native if transformation.backward else 1)
    else:
        assert not calls
    assert {record.kernel for record in records if record.direction == "forward"} == {kernel}
    gathers = row.gathers
    if AxisType.Auto in transformation.sharding:
        gathers += row.native_gathers if kernel == "native" else row.xla_gathers
    if split not in gathers:
        assert "all-gather" not in program.as_text()


def check_eager(row, kernel, f):
    assert_close(f(*row.arguments()), expected(row, value))
    assert_close(with_gradients(f)(*row.arguments()), expected(row, gradients))


def check_export(row, kernel, f):
    """One module for three platforms and any batch size."""
    args = row.arguments()
    shapes = [None if dimension is None else "b, ..." for dimension in row.batch]
    types = jax.export.symbolic_args_specs(args, tuple(shapes))
    leaves, tree = jax.tree.flatten(types)

    def flat(*leaves):
        with pk.use(kernel):
            return with_gradients(row.op)(*tree.unflatten(leaves))

    targets = native_calls(jax.jit(flat).lower(*jax.tree.leaves(args)).as_text())
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in set(targets)]
    options = {"platforms": ("tpu", "cpu", "cuda"), "disabled_checks": allowed}
    exported = jax.export.export(jax.jit(flat), **options)(*leaves)
    program = compiled(exported.call, *jax.tree.leaves(args))
    assert_close(program(*jax.tree.leaves(args)), expected(row, gradients))
    calls = native_calls(program.as_text())
    assert len(calls) >= row.native if kernel == "native" else not calls


CHECKS = {"eager": check_eager, "export": check_export} | {
    name: functools.partial(check_compiled, transformation=transformation)
    for name, transformation in TRANSFORMATIONS.items()
}
KERNELS = [(row, kernel) for row in ROWS for kernel in ("xla", "native")[: 1 + bool(row.native)]]


def combinations():
    """The usual run has a share of each op's and each transformation's. CI runs the rest."""
    for row, kernel in KERNELS:
        stride = 3 if kernel == "xla" else 2
        for i, name in enumerate(CHECKS, ROWS.index(row)):
            marks = [pytest.mark.thorough] if i % stride and name != "grad" else []
            yield pytest.param(row, kernel, name, id=f"{row.name}-{kernel}-{name}", marks=marks)
    for row in (*paged_table.ROWS, *decoding_table.ROWS):
        kernel, marks = "native" if row.native else "xla", pytest.mark.thorough
        for name in paged_table.CHECKS:
            yield pytest.param(row, kernel, name, id=f"{row.name}-{kernel}-{name}", marks=marks)


@pytest.mark.parametrize(("row", "kernel", "transformation"), list(combinations()))
def test_transformation(row, kernel, transformation):
    CHECKS[transformation](row, kernel, functools.partial(row.op, implementation=kernel))


def test_the_table_has_every_op_and_every_cpu_kernel():
    def records(row):
        explained = pk.explain(row.op, *row.arguments(), platform="cpu")
        return [(r.op, r.kernel) for r in explained if not r.inside]

    chosen = {row: records(row) for row in (*ROWS, *paged_table.ROWS, *decoding_table.ROWS)}
    # Only a derivative calls kept_matmul, which tests/ops/test_compute_formats.py transforms.
    assert {op for ((op, _),) in chosen.values()} == set(registry._ops) - {"kept_matmul"}
    assert all((kernel == "native") == bool(row.native) for row, ((_, kernel),) in chosen.items())


def test_under_automatic_sharding_the_loss_prefers_the_portable_form():
    row = next(row for row in ROWS if row.name == "mean_loss")
    args = placed(row, row.arguments(), mesh_of(AxisType.Auto), "model")
    (record,) = pk.explain(row.op, *args)
    assert record.kernel == "xla"
    assert "sharded vocabulary" in record.rejected["native"]
    assert "all-gather" not in compiled(with_gradients(row.op), *args).as_text()
