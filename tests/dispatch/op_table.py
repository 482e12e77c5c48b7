"""The ops that meet every transformation, one row each, with the same function in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import portakern as pk
from portakern._ops.argsort import argsort
from portakern._ops.conv import conv
from portakern._ops.group_norm import batch_norm
from portakern._ops.mlp import DENSE, mlp
from portakern._ops.pool import pool
from portakern._trials.case import Draw
from portakern._trials.weights import Quantized

BATCH = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """`batch`, `model` and `inner` give each argument's dimension of that kind, or None.

    Attributes:
      makers: one function an argument, of a NumPy generator.
      model: the heads or the columns.
      inner: a dimension that the op sums over.
      native: how many native calls the value and its gradients take at least; 0 if it has none.
      gathers: the kinds of dimension that the op is documented to gather.
      xla_gathers, native_gathers: those that one kernel adds under automatic sharding.
    """

    name: str
    op: Callable
    plain: Callable
    makers: tuple
    batch: tuple
    model: tuple
    inner: tuple
    native: int = 0
    gathers: tuple = ("inner",)
    xla_gathers: tuple = ()
    native_gathers: tuple = ()

    @functools.cache  # noqa: B019
    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        return tuple(make(rng) for make in self.makers)


def floats(*shape, scale=1.0):
    return lambda rng: (scale * rng.normal(size=shape)).astype(np.float32)


def integers(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape).astype(np.int32)


def weight(*shape):
    return floats(*shape, scale=shape[-2] ** -0.5)


def quantized(kind, *shape):
    return lambda rng: kind.maker(*shape)(Draw(rng, None, {}))


def dense(w):
    return w.dequantize() if isinstance(w, pk.QuantizedArray) else w


def attention(query, key, value, bias, lengths, **options):
    return pk.dot_product_attention(
        query, key, value, bias, is_causal=True, key_value_seq_lengths=lengths, **options
    )


def plain_attention(query, key, value, bias, lengths):
    return jax.nn.dot_product_attention(
        query, key, value, bias, is_causal=True, key_value_seq_lengths=lengths
    )


def attention_with_mods(query, key, value, table, lengths, **options):
    def score_mod(score, b, h, q, k):
        return jnp.tanh(score) + table[h, k - q + 4] * table[h, q * k % 9]

    def mask_mod(b, h, q, k):
        return (k < lengths[b]) & (k != q + 1)

    mods = {"score_mod": score_mod, "mask_mod": mask_mod}
    table, lengths = jnp.asarray(table), jnp.asarray(lengths)
    if jax.__version_info__ < (0, 11) and any(jax.typeof(lengths).sharding.spec):
        lengths = jax.reshard(lengths, jax.P())  # as the manual says to
    return pk.dot_product_attention(query, key, value, **mods, **options)


def plain_attention_with_mods(query, key, value, table, lengths):
    key, value, (q, k) = jnp.repeat(key, 2, 2), jnp.repeat(value, 2, 2), np.indices((5, 5))
    scores = jnp.tanh(jnp.einsum("btnh,bsnh->bnts", query, key) / 8**0.5)
    scores += (table[:, k - q + 4] * table[:, q * k % 9])[None]
    seen = (k[None, None] < lengths[:, None, None, None]) & (k != q + 1)[None, None]
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores, where=seen), value)


def plain_matmul(x, w):
    return x @ dense(w)


def plain_gated_mlp(x, gate, up, down):
    return (jax.nn.silu(x @ dense(gate)) * (x @ dense(up))) @ dense(down)


def plain_ragged_dot(lhs, rhs, sizes):
    group = (jnp.arange(lhs.shape[0])[:, None] >= jnp.cumsum(sizes)).sum(1)
    return jnp.einsum("me,mk,ekn->mn", jax.nn.one_hot(group, sizes.size), lhs, dense(rhs))


def plain_losses(x, w, labels):
    return -(jax.nn.log_softmax(x @ w) * jax.nn.one_hot(labels, w.shape[1])).sum(-1)


def plain_rms_norm(x, scale):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def plain_layer_norm(x, scale, bias):
    return plain_rms_norm(x - x.mean(-1, keepdims=True), scale) + bias


def group_norm(x, scale, bias, **options):
    return pk.group_norm(x, 2, scale, bias, **options)


def plain_group_norm(x, scale, bias):
    groups = x.reshape(*x.shape[:2], 2, -1)
    unit = jax.nn.standardize(groups, (1, 3), epsilon=1e-6)
    return unit.reshape(x.shape) * scale + bias


def batch_norm_and_statistics(x, scale, bias, **options):
    y, (mean, variance) = batch_norm(x, scale, bias, **options)
    return y + mean * variance


def plain_batch_norm(x, scale, bias):
    unit = jax.nn.standardize(x, (0, 1), epsilon=1e-6)
    return unit * scale + bias + x.mean((0, 1)) * x.var((0, 1))


def plain_rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10_000.0 ** (-np.arange(half, dtype=np.float32) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def plain_hadamard(x):
    matrix = functools.reduce(np.kron, [np.float32([[1, 1], [1, -1]])] * 4) / 4
    return x @ np.kron(np.eye(x.shape[-1] // 16, dtype=np.float32), matrix)


def delta_rule(rule, query, key, value, gate, state, **options):
    """Both results as one array."""
    out, state = rule(query, key, value, -gate * gate, jax.nn.sigmoid(gate), state=state, **options)
    return out + state.mean(2)[:, None]


def plain_delta_rule(query, key, value, log_decay, beta, state):
    def step(state, token):
        query, key, value, log_decay, beta = token
        query, key = (jnp.repeat(x, 2, 1)[..., None] for x in (query, key))
        state = state * jnp.exp(log_decay)[..., None, None]
        state += key * (beta[..., None] * (value - (key * state).sum(2)))[:, :, None]
        return state, (query * state).sum(2) * query.shape[2] ** -0.5

    tokens = [x.swapaxes(0, 1) for x in (query, key, value, log_decay, beta)]
    state, out = jax.lax.scan(step, state, tokens)
    return out.swapaxes(0, 1), state


def linear_scan(scan, gate, x, state, **options):
    """Both results as one array."""
    every, last = scan(jax.nn.sigmoid(gate), x, state=state, **options)
    return every + last[:, None]


def plain_linear_scan(decay, x, state):
    every = []
    for t in range(x.shape[1]):
        every.append(state := decay[:, t] * state + x[:, t])
    return jnp.stack(every, 1), state


def selective_scan(scan, x, step, a, b, c, state, **options):
    y, last = scan(x, step * step, -a * a, b, c, state=state, **options)
    return y + last.mean(2)[:, None]


def plain_selective_scan(x, step, a, b, c, state):
    inputs = (step * x)[..., None] * b[:, :, None]
    every, last = plain_linear_scan(jnp.exp(step[..., None] * a[None, None]), inputs, state)
    return (every * c[:, :, None]).sum(-1), last


def plain_causal_conv(x, w):
    padded = jnp.pad(x, ((0, 0), (len(w) - 1, 0), (0, 0)))
    return sum(padded[:, i : i + x.shape[1]] * w[i] for i in range(len(w)))


def keys_of(x):
    return (4 * x).astype(jnp.int32)


def ranked(x, **options):
    """Floats in and out, so that there is a gradient."""
    return x * argsort(keys_of(x), **options)


def max_pool(x, **options):
    pairs = (*[1] * (x.ndim - 2), 2, 1)
    geometry = {"window": pairs, "strides": pairs, "padding": ((0, 0),) * x.ndim}
    return pool(x, reduction="max", **geometry, **options)


N = None
X, KEYS = floats(BATCH, 3, 32), floats(BATCH, 5, 2, 8)
LOSS_ARGUMENTS = X, weight(32, 12), integers(0, 12, BATCH, 3)

# fmt: off
ROWS = [
    Row("attention", attention, plain_attention,
        (floats(BATCH, 5, 4, 8), KEYS, KEYS, floats(1, 4, 5, 5), integers(2, 6, BATCH)),
        (0, 0, 0, N, 0), (2, 2, 2, 1, N), (3, 3, N, N, N), native=2),
    Row("attention_with_mods", attention_with_mods, plain_attention_with_mods,
        (floats(BATCH, 5, 4, 8), KEYS, KEYS, floats(4, 9), integers(2, 6, BATCH)),
        (0, 0, 0, N, 0), (2, 2, 2, N, N), (3, 3, N, N, N), native=2,
        gathers=("inner", "batch", "model")),  # `lengths`, since it is captured
    Row("matmul", pk.matmul, plain_matmul, (X, weight(32, 6)),
        (0, N), (N, 1), (2, 0), native=1, gathers=()),
    Row("matmul_int4", pk.matmul, plain_matmul,
        (floats(BATCH, 3, 64), quantized(Quantized("int4", shift="zero_points"), 64, 32)),
        (0, N), (N, 1), (2, 0), native=2, gathers=(), xla_gathers=("inner",)),
    Row("gated_mlp", pk.gated_mlp, plain_gated_mlp,
        (X, weight(32, 32), quantized(Quantized("int8"), 32, 32), weight(32, 6)),
        (0, N, N, N), (N, N, N, 1), (N, 1, 1, 0), native=2, gathers=()),
    Row("ragged_dot", pk.ragged_dot, plain_ragged_dot,
        (floats(8, 8), weight(3, 8, 6), integers(0, 4, 3)),
        (0, N, N), (N, 2, N), (1, 1, N), native=3, gathers=()),
    Row("mean_loss", pk.linear_cross_entropy, lambda *args: plain_losses(*args).mean(),
        LOSS_ARGUMENTS, (0, N, 0), (N, 1, N), (2, 0, N), native=1, native_gathers=("model",)),
    Row("token_losses", functools.partial(pk.linear_cross_entropy, reduction="none"), plain_losses,
        LOSS_ARGUMENTS, (0, N, 0), (N, 1, N), (2, 0, N), native=2, native_gathers=("model",)),
    Row("rms_norm", pk.rms_norm, plain_rms_norm, (X, floats(32)),
        (0, N), (N, N), (2, 0), native=2),
    Row("layer_norm", pk.layer_norm, plain_layer_norm, (X, floats(32), floats(32)),
        (0, N, N), (N, N, N), (2, 0, 0), native=2),
    Row("group_norm", group_norm, plain_group_norm, (X, floats(32), floats(32)),
        (0, N, N), (N, N, N), (2, 0, 0), native=2),
    Row("batch_norm", batch_norm_and_statistics, plain_batch_norm, (X, floats(32), floats(32)),
        (N, N, N), (2, 0, 0), (0, N, N), native=2),
    Row("hadamard", functools.partial(pk.hadamard, block_size=16), plain_hadamard, (X,),
        (0,), (N,), (2,), gathers=()),
    Row("gated_delta_rule", functools.partial(delta_rule, pk.gated_delta_rule),
        functools.partial(delta_rule, plain_delta_rule),
        (floats(BATCH, 2, 2, 8), floats(BATCH, 2, 2, 8, scale=0.3), floats(BATCH, 2, 4, 3),
         floats(BATCH, 2, 4), floats(BATCH, 4, 8, 3)),
        (0, 0, 0, 0, 0), (2, 2, 2, 2, 1), (3, 3, N, N, N), native=2),
    Row("linear_scan", functools.partial(linear_scan, pk.linear_scan),
        functools.partial(linear_scan, plain_linear_scan),
        (floats(BATCH, 4, 12), floats(BATCH, 4, 12), floats(BATCH, 12)),
        (0, 0, 0), (2, 2, 1), (1, 1, N), native=2),
    Row("selective_scan", functools.partial(selective_scan, pk.selective_scan),
        functools.partial(selective_scan, plain_selective_scan),
        (floats(BATCH, 2, 6), floats(BATCH, 2, 6, scale=0.5), floats(6, 4), floats(BATCH, 2, 4),
         floats(BATCH, 2, 4), floats(BATCH, 6, 4)),
        (0, 0, N, 0, 0, 0), (2, 2, 0, N, N, 1), (N, N, 1, 2, 2, 2), native=2),
    Row("argsort", ranked, lambda x: x * jnp.argsort(keys_of(x)), (X,), (0,), (N,), (2,), native=1),
    Row("depthwise_conv", functools.partial(pk.depthwise_conv, padding="CAUSAL"), plain_causal_conv,
        (floats(BATCH, 6, 8), floats(3, 8)), (0, N), (2, 1), (1, N), native=3),
    Row("dense_conv", functools.partial(conv, strides=(1,), padding=((0, 0),), dilation=(1,)),
        lambda x, w: x[:, :-1] @ w[0] + x[:, 1:] @ w[1],
        (floats(BATCH, 6, 12), weight(2, 12, 6)), (0, N), (N, 2), (2, 1), native=3, gathers=()),
    Row("dense_layer", functools.partial(DENSE, activation="silu", transposed=True),
        lambda x, w, bias: jax.nn.silu(x @ w.T + bias[None, None]),
        (X, weight(16, 32), floats(16)), (0, N, N), (N, 0, 0), (N, N, N), native=3, gathers=()),
    Row("ungated_mlp", mlp, lambda x, up, bias, down: jax.nn.gelu(x @ up + bias[None, None]) @ down,
        (X, weight(32, 16), floats(16), weight(16, 6)),
        (0, N, N, N), (N, N, N, N), (N, 1, 0, 0), native=5, gathers=()),
    Row("pool", max_pool, lambda x: jnp.maximum(x[..., ::2, :], x[..., 1::2, :]),
        (floats(BATCH, 6, 8),), (0,), (2,), (1,), native=2),
    Row("rope", pk.rope, plain_rope, (KEYS, integers(0, 9, BATCH, 5)),
        (0, 0), (2, N), (3, N)),
]
# fmt: on
