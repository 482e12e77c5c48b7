"""`quantize_weights(calibration=)`, and the error feedback that it chooses codes by."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.support import assert_close, jit, normal
from rewrite.weight_cases import CASES, D, X, layer, names, scanned

import portakern as pk
from portakern._quant import gptq
from portakern._quant.formats import FORMATS
from portakern._quant.quantize import Recipe

pytestmark = pytest.mark.usefixtures("unoptimised")


def correlated(*shape, seed=0):
    """Most of their variance lies in a few directions, as that of a model's activations does."""
    *leading, size = shape
    strong = normal(*leading, 4, seed=seed) @ normal(4, size) / 2
    return strong + 0.1 * normal(*shape, seed=seed)


BATCHES = [(correlated(2, 96, D, seed=seed),) for seed in range(3)]
UNSEEN = correlated(2, 96, D, seed=9)


def calibrated(function, weights, batches=BATCHES):
    """This format has no search for scales, and so compiles soonest."""
    return pk.quantize_weights(
        function, weights, *batches[0], format="fp4", calibration=iter(batches)
    )


def share_left(function, w, packed, x=UNSEEN):
    """The squared error of the function's result, over that of rounding to the nearest."""
    rounded = pk.quantize_weights(function, w, x, format=packed.format)
    assert jax.tree.structure(packed) == jax.tree.structure(rounded)
    assert packed.nbytes == rounded.nbytes
    run = jit(function)
    ours, theirs = (np.square(run(p.dequantize(), x) - run(w, x)).sum() for p in (packed, rounded))
    return ours / theirs


def feedback_from(x, rotation=None):
    inputs = gptq.Inputs()
    inputs.add(x, len(x))
    return inputs.feedback(rotation)


def as_the_paper_does(w, steps, hessian):
    """Frantar et al.'s update of the rows that are left, by the inverse of their Hessian."""
    w, inverse = w.astype(np.float64), np.linalg.inv(hessian)
    for row in np.argsort(-np.diag(hessian)):
        rounded = np.clip(np.round(w[row] / steps[row]), -8, 7) * steps[row]
        w -= np.outer(inverse[row] / inverse[row, row], w[row] - rounded)
        inverse -= np.outer(inverse[row], inverse[row]) / inverse[row, row]
    return w


def test_the_codes_are_those_of_the_papers_algorithm():
    w, x = normal(150, 16), correlated(600, 150)
    feedback = feedback_from(x)
    packed, _ = gptq.quantize_for(w, Recipe.of("int4"), feedback)
    hessian = x.T.astype(np.float64) @ x
    hessian /= np.diag(hessian).max()
    np.fill_diagonal(hessian, feedback.importance)  # which holds the damping
    steps = np.repeat(np.asarray(packed.scales[0], np.float64), 32, 0)
    is_same = np.isclose(packed.dequantize(), as_the_paper_does(w, steps, hessian), atol=1e-5)
    assert is_same.all()


@pytest.mark.parametrize("name", names())
def test_each_kind_of_use_changes_less_than_with_rounding(name):
    function, shape, *_ = CASES[name]
    w = normal(*shape) / 8
    assert share_left(function, w, calibrated(function, w)) < 0.7


OPTIONS = [
    *({"format": name} for name in FORMATS),
    {"format": "int3", "zero_point": "integer", "group_size": 24},
    {"format": "int3", "zero_point": "float", "second_level": True},
    {"format": "int4", "rotation": 8, "group_size": "channel"},
    {"format": "fp8", "group_size": (16, 16)},
]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)
def test_every_format_gains(options):
    recipe, w = Recipe.of(**options), normal(40, 20)
    feedback = feedback_from(correlated(512, 40), recipe.rotation)
    values = jit(lambda feedback: gptq.quantize_for(w, recipe, feedback)[0].dequantize())
    without = feedback._replace(importance=np.ones(40, np.float32), carried=0 * feedback.carried)
    x = correlated(512, 40, seed=9)
    ours, nearest = (np.square(x @ (np.asarray(values(f)) - w)).sum() for f in (feedback, without))
    assert ours < 0.7 * nearest
    # A wrong grid would spoil both.
    assert nearest < 4.0 ** -min(recipe.row.bits - 1, 3) * np.square(x @ w).sum()


@pytest.fixture
def met(monkeypatch):
    """The rows that each matrix was calibrated on, in order."""
    found, add = {}, gptq.Inputs.add

    def recording(self, rows, count):
        if count:
            found[self] = np.concatenate([found.get(self, rows[:0]), rows[:count]])
        add(self, rows, count)

    monkeypatch.setattr(gptq.Inputs, "add", recording)
    return found.values()


