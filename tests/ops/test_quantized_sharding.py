"""Quantized weights that are sharded along N, or along K at the edges of groups."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern._trials.case import Draw
from portakern._trials.quantized import LEVELS, dense, rounded
from portakern._trials.weights import Quantized, off_ties

ROWS, COLUMNS = P("model", None), P(None, "model")
# Between them they have every leaf, codes in several planes, and groups on both sides of a block.
EVERY_LEAF = Quantized("int3", 64, "float16", "zero_points", outer=True)
SMALL_GROUPS = Quantized("int4", 16, "float32", "offsets")
ROTATED, REORDERED = Quantized("mxfp4", rotation=64), Quantized("int4", reordered=True)


def make(kind, *shape):
    return kind.maker(*shape)(Draw(np.random.default_rng(shape), None, {}))


def inputs_for(w, rows=3):
    draw = Draw(np.random.default_rng(0), np.float32, {"w": w})
    return off_ties(rows, w.shape[-2], input_format="int8")(draw)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("model",), axis_types=(kind,))


def put(w, mesh, spec):
    return jax.device_put(w, w.leaf_shardings(NamedSharding(mesh, spec)))


def run(function, args, mesh, kernel, *, gathers=False):
    with jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
        program = compiled(functools.partial(function, implementation=kernel), *args)
    assert bool(native_calls(program.as_text())) == (kernel == "native")
    assert gathers or "all-gather" not in program.as_text()
    return program(*args)


@pytest.mark.parametrize(("spec", "axis"), [(ROWS, 0), (COLUMNS, 1)], ids=["rows", "columns"])
def test_each_shard_is_the_weights_own_slice(spec, axis):
    for kind in (*map(Quantized, LEVELS), EVERY_LEAF, SMALL_GROUPS, ROTATED):
        w = make(kind, 256, 64)
        sharded = put(w, mesh_of(), spec)
        for i, expected in enumerate(np.split(dense(w), 4, axis)):
            shard = jax.tree.map(lambda leaf, i=i: leaf.addressable_data(i), sharded)
            np.testing.assert_allclose(dense(shard), expected, rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda t: t.name)
@pytest.mark.parametrize(
    ("kind", "spec", "kernel", "input_format"),
    [
        (EVERY_LEAF, ROWS, "native", "int8"),
        (EVERY_LEAF, COLUMNS, "native", None),
        (SMALL_GROUPS, ROWS, "native", None),
        (SMALL_GROUPS, ROWS, "xla", "int8"),
        (EVERY_LEAF, ROWS, "xla", None),
        (EVERY_LEAF, COLUMNS, "xla", "int8"),
        (ROTATED, ROWS, "native", "int8"),
        (REORDERED, COLUMNS, "native", None),
    ],
    ids=str,
)
def test_matmul(kind, spec, kernel, input_format, axis_type):
    w, mesh = make(kind, 256, 64), mesh_of(axis_type)
    x = inputs_for(w)
    args = jax.device_put(x, NamedSharding(mesh, P(None, spec[0]))), put(w, mesh, spec)
    # XLA cannot follow the portable form's walk along K, as docs/quantization.md says.
    gathers = (kernel, spec, axis_type) == ("xla", ROWS, AxisType.Auto)
    multiply = functools.partial(pk.matmul, input_format=input_format)
    out = run(multiply, args, mesh, kernel, gathers=gathers)
    assert_close(out, np.float32(rounded(np.float64(x), w, input_format) @ dense(w)))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda t: t.name)
def test_gated_mlp_splits_its_hidden_features(axis_type):
    mesh, gate, down = mesh_of(axis_type), make(EVERY_LEAF, 64, 256), make(SMALL_GROUPS, 256, 19)
    x = inputs_for(gate)
    args = x, *[put(gate, mesh, COLUMNS)] * 2, put(down, mesh, ROWS)
    gates = x @ dense(gate)
    expected = gates**2 / (1 + np.exp(-gates)) @ dense(down)
    assert_close(run(pk.gated_mlp, args, mesh, "native"), np.float32(expected))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda t: t.name)
@pytest.mark.parametrize("spec", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_ragged_dot(spec, axis_type):
    mesh, w = mesh_of(axis_type), make(EVERY_LEAF, 2, 256, 64)
    x = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    lhs = jax.device_put(x, NamedSharding(mesh, P(None, spec[0])))
    args = lhs, put(w, mesh, P(None, *spec)), np.int32([1, 2])
    expected = np.einsum("mk,mkn->mn", x, dense(w)[[0, 1, 1]])
    assert_close(run(pk.ragged_dot, args, mesh, "native"), np.float32(expected))


def test_a_sharded_vocabulary():
    mesh, w, labels = mesh_of(AxisType.Explicit), make(EVERY_LEAF, 64, 64), np.int32([0, 17, 63])
    x = inputs_for(w)
    logits = x @ dense(w)
    expected = (np.log(np.exp(logits).sum(1)) - logits[range(3), labels]).mean()
    out = run(pk.linear_cross_entropy, (x, put(w, mesh, COLUMNS), labels), mesh, "native")
    assert_close(out, np.float32(expected))


def row_parallel(x, w, specs):
    def local(x, w):
        return jax.lax.psum(pk.matmul(x, w, implementation="native"), "model")

    return jax.shard_map(local, mesh=mesh_of(), in_specs=(COLUMNS, specs), out_specs=P())(x, w)


def test_shard_map_takes_the_leaves_specs():
    w = make(EVERY_LEAF, 256, 19)
    x = inputs_for(w)
    out = jax.jit(functools.partial(row_parallel, specs=w.leaf_shardings(ROWS)))(x, w)
    assert_close(out, np.float32(x @ dense(w)))


def test_leaves_that_are_cut_inside_a_block_are_refused_or_put_together_again():
    w = make(SMALL_GROUPS, 64, 16)
    x, mesh = inputs_for(w), mesh_of(AxisType.Explicit)
    with pytest.raises(ValueError, match="use its leaf_shardings"):
        row_parallel(x, w, COLUMNS)
    args = x, jax.device_put(w, NamedSharding(mesh, COLUMNS))
    assert_close(run(pk.matmul, args, mesh, "native", gathers=True), np.float32(x @ dense(w)))


@pytest.mark.parametrize(
    ("kind", "shape", "spec", "message"),
    [
        (EVERY_LEAF, (128, 64), ROWS, "a multiple of 64 rows"),
        (SMALL_GROUPS, (64, 64), ROWS, "a multiple of 32 rows"),
        (ROTATED, (128, 64), ROWS, "a multiple of 64 rows"),
        (SMALL_GROUPS, (250, 64), ROWS, "a multiple of 32 rows"),
        (REORDERED, (256, 64), ROWS, "only its columns can be sharded"),
        (SMALL_GROUPS, (64, 60), COLUMNS, "whole tiles of 16 columns"),
        (SMALL_GROUPS, (3, 64, 64), P("model"), "4 shards do not divide 3"),
        (SMALL_GROUPS, (64, 64), P(None, None, "model"), "more dimensions than"),
    ],
    ids=str,
)
def test_a_cut_that_would_change_the_values_raises(kind, shape, spec, message):
    with pytest.raises(ValueError, match=message):
        put(make(kind, *shape), mesh_of(), spec)
