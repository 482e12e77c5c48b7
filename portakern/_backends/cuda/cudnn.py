"""Attention in cuDNN, for the calls in which it has exactly the op's meaning.

That rules out whatever can hide every key from a query, since cuDNN promises no zeros there:
biases, masks, lengths, and windows that run past the keys.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from portakern._backends.cuda import limits
from portakern._compat import CUDNN, lacking, private
from portakern.extend import Call, Kernel

# Ampere, Ada, Hopper and Blackwell. A kernel is told its chip's name and not its capability.
_CHIPS = re.compile(
    r"\b(A(2|10G?|16|30|40|100|800)|L(4|20|40S?)|G?H(20|100|200|800)|G?B[123]00"
    r"|GeForce RTX [345]0\d0|RTX A\d{3,4}|Ada|Blackwell)\b"
)
_OLDEST_CUDNN = 9_00_00
_LARGEST_HEAD, _HEAD_UNIT = 128, 8
_MOST_BLOCKS = 65_535  # the batch and the heads are axes of CUDA's grid


def _supports(call: Call) -> str | None:
    if not _CHIPS.search(call.chip or ""):
        return f"it needs an Ampere or later GPU, not {call.chip or 'an unknown chip'}"
    if reason := limits.objection(call, limits.HALVES) or limits.scale_objection(call):
        return reason
    (batch, queries, heads, size), (_, keys, _, value_size) = (a.shape for a in call.arrays[::2])
    if size != value_size or size % _HEAD_UNIT or size > _LARGEST_HEAD:
        return f"it takes one head size, a multiple of {_HEAD_UNIT} up to {_LARGEST_HEAD}"
    if min(queries, keys) == 1:
        return "it takes more than one query and one key"
    if max(batch, heads) > _MOST_BLOCKS:
        return f"it takes at most {_MOST_BLOCKS} sequences and heads"
    window = call.options["local_window_size"]
    if window and not call.options["is_causal"] and window[1] != 0:
        return "it takes only windows that end at the query"
    if window and min(window) < 0:
        return "it takes only windows that hold the query"
    if (window or call.options["is_causal"]) and queries > keys:
        return "it takes a causal mask only with no more queries than keys"
    return _library_objection()


def _library_objection() -> str | None:
    if reason := lacking(CUDNN):
        return reason
    try:
        version = private("check_cudnn_version")()
    except (RuntimeError, SystemError):  # the second is from a CUDA plugin that cannot load it
        return "cuDNN is not installed"
    return None if version >= _OLDEST_CUDNN else f"it needs cuDNN 9 or later, not {version}"


def _run(function: Callable[..., Any], arrays: Any, options: dict[str, Any], **more: Any) -> Any:
    # `jax.nn` rounds the residual to 16 bits, and needs devices that a kernel is not given.
    masks, window = private("MaskType"), options["local_window_size"]
    is_causal = options["is_causal"] or window
    unused = ("bias", "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets", "page_table_k")
    arguments = {
        **dict(zip(("query", "key", "value"), arrays, strict=True)),
        **dict.fromkeys((*unused, "page_table_v"), jnp.zeros(0, arrays[0].dtype)),
        "scale": options["scale"],
        "seed": 42,  # JAX's own; there is no dropout
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # no bias, and no gradient in one
        "mask_type": masks.CAUSAL if is_causal else masks.NO_MASK,
        "layout": private("AttentionLayout").BTNH.value,
        # cuDNN counts the query's own position.
        "sliding_window_length": min(window[0] + 1, arrays[1].shape[1]) if window else None,
    }
    if "score_mod" in inspect.signature(function).parameters:
        arguments |= {"score_mod": None, "score_mod_args": ()}
    return function(**arguments, **more)


def _forward(*arrays: Any, return_residual: bool, **options: Any) -> Any:
    function = private("_dot_product_attention_fwd_impl")
    results = _run(function, arrays, options, is_training=return_residual)
    return (results[0], results[1].mT) if return_residual else results[0]


def _backward(cotangent: Any, saved: Any, *arrays: Any, **options: Any) -> tuple[Any, ...]:
    out, residual = saved
    known = {"activation": residual.mT, "fwd_output": out, "grad_output": cotangent}
    return tuple(_run(private("_dot_product_attention_bwd_impl"), arrays, options, **known))


KERNEL = Kernel(
    "dot_product_attention",
    name="cudnn",
    forward=_forward,
    backward=_backward,
    options=("scale", "is_causal", "local_window_size", "return_residual"),
    supports=_supports,
    priority=1,
    verify=True,
)
