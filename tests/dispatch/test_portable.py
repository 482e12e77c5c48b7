"""The portable forms on an accelerator: plain StableHLO, in blocks that suit one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch import decoding_table, paged_table
from dispatch.helpers import assert_close, compiled
from dispatch.op_table import ROWS

import portakern as pk
from portakern._dispatch import primitives, sizes

PLATFORMS = ("cuda", "rocm", "tpu", "acme")


def lowered(function, *args, platforms):
    with pk.use("xla"):
        return jax.jit(function).trace(*args).lower(lowering_platforms=platforms).as_text()


def with_gradients(op):
    def run(*args):
        result, pull_back = jax.vjp(op, *args)
        return result, [g for g in jax.tree.leaves(pull_back(result)) if g.dtype.kind == "f"]

    return run


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


@pytest.mark.parametrize(
    "row", [*ROWS, *paged_table.ROWS, *decoding_table.ROWS], ids=lambda row: row.name
)
def test_no_op_or_gradient_needs_a_custom_call(row):
    # One module for all of them holds each one's own branch.
    text = lowered(with_gradients(row.op), *row.arguments(), platforms=PLATFORMS)
    assert "custom_call" not in text


def test_nor_does_any_option():
    def every_option(x, heads, key):
        attended = pk.dot_product_attention(
            *(heads,) * 3,
            local_window_size=(3, 0),
            logits_soft_cap=5.0,
            dropout_rate=0.5,
            dropout_key=key,
            segment_ids=jnp.zeros((1, 8), jnp.int32),
            sinks=jnp.zeros(2),
        )
        w = pk.quantize(x, "int4")
        products = [pk.matmul(x, w, input_format=format) for format in ("int8", "fp8")]
        return attended, products, pk.hadamard(x, 8), pk.gated_mlp(*(x,) * 4, activation="gelu")

    args = floats(32, 32), floats(1, 8, 2, 8), jax.random.key(0)
    assert "custom_call" not in lowered(every_option, *args, platforms=PLATFORMS)


@pytest.mark.parametrize(
    ("op", "args", "on_cpu", "elsewhere"),
    [
        (pk.dot_product_attention, [floats(1, 4096, 1, 8)] * 3, "x128x256x", "x512x1024x"),
        (
            pk.linear_cross_entropy,
            [floats(4096, 8), floats(8, 131072), integers(4096)],
            "<32x131072x",
            "<1024x131072x",
        ),
        (pk.ragged_dot, [floats(8192, 8), floats(2, 8, 24), integers(2)], "<256x24x", "<512x24x"),
        (
            lambda x, w: pk.matmul(x, pk.quantize(w, "int8")),
            [floats(3, 8192), floats(8192, 8192)],
            "<3x128x",
            "<3x2048x",
        ),
    ],
    ids=["attention", "loss", "ragged_dot", "matmul"],
)
def test_blocks_follow_the_platform_that_is_lowered_for(op, args, on_cpu, elsewhere):
    def blocks(*platforms):
        return set(re.findall(f"{on_cpu}|{elsewhere}", lowered(op, *args, platforms=platforms)))

    assert blocks("cpu") == {on_cpu}
    assert blocks("rocm") == {elsewhere}
    assert blocks("cpu", "acme") == {on_cpu, elsewhere}


def test_attention_in_an_accelerators_blocks_has_the_same_values(monkeypatch):
    rng = np.random.default_rng(0)
    args = [rng.normal(size=(1, n, 1, 4)).astype(np.float32) for n in (600, 1100, 1100)]

    def attend(*args):
        return pk.dot_product_attention(
            *args, is_causal=True, query_offset=500, implementation="xla"
        )

    expected = compiled(with_gradients(attend), *args)(*args)
    monkeypatch.setattr(primitives, "sized_for", lambda _: sizes.sized_for("acme"))
    program = compiled(with_gradients(attend), *args)
    assert "512,1024]" in program.as_text()
    assert_close(program(*args), expected)
