"""A weight that calibration quantizes, a matrix at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._quant import QuantizedArray, gptq, hadamard
from portakern._quant.quantize import Recipe, quantize_unchecked
from portakern._quant.view import Folding
from portakern._rewrite.quantized.shards import unsharded


class Pending:
    """Its matrices are numbered in the order of their stack.

    Args:
      name: for errors.
      type: that of the floats.
      read: gives the floats. They are kept from their first use until the last matrix is done.
    """

    def __init__(
        self, name: str, type: Any, folding: Folding, recipe: Recipe, read: Callable[[], Any]
    ) -> None:
        self.name, self.type, self.folding, self.recipe = name, type, folding, recipe
        *self.stack_shape, self.rows, _ = folding.matrix_shape
        self.count = math.prod(self.stack_shape)
        if recipe.rotation is not None:
            hadamard.check_block_size("rotation", recipe.rotation, self.rows, f"the rows of {name}")
        self._read = functools.cache(read)
        self._done: dict[int, QuantizedArray] = {}
        self._result: QuantizedArray | None = None

    def is_done(self, number: int) -> bool:
        return self._result is not None or number in self._done

    def matrices(self, numbers: np.ndarray) -> jax.Array:
        """float32 [*numbers.shape, K, N], with the rounding of those that are done."""
        wanted, places = np.unique(numbers, return_inverse=True)
        values = [self._values(int(number)) for number in wanted]
        if numbers.ndim == 0:
            return values[0]
        return jnp.stack(values)[places.reshape(numbers.shape)]

    def settle(self, number: int, feedback: gptq.Feedback | None) -> None:
        """Quantizes one matrix. With no feedback, each value is rounded to the nearest."""
        w = self._floats(number)
        if feedback is None:
            self._done[number] = self._checked(*quantize_unchecked(w, self.recipe))
        else:
            self._done[number] = self._checked(*gptq.quantize_for(w, self.recipe, feedback))
        if len(self._done) == self.count:
            self._read.cache_clear()
            parts = [self._done.pop(number) for number in range(self.count)]
            self._result = jax.tree.map(self._stacked, *parts) if self.stack_shape else parts[0]

    def result(self) -> QuantizedArray:
        """The matrices [..., K, N]. If none has been settled, all are rounded to the nearest."""
        if self._result is None:
            rounded = functools.partial(_rounded, folding=self.folding, recipe=self.recipe)
            self._result = self._checked(*unsharded(rounded, self._read()))
            self._read.cache_clear()
        return self._result

    def as_weight(self) -> QuantizedArray:
        """The result, with the shape and the dtype of the floats."""
        dtype = jax.typeof(self.type).dtype.name
        return dataclasses.replace(self.result(), view=self.folding.view, float_dtype=dtype)

    def _index(self, number: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(number, self.stack_shape)))

    def _floats(self, number: int) -> jax.Array:
        matrix = functools.partial(self.folding.matrix, index=self._index(number))
        return jnp.asarray(unsharded(matrix, self._read()), jnp.float32)

    def _values(self, number: int) -> jax.Array:
        if self._result is not None:
            return jax.tree.map(lambda leaf: leaf[self._index(number)], self._result).dequantize()
        return self._done[number].dequantize() if number in self._done else self._floats(number)

    def _stacked(self, *leaves: jax.Array) -> jax.Array:
        return jnp.stack(leaves).reshape(*self.stack_shape, *leaves[0].shape)

    def _checked(self, quantized: QuantizedArray, finite: Any) -> QuantizedArray:
        if not isinstance(finite, jax.core.Tracer) and not finite:
            raise ValueError(f"{self.name} holds NaN or infinity, which cannot be quantized.")
        return quantized


@functools.partial(jax.jit, static_argnames=("folding", "recipe"))
def _rounded(w: Any, folding: Folding, recipe: Recipe) -> tuple[QuantizedArray, jax.Array]:
    return quantize_unchecked(folding.matrices(w), recipe)
