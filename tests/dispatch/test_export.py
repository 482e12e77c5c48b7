"""What a program holds when it is lowered for chips that this machine lacks."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch import support_table

import portakern as pk
from portakern._dispatch import registry

H100, V6E = "NVIDIA H100 80GB HBM3", "TPU v6 lite"
HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)
floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)


def custom_calls(text):
    return set(re.findall(r'custom_call @"?([^"(]+)', text))


def test_one_module_holds_the_cpu_cuda_and_tpu_kernels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, 128, 2, 128)).astype(jnp.bfloat16)
    w = pk.quantize(rng.normal(size=(256, 256)).astype(np.float32) / 16, "int4", group_size=128)

    def block(x, w, attend=pk.dot_product_attention, multiply=pk.matmul):
        return multiply(attend(x, x, x, is_causal=True).reshape(128, 256), w)

    # The leaves, since JAX serializes only the containers that it has been told about.
    leaves, tree = jax.tree.flatten((x, w))
    targets = {"portakern_attention", "portakern_matmul", "tpu_custom_call"}
    targets |= {"mosaic_gpu_v2"} if HAS_MOSAIC_GPU else set()
    with pk.assume_chips(cuda=H100, tpu=V6E), pk.use("mosaic_gpu"):
        exported = jax.export.export(
            jax.jit(lambda *leaves: block(*tree.unflatten(leaves))),
            platforms=("cpu", "cuda", "tpu"),
            disabled_checks=list(map(jax.export.DisabledSafetyCheck.custom_call, targets)),
        )(*leaves)
    text = exported.mlir_module()
    assert custom_calls(text) == targets
    assert text.count("custom_call @tpu_custom_call") == 2
    assert text.count("custom_call @mosaic_gpu_v2") == 2 * HAS_MOSAIC_GPU

    program = jax.jit(exported.call).lower(*leaves).compile()
    assert 'custom_call_target="portakern_attention"' in program.as_text()
    expected = block(x.astype(np.float32), w.dequantize(), jax.nn.dot_product_attention, jnp.dot)
    np.testing.assert_allclose(np.float32(program(*leaves)), expected, atol=0.04)


def every_op(x, w, experts, quantized, labels, sizes):
    heads = pk.rope(pk.layer_norm(x).reshape(1, 128, 2, 128), labels)
    heads, _ = pk.gated_delta_rule(heads, heads, heads, heads[..., 0], heads[..., 1])
    heads = pk.group_norm(pk.depthwise_conv(heads, heads[0, :3]), 4)
    rows = heads[:, :, 0]
    rows, _ = pk.selective_scan(rows, rows, rows[0], rows, rows)
    heads, _ = pk.linear_scan(rows[:, :, None], heads)
    batch = labels[None, :1], sizes[:1]
    cache = pk.write_cache(pk.PagedCache(heads, heads), heads[0], heads[0], *batch)
    heads = pk.paged_attention(heads[0], cache, *batch)[None]
    x = pk.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
    x = pk.gated_mlp(pk.rms_norm(x), quantized, quantized, quantized)
    x = pk.ragged_dot(pk.matmul(pk.hadamard(x, 32), quantized), experts, sizes)
    return pk.linear_cross_entropy(x, w, labels)


@pytest.mark.parametrize(
    ("platform", "chip"),
    [
        ("cuda", "Tesla T4"),
        ("rocm", "AMD Instinct MI300X"),
        ("tpu", "TPU v4"),
        ("acme", "Acme One"),
    ],
)
def test_other_chips_get_plain_jax_and_no_custom_call(platform, chip):
    quantized = jax.eval_shape(lambda w: pk.quantize(w, "int4"), floats((256, 256)))
    integers = (jax.ShapeDtypeStruct((size,), jnp.int32) for size in (128, 4))
    args = floats((128, 256)), floats((256, 512)), floats((4, 256, 256)), quantized, *integers
    step = jax.jit(jax.value_and_grad(every_op, (0, 1, 2)))
    with pk.assume_chips(**{platform: chip}):
        records = pk.explain(step, *args, platform=platform)
        text = step.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    plain = dict.fromkeys(("matmul", "gated_mlp"), "cublas") if platform == "cuda" else {}
    expected = {(op, plain.get(op, "xla")) for op in registry._ops if op in pk.__all__}
    assert {(r.op, r.kernel) for r in records if not r.inside} == expected
    assert not custom_calls(text)


@pytest.mark.usefixtures("restored_registry")
def test_a_program_is_lowered_again_for_another_assumed_chip():
    def supports(call):
        return None if call.chip == "new" else "too old"

    def has_kernel():
        lowered = jitted.trace(floats((2, 8))).lower(lowering_platforms=("rocm",))
        return "cosine" in lowered.as_text()

    pk.register("rms_norm", platform="rocm", name="k", forward=jnp.cos, supports=supports)
    jitted = jax.jit(pk.rms_norm)
    with pk.assume_chips(GPU="new"):
        with pk.assume_chips(tpu=V6E):
            assert has_kernel()
        with pk.assume_chips(rocm="old"):
            assert not has_kernel()
    assert not has_kernel()
    with pytest.raises(ValueError, match="tpu must be a device kind"):
        pk.assume_chips(tpu=6)


def test_the_support_table_is_current():
    page = support_table.PAGE.read_text("utf-8")
    assert page == support_table.current_page(), "Run `python tests/dispatch/support_table.py`."
