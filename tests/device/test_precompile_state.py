"""A precompiled function's changes to NNX modules are kept, as `nnx.jit` keeps them."""

import jax
import numpy as np
import pytest
from flax import nnx

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")
X = np.arange(32, dtype=np.float32).reshape(4, 8)


def call(x, model):
    return model(x)


def dropout():
    return nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def test_random_streams_and_batch_statistics_move_on():
    ours, theirs = (nnx.Sequential(nnx.BatchNorm(8, rngs=nnx.Rngs(0)), dropout()) for _ in range(2))
    ready, plain = pk.precompile(call, X, ours, batch_sizes=[4]), nnx.jit(call)
    for run in (ready, ready, nnx.jit(lambda x, model: ready(x, model))):
        np.testing.assert_allclose(run(X, ours), plain(X, theirs), rtol=1e-5)
    np.testing.assert_allclose(ours.layers[0].mean[...], theirs.layers[0].mean[...], rtol=1e-5)
    assert ours.layers[1].rngs.count[...] == 3


def test_a_padded_call_keeps_them_too():
    ours, theirs = dropout(), dropout()
    ready = pk.precompile(call, X, ours, batch_sizes=[4], pad=True)
    for _ in range(2):
        np.testing.assert_array_equal(ready(X[:3], ours), nnx.jit(call)(X[:3], theirs))


def test_a_module_that_is_returned_is_the_callers_to_keep():
    model = dropout()
    _, later = pk.precompile(lambda x, m: (m(x), m), X, model, batch_sizes=[4])(X, model)
    assert (model.rngs.count[...], later.rngs.count[...]) == (0, 1)


class Sowing(nnx.Module):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "seen", x)
        return x


def test_changes_that_cannot_be_kept_are_refused():
    with pytest.raises(ValueError, match=r"adds or replaces args\[1\].seen"):
        pk.precompile(call, X, Sowing(), batch_sizes=[4])
    _, sown = pk.precompile(lambda x, m: (m(x), m), X, Sowing(), batch_sizes=[4])(X, Sowing())
    np.testing.assert_array_equal(*jax.tree.leaves(sown), X)

    model = nnx.Sequential(shared := dropout(), shared)
    with pytest.raises(ValueError, match="hold more than once"):
        pk.precompile(call, X, model, batch_sizes=[4])(X, model)
    assert shared.rngs.count[...] == 0
