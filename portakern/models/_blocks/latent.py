"""Multi-head latent attention, whose cache holds one short vector for each token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern.models._blocks.fused import branch
from portakern.models._blocks.settings import Layer
from portakern.models._blocks.weights import INTO_HEADS, in_layer, part
from portakern.models._family import Stored
from portakern.models._model import Parts
from portakern.models._state import Cache, KeyValues, Latent, NoCache, Rotary

_EPSILON = 1e-6  # of the two inner norms, whatever the config says


@dataclasses.dataclass(frozen=True)
class LatentSizes:
    """The settings' `latent`. Their `head_dim` is the part of a query that is rotated."""

    query_rank: int | None
    rank: int
    plain_dim: int
    value_dim: int
    interleaved: bool


class LatentAttention(nnx.Module):
    """Each head's key and value are products of the token's latent with `key_up` and `value_up`.

    All heads share the part of the key that is rotated.
    """

    def __init__(self, settings: Any, layer: Layer, make: Parts) -> None:
        sizes, features, heads = settings.latent, settings.features, settings.heads
        self.sizes, self.heads, self.head_dim = sizes, heads, sizes.plain_dim + settings.head_dim
        self.rotary = Rotary(settings.rope, sizes.interleaved)
        assert layer.scale is not None
        self.state = Latent(sizes.rank + settings.head_dim, layer.scale)
        bias, rank = settings.query_key_value_bias, sizes.query_rank
        self.query_down: Any = make.linear(features, rank, bias) if rank else None
        self.query_down_norm: Any = make.rms_norm(rank, _EPSILON) if rank else None
        self.query_up: Any = make.linear(rank, heads * self.head_dim) if rank else None
        self.query = None if rank else make.linear(features, heads * self.head_dim)
        self.down = make.linear(features, self.state.features, bias)
        self.down_norm = make.rms_norm(sizes.rank, _EPSILON)
        self.key_up = make.parameter(heads, sizes.rank, sizes.plain_dim)
        self.value_up = make.parameter(heads, sizes.rank, sizes.value_dim)
        self.out = make.linear(heads * sizes.value_dim, features, settings.out_bias)

    def __call__(
        self, x: jax.Array, positions: Any, cache: Cache | None = None, *, residual: Any = None
    ) -> tuple[jax.Array, Cache | None]:
        sizes = self.sizes
        if self.query is None:
            query = self.query_up(self.query_down_norm(self.query_down(x)))
        else:
            query = self.query(x)
        query = query.reshape(*x.shape[:2], self.heads, self.head_dim)
        query, turned_query = jnp.split(query, [sizes.plain_dim], -1)
        latent, turned_key = jnp.split(self.down(x)[:, :, None], [sizes.rank], -1)
        latent = self.down_norm(latent)
        turned_query, turned_key = (self.rotary(y, positions) for y in (turned_query, turned_key))
        key_up, value_up = (w.get_value().astype(x.dtype) for w in (self.key_up, self.value_up))
        if cache is None or isinstance(cache, NoCache):
            # With nothing to keep, the heads' own keys and values take a third of the work.
            key, value = (
                jnp.einsum("btr,nrh->btnh", latent[:, :, 0], w) for w in (key_up, value_up)
            )
            key = jnp.concatenate([key, jnp.where(True, turned_key, turned_query)], -1)
            query = jnp.concatenate([query, turned_query], -1)
            attend = KeyValues(self.heads, self.head_dim, scale=self.state.scale)
            out, cache = attend(query, key, value, positions, cache)
        else:
            # `key_up` moves to the query and `value_up` to the result, so only latents are read.
            query = jnp.concatenate([jnp.einsum("btnh,nrh->btnr", query, key_up), turned_query], -1)
            out, cache = self.state(query, jnp.concatenate([latent, turned_key], -1), cache)
            out = jnp.einsum("btnr,nrh->btnh", out[..., : sizes.rank], value_up)
        out = out.reshape(*x.shape[:2], self.heads * sizes.value_dim)
        return branch(self.out, out, residual=residual), cache


def _by_head(name: str, index: int) -> Stored:
    """One tensor has each head's rows of `key_up`, and then its rows of `value_up`."""
    return Stored(
        name,
        rows=part(index, lambda settings: (settings.latent.plain_dim, settings.latent.value_dim)),
        read=lambda both, settings: both.reshape(settings.heads, -1, both.shape[-1]),
        write=lambda both, _: both.reshape(-1, both.shape[-1]),
    )


def _as_floats(name: str, transposed: bool) -> Stored:
    return Stored(name, transposed=transposed, read=lambda floats, _: np.asarray(floats))


LATENT_WEIGHTS = (
    in_layer("attention.query_down", "self_attn.q_a_proj", "attn_q_a"),
    in_layer("attention.query_down_norm", "self_attn.q_a_layernorm", "attn_q_a_norm"),
    in_layer("attention.query_up", "self_attn.q_b_proj", "attn_q_b", INTO_HEADS),
    in_layer("attention.down", "self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    in_layer("attention.down_norm", "self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    # These are multiplied along either axis, which a quantized weight cannot be.
    *(
        in_layer(
            f"attention.{name}_up",
            _by_head("self_attn.kv_b_proj.weight", index),
            [
                _as_floats(f"attn_{name[0]}_b.weight", index == 0),
                _by_head("attn_kv_b.weight", index),
            ],
            ("key_heads", None, None),
            quantize=False,
        )
        for index, name in enumerate(("key", "value"))
    ),
)
