"""Random spellings of each pattern must be found, and near misses must be left."""

import pytest
from rewrite import spellings
from rewrite.support import changed, check, reasons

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
