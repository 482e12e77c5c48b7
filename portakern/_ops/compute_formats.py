"""Chooses, while tracing, the format in which a product is fastest, no narrower than was asked."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from portakern._dispatch.site import batch_invariant, traced_for
from portakern._quant import QuantizedArray
from portakern.device._hooks import backends_for

# Rounding an operand costs as much as multiplying it by a few dozen rows.
_LEAST_SIZES = {"bfloat16": 64, "int8": 128, "fp8": 128}
_USUAL_PRECISIONS = (None, "default", "bfloat16")
ATTENTION, CONVOLUTION, BATCHED = "dot_product_attention", "convolution", "dot_general"


@dataclasses.dataclass(frozen=True)
class Choice:
    """A `compute_format` for an op, and what a report says of it."""

    format: str | None
    remark: str

    def after(self, detail: str) -> str:
        return ", ".join(filter(None, (detail, self.remark)))


@dataclasses.dataclass(frozen=True)
class Product:
    """What decides whether a product gains from a narrow format.

    Attributes:
      op: as `Backend.compute_formats` gets it.
      sizes: its rows, its depth and its columns.
      dtype: that of its operands.
      precision: the code's own, as `jax.default_matmul_precision` names it.
    """

    op: str
    sizes: tuple[Any, ...]
    dtype: DTypeLike
    is_quantized: bool = False
    precision: str | None = None

    @classmethod
    def of(cls, op: str, x: jax.Array, *weights: Any) -> "Product":
        """Of `x` with matrices or stacks of them, under the precision that is in force."""
        floats = [w for w in weights if not isinstance(w, QuantizedArray)]
        *stack, depth, columns = weights[0].shape
        sizes = math.prod(x.shape[:-1]) // max(math.prod(stack), 1), depth, columns
        dtype = jnp.result_type(x, *floats)
        return cls(op, sizes, dtype, not floats, jax.config.jax_default_matmul_precision)

    @classmethod
    def of_attention(cls, query: jax.Array, key: jax.Array) -> "Product":
        sizes = query.shape[1], key.shape[1]
        return cls(ATTENTION, sizes, query.dtype, False, jax.config.jax_default_matmul_precision)

    def choose(self, asked: str) -> Choice:
        if self.is_quantized:
            return Choice(None, "not rounded again, as its weight is quantized")
        own, reasons = jnp.dtype(self.dtype), []
        chosen = None
        has_8_bits = self.op not in (ATTENTION, CONVOLUTION, BATCHED)
        for format in dict.fromkeys((asked if has_8_bits else "bfloat16", "bfloat16")):
            if format == "bfloat16" and own.itemsize == 2:
                break
            if (reason := self._obstacle(format)) is None:
                chosen = format
                break
            reasons.append(reason)
        return Choice(chosen, ", as ".join([f"in {chosen or own}", *reasons[:1]]))

    def _obstacle(self, format: str) -> str | None:
        if self.precision not in _USUAL_PRECISIONS:
            return f"the code asks for the precision {self.precision}"
        if self.dtype == jnp.float64:
            return "the code asks for 64 bits"
        if batch_invariant.value:
            return "a row's result must not depend on its batch"
        if any(isinstance(size, int) and size < _LEAST_SIZES[format] for size in self.sizes):
            return f"it is too small to gain from {format}"
        for platform, chip in traced_for():
            hooks = (backend.compute_formats for backend in backends_for(platform))
            if not any(format in hook(self.op, chip) for hook in hooks if hook):
                return f"{format} would be no faster on {platform}"
        return None


def format_for(asked: str | None, op: str, x: jax.Array, *weights: Any) -> str | None:
    """What to give the op as `compute_format`."""
    return asked and Product.of(op, x, *weights).choose(asked).format


def fastest_on(device: jax.Device, asked: str | None) -> str | None:
    """For a large product."""
    with jax.default_device(device):
        return asked and Product("matmul", (), jnp.float32).choose(asked).format


def attend_in(
    asked: str | None, attend: Callable[..., Any], arrays: Sequence[jax.Array], **options: Any
) -> Any:
    """`attend(*arrays, **options)`, with the query, key and value in bfloat16 if that is faster."""
    query, key, _ = arrays
    if asked is None or Product.of_attention(query, key).choose(asked).format is None:
        return attend(*arrays, **options)
    found = attend(*(array.astype(jnp.bfloat16) for array in arrays), **options)
    return jax.tree.map(lambda a: a.astype(query.dtype), found)
