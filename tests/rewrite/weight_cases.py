"""Functions that use a weight in each of the ways that `quantize_weights` follows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.support import normal
from rewrite.support import integers

import portakern as pk

D = 32
X, TOKENS = normal(2, 3, D), integers(48, 2, 3)
SIZES = np.array([1, 2, 1, 2], np.int32)


class Case(NamedTuple):
    """`function(w, x)`, where `w` has `shape`, contracts the axes `rows`, and reaches `ops`."""

    function: Callable
    shape: tuple[int, ...]
    rows: tuple[int, ...]
    ops: dict[str, int]


def einsum(spelling):
    return lambda w, x: jnp.einsum(spelling, x, w)


def heads(x):
    return x.reshape(*x.shape[:2], 4, 8)


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(w, x):
    return jax.lax.scan(lambda x, w: (layer(x, w), x.sum()), x, w, reverse=True)[0]


def scanned_experts(w, x):
    def step(x, w):
        return x + jax.lax.ragged_dot(x, w, in_groups(x)), None

    return jax.lax.scan(jax.checkpoint(step), x.reshape(-1, D), w)[0]


def in_groups(x):
    return SIZES * (x.size // D // 6)


def choices(x):
    return jax.lax.top_k(x[..., :4], 2)[1]


def tied(w, x):
    return (x + jnp.take(w, TOKENS[0, :1], axis=0)) @ w.T


def fused(w, x):
    query, key, value = jnp.split(w, [24, 40], axis=1)
    return jnp.concatenate([x @ query, jnp.sin(x @ key), x @ value], -1)


def carried(w, x):
    step = lambda c: (c[0] + 1, layer(c[1], c[2]), c[2])  # noqa: E731
    return jax.lax.while_loop(lambda c: c[0] < 2, step, (0, x, w))[1]


def patches(w, x):
    image = x.reshape(-1, 3, 8, 4)
    return jax.lax.conv_general_dilated(
        image, w, (1, 4), "VALID", None, None, ("NHWC", "OIHW", "NCHW")
    )


def convolved(layout, *geometry):
    """Each example is an image of 4 by 6, with 4 channels."""

    def function(w, x):
        image = x.reshape(-1, 4, 6, 4)
        return jax.lax.conv_general_dilated(image, w, *geometry, ("NHWC", layout, "NCHW"))

    return function


def along_tokens(w, x):
    """Its channels are the features, so every window sees the correlations among them."""
    layouts = "NHC", "OIH", "NCH"
    return jax.lax.conv_general_dilated(
        jnp.tile(x, (1, 8, 1)), w, (1,), "SAME", None, None, layouts
    )


def with_loss(w, x):
    labels = jnp.zeros(x.shape[:-1], jnp.int32)
    return pk.linear_cross_entropy(x, w.T, labels, reduction="none")


MATMUL, RAGGED = {"matmul": 1}, {"ragged_dot": 1}
CASES = {
    "matrix": Case(lambda w, x: x @ w, (D, 24), (0,), MATMUL),
    "into heads": Case(einsum("btd,ndh->btnh"), (3, D, 8), (1,), MATMUL),
    "scanned": Case(scanned, (3, D, D), (1,), MATMUL),
    "ragged": Case(
        lambda w, x: jax.lax.ragged_dot(x.reshape(-1, D), w, in_groups(x)), (4, D, 16), (1,), RAGGED
    ),
    "tied": Case(tied, (48, D), (1,), MATMUL),
    "on the left": Case(lambda w, x: jax.vmap(jax.vmap(lambda x: w @ x))(x), (24, D), (1,), MATMUL),
    "from heads": Case(
        lambda w, x: einsum("btnh,ndh->btd")(w, heads(x)), (4, 24, 8), (0, 2), MATMUL
    ),
    "rank 4": Case(einsum("btd,sndh->sbtnh"), (2, 3, D, 8), (2,), MATMUL),
    "reshaped": Case(lambda w, x: x @ w.reshape(D, 24), (4, 8, 2, 12), (0, 1), MATMUL),
    "cast": Case(lambda w, x: x @ jax.lax.stop_gradient(w).astype(x.dtype), (D, 24), (0,), MATMUL),
    "indexed": Case(lambda w, x: (x @ w[0].T) * (x @ w[1].T), (2, 24, D), (2,), {"matmul": 2}),
    "split": Case(fused, (D, 64), (0,), {"matmul": 3}),
    "indexed in a loop": Case(
        lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
        (3, D, D),
        (1,),
        MATMUL,
    ),
    "carried": Case(carried, (D, D), (0,), MATMUL),
    "in a branch": Case(
        lambda w, x: jax.lax.cond(x.size > 0, layer, lambda x, w: x, x, w), (D, D), (0,), MATMUL
    ),
    "twice": Case(lambda w, x: layer(layer(x, w), w), (D, D), (0,), {"matmul": 2}),
    "batched experts": Case(einsum("etd,efd->etf"), (2, 16, D), (2,), RAGGED),
    "picked experts": Case(
        lambda w, x: jnp.einsum("btd,btkdf->btkf", x, w[choices(x)]), (4, D, 16), (1,), RAGGED
    ),
    "scanned experts": Case(scanned_experts, (2, 4, D, D), (2,), RAGGED),
    "patches": Case(patches, (24, 4, 1, 4), (1, 2, 3), MATMUL),
    "few windows": Case(
        convolved("HWIO", (2, 2), "SAME", None, None), (3, 3, 4, 24), (0, 1, 2), MATMUL
    ),
    "many windows": Case(along_tokens, (16, D, 3), (1, 2), {}),
    "dilated windows": Case(
        convolved("OWHI", (3, 2), ((2, 1), (-1, 3)), (2, 1), (1, 2)),
        (48, 4, 2, 4),
        (1, 2, 3),
        MATMUL,
    ),
    "scaled": Case(lambda w, x: x @ -(2 * w / jnp.sqrt(8.0)).T, (24, D), (1,), MATMUL),
    "scaled for our matmul": Case(lambda w, x: pk.matmul(x, w / 2), (D, 24), (0,), MATMUL),
    "scaled and tied": Case(lambda w, x: tied(w / 2, x), (48, D), (1,), MATMUL),
    "our matmul": Case(lambda w, x: pk.matmul(x, w), (D, 24), (0,), MATMUL),
    "our gated_mlp": Case(
        lambda w, x: pk.gated_mlp(x, w[0], w[1], w[2]), (3, D, D), (1,), {"gated_mlp": 1}
    ),
    "our ragged_dot": Case(
        lambda w, x: pk.ragged_dot(x.reshape(-1, D), w, in_groups(x)), (4, D, 16), (1,), RAGGED
    ),
    "our loss": Case(with_loss, (48, D), (1,), {"linear_cross_entropy": 1}),
}
QUICK = ("into heads", "scanned", "ragged", "few windows")


def names():
    """The cases' names, as parameters of a test."""
    return [pytest.param(n, marks=() if n in QUICK else pytest.mark.thorough) for n in CASES]
