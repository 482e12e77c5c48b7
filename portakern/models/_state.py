"""What a layer keeps between calls, and what it asks of a cache.

A layer declares a `State` as its attribute `state`, and calls it with the cache that it was given.
Only the cache knows where the state lies, so one module serves training and generation alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from flax import nnx

from portakern._ops.attention import dot_product_attention
from portakern._ops.compute_formats import attend_in
from portakern._ops.rope import rope
from portakern._ops.rope_scaling import Scaling

Norms = Sequence[Callable[[jax.Array], jax.Array]]  # none, or those of the query and the key


class Cache(Protocol):
    """What a layer is handed as `cache`. It passes that to its state, and on to the next layer."""

    @property
    def sequence_lengths(self) -> jax.Array | None:
        """[B, T] or [B, 1]: the length of each token's sequence, if that is not its row's."""

    def attend(
        self,
        state: "KeyValues",
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        positions: jax.Array,
        sinks: jax.Array | None,
        norms: Norms,
    ) -> tuple[jax.Array, Self | None]: ...

    def attend_latent(
        self, state: "Latent", query: jax.Array, latent: jax.Array
    ) -> tuple[jax.Array, Self | None]: ...

    def recur(
        self, state: "Recurrent", advance: Callable[..., Any], inputs: Any
    ) -> tuple[Any, Self | None]: ...


class Held(NamedTuple):
    """One array of a state: its shape for one sequence, less any axis of tokens."""

    shape: tuple[int, ...]
    dtype: Any = None  # None is the model's
    axis: str | None = None  # as in `Weight.axes`, for the first dimension


@dataclasses.dataclass(frozen=True)
class Rotary:
    """`pk.rope` with its options."""

    scaling: Scaling
    interleaved: bool = False

    def __call__(self, x: jax.Array, positions: Any) -> jax.Array:
        return rope(x, positions, scaling=self.scaling, interleaved=self.interleaved)


@dataclasses.dataclass(frozen=True)
class KeyValues:
    """A key and a value for each token, which queries attend to causally.

    Attributes:
      key_heads, head_dim: of each token's key and value.
      window: how many keys a query sees, its own included; None is all.
      rotate: `rotate(x, positions)` is applied to the new queries and keys.
      scale, soft_cap: as in `pk.dot_product_attention`.
    """

    key_heads: int
    head_dim: int
    _: dataclasses.KW_ONLY
    window: int | None = None
    rotate: Callable[[jax.Array, Any], jax.Array] | None = None
    scale: float | None = None
    soft_cap: float | None = None

    @property
    def held(self) -> tuple[Held, ...]:
        return (Held((self.key_heads, self.head_dim), axis="key_heads"),) * 2

    @property
    def options(self) -> dict[str, Any]:
        """For the attention op."""
        window = None if self.window is None else (self.window - 1, 0)
        return {"scale": self.scale, "local_window_size": window, "logits_soft_cap": self.soft_cap}

    def rotated(
        self, query: Any, key: Any, positions: Any, norms: Norms
    ) -> tuple[jax.Array, jax.Array]:
        if norms:
            query, key = norms[0](query), norms[1](key)
        if self.rotate is None:
            return query, key
        return self.rotate(query, positions), self.rotate(key, positions)

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        positions: Any,
        cache: Cache | None,
        sinks: Any = None,
        norms: Norms = (),
    ) -> tuple[jax.Array, Cache | None]:
        """The result [B, T, heads, head_dim] for arrays of that layout, and the cache.

        `norms` is empty, or the layers that the query and the key go through first.
        """
        return (cache or _NOTHING).attend(self, query, key, value, positions, sinks, norms)


@dataclasses.dataclass(frozen=True)
class Latent:
    """One vector for each token, which is every head's key and value."""

    features: int
    scale: float

    @property
    def held(self) -> tuple[Held, ...]:
        return (Held((1, self.features)),)

    def __call__(
        self, query: Any, latent: Any, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        """`query` and the result are [B, T, heads, features], and `latent` has one head."""
        return (cache or _NOTHING).attend_latent(self, query, latent)


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """Arrays of a fixed size for each sequence, which start as zeros."""

    held: tuple[Held, ...]

    def __call__(
        self, advance: Callable[..., Any], inputs: Any, cache: Cache | None
    ) -> tuple[Any, Cache | None]:
        """The outputs of `advance(arrays, inputs, lengths) -> (outputs, arrays)`, and the cache.

        `arrays` are each [B, ...], and `inputs` and `outputs` trees of [B, T, ...]. Tokens past
        `lengths`, which is [B] or None, must not change the arrays. The cache chooses B and T, so
        whatever has those axes must come through `inputs`. A row may hold several texts, so a
        token at position 0 must see nothing before it.
        """
        return (cache or _NOTHING).recur(self, advance, inputs)


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An encoder's keys and values in the engine's cache. Each query sees all `length`."""

    key_heads: int
    head_dim: int
    length: int

    @property
    def held(self) -> tuple[Held, ...]:
        return (Held((self.key_heads, self.head_dim), axis="key_heads"),) * 2

    def __call__(self, query: jax.Array, cache: Any) -> tuple[jax.Array, Cache | None]:
        return cache.attend_encoded(self, query)  # type: ignore[no-any-return]


State = KeyValues | Latent | Recurrent | Encoded


@functools.lru_cache(maxsize=64)
def states_in(structure: Any) -> tuple[State, ...]:
    """Of a block with this pytree structure. Walking each block takes longer than a step."""
    block = structure.unflatten([0] * structure.num_leaves)
    modules = (node for _, node in nnx.iter_graph(block, graph=True))
    declared = (getattr(node, "state", None) for node in modules if isinstance(node, nnx.Module))
    return tuple(state for state in declared if isinstance(state, State))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoCache:
    """Whole sequences, of which nothing is kept."""

    segment_ids: Any = None
    sequence_lengths: Any = None  # [B, T] or [B, 1], if a sequence is less than its row
    compute_format: str | None = dataclasses.field(default=None, metadata={"static": True})

    def attend(
        self,
        state: KeyValues,
        query: Any,
        key: Any,
        value: Any,
        positions: Any,
        sinks: Any,
        norms: Norms,
    ) -> tuple[jax.Array, Any]:
        query, key = state.rotated(query, key, positions, norms)
        return self._attend(query, key, value, sinks=sinks, **state.options)

    def attend_latent(self, state: Latent, query: Any, latent: Any) -> tuple[jax.Array, Any]:
        return self._attend(query, latent, latent, scale=state.scale)

    def recur(self, state: Recurrent, advance: Callable[..., Any], inputs: Any) -> tuple[Any, Any]:
        first = jax.tree.leaves(inputs)[0]
        zeros = (
            # A view on the host goes straight to the inputs' device, and compiles to a broadcast.
            np.broadcast_to(np.zeros((), x.dtype or first.dtype), (len(first), *x.shape))
            for x in state.held
        )
        return advance(tuple(zeros), inputs, None)[0], self._onward()

    def _attend(self, *arrays: Any, **options: Any) -> tuple[jax.Array, Any]:
        options |= {"is_causal": True, "segment_ids": self.segment_ids}
        out = attend_in(self.compute_format, dot_product_attention, arrays, **options)
        return out, self._onward()

    def _onward(self) -> "NoCache | None":
        return None if self is _NOTHING else self


_NOTHING = NoCache()
