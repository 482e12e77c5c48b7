"""What `pk.accelerate` keeps of NNX objects and checkpoint policies, and what it lets go."""

import functools
import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from layers.support import assert_close, build, normal
from rewrite.support import changed, check, reasons

import portakern as pk

X, W = normal(4, 8), normal(8, 8) / 3
POLICIES = jax.checkpoint_policies


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = (nnx.Linear(8, 8, rngs=rngs) for _ in range(2))
        self.position = 0


def counts(model):
    model.position += 1


def adds(model):
    model.extra = nnx.Cache(model.first.bias[...] * 2)


def removes(model):
    if hasattr(model, "second"):
        del model.second


def swaps(model):
    model.first, model.second = model.second, model.first


def ties(model):
    model.second.kernel = model.first.kernel


def sows(model):
    model.seen = nnx.Intermediate((*getattr(model, "seen", ()), model.first(X)))


def labels(model):
    model.first.kernel.set_metadata(tag="frozen")


@pytest.mark.parametrize("change", [counts, adds, removes, swaps, ties, sows, labels])
def test_any_change_to_an_object_is_kept(change):
    def step(model, x):
        change(model)
        return model.first(x) * (1 + model.position)

    def run(function):
        model = build(Model)
        first = model.first
        results = [function(model, X) for _ in range(2)]
        return results, nnx.split(model), model.first is first

    (ours, (graph, state), is_same), theirs = run(pk.accelerate(step)), run(step)
    assert (graph, is_same) == (theirs[1][0], theirs[2])
    assert_close((ours, state), (theirs[0], theirs[1][1]))


def test_a_returned_part_of_an_object_is_that_part():
    model = build(Model)
    part, result = pk.accelerate(lambda model: (model.second, model.first(X)))(model)
    assert part is model.second
    assert_close(result, model.first(X))


def test_a_cache_may_be_made_inside():
    def step(layer, x):
        layer.init_cache((1, 4, 8))
        return layer(x)

    ours, theirs = (
        build(lambda rngs: nnx.MultiHeadAttention(2, 8, decode=True, rngs=rngs)) for _ in range(2)
    )
    x = X[None, :1]
    assert_close(nnx.jit(pk.accelerate(step))(ours, x), nnx.jit(step)(theirs, x))
    assert_close(nnx.state(ours), nnx.state(theirs))


def two_layers(x, w):
    return jnp.sin(jnp.sin(x @ w) @ w).sum()


def mlp(x, w):
    hidden = checkpoint_name(jax.nn.silu(x @ w) * (x @ (2 * w)), "hidden")
    return jnp.sin(hidden @ w).sum()


def saved(function):
    residuals = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], X, W)
    return sorted(leaf.size for leaf in jax.tree.leaves(residuals))


@pytest.mark.parametrize(
    ("function", "policy"),
    [
        (two_layers, POLICIES.dots_saveable),
        (two_layers, POLICIES.dots_with_no_batch_dims_saveable),
        (two_layers, POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")),
        (two_layers, POLICIES.nothing_saveable),
        (mlp, POLICIES.dots_saveable),
        (mlp, POLICIES.save_only_these_names("hidden")),
    ],
)
def test_a_checkpoint_policy_saves_what_it_saved(function, policy):
    kept = jax.checkpoint(function, policy=policy)
    assert "matmul" in changed(kept, X, W)
    assert saved(pk.accelerate(kept)) == saved(kept)
    assert ("a checkpoint policy saves" in reasons(kept, X, W)) == (function is mlp)


def test_a_policy_outside_accelerate_saves_the_products_and_none_is_computed_again():
    def gradient(policy):
        return jax.jit(jax.value_and_grad(jax.checkpoint(fast, policy=policy), (0, 1)))

    fast, policy = pk.accelerate(two_layers), POLICIES.dots_with_no_batch_dims_saveable
    assert saved(jax.checkpoint(fast, policy=policy)) == saved(
        jax.checkpoint(two_layers, policy=policy)
    )
    with pk.use("xla"):
        saving, plain = (
            f.lower(X, W).compile().as_text().count(" dot(")
            for f in (gradient(policy), jax.jit(jax.value_and_grad(two_layers, (0, 1))))
        )
    assert saving == plain == 6
    check(jax.checkpoint(two_layers, policy=policy), X, W, ops={"matmul": 2})


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_what_a_function_captured_is_not_kept_alive(wrap):
    def attend(x, w):
        logits = x @ w @ x.T + 0.1 * jnp.arange(4) * w[:4, :1]
        return jax.nn.softmax(jnp.where(jnp.tri(4, dtype=bool), jnp.sin(logits), -1e9)) @ x

    held = [jnp.array(W)]
    fast = pk.accelerate(lambda x: wrap(lambda x, w=held[0]: attend(x, w))(x))
    jax.block_until_ready(fast(X))
    captured, held[0] = weakref.ref(held[0]), None
    for _ in range(2):
        gc.collect()
    assert captured() is None


def test_tracing_holds_no_large_constant():
    def alibi(q):
        ahead = jnp.arange(2048) - jnp.arange(2048)[:, None]
        logits = q @ q.mT + 2.0 ** -jnp.arange(4)[:, None, None] * ahead
        return jax.nn.softmax(jnp.where(ahead <= 0, logits, -1e9)) @ q

    tracemalloc.start()
    try:
        report = pk.accelerate(alibi).report(jax.ShapeDtypeStruct((4, 2048, 8), np.float32))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "causal" in report.changed[0].reason
    assert peak < 2048 * 2048 * 2


PACKED = {"w": pk.quantize(W, "int8")}


def project(weights, x):
    return jnp.einsum("ti,io->to", x, weights["w"])


def by_a_global(x):
    return project(PACKED, x)


def by_a_closure(weights):
    def function(x, again=True):
        return function(x, False) if again is None else project(weights, x)

    return function


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(project, PACKED),
        by_a_global,
        lambda x: by_a_global(x),
        by_a_closure(PACKED),
        lambda x, weights=PACKED: project(weights, x),
    ],
)
def test_quantized_weights_may_be_captured(function):
    fast = pk.accelerate(function)
    assert not fast.report(X).left
    assert changed(function, X) == {"matmul": 1}
    assert_close(fast(X), X @ PACKED["w"].dequantize())
