"""Linear recurrences and Mamba's scan, in the ways that people write them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from layers.support import assert_close, jit, normal
from rewrite.support import calls, changed, check, reasons, with_gradients

import portakern as pk
from portakern._rewrite.patterns import linear_scan, selective_scan

B, T, D, N = 2, 6, 12, 3
LINEAR, SELECTIVE = {"linear_scan": 1}, {"selective_scan": 1}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for pattern in (linear_scan, selective_scan):
        monkeypatch.setattr(pattern, "_FEW_VALUES", 0)


def join(p, q):
    return p[0] * q[0], q[0] * p[1] + q[1]


def associative(decay, x, axis=1, **options):
    return lax.associative_scan(join, (decay, x), axis=axis, **options)[1]


def looped(step, state, *arrays, **options):
    last, every = lax.scan(step, state, [x.swapaxes(0, 1) for x in arrays], **options)
    return every.swapaxes(0, 1), last


def twice(h):
    return h, h


def gates(tokens=T):
    return jax.nn.sigmoid(normal(B, tokens, D)), normal(B, tokens, D, seed=1), normal(B, D)


def with_a_first_state(a, x, h):
    running, every = lax.associative_scan(
        lambda p, q: (q[0] * p[0], q[1] + p[1] * q[0]), (a, x), 1, 1
    )
    return running * h[:, None] + every


def with_log_decays(a, x, h):
    def join(p, q):
        return p[0] + q[0], jnp.exp(q[0]) * p[1] + q[1]

    running, every = lax.associative_scan(join, (-a, x), axis=1)
    return every + jnp.exp(running) * h[:, None]


def min_gru_in_logs(a, x, h):
    running = jnp.pad(jnp.cumsum(jnp.log(a), 1), ((0, 0), (1, 0), (0, 0)))
    logs = jnp.concatenate([h[:, None], x], 1)
    return jnp.exp((running + lax.cumlogsumexp(logs - running, 1))[:, 1:])


def min_gru_with_logaddexp(a, x, h):
    running = jnp.cumsum(-a, 1)
    return jnp.exp(running + lax.associative_scan(jnp.logaddexp, x - running, axis=1))


def rg_lru(a, x, h):
    def step(h, token):
        h = token[0].astype("float32") * h + token[1].astype("float32")
        return h, h.astype(x.dtype)

    return looped(step, h, a, x, unroll=2)


def min_gru_cell(a, x, h):
    def step(h, token):
        gate, candidate = jnp.split(token[0] @ jnp.tile(a[0, :1].T * a[0, 0], 2) / D, 2, -1)
        new = h + jax.nn.sigmoid(gate) * (candidate - h)
        return new, jnp.tanh(new) * h

    return looped(step, h, x, reverse=True)


def padded(a, x, h):
    def step(h, token):
        a, x = token
        return twice(jnp.where(x[:, :1] > 0, (1 - a) * h + a * x, h))

    return looped(step, h, a, x)


def by_index(a, x, h, first=0):
    return lax.scan(lambda h, t: twice(a[:, t] * h + x[:, t]), h, jnp.arange(first, first + T))


RECURRENCES = {
    "vmapped": lambda a, x, h: jax.vmap(functools.partial(associative, axis=0))(a, x),
    "reversed": lambda a, x, h: associative(a, x, reverse=True),
    "time_last": lambda a, x, h: associative(a.mT, x.mT, 2),
    "one_decay_a_token": lambda a, x, h: associative(a[..., :1], x),
    "shared_decays": lambda a, x, h: jax.vmap(lambda x: associative(a[0], x, 0))(x),
    "vmapped_join": lambda a, x, h: lax.associative_scan(jax.vmap(join), (a[0], x[0]))[1],
    "by_index": by_index,
    "vmapped_loop": jax.vmap(lambda a, x, h: lax.scan(lambda h, x: twice(x + h * a[0]), h, x)),
    "resets": lambda a, x, h: rg_lru(a * ~(x[..., :1] > 1), x, h),
    **{
        function.__name__: function
        for function in (
            with_a_first_state, with_log_decays, min_gru_in_logs, min_gru_with_logaddexp, rg_lru,
            min_gru_cell,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("name", RECURRENCES)
def test_linear(name):
    check(RECURRENCES[name], *gates(), ops=LINEAR)


@pytest.mark.parametrize("tokens", [2, 3, 4, 5, 11, 16])
def test_any_length(tokens):
    check(lambda a, x, h: associative(a, x), *gates(tokens), ops=LINEAR, gradients=False)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_never_reads_its_first_decay(reverse):
    a, x, _ = gates()
    a = a.at[:, -1 if reverse else 0].set(np.nan)
    function = functools.partial(associative, reverse=reverse)
    assert np.isfinite(jit(pk.accelerate(function))(a, x)).all()
    check(function, a, x, ops=LINEAR, gradients=False)


def test_the_cpu_keeps_a_loop_that_gains_only_under_a_gradient():
    arguments, fast = gates(), pk.accelerate(padded)
    assert not calls(fast, *arguments)
    assert [choice.op for choice in pk.explain(fast, *arguments, platform="cuda")] == [*LINEAR]
    assert "linear_scan" in calls(with_gradients(fast), *arguments)
    for wrap in (lambda f: f, with_gradients):
        assert_close(*(jit(wrap(f))(*arguments) for f in (fast, padded)))


def test_bfloat16_with_a_wide_state():
    a, x, h = gates()
    check(rg_lru, a.astype("bfloat16"), x.astype("bfloat16"), h, ops=LINEAR, tolerance=2e-2)


def test_a_flax_cell():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, h, x):
            gate = nn.sigmoid(nn.Dense(D)(x))
            return twice((1 - gate) * h + gate * nn.Dense(D)(x))

    layer = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1)()
    _, x, h = gates()
    shapes = jax.eval_shape(layer.init, jax.random.key(0), h, x)
    check(layer.apply, jax.tree.map(lambda t: normal(*t.shape), shapes), h, x, ops=LINEAR)


def scanned(join):
    return lambda a, x, h: lax.associative_scan(join, (a, x), axis=1)[1]


def stepped(step):
    return lambda a, x, h: looped(lambda h, token: twice(step(h, *token)), h, a, x)


def with_a_large_state(a, x, h):
    def step(state, token):
        state = token[0][..., None] * state + token[1][:, None]
        return state, state.max(1)

    return looped(step, h[..., None] * h[:, None], a, x)


OTHERS = {
    "the_earlier_decay": scanned(lambda p, q: (p[0] * q[0], p[0] * p[1] + q[1])),
    "the_later_input": scanned(lambda p, q: (p[0] * q[0], q[0] * q[1] + p[1])),
    "added_decays": scanned(lambda p, q: (p[0] + q[0], q[0] * p[1] + q[1])),
    "a_difference": scanned(lambda p, q: (p[0] * q[0], q[0] * p[1] - q[1])),
    "a_stopped_gradient": scanned(lambda p, q: join(p, (lax.stop_gradient(q[0]), q[1]))),
    "not_linear": stepped(lambda h, a, x: jnp.tanh(a * h + x)),
    "gated_by_the_state": stepped(lambda h, a, x: h * h * a + x),
    "over_the_state": stepped(lambda h, a, x: a / h + x),
    "mixed_channels": stepped(lambda h, a, x: a * h.T.reshape(B, D) + x),
    "cleared_by_a_select": stepped(lambda h, a, x: a * jnp.where(x > 0, h, 0) + x),
    "a_running_sum": stepped(lambda h, a, x: h + x),
    "a_large_state": with_a_large_state,
    "other_indices": functools.partial(by_index, first=-1),
    "complex": lambda a, x, h: associative(a * 1j, x + 0j),
    "one_number_for_a_decay": stepped(lambda h, a, x: 0.9 * h + x),
    "a_narrow_state": lambda a, x, h: by_index(a[..., 0], x[..., 0], h[:, 0]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_recurrences_are_left(name):
    assert not changed(OTHERS[name], *gates())


def mamba_arguments(tokens=T, channels=D, size=N):
    x, step = normal(2, B, tokens, channels)
    b, c = normal(2, B, tokens, size)
    return x, step, -np.exp(normal(channels, size)), b, c, normal(B, channels, size)


def discretised(x, step, a, b):
    step = jax.nn.softplus(step)
    return jnp.exp(jnp.einsum("btd,dn->btdn", step, a)), jnp.einsum("btd,btn,btd->btdn", step, b, x)


def mamba(x, step, a, b, c, h, **options):
    states = associative(*discretised(jax.nn.silu(x), step, a, b), **options)
    return jnp.einsum("btdn,btn->btd", states, c) + x


@functools.partial(jax.vmap, in_axes=(0, 0, None, 0, 0, 0))
def for_one_sequence(x, step, a, b, c, h):
    step = jnp.exp(step)
    decay = jnp.exp(jnp.einsum("ld,dn->lnd", step, a))
    states = associative(decay, jnp.einsum("ld,ln,ld->lnd", step, b, x), 0)
    return jax.vmap(jnp.matmul)(c, states)


def with_broadcasts(x, step, a, b, c, h):
    step = step[..., None] ** 2
    running, states = lax.associative_scan(
        join, (jnp.exp(a * step), step * b[:, :, None] * x[..., None]), axis=1
    )
    states += running * h[:, None]
    return 2 * (states * c[:, :, None]).sum(-1), states[:, -1]


def discretised_ahead(x, step, a, b, c, h):
    def advance(h, token):
        h = token[0] * h + token[1]
        return h, jnp.einsum("bdn,bn->bd", h, token[2])

    return looped(advance, h, *discretised(x, step, a, b), c)


@functools.partial(jax.vmap, in_axes=(0, 0, None, 0, 0, 0))
def discretised_in_the_loop(x, step, a, b, c, h):
    def advance(h, token):
        x, step, b, c = token
        step = jax.nn.softplus(step)
        h = jnp.exp(step[:, None] * a) * h + jnp.outer(step * x, b)
        return h, h @ c + x * a[:, 0]

    return lax.scan(advance, jnp.zeros_like(h), (x, step, b, c))


def indexed(x, step, a, b, c, h):
    decay, inputs = discretised(x, step, a, b)

    def advance(h, t):
        h = decay[:, t] * h + inputs[:, t]
        return h, (h @ c[:, t, :, None])[..., 0]

    return lax.scan(advance, h, jnp.arange(T), reverse=True)[1]


def negated_in_a_checkpoint(x, step, a, b, c, h):
    @jax.checkpoint
    def advance(h, token):
        x, step, b, c = token
        h = jnp.exp(-step[..., None] * jnp.exp(a)) * h + (step * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    return looped(advance, h, x, -jax.nn.log_sigmoid(step), b, c)


def read_after_the_loop(x, step, a, b, c, h):
    states, last = looped(lambda h, t: twice(t[0] * h + t[1]), h, *discretised(x, step, a, b))
    return last, jnp.einsum("btdn,btn->btd", states, c)


def mamba_2(x, step, a, b, c, h):
    """Two groups of three heads of two channels, with one decay a head."""
    x, step = x.reshape(B, T, 2, 3, 2), jax.nn.softplus(step[..., :6]).reshape(B, T, 2, 3)
    b, c = jnp.stack([b, c], 2), jnp.stack([c, -b], 2)
    decay = jnp.exp(step * a[:2])[..., None, None]
    inputs = jnp.einsum("btghp,btgn->btghpn", x * step[..., None], b)
    return jnp.einsum("btghpn,btgn->btghp", associative(decay, inputs), c)


MAMBAS = {
    "reversed": functools.partial(mamba, reverse=True),
    "checkpointed": jax.checkpoint(mamba),
    **{
        function.__name__: function
        for function in (
            mamba, with_broadcasts, discretised_ahead, discretised_in_the_loop, indexed,
            read_after_the_loop, for_one_sequence, mamba_2, negated_in_a_checkpoint,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("name", MAMBAS)
def test_selective(name):
    check(MAMBAS[name], *mamba_arguments(), ops=SELECTIVE)


def test_states_that_are_needed_are_stored():
    def both(x, step, a, b, c, h):
        states = associative(*discretised(x, step, a, b))
        return (states * c[:, :, None]).sum(-1), states[:, 2]

    check(both, *mamba_arguments(), ops=LINEAR)
    assert "every state is also used by `slice`" in reasons(both, *mamba_arguments())


def test_another_discretisation_is_a_linear_scan():
    def unscaled(x, step, a, b, c, h):
        states = associative(jnp.exp(step[..., None] ** 2 * a), x[..., None] * b[:, :, None])
        return (states * c[:, :, None]).sum(-1)

    check(unscaled, *mamba_arguments(), ops=LINEAR)


@pytest.mark.parametrize("function", [mamba, discretised_ahead])
def test_mambas_gradient_holds_no_state_for_each_token(function):
    arguments = mamba_arguments(256, 64, 32)
    step = jit(with_gradients(pk.accelerate(function))).lower(*arguments).compile()
    assert step.memory_analysis().temp_size_in_bytes < B * 256 * 64 * 32 * 4 / 2


def test_on_a_mesh():
    mesh = jax.make_mesh((2, 2), ("batch", "model"), (AxisType.Explicit,) * 2)
    rows, state = P("batch", None, "model"), P("batch", "model")
    mamba_specs = rows, rows, P("model"), P("batch"), P("batch"), state
    for function, arguments, specs, ops in (
        (discretised_ahead, mamba_arguments(), mamba_specs, SELECTIVE),
        (rg_lru, gates(), (rows, rows, state), LINEAR),
    ):
        wanted = jit(with_gradients(function))(*arguments)
        with jax.set_mesh(mesh):
            placed = list(map(jax.device_put, arguments, specs))
            assert calls(pk.accelerate(function), *placed) == ops, reasons(function, *placed)
            assert_close(jit(with_gradients(pk.accelerate(function)))(*placed), wanted)
