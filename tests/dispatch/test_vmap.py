"""A mapped call takes about the memory that the same work takes unmapped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls
from dispatch.op_table import plain_losses, plain_ragged_dot
from dispatch.test_transformations import with_gradients
from flax import nnx

import portakern as pk

MIB = 2**20
KERNELS = ("native", "xla")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def gradient(f, args):
    floats = tuple(i for i, arg in enumerate(args) if arg.dtype == jnp.float32)
    return jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum(), floats)


def footprint(f, args):
    """The bytes of the gradient's temporaries, those of all its arrays, and its native kernels."""
    program = compiled(gradient(f, args), *args)
    memory = program.memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return memory.temp_size_in_bytes, total, set(native_calls(program.as_text()))


def rows(array):
    return array.reshape(-1, *array.shape[2:])


def as_one_sequence(query, key, value):
    return pk.dot_product_attention(query.reshape(1, -1, *query.shape[-2:]), key, value)


def as_more_heads(query, key, value):
    return CAUSAL(query.reshape(1, query.shape[2], -1, query.shape[4]), key, value)


def mixture(x, router, gate, up, down):
    layer = nnx.eval_shape(lambda: pk.nnx.MoE(*gate.shape[1:], gate.shape[0], 2, rngs=nnx.Rngs(0)))
    layer.router.kernel, layer.gate, layer.up, layer.down = map(nnx.Param, (router, gate, up, down))
    return layer(x)


CAUSAL = functools.partial(pk.dot_product_attention, is_causal=True)
LOSS = f32(48, 64, 256), f32(256, 30_000), i32(48, 64)
KEYS = f32(1, 4096, 2, 64)
# The op, its mapped axes, its arguments, and the same work as one call.
CASES = {
    "loss": (pk.linear_cross_entropy, (0, None, 0), LOSS, pk.linear_cross_entropy),
    "token_losses": (
        losses := functools.partial(pk.linear_cross_entropy, reduction="none"),
        (0, None, 0),
        LOSS,
        losses,
    ),
    "matmul": (pk.matmul, (0, None), (f32(48, 16, 256), f32(256, 1024)), pk.matmul),
    "gated_mlp": (
        pk.gated_mlp,
        (0, None, None, None),
        (f32(48, 16, 256), f32(256, 1024), f32(256, 1024), f32(1024, 256)),
        pk.gated_mlp,
    ),
    "experts": (
        pk.ragged_dot,
        (0, None, 0),
        (f32(48, 32, 256), f32(16, 256, 512), i32(48, 16)),
        lambda lhs, rhs, sizes: pk.ragged_dot(rows(lhs), rhs, sizes.sum(0)),
    ),
    "small_experts": (
        pk.ragged_dot,
        (0, None, 0),
        (f32(48, 256, 64), f32(4, 64, 128), i32(48, 4)),
        lambda lhs, rhs, sizes: pk.ragged_dot(rows(lhs), rhs, sizes.sum(0)),
    ),
    "mixture": (
        mixture,
        (0, None, None, None, None),
        (f32(48, 16, 256), f32(256, 8), f32(8, 256, 512), f32(8, 256, 512), f32(8, 512, 256)),
        mixture,
    ),
    "shared_keys": (
        pk.dot_product_attention,
        (0, None, None),
        (f32(48, 1, 16, 4, 64), KEYS, KEYS),
        as_one_sequence,
    ),
    "shared_keys_causal": (
        CAUSAL,
        (0, None, None),
        (f32(48, 1, 16, 4, 64), KEYS, KEYS),
        as_more_heads,
    ),
    "attention": (
        CAUSAL,
        (0, 0, 0),
        (f32(12, 2, 128, 4, 64),) * 3,
        lambda *args: CAUSAL(*map(rows, args)),
    ),
    "norm": (pk.rms_norm, (0, None), (f32(48, 4, 4096), f32(4096)), pk.rms_norm),
}
# These copy their rows to put the examples together, where the unmapped kernel copies nothing.
REORDERED = {"experts", "small_experts", "shared_keys_causal"}
USUAL = {("loss", "native"), ("experts", "native"), ("shared_keys_causal", "native")}


def combinations():
    for case in CASES:
        for kernel in KERNELS:
            marks = [] if (case, kernel) in USUAL else [pytest.mark.thorough]
            yield pytest.param(case, kernel, marks=marks)


