"""A mapped call takes about the memory that the same work takes unmapped."""

import functools

import jax
import jax.numpy as jnp
import pytest
from dispatch.helpers import compiled, native_calls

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


def temporaries(f, args):
    program = compiled(gradient(f, args), *args)
    return program.memory_analysis().temp_size_in_bytes, native_calls(program.as_text())


def rows(array):
    return array.reshape(-1, *array.shape[2:])


def as_one_sequence(query, key, value, **options):
    return pk.dot_product_attention(query.reshape(1, -1, *query.shape[-2:]), key, value, **options)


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
    "shared_keys": (
        pk.dot_product_attention,
        (0, None, None),
        (f32(48, 1, 16, 4, 64), KEYS, KEYS),
        as_one_sequence,
    ),
    "attention": (
        CAUSAL,
        (0, 0, 0),
        (f32(12, 2, 128, 4, 64),) * 3,
        lambda *args: CAUSAL(*map(rows, args)),
    ),
    "norm": (pk.rms_norm, (0, None), (f32(48, 4, 4096), f32(4096)), pk.rms_norm),
}
USUAL = {("loss", "native"), ("shared_keys", "native")}


def combinations():
    for case in CASES:
        for kernel in KERNELS:
            marks = [] if (case, kernel) in USUAL else [pytest.mark.thorough]
            yield pytest.param(case, kernel, marks=marks)


@pytest.mark.parametrize(("case", "kernel"), list(combinations()))
def test_memory_stays_near_that_of_the_same_work_unmapped(case, kernel):
    op, in_axes, args, unmapped = CASES[case]
    with pk.use(kernel):
        got, calls = temporaries(jax.vmap(op, in_axes), args)
        wanted, unmapped_calls = temporaries(unmapped, args)
    assert got <= 1.5 * wanted
    assert got < 150 * MIB
    assert set(calls) == set(unmapped_calls)
