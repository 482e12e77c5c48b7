"""A plain Flax model before and after `accelerate`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from layers.support import (
    TOKENS,
    Transformer,
    assert_close,
    build,
    jit,
    kernels,
    layer_with_gradients,
    normal,
    run,
)

import portakern as pk


def test_outputs_gradients_and_variables_stay():
    model = build(Transformer)
    before = layer_with_gradients(model, lambda model: model(TOKENS))
    kernel = model.attention.query.kernel
    report = pk.nnx.accelerate(model)
    assert (len(report.changed), report.left) == (10, {})
    assert "attention.query" in str(report)
    assert model.attention.query.kernel is kernel
    assert_close(layer_with_gradients(model, lambda model: model(TOKENS)), before)
    used = kernels(lambda model: model(TOKENS), model)
    assert ("dot_product_attention", "native") in used
    assert [op for op, _ in used].count("matmul") == 7
    assert nnx.graphdef(model) == nnx.graphdef(build(lambda rngs: Transformer(rngs, pk.nnx)))
    assert pk.nnx.accelerate(model).changed == {}


def test_a_plain_models_checkpoint_restores_into_the_accelerated_one(tmp_path):
    plain, model = build(Transformer), nnx.eval_shape(lambda: Transformer(nnx.Rngs(0)))
    pk.nnx.accelerate(model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", nnx.state(plain))
        checkpointer.wait_until_finished()
        nnx.update(model, checkpointer.restore(tmp_path / "plain", nnx.state(model)))
    assert_close(run(model, TOKENS), run(plain, TOKENS))


def test_training_follows_plain_flax():
    def curve(library):
        model, optimizer = build(lambda rngs: Transformer(rngs, library)), optax.sgd(0.1, 0.5)

        def loss(model):
            logits = model(TOKENS[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

        def step(carry, _):
            value, gradient = jax.value_and_grad(loss)(carry[0])
            updates, state = optimizer.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), state), value

        return jit(lambda m: jax.lax.scan(step, (m, optimizer.init(m)), length=50)[1])(model)

    ours = np.asarray(curve(pk.nnx))
    np.testing.assert_allclose(ours, curve(nnx), rtol=2e-3)
    assert ours[-1] < ours[0] / 4


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Silent(nnx.MultiHeadAttention):
    def __call__(self, x):
        return self.value(x)


class Square(nnx.Linear):
    def __init__(self, size, rngs):
        super().__init__(size, size, rngs=rngs)
        self.axis = "the user's own attribute"


class Tagged(nnx.Linear):
    def __init__(self, size, name, rngs):
        super().__init__(size, size, rngs=rngs)
        setattr(self, name, "int8")


def test_a_table_of_integers_is_left():
    layer = build(lambda rngs: nnx.Embed(2, 2, rngs=rngs))
    layer.embedding = nnx.Param(np.full((2, 2), 2**24 + 1, np.int32))
    assert pk.nnx.accelerate(layer).left == {"": "embedding holds int32"}


def test_a_narrow_layer_norm_rounds_its_input_as_flax_does():
    layer, x = build(lambda r: nnx.LayerNorm(16, dtype=jnp.bfloat16, rngs=r)), 40 + normal(2, 16)
    expected = layer(x)
    pk.nnx.accelerate(layer)
    assert_close(layer(x), expected, tolerance=2**-7)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda r: Doubled(4, 4, rngs=r), "Doubled defines its own __call__"),
        (lambda r: Silent(2, 4, rngs=r), "Silent defines its own __call__"),
        (lambda r: nnx.Linear(4, 4, dot_general=print, rngs=r), "dot_general"),
        (lambda r: nnx.Linear(4, 4, param_dtype=jnp.complex64, rngs=r), "complex"),
        (lambda r: nnx.LinearGeneral(4, 4, axis=0, rngs=r), "axis"),
        (lambda r: nnx.LinearGeneral(4, 4, batch_axis={0: 2}, rngs=r), "batch_axis"),
        (lambda r: nnx.LayerNorm(4, reduction_axes=(1, 2), rngs=r), "reduction_axes"),
        (lambda r: nnx.RMSNorm(4, axis_name="model", rngs=r), "axis_name"),
        (lambda r: nnx.MultiHeadAttention(2, 4, out_dot_general=print, rngs=r), "out_dot_general"),
        (
            lambda r: nnx.RMSNorm(4, epsilon=nnx.Param(jnp.ones(())), rngs=r),
            "epsilon must be a number",
        ),
        (lambda r: Tagged(4, "input_format", r), "its own input_format"),
        (lambda r: Tagged(4, "compute_format", r), "its own compute_format"),
        (lambda r: nnx.Conv(4, 4, 3, rngs=r), "no kernel for Conv"),
    ],
)
def test_what_cannot_be_honoured_is_left_with_the_reason(make, reason):
    model = nnx.Sequential(build(make))
    before = nnx.graphdef(model)
    report = pk.nnx.accelerate(model)
    assert report.changed == {}
    assert reason in report.left["layers.0"]
    assert nnx.graphdef(model) == before


def test_a_subclass_that_only_constructs_is_accelerated_and_still_pickles():
    layer, x = build(lambda rngs: Square(4, rngs)), normal(2, 4)
    expected = run(layer, x)
    assert pk.nnx.accelerate(layer).changed == {"": "Square"}
    restored = pickle.loads(pickle.dumps(layer))
    assert isinstance(restored, Square)
    assert isinstance(restored, pk.nnx.Linear)
    assert_close(run(restored, x), expected)


def test_a_users_attention_fn_is_kept():
    def own(query, key, value, **_):
        return value

    layer = build(lambda rngs: nnx.MultiHeadAttention(2, 4, attention_fn=own, rngs=rngs))
    assert "keeps its own attention_fn" in pk.nnx.accelerate(layer).changed[""]
    assert layer.attention_fn is own
