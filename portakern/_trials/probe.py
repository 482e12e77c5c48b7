"""A call at a model's shapes, for `portakern tune` to time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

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
    """`makers` give the arguments from a key. The first `trained` are also differentiated in.

    `portakern info` shows the kernel of the op's `typical` probe, or else of its last.
    """

    op: str
    function: Callable[..., Any]
    makers: tuple[Callable[[jax.Array], Any], ...]
    trained: int = 0
    typical: bool = False

    def program(self, cotangent: Any, *args: Any) -> tuple[Any, Any]:
        """The result and the gradients."""
        if not self.trained:
            return self.function(*args), ()
        varied, fixed = args[: self.trained], args[self.trained :]
        result, pull_back = jax.vjp(lambda *varied: self.function(*varied, *fixed), *varied)
        return result, pull_back(cotangent)


@dataclasses.dataclass(frozen=True)
class Product:
    """One kind of product with a weight, whose `weight` is a dtype or a number format."""

    rows: int
    weight: str
    input_format: str | None
    trains: bool
    typical: bool

    def weights(self, *shape: int) -> Floats:
        return Floats(shape, self.weight, shape[-2])


def products(model: Model, dtype: str) -> Iterator[Product]:
    """Those that share their weights are neighbours, so that the weights are made once."""
    floats = [(name, None) for name in dict.fromkeys((dtype, "bfloat16"))]
    for weight, input_format in (*floats, *_QUANTIZED):
        for rows in model.rows:
            most = rows == model.rows[-1]
            typical = most and (weight, input_format) == _QUANTIZED[0]
            yield Product(rows, weight, input_format, most and weight == dtype, typical)
