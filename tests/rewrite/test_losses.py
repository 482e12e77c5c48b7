"""The loss stays fused beside other uses of its logits, and wherever those come from."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from layers.support import assert_close, jit, normal
from rewrite.support import arguments_of, calls, changed, check, integers, with_gradients

import portakern as pk

LOSS = {"linear_cross_entropy": 1}
X, W, LABELS = normal(2, 4, 8), normal(8, 37), integers(30, 2, 4)
entropy = optax.softmax_cross_entropy_with_integer_labels


def with_accuracy(x, w, labels):
    logits = x @ w
    return entropy(logits, labels).mean(), (logits.argmax(-1) == labels).mean()


def test_a_mean_beside_an_accuracy_is_still_summed_by_the_op():
    given = arguments_of(with_accuracy, X, W, LABELS)
    assert (given["reduction"], given["return_statistics"]) == ("sum", False)
    check(with_accuracy, X, W, (X @ W).argmax(-1) * (LABELS > 9), ops=LOSS)


@pytest.mark.parametrize("kernel", ["native", "xla"])
def test_the_first_of_equal_logits_is_the_largest_even_in_a_row_with_no_label(kernel):
    def function(x, w, labels):
        logits = x @ w
        predicted = jax.nn.softmax(logits[:, :-1]).argmax(-1)
        targets = jax.nn.one_hot(labels[:, 1:], w.shape[1])
        return predicted, optax.softmax_cross_entropy(logits[:, :-1], targets).sum()

    x, w = np.round(X), np.round(normal(8, 1100))
    w = np.concatenate([w, w], 1)
    with pk.use(kernel):
        check(function, x, w, LABELS - 15, ops=LOSS)


ENTROPIES = [
    lambda z: -(jnp.exp(logs := jax.nn.log_softmax(z)) * logs).sum(-1),
    lambda z: jax.nn.logsumexp(z, -1) - (jax.nn.softmax(z) * z).sum(-1),
    lambda z: (-jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(),
    lambda z: -jnp.einsum("btv,btv->bt", jax.nn.log_softmax(z), jax.nn.softmax(z)),
]


@pytest.mark.parametrize(
    ("bonus", "kernel"), [*((e, "native") for e in ENTROPIES), (ENTROPIES[0], "xla")]
)
def test_a_policy_gradient_with_an_entropy_bonus(bonus, kernel):
    def function(x, w, actions, old):
        logits = 3 * jnp.tanh(x @ w / 2)
        logs = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], -1)[..., 0]
        return jnp.clip(jnp.exp(logs - old), 0, 1.2).mean(), bonus(logits), logits.argmax(-1)

    with pk.use(kernel):
        check(function, X, W, LABELS, normal(2, 4) - 3, ops=LOSS)


def test_the_entropy_of_other_logits_is_not_taken_for_their_own():
    def function(x, w, labels, others):
        logits = x @ w
        return entropy(logits, labels), (jax.nn.softmax(others) * jax.nn.log_softmax(logits)).sum()

    check(function, X, W, LABELS, normal(2, 4, 37), ops={"matmul": 1})


def test_an_accuracy_under_vmap_on_a_mesh_and_with_a_quantized_weight():
    fast = pk.accelerate(with_accuracy)
    mapped = (with_gradients(jax.vmap(f, (0, None, 0))) for f in (fast, with_accuracy))
    assert_close(*(jit(f)(X, W, LABELS) for f in mapped))

    expected = jit(with_gradients(with_accuracy))(X, W, LABELS)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        arguments = jax.device_put((X, W, LABELS), (jax.P("data"), jax.P(), jax.P("data")))
        assert changed(with_accuracy, *arguments) == LOSS
        assert_close(jit(with_gradients(fast))(*arguments), expected)

    packed = pk.quantize(W, "int8")
    assert calls(fast, X, packed, LABELS) == LOSS
    assert_close(jit(fast)(X, packed, LABELS), with_accuracy(X, packed.dequantize(), LABELS))


@pytest.mark.parametrize(
    "logits",
    [
        lambda x, w, bias: (x @ w)[..., :30],
        lambda x, w, bias: (x @ w + bias)[..., 2:32],
        lambda x, w, bias: (x @ w)[:, :3, :30] + bias[:30],
    ],
)
def test_a_padded_vocabulary_may_be_sliced(logits):
    def function(x, w, bias, labels):
        z = logits(x, w, bias)
        return entropy(z, labels[:, : z.shape[1]]).mean()

    check(function, X, W, normal(37), LABELS, ops=LOSS)


def test_logits_may_come_from_a_checkpoint_which_still_holds_the_rest():
    @jax.checkpoint
    def model(x, table):
        hidden = jnp.tanh(jnp.sin(x) @ table[:8])
        return jnp.einsum("btd,vd->btv", hidden, table) / 2, hidden.sum()

    def function(x, table, labels):
        logits, extra = model(x, table)
        return entropy(logits, labels).mean() + extra

    check(function, X, W.T, LABELS, ops=LOSS | {"matmul": 1})
    program = jax.make_jaxpr(pk.accelerate(function))(X, W.T, LABELS)
    (kept,) = (e for e in program.eqns if e.primitive.name == "remat2")
    assert "tanh" in str(kept.params["jaxpr"])
