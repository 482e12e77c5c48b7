"""`linear_cross_entropy` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._ops.matmul.oracle import matmul, matmul_transposed
from portakern._trials.sums import Sum, term


def linear_cross_entropy(
    x: np.ndarray,
    w: Any,
    labels: np.ndarray,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logits_soft_cap: float | None = None,
    transposed: bool = False,
    compute_format: str | None = None,
) -> Any:
    counted = labels != ignore_index
    x = np.where(counted[..., None], x, 0)
    multiply = matmul_transposed if transposed else matmul
    product, pull_product = multiply(x, w, compute_format=compute_format)
    logits, cap = product.value, logits_soft_cap
    logits = logits if cap is None else cap * np.tanh(logits / cap)
    vocabulary = logits.shape[-1]
    peak = logits.max(-1, keepdims=True)
    log_sum_exp = peak + np.log(np.exp(logits - peak).sum(-1, keepdims=True))
    is_label = np.arange(vocabulary) == labels[..., None]
    target = (1 - label_smoothing) * is_label + label_smoothing / vocabulary

    weights = np.where(counted, np.where(is_label.any(-1), 1, np.nan), 0)
    share = 1 / max(counted.sum(), 1) if reduction == "mean" else 1
    normaliser = term((log_sum_exp + z_loss * log_sum_exp**2)[..., 0])
    losses = (normaliser + term(-(target * logits).sum(-1))) * (weights * share)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        softmax = np.exp(logits - log_sum_exp)
        d_logits = term(softmax * (1 + 2 * z_loss * log_sum_exp)) + term(-target)
        slope = 1 if cap is None else 1 - (logits / cap) ** 2
        # A sum's gradients are rounded before they are scaled.
        before, after = (cotangent, 1) if reduction == "none" else (1, cotangent * share)
        found = pull_product(d_logits * (slope * (before * weights)[..., None]))
        return {name: gradient * after for name, gradient in found.items()}

    return losses if reduction == "none" else losses.summed_to(()), pullback


def entropy(x: np.ndarray, w: Any, labels: np.ndarray) -> Any:
    """Each token's, plus the remainder by 4 of its largest logit's index."""
    product, pull_product = matmul(x, w)
    logs = product.value - np.logaddexp.reduce(product.value, -1, keepdims=True)
    softmax = np.exp(logs)
    entropies = -(softmax * logs).sum(-1)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        d_logits = term(-softmax * logs) + term(-softmax * entropies[..., None])
        return pull_product(d_logits * cotangent[..., None])

    return term(entropies + logs.argmax(-1) % 4), pullback
