"""One call at a model's shapes for each kind of call that is tuned."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.attention import dot_product_attention
from portakern._ops.cross_entropy import linear_cross_entropy
from portakern._ops.gated_mlp import gated_mlp
from portakern._ops.hadamard import hadamard
from portakern._ops.matmul import matmul, matmul_transposed
from portakern._ops.norms import layer_norm, rms_norm
from portakern._ops.ragged_dot import ragged_dot
from portakern._ops.rope import rope
from portakern._quant import quantize


@dataclasses.dataclass(frozen=True)
class Model:
    """`rows` has a size for each class of rows: a decoding step, a small batch and a prompt."""

    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    context: int
    rows: tuple[int, int, int]


MODELS = {
    "small": Model(1024, 2816, 16, 4, 16384, 1024, (1, 32, 512)),
    "large": Model(4096, 14336, 32, 8, 128256, 4096, (1, 64, 4096)),  # Llama 3 8B
}
_EXPERTS = 8
_QUANTIZED = (("int4", None), ("int4", "int8"), ("int8", None), ("int8", "int8"), ("fp8", None))


@dataclasses.dataclass(frozen=True)
class Floats:
    """Random values in a dtype or a number format. A weight's are scaled to keep sums near 1."""

    shape: tuple[int, ...]
    format: str
    depth: int = 1

    def __call__(self, key: jax.Array) -> Any:
        # Not normal: jax 0.12 draws those with an instruction that older plugins lack.
        bound = (3 / self.depth) ** 0.5
        values = jax.random.uniform(key, self.shape, jnp.float32, -bound, bound)
        is_dtype = "float" in self.format
        return values.astype(self.format) if is_dtype else quantize(values, self.format)


@dataclasses.dataclass(frozen=True)
class Integers:
    count: int
    below: int

    def __call__(self, key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (self.count,), 0, self.below, jnp.int32)


@dataclasses.dataclass(frozen=True)
class GroupSizes(Integers):
    def __call__(self, key: jax.Array) -> jax.Array:
        return jnp.bincount(super().__call__(key), length=self.below)


@dataclasses.dataclass(frozen=True)
class Probe:
    """`makers` give the arguments from a key. The first `trained` are also differentiated in."""

    op: str
    function: Callable[..., Any]
    makers: tuple[Callable[[jax.Array], Any], ...]
    trained: int = 0


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    """Those that share their weights are neighbours, so that the weights are made once."""
    yield from _without_weights(model, dtype)
    floats = [(name, None) for name in dict.fromkeys((dtype, "bfloat16"))]
    for weight, input_format in (*floats, *_QUANTIZED):
        yield from _products(model, dtype, weight, input_format)


def _without_weights(model: Model, dtype: str) -> Iterator[Probe]:
    size = model.width // model.heads
    scale = Floats((model.width,), dtype)
    for rows in model.rows:
        trains = rows == model.rows[-1]
        keys = rows if trains else model.context
        query = Floats((1, rows, model.heads, size), dtype)
        key = Floats((1, keys, model.key_heads, size), dtype)
        attend = functools.partial(dot_product_attention, is_causal=True, query_offset=keys - rows)
        yield Probe("dot_product_attention", attend, (query, key, key), 3 * trains)
        yield Probe("rope", rope, (query, Integers(rows, model.context)), trains)
        x = Floats((rows, model.width), dtype)
        yield Probe("rms_norm", rms_norm, (x, scale), 2 * trains)
        yield Probe("layer_norm", layer_norm, (x, scale, scale), 3 * trains)
        yield Probe("hadamard", functools.partial(hadamard, block_size=32), (x,), trains)


def _products(model: Model, dtype: str, weight: str, input_format: str | None) -> Iterator[Probe]:
    def weights(*shape: int) -> Floats:
        return Floats(shape, weight, shape[-2])

    def rounding(op: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(op, input_format=input_format)

    up, down = weights(model.width, model.hidden), weights(model.hidden, model.width)
    experts = weights(_EXPERTS, model.width, model.hidden // 4)
    embedding = Floats((model.vocabulary, model.width), weight, model.width)
    for rows in model.rows:
        x = Floats((rows, model.width), dtype)
        trains = rows == model.rows[-1] and weight == dtype
        yield Probe("matmul", rounding(matmul), (x, up), 2 * trains)
        yield Probe("gated_mlp", rounding(gated_mlp), (x, up, up, down), 4 * trains)
        sizes = GroupSizes(rows, _EXPERTS)
        yield Probe("ragged_dot", rounding(ragged_dot), (x, experts, sizes), 2 * trains)
        if "float" in weight and rows != model.rows[-1]:  # a tied head, while generating
            yield Probe("matmul", matmul_transposed, (x, embedding))
        if trains:
            head, labels = weights(model.width, model.vocabulary), Integers(rows, model.vocabulary)
            yield Probe("linear_cross_entropy", linear_cross_entropy, (x, head, labels), 2)
