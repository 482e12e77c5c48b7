"""Products with weights, ragged dots and patches, and what a loss makes of odd labels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from layers.support import assert_close, jit, normal
from rewrite.support import arguments_of, calls, changed, check, integers, reasons, with_gradients

import portakern as pk
from portakern._dispatch.rules.rewritten import call_of
from portakern._rewrite.quantized.frame import graph_of

LOSS = {"linear_cross_entropy": 1}
X, TABLE, LABELS = normal(2, 3, 8), normal(5, 8), integers(5, 2, 3)
ODD_LABELS = np.array([[0, -1, -100], [5, 4, 2**30]], np.int32)


@pytest.mark.parametrize(
    ("spelling", "op"),
    [
        ("btd,dnh->bnth", "matmul"),
        ("btd,nhd->btnh", "matmul"),
        ("btnh,hdn->tdb", "matmul"),
        ("btd,ndh->btnh", "ragged_dot"),
        ("ntd,ndh->nth", "ragged_dot"),
    ],
)
def test_a_product_in_any_spelling(spelling, op):
    sizes = {"b": 2, "t": 3, "d": 4, "n": 3, "h": 8}
    x, w = (normal(*map(sizes.get, side)) for side in spelling.split("->")[0].split(","))
    check(lambda x, w: jnp.einsum(spelling, jnp.tanh(x), w), x, w, ops={op: 1})


def test_a_product_keeps_its_result_type_and_refuses_integers():
    def function(x, w):
        return jnp.dot(x, w.T, preferred_element_type=jnp.float32)

    x, w = X.astype(jnp.bfloat16), TABLE.astype(jnp.bfloat16)
    check(function, x, w, ops={"matmul": 1}, gradients=False)
    assert "int8" in reasons(function, X.astype(np.int8), TABLE.astype(np.int8))


def test_a_ragged_dot_with_rows_past_its_groups():
    sizes = np.array([2, 0, 3], np.int32)
    check(jax.lax.ragged_dot, normal(6, 4), normal(3, 4, 5), sizes, ops={"ragged_dot": 1})


@pytest.mark.parametrize(
    ("layout", "image", "kernel"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 5, 6, 3), (2, 3, 3, 4)),
        (("NCHW", "OIHW", "NCHW"), (2, 3, 4, 7), (4, 3, 2, 3)),
    ],
)
def test_only_a_convolution_over_patches_is_a_product(layout, image, kernel):
    def convolve(strides):
        return lambda x, w: jax.lax.conv_general_dilated(x, w, strides, "VALID", None, None, layout)

    check(convolve((2, 3)), normal(*image), normal(*kernel), ops={"matmul": 1})
    assert changed(convolve((1, 3)), normal(*image), normal(*kernel)) == {"dense_conv": 1}


def test_a_large_weight_is_not_copied_for_a_few_rows():
    def mlp(x, both, down):
        gate, up = jnp.split(x @ both, 2, -1)
        return (jax.nn.silu(gate) * up) @ down

    def types(rows):
        return [jax.ShapeDtypeStruct(s, "float32") for s in ((rows, 256), (256, 1024), (512, 256))]

    assert changed(mlp, *types(1024)) == {"gated_mlp": 1}
    assert changed(mlp, *types(1)) == {"matmul": 2}
    assert "store gate, up and down apart" in reasons(mlp, *types(1))


MLP_WEIGHTS = normal(8, 16), normal(8, 16, seed=1), normal(16, 8)


def precise_mlp(x, gate, up, down):
    product = functools.partial(jnp.dot, precision="highest")
    return product(jax.nn.silu(product(x, gate)) * product(x, up), down)


@pytest.mark.parametrize(("rows", "op"), [(8, "matmul"), (9, "gated_mlp")])
def test_a_gradient_keeps_hidden_values_that_are_smaller_than_the_weights(rows, op):
    args, fast = (normal(rows, 8), *MLP_WEIGHTS), pk.accelerate(precise_mlp)
    check(precise_mlp, *args, ops={"gated_mlp": 1})
    assert set(calls(with_gradients(fast), *args)) == {op}
    graph = graph_of(jax.make_jaxpr(with_gradients(fast))(*args))
    made = [call_of(n.params["computation"]) for n in graph.nodes if "computation" in n.params]
    assert {call.precision for call in made} == {"highest"}

    def derivatives(function):
        def loss(x):
            return (function(x, *MLP_WEIGHTS) ** 2).sum()

        return jax.hessian(loss)(args[0]), jax.vmap(jax.grad(loss))(jnp.stack(args[:1] * 2))

    assert_close(*jit(lambda: [derivatives(fast), derivatives(precise_mlp)])(), 2e-5)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_kept_hidden_values_on_a_mesh(kind):
    def in_parts(*args):
        return jax.lax.psum(precise_mlp(*args), "model")

    args = normal(4, 8), *MLP_WEIGHTS
    expected = jit(with_gradients(precise_mlp))(*args)
    axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Explicit)
    # Explicit sharding would have the plain code say how to sum the hidden values' shards.
    hidden = None if kind == "Explicit" else "model"
    specs = jax.P("data"), jax.P(None, hidden), jax.P(None, hidden), jax.P(hidden)
    function = precise_mlp
    if kind == "shard_map":
        function = jax.shard_map(in_parts, in_specs=specs, out_specs=jax.P("data"))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        args, fast = jax.device_put(args, specs), with_gradients(pk.accelerate(function))
        assert changed(function, *args) == {"gated_mlp": 1}
        assert set(calls(fast, *args)) == {"matmul"}
        assert_close(jit(fast)(*args), expected, 2e-5)


def by_optax(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def by_one_hot(logits, labels):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 5))


def smoothed(logits, labels):
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.1))


def by_hand(logits, labels):
    logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    return (
        jnp.log(jnp.exp(logits).sum(-1))
        - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    )


def indexed(logits, labels):
    return -jax.nn.log_softmax(logits).reshape(6, 5)[jnp.arange(6), labels.ravel()].reshape(2, 3)


def picked_apart(mode):
    def losses(logits, labels):
        picked = jnp.take_along_axis(logits, labels[..., None], -1, mode=mode)[..., 0]
        return jax.nn.logsumexp(logits, -1) - picked

    return losses


@pytest.mark.parametrize(
    "losses",
    [
        by_optax,
        by_one_hot,
        smoothed,
        by_hand,
        indexed,
        *map(picked_apart, ["clip", "promise_in_bounds"]),
    ],
)
def test_labels_outside_the_vocabulary_give_what_the_code_gives(losses):
    def function(x, table, labels):
        return losses(x @ table.T, labels)

    def masked(x, table, labels):
        return jnp.where((labels >= 0) & (labels < 5), function(x, table, labels), 0).mean()

    def with_squares(x, table, labels):
        logits = x @ table.T
        return losses(logits, labels), jax.nn.logsumexp(logits, -1) ** 2

    for form in (function, lambda *args: function(*args).sum(), with_squares):
        check(form, X, TABLE, ODD_LABELS, ops=LOSS)
    check(masked, X, TABLE, ODD_LABELS, ops=LOSS)


@pytest.mark.parametrize("losses", [by_optax, by_one_hot, by_hand])
def test_a_mean_loss_is_summed_by_the_op_and_its_table_is_not_copied(losses):
    def function(x, table, labels):
        return losses(x @ table.T, labels).mean()

    given = arguments_of(function, X, TABLE, LABELS)
    assert (given["reduction"], given["transposed"]) == ("sum", True)
    assert not given["return_statistics"]


@pytest.mark.parametrize(
    ("change", "by"),
    [
        (lambda logits, by: logits / by, jnp.float32(0.7)),
        (lambda logits, by: 2 * jnp.tanh(logits * by[..., None]), jnp.tri(2, 3)),
        (lambda logits, by: by * logits + 1.0 * jnp.arange(5), jnp.float32([[1], [2], [-1]])),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_of_logits_may_be_scaled_by_an_argument(change, by, dtype):
    def function(x, table, labels, by):
        return by_optax(change(x @ table.T, by), labels).mean()

    arrays, tolerance = (X.astype(dtype), TABLE.astype(dtype)), 2e-5 if dtype == "float32" else 2e-2
    check(function, *arrays, LABELS, by, ops=LOSS, tolerance=tolerance)


@pytest.mark.parametrize("factor", [lambda logits: TABLE[:, 0], lambda logits: logits.std()])
def test_other_scalings_of_the_logits_are_left(factor):
    def function(x, table, labels):
        logits = x @ table.T
        return by_optax(logits * factor(logits), labels)

    assert changed(function, X, TABLE, LABELS) == {"matmul": 1}
    assert "linear_cross_entropy" in reasons(function, X, TABLE, LABELS)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda logs, target, mask: logs * (target * mask),
        lambda logs, target, mask: 2 * mask * logs * target,
        lambda logs, target, mask: jnp.where(mask > 0, logs * target, 0),
        lambda logs, target, mask: jnp.where(target, 1, 0.1) * logs * mask[:1] * mask,
    ],
)
@pytest.mark.parametrize("axis", [None, -1])
def test_rows_may_be_masked_inside_the_sum_over_the_vocabulary(weigh, axis):
    def function(x, table, labels, mask):
        logs, target = jax.nn.log_softmax(x @ table.T), labels[..., None] == jnp.arange(5)
        return -weigh(logs, target, mask[..., None]).sum(axis)

    check(function, X, TABLE, ODD_LABELS, normal(2, 3), ops=LOSS)


@pytest.mark.parametrize(
    "weight",
    [
        lambda logs: TABLE[:, 0],
        lambda logs: normal(4, 2, 3, 1),
        lambda logs: 1 - jnp.exp(logs).max(-1, keepdims=True),
        lambda logs: jnp.exp((logs * jax.nn.one_hot(LABELS, 5)).sum(-1, keepdims=True)),
    ],
)
def test_other_weights_inside_the_sum_are_left(weight):
    def function(x, table, labels):
        logs = jax.nn.log_softmax(x @ table.T)
        return (logs * jax.nn.one_hot(labels, 5) * weight(logs)).sum()

    check(function, X, TABLE, LABELS, ops={"matmul": 1})


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        (lambda logits, target: jnp.log(jax.nn.softmax(logits) + 1e-8) * target, "log of a"),
        (lambda logits, target: jnp.log((jax.nn.softmax(logits) * target).sum(-1)), "log of a"),
        (lambda logits, target: jnp.log(jax.nn.softmax(logits)[..., LABELS[0]]), "log of a"),
        (optax.losses.safe_softmax_cross_entropy, "a derivative of its own"),
    ],
)
def test_the_report_says_how_to_respell_a_loss_that_is_left(losses, reason):
    def function(x, table, labels):
        return losses(x @ table.T, jax.nn.one_hot(labels, 5))

    (finding,) = pk.accelerate(function).report(X, TABLE, LABELS).left
    assert finding.op == "linear_cross_entropy"
    assert reason in finding.reason


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_scaling_in_float32_is_not_moved_onto_narrow_operands(dtype):
    def function(x, table, bias, labels):
        x, table, bias = (array.astype(jnp.float32) for array in (x, table, bias))
        return by_optax((x @ table.T + bias) / 0.07, labels)

    arrays = (array.astype(dtype) for array in (X, TABLE, normal(5)))
    check(function, *arrays, LABELS, ops=LOSS, gradients=False)


def test_soft_targets_are_left():
    def function(x, table, targets):
        return optax.softmax_cross_entropy(x @ table.T, targets)

    assert "not integer labels" in reasons(function, X, TABLE, normal(2, 3, 5))
