"""The compiled programs of a step. They hold no weights, so like models share them.

A step is an embedding, the blocks, a head and a sampler. Those are compiled as one program or,
where that would be slow, once for each kind of block.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._ops.paged import PagedCache
from portakern.models._blocks import fused
from portakern.models._blocks.decoder import Decoder
from portakern.models._engine import sampler
from portakern.models._engine.adapters import Factors, adapted
from portakern.models._engine.batch import Batch
from portakern.models._engine.cache import Layout, PackedCache, Stores
from portakern.models._engine.placement import pinned
from portakern.models._engine.sampler import Rows, Sampled
from portakern.models._state import Encoded, State

MOST_STEPS = 32  # in one call

Weights = Sequence[jax.Array]  # a model's leaves
Adapters = Mapping[str, Factors]
BlockStores = tuple[Any, ...]  # one for each of a block's states


class Results(NamedTuple):
    sampled: Sampled  # [steps, rows]
    steps: Any  # how many were made
    hidden: Any  # [T, D]: the last block's result


@dataclasses.dataclass(frozen=True)
class BlockKind:
    structure: Any
    states: tuple[State, ...]
    shardings: tuple[Any, ...]  # of its stores' leaves
    kernels: Any  # a later `register` must reach generation too

    def run(
        self, weights: Weights, stores: BlockStores, x: Any, layout: Layout, adapters: Adapters
    ) -> tuple[Any, BlockStores]:
        block = adapted(self.structure.unflatten(weights), adapters, layout.adapters)
        with fused.decoding(True):
            x, cache = block(
                x, layout.positions[None], PackedCache(Stores(stores, self.states), layout)
            )
        return x, self.in_place(cache.stores.values)

    def in_place(self, stores: BlockStores) -> BlockStores:
        leaves, tree = jax.tree.flatten(stores)
        return jax.tree.unflatten(tree, map(pinned, leaves, self.shardings))


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that the programs depend on. `places` has the numbers of each block's leaves."""

    structure: Any
    blocks: tuple[BlockKind, ...]
    places: tuple[tuple[int, ...], ...]
    home: Any


