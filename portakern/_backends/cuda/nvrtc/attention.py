"""`dot_product_attention` for a decoding step's few queries."""

from typing import Any

import jax

from portakern._backends.cuda import chips
from portakern._backends.cuda.nvrtc import decode, launcher
from portakern.extend import Call, Kernel

_MOST_QUERIES = 8
_LARGEST_HEAD, _HEAD_UNIT = 256, 8


def _supports(call: Call) -> str | None:
    if reason := launcher.objection(call):
        return reason
    query, key, value = call.arrays
    if query.shape[1] > _MOST_QUERIES:
        return f"it takes at most {_MOST_QUERIES} queries"
    if decode.row_tiles(query, decode.Cache(key, value))[1] > launcher.LONGEST_SIDE:
        return f"it takes at most {launcher.LONGEST_SIDE} tiles of query heads"
    return head_objection(call, key, value)


def head_objection(call: Call, keys: Any, values: Any) -> str | None:
    if any(a.shape[3] % _HEAD_UNIT or a.shape[3] > _LARGEST_HEAD for a in (keys, values)):
        return f"it takes heads of a multiple of {_HEAD_UNIT} up to {_LARGEST_HEAD}"
    return None if isinstance(call.options["scale"], float) else "it takes a constant scale"


def configure(call: Call) -> list[dict[str, Any]]:
    # Two blocks fit on a multiprocessor, and a part-filled second wave would idle the rest.
    target, multiprocessors = launcher.target_of(call), chips.chip_of(call).multiprocessors
    return [{"target": target, "blocks": each * multiprocessors} for each in (2, 1, 4)]


def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    is_causal: bool,
    local_window_size: tuple[int, int] | None,
    query_offset: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
    logits_soft_cap: float | None,
    return_residual: bool,
    **rest: Any,
) -> Any:
    behind, ahead = local_window_size or (decode.UNBOUNDED, decode.UNBOUNDED)
    results = decode.attend(
        query,
        decode.Cache(key, value),
        behind=behind,
        ahead=min(ahead, 0) if is_causal else ahead,
        soft_cap=logits_soft_cap,
        query_offsets=None if isinstance(query_offset, int) else query_offset,  # an int is 0
        query_lengths=query_seq_lengths,
        key_lengths=key_value_seq_lengths,
        **rest,
    )
    return results if return_residual else results[0]


KERNEL = Kernel(
    "dot_product_attention",
    name=launcher.NAME,
    forward=_forward,
    options=(
        "scale",
        "is_causal",
        "query_seq_lengths",
        "key_value_seq_lengths",
        "local_window_size",
        "return_residual",
        "query_offset",
        "logits_soft_cap",
        "sinks",
    ),
    supports=_supports,
    configure=configure,
    verify=True,
)
