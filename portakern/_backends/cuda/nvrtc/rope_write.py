"""Plans and launches `rope_write.cu`: RoPE, and the write of new keys and values into a cache."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from portakern._backends.cuda import limits
from portakern._backends.cuda.nvrtc import launcher
from portakern._backends.cuda.nvrtc.program import program, stored
from portakern.extend import Call, Kernel, rope_frequencies


def _supports(call: Call) -> str | None:
    if reason := launcher.objection(call):
        return reason
    query, key, value, keys, values, positions, _ = call.arrays
    if any(array.dtype != query.dtype for array in (key, value, keys, values)):
        return "it takes heads and caches of one dtype"
    if query.shape[2] != key.shape[2] or query.shape[1] + key.shape[1] > launcher.LONGEST_SIDE:
        return f"it takes heads of one size, and at most {launcher.LONGEST_SIDE}"
    if (positions.dtype, positions.shape) != (np.int32, query.shape[:1]):
        return "it takes an int32 position for each token"
    dtypes = {scale.dtype.name for scale in call.options["norm_scales"] or ()}
    if len(dtypes) > 1 or not dtypes <= {*limits.HALVES, "float32"}:
        return "it takes norms of one dtype, of 16 or 32 bits"
    return None


def _frequencies(radians: np.ndarray) -> np.ndarray:
    """The words of a `Frequency` for each pair."""
    fraction, whole = np.modf(radians / math.tau % 1 * 2.0**32)
    return np.stack([whole.astype(np.uint32), fraction.astype(np.float32).view(np.uint32)], 1)


def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    places: jax.Array,
    *,
    scaling: Any,
    interleaved: bool,
    norm_scales: Any,
    epsilon: float,
    target: str,
) -> Sequence[jax.Array]:
    (tokens, heads, size), (pages, page_size, key_heads, _) = query.shape, keys.shape
    rotated = int(size * scaling.get("partial_rotary_factor", 1))
    radians, magnitude = rope_frequencies(scaling["rope_theta"], rotated, scaling)
    compiled = program(
        "rope_write",
        is_float16=query.dtype == np.float16,
        capacity=pages * page_size,
        heads=heads,
        key_heads=key_heads,
        head_size=size,
        pairs=len(radians),
        is_interleaved=interleaved,
        magnitude=float(magnitude),
        norm_scales=stored(norm_scales[0].dtype if norm_scales else query.dtype),
        epsilon=epsilon,
    )
    query_scale, key_scale = norm_scales or (None, None)
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "positions": positions,
        "places": places,
        "frequencies": _frequencies(radians) if len(radians) else None,
        "query_scale": query_scale,
        "key_scale": key_scale,
        "rotated_query": jax.ShapeDtypeStruct(query.shape, query.dtype),
        "keys": launcher.InPlace(keys),
        "values": launcher.InPlace(values),
    }
    grid = tokens, heads + key_heads
    return launcher.launch(compiled, target, arguments, grid=grid, threads=launcher.LANES)


KERNEL = Kernel(
    "rope_write",
    name=launcher.NAME,
    forward=_forward,
    options=("scaling", "interleaved", "norm_scales", "epsilon"),
    supports=_supports,
    configure=lambda call: [{"target": launcher.target_of(call)}],
    verify=True,
)
