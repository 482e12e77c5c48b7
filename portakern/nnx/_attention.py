"""The attention layer, and the function that puts Flax's own on these kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from portakern._ops.matmul.rounding import check_compute_format
from portakern.device._placement import Placement, placement
from portakern.nnx import _arguments, _qwix
from portakern.nnx._attend import attend, given_mods
from portakern.nnx._convert import convert
from portakern.nnx._linear import LinearGeneral, shared_by_linears
from portakern.nnx._norms import LayerNorm
from portakern.nnx._placement import default_to, fitted, home_of, initialising


def attention_fn(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    promote_dtype: Any = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    compute_format: str | None = None,
) -> jax.Array:
    """`flax.nnx.dot_product_attention` on `pk.dot_product_attention`.

    Dropout drops the weights that Flax's would. `score_mod` and `mask_mod` are the op's, and
    `compute_format` is as in `pk.accelerate`. `module` (sowing the weights) and another
    `promote_dtype` raise.

    >>> layer = nnx.MultiHeadAttention(2, 8, attention_fn=pk.nnx.attention_fn, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 5, 8)), decode=False).shape
    (3, 5, 8)
    """
    ours = functools.partial(attend, compute_format=compute_format)
    return (nnx.dot_product_attention if _qwix.rounds_attention() else ours)(
        query=query,
        key=key,
        value=value,
        bias=bias,
        mask=mask,
        broadcast_dropout=broadcast_dropout,
        dropout_rng=dropout_rng,
        dropout_rate=dropout_rate,
        deterministic=deterministic,
        dtype=dtype,
        precision=precision,
        module=module,
        is_causal=is_causal,
        promote_dtype=promote_dtype,
        **given_mods(score_mod, mask_mod),
    )


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` on `pk.matmul` and `pk.nnx.attention_fn`.

    >>> layer = pk.nnx.MultiHeadAttention(4, 16, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 5, 16)), is_causal=True).shape
    (3, 5, 16)

    Args:
      num_heads: the number of query heads.
      in_features: the size of the input's last axis.
      *sizes: Flax's other positional arguments.
      rngs: as in Flax.
      attention_fn: as in Flax.
      device: where the parameters are made; None is JAX's default.
      score_mod: as in `pk.dot_product_attention`, unless a call gives its own.
      mask_mod: likewise.
      compute_format: as in `pk.accelerate`. Setting the attribute sets it on the projections.
      **options: Flax's other arguments. Those that end in `dot_general`, `dot_general_cls` or
        `promote_dtype` must keep their defaults.
    """

    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    compute_format = shared_by_linears("compute_format", check_compute_format)

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *sizes: Any,
        rngs: nnx.Rngs,
        attention_fn: Callable[..., jax.Array] = attention_fn,
        device: Placement | None = None,
        score_mod: Callable[..., Any] | None = None,
        mask_mod: Callable[..., Any] | None = None,
        compute_format: str | None = None,
        **options: Any,
    ) -> None:
        _arguments.check(options)
        with initialising(self, device, rngs) as keys:
            super().__init__(
                num_heads, in_features, *sizes, rngs=keys, attention_fn=attention_fn, **options
            )
        for name, mod in given_mods(score_mod, mask_mod).items():
            setattr(self, name, nnx.data(mod) if isinstance(mod, nnx.Module) else mod)
        for projection in (self.query, self.key, self.value, self.out):
            convert(projection, LinearGeneral)
        if compute_format is not None:  # Flax 0.12.8 would record the name in the graphdef.
            self.compute_format = compute_format
        for norm in (self.query_ln, self.key_ln):
            if norm is not None:
                convert(norm, LayerNorm)

    def __call__(
        self,
        *inputs: Any,
        score_mod: Callable[..., Any] | None = None,
        mask_mod: Callable[..., Any] | None = None,
        **options: Any,
    ) -> jax.Array:
        """Takes Flax's arguments, and the functions of `pk.dot_product_attention`."""
        decode = self.decode if options.get("decode") is None else options["decode"]
        if decode:
            # The cache's mask is the causal one. Flax 0.12.8 would also hide all keys but the
            # first, since it takes the new token to stand at position 0.
            options["is_causal"] = False
        layer, index = self, self.cache_index if decode else None
        given: dict[str, Any] = given_mods(
            score_mod or self.score_mod,
            mask_mod or self.mask_mod,
            None if index is None else index[...],
        )
        if self.attention_fn is attention_fn and (asked := vars(self.out).get("compute_format")):
            given["compute_format"] = asked
        if given:
            # Flax passes on no other arguments. This twin shares the layer's variables.
            layer = object.__new__(type(self))
            vars(layer).update(
                vars(self), attention_fn=functools.partial(self.attention_fn, **given)
            )
        # Outside jit, Flax makes the cache's indices and mask on the default device.
        with default_to(home_of(self.out)):
            return super(MultiHeadAttention, layer).__call__(*inputs, **options)

    def init_cache(
        self, input_shape: Any, dtype: Any = jnp.float32, *, device: Placement | None = None
    ) -> None:
        """As in Flax. The cache is made on `device`, or else where the parameters are."""
        sharding = home_of(self.out) if device is None else placement(device)
        with default_to(sharding):
            super().init_cache(input_shape, dtype)
        for cache in (self.cached_key, self.cached_value, self.cache_index):
            if cache is not None and sharding is not None:
                cache.set_value(jax.device_put(cache[...], fitted(sharding, cache.ndim)))