class Programs:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        jitted = {kind: jax.jit(kind.run, donate_argnums=1) for kind in signature.blocks}
        self._blocks = [jitted[kind] for kind in signature.blocks]
        self._embed, self._head = jax.jit(self._embedded), jax.jit(self._last_logits)
        self._sample = jax.jit(self._sampled)  # Steps of several sizes have as many rows.
        self.whole = jax.jit(self.engine_step, donate_argnums=1)
        self.encode = jax.jit(self._encoded, donate_argnums=1)
        self.score = jax.jit(self._scores)

    def in_stages(
        self, weights: Weights, stores: list[BlockStores], batch: Batch, adapters: Adapters
    ) -> tuple[Results, list[BlockStores]]:
        """One step. Each of `stores` is replaced as soon as it has been used up."""
        x = self._embed(weights, batch.tokens, batch.layout.positions)
        for index, (run, places) in enumerate(
            zip(self._blocks, self._signature.places, strict=True)
        ):
            own = [weights[place] for place in places]
            x, stores[index] = run(own, stores[index], x, batch.layout, _within(adapters, index))
        logits, hidden = self._head(weights, x, batch.sources, batch.layout.adapters, adapters)
        sampled, steps = self._sample(logits, batch.rows, batch.count)
        return Results(sampled, steps, hidden), stores

    def engine_step(
        self, weights: Weights, stores: list[BlockStores], batch: Batch, adapters: Adapters
    ) -> tuple[Results, list[BlockStores]]:
        """Up to `batch.steps`, until a request ends. A call itself can cost a fifth of a step."""
        if batch.tokens.shape != batch.sources.shape:  # Some sequence has several tokens.
            return self.in_stages(weights, stores, batch, adapters)

        def take_step(state: Any) -> Any:
            (earlier, done, _), stores, batch, _ = state
            (sampled, _, hidden), stores = self.in_stages(weights, stores, batch, adapters)
            tokens, is_real = sampled.token[0], jnp.arange(len(batch.sources)) < batch.count
            goes_on = (done + 1 < batch.steps) & ~(batch.rows.ends(tokens) & is_real).any()
            following = {"layout": batch.layout.following(), "rows": batch.rows.after(tokens)}
            sampled = jax.tree.map(lambda x, new: x.at[done].set(new[0]), earlier, sampled)
            return (
                Results(sampled, done + 1, hidden),
                stores,
                batch._replace(tokens=tokens, **following),
                goes_on,
            )

        model = self._model(weights)
        types = jax.eval_shape(model._embedded, batch.tokens[None], batch.layout.positions[None])
        nothing = Sampled.zeros(model._config.vocabulary_size, MOST_STEPS, len(batch.sources))
        start = Results(
            nothing,
            jnp.int32(0),
            jnp.zeros(types.shape[1:], jnp.promote_types(types.dtype, jnp.float32)),
        )
        results, stores, *_ = jax.lax.while_loop(
            lambda state: state[-1], take_step, (start, stores, batch, True)
        )
        kinds = self._signature.blocks
        return self._at_home(results), [k.in_place(x) for k, x in zip(kinds, stores, strict=True)]

    def _model(self, weights: Weights) -> Decoder:
        return self._signature.structure.unflatten(weights)  # type: ignore[no-any-return]

    def _at_home(self, value: Any) -> Any:
        return pinned(value, self._signature.home)

    def _embedded(self, weights: Weights, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        model = self._model(weights)
        # On the CPU, jax 0.10 would widen a whole bfloat16 table ahead of the loop, for one row.
        model.embed, tokens = jax.lax.optimization_barrier((model.embed, tokens))
        return model._embedded(tokens[None], positions[None])

    def _logits(self, weights: Weights, x: jax.Array, adapters: Adapters, numbers: Any) -> Any:
        model = adapted(self._model(weights), adapters, numbers)
        return self._at_home(model._logits(model.after_layers(x)))

    def _last_logits(
        self, weights: Weights, x: jax.Array, sources: Any, numbers: Any, adapters: Adapters
    ) -> tuple[jax.Array, jax.Array]:
        """Also gives `x`, from which a prompt is scored."""
        x = self._at_home(x[0])
        logits = self._logits(weights, x[sources], adapters, numbers[sources])
        return logits, self._at_home(x.astype(jnp.promote_types(x.dtype, jnp.float32)))

    def _sampled(self, logits: jax.Array, rows: Rows, count: Any) -> Any:
        sampled = jax.tree.map(lambda x: x[None], sampler.sample(logits, rows, count))
        return self._at_home((sampled, jnp.int32(1)))

    def _scores(
        self, weights: Weights, x: Any, tokens: Any, adapters: Adapters, number: Any
    ) -> Any:
        logits = self._logits(weights, x.astype(self._model(weights).dtype), adapters, number)
        return self._at_home(sampler.scores(logits, tokens))

    def _encoded(
        self,
        weights: Weights,
        stores: list[BlockStores],
        features: Any,
        seat: Any,
        adapters: Adapters,
        number: Any,
    ) -> list[BlockStores]:
        """With the encoder's keys and values at a seat."""
        found = iter(adapted(self._model(weights), adapters, number)._encoded(features[None]))

        def put(held: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(held, new.astype(held.dtype), seat, 0)

        def filled(state: State, store: Any) -> Any:
            return (
                jax.tree.map(put, store, PagedCache(*next(found)))
                if isinstance(state, Encoded)
                else store
            )

        pairs = zip(self._signature.blocks, stores, strict=True)
        return [kind.in_place(tuple(map(filled, kind.states, own))) for kind, own in pairs]


programs_for: Callable[[Signature], Programs] = functools.lru_cache(maxsize=16)(Programs)


def _within(adapters: Adapters, block: int) -> dict[str, Factors]:
    prefix = f"layers.{block}."
    return {path[len(prefix) :]: x for path, x in adapters.items() if path.startswith(prefix)}
