"""Attention and its gradient on TPUs."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from portakern._backends.tpu import chips
from portakern._backends.tpu.chips import CHIPS, LANES
from portakern._backends.tpu.problem import Problem
from portakern._backends.tpu.sizes import block_of, count, distinct, round_up
from portakern.extend import Call, Kernel

_MOST_HEAD_SIZE = 512
# Decoding multiplies every query head by every key head. Up to here that costs less than a copy
# of the cache in the other kernel's layout.
_MOST_DECODE_QUERIES, _MOST_DECODE_ROWS = 16, 256
_DECODE_BLOCK_BYTES = 2 << 20  # of keys and values together: enough to hide a grid step's cost


def _supports(call: Call) -> str | None:
    if reason := chips.objection(call, call.arrays):
        return reason
    _, key, value = call.arrays
    if max(key.shape[3], value.shape[3]) > _MOST_HEAD_SIZE:
        return f"it takes head sizes up to {_MOST_HEAD_SIZE}"
    if math.prod(key.shape[1:3]) > 1 << 30:
        return "it takes at most 2**30 keys in all the heads of a sequence"
    if not _configure(call):
        return "it has too many blocks of queries for the scalar memory"
    return None


def _decodes(query: Any) -> bool:
    _, queries, heads, _ = query.shape
    return queries <= _MOST_DECODE_QUERIES and queries * heads <= _MOST_DECODE_ROWS


def _configure(call: Call) -> list[Mapping[str, Any]]:
    query, key, value = call.arrays
    name = chips.name_of(call)
    chip, itemsize = CHIPS[name], query.dtype.itemsize
    batch, queries, heads, _ = query.shape
    _, keys, key_heads, _ = key.shape
    rows = queries * heads // key_heads
    width = round_up(key.shape[3], LANES) + round_up(value.shape[3], LANES)

    def settings(block_rows: int, block_keys: int, decode_bytes: int) -> dict[str, Any]:
        # Wide heads and float32 get fewer rows, so that a step's work and memory stay the same.
        block_rows = block_of(rows, block_rows * 1024 // max(width * itemsize, 1024), LANES)
        block_keys = block_of(keys, block_keys, LANES)
        # The backward pass holds the most: for each key, two buffers of it, of its gradient and of
        # its segment, and a float32 sum.
        per_key = width * (4 * itemsize + 4) + 2 * LANES * 4
        logits = 6 * block_rows * block_keys * 4
        span = block_of(keys, (chip.vmem_budget * 7 // 8 - logits) // per_key, block_keys)
        found = {"chip": name, "block_rows": block_rows, "block_keys": block_keys, "span": span}
        if _decodes(query):
            most = min(decode_bytes // (width * itemsize), decode_bytes // 4 // (queries * heads))
            found["decode_block"] = block_of(keys * key_heads, most, LANES)
        return found

    usual = 4 * chip.mxu
    candidates = (
        settings(usual, 512, _DECODE_BLOCK_BYTES),
        settings(2 * usual, 256, _DECODE_BLOCK_BYTES // 2),
        settings(usual // 2, 1024, _DECODE_BLOCK_BYTES * 2),
    )
    return distinct(
        each
        for each in candidates
        if 4 * batch * count(rows, each["block_rows"]) <= chips.MOST_SCALARS
    )


def _problem(arrays: Any, options: dict[str, Any]) -> Problem:
    return Problem(*arrays, **{name: options[name] for name in KERNEL.options})


def _blocks(options: dict[str, Any]) -> Any:
    from portakern._backends.tpu.pallas.attention_layout import Blocks

    return Blocks(options["block_rows"], options["block_keys"], options["span"])


def _forward(*arrays: Any, chip: str, **options: Any) -> Any:
    from portakern._backends.tpu.pallas import attention_decode, attention_forward

    problem = _problem(arrays, options)
    if _decodes(problem.query):
        results = attention_decode.attend(problem, options["decode_block"], CHIPS[chip])
    else:
        results = attention_forward.attend(problem, _blocks(options), CHIPS[chip])
    return results if problem.return_residual else results[0]


def _backward(cotangent: Any, saved: Any, *arrays: Any, chip: str, **options: Any) -> Any:
    from portakern._backends.tpu.pallas import attention_backward

    problem, (out, residual) = _problem(arrays, options), saved
    expected = (cotangent.astype(jnp.float32) * out).sum(-1)
    residual = jnp.where(residual == -jnp.inf, 0, residual)
    gradients = attention_backward.gradients(
        problem, cotangent, residual, expected, _blocks(options), CHIPS[chip]
    )
    if (sinks := problem.sinks) is None:
        return gradients
    weights = jnp.exp(sinks.astype(jnp.float32) - residual)
    return *gradients, -(weights * expected).sum((0, 1)).astype(sinks.dtype)


KERNEL = Kernel(
    "dot_product_attention",
    name="mosaic_tpu",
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
