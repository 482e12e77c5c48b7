"""The engine's arrays on the device, and the calls that advance them."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from portakern._dispatch import explain
from portakern._dispatch.choice import fingerprint
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.site import batch_invariant
from portakern._dispatch.tuning import verification
from portakern._ops.paged import PagedCache
from portakern._ops.paged.attention import paged_attention
from portakern.device._detection import platform_of
from portakern.device._placement import zeros_on
from portakern.models._blocks.decoder import Decoder
from portakern.models._engine.adapters import Factors
from portakern.models._engine.batch import Batch
from portakern.models._engine.cache import window_of
from portakern.models._engine.placement import home_of, mesh_axes, sharding_of
from portakern.models._engine.pools import Pools
from portakern.models._engine.programs import (
    MOST_STEPS,
    BlockKind,
    Results,
    Signature,
    programs_for,
)
from portakern.models._engine.request import PAGE_SIZE
from portakern.models._engine.sampler import Sampled
from portakern.models._state import Encoded, Latent, Recurrent, State, states_in

_SCORED_AT_ONCE = 64  # tokens of a prompt, each of which takes a row of logits


class Runner:
    def __init__(
        self, model: Decoder, pools: Pools, cache_format: str | None, is_invariant: bool
    ) -> None:
        self.home, self._is_invariant = home_of(model), is_invariant
        self._structure: Any
        self.weights, self._structure = jax.tree.flatten(model)
        self.adapters: dict[str, Factors] = {}
        numbered = self._structure.unflatten(range(len(self.weights)))
        self.stores, kinds, places, split = [], [], [], mesh_axes(model)
        kernels = fingerprint()
        for leaves, structure in map(jax.tree.flatten, numbered.layers):
            states = states_in(structure)
            own = tuple(self._empty(x, pools, model.dtype, cache_format, split) for x in states)
            shardings = tuple(leaf.sharding for leaf in jax.tree.leaves(own))
            self.stores.append(own)
            kinds.append(BlockKind(structure, states, shardings, kernels))
            places.append(tuple(leaves))
        self.programs = programs_for(
            Signature(self._structure, tuple(kinds), tuple(places), self.home)
        )
        self._is_staged = self._lacks_kernels(model.dtype)
        self.most_steps = 1 if self._is_staged else MOST_STEPS

    @property
    def model(self) -> Decoder:
        return self._structure.unflatten(self.weights)  # type: ignore[no-any-return]

    def run(self, batch: Batch, *, is_adapted: bool) -> Results:
        """The device may still be finding the results."""
        step = self.programs.in_stages if self._is_staged else self.programs.whole
        with batch_invariant(self._is_invariant):
            results, self.stores = step(
                self.weights, self.stores, batch, self._adapters(is_adapted)
            )
        return results

    def encode(self, features: np.ndarray, seat: int, adapter: int) -> None:
        adapters = self._adapters(adapter >= 0), np.int32([adapter])
        self.stores = self.programs.encode(
            self.weights, self.stores, features, np.int32(seat), *adapters
        )

    def score(self, hidden: np.ndarray, tokens: Sequence[int], adapter: int) -> Iterator[Sampled]:
        """Of each token, from the last block's result for the one before."""
        adapters = self._adapters(adapter >= 0), np.int32([adapter])
        for start in range(0, len(tokens), _SCORED_AT_ONCE):
            own = np.int32(tokens[start : start + _SCORED_AT_ONCE])
            padding = 0, _SCORED_AT_ONCE - len(own)
            x = np.pad(hidden[start : start + len(own)], (padding, (0, 0)))
            with batch_invariant(self._is_invariant):
                found = self.programs.score(self.weights, x, np.pad(own, padding), *adapters)
            yield from map(
                Sampled._make, zip(*(np.asarray(x)[: len(own)] for x in found), strict=True)
            )

    def replace_weights(self, model: Decoder) -> None:
        given, structure = jax.tree.flatten_with_path(model)
        for (path, new), old in zip(given, self.weights, strict=False):
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise ValueError(
                    f"model has {new.dtype}{list(new.shape)} at {name}, where the engine's has "
                    f"{old.dtype}{list(old.shape)}. Make a new engine for it."
                )
        if structure != self._structure:
            raise ValueError(
                "model must have the layers, settings and formats of the engine's own, and differ "
                "only in its weights' values. Make a new engine for it."
            )
        self.weights = jax.device_put([x for _, x in given], [x.sharding for x in self.weights])

    def _adapters(self, is_adapted: bool) -> dict[str, Factors]:
        return self.adapters if is_adapted else {}

    def _lacks_kernels(self, dtype: Any) -> bool:
        """Portable attention is most of what XLA would compile, and it would for every layer."""
        pages = (x for own in self.stores for x in own if isinstance(x, PagedCache))
        if (cache := next(pages, None)) is None:
            return False
        cache = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), cache)
        query = jax.ShapeDtypeStruct((1, *cache.keys.shape[2:]), dtype)
        table, lengths = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((1, 1), (1,)))
        platform = platform_of(min(self.home.addressable_devices, key=lambda device: device.id))
        with verification.waived():
            records = explain(paged_attention, query, cache, table, lengths, platform=platform)
        return records[0].kernel == PORTABLE

    def _empty(
        self,
        state: State,
        pools: Pools,
        dtype: Any,
        format: str | None,
        split: dict[str | None, Any],
    ) -> Any:
        if isinstance(state, Recurrent):
            assert pools.slots
            return tuple(
                zeros_on(
                    sharding_of(self.home, split.get(axis), 1),
                    (pools.slots.size, *shape),
                    own or dtype,
                )
                for shape, own, axis in state.held
            )
        if isinstance(state, Encoded):
            pages, format = (pools.seats.size, state.length), None
        else:
            pages = pools.pages[window_of(state)].size, PAGE_SIZE
        (heads, head_dim), _, axis = state.held[0]
        return PagedCache.empty(
            *pages,
            heads,
            head_dim,
            device=sharding_of(self.home, split.get(axis), 2),
            dtype=dtype,
            value_dim=1 if isinstance(state, Latent) else None,
            format=format,
        )
