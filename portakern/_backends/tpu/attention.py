"""Attention and its gradient on TPUs."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.blockwise import mods
from portakern._backends.blockwise.sizes import block_of, count, distinct, round_up
from portakern._backends.tpu import chips, reads
from portakern._backends.tpu.chips import CHIPS, LANES
from portakern._backends.tpu.problem import Blocks, Problem
from portakern._backends.tpu.reads import Varies
from portakern.extend import Call, Kernel, Mod, needs_gradient

_MOST_HEAD_SIZE = 512
# Decoding multiplies every query head by every key head. Up to here that costs less than a copy
# of the cache in the other kernel's layout.
_MOST_DECODE_QUERIES, _MOST_DECODE_ROWS = 16, 256
_DECODE_BLOCK_BYTES = 2 << 20  # of keys and values together: enough to hide a grid step's cost
# A larger residual has too few bits left for the log of its sum. Beside a fill of -1e9 it has none.
_MOST_RESIDUAL = 32


def _supports(call: Call) -> str | None:
    if reason := chips.objection(call, call.arrays):
        return reason
    _, key, value = call.arrays
    if max(key.shape[3], value.shape[3]) > _MOST_HEAD_SIZE:
        return f"it takes head sizes up to {_MOST_HEAD_SIZE}"
    if math.prod(key.shape[1:3]) > 1 << 30:
        return "it takes at most 2**30 keys in all the heads of a sequence"
    if reason := reads.objection(mods.given(call.options)):
        return reason
    if not (candidates := _candidates(call)):
        return "its mods read too much for the vector memory (VMEM)"
    if not any(_fits_in_scalars(call, each) for each in candidates):
        return "it has too many blocks of queries for the scalar memory"
    return None


def _decodes(query: Any) -> bool:
    _, queries, heads, _ = query.shape
    return queries <= _MOST_DECODE_QUERIES and queries * heads <= _MOST_DECODE_ROWS


def _configure(call: Call) -> list[Mapping[str, Any]]:
    return distinct(each for each in _candidates(call) if _fits_in_scalars(call, each))


def _candidates(call: Call) -> list[Mapping[str, Any]]:
    """Those that fit in VMEM."""
    query, key, value = call.arrays
    name, given = chips.name_of(call), mods.given(call.options)
    chip, itemsize = CHIPS[name], query.dtype.itemsize
    _, queries, heads, _ = query.shape
    _, keys, key_heads, _ = key.shape
    rows = queries if given else queries * heads // key_heads
    width = round_up(key.shape[3], LANES) + round_up(value.shape[3], LANES)

    def settings(most_rows: int, most_keys: int, decode_bytes: int) -> dict[str, Any] | None:
        # Wide heads and float32 get fewer rows, so that a step's work and memory stay the same.
        block_rows = block_of(rows, most_rows * 1024 // max(width * itemsize, 1024), LANES)
        block_keys = block_of(keys, most_keys, LANES)
        # The backward pass holds the most: for each key, two buffers of it, of its gradient and of
        # its segment, and a float32 sum.
        fixed, per_key = _bytes_of_mods(given, queries + keys, block_rows, block_keys)
        per_key += width * (4 * itemsize + 4) + 2 * LANES * 4
        most_span = (chip.vmem_budget * 7 // 8 - 6 * block_rows * block_keys * 4 - fixed) // per_key
        if most_span < block_keys:
            can_shrink = max(block_rows, block_keys) > LANES
            return settings(block_rows // 2, block_keys // 2, decode_bytes) if can_shrink else None
        span = block_of(keys, most_span, block_keys)
        found = {"chip": name, "block_rows": block_rows, "block_keys": block_keys, "span": span}
        if _decodes(query):
            like_logits = 1 + len(reads.kinds_in(given))
            per_logit = 4 * queries * heads * like_logits
            most = decode_bytes // max(width * itemsize, per_logit)
            found["decode_block"] = block_of(keys * key_heads, most, LANES)
        return found

    usual = 4 * chip.mxu
    candidates = (
        settings(usual, 512, _DECODE_BLOCK_BYTES),
        settings(2 * usual, 256, _DECODE_BLOCK_BYTES // 2),
        settings(usual // 2, 1024, _DECODE_BLOCK_BYTES * 2),
    )
    return [each for each in candidates if each]


def _bytes_of_mods(given: Mapping[str, Mod], length: int, rows: int, keys: int) -> tuple[int, int]:
    """The VMEM that the backward pass needs for them: a fixed part, and that for each key held."""
    fixed = per_key = 0
    for name, mod in given.items():
        fixed += 2 * rows * keys * 4
        for kind, operand in reads.reads_of(mod):
            # The operand's block has two buffers, and so has its gradient's.
            has_gradient = name == mods.SCORE and jnp.issubdtype(operand.dtype, jnp.floating)
            each = 2 * 4 * (1 + has_gradient)
            fixed += rows * keys * each // 2
            fixed += each * {Varies.ROW: 8 * rows, Varies.DIAGONAL: length}.get(kind, 0)
            per_key += each * {Varies.COLUMN: LANES, Varies.PAIR: rows}.get(kind, 0)
    return fixed, per_key


def _fits_in_scalars(call: Call, settings: Mapping[str, Any]) -> bool:
    (batch, queries, heads, _), (_, keys, key_heads, _) = (a.shape for a in call.arrays[:2])
    given, group, rows = mods.given(call.options), heads // key_heads, settings["block_rows"]
    scalars = 4 * batch * (group * count(queries, rows) if given else count(queries * group, rows))
    if mods.MASK not in given:
        return scalars <= chips.MOST_SCALARS
    spans = count(keys, settings["span"])
    words = count(spans * settings["span"] // settings["block_keys"], reads.STATES_PER_WORD)
    tables = math.prod(mods.leading_shape(given[mods.MASK]))
    scalars += tables * count(queries, rows) * (spans + words)
    if "decode_block" in settings:
        scalars = max(scalars, batch * (2 + count(keys * key_heads, settings["decode_block"])))
    return scalars <= chips.MOST_SCALARS


def _problem(arrays: Any, options: dict[str, Any]) -> Problem:
    return Problem(*arrays, **{name: options[name] for name in KERNEL.options})


def _blocks(options: dict[str, Any]) -> Blocks:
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
    terms, wanted = [_finite(residual)], []
    if (mod := problem.score_mod) is not None:
        terms = _in_two_terms(problem, terms[0], _blocks(options), CHIPS[chip])
        is_needed = needs_gradient(mods.SCORE)
        wanted = [read for read in mods.float_reads(mod) if is_needed[mod.reads[read].operand]]
    *gradients, d_mod = attention_backward.gradients(
        problem, cotangent, terms, expected, wanted, _blocks(options), CHIPS[chip]
    )
    if (sinks := problem.sinks) is None:
        return *gradients, None, d_mod
    weights = jnp.exp(functools.reduce(jnp.subtract, terms, sinks.astype(jnp.float32)))
    return *gradients, -(weights * expected).sum((0, 1)).astype(sinks.dtype), d_mod


def _finite(residual: jax.Array) -> jax.Array:
    return jnp.where(residual == -jnp.inf, 0, residual)


def _in_two_terms(
    problem: Problem, residual: jax.Array, blocks: Blocks, chip: chips.Chip
) -> list[jax.Array]:
    """The residual. If some row's is large, the softmax is summed again to keep it apart."""
    from portakern._backends.tpu.pallas import attention_forward

    return jax.lax.cond(
        (jnp.abs(residual) > _MOST_RESIDUAL).any(),
        lambda: list(map(_finite, attention_forward.sums(problem, blocks, chip))),
        lambda: [residual, jnp.zeros_like(residual)],
    )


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
        *mods.NAMES,
    ),
    supports=_supports,
    configure=_configure,
    verify=True,
)
