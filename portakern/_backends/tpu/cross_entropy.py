"""`linear_cross_entropy` on TPUs."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from portakern._backends.blockwise.sizes import block_of, distinct
from portakern._backends.tpu import chips, weights
from portakern._backends.tpu.chips import CHIPS, LANES
from portakern.extend import Call, Kernel, cross_entropy_backward, cross_entropy_forward

_MOST_LOGITS = 1 << 28  # 1 GiB


def _configure(call: Call) -> list[Mapping[str, Any]]:
    x, w, labels = call.arrays
    name = chips.name_of(call)
    # Each batch of tokens reads and writes the weight's whole gradient, so a faster matrix unit
    # needs more of them to stay busy.
    usual = 8 * CHIPS[name].mxu * 2 // x.dtype.itemsize
    most = _MOST_LOGITS // w.shape[not call.options["transposed"]]
    return distinct(
        {
            "chip": name,
            "batch_tokens": block_of(math.prod(labels.shape), min(tokens, most), 2 * LANES),
            "block_columns": columns,
        }
        for tokens, columns in ((usual, 512), (usual, 1024), (usual // 2, 1024))
    )


def _sweep(chip: str, batch_tokens: int, block_columns: int, **_: Any) -> Callable[..., Any]:
    from portakern._backends.tpu.pallas.cross_entropy import sweep

    return functools.partial(sweep, CHIPS[chip], batch_tokens, block_columns)


def _forward(*arrays: Any, **options: Any) -> Any:
    return cross_entropy_forward(_sweep(**options), *arrays, **options)


def _backward(*arguments: Any, **options: Any) -> Any:
    return cross_entropy_backward(_sweep(**options), *arguments, **options)


KERNEL = Kernel(
    "linear_cross_entropy",
    name="mosaic_tpu",
    forward=_forward,
    backward=_backward,
    options=(
        "ignore_index",
        "reduction",
        "label_smoothing",
        "z_loss",
        "logits_soft_cap",
        "transposed",
        "return_statistics",
        "return_gradients",
    ),
    supports=lambda call: weights.objection(call, *call.arrays[:2]),
    configure=_configure,
    verify=True,
)
