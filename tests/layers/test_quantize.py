"""`pk.nnx.quantize` on plain Flax models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from layers.support import TOKENS, Transformer, assert_close, build, jit, kernels, normal, run

import portakern as pk

X = normal(6, 32)


def two_layers(rngs):
    return nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs))


def test_a_quantized_model_is_the_plain_one_with_rounded_weights():
    model, plain = build(Transformer), build(Transformer)
    assert len(pk.nnx.quantize(model, "int8").changed) == 7
    for (path, ours), (_, theirs) in zip(
        nnx.to_flat_state(nnx.state(model)), nnx.to_flat_state(nnx.state(plain)), strict=True
    ):
        if path[-1] in ("kernel", "embedding"):
            rounded = np.asarray(ours.get_value().dequantize())
            rounded = (rounded.T if path[-1] == "embedding" else rounded).reshape(theirs.shape)
            assert_close(rounded, theirs[...], 0.01)
            theirs.set_value(jnp.asarray(rounded))
    assert_close(run(model, TOKENS), run(plain, TOKENS))
    assert kernels(lambda model: model(TOKENS), model) == [("matmul", "native")] * 7


def test_patterns_and_options():
    model = build(Transformer)
    options = {"group_size": 16, "input_format": "int8"}
    report = pk.nnx.quantize(model, "int8", include=["mlp", "*.out"], exclude="*.3", **options)
    assert list(report.changed) == ["attention.out", "mlp.layers.1"]
    assert report.left["mlp.layers.3"] == "exclude matches it"
    assert report.left["embed"] == "include does not match it"
    assert (model.attention.out.kernel.group_size, model.attention.out.input_format) == (16, "int8")
    assert type(model.embed) is nnx.Embed
    assert "already" in pk.nnx.quantize(model, "int8", include="mlp").left["mlp.layers.1"]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int8", {"zero_point": "integer", "second_level": True, "group_size": "channel"}),
        ("mxfp8", {"rotation": 16}),
    ],
)
def test_quantizes_options_reach_dense_layers_and_embeddings(format, options):
    model = build(lambda r: nnx.Sequential(nnx.Embed(32, 32, rngs=r), nnx.Linear(32, 32, rngs=r)))
    embed, linear = model.layers
    table, kernel = (
        pk.quantize(w, format, **options) for w in (embed.embedding[...].T, linear.kernel[...])
    )
    pk.nnx.quantize(model, format, **options)
    assert_close((embed.embedding.get_value(), linear.kernel.get_value()), (table, kernel), 0)
    rows = np.asarray(table.dequantize()).T[TOKENS]
    assert_close(run(model, TOKENS), rows @ kernel.dequantize() + linear.bias[...])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["layers.0", "head"]}, "include pattern 'head' matches no layer.*'layers.1'"),
        ({"exclude": "layer"}, "exclude pattern 'layer' matches no layer"),
        ({"include": 3}, "include must be a string"),
        ({"exclude": "*"}, "no layer to quantize"),
        ({"format": "int99"}, "format must be"),
        ({"group_size": 0}, "group_size must be"),
        ({"zero_point": "both"}, "zero_point must be"),
        ({"rotation": 64}, "layers.0: rotation is 64, which does not divide"),
        ({"input_format": "int3"}, "input_format must be"),
        ({}, "layers.1: w holds NaN"),
    ],
)
def test_an_error_leaves_the_model_unchanged(options, message):
    model = build(two_layers)
    model.layers[1].kernel.set_value(np.full((32, 32), np.nan, np.float32))
    before = nnx.split(nnx.clone(model))
    with pytest.raises(ValueError, match=message):
        pk.nnx.quantize(model, **{"format": "int8", **options})
    assert nnx.graphdef(model) == before[0]
    assert_close(nnx.state(model), before[1], 0)


def test_a_tied_weight_is_quantized_for_all_its_holders_or_for_none():
    model = build(two_layers)
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match="shared with a module that needs it as floats"):
        pk.nnx.quantize(model, "int8", include="layers.0")
    assert len(pk.nnx.quantize(model, "int8").changed) == 2
    assert model.layers[1].kernel is model.layers[0].kernel
    assert model.layers[0].kernel.format == "int8"


def test_results_keep_their_dtype():
    layer = build(lambda rngs: nnx.Linear(32, 32, use_bias=False, rngs=rngs))
    layer.kernel.set_value(layer.kernel[...].astype(jnp.bfloat16))
    pk.nnx.quantize(layer, "int8")
    assert jax.eval_shape(layer, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_stacked_layers_can_be_scanned():
    stack = build(lambda rngs: nnx.vmap(two_layers)(rngs.split(3)))
    through = jit(lambda stack: jax.lax.scan(lambda x, block: (block(x), None), X, stack)[0])
    expected = through(stack)
    pk.nnx.quantize(stack, "int8")
    assert_close(through(stack), expected, 0.03)


def test_lora_trains_over_int4():
    def make(rngs):
        mlp = pk.nnx.GatedMLP(32, 32, rngs=rngs)
        mlp.up = nnx.LoRA(32, 2, 32, base_module=mlp.up, rngs=rngs)
        return nnx.Sequential(nnx.LoRALinear(32, 32, lora_rank=2, rngs=rngs), mlp)

    model = build(make)
    assert len(pk.nnx.quantize(model, "int4").changed) == 4
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.LoRAParam)
    first = np.asarray(model.layers[0].lora.lora_a[...])

    @nnx.jit
    def step(model, optimizer):
        loss, gradient = nnx.value_and_grad(
            lambda model: jnp.square(model(X)).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )(model)
        optimizer.update(model, gradient)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 3
    assert not np.array_equal(model.layers[0].lora.lora_a[...], first)


OWN_USES = {
    "index": lambda x, w: x @ w[...],
    "slice": lambda x, w: x[:, :2] @ w[:2],
    "product": lambda x, w: x @ w,
    "product_with_the_value": lambda x, w: x @ w.get_value(),
    "transpose": lambda x, w: x @ w.T,
    "cast": lambda x, w: x @ w.get_value().astype(x.dtype),
    "arithmetic": lambda x, w: x @ (2 * w),
    "function": lambda x, w: jnp.dot(x, w.get_value()),
    "einsum": lambda x, w: jnp.einsum("bk,kn->bn", x, w),
    "numpy": lambda x, w: x @ np.asarray(w.get_value()),
}


@pytest.mark.parametrize("use", OWN_USES)
def test_a_model_that_reads_a_quantized_weight_is_told_to_exclude_it(use):
    layer, x = build(lambda rngs: nnx.Linear(32, 32, rngs=rngs)), jnp.ones((2, 32))
    assert OWN_USES[use](x, layer.kernel).shape == x.shape
    pk.nnx.quantize(layer, "int8")
    with pytest.raises((TypeError, AttributeError), match=r"is not an array.*exclude="):
        OWN_USES[use](x, layer.kernel)
