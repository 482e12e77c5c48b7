"""The sweep over the logits; see `_ops/cross_entropy/loss.py`.

One kernel makes the logits and reduces them in VMEM. For gradients it also stores a batch of them,
which a second kernel turns into both gradients, so that there are three products in all.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.blockwise.sizes import count
from portakern._backends.tpu import weights
from portakern._backends.tpu.chips import LANES, Chip
from portakern._backends.tpu.pallas.launch import launch, nbytes
from portakern._backends.tpu.pallas.reader import Reader
from portakern._backends.tpu.pallas.vectors import (
    accumulate,
    chunk_at,
    dot,
    finite,
    for_each,
    positions,
    trimmed,
)
from portakern._backends.tpu.weights import Blocks

_CHUNK = 256


def sweep(
    chip: Chip,
    batch_tokens: int,
    block_columns: int,
    x: jax.Array,
    w: Any,
    labels: jax.Array,
    coefficients: Any,
    wanted: Collection[str],
    soft_cap: float | None,
    transposed: bool,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    tokens, batches = labels.size, count(labels.size, batch_tokens)
    stack = jax.tree.map(lambda leaf: leaf[None], w)

    def as_rows(array: jax.Array) -> jax.Array:
        # A row of padding has coefficients of 0, and so adds nothing.
        return jnp.pad(array.reshape(tokens, -1), ((0, -tokens % batch_tokens), (0, 0)))

    def from_rows(array: jax.Array) -> jax.Array:
        return array.reshape(-1, array.shape[-1])[:tokens].reshape(*labels.shape, -1)

    def reader(wanted: Blocks, held: Any) -> Reader:
        return Reader(
            stack, weights.plan(x, stack, chip, wanted, held, transposed), x.dtype, transposed
        )

    itemsize = x.dtype.itemsize
    first = reader(
        # Half a batch, for each of two cores.
        Blocks(batch_tokens // 2, 4096, block_columns, _CHUNK),
        lambda b: b.rows * (2 * b.depth * itemsize + 12 * b.columns + 32 * LANES),
    )
    if coefficients is None:
        found = _reduce(chip, first, soft_cap, as_rows(x), as_rows(labels), keep=False)
        return from_rows(found["statistics"]), {}
    second = reader(
        Blocks(batch_tokens, 1024, block_columns, _CHUNK),
        lambda b: (
            b.rows * (b.depth * (2 * itemsize + 12) + 8 * b.columns + 16 * LANES)
            + 16 * b.depth * b.columns
        ),
    )

    def step(d_w: Any, batch: Any) -> Any:
        x, labels, coefficients = batch
        found = _reduce(chip, first, soft_cap, x, labels, keep=True)
        log_sum_exp = found["statistics"][:, 0]
        a, b, c, d = jnp.unstack(coefficients, axis=1)
        factors = jnp.stack([log_sum_exp, a + b * log_sum_exp, c, d], 1)
        gradients = _gradients(
            chip, second, soft_cap, x, labels, found["logits"], factors, d_w, "w" in wanted
        )
        return gradients["d_w"], (found["statistics"], gradients["d_x"])

    rows = [as_rows(array) for array in (x, labels, coefficients)]
    if batches == 1:
        d_w, (statistics, d_x) = step(None, rows)
    else:
        d_w = jnp.zeros(stack.shape, jnp.float32) if "w" in wanted else None
        stacked = [array.reshape(batches, batch_tokens, -1) for array in rows]
        d_w, (statistics, d_x) = jax.lax.scan(step, d_w, stacked)
    gradients: dict[str, Any] = {"x": from_rows(d_x), "w": None if d_w is None else d_w[0]}
    return from_rows(statistics), {name: gradients[name] for name in wanted}


def _reduce(
    chip: Chip, reader: Reader, soft_cap: float | None, x: Any, labels: Any, *, keep: bool
) -> dict[str, Any]:
    """The statistics and, with `keep`, the logits."""
    blocks, rows, (down, across) = reader.blocks, len(x), reader.steps
    logits = jax.ShapeDtypeStruct((rows, reader.columns), jnp.float32)
    by_logits = pl.BlockSpec((blocks.rows, blocks.columns), lambda i, j, k: (i, j))

    def by_rows(array: Any) -> Any:
        return array, pl.BlockSpec((blocks.rows, array.shape[1]), lambda i, j, k: (i, 0))

    return launch(
        functools.partial(_reduce_kernel, reader, soft_cap),
        "cross_entropy",
        chip,
        grid=(rows // blocks.rows, across, down),
        parallel=1,
        cost=pl.CostEstimate(
            flops=2 * logits.size * reader.depth,
            transcendentals=logits.size * (1 if soft_cap is None else 2),
            bytes_accessed=nbytes(x) * (1 if down == 1 else across)
            + nbytes(reader.w) * (rows // blocks.rows)
            + nbytes(logits) * keep,
        ),
        inputs={
            "x": (x, pl.BlockSpec((blocks.rows, blocks.depth), lambda i, j, k: (i, k))),
            "w": reader.inputs(lambda i, j, k: (0, k, j)),
            "labels": by_rows(labels),
        },
        outputs={
            "statistics": by_rows(jax.ShapeDtypeStruct((rows, 3), jnp.float32)),
            "logits": (logits, by_logits) if keep else None,
        },
        scratch={
            "lanes": pltpu.VMEM((4, blocks.rows, LANES), jnp.float32),
            "sums": pltpu.VMEM((blocks.rows, blocks.columns), jnp.float32) if down > 1 else None,
        },
    )


def _reduce_kernel(
    reader: Reader,
    soft_cap: float | None,
    *,
    x: Any,
    w: Any,
    labels: Any,
    statistics: Any,
    logits: Any,
    lanes: Any,
    sums: Any,
) -> None:
    across, down, blocks = pl.program_id(1), pl.program_id(2), reader.blocks
    # Each lane keeps statistics of its own, so that only the last step reduces within vectors.
    peak, total, label_logit, logit_sum = range(4)

    @pl.when((across == 0) & (down == 0))
    def _start() -> None:
        for index in range(4):
            lanes[index] = jnp.full(lanes.shape[1:], -jnp.inf if index == peak else 0.0)

    def fold(chunk: Any, values: jax.Array) -> None:
        start = across * blocks.columns + chunk * blocks.chunk
        if soft_cap is not None:
            values = soft_cap * jnp.tanh(values / soft_cap)
        if logits is not None:
            logits[:, chunk_at(chunk, blocks.chunk)] = values

        def by_lane(values: jax.Array) -> list[jax.Array]:
            return [values[:, lane : lane + LANES] for lane in range(0, blocks.chunk, LANES)]

        plain = trimmed(values, 1, start, reader.columns, blocks.columns)
        is_label = positions(values.shape, 1) == labels[...] - start
        lanes[label_logit] = sum(by_lane(jnp.where(is_label, plain, 0)), lanes[label_logit])
        lanes[logit_sum] = sum(by_lane(plain), lanes[logit_sum])
        parts = by_lane(trimmed(values, 1, start, reader.columns, blocks.columns, -jnp.inf))
        old_peak = lanes[peak]
        lanes[peak] = new_peak = functools.reduce(jnp.maximum, parts, old_peak)
        shift = finite(new_peak)
        kept = lanes[total] * jnp.exp(old_peak - shift)
        lanes[total] = sum((jnp.exp(part - shift) for part in parts), kept)

    def multiply(chunk: Any) -> None:
        inputs = trimmed(x[...], 1, down * blocks.depth, reader.depth, blocks.depth)
        part, where = reader.times(inputs, w, down, across, chunk), chunk_at(chunk, blocks.chunk)
        accumulate(sums, where, part, down, reader.steps[0], functools.partial(fold, chunk))

    for_each(reader.chunks, multiply)

    @pl.when((across == reader.steps[1] - 1) & (down == reader.steps[0] - 1))
    def _finish() -> None:
        shift = finite(lanes[peak].max(1, keepdims=True))
        whole = (lanes[total] * jnp.exp(lanes[peak] - shift)).sum(1, keepdims=True)
        statistics[:, 0:1] = shift + jnp.log(whole)
        statistics[:, 1:2] = lanes[label_logit].sum(1, keepdims=True)
        statistics[:, 2:3] = lanes[logit_sum].sum(1, keepdims=True)


def _gradients(
    chip: Chip,
    reader: Reader,
    soft_cap: float | None,
    x: Any,
    labels: Any,
    logits: Any,
    factors: Any,
    earlier: Any,
    trains: bool,
) -> dict[str, Any]:
    """A batch's gradient in x and, if the weight `trains`, the `earlier` one in it plus its own."""
    blocks, (down, across) = reader.blocks, reader.steps
    d_x = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    d_w = jax.ShapeDtypeStruct(reader.w.shape, jnp.float32) if trains else None
    by_weight = reader.spec(lambda k, j: (0, k, j))

    def whole(array: jax.Array) -> Any:
        return array, pl.BlockSpec(array.shape, lambda k, j: (0, 0))

    # x is transposed once here, unless the weight's own layout has the kernel transpose the logits.
    by_depth = pl.BlockSpec((blocks.rows, blocks.depth), lambda k, j: (0, k))
    inputs = (x.T, pl.BlockSpec((blocks.depth, blocks.rows), lambda k, j: (k, 0)))
    return launch(
        functools.partial(_gradients_kernel, reader, soft_cap),
        "cross_entropy_gradients",
        chip,
        grid=(down, across),
        parallel=1,
        cost=pl.CostEstimate(
            flops=2 * (1 + trains) * logits.size * reader.depth,
            transcendentals=down * logits.size,
            bytes_accessed=down * nbytes(logits) + nbytes(x, d_x, reader.w, d_w, earlier),
        ),
        inputs={
            "x": ((x, by_depth) if reader.flipped else inputs) if trains else None,
            "w": reader.inputs(lambda k, j: (0, k, j)),
            "labels": whole(labels),
            "factors": whole(factors),
            "logits": (logits, pl.BlockSpec((blocks.rows, blocks.columns), lambda k, j: (0, j))),
            "earlier": None if earlier is None else (earlier, by_weight),
        },
        outputs={"d_x": (d_x, by_depth), "d_w": (d_w, by_weight) if trains else None},
        aliases={} if earlier is None else {"earlier": "d_w"},
    )


