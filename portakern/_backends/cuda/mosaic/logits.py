"""From a block's products to its logits and weights, as attention and its gradient both go.

Whatever is read for each logit is gathered from global memory. So one path serves rows that are a
head's queries, a page table's tiles or, in the keys' gradient, keys.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from portakern._backends.blockwise import elementwise, mods
from portakern._backends.blockwise.mods import DROPOUT, MASK, SCORE
from portakern._backends.cuda.mosaic import inline, vectors
from portakern._backends.cuda.mosaic.vectors import LOG2_E
from portakern.extend import Mod, dropout_kept, threefry2x32

BIAS = -1  # beside the numbers of `score_mod`'s reads


def _floor(x: jax.Array) -> jax.Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


_STAND_INS: elementwise.StandIns = {
    "add_any": lax.add,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "threefry2x32": threefry2x32,
}


class Places(NamedTuple):
    """Where a block's logits lie. `query` and `key` have its shape, and the others may."""

    batch: Any
    head: Any
    query: jax.Array
    key: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that broadcasts to the logits, or a table with a fifth axis."""

    flat: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, array: jax.Array) -> Self:
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        narrow = array.dtype if is_float and array.dtype.itemsize == 2 else None
        dtype = jnp.int8 if array.dtype == bool else narrow or elementwise.held_as(array.dtype)
        return cls(array.astype(dtype).ravel(), array.shape)

    def index(self, places: Places, *entry: jax.Array) -> jax.Array:
        """Padding reads the nearest element. It is a scalar if the whole block reads one."""
        found = jnp.int32(0)
        for axis, (place, size) in enumerate(zip((*places, *entry), self.shape, strict=True)):
            if size > 1:
                found += jnp.clip(place, 0, size - 1) * math.prod(self.shape[axis + 1 :])
        return found

    def at(self, index: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        found = inline.gather(self.flat, index) if index.shape else self.flat[index]
        return jnp.broadcast_to(found.astype(elementwise.held_as(self.flat.dtype)), shape)

    def read(self, places: Places) -> jax.Array:
        return self.at(self.index(places), places.key.shape)


class Slope(NamedTuple):
    """That of the logits in the values that they read from an operand, at `place`."""

    place: jax.Array
    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """A kernel keeps logits as `unit` times their value, where `power` gives their exponentials.

    The unit is log2(e), and folds into one FMA with the scale, unless a bias or a `score_mod` may
    hold a fill that would overflow in it.
    """

    bias: Operand | None
    mask: Operand | None
    seeds: Operand | None
    offsets: Operand | None
    mods: Mapping[str, Mod]
    scale: float = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})
    dropout_rate: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        arrays = [options.get("bias"), options.get("mask"), None, None]
        if rate := options.get("dropout_rate", 0.0):
            offsets = jnp.asarray(options["query_offset"], jnp.int32).reshape(-1, 1, 1, 1)
            arrays[2:] = options["dropout_key"][:, :, None, None], offsets
        operands: Any = jax.tree.map(Operand.of, [*arrays, mods.given(options)])
        return cls(*operands, options["scale"], options["logits_soft_cap"], rate)  # type: ignore[call-arg]

    @property
    def is_adjusted(self) -> bool:
        return self.bias is not None or SCORE in self.mods

    @property
    def is_plain(self) -> bool:
        """Whatever is read or drawn for each logit takes registers."""
        return not jax.tree.leaves(self) and not self.mods

    @property
    def unit(self) -> float:
        return 1.0 if self.is_adjusted else LOG2_E

    @property
    def gain(self) -> float:
        """What takes `scores` to kept logits. It is positive, so it can follow a maximum."""
        return 1.0 if self.is_adjusted else (self.cap or self.scale) * LOG2_E

    def power(self, kept: jax.Array) -> jax.Array:
        return jnp.exp2(kept * LOG2_E if self.is_adjusted else kept)

    def scores(self, products: jax.Array, places: Places) -> jax.Array:
        scores = self._biased(self._squashed(products), places)
        return self._run(SCORE, scores, places)[0][0] if SCORE in self.mods else scores

    def with_slopes(
        self, products: jax.Array, places: Places, wanted: Sequence[int]
    ) -> tuple[jax.Array, Any, list[Slope]]:
        """`scores`, the logits' slope in the scaled products or None for 1, and those `wanted`."""
        squashed = self._squashed(products)
        scores, inner, slopes = self._biased(squashed, places), None, {}
        if SCORE in self.mods:
            reads = tuple(read for read in wanted if read != BIAS)
            jaxpr = mods.with_slopes(self.mods[SCORE].function, reads)
            (scores, inner, *values), indices = self._run(SCORE, scores, places, jaxpr)
            slopes = {r: Slope(indices[r], v) for r, v in zip(reads, values, strict=True)}
        if BIAS in wanted:
            slopes[BIAS] = Slope(self.operand(BIAS).index(places), 1.0 if inner is None else inner)
        if self.cap is not None:
            inner = (1 - squashed * squashed) * (1.0 if inner is None else inner)
        return scores, inner, [slopes[each] for each in wanted]

    def operand(self, read: int) -> Operand:
        if read == BIAS:
            assert self.bias is not None
            return self.bias
        found: Operand = self.mods[SCORE].operands[self.mods[SCORE].reads[read].operand]
        return found

    def shown(self, seen: jax.Array, places: Places) -> jax.Array:
        """Those of `seen` that `mask` and `mask_mod` leave."""
        if self.mask is not None:
            seen &= self.mask.read(places) != 0
        if MASK in self.mods:
            seen &= self._run(MASK, vectors.zeros(seen.shape[1]), places)[0][0]
        return seen

    def dropout(self, places: Places) -> list[jax.Array]:
        """The factors of the weights."""
        factors = []
        if self.seeds is not None and self.offsets is not None:
            queries, rate = places.query + self.offsets.read(places), self.dropout_rate
            kept = dropout_kept(self.seeds.read(places), queries, places.key, rate)
            factors.append(jnp.where(kept, jnp.float32(1 / (1 - rate)), jnp.float32(0)))
        if DROPOUT in self.mods:
            factors.append(self._run(DROPOUT, vectors.zeros(places.key.shape[1]), places)[0][0])
        return factors

    def _squashed(self, products: jax.Array) -> jax.Array:
        if self.cap is None:
            return products
        # The hardware's tanh has 11 bits, which a cap of 50 would turn into errors of 2% in the
        # weights. Its exp2 and its reciprocal have 22.
        return 1 - 2 / (1 + jnp.exp2(products * (2 * LOG2_E * self.scale / self.cap)))

    def _biased(self, squashed: jax.Array, places: Places) -> jax.Array:
        scores = squashed * (self.cap or self.scale) if self.is_adjusted else squashed
        return scores if self.bias is None else scores + self.bias.read(places)

    def _run(
        self, name: str, scores: jax.Array, places: Places, jaxpr: Any = None
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The results of a mod, or of `jaxpr` in its place, and the index of each of its reads."""
        mod = self.mods[name]
        evaluate = functools.partial(elementwise.evaluate, shape=scores.shape, stand_ins=_STAND_INS)
        values, indices, takes = [scores, *[places.key * 0] * len(mod.reads)], [], 0
        for place, read in enumerate(mod.reads, 1):
            entry = []
            if read.kind == "diagonal":
                rows, columns = (mod.operands[i].read(places) for i in mod.diagonal)
                entry = [columns - rows]
            elif read.kind == "take":
                entry = [evaluate(mod.function.jaxpr, values)[takes := takes + 1]]
            indices.append(mod.operands[read.operand].index(places, *entry))
            values[place] = mod.operands[read.operand].at(indices[-1], scores.shape)
        return evaluate(jaxpr or mod.function.jaxpr, values), indices
