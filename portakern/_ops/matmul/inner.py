"""A product inside another op, which goes to a `matmul` kernel where one takes it."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import parts
from portakern._ops import arguments as check
from portakern._ops.matmul import MATMUL, input_gradient, product, weight_gradient


@dataclasses.dataclass(frozen=True)
class InnerProduct:
    """`x @ w` in an op whose activations are of `dtype`. Results are left in float32 or wider."""

    x: jax.Array
    w: Any
    dtype: Any
    input_format: str | None = None
    transposed: bool = False
    compute_format: str | None = None

    def value(self) -> jax.Array:
        if (found := parts.by_kernel(MATMUL, **self._arguments())) is None:
            return product(self.x, self.w, **self._options)
        return found.astype(check.accumulator(self.x, self.w))

    def kernel_gradients(
        self, cotangent: jax.Array, value: jax.Array, wanted: Collection[str]
    ) -> dict[str, jax.Array] | None:
        """Those in "x" and "w" that are `wanted`, or None if no kernel has a backward for it."""
        cotangent, value = self._for_kernel(cotangent), self._for_kernel(value)
        found = parts.gradients_by_kernel(MATMUL, cotangent, value, wanted, **self._arguments())
        if found and "x" in found:
            found["x"] = found["x"].astype(check.accumulator(self.x, self.w))
        return found

    def gradients(
        self, cotangent: jax.Array, value: jax.Array, wanted: Collection[str]
    ) -> dict[str, jax.Array]:
        if (found := self.kernel_gradients(cotangent, value, wanted)) is not None:
            return found
        found = {}
        if "x" in wanted:
            found["x"] = self.input_gradient(cotangent)
        if "w" in wanted:
            found["w"] = self.weight_gradient(cotangent)
        return found

    def weight_gradient(self, cotangent: jax.Array) -> jax.Array:
        return weight_gradient(self.x, cotangent, self.w, **self._options)

    def input_gradient(self, cotangent: jax.Array) -> jax.Array:
        return input_gradient(cotangent, self.w, self.transposed, self.compute_format)

    @property
    def _options(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("input_format", "transposed", "compute_format")}

    def _arguments(self) -> dict[str, Any]:
        return {"x": self._for_kernel(self.x), "w": self.w, **self._options}

    def _for_kernel(self, array: jax.Array) -> jax.Array:
        # A kernel's result has the dtype of its input, and in float16 it could overflow.
        return array.astype(jnp.float32 if self.dtype == jnp.float16 else self.dtype)
