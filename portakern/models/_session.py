"""A batch of sequences being extended: their cache, and the compiled programs that update it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from portakern._dispatch.choice import fingerprint
from portakern._precompile import precompile
from portakern.device._placement import zeros_on
from portakern.models._blocks.decoder import Decoder
from portakern.models._sampling import Picker
from portakern.models._slots import slots
from portakern.models._state import DenseCache, Recurrent, State, Stores

# A prompt goes through in chunks of these lengths, so no more programs than these are compiled.
_CHUNK_LENGTHS = (512, 128, 32)
# Passing a small model's arrays to a program costs a fifth of a step, so a call makes several.
LONGEST_BURST = 32


def _chunks(length: int) -> Iterator[tuple[int, int]]:
    """The start and length of each chunk. One is padded only if it is three quarters full."""
    start = 0
    while start < length:
        size = next((s for s in _CHUNK_LENGTHS if 4 * (length - start) > 3 * s), _CHUNK_LENGTHS[-1])
        yield start, size
        start += size


def _type_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Batch(DenseCache):
    sequence_lengths: jax.Array  # [B, 1], with the chunks of a prompt that are yet to come


@dataclasses.dataclass(frozen=True)
class _Signature:
    """All that a program depends on. It holds no weights, so caching it keeps no model alive."""

    structure: Any
    weights: tuple[jax.ShapeDtypeStruct, ...]
    states: tuple[State, ...]
    caches: tuple[tuple[jax.ShapeDtypeStruct, ...], ...]  # the arrays of each state
    batch: int
    home: Sharding
    kernels: Any  # a later `register` must reach generation too

    def step(self, weights: Any, caches: Any, tokens: Any, starts: Any, last: Any) -> Any:
        """Caches each row's tokens from position `starts`, and gives the logits after `last`.

        `tokens` is [length, batch], so that the length is what `precompile` varies.
        """
        model, indices = self.structure.unflatten(weights), jnp.arange(len(tokens), dtype=jnp.int32)
        counts, lengths = jnp.clip(last + 1, 0, len(tokens)), starts + last + 1
        cache = _Batch(Stores(caches, self.states), starts, counts, lengths[:, None])
        x, cache = model._hidden(tokens.T, starts[:, None] + indices, cache)
        x = jnp.where((indices == last[:, None])[..., None], x, 0).sum(1)
        logits = model._logits(model.after_layers(x))
        return pinned(logits, self.home), self._in_place(cache.stores.values)

    def burst(self, weights: Any, caches: Any, picker: Picker, starts: Any, count: Any) -> Any:
        """Up to `count` decode steps, of which the first feeds the picker's tokens at `starts`."""

        def go_on(state: Any) -> Any:
            done, _, picker, _ = state
            return (done < count) & ~picker.stopped.all()

        def take_step(state: Any) -> Any:
            done, caches, picker, shown = state
            tokens, last = picker.tokens[None], jnp.zeros_like(starts)
            logits, caches = self.step(weights, caches, tokens, starts + done, last)
            picker, latest = picker.advance(logits)
            return done + 1, caches, picker, shown.at[done].set(latest)

        shown = jnp.full((LONGEST_BURST, len(starts)), -1, jnp.int32)
        done, caches, *rest = jax.lax.while_loop(go_on, take_step, (0, caches, picker, shown))
        return self._in_place(caches), pinned((done, *rest), self.home)

    def examples(self, length: int) -> tuple[Any, ...]:
        def integers(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.home)

        rows = integers(self.batch)
        return list(self.weights), self.caches, integers(length, self.batch), rows, rows

    def _in_place(self, caches: Any) -> Any:
        return jax.tree.map(lambda x, kind: pinned(x, kind.sharding), caches, self.caches)


