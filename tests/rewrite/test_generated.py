"""Random spellings of each pattern must be found, and near misses must be left."""

import jax.numpy as jnp
import numpy as np
import pytest
from layers.support import assert_close, jit
from rewrite import spellings
from rewrite.support import changed, check, is_float, reasons

import portakern as pk

PATTERNS = {
    "attention": ("dot_product_attention", spellings.ATTENTION_FLAWS),
    "norm": (None, spellings.NORM_FLAWS),
    "mlp": ("gated_mlp", spellings.MLP_FLAWS),
    "loss": ("linear_cross_entropy", spellings.LOSS_FLAWS),
}
FLAWS = [(pattern, flaw) for pattern, (_, flaws) in PATTERNS.items() for flaw in flaws]


def written(pattern, seed, flaw=None):
    function, arguments, *op = getattr(spellings, pattern)(seed, flaw)
    return function, arguments, PATTERNS[pattern][0] or op[0]


def seeds(usual, all_of_them):
    slow = (pytest.param(seed, marks=pytest.mark.thorough) for seed in range(usual, all_of_them))
    return [*range(usual), *slow]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_spelling_is_found(pattern):
    for seed in range(50):
        function, arguments, op = written(pattern, seed)
        assert changed(function, *arguments) == {op: 1}, seed


@pytest.mark.parametrize("seed", seeds(4, 40))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_values_and_gradients_are_the_same(pattern, seed):
    function, arguments, op = written(pattern, seed)
    check(function, *arguments, ops={op: 1})


@pytest.mark.parametrize(("pattern", "flaw"), FLAWS)
def test_a_near_miss_is_left_with_its_reason(pattern, flaw):
    for seed in range(3):
        function, arguments, op = written(pattern, seed, flaw)
        assert op not in changed(function, *arguments), seed
        assert PATTERNS[pattern][1][flaw] in reasons(function, *arguments), seed


@pytest.mark.thorough
@pytest.mark.parametrize(("pattern", "flaw"), FLAWS)
def test_a_near_miss_keeps_its_values_and_gradients(pattern, flaw):
    function, arguments, _ = written(pattern, 0, flaw)
    check(function, *arguments, ops=changed(function, *arguments))


def floats_changed(change, arguments):
    return [change(x) if is_float(x) else x for x in arguments]


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-4), ("float16", 2**-7)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_in_16_bits(pattern, dtype, tolerance, seed):
    """The code rounds after each of a dozen steps, so they agree to eight times epsilon."""
    function, arguments, op = written(pattern, seed)
    arguments = floats_changed(lambda x: x.astype(dtype), arguments)
    # A sixth that is rounded to 16 bits gives no mean, so such a norm is rightly left.
    assert pattern == "norm" or changed(function, *arguments) == {op: 1}
    ours, theirs = jit(lambda *a: (pk.accelerate(function)(*a), function(*a)))(*arguments)
    assert_close(jnp.where(jnp.isfinite(theirs), ours, theirs), theirs, tolerance)


@pytest.mark.parametrize("seed", seeds(3, 40))
@pytest.mark.parametrize("pattern", ["attention", "loss"])
def test_with_logits_as_large_as_the_fills(pattern, seed):
    function, (first, *others), op = written(pattern, seed)
    arguments = first * 2.0**32, *others
    assert changed(function, *arguments) == {op: 1}
    # Under jit, XLA may round a logit in two ways, and the code's own softmax then overflows.
    expected = function(*map(jnp.asarray, arguments))
    assert_close(jit(pk.accelerate(function))(*arguments), expected)


@pytest.mark.parametrize("seed", seeds(2, 24))
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_with_labels_that_are_negative_or_wrap(dtype, seed):
    function, (*floats, _, weights), op = written("loss", seed)
    labels = np.array([[0, -1, 5, 6], [-128, 127, -7, 3]]).astype(dtype)
    check(function, *floats, labels, weights, ops={op: 1})


@pytest.mark.parametrize(
    ("pattern", "letter"),
    [*(("attention", a) for a in "bhv"), ("norm", "d"), *(("mlp", a) for a in "bn"), ("loss", "d")],
)
def test_with_an_empty_axis(pattern, letter, monkeypatch):
    monkeypatch.setitem(spellings.SIZES, letter, 0)
    for seed in range(3):
        function, arguments, _ = written(pattern, seed)
        check(function, *arguments, ops=changed(function, *arguments), gradients=not seed)
