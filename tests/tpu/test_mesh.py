"""Each shard of an automatically sharded program is lowered with the TPU's kernels."""

import jax
import pytest
from tpu import calls

import portakern as pk

MESH = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Auto,))


def placed(array, *spec):
    sharding = jax.NamedSharding(MESH, jax.P(*spec))
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def lowered(op, *args):
    step = jax.jit(jax.value_and_grad(lambda *args: op(*args).sum()))
    with pk.assume_chips(tpu="TPU v6 lite"):
        assert {r.kernel for r in pk.explain(step, *args, platform="tpu")} == {"mosaic_tpu"}
        return step.trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def test_a_sharded_batch():
    w = jax.tree.map(placed, calls.weight("int4", 256, 128))
    text = lowered(pk.matmul, placed(calls.of("bfloat16", 64, 256), "x"), w)
    assert calls.kernels_in(text) == {"matmul", "matmul_transposed"}
    assert "tensor<16x256xbf16>" in text


@pytest.mark.thorough
def test_a_sharded_sequence():
    x = placed(calls.of("bfloat16", 1, 1024, 2, 128), None, "x")
    text = lowered(lambda x: pk.dot_product_attention(x, x, x, is_causal=True), x)
    assert calls.kernels_in(text) == calls.MODELS["attention_training"].kernels
    assert "collective_permute" in text


@pytest.mark.thorough
def test_a_sharded_sequence_with_mods():
    def attend(slopes, x):
        mods = {
            "score_mod": lambda s, b, h, q, k: jax.nn.relu(s) + slopes[h] * (k - q),
            "mask_mod": lambda b, h, q, k: (k < 4) | (abs(q - k) < 200),
        }
        return pk.dot_product_attention(x, x, x, **mods)

    x = placed(calls.of("bfloat16", 1, 1024, 2, 128), None, "x")
    text = lowered(attend, placed(calls.of("float32", 2)), x)
    assert calls.kernels_in(text) == calls.WITH_MODS["buckets_in_documents"].kernels
    assert "collective_permute" in text
