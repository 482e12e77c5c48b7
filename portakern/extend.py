"""What a kernel needs beyond JAX. The built-in backends import nothing else from portakern.

The records that describe a kernel, the layout and the formats of a quantized weight, and those
parts of an op's meaning that every kernel of it must share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import Call, inside
from portakern._dispatch.choice import Slower
from portakern._dispatch.site import batch_invariant
from portakern._ops import gated_mlp
from portakern._ops.attention import ATTENTION, blocks
from portakern._ops.attention.dropout import kept as dropout_kept
from portakern._ops.attention.dropout import threshold as dropout_threshold
from portakern._ops.attention.mods import Mod
from portakern._ops.cross_entropy import loss
from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.matmul import rounded_for, weight_gradient
from portakern._ops.matmul.inner import InnerProduct
from portakern._ops.matmul.rounding import Rounding
from portakern._ops.paged.batch import Tiles, attend_in_tiles
from portakern._ops.rope_scaling import frequencies as rope_frequencies
from portakern._ops.threefry import threefry2x32
from portakern._plugins import Backend, Kernel
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS, Integers, Minifloats, Table
from portakern._quant.layout import ROW_BLOCK, unpack, untile

__all__ = [
    "ACTIVATIONS",
    "FORMATS",
    "ROW_BLOCK",
    "Backend",
    "Call",
    "Integers",
    "Kernel",
    "Minifloats",
    "Mod",
    "QuantizedArray",
    "Rounding",
    "Slower",
    "Table",
    "Tiles",
    "attend_in_tiles",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "dropout_kept",
    "dropout_threshold",
    "expand_rows",
    "gated_mlp_backward",
    "is_batch_invariant",
    "key_range",
    "needs_gradient",
    "rope_frequencies",
    "rounded_for",
    "threefry2x32",
    "unpack",
    "untile",
    "weight_gradient",
]


def expand_rows(w: QuantizedArray, start: Any, count: int) -> jax.Array:
    """`count` stored rows of `w` from `start`, as float32 [..., count, N]. It reads no others.

    Both are multiples of `ROW_BLOCK`, and `start` may be traced. The stored rows are K and then
    `w.padding[0]` more, whose values mean nothing.
    """
    return w._rows(start, count)


def is_batch_invariant() -> bool:
    """Whether a row's result should be the same to the bit, however many rows come with it.

    It is True while `pk.models.Engine` lowers a program. A kernel may ignore it.
    """
    return bool(batch_invariant.value)


def needs_gradient(name: str) -> list[bool]:
    """In a kernel's `backward`, whether the gradient of each of an argument's arrays will be read.

    The others' may be zeros. XLA cannot drop the part of an opaque call that computes them.
    """
    return jax.tree.leaves(inside.wanted.get().get(name))


def key_range(query: Any, key: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
    """The first key that each query may see and the one after its last, as [B, T] or [1, T].

    It follows `is_causal`, `local_window_size`, `query_offset` and the two lengths, of those of
    attention's `options` that are given. A range may be empty, or reach outside the keys.
    """
    known = {name: options.get(name, default) for name, default in ATTENTION.options.items()}
    problem = blocks.Problem(query, key, key, **known)
    return problem._key_range(blocks.Span(jnp.int32(0), query.shape[1], None))


def gated_mlp_backward(
    multiply: Callable[..., jax.Array],
    multiply_back: Callable[..., jax.Array],
    cotangent: jax.Array,
    x: jax.Array,
    *weights: Any,
    activation: str,
    input_format: str | None,
    multiply_rows: Callable[..., jax.Array] = weight_gradient,
) -> list[jax.Array | None]:
    """What a `gated_mlp` kernel's `backward` returns, given two products with float32 results.

    `multiply(x, w, input_format)` is `x @ w`, and `multiply_back(y, w)` is `y @ w.T`.
    `multiply_rows` may stand in for `weight_gradient`.
    """
    named = dict(zip(("gate", "up", "down"), weights, strict=True))
    wanted = ["x", *(name for name, w in named.items() if not isinstance(w, QuantizedArray))]

    class Product(InnerProduct):
        def value(self) -> jax.Array:
            return multiply(self.x, self.w, self.input_format)

        def input_gradient(self, cotangent: jax.Array) -> jax.Array:
            return multiply_back(cotangent, self.w)

        def weight_gradient(self, cotangent: jax.Array) -> jax.Array:
            return multiply_rows(self.x, cotangent, self.w, self.input_format)

    # Only a `matmul` kernel would read the result, so any array of its type will do.
    arguments = wanted, x, named, activation, input_format, Product
    found = gated_mlp.gradients(cotangent, cotangent, *arguments)
    return [found.get(name) for name in ("x", *named)]


def cross_entropy_forward(sweep: loss.Sweep, x: Any, w: Any, labels: Any, **options: Any) -> Any:
    """A `linear_cross_entropy` kernel's `forward`, for all of the op's options, from one sweep.

    `sweep(x, w, labels, coefficients, wanted, soft_cap, transposed)` returns float32 statistics
    [..., 3] and a dict of the float32 gradients in `wanted`, which names "x", "w", both or neither.
    The statistics are each token's log-sum-exp, its label's logit (0 for a label outside `w`) and
    the sum of its logits. `coefficients` is None, or [..., 4]: with those as a, b, c and d, the
    capped logits' gradient is `(a + b * log_sum_exp) * softmax + c * one_hot(label) + d`.

    If the kernel has the option `extended`, `sweep` may get `extended=True`. It then adds the
    entropy and the largest logit's index to the statistics. A fifth coefficient is the entropy's.
    If it has the option `compute_format`, `sweep` gets that as a keyword whenever it is set.
    """
    return loss.forward(sweep, x, w, labels, **options)


def cross_entropy_backward(
    sweep: loss.Sweep, cotangent: Any, saved: Any, x: Any, w: Any, labels: Any, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    """The `backward` that goes with `cross_entropy_forward`."""
    found = loss.backward(sweep, cotangent, saved, loss.trainable(w), x, w, labels, **options)
    return found["x"], found.get("w")
