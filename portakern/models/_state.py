"""What a layer keeps between calls, and the caches that keep it.

A layer declares a `State` as its attribute `state`, and calls it with the cache that it was given.
Only the cache knows where the state lies, so one module serves training, a batch and pages alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from portakern._dispatch.sharding.shards import per_shard
from portakern._ops.attention import dot_product_attention
from portakern._ops.compute_formats import attend_in
from portakern._ops.decoding.cache import rope_write, written
from portakern._ops.rope import rope
from portakern._ops.rope_scaling import Scaling
from portakern.nnx import _fused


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

    def rotated(self, query: Any, key: Any, positions: Any) -> tuple[jax.Array, jax.Array]:
        if self.rotate is None:
            return query, key
        return self.rotate(query, positions), self.rotate(key, positions)

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        positions: Any,
        cache: Any,
        sinks: Any = None,
        norms: Sequence[Any] = (),
    ) -> tuple[jax.Array, Any]:
        """The result [B, T, heads, head_dim] for arrays of that layout, and the cache.

        `norms` is empty, or the layers that the query and the key go through first.
        """
        if (
            (options := _fused.head_norms(norms, query))
            and isinstance(cache, DenseCache)
            and cache.fuses(self, query)
        ):
            return cache.attend(self, query, key, value, positions, sinks, **options)
        if norms:
            query, key = norms[0](query), norms[1](key)
        return (cache or _NOTHING).attend(self, query, key, value, positions, sinks)


@dataclasses.dataclass(frozen=True)
class Latent:
    """One vector for each token, which is every head's key and value."""

    features: int
    scale: float

    @property
    def held(self) -> tuple[Held, ...]:
        return (Held((1, self.features)),)

    def __call__(self, query: Any, latent: Any, cache: Any) -> tuple[jax.Array, Any]:
        """`query` and the result are [B, T, heads, features], and `latent` has one head."""
        return (cache or _NOTHING).attend_latent(self, query, latent)


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """Arrays of a fixed size for each sequence, which start as zeros."""

    held: tuple[Held, ...]

    def __call__(self, advance: Callable[..., Any], inputs: Any, cache: Any) -> tuple[Any, Any]:
        """The outputs of `advance(arrays, inputs, lengths) -> (outputs, arrays)`, and the cache.

        `arrays` are each [B, ...], and `inputs` and `outputs` trees of [B, T, ...]. Tokens past
        `lengths`, which is [B] or None, must not change the arrays. The cache chooses B and T, so
        whatever has those axes must come through `inputs`. A row may hold several texts, so a
        token at position 0 must see nothing before it.
        """
        return (cache or _NOTHING).recur(self, advance, inputs)


State = KeyValues | Latent | Recurrent


def states_in(layers: Iterable[nnx.Module]) -> tuple[State, ...]:
    modules = (node for layer in layers for _, node in nnx.iter_graph(layer, graph=True))
    declared = (getattr(node, "state", None) for node in modules if isinstance(node, nnx.Module))
    return tuple(state for state in declared if isinstance(state, State))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoCache:
    """Whole sequences, of which nothing is kept. Every cache has these three methods."""

    segment_ids: Any = None
    sequence_lengths: Any = None  # [B, T] or [B, 1], if a sequence is less than its row
    compute_format: str | None = dataclasses.field(default=None, metadata={"static": True})

    def attend(
        self, state: KeyValues, query: Any, key: Any, value: Any, positions: Any, sinks: Any
    ) -> tuple[jax.Array, Any]:
        query, key = state.rotated(query, key, positions)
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stores:
    """What a cache holds for each of a model's states, during one call of the model.

    Equal states are alike, so each call of one takes the first of their stores that is not done.
    """

    values: tuple[Any, ...]
    states: tuple[State, ...] = dataclasses.field(metadata={"static": True})
    done: frozenset[int] = dataclasses.field(default=frozenset(), metadata={"static": True})

    def next(self, state: State) -> Any:
        return self.values[self._index(state)]

    def updated(self, state: State, value: Any) -> "Stores":
        index = self._index(state)
        values = (*self.values[:index], value, *self.values[index + 1 :])
        return Stores(values, self.states, self.done | {index})

    def _index(self, state: State) -> int:
        for index, declared in enumerate(self.states):
            if index not in self.done and declared == state:
                return index
        raise ValueError(f"{state} was called more often than layers declare it as their `state`.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseCache:
    """A batch with room for every position. Each row gains `counts` tokens from `starts` on.

    Padding is written too, but a later token overwrites its place before it can be seen.
    """

    stores: Stores
    starts: jax.Array
    counts: jax.Array

    def attend(
        self,
        state: KeyValues,
        query: Any,
        key: Any,
        value: Any,
        positions: Any,
        sinks: Any,
        **norms: Any,
    ) -> tuple[jax.Array, "DenseCache"]:
        """`norms` are options of `rope_write`, and need a state that `fuses`."""
        if self.fuses(state, query):
            keys, values = self.stores.next(state)
            rotation: Any = vars(state.rotate) | norms
            query, *held = rope_write(
                query, key, value, keys, values, positions, self.starts, **rotation
            )
        else:
            query, key = state.rotated(query, key, positions)
            held = [*self._written(state, key, value)]
        options = {"query_offset": self.starts, "sinks": sinks, **state.options}
        out = dot_product_attention(query, *held, is_causal=True, **options)
        return out, self._with(state, tuple(held))

    def fuses(self, state: KeyValues, query: Any) -> bool:
        """Whether one op can rotate the new heads and write them."""
        return type(state.rotate) is Rotary and _fused.may_fuse(query, self.stores.next(state))

    def attend_latent(self, state: Latent, query: Any, latent: Any) -> tuple[Any, "DenseCache"]:
        (held,) = self._written(state, latent)
        options: dict[str, Any] = {"query_offset": self.starts, "scale": state.scale}
        out = dot_product_attention(query, held, held, is_causal=True, **options)
        return out, self._with(state, (held,))

    def recur(
        self, state: Recurrent, advance: Callable[..., Any], inputs: Any
    ) -> tuple[Any, "DenseCache"]:
        outputs, held = advance(self.stores.next(state), inputs, self.counts)
        return outputs, self._with(state, tuple(held))

    def _written(self, state: State, *new: jax.Array) -> tuple[jax.Array, ...]:
        pairs = zip(self.stores.next(state), new, strict=True)
        return tuple(_write(held, array, self.starts) for held, array in pairs)

    def _with(self, state: State, held: tuple[jax.Array, ...]) -> "DenseCache":
        return dataclasses.replace(self, stores=self.stores.updated(state, held))


@functools.partial(jax.jit, inline=True)
def _write(cache: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
    axes = ("batch", None, "heads", None)
    arrays, names = [cache, new, starts], ([axes, axes, axes[:1]], [axes])
    return per_shard(lambda *shards: [written(*shards)], arrays, lambda: names)[0]
