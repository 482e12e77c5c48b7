"""Runs and explains the step that `generate` compiles."""

import jax
import numpy as np
from dispatch.helpers import compiled

import portakern as pk
from portakern.models._blocks import fused
from portakern.models._engine.cache import PackedCache, Stores
from portakern.models._engine.programs import programs_for
from portakern.models._generate import _OneBatch
from portakern.models._state import states_in


def engine_of(model, batch=1, capacity=16):
    sizes = {"cache_tokens": batch * capacity, "max_requests": batch, "step_tokens": 512}
    return _OneBatch(model, **sizes, batch_invariant=False)


def decoding(engine):
    """The arguments of a decoding step."""
    return engine._runner.weights, engine._runner.stores, engine._batcher.batch([]), {}


def two_steps(model):
    """The logits after three tokens of each of two sequences, and after a fourth."""
    engine = pk.models.Engine(model, cache_tokens=32, max_requests=2, step_tokens=6)
    for first in (0, 1):
        engine.add(range(first, 6, 2), max_new_tokens=2, stop_tokens=())
    batches = []
    for _ in range(2):
        batches.append(engine._batcher.batch(parts := engine._scheduler.plan()))
        for request in (part.request for part in parts):
            engine._scheduler.advance(request, len(request.tokens))
            request.append(6 + request.id)

    def run(model, stores, batches):
        for batch in batches:
            positions = batch.layout.positions[None]
            x = model._embedded(batch.tokens[None], positions)
            for index, block in enumerate(model.layers):
                states = states_in(jax.tree.structure(block))
                cache = PackedCache(Stores(stores[index], states), batch.layout)
                with fused.decoding(True):
                    x, cache = block(x, positions, cache)
                stores[index] = cache.stores.values
            yield model._logits(model.after_layers(x[0, batch.sources]))

    arguments = model, engine._runner.stores, batches
    return np.stack(compiled(lambda *given: list(run(*given)), *arguments)(*arguments))


def kernels(model):
    """Of the ops that a step calls itself, in order."""
    programs_for.cache_clear()  # A test may have changed what fuses.
    return [(x.op, x.kernel) for x in engine_of(model)._explained() if x.inside is None]
