"""What the conformance table does not show of `gated_delta_rule`."""

import functools

import jax
import numpy as np
import pytest
from dispatch.helpers import assert_close, compiled, native_calls

import portakern as pk


def arrays(batch, tokens, size=20):
    rng = np.random.default_rng(0)
    query, key = rng.standard_normal((2, batch, tokens, 2, size), np.float32) * size**-0.5
    log_decay, beta = rng.random((2, batch, tokens, 4), np.float32)
    return query, key, rng.standard_normal((batch, tokens, 4, 37), np.float32), -log_decay / 8, beta


def test_native_bits_depend_on_neither_the_cuts_nor_the_batch():
    rule, given = functools.partial(pk.gated_delta_rule, implementation="native"), arrays(2, 75)
    whole, last = rule(*given)
    state = None
    for cut in (slice(0, 1), slice(1, 38), slice(38, 75)):
        out, state = rule(*(x[1:, cut] for x in given), state=state)
        np.testing.assert_array_equal(out, whole[1:, cut])
    np.testing.assert_array_equal(state, last[1:])


@pytest.mark.parametrize("kernel", ["native", "xla"])
def test_a_decay_of_minus_infinity_separates_documents(kernel):
    rule, given = functools.partial(pk.gated_delta_rule, implementation=kernel), arrays(1, 8)
    given[3][:, 4] = -np.inf
    out, state = rule(*given)
    assert_close((out[:, 4:], state), rule(*(x[:, 4:] for x in given)))


def test_a_state_is_updated_in_place_only_when_it_is_donated():
    def step(state):
        return pk.gated_delta_rule(*arrays(1, 1), state=state)[1]

    state = jax.numpy.ones((1, 4, 20, 37))
    wanted = step(state)
    np.testing.assert_array_equal(state, 1)
    program = jax.jit(step, donate_argnums=0).lower(state).compile()
    assert native_calls(program.as_text()) == ["portakern_delta_rule"]
    assert program.memory_analysis().temp_size_in_bytes < state.nbytes
    np.testing.assert_array_equal(program(state), wanted)


def test_lengths_of_any_integer_type():
    given = arrays(2, 130, size=2)
    wanted = pk.gated_delta_rule(*given, lengths=np.int32([130, 5]))
    for lengths in (np.uint8([255, 5]), np.uint32([2**32 - 1, 5]), [2**32 + 1, 5]):
        assert_close(pk.gated_delta_rule(*given, lengths=lengths), wanted)


def test_the_portable_gradient_keeps_no_state_for_each_token():
    def total(*given):
        return pk.gated_delta_rule(*given, implementation="xla")[0].sum()

    program = compiled(jax.grad(total, range(5)), *arrays(1, 1024, size=128))
    assert program.memory_analysis().temp_size_in_bytes < 1024 * (4 * 128 * 37 * 4) / 5


@pytest.mark.parametrize("kernel", ["native", "xla"])
def test_no_sequences(kernel):
    out, state = pk.gated_delta_rule(*arrays(0, 3), implementation=kernel)
    assert (out.shape, state.shape) == ((0, 3, 4, 37), (0, 4, 20, 37))