def pinned(value: Any, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return value
    pin = jax.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    return pin(value, sharding)


def sharding_of(home: Any, axes: Any, leading: int) -> Any:
    """That of a cache which is split along the mesh's `axes`, after `leading` dimensions."""
    return home if axes is None else home.update(spec=PartitionSpec(*[None] * leading, axes))


@functools.lru_cache(maxsize=16)
def _chunk_program(signature: _Signature) -> Any:
    return precompile(
        signature.step,
        *signature.examples(1),
        batch_sizes=_CHUNK_LENGTHS,
        batch_argnums=2,
        donate_argnums=1,
        on_load=False,
    )


@functools.lru_cache(maxsize=16)
def _burst_program(signature: _Signature) -> Any:
    return jax.jit(signature.burst, donate_argnums=1)


def home_of(model: Decoder) -> Any:
    """The model's device, or all of its mesh."""
    sharding = jax.tree.leaves(model.embed)[0].sharding
    return (
        sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
    )


def mesh_axes(model: Decoder) -> dict[str | None, Any]:
    """The mesh's axes along which the weights are split, by the table's name for what is split."""
    if not isinstance(home_of(model), NamedSharding):
        return {}
    found: dict[str | None, Any] = {}
    for slot in slots(model):
        specs = (leaf.sharding.spec for leaf in jax.tree.leaves(slot.parameter.get_value()))
        if axes := next((axes for spec in specs for axes in spec if axes), None):
            found |= dict.fromkeys(filter(None, slot.axes), axes)
    return found


def capacity_for(positions: int) -> int:
    """A power of two, so that few capacities are ever compiled for and every chunk fits."""
    return max(1 << (positions - 1).bit_length(), _CHUNK_LENGTHS[0])


def signature_of(model: Decoder, batch: int, positions: int) -> _Signature:
    weights, structure = jax.tree.flatten(model)
    home, split, states = home_of(model), mesh_axes(model), model._states()
    capacity = capacity_for(positions)

    def arrays(state: State) -> Iterator[jax.ShapeDtypeStruct]:
        leading = (batch,) if isinstance(state, Recurrent) else (batch, capacity)
        for shape, dtype, axis in state.held:
            sharding = sharding_of(home, split.get(axis), len(leading))
            yield jax.ShapeDtypeStruct((*leading, *shape), dtype or model.dtype, sharding=sharding)

    types, caches = tuple(map(_type_of, weights)), tuple(tuple(arrays(x)) for x in states)
    return _Signature(structure, types, states, caches, batch, home, fingerprint())


class Session:
    """The cache is updated in place, and attention reads only the part that is filled."""

    def __init__(self, model: Decoder, batch: int, positions: int) -> None:
        signature = signature_of(model, batch, positions)
        self.home = signature.home
        self._weights = jax.tree.leaves(model)
        self._chunk, self._burst = _chunk_program(signature), _burst_program(signature)
        self._caches = jax.tree.map(
            lambda kind: zeros_on(kind.sharding, kind.shape, kind.dtype), signature.caches
        )

    def prefill(self, tokens: np.ndarray, lengths: np.ndarray) -> jax.Array:
        """The logits after each row's prompt."""
        logits = None
        for start, size in _chunks(int(lengths.max())):
            chunk = tokens[:, start : start + size]
            chunk = np.pad(chunk, ((0, 0), (0, size - chunk.shape[1])))
            places = np.full_like(lengths, start), lengths - 1 - start
            latest, self._caches = self._chunk(self._weights, self._caches, chunk.T, *places)
            logits = latest if logits is None else _select(lengths > start, latest, logits)
        assert logits is not None
        return logits

    def decode(self, picker: Picker, starts: np.ndarray, count: int) -> tuple[Picker, np.ndarray]:
        """The next `count` steps' tokens [steps, batch], or fewer if every row stops."""
        self._caches, (done, picker, shown) = self._burst(
            self._weights, self._caches, picker, starts, np.int32(count)
        )
        return picker, np.asarray(shown)[: np.asarray(done)]


@jax.jit
def _select(rows: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(rows[:, None], chosen, other)
