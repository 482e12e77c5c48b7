"""An integer beyond 32 bits is never taken for its low bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import portakern as pk

WIDE = 2**32 + 1
KINDS = {
    "list": list,
    "int64": lambda values: np.array(values, np.int64),
    "uint64": lambda values: np.array(values, np.uint64),
    "x64": lambda values: jnp.array(values, jnp.int64),
}
X = np.random.default_rng(0).standard_normal((1, 3, 1, 4), np.float32)
ROWS = X[0, :, 0]


@pytest.fixture(params=KINDS)
def integers(request):
    with jax.enable_x64(request.param == "x64"):
        yield KINDS[request.param]


def test_a_label_gives_nan(integers):
    labels, options = integers([WIDE, 2**32 - 100, 1]), {"reduction": "none"}
    for ignore_index in (-100, 2**31 - 1):
        losses = pk.linear_cross_entropy(ROWS, ROWS.T, labels, ignore_index=ignore_index, **options)
        assert np.isnan(losses).tolist() == [True, True, False]


def test_a_group_takes_the_rest_of_the_rows(integers):
    weights = np.float32([1, 2, 3])[:, None, None] * np.eye(4, dtype=np.float32)
    out = pk.ragged_dot(ROWS, weights, integers([1, WIDE, 1]))
    np.testing.assert_array_equal(out, ROWS * np.float32([[1], [2], [2]]))


@pytest.mark.parametrize("name", ["query_seq_lengths", "key_value_seq_lengths", "query_offset"])
def test_a_length_or_an_offset_hides_nothing(integers, name):
    options = {name: integers([WIDE]), "is_causal": name == "query_offset"}
    out = pk.dot_product_attention(X, X, X, **options)
    np.testing.assert_allclose(out, jax.nn.dot_product_attention(X, X, X), atol=1e-6)


def test_segments_stay_apart():
    with jax.enable_x64():
        out = pk.dot_product_attention(X, X, X, segment_ids=jnp.array([[1, WIDE, 1]]))
    np.testing.assert_array_equal(out, pk.dot_product_attention(X, X, X, segment_ids=[[0, 1, 0]]))


def test_a_position_is_refused_or_turned_by():
    positions = np.array([0, 1, WIDE])
    with pytest.raises(ValueError, match=r"positions must fit in 32 bits.* 4294967297"):
        pk.rope(X, positions)
    with jax.enable_x64():
        exact = pk.rope(X.astype(np.float64), positions)
        np.testing.assert_allclose(pk.rope(X, positions), exact, atol=1e-5)


@pytest.mark.parametrize("quantized", [False, True])
def test_an_embedding_id_gives_nan(integers, quantized):
    layer = pk.nnx.Embed(3, 4, rngs=nnx.Rngs(0))
    if quantized:
        layer.embedding.set_value(pk.quantize(ROWS.T, "int8"))
    rows = layer(integers([WIDE, 2**32 - 1, 1]))
    assert np.isnan(rows).all(-1).tolist() == [True, True, False]
