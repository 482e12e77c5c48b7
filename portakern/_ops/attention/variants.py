"""Variants of attention for the cases. Each is written once as a user would, and once in NumPy.

The NumPy form takes whole grids of indices. A score's also gives its slope in the old score, and
for each array the index that it read and its slope in that element.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from portakern._ops.attention import mods
from portakern._trials.case import Case, Draw, Maker, normal

_WIDTH = 10  # of the image whose pixels are the tokens


@dataclasses.dataclass(frozen=True)
class Variant:
    """Both functions first take the arrays that `makers` make, as a dict."""

    function: Callable[..., Any]
    oracle: Callable[..., Any]
    makers: Mapping[str, Maker] = dataclasses.field(default_factory=dict)

    def __call__(self, draw: Draw) -> dict[str, Any]:
        return {name: make(draw) for name, make in self.makers.items()}


def with_variants(case: Case) -> Case:
    """A case's `Variant`s become their arrays, which its function and its oracle then capture."""
    variants = {n: each for n, each in case.arguments.items() if isinstance(each, Variant)}
    if not variants:
        return case

    def capturing(call: Any, form: str, **arguments: Any) -> Any:
        for name in (name for name in variants if arguments.get(name) is not None):
            arguments[name] = functools.partial(getattr(variants[name], form), arguments[name])
            if (name, form) == ("dropout_mod", "function"):
                arguments[name] = mods.Elementwise(arguments[name], *mods.Index)
        return call(**arguments)

    has_arrays = "score_mod" in variants and variants["score_mod"].makers
    return dataclasses.replace(
        case,
        function=functools.partial(capturing, case.function, "function"),
        oracle=functools.partial(capturing, case.oracle, "oracle"),
        wrt=(*case.wrt, "score_mod") if case.wrt and has_arrays else case.wrt,
    )


def alibi(heads: int) -> Variant:
    return Variant(
        lambda a, score, b, h, q, k: score + a["slopes"][h] * (k - q),
        lambda a, x, b, h, q, k: (x + a["slopes"][h] * (k - q), 1, {"slopes": ((h,), k - q)}),
        {"slopes": normal(heads, mean=0.03, std=0.01, dtype="float32")},
    )


def buckets(heads: int) -> Variant:
    """A learned bias for each range of distances, as in T5."""
    edges = np.array([-90, -30, -8, -2, -1, 0, 1, 2, 4, 16, 64], np.int32)

    def oracle(a: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        index = np.digitize(k - q, edges, right=True), h
        return x + a["table"][index], 1, {"table": (index, 1)}

    return Variant(
        lambda a, score, b, h, q, k: score + a["table"][(k - q > edges).sum(), h],
        oracle,
        {"table": normal(len(edges) + 1, heads)},
    )


def gated(batch: int, queries: int, keys: int, heads: int) -> Variant:
    """It is not linear in the score, and reads arrays of pairs, of rows, of columns and of none."""

    def function(a: Any, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        squashed = jnp.tanh(score * a["rows"][q, b] + a["pairs"][h, q, k])
        return squashed * a["columns"][b, k] + jax.nn.relu(score) * a["gain"]

    def oracle(a: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        squashed = np.tanh(x * a["rows"][q, b] + a["pairs"][h, q, k])
        inner = (1 - squashed**2) * a["columns"][b, k]
        reads: dict[str, Any] = {"rows": ((q, b), inner * x), "pairs": ((h, q, k), inner)}
        reads |= {"columns": ((b, k), squashed), "gain": ((), np.maximum(x, 0))}
        score = squashed * a["columns"][b, k] + np.maximum(x, 0) * a["gain"]
        return score, inner * a["rows"][q, b] + (x > 0) * a["gain"], reads

    shapes = {"rows": (queries, batch), "pairs": (heads, queries, keys), "columns": (batch, keys)}
    makers = {name: normal(*shape, dtype="float32") for name, shape in shapes.items()}
    return Variant(function, oracle, makers | {"gain": normal(mean=0.5, std=0, dtype="float32")})


def offsets_in_an_image(heads: int) -> Variant:
    """A learned bias for each offset in two dimensions, as in Swin. Far ones share the last."""

    def function(a: Any, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        down, across = abs(q // _WIDTH - k // _WIDTH), q % _WIDTH - k % _WIDTH
        return score + a["table"][h, down, across]

    def oracle(a: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        (y0, x0), (y1, x1) = np.divmod(q, _WIDTH), np.divmod(k, _WIDTH)
        index = h, np.minimum(abs(y0 - y1), 5), x0 - x1
        return x + a["table"][index], 1, {"table": (index, 1)}

    return Variant(function, oracle, {"table": normal(heads, 6, 2 * _WIDTH - 1)})


# Query 2 has nothing but the fill, and so takes the mean of the values.
FINITE_FILL = Variant(
    lambda _, score, b, h, q, k: jnp.where((k <= 3 * q) & (q != 2), score, -1e9),
    lambda _, x, b, h, q, k: (np.where(seen := (k <= 3 * q) & (q != 2), x, -1e9), seen, {}),
)

CAUSAL = Variant(lambda _, b, h, q, k: q >= k, lambda _, b, h, q, k: k <= q)

# The first keys, and a window whose size depends on the head. Whole blocks between them are hidden.
GLOBAL_AND_LOCAL = Variant(
    lambda _, b, h, q, k: (k < 3) | (abs(q - k) <= 5 * h),
    lambda _, b, h, q, k: (k <= 2) | ((q - 5 * h <= k) & (k <= q + 5 * h)),
)

NEIGHBOURS = Variant(
    lambda _, b, h, q, k: (abs(q // _WIDTH - k // _WIDTH) < 7) & (abs(q % _WIDTH - k % _WIDTH) < 4),
    lambda _, b, h, q, k: (
        np.isin(q // _WIDTH - k // _WIDTH, range(-6, 7))
        & np.isin(q % _WIDTH - k % _WIDTH, range(-3, 4))
    ),
)


def documents(batch: int, length: int) -> Variant:
    """Each has a prefix that is seen whole, and is causal after it. Document 1 sees nothing."""

    def function(a: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        own = a["ids"][b, q]
        return (own == a["ids"][b, k]) & (own != 1) & ((k <= q) | a["prefix"][k])

    def oracle(a: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        same = np.where(a["ids"] == 1, -1, a["ids"])[b, q] == a["ids"][b, k]
        return same & ~((k > q) & ~a["prefix"][k])

    makers: dict[str, Maker] = {
        "ids": lambda draw: np.sort(draw.rng.integers(0, 4, (batch, length), np.int8)),
        "prefix": lambda _: np.arange(length) % 100 < 30,
    }
    return Variant(function, oracle, makers)


def bernoulli(*shape: int) -> Variant:
    """The weights that `jax.random.bernoulli` keeps, for logits of `shape`."""

    def function(a: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        count = (((b * shape[1] + h) * shape[2] + q) * shape[3] + k).astype(jnp.uint32)
        first, second = threefry2x32_p.bind(a["key"][0], a["key"][1], np.uint32(0), count)
        bits = (first ^ second) >> 9 | np.uint32(0x3F800000)
        return jnp.where(jax.lax.bitcast_convert_type(bits, jnp.float32) - 1 < 0.75, 1 / 0.75, 0)

    def oracle(a: Any, *_: Any) -> Any:
        with jax.threefry_partitionable(True):
            key = jax.random.wrap_key_data(a["key"], impl="threefry2x32")
            return np.asarray(jax.random.bernoulli(key, np.float32(0.75), shape)) / 0.75

    return Variant(function, oracle, {"key": lambda _: np.array([7, 2024], np.uint32)})
