"""The calls of `dot_product_attention` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.attention import dot_product_attention
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    size = model.width // model.heads
    for rows in model.rows:
        trains = rows == model.rows[-1]
        keys = rows if trains else model.context
        query = Floats((1, rows, model.heads, size), dtype)
        key = Floats((1, keys, model.key_heads, size), dtype)
        attend = functools.partial(dot_product_attention, is_causal=True, query_offset=keys - rows)
        yield Probe("dot_product_attention", attend, (query, key, key), 3 * trains)
