"""What the table cannot say about attention: agreement with jax.nn, dropout's law, and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk

kernels = pytest.mark.parametrize("kernel", ["xla", "native"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


QUERY, KEY, VALUE = normal(2, 9, 4, 8), normal(2, 13, 2, 8), normal(2, 13, 2, 8)[::-1]
BATCHED, UNBATCHED = (QUERY, KEY, VALUE), (QUERY[0], KEY[0], VALUE[0])
MASK = (normal(4, 9, 13) > 0) | (np.arange(13) == 0)
LENGTHS = {"query_seq_lengths": np.int32([9, 4]), "key_value_seq_lengths": np.int32([5, 13])}


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        pytest.param(BATCHED, {"is_causal": True, "return_residual": True}, id="causal"),
        pytest.param(BATCHED, {"scale": 0.2, "local_window_size": (3, 1)}, id="window"),
        pytest.param(BATCHED, LENGTHS, id="lengths"),
        pytest.param((*BATCHED, normal(9, 13), MASK), {}, id="bias and mask by position"),
        pytest.param(UNBATCHED, {"local_window_size": 2, "return_residual": True}, id="unbatched"),
        pytest.param(
            (*UNBATCHED, normal(4, 9, 13), MASK),
            {"key_value_seq_lengths": np.int32([7]), "scale": jnp.float32(0.5)},
            id="unbatched with options",
        ),
    ],
)
def test_it_agrees_with_jax_nn(arrays, options):
    def run(attend, **more):
        return jax.tree.leaves(jax.jit(functools.partial(attend, **options, **more))(*arrays))

    expected = run(jax.nn.dot_product_attention)
    for kernel in ("xla", "native"):
        results = run(pk.dot_product_attention, implementation=kernel)
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=2e-6, strict=True)


@kernels
def test_dropout_has_its_rate_and_one_pattern_in_both_directions(kernel):
    rate, keys = 0.25, 200
    # With equal logits and one-hot values, the result is the matrix of weights.
    value = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (2, keys, 2, keys))
    zeros = np.zeros((2, keys, 2, 4), np.float32)

    @jax.jit
    def weights(key):
        attend = functools.partial(
            pk.dot_product_attention, dropout_rate=rate, dropout_key=key, implementation=kernel
        )
        forward, pullback = jax.vjp(lambda value: attend(zeros, zeros, value), value)
        last = attend(zeros[:, -1:], zeros, value, query_offset=keys - 1)
        return forward, pullback(value)[0].transpose(0, 3, 2, 1), last

    forward, backward, last = map(np.asarray, weights(jax.random.key(1)))
    kept = forward != 0
    np.testing.assert_allclose(forward[kept], 1 / keys / (1 - rate), rtol=1e-5)
    np.testing.assert_array_equal(backward != 0, kept)
    np.testing.assert_array_equal(last != 0, kept[:, -1:])
    # Five standard deviations are 0.0054 for the rate, and 0.006 to 0.009 for a pair.
    assert 1 - kept.mean() == pytest.approx(rate, abs=0.0055)
    others = [np.roll(kept, 1, axis) for axis in range(4)]
    for other in (*others, np.asarray(weights(jax.random.key(2))[0]) != 0):
        assert (kept != other).mean() == pytest.approx(2 * rate * (1 - rate), abs=0.009)


@kernels
def test_positions_beyond_int32_do_not_wrap(kernel):
    attend = functools.partial(pk.dot_product_attention, *BATCHED, implementation=kernel)
    options = {"is_causal": True, "local_window_size": (2**40, 2**70)}
    wild = attend(
        **options,
        query_offset=np.int64([13, -(2**32)]),
        key_value_seq_lengths=np.int64([2**32, 2**32]),
    )
    np.testing.assert_allclose(wild[0], attend()[0], atol=1e-6)
    np.testing.assert_array_equal(wild[1], 0)


@kernels
def test_memory_grows_linearly_with_the_length(kernel):
    def loss(*arrays):
        return pk.dot_product_attention(*arrays, is_causal=True, implementation=kernel).sum()

    def scratch(length):
        arrays = [jax.ShapeDtypeStruct((1, length, 2, 32), jnp.float32)] * 3
        compiled = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*arrays).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = scratch(2048), scratch(20480)
    assert long <= 11 * short
    assert long <= 8 * (20480 * 2 * 32 * 4)
