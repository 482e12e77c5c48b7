"""The form in which kernels get a `score_mod` or a `mask_mod`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from portakern._dispatch.leaves import is_inexact
from portakern._ops.attention.mods.function import Function


@dataclasses.dataclass(frozen=True)
class Read:
    """One value that a `Mod` reads for each logit, from the operand whose number is `operand`.

    Attributes:
      kind: "element" reads the operand's own. The others read a table, [B, N, 1, 1, length].
        "take" reads it at an index that `Mod.function` gives, which is in range. "diagonal" reads
        it at `column - row`, clamped, where those are the elements of `Mod.diagonal`'s operands.
    """

    kind: Literal["element", "take", "diagonal"]
    operand: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Mod:
    """A user's function of each logit, less all that could be computed for whole rows or columns.

    Attributes:
      operands: arrays [B, N, T, S, ...], where each of the four sizes may also be 1.
      reads: what `function` takes from the operands.
      function: takes the score and each read's value, as scalars, and its `jaxpr` holds no arrays.
        It gives the result, and then the index of each "take", which needs only earlier reads.
        A mask's ignores the score.
      diagonal: the numbers of two int32 operands, [B, 1, T, 1] and [1, 1, 1, S], if any read is of
        that kind. Each counts up by one within a sequence.
    """

    operands: tuple[Any, ...]
    reads: tuple[Read, ...] = dataclasses.field(metadata={"static": True})
    function: Function = dataclasses.field(metadata={"static": True})
    diagonal: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Mod(reads={[read.kind for read in self.reads]})"

    def with_operands(self, operands: Sequence[Any]) -> "Mod":
        return dataclasses.replace(self, operands=tuple(operands))

    def pull_back(self) -> Function:
        """Takes `function`'s arguments and its result's cotangent, and gives each one's gradient.

        All are of the score's dtype. An integer's is zero.
        """

        def gradients(*values: Any) -> list[Any]:
            *arguments, cotangent = values
            found = jax.vjp(lambda *each: self.function(*each)[0], *arguments)[1](cotangent)
            zero = jnp.zeros_like(cotangent)
            return [each.astype(zero.dtype) if is_inexact(each) else zero for each in found]

        types = [each.aval for each in self.function.jaxpr.invars]
        return Function.of(gradients, [*types, types[0]])

    def __call__(self, scores: jax.Array | None = None) -> jax.Array:
        """The results for a block of the logits, once the operands are cut to that block."""
        types = [each.aval for each in self.function.jaxpr.invars]
        values = [jnp.zeros((1, 1, 1, 1, *t.shape), t.dtype) for t in types]
        values[0] = values[0] if scores is None else scores

        def output(index: int) -> jax.Array:
            return over_logits(lambda *scalars: self.function(*scalars)[index], values)

        takes = 0
        for place, read in enumerate(self.reads, 1):
            values[place] = operand = self.operands[read.operand]
            if read.kind == "diagonal":
                values[place] = _toeplitz(operand, *(self.operands[i] for i in self.diagonal))
            elif read.kind == "take":
                values[place] = jnp.zeros((1, 1, 1, 1), operand.dtype)
                values[place] = _taken(operand, output(takes := takes + 1))
        return output(0)


def over_logits(function: Callable[..., Any], arrays: Sequence[jax.Array]) -> jax.Array:
    """Applies a function of elements to arrays whose first four axes broadcast together."""

    def along(inner: Callable[..., Any], *arrays: jax.Array) -> jax.Array:
        axes = [None if array.shape[0] == 1 else 0 for array in arrays]
        each = [jnp.squeeze(a, 0) if a.shape[0] == 1 else a for a in arrays]
        return jax.vmap(inner, axes)(*each) if 0 in axes else jnp.expand_dims(inner(*each), 0)

    for _ in range(4):
        function = functools.partial(along, function)
    return function(*arrays)


def _taken(table: jax.Array, index: jax.Array) -> jax.Array:
    flat = index.reshape(*index.shape[:2], index.shape[2] * index.shape[3])
    found = jnp.take_along_axis(table[:, :, 0, 0], flat, 2, mode="clip")
    return found.reshape(*found.shape[:2], *index.shape[2:])


def _toeplitz(table: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """By repeating one strip, whose gradient is a sum, where a gather's would be a scatter."""
    height, width = rows.shape[2], columns.shape[3]
    if not isinstance(length := height + width - 1, int):
        return _taken(table, jnp.maximum(columns - rows, 0))
    offsets = jnp.arange(length + 1, dtype=jnp.int32) - (height - 1)
    index = columns[..., :1] - rows[:, :, :1] + offsets[None, None, None]
    strip = _taken(table, jnp.maximum(index, 0))[:, :, 0]
    skewed = jnp.tile(strip, (1, 1, height))[..., : height * length]
    return skewed.reshape(*strip.shape[:2], height, length)[..., height - 1 :]