def test_a_layer_gets_the_results_of_the_quantized_ones_before_it_from_batches_of_any_shape(met):
    batches = [BATCHES[0], (X,)]
    stack = calibrated(scanned, normal(3, D, D) / 8, batches).dequantize()
    x = np.concatenate([x.reshape(-1, D) for (x,) in batches])
    for rows, w in zip(met, np.asarray(stack)[::-1], strict=True):
        assert_close(rows, x)
        x = np.tanh(x @ w)


def test_an_expert_gets_its_own_rows_and_one_with_none_is_rounded(met):
    w, x = normal(4, D, 16), BATCHES[0][0].reshape(-1, D)
    function = lambda w, x, sizes: jax.lax.ragged_dot(x, w["experts"], sizes)  # noqa: E731
    with pytest.warns(UserWarning, match="Some matrices of experts were rounded to the nearest"):
        packed = calibrated(function, {"experts": w}, [(x, np.array([100, 0, 20, 50], np.int32))])
    assert_close(list(met), np.split(x[:170], [100, 120]), 0)
    assert_close(packed["experts"].dequantize()[1], pk.quantize(w[1], "fp4").dequantize(), 0)


@pytest.mark.thorough
def test_a_weight_that_a_loop_reuses_gets_the_inputs_of_every_step(met):
    def recurrent(w, x):
        return jax.lax.scan(lambda h, x: (layer(h, w) + x, None), jnp.zeros_like(x[0]), x)[0]

    w, x = normal(D, D) / 8, BATCHES[0][0]
    calibrated(recurrent, w, [(x,)])
    assert_close(list(met), [np.concatenate([0 * x[0], x[0]])])


@pytest.mark.thorough
def test_products_with_one_input_sum_it_once(met):
    weights = [normal(D, 24, seed=seed) for seed in range(3)]
    calibrated(lambda ws, x: (x @ ws[0]) * (x @ ws[1]) * (jnp.sin(x) @ ws[2]), weights)
    assert len(met) == 2


@pytest.mark.parametrize("x", [np.zeros_like(X), X * (np.arange(D) > 3), X * 1e-12])
def test_few_inputs_and_idle_ones_do_no_harm(x):
    function, w = CASES["matrix"].function, normal(D, 16)
    packed = calibrated(function, w, [(x.astype(np.float32),)])
    assert np.linalg.norm(packed.dequantize() - w) < 0.2 * np.linalg.norm(w)


@pytest.mark.thorough
@pytest.mark.parametrize("stacked", [False, True])
def test_memory_does_not_grow_with_the_layers(stacked, monkeypatch):
    def function(weights, x):
        if stacked:
            return jax.lax.scan(lambda x, w: (layer(x, w),) * 2, x, weights)
        return [x := layer(x, w) for w in weights]

    def peak(layers):
        held, quantize_for = [], gptq.quantize_for

        def measuring(*args):
            held.append(sum(x.nbytes for x in jax.live_arrays() if x.dtype == np.float32))
            return quantize_for(*args)

        with monkeypatch.context() as patch:
            patch.setattr(gptq, "quantize_for", measuring)
            weights = normal(layers, D, D) / 8
            calibrated(function, weights if stacked else list(weights))
        assert len(held) == layers
        return max(held)

    assert peak(12) <= peak(3)


@pytest.mark.thorough
def test_a_product_inside_shard_map_is_rounded_with_a_warning():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    inner = jax.shard_map(
        layer, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")
    )
    weights = {"inside": normal(D, D) / 8, "after": normal(D, D)}
    with pytest.warns(UserWarning, match="Some matrices of inside were"):
        calibrated(lambda w, x: inner(x, w["inside"]) @ w["after"], weights)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_weights_and_batches(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, kind),) * 2)
    function = lambda w, x: (x @ w[0]) * (x @ w[1])  # noqa: E731
    w = normal(2, D, D)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(w, jax.P(None, None, "model"))
        packed = calibrated(function, sharded, jax.device_put(BATCHES, jax.P("data")))
    assert packed.codes.sharding.spec[1] == "model"
    assert share_left(function, w, jax.device_get(packed)) < 0.7


def test_a_terminal_shows_a_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    calibrated(scanned, normal(3, D, D) / 8)
    assert "Calibrating" in terminal.getvalue()
    assert "3/3" in terminal.getvalue()
