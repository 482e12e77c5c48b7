"""Qwix does to our layers what it does to Flax's, whichever is applied first."""

import functools

import jax
import numpy as np
import pytest
import qwix
from flax import linen, nnx
from layers.support import TOKENS, Transformer, assert_close, build, jit, kernels, normal, run

import portakern as pk

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Qwix's own, from Flax

PROVIDERS = {
    "lora": lambda path=".*": qwix.LoraProvider(module_path=path, rank=2, alpha=4.0),
    "training": lambda: qwix.QtProvider([qwix.QtRule(weight_qtype="int4", act_qtype="int8")]),
    "post_training": lambda: qwix.PtqProvider(
        [qwix.QuantizationRule(module_path="mlp.*", weight_qtype="int4")]
    ),
}
X = normal(2, 5, 32)
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture
def provider(request):
    """What Qwix does to attention stays in JAX's caches, and misses what is there already."""
    clear = jax.clear_caches if request.param == "training" else lambda: None
    clear()
    yield PROVIDERS[request.param]
    clear()


def adapters(model):
    return [variable for _, variable in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))]


def with_qwix(model, provider, inputs=TOKENS):
    """Adapters start with no effect, so they are given one."""
    apply = nnx.jit(lambda model: qwix.quantize_model(model, provider, inputs, rngs=nnx.Rngs(1)))
    model = apply(model)
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.LoRAParam):
            variable.set_value(jax.numpy.asarray(0.3 * normal(*variable.shape)))
    return model


@pytest.mark.parametrize(
    "provider", ["lora", thorough("training"), thorough("post_training")], indirect=True
)
def test_accelerate_keeps_the_outputs_in_either_order(provider):
    model = build(Transformer)
    # A norm's last bit could tip an activation into the next level.
    model.norm, model.mlp.layers[0] = nnx.Sequential(jax.nn.tanh), nnx.Sequential(jax.nn.tanh)
    qwix_first = with_qwix(model, provider())
    expected = run(qwix_first, TOKENS)
    assert np.abs(expected - run(model, TOKENS)).max() > 1e-3
    assert "Qwix" in pk.nnx.accelerate(qwix_first).changed["mlp.layers.1"]
    pk.nnx.accelerate(model)
    for ours in (qwix_first, with_qwix(model, provider())):
        assert_close(run(ours, TOKENS), expected)


def test_what_no_rule_covers_stays_on_the_kernels():
    model = build(lambda rngs: Transformer(rngs, pk.nnx))
    everything = kernels(lambda model: model(TOKENS), model)
    adapted = with_qwix(model, PROVIDERS["lora"]("attention(/query)?"))
    everything.remove(("matmul", "native"))
    assert kernels(lambda model: model(TOKENS), adapted) == everything


@pytest.mark.parametrize(
    "options",
    [{}, {"input_format": "int8", "rotation": 16}],
    ids=["plain", "rounded_inputs"],
)
@pytest.mark.thorough
def test_lora_trains_over_quantized_weights_in_either_order(options):
    def quantized(model):
        pk.nnx.quantize(model, "int4", **options)
        return model

    qwix_first = quantized(with_qwix(build(Transformer), PROVIDERS["lora"]()))
    base = quantized(build(Transformer))
    qwix_last = with_qwix(base, PROVIDERS["lora"]())
    assert_close(run(qwix_last, TOKENS), run(qwix_first, TOKENS))
    assert qwix_last.attention.out.kernel.format == "int4"

    gradient = nnx.grad(lambda model: model(TOKENS).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    gradients = jax.tree.leaves(jit(gradient)(qwix_last))
    assert len(gradients) >= 12
    assert all(gradient.any() for gradient in gradients)
    for variable in adapters(qwix_last):
        variable.set_value(0 * variable[...])
    assert_close(run(qwix_last, TOKENS), run(base, TOKENS))


def test_a_gated_mlp_gets_its_adapters():
    layer = build(lambda rngs: pk.nnx.GatedMLP(32, 8, rngs=rngs))
    adapted = with_qwix(layer, PROVIDERS["lora"]("up"), X)
    layer.up.kernel[...] += 2 * adapted.up.kernel_lora_a[...] @ adapted.up.kernel_lora_b[...]
    assert_close(run(adapted, X), run(layer, X))


def test_experts_are_left_alone():
    layer = build(lambda rngs: pk.nnx.MoE(32, 8, 2, 1, rngs=rngs))
    rule = qwix.QtRule(module_path="", weight_qtype="int4", act_qtype="int4")
    with pk.use("xla"):
        assert_close(qwix.quantize_model(layer, qwix.QtProvider([rule]), X)(X), run(layer, X))


class LinenModel(linen.Module):
    library: object

    @linen.compact
    def __call__(self, tokens):
        embed = self.library.Embed(24, 16)
        x = self.library.MultiHeadDotProductAttention(4)(embed(tokens))
        return embed.attend(self.library.Dense(16)(x))


@pytest.mark.parametrize("provider", ["lora", thorough("training")], indirect=True)
def test_linen_layers_give_flaxs_outputs(provider):
    theirs, ours = (qwix.quantize_model(LinenModel(each), provider()) for each in (linen, pk.linen))
    types = [jax.eval_shape(model.init, jax.random.key(0), TOKENS) for model in (theirs, ours)]
    assert types[0] == types[1]
    variables = jax.tree.map(lambda leaf: 0.3 * normal(*leaf.shape), types[0])
    assert_close(jit(ours.apply)(variables, TOKENS), jit(theirs.apply)(variables, TOKENS))


def test_a_linen_gated_mlp_gets_its_adapters_and_a_quantized_kernel_is_refused():
    model = qwix.quantize_model(pk.linen.GatedMLP(8), PROVIDERS["lora"]("up"))
    variables = jit(model.init)(jax.random.key(0), X)
    up = variables["params"]["up"]
    assert set(up) == {"kernel", "kernel_lora_a", "kernel_lora_b"}
    up["kernel"] = pk.quantize(up["kernel"], "int8")
    with pytest.raises(ValueError, match="Qwix rule covers up, whose kernel is a QuantizedArray"):
        model.apply(variables, X)
