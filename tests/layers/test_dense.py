"""Linear, Embed, the norms and GatedMLP against Flax's own layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layers.support import assert_close, build, kernels, layer_with_gradients, normal, run

import portakern as pk

X = normal(2, 3, 32)
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def pair(name, *sizes, **options):
    return [
        build(lambda rngs, library=library: getattr(library, name)(*sizes, rngs=rngs, **options))
        for library in (pk.nnx, nnx)
    ]


def call(layer, x):
    return layer(x)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "op"),
    [
        ("Linear", (32, 5), {}, "matmul"),
        ("Linear", (32, 5), {"use_bias": False, "precision": "highest"}, "matmul"),
        ("RMSNorm", (32,), {"epsilon": 0.1}, "rms_norm"),
        ("LayerNorm", (32,), {"epsilon": 0.1, "use_fast_variance": False}, "layer_norm"),
        ("LayerNorm", (32,), {"use_scale": False}, "layer_norm"),
    ],
)
def test_outputs_and_gradients_are_flaxs(name, sizes, options, op):
    ours, theirs = pair(name, *sizes, **options)
    assert_close(layer_with_gradients(ours, call, X), layer_with_gradients(theirs, call, X))
    assert [record.op for record in pk.explain(call, ours, X)] == [op]


def test_the_same_keys_give_flaxs_parameters():
    ours = pk.nnx.Linear(4, 2, rngs=nnx.Rngs(1), device="cpu:0")
    assert_close(nnx.state(ours), nnx.state(nnx.Linear(4, 2, rngs=nnx.Rngs(1))), 0)


@pytest.mark.parametrize("name", ["Linear", "RMSNorm", "LayerNorm", "Embed"])
@pytest.mark.parametrize(
    ("given", "stored", "dtype"),
    [
        (F32, BF16, None),
        (BF16, F32, None),
        (F16, BF16, None),
        (F32, F32, BF16),
        (np.int32, F16, None),
    ],
)
def test_result_dtypes_are_flaxs(name, given, stored, dtype):
    sizes = {"Linear": (32, 5), "Embed": (5, 32)}.get(name, (32,))
    ours, theirs = (
        jax.eval_shape(layer.attend if name == "Embed" else layer, X.astype(given))
        for layer in pair(name, *sizes, param_dtype=stored, dtype=dtype)
    )
    assert ours.dtype == theirs.dtype


@pytest.mark.parametrize(
    "options", [{"dtype": BF16}, {"dtype": F16, "preferred_element_type": F32}]
)
def test_a_narrow_dtype_rounds_the_operands_as_flax_does(options):
    ours, theirs = pair("Linear", 32, 5, **options)
    assert_close(run(ours, X), run(theirs, X), 1e-2 if options["dtype"] == BF16 else 1e-5)


def test_a_narrow_weight_reaches_the_native_kernel_unconverted():
    linear, _ = pair("Linear", 32, 40, param_dtype=BF16)
    embed, _ = pair("Embed", 40, 32, param_dtype=BF16, dtype=F32)

    def both(linear, embed, ids):
        return linear(embed(ids)) + embed.attend(embed(ids))

    ids = np.arange(3)
    assert kernels(both, linear, embed, ids) == [("matmul", "native")] * 2
    program = jax.jit(both).lower(linear, embed, ids).compile().as_text()
    assert "f32[32,40]" not in program
    assert "custom-call" in program
    assert "f32[40,32]" not in str(jax.make_jaxpr(both)(linear, embed, ids))


def test_precision_reaches_the_op():
    layer, _ = pair("Linear", 32, 5, param_dtype=BF16, precision="BF16_BF16_F32")
    (record,) = pk.explain(call, layer, X)
    assert "BF16_BF16_F32" in record.rejected["native"]


def test_a_quantized_kernel_and_an_input_format_set_later():
    layer, _ = pair("Linear", 32, 5)
    layer.kernel.set_value(weight := pk.quantize(layer.kernel[...], "int8"))
    layer.input_format = "int8"
    assert_close(run(layer, X), pk.matmul(X, weight, input_format="int8") + layer.bias[...])
    assert kernels(call, layer, X) == [("matmul", "native")]


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_norms_mask_is_flaxs(name):
    ours, theirs = pair(name, 32)
    mask = np.arange(32) % 3 > 0
    assert_close(run(ours, X, mask=mask), run(theirs, X, mask=mask))


def test_fast_variance_has_no_effect():
    layer = pk.nnx.LayerNorm(16, epsilon=1e-5, use_fast_variance=True, rngs=nnx.Rngs(0))
    assert layer(100 + np.arange(16, dtype=np.float32) / 1000)[0] == pytest.approx(-1.3415, 1e-3)


def test_a_tied_embedding_and_its_gradient_are_flaxs():
    def tied(layer):
        return layer.attend(layer(np.array([[1, 4, 1]])))

    ours, theirs = pair("Embed", 9, 32)
    assert_close(layer_with_gradients(ours, tied), layer_with_gradients(theirs, tied))


@pytest.mark.parametrize(
    ("count", "ids"),
    [
        (300, np.array([[0, 299, 300], [-1, -300, -301]], np.int32)),
        (300, np.array([0, 255], np.uint8)),
        (300, np.array([5, 2**32 - 1], np.uint32)),
        (1, np.array([0, 7], np.int32)),
    ],
)
def test_ids_out_of_range_behave_as_in_flax(count, ids):
    ours, theirs = pair("Embed", count, 32)
    assert_close(run(ours, ids), run(theirs, ids), 0)
    ours.embedding.set_value(table := pk.quantize(np.asarray(ours.embedding[...]).T, "int8"))
    theirs.embedding.set_value(table.dequantize().T)
    assert_close(run(ours, ids), run(theirs, ids), 0)
    assert_close(ours.attend(X), theirs.attend(X))


def test_out_sharding():
    (linear, plain_linear), (embed, plain_embed) = pair("Linear", 32, 8), pair("Embed", 8, 32)
    ids = np.arange(4)
    expected = plain_linear(plain_embed(ids))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        rows = embed(jax.device_put(ids, P("x")), out_sharding=P("x", None))
        out = linear(rows, out_sharding=P(None, "x"))
    assert (rows.sharding.spec, out.sharding.spec) == (P("x", None), P(None, "x"))
    assert_close(out, expected)


@pytest.mark.parametrize("quantized", [False, True])
def test_rows_are_sharded_as_their_ids(quantized):
    embed, _ = pair("Embed", 8, 32)
    if quantized:
        pk.nnx.quantize(embed, "int8")
    mesh, ids = jax.make_mesh((4,), ("x",), (AxisType.Explicit,)), np.arange(4)
    rows = run(embed, jax.device_put(ids, NamedSharding(mesh, P("x"))))
    assert rows.sharding.spec == P("x", None)
    assert_close(rows, run(embed, ids), 0)


def unfused(mlp, x):
    def dense(layer, x):
        return x @ layer.kernel[...] + (0 if layer.bias is None else layer.bias[...])

    return dense(mlp.down, jax.nn.gelu(dense(mlp.gate, x)) * dense(mlp.up, x))


@pytest.mark.parametrize(("use_bias", "ops"), [(False, ["gated_mlp"]), (True, ["matmul"] * 3)])
def test_gated_mlp(use_bias, ops):
    mlp = build(
        lambda rngs: pk.nnx.GatedMLP(32, 8, activation="gelu", use_bias=use_bias, rngs=rngs)
    )
    assert_close(layer_with_gradients(mlp, call, X), layer_with_gradients(mlp, unfused, X))
    assert [record.op for record in pk.explain(call, mlp, X)] == ops


def test_gated_mlp_calls_a_replaced_layer_and_hands_it_the_input_format():
    mlp = build(lambda rngs: pk.nnx.GatedMLP(32, 8, activation="gelu", rngs=rngs))
    merged = nnx.clone(mlp)
    lora = build(lambda rngs: nnx.LoRA(32, 2, 8, rngs=rngs))
    lora.base_module, mlp.up = nnx.data(mlp.up), lora
    merged.up.kernel[...] += lora.lora_a[...] @ lora.lora_b[...]
    assert_close(run(mlp, X), run(merged, X))
    mlp.input_format = "fp8"
    assert (mlp.input_format, lora.base_module.input_format) == ("fp8", "fp8")


def test_gated_mlp_fuses_only_layers_with_equal_settings():
    mlp = build(lambda rngs: pk.nnx.GatedMLP(32, 8, param_dtype=BF16, rngs=rngs))
    assert kernels(call, mlp, X) == [("gated_mlp", "native")]
    mlp.down.input_format = "int8"
    assert [record.op for record in pk.explain(call, mlp, X)] == ["matmul"] * 3
