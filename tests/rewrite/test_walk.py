"""`pk.accelerate` through control flow, transformations and meshes."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.support import assert_close, jit, normal
from rewrite.support import calls, changed, check, reasons

import portakern as pk

X, W, STACK = normal(4, 8), normal(8, 8) / 3, normal(3, 8, 8) / 3
ONE = {"matmul": 1}


def layer(x, w):
    return jnp.tanh(x @ w)


def primitives(function, *args):
    return [equation.primitive.name for equation in jax.make_jaxpr(function)(*args).eqns]


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def scanned(x, stack):
    return jax.lax.scan(lambda x, w: (layer(x, w), x.sum()), x, stack, reverse=True)


def looped(x, w):
    return jax.lax.while_loop(lambda c: c[0] < w.ndim, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))


def branched(x, w):
    return jax.lax.cond(x.sum() > -99, layer, lambda x, w: x * w[0], x, w)


def sharded(x, w):
    mesh, specs = mesh_of(jax.sharding.AxisType.Auto), (jax.P("data"), jax.P(None, "model"))
    return jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=jax.P("data", "model"))(x, w)


@pytest.mark.parametrize(
    ("primitive", "function", "weight"),
    [
        ("scan", scanned, STACK),
        ("while", looped, W),
        ("cond", branched, W),
        ("remat2", jax.checkpoint(layer), W),
        ("shard_map", sharded, W),
    ],
)
def test_a_body_is_rewritten_and_its_call_stays(primitive, function, weight):
    check(function, X, weight, ops=ONE, gradients=primitive != "while")
    assert primitive in primitives(pk.accelerate(function), X, weight)


def test_a_weight_is_still_one_when_it_is_carried_or_indexed():
    def function(x, w, stack):
        def step(index, carry):
            return layer(layer(carry[0], carry[1]), stack[index]), carry[1]

        return jax.lax.fori_loop(0, 3, jax.jit(step), (jnp.tanh(x), w))[0]

    check(function, X, W, STACK, ops={"matmul": 2})


def test_a_jit_keeps_its_shardings():
    wanted = jax.NamedSharding(mesh_of(jax.sharding.AxisType.Auto), jax.P(None, "model"))
    function = jax.jit(layer, out_shardings=wanted)
    assert changed(function, X, W) == ONE
    result = pk.accelerate(function)(X, W)
    assert result.sharding == wanted
    assert_close(result, function(X, W))


def test_a_jitted_function_is_compiled_once_and_keeps_its_donation(caplog):
    fast = pk.accelerate(jax.jit(lambda x, w, gain: layer(x, w) * gain, donate_argnums=0))
    fast(jnp.array(X), W, 1.0)
    x = jnp.array(X)
    with jax.log_compiles():
        result = fast(x, W, 2.0)
    assert "Compiling" not in caplog.text
    assert x.is_deleted()
    assert_close(result, layer(X, W) * 2)


def test_other_arguments_and_results_pass_as_they_are():
    def function(x, *, weights, times, name):
        """Words."""
        for _ in range(times):
            x = layer(x, weights[name])
        return {"x": x, "name": name, "nothing": None}

    fast, options = pk.accelerate(function), {"weights": {"a": W}, "times": 2, "name": "a"}
    result = fast(X, **options)
    assert (result["name"], result["nothing"]) == ("a", None)
    assert_close(result["x"], function(X, **options)["x"])
    assert len(fast.report(X, **options).changed) == 2
    assert (inspect.signature(fast), fast.__doc__) == (inspect.signature(function), "Words.")


def test_captured_arrays_are_read_at_each_call_and_have_gradients():
    held = [W]
    fast = pk.accelerate(lambda x: layer(x, held[0]))
    fast(X)
    held[0] = STACK[0]
    assert_close(fast(X), layer(X, STACK[0]))
    gradient = jax.grad(lambda w: pk.accelerate(lambda x: layer(x, w))(X).sum())
    assert_close(jit(gradient)(W), jit(jax.grad(lambda w: layer(X, w).sum()))(W))


def test_effects_happen_once_and_in_order():
    seen, total = [], jax.new_ref(jnp.zeros(()))

    def function(x, w, total):
        jax.debug.callback(lambda: seen.append(1), ordered=True)
        total[...] += layer(x, w).sum()
        jax.debug.callback(lambda: seen.append(2), ordered=True)

    pk.accelerate(function)(X, W, total)
    jax.effects_barrier()
    assert seen == [1, 2]
    assert_close(total[...], layer(X, W).sum())


def test_vmap_and_export_with_a_symbolic_batch():
    fast = pk.accelerate(layer)
    assert_close(jit(jax.vmap(fast, (None, 0)))(X, STACK), jax.vmap(layer, (None, 0))(X, STACK))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    assert changed(layer, rows, W) == ONE
    with pk.use("xla"):
        exported = jax.export.export(jax.jit(fast))(rows, W)
    assert_close(exported.call(X, W), layer(X, W))


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_a_function_with_its_own_derivative_keeps_it(kind):
    odd = getattr(jax, kind)(lambda x, w: x @ w)
    if kind == "custom_jvp":
        odd.defjvp(lambda primals, tangents: (odd(*primals), 7 * tangents[0]))
    else:
        odd.defvjp(lambda x, w: (x @ w, w), lambda w, cotangent: (7 * cotangent, w))

    def function(x, w):
        return odd(layer(x, w), w)

    check(function, X, W, ops=ONE)
    assert "derivative of its own" in reasons(function, X, W)


def test_a_function_that_holds_its_backward_pass_is_reported_once():
    gradient = jax.grad(lambda x, stack: scanned(layer(x, stack[0]), stack)[0].sum(), 1)
    with pytest.warns(UserWarning, match=r"changed nothing.*jax.grad\(pk.accelerate"):
        check(gradient, X, STACK, ops={}, gradients=False)
    (finding,) = pk.accelerate(gradient).report(X, STACK).left
    assert "jax.grad(pk.accelerate(loss))" in finding.reason


def test_the_report_gives_the_users_line_and_counts_repeats():
    report = pk.accelerate(lambda x, w: layer(layer(x, w), w)).report(X, W)
    line = f"{__file__}:{layer.__code__.co_firstlineno + 1}"
    assert [finding.source for finding in report.changed] == [line, line]
    assert str(report).startswith("2 changed, 0 left\nchanged  2 x matmul  ")


def test_name_scopes_are_kept():
    function = jax.named_scope("outer")(jax.jit(jax.named_scope("inner")(layer)))
    text = jax.jit(pk.accelerate(lambda *args: -function(*args))).lower(X, W)
    assert "outer/inner/tanh" in text.as_text(debug_info=True)


def test_the_ops_themselves_pass_through():
    twice = pk.accelerate(pk.accelerate(lambda x, w: layer(pk.rms_norm(x), w)))
    assert calls(twice, X, W) == {"rms_norm": 1, "matmul": 1}
    assert_close(twice(X, W), layer(pk.rms_norm(X), W))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(pk.accelerate, np.ones(2)), "fn must be a function, got ndarray"),
        (functools.partial(pk.accelerate, layer, input_format="int3"), "input_format"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
