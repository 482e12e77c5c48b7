"""Sharded experts stay where they are, in `ragged_dot` and in the layer."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from dispatch.op_table import plain_ragged_dot, quantized
from dispatch.test_transformations import with_gradients
from dispatch.test_vmap import mixture
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern._trials.weights import Quantized

KINDS = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}
RNG = np.random.default_rng(0)
BOTH = ("a", "b")
LHS, SIZES = RNG.normal(size=(12, 64)).astype(np.float32), np.int32([4, 0, 5, 2])
WEIGHTS = {
    "float": RNG.normal(size=(4, 64, 32)).astype(np.float32) / 8,
    "int4": quantized(Quantized("int4", shift="zero_points"), 4, 64, 32)(RNG),
}
# The specs of lhs, rhs and group_sizes.
LAYOUTS = {
    "experts": (P(), P(BOTH), P()),
    "all_on_one_axis": (P(BOTH), P(BOTH), P(BOTH)),
    "rows_and_experts": (P("a"), P("b"), P()),
    "experts_and_columns": (P(), P("a", None, "b"), P()),
    "experts_and_depth": (P(None, "b"), P("a", "b"), P("a")),
    "rows_against_columns": (P("a"), P(None, None, "a"), P()),
    "rows_against_depth": (P("a"), P(None, "a"), P()),
}


def mesh_of(kind):
    return jax.make_mesh((2, 2), BOTH, (KINDS[kind],) * 2)


def put(array, mesh, spec):
    sharding = NamedSharding(mesh, spec)
    is_quantized = isinstance(array, pk.QuantizedArray)
    return jax.device_put(array, array.leaf_shardings(sharding) if is_quantized else sharding)


def gathered_ranks(text):
    """Every leaf of an expert's weight has three dimensions or more, and nothing else here has."""
    results = re.findall(r"= (.*) all-gather(?:-start)?\(", text)
    return {shape.count(",") + 1 for shape in re.findall(r"\[([\d,]*)\]", " ".join(results))}


def ragged_cases():
    usual = {("all_on_one_axis", "float", "explicit"), ("experts", "int4", "automatic")}
    for i, layout in enumerate(LAYOUTS):
        for weight in ("int4",) if "against" in layout else WEIGHTS:
            for j, kind in enumerate(KINDS):
                kernel = "native" if (i + j + (weight == "int4")) % 2 == 0 else "xla"
                marks = [] if (layout, weight, kind) in usual else [pytest.mark.thorough]
                yield pytest.param(layout, weight, kind, kernel, marks=marks)


@pytest.mark.parametrize(("layout", "weight", "kind", "kernel"), list(ragged_cases()))
def test_ragged_dot_gathers_no_weight(layout, weight, kind, kernel):
    whole, mesh = (LHS, WEIGHTS[weight], SIZES), mesh_of(kind)
    args = [put(array, mesh, spec) for array, spec in zip(whole, LAYOUTS[layout], strict=True)]
    with jax.set_mesh(mesh), pk.use(kernel):
        program = compiled(with_gradients(pk.ragged_dot), *args)
    assert_close(program(*args), compiled(with_gradients(plain_ragged_dot), *whole)(*whole))
    assert gathered_ranks(program.as_text()) <= {1, 2}
    assert bool(native_calls(program.as_text())) == (kernel == "native")


@pytest.mark.parametrize("named", [False, True])
def test_out_sharding(named):
    mesh = mesh_of("explicit")
    args = put(LHS, mesh, P(None, "a")), put(WEIGHTS["float"], mesh, P(None, "a")), SIZES
    wanted = NamedSharding(mesh, P("b", "a"))
    with jax.set_mesh(mesh):
        sharding = wanted if named else wanted.spec
        out = compiled(lambda *args: pk.ragged_dot(*args, out_sharding=sharding), *args)(*args)
    assert out.sharding == wanted
    groups = np.repeat(range(4), SIZES)
    assert_close(np.asarray(out)[:11], np.einsum("mk,mkn->mn", LHS[:11], WEIGHTS["float"][groups]))


def test_out_sharding_must_be_a_sharding():
    with pytest.raises(ValueError, match=r"out_sharding must be a NamedSharding.* got 'a'"):
        pk.ragged_dot(LHS, WEIGHTS["float"], SIZES, out_sharding="a")


# The specs of the tokens, of gate and up, and of down.
LAYER_LAYOUTS = {
    "experts": (P(), P(BOTH), P(BOTH)),
    "tokens_and_experts": (P(BOTH), P(BOTH), P(BOTH)),
    "tokens_and_hidden": (P("a"), P(None, None, "b"), P(None, "b")),
    "experts_and_hidden": (P("b"), P("a", None, "b"), P("a", "b")),
}


def layer_cases():
    for layout in LAYER_LAYOUTS:
        for kind in KINDS:
            is_usual = (layout, kind) == ("tokens_and_experts", "explicit")
            yield pytest.param(
                layout, kind, "float", marks=[] if is_usual else [pytest.mark.thorough]
            )
    yield pytest.param("experts_and_hidden", "explicit", "int8", marks=pytest.mark.thorough)


def dense_mixture(x, router, gate, up, down):
    gate, up, down = (w.dequantize() if hasattr(w, "codes") else w for w in (gate, up, down))
    scores = jax.nn.softmax(x @ router)
    scores = jnp.where(scores >= jnp.sort(scores)[:, -2:-1], scores, 0)
    outputs = (jax.nn.silu(x @ gate) * (x @ up)) @ down
    return jnp.einsum("te,etd->td", scores / scores.sum(-1, keepdims=True), outputs)


@pytest.mark.parametrize(("layout", "kind", "weight"), list(layer_cases()))
def test_the_layer_gathers_no_weight(layout, kind, weight):
    def floats(*shape):
        return RNG.normal(size=shape).astype(np.float32) / 4

    def expert(*shape):
        return floats(*shape) if weight == "float" else quantized(Quantized(weight), *shape)(RNG)

    whole = floats(8, 32), floats(32, 4), expert(4, 32, 64), expert(4, 32, 64), expert(4, 64, 32)
    mesh, (tokens, into, out) = mesh_of(kind), LAYER_LAYOUTS[layout]
    args = list(map(put, whole, [mesh] * 5, (tokens, P(), into, into, out)))
    with jax.set_mesh(mesh):
        program = compiled(with_gradients(mixture), *args)
    got = program(*args)
    assert_close(got, compiled(with_gradients(dense_mixture), *whole)(*whole))
    assert not re.search(r"\[4,(32,64|64,32)\]", program.as_text())
    assert weight == "float" or gathered_ranks(program.as_text()) <= {1, 2}
    assert kind == "automatic" or got[0].sharding.is_equivalent_to(args[0].sharding, 2)
