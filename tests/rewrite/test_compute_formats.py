"""`accelerate(compute_format=...)`: which format each product gets, and that a model learns."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from ops.test_compute_formats import ERRORS, FORMATS, error, gradients_of, normal
from rewrite.support import changed

import portakern as pk
from portakern._backends.cpu import library

pytestmark = pytest.mark.usefixtures("unoptimised")
# A chip on which every format is fast makes the choice the same on every processor.
H100, A100, V100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "Tesla V100-SXM2-16GB"
X, W = normal(256, 128), normal(128, 128)


@pytest.fixture(autouse=True)
def on_an_h100():
    with pk.assume_chips(cuda=H100):
        yield


def said(function, *args, format="int8"):
    report = pk.accelerate(function, compute_format=format).report(*args)
    return "\n".join(f"{f.op}: {f.reason}" for f in report.changed + report.left)


@pytest.mark.parametrize(
    ("chips", "format", "remark"),
    [
        ({"cuda": H100}, "fp8", "in fp8"),
        ({"cuda": A100}, "int8", "in int8"),
        ({"cuda": A100}, "fp8", "in bfloat16, as fp8 would be no faster on cuda"),
        ({"cuda": V100}, "bfloat16", "in float32, as bfloat16 would be no faster on cuda"),
        ({"tpu": "TPU v5e"}, "int8", "in int8"),
        ({"tpu": "TPU v5e", "cuda": H100}, "fp8", "in bfloat16, as fp8 would be no faster on tpu"),
        ({"vendor": "its chip"}, "int8", "in float32, as int8 would be no faster on vendor"),
    ],
)
def test_a_device_takes_the_next_wider_format_that_is_fast(chips, format, remark):
    with pk.assume_chips(**chips):
        assert said(jnp.dot, X, W, format=format).endswith(remark)
        got = jax.make_jaxpr(pk.accelerate(jnp.dot, compute_format=format))(X, W)
    got = jax.core.eval_jaxpr(got.jaxpr, got.consts, X, W)[0]
    chosen = remark.split()[1].strip(",")
    assert error(got, X.astype(float) @ W) == pytest.approx(ERRORS.get(chosen, 0), 0.3, 1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_this_processor_rounds_only_where_its_kernels_gain(format):
    fast = library.load().fast_formats
    wanted = next((each for each in (format, "bfloat16") if each in fast), "float32")
    with pk.assume_chips(cpu=jax.devices("cpu")[0].device_kind):
        assert f"in {wanted}" in said(jnp.dot, X, W, format=format)


def test_high_precision_and_small_products_are_left_and_said_to_be():
    precise = functools.partial(jnp.dot, precision="highest")
    assert "in float32, as the code asks for the precision highest" in said(precise, X, W)
    assert error(pk.accelerate(precise, compute_format="int8")(X, W), precise(X, W)) < 1e-6
    assert "in bfloat16, as it is too small to gain from int8" in said(jnp.dot, X[:64], W)
    assert "in float32, as it is too small to gain from int8" in said(jnp.dot, X[:8], W)
    with jax.default_matmul_precision("highest"):
        assert "the code asks for the precision highest" in said(jnp.dot, X, W)


def test_an_unknown_format_is_refused_at_once():
    with pytest.raises(ValueError, match="one of bfloat16, int8, fp8; got 'bf16'"):
        pk.accelerate(jnp.dot, compute_format="bf16")


def attention(x, w):
    heads = x.reshape(2, 128, 2, 64)
    return jax.nn.dot_product_attention(heads, heads / 4, heads, is_causal=True) * w[0, 0]


def convolution(x, w):
    numbers = "NHWC", "HWIO", "NHWC"
    image, kernel = x.reshape(2, 16, 16, 64), w.reshape(2, 2, 64, 64)
    return jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=numbers)


def loss(x, w):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w / 1, np.arange(256) % 128).sum()


def scanned(x, w):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w / 16), None))
    return jax.lax.scan(layer, x, jnp.stack([w, w.T]))[0]


@pytest.mark.parametrize(
    ("function", "op", "format"),
    [
        (lambda x, w: x @ w.T, "matmul", "fp8"),
        (lambda x, w: jnp.tanh(x) @ jnp.tanh(w), "matmul", "fp8"),
        (lambda x, w: jax.nn.gelu(x @ w + w[0]) @ w / 16, "matmul", "fp8"),
        (lambda x, w: (jax.nn.silu(x @ w) * (x @ w.T)) @ w / 256, "gated_mlp", "fp8"),
        (lambda x, w: jax.vmap(jnp.dot, (0, None))(x.reshape(2, 128, 128), w), "matmul", "fp8"),
        (lambda x, w: pk.matmul(x, w), "matmul", "fp8"),
        (scanned, "matmul", "fp8"),
        (loss, "linear_cross_entropy", "fp8"),
        (attention, "dot_product_attention", "bfloat16"),
        (convolution, "conv_general_dilated", "bfloat16"),
        (lambda x, w: (y := x.reshape(2, 128, 128)) @ (y * w[0]), "dot_general", "bfloat16"),
    ],
)
def test_each_kind_of_product_is_rounded_in_the_gradient_too(function, op, format):
    findings = pk.accelerate(function, compute_format="fp8").report(X, W).changed
    assert {f.op for f in findings} == {op}
    assert all(f.reason.endswith(f"in {format}") for f in findings), findings
    fast = pk.accelerate(function, compute_format="fp8")
    got, wanted = (jax.jit(gradients_of(f))(X / 4, W) for f in (fast, function))
    assert 0.3 < error(got[0], wanted[0]) / ERRORS[format] < 8
    assert error(got[1], wanted[1]) / ERRORS[format] < 8


def test_without_a_format_nothing_more_is_touched():
    assert changed(lambda x, w: jnp.tanh(x) @ jnp.tanh(w) + pk.matmul(x, w), X, W) == {}


def test_an_activation_is_kept_in_16_bits_and_a_products_input_in_8():
    fast = pk.accelerate(lambda x, w: jax.nn.gelu(x @ w + w[0]) @ w, compute_format="int8")
    kept = jax.tree.leaves(jax.eval_shape(functools.partial(jax.vjp, fast), X, W)[1])
    dtypes = sorted(leaf.dtype.name for leaf in kept if leaf.shape == X.shape)
    assert dtypes == ["bfloat16", "int8", "int8"]


def test_a_format_that_the_code_gives_an_op_stays():
    def function(x, w):
        return pk.matmul(x, w, compute_format="int8")

    for asked in (None, "fp8"):
        got = gradients_of(pk.accelerate(function, compute_format=asked))(X, W)
        assert max(map(error, got, gradients_of(function)(X, W))) < 1e-4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_is_rounded(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    fast = jax.jit(gradients_of(pk.accelerate(jnp.dot, compute_format="int8")))
    places = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "model"))
    with jax.set_mesh(mesh):
        jaxpr = fast.trace(*(arrays := jax.device_put((X, W), places))).jaxpr
        got = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays)
    errors = list(map(error, got, gradients_of(jnp.dot)(X, W)))
    assert all(0.005 < each < 0.03 for each in errors), errors


def test_adapters_on_a_quantized_weight_are_rounded_and_it_is_not():
    quantized = pk.quantize(W, "int4")

    def function(x, adapter, w=quantized):
        return x @ w + x @ adapter @ adapter.T / 16

    remarks = said(function, X, W.T, quantized)
    assert remarks.count("in int8") == 2
    assert "not rounded again, as its weight is quantized" in remarks
    fast = pk.accelerate(function, compute_format="int8")
    got = gradients_of(lambda x, a: fast(x, a, quantized))(X, W.T)
    wanted = gradients_of(functools.partial(function, w=quantized.dequantize()))(X, W.T)
    assert all(0.005 < each < 0.05 for each in map(error, got, wanted))


class ByteModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(128, 32, rngs=rngs)
        self.up, self.down = nnx.Linear(128, 128, rngs=rngs), nnx.Linear(128, 128, rngs=rngs)

    def __call__(self, windows):
        hidden = nnx.gelu(self.up(self.embed(windows[:, :-1]).reshape(-1, 128)))
        logits = self.down(hidden)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()


@functools.cache
def trained(format):
    """Its losses, as it learns to spell the licence."""
    text = np.fromfile(Path(__file__).parents[2] / "LICENSE", np.uint8).astype(np.int32)
    batches = text[np.random.default_rng(0).integers(len(text) - 5, size=(60, 256, 1)) + range(5)]
    graph, params = nnx.split(ByteModel(nnx.Rngs(0)))
    loss = pk.accelerate(lambda p, batch: nnx.merge(graph, p)(batch), compute_format=format)
    optimizer = optax.adam(1e-2)

    def step(state, batch):
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    report = loss.report(params, batches[0])
    return np.asarray(jax.lax.scan(step, (params, optimizer.init(params)), batches)[1]), report


@pytest.mark.parametrize("format", FORMATS)
def test_a_tiny_model_learns_as_well_in_each_format(format, optimised):
    (losses, report), (plain, _) = trained(format), trained(None)
    assert report.changed[0].reason.endswith(f"in {format}")
    assert abs(losses - plain).max() > ERRORS[format] / 10
    assert losses[-10:].mean() < losses[0] / 2
    assert losses[-10:].mean() == pytest.approx(plain[-10:].mean(), rel=0.01)
