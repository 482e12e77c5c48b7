"""A weight of any rank, stored as matrices."""

import dataclasses

import jax
import numpy as np
import pytest

import portakern as pk
from portakern._quant.view import Folding


def folded(w, folding):
    return dataclasses.replace(pk.quantize(folding.matrices(w), "int8"), view=folding.view)


@pytest.mark.parametrize(
    ("stack", "rows"), [((), (1,)), ((0,), (1, 3)), ((2,), (0,)), ((1, 3), (2,)), ((0, 1), (2,))]
)
def test_shape_and_values_are_the_weights_own(stack, rows):
    w = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
    folding = Folding(w.shape, stack, rows)
    packed = folded(w, folding)
    assert packed.shape == w.shape
    np.testing.assert_allclose(packed.dequantize(), w, atol=0.02)
    last = (-1,) * len(stack)
    np.testing.assert_array_equal(folding.matrix(w, last), folding.matrices(w)[last])


def test_a_slice_of_the_leaves_is_a_slice_of_the_weight():
    w = np.random.default_rng(0).normal(size=(3, 4, 32, 8)).astype(np.float32)
    packed = folded(w, Folding(w.shape, (0,), (2,)))
    layer = jax.tree.map(lambda leaf: leaf[1], packed)
    np.testing.assert_array_equal(layer.dequantize(), packed.dequantize()[1])


def test_shardings_name_the_weights_own_axes():
    w = np.ones((4, 32, 16), np.float32)
    packed = folded(w, Folding(w.shape, (), (1,)))
    specs = packed.leaf_shardings(jax.P("model"))
    assert jax.tree.structure(specs) == jax.tree.structure(packed)
    assert specs.codes == jax.P("model", None, None)
    with pytest.raises(ValueError, match="Shard axis 0 instead"):
        packed.leaf_shardings(jax.P(None, None, "model"))
