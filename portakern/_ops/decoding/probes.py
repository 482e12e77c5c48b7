"""The calls of the decoding ops that are tuned."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.decoding import cache, products
from portakern._ops.rope_scaling import Scaling
from portakern._trials.probe import Floats, Integers, Model, Probe


def _rope_write(query: Any, key: Any, held: Any, places: Any) -> Any:
    scaling = Scaling({"rope_theta": 1e4})
    return cache.rope_write(query, key, key, held, held, places, places, scaling=scaling)


def _qkv_projection(x: Any, query: Any, key: Any) -> Any:
    scale = jnp.ones(x.shape[-1], x.dtype)
    return products.qkv_projection(x, query, key, key, norm_scale=scale)


def _residual_matmul(x: Any, w: Any) -> jax.Array:
    return products.residual_matmul(x, w, x)


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    width, size = model.width, model.width // model.heads
    x, scale = Floats((1, width), dtype), Floats((width,), dtype)
    for format in ("int4", "int8"):
        square, narrow, up = (
            Floats((width, columns), format, width)
            for columns in (width, model.key_heads * size, model.hidden)
        )
        down = Floats((model.hidden, width), format, model.hidden)
        probe = functools.partial(Probe, typical=format == "int4")
        yield probe("qkv_projection", _qkv_projection, (x, square, narrow))
        yield probe("residual_matmul", _residual_matmul, (x, square))
        yield probe("residual_gated_mlp", products.residual_gated_mlp, (x, up, up, down, scale))
    # A short cache, since a probe donates nothing and so copies it.
    shapes = (1, model.heads), (1, model.key_heads), (1, 16, model.key_heads)
    arrays = (Floats((*shape, size), dtype) for shape in shapes)
    yield Probe("rope_write", _rope_write, (*arrays, Integers(1, 16)))
