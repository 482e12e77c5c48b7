"""Automatic sharding on a platform whose compiler cannot call back, which the CPU here imitates."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from dispatch.op_table import ROWS
from dispatch.test_transformations import TRANSFORMATIONS, check_compiled, mesh_of
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk
from portakern import _compat

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def no_callbacks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat, "takes_partitioners", lambda platform: False)
        jax.clear_caches()
        yield
    jax.clear_caches()


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32) / 4


def check(f, *placed, gathers=False):
    """Takes pairs of an array and its spec. Gives the compiled program and `explain`'s records."""
    mesh = mesh_of(AxisType.Auto)
    args = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in placed]
    whole = [array for array, _ in placed]
    program = compiled(f, *args)
    assert_close(program(*args), compiled(f, *whole)(*whole))
    text = program.as_text()
    assert gathers or not re.search("all-gather|all-to-all", text)
    return text, pk.explain(f, *args)


def combinations():
    usual = {("matmul_int4", "model"), ("rms_norm", "batch")}
    for row in (row for row in ROWS if row.native):
        for split in ("batch", "model", "contraction", "vmap"):
            marks = [] if (row.name, split) in usual else [pytest.mark.thorough]
            yield pytest.param(row, split, id=f"{row.name}-{split}", marks=marks)


@pytest.mark.parametrize(("row", "split"), list(combinations()))
def test_each_shard_gets_the_kernel(row, split):
    op = functools.partial(row.op, implementation="native")
    check_compiled(row, "native", op, TRANSFORMATIONS[f"automatic_{split}"])


def test_a_scanned_model_is_split_as_its_tokens_and_weights_are():
    def model(tokens, table, into, out):
        def layer(x, weights):
            heads = pk.matmul(pk.rms_norm(x), weights[0]).reshape(4, 6, 2, 8)
            mixed = pk.dot_product_attention(heads, heads, heads).reshape(24, 16)
            return x + pk.matmul(mixed, weights[1]).reshape(x.shape), None

        return jax.lax.scan(layer, table[tokens], (into, out))[0]

    text, records = check(
        model,
        (RNG.integers(0, 9, (4, 6), np.int32), P("batch")),
        (floats(9, 10), P()),
        (floats(3, 10, 16), P(None, None, "model")),
        (floats(3, 16, 10), P(None, "model")),
    )
    assert len(native_calls(text)) == 4
    assert {record.kernel for record in records} == {"native"}
    assert re.search(r'f32\[2,6,1,8\].*"portakern_attention"', text)


def test_a_batch_that_is_sharded_inside_the_program_is_split():
    rows = NamedSharding(mesh_of(AxisType.Auto), P(("batch", "model")))

    def f(x, w):
        return pk.matmul(jax.lax.with_sharding_constraint(x, rows), w)

    text, _ = check(f, (floats(8, 6), P()), (floats(6, 10), P()))
    assert re.search(r'f32\[2,10\].*"portakern_matmul"', text)


def test_a_batch_may_have_its_weights_shape():
    text, _ = check(pk.matmul, (floats(8, 8), P("batch")), (floats(8, 8), P(None, "model")))
    assert re.search(r'f32\[4,4\].*"portakern_matmul"', text)


@pytest.mark.parametrize("implementation", [None, "native"])
@pytest.mark.parametrize("second", [floats(8, 8), floats(2, 4, 8)], ids=["alike", "reshaped"])
def test_a_weight_in_doubt_is_left_to_xla_unless_a_kernel_is_required(second, implementation):
    def f(x, first, second):
        return pk.matmul(x @ first, second.reshape(-1, 8), implementation=implementation)

    first = floats(8 if second.ndim == 2 else 6, 8)
    placed = (floats(3, len(first)), P()), (first, P(None, "model")), (second, P("model"))
    text, (record,) = check(f, *placed, gathers=bool(implementation))
    assert bool(native_calls(text)) == (record.kernel == "native") == bool(implementation)
    assert implementation or "do not show how its weight is sharded" in record.rejected["native"]


@pytest.mark.parametrize("kernel", ["native", pytest.param("xla", marks=pytest.mark.thorough)])
def test_a_sharded_sequence_goes_round_the_ring(kernel):
    def attend(x):
        return pk.dot_product_attention(x, jnp.sin(x), -x, is_causal=True, implementation=kernel)

    text, _ = check(attend, (floats(2, 8, 1, 4), P("batch", "model")))
    assert "collective-permute" in text


def test_sharded_experts_stay_where_they_are():
    sizes = np.int32([3, 0, 2, 1])
    check(
        pk.ragged_dot, (floats(7, 6), P()), (floats(4, 6, 5), P(("batch", "model"))), (sizes, P())
    )
