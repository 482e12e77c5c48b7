"""Attention and its gradient in Mosaic GPU."""

from typing import Any

from portakern._backends.cuda import chips, hopper, limits
from portakern.extend import Call, Kernel

_LARGEST_HEAD = 256
_TILE = 2 * hopper.ROWS
_LEAST_SPLIT = 256  # keys; with fewer, starting a thread block costs more than it saves


def _head_size(query: Any, value: Any) -> int:
    return hopper.round_up(max(query.shape[3], value.shape[3]), hopper.WIDTH)


def _supports(call: Call) -> str | None:
    if reason := hopper.objection(call) or limits.scale_objection(call):
        return reason
    query, key, value = call.arrays
    if (size := _head_size(query, value)) > _LARGEST_HEAD:
        return f"it takes heads of at most {_LARGEST_HEAD}"
    return limits.size_objection(
        *((a.shape[0], hopper.round_up(a.shape[1], _TILE), a.shape[2], size) for a in (query, key))
    )


def _configure(call: Call) -> list[dict[str, int]]:
    """`splits` is 0 for the program that takes many queries."""
    query, key, value = call.arrays
    batch, keys, key_heads, _ = key.shape
    is_wide = _head_size(query, value) > 128
    if query.shape[1] * query.shape[2] // key_heads > hopper.ROWS:
        blocks = [(64, 2)] if is_wide else [(128, 2), (64, 4)]
        return [{"key_block": block, "stages": stages, "splits": 0} for block, stages in blocks]
    # Two thread blocks fit on a multiprocessor, and a part-filled second wave would idle the rest.
    multiprocessors = chips.chip_of(call).multiprocessors
    wanted = (n * multiprocessors // (batch * key_heads) for n in (2, 1, 4))
    counts = dict.fromkeys(max(min(count, keys // _LEAST_SPLIT), 1) for count in wanted)
    return [{"key_block": 64, "stages": 2, "splits": count} for count in counts]


def _forward(*arrays: Any, key_block: int, stages: int, splits: int, **options: Any) -> Any:
    from portakern._backends.cuda.mosaic.attention_forward import decode, prefill

    sizes = {"size": _head_size(arrays[0], arrays[2]), "key_block": key_block, "stages": stages}
    if splits:
        results = decode(arrays, options, splits=splits, **sizes)
    else:
        results = prefill(arrays, options, **sizes)
    return results if options["return_residual"] else results[0]


def _backward(cotangent: Any, saved: Any, *arrays: Any, **options: Any) -> Any:
    from portakern._backends.cuda.mosaic.attention_backward import gradients

    return gradients(cotangent, saved, arrays, options, _head_size(arrays[0], arrays[2]))


KERNEL = Kernel(
    "dot_product_attention",
    name=hopper.NAME,
    forward=_forward,
    backward=_backward,
    options=(
        "scale",
        "is_causal",
        "query_seq_lengths",
        "key_value_seq_lengths",
        "local_window_size",
        "return_residual",
        "query_offset",
        "logits_soft_cap",
        "segment_ids",
        "sinks",
    ),
    supports=_supports,
    configure=_configure,
    verify=True,
)
