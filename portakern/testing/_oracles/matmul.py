"""`matmul`, `ragged_dot` and `gated_mlp`."""

import dataclasses
import math
from typing import Any

import numpy as np

from portakern.testing._oracles.quantized import dense, rounded
from portakern.testing._oracles.sums import Sum, contract, term

_erfc = np.vectorize(math.erfc, otypes=[float])


def matmul(x: np.ndarray, w: Any, input_format: str | None = None) -> Any:
    values, rows = dense(w), math.prod(x.shape[:-1])
    seen = rounded(x, w, input_format).reshape(rows, x.shape[-1])

    def pullback(cotangent: Sum | np.ndarray) -> dict[str, Sum]:
        flat = term(cotangent).reshape(rows, values.shape[1])
        d_x = contract("mn,kn->mk", flat, values).reshape(*x.shape)
        return {"x": d_x, "w": contract("mn,mk->kn", flat, seen)}

    return contract("mk,kn->mn", seen, values).reshape(*x.shape[:-1], values.shape[1]), pullback


def matmul_transposed(x: np.ndarray, w: np.ndarray, input_format: str | None = None) -> Any:
    out, plain = matmul(x, w.T, input_format)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        gradients = plain(cotangent)
        return gradients | {"w": Sum(gradients["w"].value.T, gradients["w"].terms.T)}

    return out, pullback


def ragged_dot(
    lhs: np.ndarray, rhs: Any, group_sizes: np.ndarray, input_format: str | None = None
) -> Any:
    def zeros(*shape: int) -> Sum:
        return Sum(np.zeros(shape), np.zeros(shape))

    def put(whole: Sum, index: Any, part: Sum) -> None:
        whole.value[index], whole.terms[index] = part.value, part.terms

    out, groups, start = zeros(len(lhs), rhs.shape[2]), [], 0
    for expert, size in enumerate(group_sizes.tolist()):
        rows = slice(start, start := start + max(size, 0))
        part, pull = matmul(lhs[rows], _expert(rhs, expert), input_format)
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
    return dataclasses.replace(rhs, **leaves)


def activate(name: str, x: np.ndarray) -> np.ndarray:
    if name == "silu":
        return x * np.exp(-np.logaddexp(0, -x))
    if name == "gelu":
        return x * np.exp(-np.logaddexp(0, -math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    if name == "gelu_exact":
        return x * _erfc(-x / math.sqrt(2)) / 2
    return np.maximum(x, 0)


def _slope(name: str, x: np.ndarray) -> np.ndarray:
    if name == "relu":
        return 1.0 * (x > 0)
    # A five-point difference, which is good to about 1e-13.
    h = 2.0**-11
    near, far = (activate(name, x + d) - activate(name, x - d) for d in (h, 2 * h))
    return (8 * near - far) / (12 * h)


def gated_mlp(
    x: np.ndarray,
    gate: Any,
    up: Any,
    down: Any,
    activation: str = "silu",
    input_format: str | None = None,
) -> Any:
    (gates, pull_gate), (ups, pull_up) = (matmul(x, w, input_format) for w in (gate, up))
    opened = activate(activation, gates.value)
    out, pull_down = matmul(opened * ups.value, down, input_format)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        last = pull_down(cotangent)
        d_gate = pull_gate(last["x"] * ups.value * _slope(activation, gates.value))
        d_up = pull_up(last["x"] * opened)
        return {
            "x": d_gate["x"] + d_up["x"],
            "gate": d_gate["w"],
            "up": d_up["w"],
            "down": last["w"],
        }

    return out, pullback
