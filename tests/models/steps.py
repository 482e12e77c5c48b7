"""Runs and explains the step that `generate` compiles."""

import jax
import numpy as np
from dispatch.helpers import compiled

import portakern as pk
from portakern.models._session import signature_of


def two_steps(model):
    """The logits after three tokens of each of two sequences, and after a fourth."""
    signature = signature_of(model, batch=2, positions=4)

    def run(weights, tokens):
        caches = jax.tree.map(lambda kind: np.zeros(kind.shape, kind.dtype), signature.caches)
        zeros = np.zeros(2, np.int32)
        first, caches = signature.step(weights, caches, tokens[:3], zeros, zeros + 2)
        return first, signature.step(weights, caches, tokens[3:], zeros + 3, zeros)[0]

    arguments = jax.tree.leaves(model), np.arange(8, dtype=np.int32).reshape(4, 2)
    return np.stack(compiled(run, *arguments)(*arguments))


def kernels(model):
    """Of the ops that a step calls itself, in order."""
    signature = signature_of(model, batch=1, positions=1)
    records = pk.explain(signature.step, *signature.examples(1))
    return [(record.op, record.kernel) for record in records if record.inside is None]
