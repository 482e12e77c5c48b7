"""Keys and values in pages, which any sequence can be given."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops import arguments as check
from portakern._ops.attention.checks import POSITION_LIMIT
from portakern.device._placement import Placement, placement, zeros_on

# FP8 is kept as its bits, because XLA's CPU scatter widens a whole array of 8-bit floats.
CODES = {"int8": jnp.dtype(jnp.int8), "fp8": jnp.dtype(jnp.uint8)}
LEVELS = {"int8": jnp.dtype(jnp.int8), "fp8": jnp.dtype(jnp.float8_e4m3fn)}
LARGEST_CODE = {"int8": 127, "fp8": 448}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PagedCache:
    """A pool of pages, each with the keys and values of a few neighbouring tokens. It is a pytree.

    Every leaf is indexed by page, token and head, on every device. So `jax.tree.map` can copy a
    page, and one sharding fits them all.

    Attributes:
      keys: [pages, page_size, key_heads, head_dim]: floats, int8, or for "fp8" the bits of
        float8_e4m3fn as uint8.
      values: [pages, page_size, key_heads, value_dim], likewise.
      key_scales: None, or float32 [pages, page_size, key_heads, 1], which multiply the codes.
      value_scales: likewise.
    """

    keys: jax.Array
    values: jax.Array
    key_scales: jax.Array | None = None
    value_scales: jax.Array | None = None

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        key_heads: int,
        head_dim: int,
        *,
        device: Placement,
        dtype: Any,
        value_dim: int | None = None,
        format: str | None = None,
    ) -> "PagedCache":
        """A cache of zeros.

        >>> pk.PagedCache.empty(64, 16, 2, 128, device="cpu", dtype="bfloat16", format="int8")
        PagedCache(int8, pages=64, page_size=16, key_heads=2, head_dim=128, value_dim=128)

        Args:
          pages: how many there are, for all the sequences together.
          page_size: the tokens in a page. A multiple of 16 suits every kernel.
          key_heads: the heads of the keys and of the values.
          head_dim: the size of a key.
          device: a device, a mesh to replicate on, or a sharding. That may split only the heads,
            as `P(None, None, "model")` does.
          dtype: the floats that are stored if there is no `format`. It need not be the query's.
          value_dim: the size of a value. None is `head_dim`.
          format: None, or "int8" or "fp8" for 8-bit codes with a scale for each token and head.
        """
        value_dim = head_dim if value_dim is None else value_dim
        names = ("pages", "page_size", "key_heads", "head_dim", "value_dim")
        sizes = (pages, page_size, key_heads, head_dim, value_dim)
        for name, size in zip(names, sizes, strict=True):
            if not check.is_integer(size) or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}.")
        leading = int(pages), int(page_size), int(key_heads)
        _check_capacity(*leading[:2])
        if format not in (None, *CODES):
            raise ValueError(f"format must be None, 'int8' or 'fp8'; got {format!r}.")
        floats = _as_float_dtype(dtype)
        stored = CODES[format] if format else floats
        types = [((*leading, int(size)), stored) for size in (head_dim, value_dim)]
        types += [((*leading, 1), jnp.dtype(jnp.float32))] * (2 if format else 0)
        sharding = placement(device)
        _check_sharding(sharding, types[0][0])
        return cls(*(zeros_on(sharding, shape, kind) for shape, kind in types))

    @property
    def pages(self) -> int:
        return self.keys.shape[-4]

    @property
    def page_size(self) -> int:
        return self.keys.shape[-3]

    @property
    def format(self) -> str | None:
        return next((name for name, codes in CODES.items() if self.keys.dtype == codes), None)

    def __repr__(self) -> str:
        if getattr(self.keys, "ndim", None) != 4:  # A pytree's leaves may be anything.
            return f"PagedCache({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"
        return (
            f"PagedCache({self.format or self.keys.dtype}, pages={self.pages}, "
            f"page_size={self.page_size}, key_heads={self.keys.shape[2]}, "
            f"head_dim={self.keys.shape[3]}, value_dim={self.values.shape[3]})"
        )


def as_cache(cache: Any) -> PagedCache:
    """Checks one that may have been put together by hand."""
    if not isinstance(cache, PagedCache):
        raise ValueError(
            f"cache must be a PagedCache, as PagedCache.empty makes; got {type(cache).__name__}."
        )
    cache = jax.tree.map(functools.partial(check.as_array, "each leaf of cache"), cache)
    keys, values, *scales = vars(cache).values()
    got = ", ".join(f"{k} {check.describe(v)}" for k, v in vars(cache).items() if v is not None)
    is_ranked = all(getattr(array, "ndim", None) == 4 for array in (keys, values))
    if not is_ranked or keys.shape[:3] != values.shape[:3] or keys.dtype != values.dtype:
        raise ValueError(
            "cache must have keys and values of one dtype, laid out as (pages, page_size, heads, "
            f"head_dim); got {got}."
        )
    if any(size == 0 for size in (*keys.shape, *values.shape)):
        raise ValueError(f"cache must have no empty dimension; got {got}.")
    _check_capacity(cache.pages, cache.page_size)
    wanted = ((*keys.shape[:3], 1), jnp.float32) if cache.format else None
    if any((None if each is None else (each.shape, each.dtype)) != wanted for each in scales):
        raise ValueError(
            "cache must have float32 scales (pages, page_size, heads, 1) if it holds int8 or "
            f"uint8, and otherwise none; got {got}."
        )
    if not cache.format:
        check.check_float("cache.keys", keys)
    return cache


def _check_capacity(pages: Any, page_size: Any) -> None:
    if isinstance(tokens := pages * page_size, int) and tokens > POSITION_LIMIT:
        raise ValueError(f"pages * page_size must be below 2**30, got {pages} * {page_size}.")


def _as_float_dtype(dtype: Any) -> Any:
    try:
        name = None if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name not in ("float32", "bfloat16", "float16", "float64"):
        raise ValueError(
            f"dtype must be float32, bfloat16, float16 or float64, got {dtype!r}. For 8 bits, also "
            "pass format='int8' or format='fp8'."
        )
    return jnp.dtype(name)


def _check_sharding(sharding: Any, shape: tuple[int, ...]) -> None:
    """Any other split would be gathered whole at every call."""
    shard = sharding.shard_shape(shape)
    if (*shard[:2], shard[3]) != (*shape[:2], shape[3]):
        raise ValueError(
            "device may split only the heads of (pages, page_size, heads, head_dim), as "
            f"P(None, None, 'model') does; got {sharding}. For a pool on each device, call the ops "
            "under jax.shard_map."
        )
