"""`ragged_dot` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._ops.matmul.oracle import in_format, matmul
from portakern._trials.sums import Sum


def ragged_dot(
    lhs: np.ndarray,
    rhs: Any,
    group_sizes: np.ndarray,
    input_format: str | None = None,
    compute_format: str | None = None,
) -> Any:
    def zeros(*shape: int) -> Sum:
        return Sum(np.zeros(shape), np.zeros(shape))

    def put(whole: Sum, index: Any, part: Sum) -> None:
        whole.value[index], whole.terms[index] = part.value, part.terms

    with np.errstate(over="ignore"):  # The backward pass keeps float16 as it is.
        is_float16 = np.array_equal(lhs.astype(np.float16), lhs, equal_nan=True)
    kept = lhs if is_float16 else in_format(lhs, "bfloat16")
    out, groups, start = zeros(len(lhs), rhs.shape[2]), [], 0
    for expert, size in enumerate(group_sizes.tolist()):
        rows = slice(start, start := start + max(size, 0))
        others = _expert(rhs, expert), input_format, compute_format
        part, pull = matmul(lhs[rows], *others)
        if compute_format:
            pull = matmul(kept[rows], *others)[1]
        put(out, rows, part)
        groups.append((rows, pull))

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        d_lhs, d_rhs = zeros(*lhs.shape), zeros(*rhs.shape)
        for expert, (rows, pull) in enumerate(groups):
            gradients = pull(cotangent[rows])
            put(d_lhs, rows, gradients["x"])
            put(d_rhs, expert, gradients["w"])
        return {"lhs": d_lhs, "rhs": d_rhs}

    return out, pullback


def _expert(rhs: Any, index: int) -> Any:
    if isinstance(rhs, np.ndarray):
        return rhs[index]
    leaves = {name: leaf[index] for name, leaf in vars(rhs).items() if hasattr(leaf, "shape")}
    return rhs._replace(**leaves)
