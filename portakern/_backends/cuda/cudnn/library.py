"""What each cuDNN takes on each chip, and JAX's binding for it.

The limits are those of the support matrix in cuDNN's "Attention" page, with the versions at which
its frontend library stops refusing them.
"""

import inspect
from typing import Any

import jax.numpy as jnp

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import chips
from portakern._compat import CUDNN, lacking, private

_OLDEST, _FAULTY = 9_00_00, (9_10_00, 9_10_01)
_B300 = 103
_HEAD_UNIT, _USUAL_HEAD, _WIDE_HEAD = 8, 128, 256
_LATENT_HEADS = (192, 128)  # DeepSeek's, the one pair of unequal sizes


def objection(chip: chips.Chip) -> str | None:
    if reason := lacking(CUDNN):
        return reason
    try:
        version = _version()
    except (RuntimeError, SystemError):  # the second is from a CUDA plugin that cannot load it
        return "cuDNN is not installed"
    if version < _OLDEST:
        return f"it needs cuDNN 9 or later, not {version}"
    if version in _FAULTY:
        return "attention is faulty in cuDNN 9.10.0 and 9.10.1"
    if chip.capability == _B300 and version < 9_11_00:
        return f"it needs cuDNN 9.11 or later on {chip}, not {version}"
    return None


def largest_head(chip: chips.Chip) -> int:
    since = {9: _OLDEST, 10: 9_09_00}.get(chip.capability // 10, 9_10_02)
    return _WIDE_HEAD if _version() >= since else _USUAL_HEAD


def head_settings(chip: chips.Chip, key_size: int, value_size: int) -> dict[str, Any]:
    """The sizes to pad the heads to, and whether cuDNN has their gradients."""
    has_latent = chip.capability // 10 in (9, 10) and _version() >= 9_11_00
    if has_latent and (key_size, value_size) == _LATENT_HEADS:
        return {"key_size": key_size, "value_size": value_size, "gradients": True}
    size = round_up(max(key_size, value_size), _HEAD_UNIT)
    gradients = size <= _USUAL_HEAD or chip.capability == chips.HOPPER
    return {"key_size": size, "value_size": size, "gradients": gradients}


def run(
    direction: str,
    arrays: tuple[Any, Any, Any],
    *,
    scale: float,
    is_causal: bool,
    window: int | None,
    lengths: tuple[Any, Any] | None,
    bias: Any,
    **more: Any,
) -> Any:
    """Calls "fwd" or "bwd". `window` counts the query's own position."""
    # `jax.nn` rounds the residual to 16 bits, and needs devices that a kernel is not given.
    function = private(f"_dot_product_attention_{direction}_impl")
    unused = jnp.zeros(0, arrays[0].dtype)
    mask_type = "_".join(["PADDING"] * (lengths is not None) + ["CAUSAL"] * is_causal)
    arguments = {
        **dict(zip(("query", "key", "value"), arrays, strict=True)),
        **dict(zip(("q_seqlen", "kv_seqlen"), lengths or (unused, unused), strict=True)),
        **dict.fromkeys(("q_offsets", "kv_offsets", "page_table_k", "page_table_v"), unused),
        "bias": unused if bias is None else bias,
        "scale": scale,
        "seed": 42,  # JAX's own; there is no dropout
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),  # the second asks for the bias's gradient
        "mask_type": private("MaskType")[mask_type or "NO_MASK"],
        "layout": private("AttentionLayout").BTNH.value,
        "sliding_window_length": window,
    }
    if "score_mod" in inspect.signature(function).parameters:
        arguments |= {"score_mod": None, "score_mod_args": ()}
    return function(**arguments, **more)


def sources() -> list[str]:
    try:
        return [f"cuDNN {_version()}"]
    except (ImportError, RuntimeError, SystemError):  # `objection` says why
        return []


def _version() -> int:
    return private("check_cudnn_version")()
