"""The paged cache's two ops on the CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library, mods
from portakern.extend import Call, Kernel

_UNBOUNDED = 2**31 - 1


def _supports(call: Call) -> str | None:
    cache, *new = call.arrays[:3] if call.op == "write_cache" else call.arrays[1::-1]
    floats = new if cache.format else (cache.keys, *new)
    return library.objection(call, floats) or mods.objection(call.options)


def _optional(array: Any, dtype: Any) -> Any:
    return array.astype(dtype).ravel() if isinstance(array, jax.Array) else np.zeros(0, dtype)


def _batch(cache: Any, batch: tuple[Any, ...], query_lengths: Any) -> list[Any]:
    """The operands that `PagedReader` in the C++ reads."""
    return [*jax.tree.leaves(cache), *batch, _optional(query_lengths, jnp.int32)]


def _write(cache: Any, key: Any, value: Any, *batch: Any, query_lengths: Any) -> Any:
    types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(cache)]
    operands = *_batch(cache, batch, query_lengths), key, value
    return library.call("write_cache", types, *operands, aliases={i: i for i in range(len(types))})


def _attend(
    query: Any,
    cache: Any,
    *batch: Any,
    query_lengths: Any,
    scale: Any,
    local_window_size: tuple[int, int] | None,
    logits_soft_cap: float | None,
    sinks: Any,
    return_residual: bool,
    **functions: Any,
) -> Any:
    types = [
        jax.ShapeDtypeStruct((*query.shape[:2], cache.values.shape[3]), query.dtype),
        jax.ShapeDtypeStruct(query.shape[:2], jnp.float32),
    ]
    left, right = local_window_size or (_UNBOUNDED, 0)
    results = library.call(
        "paged_attention",
        types,
        *_batch(cache, batch, query_lengths),
        query,
        _optional(sinks, jnp.float32),
        _optional(scale, jnp.float32),
        *mods.operands(functions),
        **mods.programs(functions),
        scale=np.float32(scale if isinstance(scale, float) else 0),
        soft_cap=np.float32(logits_soft_cap or 0),
        window_left=np.int32(left),
        window_right=np.int32(min(right, 0)),
    )
    return results if return_residual else results[0]


KERNELS = (
    Kernel(
        "write_cache", name="native", forward=_write, options=("query_lengths",), supports=_supports
    ),
    Kernel(
        "paged_attention",
        name="native",
        forward=_attend,
        options=(
            "query_lengths",
            "scale",
            "local_window_size",
            "logits_soft_cap",
            "sinks",
            "return_residual",
            "score_mod",
            "mask_mod",
        ),
        supports=_supports,
    ),
)