def _gradients_kernel(
    reader: Reader,
    soft_cap: float | None,
    *,
    x: Any,
    w: Any,
    labels: Any,
    factors: Any,
    logits: Any,
    earlier: Any,
    d_x: Any,
    d_w: Any,
) -> None:
    down, across, blocks = pl.program_id(0), pl.program_id(1), reader.blocks

    @pl.when(across == 0)
    def _start() -> None:
        d_x[...] = jnp.zeros_like(d_x)

    def add(chunk: Any) -> None:
        start = across * blocks.columns + chunk * blocks.chunk
        values = logits[:, chunk_at(chunk, blocks.chunk)]
        log_sum_exp, of_softmax, of_label, of_all = (factors[:, i : i + 1] for i in range(4))
        is_label = positions(values.shape, 1) == labels[...] - start
        d_logits = of_softmax * jnp.exp(values - log_sum_exp)
        d_logits += jnp.where(is_label, of_label + of_all, of_all)
        if soft_cap is not None:
            d_logits *= 1 - jnp.square(values / soft_cap)
        d_logits = trimmed(d_logits, 1, start, reader.columns, blocks.columns).astype(reader.dtype)
        d_x[...] += reader.times_transposed(d_logits, w, down, across, chunk)
        if d_w is not None:
            where = reader.where(chunk)
            part = dot(d_logits, x[...], (0, 0)) if reader.flipped else dot(x[...], d_logits)
            d_w[where] = part if earlier is None else earlier[where] + part

    for_each(reader.chunks, add)
