"""Attention and its gradient on the CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library, mods
from portakern.extend import Call, Kernel, dropout_threshold, needs_gradient

_UNBOUNDED = 2**60
_MOST_KEYS = 2**31 - 1


def _supports(call: Call) -> str | None:
    keys = call.arrays[1].shape[1]
    if isinstance(keys, int) and keys > _MOST_KEYS:
        return f"it takes at most {_MOST_KEYS} keys"
    return library.objection(call, call.arrays) or mods.objection(call.options)


def _call(
    handler: str,
    results: Any,
    arrays: Any,
    more: Any,
    options: dict[str, Any],
    wanted: list[bool] | None = None,
) -> Any:
    """Lays the call out as `CallReader` in the C++ reads it."""

    def traced(name: str, dtype: Any = None) -> Any:
        value = options[name]
        return value.astype(dtype or value.dtype) if isinstance(value, jax.Array) else None

    optional = [
        traced("mask"),
        traced("query_seq_lengths"),
        traced("key_value_seq_lengths"),
        traced("query_offset"),
        *(options["segment_ids"] or (None, None)),
        traced("sinks", jnp.float32),
        traced("dropout_key"),
        traced("scale"),
    ]
    left, right = options["local_window_size"] or (_UNBOUNDED, _UNBOUNDED)
    return library.call(
        handler,
        results,
        *arrays,
        *(array for array in optional if array is not None),
        *more,
        *mods.operands(options),
        **mods.programs(options, wanted),
        present=np.int64(sum(1 << i for i, array in enumerate(optional) if array is not None)),
        scale=np.float32(options["scale"] if optional[-1] is None else 0),
        soft_cap=np.float32(options["logits_soft_cap"] or 0),
        window_left=np.int64(left),
        window_right=np.int64(min(right, 0) if options["is_causal"] else right),
        dropout_threshold=np.uint32(dropout_threshold(options["dropout_rate"])),
        dropout_scale=np.float32(1 / (1 - options["dropout_rate"])),
    )


def _forward(query: Any, key: Any, value: Any, **options: Any) -> Any:
    types = [
        jax.ShapeDtypeStruct((*query.shape[:3], value.shape[3]), query.dtype),
        jax.ShapeDtypeStruct(query.shape[:3], jnp.float32),
    ]
    out, residual = _call("attention", types, (query, key, value), (), options)
    return (out, residual) if options["return_residual"] else out


def _backward(cotangent: Any, saved: Any, *arrays: Any, **options: Any) -> Any:
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    operands, tree = jax.tree.flatten((options["bias"], options["score_mod"]))
    wanted = needs_gradient("bias") + needs_gradient("score_mod")
    pairs = list(zip(operands, wanted, strict=True))
    types += [jax.ShapeDtypeStruct(a.shape if flag else (0,), jnp.float32) for a, flag in pairs]
    found = _call("attention_backward", types, arrays, (*saved, cotangent), options, wanted)
    d_operands = [
        gradient.astype(array.dtype) if flag else jnp.zeros_like(array)
        for gradient, (array, flag) in zip(found[3:], pairs, strict=True)
    ]
    d_bias, d_mod = jax.tree.unflatten(tree, d_operands)
    return *found[:3], d_bias, _sinks_gradient(options["sinks"], cotangent, *saved), d_mod


def _sinks_gradient(sinks: Any, cotangent: Any, out: Any, residual: Any) -> Any:
    if sinks is None:
        return None
    weights = jnp.where(residual == -jnp.inf, 0, jnp.exp(sinks.astype(jnp.float32) - residual))
    expected = (cotangent.astype(jnp.float32) * out).sum(-1)
    return -(weights * expected).sum((0, 1)).astype(sinks.dtype)


KERNEL = Kernel(
    "dot_product_attention",
    name="native",
    forward=_forward,
    backward=_backward,
    options=(
        "bias",
        "mask",
        "scale",
        "is_causal",
        "query_seq_lengths",
        "key_value_seq_lengths",
        "local_window_size",
        "return_residual",
        "query_offset",
        "logits_soft_cap",
        "dropout_rate",
        "dropout_key",
        "segment_ids",
        "sinks",
        *mods.NAMES[1:],
    ),
    supports=_supports,
)