@pytest.mark.parametrize(("case", "kernel"), list(combinations()))
def test_memory_stays_near_that_of_the_same_work_unmapped(case, kernel):
    op, in_axes, args, unmapped = CASES[case]
    with pk.use(kernel):
        temporaries, total, calls = footprint(jax.vmap(op, in_axes), args)
        least_temporaries, least_total, unmapped_calls = footprint(unmapped, args)
    assert total <= 1.5 * least_total
    assert temporaries <= 1.5 * least_temporaries or (case in REORDERED and kernel == "native")
    assert temporaries < 150 * MIB
    assert calls == unmapped_calls
    assert bool(calls) == (kernel == "native")


RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32) / 4


def summed_loss(x, w, labels):
    return plain_losses(x, w, labels).sum()


def mean_loss(x, w, labels):
    return summed_loss(x, w, labels) / (labels >= 0).sum()


LABELS = RNG.integers(0, 9, (2, 3, 4), np.int32)
LABELS[0, 1, :3] = -100
SIZES = np.int32([[2, 0, 3], [0, 0, 0], [9, 1, 1], [1, 1, 1]])
# The op, the same in plain JAX, the mapped axes of each vmap from the innermost, and the arguments.
VALUES = {
    "means_of_unequal_counts": (
        pk.linear_cross_entropy,
        mean_loss,
        [(0, None, 0)] * 2,
        (floats(2, 3, 4, 8), floats(8, 9), LABELS),
    ),
    "only_labels": (
        functools.partial(pk.linear_cross_entropy, reduction="sum"),
        summed_loss,
        [(None, None, 0)],
        (floats(4, 8), floats(8, 9), LABELS[0]),
    ),
    "own_groups": (
        pk.ragged_dot,
        plain_ragged_dot,
        [(0, None, 0)],
        (floats(4, 5, 32), floats(3, 32, 32), SIZES),
    ),
    "shared_grouped_keys": (
        CAUSAL,
        functools.partial(jax.nn.dot_product_attention, is_causal=True),
        [(0, None, None)],
        (floats(3, 2, 5, 4, 8), floats(2, 5, 2, 8), floats(2, 5, 2, 8)),
    ),
    "shared_queries_in_steps": (
        pk.dot_product_attention,
        jax.nn.dot_product_attention,
        [(None, 0, 0)],
        (floats(1, 64, 2, 32), floats(12, 1, 3, 2, 32), floats(12, 1, 3, 2, 32)),
    ),
}


@pytest.mark.parametrize("kernel", ["native", pytest.param("xla", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("case", VALUES)
def test_each_example_gets_its_own_result_and_gradient(case, kernel):
    op, plain, levels, args = VALUES[case]
    op, plain = (functools.reduce(jax.vmap, levels, f) for f in (op, plain))
    with pk.use(kernel):
        program = compiled(with_gradients(op), *args)
    assert_close(program(*args), compiled(with_gradients(plain), *args)(*args))
    assert bool(native_calls(program.as_text())) == (kernel == "native")


def test_without_a_gradient_many_rows_are_sorted_a_few_examples_at_a_time():
    args = floats(8, 256, 32), floats(3, 32, 32), RNG.integers(0, 99, (8, 3), np.int32)
    program = compiled(jax.vmap(pk.ragged_dot, (0, None, 0)), *args)
    assert_close(program(*args), compiled(jax.vmap(plain_ragged_dot, (0, None, 0)), *args)(*args))
    assert program.memory_analysis().temp_size_in_bytes < args[0].nbytes


@pytest.mark.usefixtures("restored_registry")
@pytest.mark.parametrize(("axes", "rows"), [("(k),(k,*n)->(*n)", 48 * 4), (None, 4)])
def test_a_users_op_is_folded_along_its_axes_or_else_sums_its_gradient_in_a_loop(axes, rows):
    def backward(cotangent, saved, x, w):
        seen.add(len(x))
        return cotangent @ w.T, x.T @ cotangent

    seen, project = set(), pk.op(lambda x, w: x @ w, name="project", axes=axes)
    pk.register(project, platform="cpu", name="own", forward=jnp.dot, backward=backward)
    args = floats(48, 4, 128), floats(128, 256)
    program = compiled(gradient(jax.vmap(project, (0, None)), args), *args)
    assert_close(program(*args), compiled(gradient(jnp.dot, args), *args)(*args))
    assert seen == {rows}
    assert program.memory_analysis().temp_size_in_bytes < 8 * args[1].nbytes
