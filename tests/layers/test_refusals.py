"""What a layer cannot honour raises, and names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from layers.support import build, normal

import portakern as pk

X = normal(2, 3, 4)
SIZES = {
    "Linear": ((4, 4), (4,)),
    "Embed": ((4, 4), (4, 4)),
    "RMSNorm": ((4,), ()),
    "LayerNorm": ((4,), ()),
    "MultiHeadAttention": ((2, 4), (2,)),
    "GatedMLP": ((4, 4), (4,)),
    "MoE": ((4, 4, 3, 2), (4, 3, 2)),
}
BOTH = [
    ("Linear", "dot_general", print),
    ("Linear", "promote_dtype", print),
    ("Linear", "precision", ("highest", "default")),
    ("Linear", "precision", "exact"),
    ("Linear", "dtype", jnp.complex64),
    ("Linear", "input_format", "int3"),
    ("Embed", "promote_dtype", print),
    ("Embed", "param_dtype", jnp.int32),
    ("RMSNorm", "reduction_axes", (-2, -1)),
    ("RMSNorm", "axis_name", "model"),
    ("LayerNorm", "feature_axes", 0),
    ("LayerNorm", "axis_index_groups", [[0], [1]]),
    ("MultiHeadAttention", "qkv_dot_general", print),
    ("MultiHeadAttention", "out_dot_general_cls", print),
    ("GatedMLP", "activation", "tanh"),
    ("GatedMLP", "input_format", "int3"),
    ("MoE", "activation", jax.nn.silu),
    ("MoE", "input_format", "int3"),
]


def make(name, **options):
    return build(lambda rngs: getattr(pk.nnx, name)(*SIZES[name][0], rngs=rngs, **options))


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        *BOTH,
        ("Linear", "preferred_element_type", jnp.int32),
        ("MultiHeadAttention", "ln_promote_dtype", print),
    ],
)
def test_an_nnx_argument(name, argument, value):
    with pytest.raises(ValueError, match=f"^{argument} must"):
        make(name, **{argument: value})


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        *BOTH,
        ("LayerNorm", "force_float32_reductions", False),
        ("MultiHeadAttention", "qk_attn_weights_einsum_cls", print),
    ],
)
def test_a_linen_argument(name, argument, value):
    with pytest.raises(ValueError, match=f"^{argument} must"):
        getattr(pk.linen, name)(*SIZES[name][1], **{argument: value})


def changed(name, **attributes):
    layer = make(name)
    for attribute, value in attributes.items():
        setattr(layer, attribute, value)
    return layer


def linen_attention(call, **options):
    layer = linen.MultiHeadDotProductAttention(2, attention_fn=pk.linen.attention_fn, **options)
    return layer.init(jax.random.key(0), X, **call)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make("Linear")(X[..., :3]), r"inputs must end in .*\(4,\); got \(2, 3, 3\)"),
        (lambda: make("Embed")(X), "inputs must hold integer ids"),
        (lambda: changed("Linear", dot_general=print)(X), "dot_general must"),
        (lambda: changed("MoE", up=nnx.Param(X))(X), "gate and up must have shape"),
        (lambda: make("MoE").balance_loss(X, np.ones(3)), r"mask must have shape \(2, 3\)"),
        (lambda: pk.nnx.MoE(4, 4, 2, 3, rngs=None), "top_k must be at most num_experts"),
        (lambda: pk.nnx.MoE(4, 4, 2, 0, rngs=None), "top_k must be a positive integer"),
        (lambda: pk.nnx.GatedMLP(4, 2.5, rngs=None), "hidden_features must be a positive"),
        (lambda: make("Linear", device="cpu:9"), "cpu:9"),
        (lambda: make("MultiHeadAttention")(X, decode=False, sow_weights=True), "sow_weights"),
        (lambda: linen_attention({"sow_weights": True}), "sow_weights"),
        (lambda: linen_attention({}, qk_attn_weights_einsum_cls=lambda: print), "qk_attn_weights"),
        (lambda: pk.nnx.attention_fn(X, X, X, promote_dtype=print), "promote_dtype must"),
        (lambda: pk.nnx.attention_fn(X, X, X, dropout_rate=0.1), "needs a dropout_rng"),
        (lambda: pk.nnx.attention_fn(X[None], X, X), "the same batch dimensions"),
        (lambda: pk.nnx.attention_fn(X, X, X, mask=np.ones((2, 1, 2, 2))), "mask must broadcast"),
        (lambda: pk.nnx.quantize(nnx.eval_shape(lambda: make("Linear")), "int8"), "has no values"),
    ],
)
def test_a_call(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_accelerate_takes_only_nnx_models():
    with pytest.raises(TypeError, match=r"model must be a flax\.nnx\.Module, got Dense"):
        pk.nnx.accelerate(linen.Dense(4))
