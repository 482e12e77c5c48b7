"""What attention's pattern makes of masks, caches and dtypes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.support import assert_close, jit, normal
from rewrite.support import arguments_of, changed, check, reasons, repairs, with_gradients

import portakern as pk

ONE = {"dot_product_attention": 1}
Q, K, V = normal(2, 5, 4, 8), normal(2, 6, 2, 8), normal(2, 6, 2, 8, seed=1)
PADDING = np.arange(6) >= np.array([2, 6])[:, None, None, None]
ROWS, COLUMNS = np.indices((5, 6), sparse=True)
LOWEST = np.finfo(np.float32).min
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def attend(change, softmax=jax.nn.softmax):
    def function(q, k, v, *more):
        k, v = jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2)
        logits = change(jnp.einsum("btnh,bsnh->bnts", q, k) / 3, *more)
        return jnp.einsum("bnts,bsnh->btnh", softmax(logits), v)

    return function


def tril(offset=0):
    return jnp.tril(jnp.ones((5, 6), bool), offset)


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (lambda x: jnp.where(tril(), x, -1e9), {"is_causal": True}),
        (lambda x: jnp.where(COLUMNS > ROWS, -jnp.inf, x), {"is_causal": True}),
        (lambda x: x + (1.0 - tril()) * LOWEST, {"is_causal": True}),
        (lambda x: jnp.where(tril(1), x, -1e4), {"is_causal": True, "query_offset": True}),
        (
            lambda x: jnp.where(tril() & ~tril(-2), x, LOWEST),
            {"is_causal": True, "local_window_size": (1, 0)},
        ),
        (lambda x: jnp.where(abs(ROWS - COLUMNS) < 3, x, -1e9), {"local_window_size": (2, 2)}),
        (lambda x: jnp.where(tril() | (COLUMNS < 3), x, -1e9), {"mask": True}),
        (lambda x: jnp.where(tril(), x + 0.1 * COLUMNS, -1e9), {"is_causal": True, "bias": True}),
        (lambda x: x + jnp.where(tril(), 0, -9.0), {"bias": True}),
        (lambda x: 5 * jnp.tanh(x / 5), {"logits_soft_cap": 5}),
    ],
)
def test_a_mask_of_constants_costs_nothing(change, wanted):
    given = arguments_of(attend(change), Q, K, V)
    assert given.pop("key").shape == K.shape
    names = ("is_causal", "query_offset", "local_window_size", "mask", "bias", "logits_soft_cap")
    options = {name: hasattr(given[name], "shape") or given[name] for name in names}
    assert {name: value for name, value in options.items() if value} == wanted
    check(attend(change), Q, K, V, ops=ONE, gradients=False)


def test_the_causal_part_of_a_mask_is_split_from_its_padding():
    function = attend(lambda x, seen: jnp.where(seen * tril().astype(float) > 0, x, -1e9))
    given = arguments_of(
        attend(lambda x, seen: jnp.where(seen & tril(), x, -1e9)), Q, K, V, PADDING
    )
    assert (given["is_causal"], given["mask"].shape) == (True, PADDING.shape)
    check(function, Q, K, V, PADDING, ops=ONE)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, seen, bias: jnp.where(seen, x, -1e9),
        lambda x, seen, bias: jnp.where(tril(), x, LOWEST) + (1.0 - seen) * LOWEST,
        thorough(lambda x, seen, bias: jnp.where(tril(-1), x, -1e9)),
        thorough(lambda x, seen, bias: x + jnp.where(seen, 0, -1e9)),
        thorough(lambda x, seen, bias: jnp.where(seen, x + bias, -1e30)),
        thorough(lambda x, seen, bias: jnp.where(seen, jnp.where(tril(), x, -1e9), -1e30)),
        thorough(lambda x, seen, bias: x + jnp.where(ROWS > 1, 0, -1e30)),
    ],
)
def test_a_row_that_is_hidden_wholly_is_as_the_code_has_it(change):
    check(attend(change), Q, K, V, PADDING, normal(4, 5, 6), ops=ONE)


def test_a_mild_fill_lets_a_later_bias_weigh_a_hidden_row():
    function = attend(lambda x, seen, bias: jnp.where(seen, x, -1024.0) + bias)
    check(function, Q, K, V, PADDING, normal(4, 5, 6), ops=ONE)


@pytest.mark.parametrize(
    "change", [lambda x, m: jnp.where(m, x, -jnp.inf), lambda x, m: x + jnp.where(m, 0, -jnp.inf)]
)
def test_a_row_of_minus_infinity_is_nan(change):
    result = jit(pk.accelerate(attend(change)))(Q, K, V, PADDING)
    assert np.isnan(result[1]).all()
    assert_close(result, jit(attend(change))(Q, K, V, PADDING))


def test_a_softmax_with_where_gives_zeros():
    def function(q, k, v, seen):
        return attend(lambda x: x, functools.partial(jax.nn.softmax, where=seen))(q, k, v)

    check(function, Q, K, V, PADDING, ops=ONE, gradients=False)


ZEROINGS = {"select": lambda p, seen: jnp.where(seen, p, 0), "product": lambda p, seen: p * seen}
# The second head's keys are as low as the hidden ones, which then take a share of the weight.
LOW_BIAS = np.float32([0, -1024, 0, 0])[:, None, None] + 0.125 * COLUMNS.astype(np.float32)


def zeroed(zero, fill):
    def function(q, k, v, seen, bias):
        def change(logits):
            return jnp.where(seen, logits + bias, fill)

        return attend(change, lambda x: zero(jax.nn.softmax(x), seen))(q, k, v)

    return function


@pytest.mark.parametrize("zeroing", ZEROINGS)
def test_masked_weights_of_biased_logits(zeroing):
    function = zeroed(ZEROINGS[zeroing], -1024.0)
    check(function, Q, K, V, PADDING, LOW_BIAS, ops=ONE, tolerance=2e-4)  # of sums near 1,024


def test_masked_weights_copy_no_key_if_the_bias_is_known_to_be_small():
    function = functools.partial(zeroed(ZEROINGS["select"], -1e9), bias=0.1 * COLUMNS)
    assert arguments_of(function, Q, K, V, PADDING)["key"].shape == K.shape
    check(function, Q, K, V, PADDING, ops=ONE)


@pytest.mark.parametrize(("zeroing", "wanted"), [("select", 0), ("product", np.nan)])
def test_masked_weights_of_a_row_of_minus_infinity(zeroing, wanted):
    function = zeroed(ZEROINGS[zeroing], -jnp.inf)
    assert changed(function, Q, K, V, PADDING, LOW_BIAS) == ONE
    for form in (function, pk.accelerate(function)):
        np.testing.assert_array_equal(jit(form)(Q, K, V, PADDING, LOW_BIAS)[1], wanted)


def test_weights_may_be_multiplied_by_another_mask_but_not_by_learned_floats():
    def function(q, k, v, seen, factor):
        def softmax(logits):
            return jax.nn.softmax(logits) * factor

        return attend(lambda x: jnp.where(seen, x, -1e9), softmax)(q, k, v)

    check(function, Q, K, V, PADDING, COLUMNS <= ROWS, ops=ONE)
    assert "may need a gradient" in reasons(function, Q, K, V, PADDING, normal(5, 6))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, seen, bias: jnp.where(tril(), x, -1024.0),
        lambda x, seen, bias: jnp.where(seen & tril(), x, -1024.0),
        lambda x, seen, bias: x + jnp.where(tril(), 0, -1024.0),
        thorough(lambda x, seen, bias: jnp.where(seen, x, -1024.0)),
        thorough(lambda x, seen, bias: x + (1.0 - tril()) * -1024.0),
        thorough(lambda x, seen, bias: x + (bias + jnp.where(seen & tril(), 0, -1024.0))),
        thorough(lambda x, seen, bias: jnp.where(tril(), x, -1024.0) + 4 * bias),
        thorough(lambda x, seen, bias: jnp.where(seen, x + bias, -1024.0) * 2),
    ],
)
def test_a_finite_fill_has_weight_where_the_logits_are_as_low(change):
    # For two of the heads, the first four keys' logits are near the fill.
    query, key = Q.copy(), K.copy()
    query[..., 0], key[..., 0] = [0, -48, 0, -48], 64 * (np.arange(6) < 4)[:, None]
    arguments = query, key, V, PADDING, normal(4, 5, 6)
    check(attend(change), *arguments, ops=ONE, tolerance=2e-4)  # of sums near 1,024


def test_under_vmap_the_repair_is_still_a_branch():
    function = attend(lambda x: jnp.where(tril(), x, -1024.0))
    ours, theirs = (jax.vmap(f, (0, None, None)) for f in (pk.accelerate(function), function))
    queries = np.stack([Q, Q - 2**9 * np.eye(8, dtype=np.float32)[0]])
    keys = np.concatenate([np.full_like(K[..., :1], 6), K[..., 1:]], -1)  # logits near the fill
    assert " cond[" in str(jax.make_jaxpr(ours)(queries, keys, V))
    assert_close(
        *jit(lambda *a: [with_gradients(f)(*a) for f in (ours, theirs)])(queries, keys, V), 2e-4
    )


@pytest.mark.parametrize(
    ("fill", "count"), [(-1e9, 1), (-jnp.inf, 0), (LOWEST, 0), (0.7 * LOWEST, 0)]
)
def test_only_a_fill_that_a_product_can_reach_is_checked(fill, count):
    function = attend(lambda x, seen: jnp.where(seen & tril(), x, fill))
    assert repairs(pk.accelerate(function), Q, K, V, PADDING) == count


def test_many_sequences_of_very_few_tokens_are_left_to_xla():
    function, shorter, longer = attend(lambda x: x), normal(32, 7, 4, 8), normal(32, 8, 4, 8)
    assert "XLA is faster" in reasons(function, shorter, shorter[:, :, :2], shorter[:, :, 2:])
    assert changed(function, shorter, shorter[:, :, :2], shorter[:, :, 2:]) == {}
    assert changed(function, longer, longer[:, :, :2], longer[:, :, 2:]) == ONE


@pytest.mark.parametrize("dtype", ["float16"])
def test_an_additive_mask_rounds_as_in_the_codes_dtype(dtype):
    function = attend(lambda x, seen: x + (1 - seen.astype(dtype)) * -3e4)
    arrays = [x.astype(dtype) for x in (Q, K, V)]
    assert arguments_of(function, *arrays, PADDING)["score_mod"] is None
    check(function, *arrays, PADDING, ops=ONE, tolerance=2e-2, gradients=False)


def test_a_scaling_is_not_moved_onto_narrow_queries():
    function = attend(lambda x, by: x * by)
    arrays = [x.astype(np.float16) for x in (Q * 3e3, K * 1e-4, V, np.asarray(20))]
    check(function, *arrays, ops=ONE, tolerance=2e-2, gradients=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, gain: jnp.where(tril(), jnp.clip(x, -0.5, 1.0) * gain, -1e9),
        lambda x, gain: jnp.tanh(jnp.where(tril(), x * jax.nn.sigmoid(x) + gain, -1e9)),
        lambda x, gain: jax.nn.relu(x) ** 2 - jax.nn.softplus(gain * jax.lax.stop_gradient(x)),
        thorough(lambda x, gain: jnp.where(x > gain, x, -3.0)),
        thorough(lambda x, gain: jnp.maximum(x + jnp.where(tril(), gain, LOWEST), LOWEST)),
    ],
)
def test_any_elementwise_code_is_a_score_mod(change):
    assert arguments_of(attend(change), Q, K, V, normal(4, 1, 6))["score_mod"] is not None
    check(attend(change), Q, K, V, normal(4, 1, 6), ops=ONE)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32"])
def test_integers_wrap_as_in_the_code(dtype):
    def change(logits, first, second):
        behind = jnp.arange(5, dtype=dtype)[:, None] - jnp.arange(6, dtype=dtype)
        return jnp.where((first * second != 0) & (50 * behind < 120), logits, -1e9)

    numbers = np.array([[16, -16, 3, 0, 1, 128], [16, 1, -1, 2, 1, 2]]).astype(dtype)
    check(attend(change), Q, K, V, *numbers, ops=ONE, gradients=False)


def test_alibi_documents_and_dropout_take_memory_linear_in_the_length():
    def loss(q, slopes, documents, key):
        ahead = jnp.arange(2048) - jnp.arange(2048)[:, None]
        logits = jnp.einsum("tnh,snh->nts", q, q) + slopes[:, None, None] * ahead
        seen = (ahead <= 0) & (documents == documents[:, None])
        weights = jax.nn.softmax(jnp.where(seen, logits, -1e9))
        weights *= jax.random.bernoulli(key, 0.9, weights.shape) / 0.9
        return jnp.einsum("nts,snh->tnh", weights, q).sum()

    arguments = normal(2048, 2, 8), normal(2), np.arange(2048) // 500, jax.random.key(0)
    program = jax.make_jaxpr(jax.grad(pk.accelerate(loss), (0, 1)))(*arguments)
    assert "2048,2048" not in str(program)
    reason = pk.accelerate(loss).report(*arguments).changed[0].reason
    assert reason.endswith("causal, mask, score_mod, dropout")


def test_a_band_is_found_in_a_slice_of_a_long_mask():
    def change(logits):
        whole = jnp.tril(jnp.ones((4096, 4096)))[None, None]
        return logits + jnp.where(whole[:, :, 1:6, :6] > 0, 0, LOWEST)

    given = arguments_of(attend(change), Q, K, V)
    assert (given["is_causal"], given["bias"], given["mask"]) == (True, None, None)
    check(attend(change), Q, K, V, ops=ONE, gradients=False)


@pytest.mark.parametrize("fill", [-1e30, -2.0])
def test_the_fill_may_be_an_argument(fill):
    function = attend(lambda x, seen, fill: 2 * jnp.where(seen, x, fill))
    check(function, Q, K, V, PADDING, jnp.float32(fill), ops=ONE)


@pytest.mark.parametrize(
    "scale", [lambda x, by: jnp.einsum("bnts,n->bnts", x, by), lambda x, by: x / by[:, None, None]]
)
def test_each_head_may_scale_its_logits_and_its_weights(scale):
    def function(q, k, v, by):
        return attend(lambda x: scale(x, by), lambda x: scale(jax.nn.softmax(x), by))(q, k, v)

    check(function, Q, K, V, np.float32([1, 0.5, -2, 3]), ops=ONE)


def test_a_constant_gain_may_have_the_shape_of_the_weights():
    def softmax(logits):
        return jax.nn.softmax(logits) * jnp.full(logits.shape, 2).astype(logits.dtype)

    check(attend(lambda x: x, softmax), Q, K, V, ops=ONE)


def test_weights_that_are_scaled_by_their_own_sum_are_left():
    def softmax(logits):
        weights = jax.nn.softmax(logits)
        return weights / (weights * weights).sum(-1, keepdims=True)

    assert "also feed another" in reasons(attend(lambda x: x, softmax), Q, K, V)


def joined(logits, sinks):
    column = jnp.broadcast_to(sinks[:, None, None], (*logits.shape[:3], 1))
    return jax.nn.softmax(jnp.concatenate([logits, column], -1))[..., :-1]


def added(logits, sinks):
    peak = jnp.maximum(logits.max(-1, keepdims=True), sinks[:, None, None])
    powers = jnp.exp(logits - peak)
    return powers / (powers.sum(-1, keepdims=True) + jnp.exp(sinks[:, None, None] - peak))


@pytest.mark.parametrize("softmax", [joined, added])
def test_sinks(softmax):
    def function(q, k, v, seen, sinks):
        hide = functools.partial(jnp.where, seen)
        return attend(lambda x: hide(x, -1e9), lambda x: softmax(x, sinks))(q, k, v)

    check(function, Q, K, V, PADDING, normal(4), ops=ONE)


def test_the_sum_may_divide_after_the_second_product():
    def function(q, k, v, temperature):
        logits = q @ k.T / temperature
        powers = jnp.exp(logits - logits.max(-1, keepdims=True))
        return powers @ v / powers.sum(-1, keepdims=True)

    check(function, Q[0, :, 0], K[0, :, 0], V[0, :, 0], np.float32(3), ops=ONE)


def test_a_cache_with_its_heads_first_is_not_moved():
    def step(q, cache, new, position):
        cache = jax.lax.dynamic_update_slice_in_dim(cache, new, position, 2)
        logits = q @ jnp.repeat(cache, 2, 1).mT
        weights = jax.nn.softmax(jnp.where(jnp.arange(6) <= position, logits, -1e30))
        return weights @ jnp.repeat(cache, 2, 1), cache

    arguments = normal(2, 4, 1, 8), normal(2, 2, 6, 8), normal(2, 2, 1, 8), np.int32(3)
    check(step, *arguments, ops=ONE)
    assert arguments_of(step, *arguments)["key"].shape == (4, 6, 1, 8)


def test_dtypes_and_precision_are_kept():
    function = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    q, k, v = (x.astype(jnp.bfloat16) for x in (Q, K, V))
    assert arguments_of(function, q, k, v)["query"].dtype == jnp.bfloat16
    check(function, q, k, v, ops=ONE, tolerance=2e-2)

    def widened(*arrays):
        with jax.default_matmul_precision("highest"):
            return function(*(x.astype(jnp.float32) for x in arrays))

    given = arguments_of(widened, q, k, v)
    assert (given["query"].dtype, given["precision"]) == (jnp.float32, "highest")


def test_a_router_is_not_attention():
    def mix(x, router, experts):
        return jnp.einsum("te,ted->td", jax.nn.softmax(jnp.tanh(x) @ router), jnp.tanh(experts))

    arguments = normal(4, 8), normal(8, 3), normal(4, 3, 8)
    check(mix, *arguments, ops={"matmul": 1}, gradients=False)
    assert not reasons(mix, *arguments)
