"""The calls of `write_cache` and `paged_attention` that are tuned."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.paged.attention import paged_attention
from portakern._ops.paged.cache import PagedCache
from portakern._ops.paged.write import write_cache
from portakern._trials.probe import Floats, Model, Probe

_PAGE_SIZE = 16


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    """The newest tokens of one sequence that fills the context."""
    size, pages = model.width // model.heads, model.context // _PAGE_SIZE
    stored = Floats((pages, _PAGE_SIZE, model.key_heads, size), dtype)

    def cache(key: jax.Array) -> PagedCache:
        return PagedCache(*map(stored, jax.random.split(key)))

    def table(key: jax.Array) -> jax.Array:
        return jnp.arange(pages, dtype=jnp.int32)[None, ::-1]

    for rows in model.rows:
        lengths = [functools.partial(_length, count) for count in (model.context, rows)]
        query, new = (Floats((rows, n, size), dtype) for n in (model.heads, model.key_heads))
        yield Probe("write_cache", write_cache, (cache, new, new, table, *lengths))
        yield Probe("paged_attention", paged_attention, (query, cache, table, *lengths))


def _length(count: int, key: Any) -> jax.Array:
    return jnp.full(1, count, jnp.int32)
