"""Attention and its gradient in Mosaic GPU."""

from typing import Any

import jax

from portakern._backends.blockwise import mods
from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import chips, limits, tiling
from portakern._backends.cuda.tiling import ROWS, WIDTH
from portakern.extend import Call, Kernel

_LARGEST_HEAD = 256
_LEAST_SPLIT = 512  # keys; with fewer, a thread block costs more than it saves
_LACKING = ("pow", "log1p")


def head_size(*arrays: Any) -> int:
    return round_up(max(array.shape[-1] for array in arrays), WIDTH)


def objection(call: Call, *by_head: Any) -> str | None:
    """What rules out attention over any kind of keys."""
    if reason := tiling.objection(call) or limits.scale_objection(call):
        return reason
    if head_size(*by_head) > _LARGEST_HEAD:
        return f"it takes heads of at most {_LARGEST_HEAD}"
    read = jax.tree.leaves([call.options.get(name) for name in ("bias", "mask", *mods.NAMES)])
    return mods.objection(mods.given(call.options), _LACKING) or limits.size_objection(
        *(array.shape for array in read)
    )


def key_block(call: Call, size: int) -> int:
    """Fewer keys leave registers for wide heads and for what a mod reads, but `wgmma` needs 64."""
    is_tight = size > (WIDTH if mods.given(call.options) else 128)
    return 32 if is_tight and not tiling.has_wgmma(chips.chip_of(call).capability) else 64


def _supports(call: Call) -> str | None:
    if reason := objection(call, *call.arrays):
        return reason
    size = head_size(*call.arrays)
    return limits.size_objection(
        *((a.shape[0], round_up(a.shape[1], 2 * ROWS), a.shape[2], size) for a in call.arrays[:2])
    )


def _configure(call: Call) -> list[dict[str, int]]:
    """`splits` is 0 unless the queries that share a key head fit in one tile."""
    query, key, _ = call.arrays
    batch, keys, key_heads, _ = key.shape
    chip, size = chips.chip_of(call), head_size(*call.arrays)
    usual = {"sm": chip.capability, "key_block": key_block(call, size), "stages": 2, "splits": 0}
    if query.shape[1] * query.shape[2] // key_heads <= ROWS:
        # Two thread blocks fit on a multiprocessor, and a part-filled wave would idle the rest.
        wanted = (n * chip.multiprocessors // (batch * key_heads) for n in (2, 1, 4))
        counts = dict.fromkeys(max(min(count, keys // _LEAST_SPLIT), 1) for count in wanted)
        return [usual | {"splits": count} for count in counts]
    if size > 128:
        return [usual]
    if not tiling.has_wgmma(chip.capability):
        return [usual | {"key_block": keys} for keys in dict.fromkeys((usual["key_block"], 32))]
    # Whatever else is read or drawn for each logit takes the registers of the larger block.
    extras = [call.options[name] for name in ("bias", "mask", "dropout_key", *mods.NAMES)]
    is_plain = all(each is None for each in extras)
    return [usual | {"key_block": 128}] * is_plain + [usual | {"stages": 4}]


def _forward(
    *arrays: Any, sm: int, key_block: int, stages: int, splits: int, **options: Any
) -> Any:
    from portakern._backends.cuda.mosaic import attention_forward, keys

    source = keys.Dense.of(arrays[1], arrays[2], head_size(*arrays), key_block, stages)
    results = attention_forward.attend(sm, arrays[0], source, options, splits)
    return results if options["return_residual"] else results[0]


def _backward(cotangent: Any, saved: Any, *arrays: Any, sm: int, **options: Any) -> Any:
    from portakern._backends.cuda.mosaic.attention_backward import gradients

    return gradients(sm, cotangent, saved, arrays, options, head_size(*arrays))


KERNEL = Kernel(
    "dot_product_attention",
    name=tiling.NAME,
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
        *mods.NAMES,
    ),
    supports=_supports,
    configure=_configure,
    verify=True,
)
