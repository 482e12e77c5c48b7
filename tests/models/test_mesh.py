import jax
import numpy as np
import pytest
from dispatch.helpers import compiled
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from models.checkpoints import FIXTURES, expected, loaded, relative_error

import portakern as pk

KINDS = [AxisType.Auto, AxisType.Explicit]


def bytes_on_first_device(model):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("mistral", kind) for kind in KINDS),
        *(pytest.param("mixtral", kind, marks=pytest.mark.thorough) for kind in KINDS),
        pytest.param("llama", AxisType.Explicit, marks=pytest.mark.thorough),
    ],
)
def test_a_model_on_a_mesh_gives_the_one_device_logits(family, kind):
    model = pk.models.load(FIXTURES / family, device=jax.make_mesh((4,), ("x",), (kind,)))
    wanted = expected(family)
    # Llama's and Mixtral's two key heads do not divide among four, so their attention stays whole.
    share = 0.27 if family == "mistral" else 0.5
    assert bytes_on_first_device(model) < share * bytes_on_first_device(loaded(family))
    logits, loss = jax.jit(lambda m, t: (m(t), m.loss(t)))(model, wanted["tokens"])
    assert relative_error(logits, wanted["logits"]) < 1e-5
    assert loss == pytest.approx(wanted["loss"], rel=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_generation_and_eager_calls_on_a_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("model", "data"), (kind, kind))
    model, wanted = pk.models.load(FIXTURES / "qwen3", device=mesh), expected("qwen3")
    assert model.layers[0].attention.key.kernel.sharding.spec == PartitionSpec(None, "model")
    new = pk.models.generate(model, wanted["tokens"], max_new_tokens=8, stop_tokens=())
    np.testing.assert_array_equal(new, wanted["greedy"])
    tokens = jax.device_put(wanted["tokens"], NamedSharding(mesh, PartitionSpec("data")))
    assert relative_error(model(tokens), wanted["logits"]) < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_weights_are_sharded_too(kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[2:])
    model = pk.models.load(FIXTURES / "mistral", device=mesh, quantize="int8")
    whole, tokens = loaded("mistral", quantize="int8"), expected("mistral")["tokens"]
    attention = model.layers[0].attention
    assert attention.query.kernel.get_value().codes.sharding.spec[0] == "x"
    assert attention.out.kernel.get_value().codes.sharding.spec[1] == "x"
    run = jax.jit(lambda model: model(tokens))
    assert relative_error(run(model), np.asarray(run(whole))) < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_on_a_mesh_gather_no_weight(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    model = pk.models.load(FIXTURES / "mistral", device=mesh, dtype="float32")
    tokens = expected("mistral")["tokens"]
    gradient = jax.jit(jax.grad(lambda model, tokens: model.loss(tokens)))
    program = gradient.lower(model, tokens).compile()
    wanted = gradient(loaded("mistral", dtype="float32"), tokens)
    for got, leaf in zip(*map(jax.tree.leaves, (program(model, tokens), wanted)), strict=True):
        assert relative_error(got, np.asarray(leaf)) < 1e-4
    assert "all-gather" not in program.as_text()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_the_experts_of_a_model_on_a_mesh_stay_apart(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    model = pk.models.load(FIXTURES / "mixtral", device=mesh, dtype="float32")
    assert not model.layers[0].mlp.down.sharding.is_fully_replicated
    tokens = expected("mixtral")["tokens"]
    gradient = jax.grad(lambda model: model.loss(tokens))
    program, whole = compiled(gradient, model), loaded("mixtral", dtype="float32")
    pairs = map(jax.tree.leaves, (program(model), compiled(gradient, whole)(whole)))
    for got, leaf in zip(*pairs, strict=True):
        assert relative_error(got, np.asarray(leaf)) < 1e-4
    assert "all-gather" not in program.as_text()
