"""The products inside `gated_mlp` and the loss go to `matmul`'s kernels."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch import test_transformations as table
from dispatch.helpers import assert_close, compiled, native_calls
from dispatch.op_table import ROWS
from jax.sharding import AxisType

import portakern as pk
from portakern._dispatch import registry

COMPOSITES = ("gated_mlp", "linear_cross_entropy")
NAMED = {row.name: row for row in ROWS}
# The calls of `matmul` for the value, and for the value with its gradients.
PRODUCTS = {"gated_mlp": (3, 8), "mean_loss": (1, 2), "token_losses": (1, 3)}


@pytest.fixture(scope="module", autouse=True)
def _only_matmul_has_a_kernel():
    """As on a platform whose vendor has written nothing else."""
    registry.ops()
    kept = {
        source: [entry for entry in entries if entry[0] != "cpu" or entry[1].op not in COMPOSITES]
        for source, entries in registry._supplied.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_supplied", kept)
        jax.clear_caches()
        yield
    jax.clear_caches()


def parts(records):
    return [(r.kernel, r.direction) for r in records if r.op == "matmul" and r.inside in COMPOSITES]


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_products_run_in_the_kernel_and_explain_lists_them(name):
    row = NAMED[name]
    args = row.arguments()
    for transformation, count in zip((table.value, table.gradients), PRODUCTS[name], strict=True):
        program = compiled(function := transformation(row.op, row), *args)
        assert_close(program(*args), table.expected(row, transformation))
        assert "portakern_matmul" in native_calls(program.as_text())
        listed = parts(pk.explain(function, *args))
        assert [kernel for kernel, _ in listed] == ["native"] * count
    assert ("native", "backward") in listed
    lowered = jax.jit(function).lower(*args).as_text()
    assert native_calls(lowered).count("portakern_matmul") == len(listed)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "jvp",
        "forward_over_reverse",
        "vmap_of_grad",
        "grad_of_vmap",
        "shard_map",
        "explicit_model",
        "explicit_contraction",
        "automatic_batch",
        "automatic_vmap",
    ],
)
@pytest.mark.parametrize("row", [NAMED["gated_mlp"], NAMED["mean_loss"]], ids=lambda row: row.name)
def test_they_stay_in_the_kernel_under_a_transformation(row, name):
    transformation = table.TRANSFORMATIONS[name]
    args, context = transformation.arguments(row), contextlib.nullcontext()
    if transformation.sharding:
        kind, split = transformation.sharding
        args = table.placed(row, args, table.mesh_of(kind), split)
        context = jax.set_mesh(table.mesh_of(kind)) if kind == AxisType.Explicit else context
    function = jax.jit(transformation.apply(row.op, row))
    with context:
        program, records = compiled(function, *args), pk.explain(function, *args)
    reference = transformation.reference or transformation.apply
    assert_close(program(*args), table.expected(row, reference, transformation.mapped))
    # XLA splits the whole loss itself, so as not to gather the vocabulary.
    is_split_by_xla = row.name == "mean_loss" and AxisType.Auto in transformation.sharding
    assert ("portakern_matmul" in native_calls(program.as_text())) != is_split_by_xla
    assert (("native", "forward") in parts(records)) != is_split_by_xla


@pytest.mark.thorough
def test_an_exported_module_has_the_kernel_for_its_platform_alone():
    table.check_export(NAMED["gated_mlp"], "native", None)


@pytest.mark.parametrize("name", ["gated_mlp", "mean_loss"])
def test_asking_for_the_portable_form_leaves_no_kernel_inside(name):
    row = NAMED[name]
    required = table.with_gradients(functools.partial(row.op, implementation="xla"))
    assert not native_calls(jax.jit(required).lower(*row.arguments()).as_text())
    with pk.use("xla"):
        assert not native_calls(jax.jit(row.op).lower(*row.arguments()).as_text())
        assert not parts(pk.explain(row.op, *row.arguments()))


def test_the_tpus_matmul_serves_its_mlp():
    x = jax.ShapeDtypeStruct((8, 256), jnp.bfloat16)
    w = jax.eval_shape(lambda: pk.quantize(jnp.ones((256, 256)), "int4"))

    def step(x, w):
        return jax.value_and_grad(lambda x: pk.gated_mlp(x, w, w, w).sum())(x)

    with pk.assume_chips(tpu="TPU v6 lite"):
        listed = parts(records := pk.explain(step, x, w, platform="tpu"))
        text = jax.jit(step).trace(x, w).lower(lowering_platforms=("tpu",)).as_text()
    assert sorted(listed) == [("mosaic_tpu", "backward")] * 3 + [("mosaic_tpu", "forward")] * 5
    assert "tpu_custom_call" in text
    assert "dot_general" not in text
    assert "matmul in gated_mlp (backward)" in repr(records)


def test_explain_says_why_a_kernel_declines_a_part():
    x, w = jnp.ones((8, 256), jnp.bfloat16), jnp.ones((256, 256), jnp.bfloat16)
    _, *products = pk.explain(pk.gated_mlp, x, w, w, w, platform="tpu", chip="TPU v6 lite")
    assert [record.kernel for record in products] == ["xla"] * 3
    assert "leaves float ones to XLA" in products[0].rejected["mosaic_tpu"]


def test_float16_sums_do_not_overflow_between_the_products():
    x, wide = np.full((2, 32), 100, np.float16), np.full((32, 32), 100, np.float16)
    down = np.full((32, 4), 2.0**-24, np.float16)
    program = compiled(pk.gated_mlp, x / 8, wide, wide / 16, down)
    assert native_calls(program.as_text())
    np.testing.assert_allclose(program(x / 8, wide, wide / 16, down), 32e8 * 2.0**-24, rtol=1e-3)


@pytest.mark.usefixtures("restored_registry")
def test_a_kernel_with_no_backward_still_serves_the_forward_products():
    def forward(x, w):
        with jax.named_scope("anvil"):
            return x @ w

    pk.register(pk.matmul, platform="cpu", name="anvil", forward=forward, priority=1)
    row = NAMED["token_losses"]
    program = compiled(function := table.with_gradients(row.op), *row.arguments())
    assert_close(program(*row.arguments()), table.expected(row, table.gradients))
    assert "anvil" in program.as_text()
    assert set(parts(pk.explain(function, *row.arguments()))) == {
        ("anvil", "forward"),
        ("xla", "backward"),
    }
