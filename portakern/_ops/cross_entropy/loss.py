"""The loss and its gradients, in terms of one sweep over the logits.

A sweep gives three statistics for each token: the log-sum-exp of its logits, the logit of its
label (0 if that is not in the vocabulary) and the sum of its logits. Any function of these has, in
the logits, the gradient `(a + b * log_sum_exp) * softmax + c * one_hot(label) + d`. Given those
four coefficients for each token, the same sweep also gives the gradients in x and w.

An extended sweep also gives the softmax's entropy and the index of the first largest logit. It
takes a fifth coefficient, which multiplies the entropy's gradient.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops import arguments as check
from portakern._quant import QuantizedArray

# sweep(x, w, labels, coefficients, wanted, soft_cap, transposed) -> (statistics, {name: gradient})
# It gets `extended` and `compute_format` as keywords, and only if they are set.
Sweep = Callable[..., tuple[jax.Array, dict[str, jax.Array]]]
TARGET_OPTIONS = ("ignore_index", "label_smoothing", "z_loss")
# Plain JAX drops parts of the gradient at a label outside the vocabulary, and `pk.accelerate` must
# too. It adds one of these, times the vocabulary's size, to the label whose loss is to count.
NO_LABEL_GRADIENT, NO_GRADIENT = 1, 2


@dataclasses.dataclass(frozen=True)
class Target:
    """A label counts as its remainder by the vocabulary's size. A negative one gives NaN."""

    labels: jax.Array
    vocabulary: int
    ignore_index: int
    label_smoothing: float
    z_loss: float

    def losses(self, statistics: jax.Array) -> jax.Array:
        statistics = statistics[..., :3]
        statistics = jnp.where(self._has_gradient, statistics, jax.lax.stop_gradient(statistics))
        log_sum_exp, label_logit, logit_sum = jnp.unstack(statistics, axis=-1)
        losses = log_sum_exp - (1 - self.label_smoothing) * label_logit
        if self.label_smoothing:
            losses -= self.label_smoothing / self.vocabulary * logit_sum
        if self.z_loss:
            losses += self.z_loss * jnp.square(log_sum_exp)
        return self._counted(losses)

    def coefficients(self, cotangent: jax.Array) -> jax.Array:
        smoothing = self.label_smoothing
        factors = (1, 2 * self.z_loss, smoothing - 1, -smoothing / self.vocabulary)
        every = self._counted(cotangent)[..., None] * jnp.array(factors, cotangent.dtype)
        return jnp.where(self._has_gradient[..., [0, 0, 1, 2]], every, 0)

    @property
    def columns(self) -> jax.Array:
        """What a sweep gets as labels."""
        return jnp.where(self.labels < 0, -1, self.labels % self.vocabulary)

    @property
    def _has_gradient(self) -> jax.Array:
        """For each of a token's statistics."""
        grade = self.labels // self.vocabulary
        return jnp.stack([grade < NO_GRADIENT, grade < NO_LABEL_GRADIENT, grade < NO_GRADIENT], -1)

    def _counted(self, values: jax.Array) -> jax.Array:
        known = self.labels >= 0
        ignored = self.labels == self.ignore_index
        factor = jnp.where(known | ignored, 1, jnp.nan).astype(values.dtype)
        return jnp.where(ignored, 0, values * factor)


def _prepare(sweep: Sweep, x: Any, w: Any, labels: Any, options: dict[str, Any]) -> Any:
    vocabulary = w.shape[not options["transposed"]]
    target = Target(labels, vocabulary, **{name: options[name] for name in TARGET_OPTIONS})

    def run(coefficients: Any = None, wanted: Collection[str] = ()) -> Any:
        cap, transposed = options["logits_soft_cap"], options["transposed"]
        columns = labels if options["return_statistics"] else target.columns
        given = {
            name: options[name] for name in ("extended", "compute_format") if options.get(name)
        }
        if "extended" in given and coefficients is not None and coefficients.shape[-1] == 4:
            coefficients = jnp.concatenate(
                [coefficients, jnp.zeros_like(coefficients[..., :1])], -1
            )
        return sweep(x, w, columns, coefficients, wanted, cap, transposed, **given)

    return target, run


def trainable(w: Any) -> tuple[str, ...]:
    return ("x",) if isinstance(w, QuantizedArray) else ("x", "w")


def forward(sweep: Sweep, x: Any, w: Any, labels: Any, **options: Any) -> Any:
    target, run = _prepare(sweep, x, w, labels, options)
    if options["return_statistics"]:
        return run()[0]
    is_sum = options["reduction"] != "none"
    # A sum's cotangent is one number, so its gradients can be taken while the logits are at hand
    # and scaled later. That saves computing the logits twice.
    wanted = trainable(w) if is_sum and options["return_gradients"] else ()
    ones = jnp.ones((), check.accumulator(x, w))
    statistics, gradients = run(target.coefficients(ones) if wanted else None, wanted)
    losses = target.losses(statistics)
    results = [losses.sum() if is_sum else losses]
    results += [statistics[..., 4].astype(jnp.int32)] if options.get("extended") else []
    results += [gradients[name] for name in wanted]
    return tuple(results) if results[1:] else results[0]


def backward(
    sweep: Sweep,
    cotangent: jax.Array,
    saved: tuple[Any, ...],
    wanted: Collection[str],
    x: Any,
    w: Any,
    labels: Any,
    **options: Any,
) -> dict[str, jax.Array]:
    target, run = _prepare(sweep, x, w, labels, options)
    if options["return_statistics"]:
        gradients = run(jnp.insert(cotangent[..., :4], 1, 0, axis=-1), wanted)[1]
    elif options["reduction"] == "none":
        gradients = run(target.coefficients(cotangent), wanted)[1]
    else:
        kept = zip(trainable(w), saved[-len(trainable(w)) :], strict=True)
        gradients = {name: gradient * cotangent for name, gradient in kept}
    return {name: gradients[name].astype({"x": x, "w": w}[name].dtype) for name in wanted}


def fold(mapped: Collection[str], x: Any, labels: Any, reduction: str, **options: Any) -> Any:
    """The examples' tokens are one call's, and each example then adds up its own losses."""
    if "w" in mapped or reduction == "none" or options["return_statistics"]:
        return None
    tokens = labels.shape if "labels" in mapped else x.shape[:-1]
    changes = {
        "x": jnp.broadcast_to(x, (*tokens, x.shape[-1])),
        "labels": jnp.broadcast_to(labels, tokens),
        "reduction": "none",
    }
    return changes, lambda losses: losses.sum(range(1, losses.ndim))
