"""The cross-entropy of a linear layer's logits, without holding them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from portakern._dispatch import dispatch, leading_axes
from portakern._dispatch.op import Axes
from portakern._ops import arguments as check
from portakern._ops.cross_entropy import loss, portable
from portakern._ops.define import op
from portakern._ops.matmul import (
    check_activations,
    check_weight,
    is_rounded_by,
    multiply_adds,
    product_kind,
)
from portakern._ops.matmul.rounding import check_compute_format
from portakern._ops.mixing import as_stored
from portakern._ops.padding import cleared
from portakern._quant import QuantizedArray

_REDUCTIONS = ("mean", "sum", "none")
_IGNORE_INDEX = -100
_INT32 = jnp.iinfo(jnp.int32)


def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    *,
    ignore_index: int = _IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logits_soft_cap: float | None = None,
    compute_format: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The softmax cross-entropy of `x @ w`, a few rows of logits at a time.

    For "mean" and "sum", the loss and its gradients together cost three matrix products.

    >>> loss = pk.linear_cross_entropy(jnp.ones((3, 4)), jnp.ones((4, 2)), jnp.array([0, 1, -100]))
    >>> round(float(loss), 4)
    0.6931

    Args:
      x: floats [..., K].
      w: [K, V], floats or a `QuantizedArray`.
      labels: integers [...]. One outside the vocabulary, other than `ignore_index`, gives NaN.
      ignore_index: a token with this label has no loss and no gradient, whatever its row holds.
      reduction: "mean" (over the tokens that are not ignored; 0 if all are), "sum" or "none".
      label_smoothing: the share of the target that is spread evenly over the vocabulary.
      z_loss: adds this times the square of each token's log-sum-exp.
      logits_soft_cap: the logits become `cap * tanh(logits / cap)`.
      compute_format: as in `matmul`, for the three products. The softmax stays wide.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      A scalar, or [...] for "none". It is accumulated in float32 and has the dtype of `x`.
    """
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}; got {reduction!r}.")
    if not check.is_integer(ignore_index) or not _INT32.min < ignore_index <= _INT32.max:
        raise ValueError(f"ignore_index must be a 32-bit integer, got {ignore_index!r}.")
    check_compute_format(compute_format)
    options: dict[str, Any] = {
        "compute_format": compute_format,
        "ignore_index": int(ignore_index),
        "label_smoothing": check.as_number("label_smoothing", label_smoothing, minimum=0),
        "z_loss": check.as_number("z_loss", z_loss, minimum=0),
    }
    if options["label_smoothing"] > 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing!r}.")
    if logits_soft_cap is not None:
        cap = check.as_number("logits_soft_cap", logits_soft_cap, minimum=0, strict=True)
        options["logits_soft_cap"] = cap
    return _checked(
        check.as_array("x", x),
        check.as_weight("w", w),
        check.as_indices("labels", labels, too_wide=_INT32.min),
        reduction,
        tuple(options.items()),
        check.as_name("implementation", implementation),
    )


def mean_loss(x: Any, w: Any, labels: Any, **options: Any) -> jax.Array:
    """The mean, left in float32. With `transposed`, `w` is a float table [V, K], not copied."""
    return wide_loss(x, w, labels, "mean", **options)


def wide_loss(
    x: Any, w: Any, labels: Any, reduction: str, *, graded: bool = False, **options: Any
) -> jax.Array:
    """As `mean_loss`, for any reduction, with the op's other options.

    With `graded`, a label past the vocabulary means what `loss.Target` says, and gives no NaN.
    """
    settings = (("ignore_index", _IGNORE_INDEX), *options.items())
    grades = 1 + loss.NO_GRADIENT if graded else 1
    return _checked(x, w, labels, reduction, settings, None, False, grades)


def with_predictions(x: Any, w: Any, labels: Any, reduction: str, **options: Any) -> Sequence[Any]:
    """`wide_loss` of graded int32 labels, and the index of each token's largest logit."""
    settings = {"reduction": reduction, "extended": True, **options}
    return dispatch(CROSS_ENTROPY, None, x=x, w=w, labels=labels, **settings)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7), inline=True)
def _checked(
    x: Any,
    w: Any,
    labels: Any,
    reduction: str,
    settings: tuple[tuple[str, Any], ...],
    implementation: str | None,
    narrow: bool = True,
    grades: int = 1,
) -> jax.Array:
    options = dict(settings)
    transposed = options.get("transposed", False)
    check_activations(x)
    check_weight("w", w, x.shape[-1], f"the last axis of x {x.shape}", transposed=transposed)
    if w.shape[not transposed] == 0:
        raise ValueError(f"w must have at least one column, got shape {w.shape}.")
    check.check_integer("labels", labels)
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"labels must have shape {x.shape[:-1]}, one for each row of x {x.shape}; "
            f"got {labels.shape}."
        )
    x, w = as_stored(x, w)
    if not is_rounded_by(options.get("compute_format"), x, w):
        options["compute_format"] = None
    shape = labels.shape
    if x.ndim == 1:
        x, labels = x[None], labels[None]
    # A label too wide for int32 must not wrap round into the vocabulary.
    narrowed = labels.astype(jnp.int32)
    fits = (narrowed.astype(labels.dtype) == labels) & ((narrowed < 0) == (labels < 0))
    fits &= (narrowed < grades * w.shape[not transposed]) | (narrowed == options["ignore_index"])
    labels = jnp.where(fits, narrowed, _INT32.min)

    if axis := _vocabulary_axis(x, w, transposed):
        losses = _over_vocabulary_shards(x, w, labels, axis, options, implementation)
        total = losses if reduction == "none" else losses.sum()
    else:
        options["reduction"] = "none" if reduction == "none" else "sum"
        x = _counted_rows(x, labels, options)
        (total,) = dispatch(CROSS_ENTROPY, implementation, x=x, w=w, labels=labels, **options)
    if reduction == "mean":
        total /= jnp.maximum((labels != options["ignore_index"]).sum(), 1).astype(total.dtype)
    total = total.reshape(shape) if reduction == "none" else total
    return total.astype(x.dtype) if narrow else total


def _counted_rows(x: Any, labels: Any, options: dict[str, Any]) -> jax.Array:
    return cleared(x, (*leading_axes(labels.ndim), None), labels != options["ignore_index"])


def _mesh_axes(entries: Any) -> set[str]:
    return set(jax.tree.leaves(tuple(entries)))


def _vocabulary_axis(x: Any, w: Any, transposed: bool) -> Any:
    """The explicit mesh axis along which the vocabulary is sharded and the tokens are not."""
    if isinstance(w, QuantizedArray):
        axis = None if w.padding[1] else jax.typeof(w.codes).sharding.spec[0]
    else:
        axis = jax.typeof(w).sharding.spec[not transposed]
    return None if _mesh_axes([axis]) & _mesh_axes(jax.typeof(x).sharding.spec[:-1]) else axis


def _over_vocabulary_shards(
    x: Any, w: Any, labels: Any, axis: Any, options: dict[str, Any], implementation: str | None
) -> jax.Array:
    """Each shard reduces its own logits to three numbers a token, and only those are exchanged."""
    transposed = options.get("transposed", False)
    vocabulary = w.shape[not transposed]
    mesh = jax.typeof(jax.tree.leaves(w)[0]).sharding.mesh
    tokens = PartitionSpec(*jax.typeof(x).sharding.spec[:-1])
    by_rows = transposed or isinstance(w, QuantizedArray)
    specs = (tokens, PartitionSpec(axis) if by_rows else PartitionSpec(None, axis), tokens)

    def on_shard(x: Any, w: Any, labels: Any) -> jax.Array:
        first = jax.lax.axis_index(axis) * w.shape[not transposed]
        settings = {name: options.get(name, 0.0) for name in loss.TARGET_OPTIONS}
        target = loss.Target(labels, vocabulary, **settings)
        (statistics,) = dispatch(
            CROSS_ENTROPY,
            implementation,
            x=_counted_rows(x, labels, options),
            w=w,
            labels=target.columns - first,
            logits_soft_cap=options.get("logits_soft_cap"),
            transposed=transposed,
            compute_format=options["compute_format"],
            return_statistics=True,
        )
        peak = jax.lax.pmax(jax.lax.stop_gradient(statistics[..., 0]), axis)
        sums = jax.lax.psum(statistics.at[..., 0].set(jnp.exp(statistics[..., 0] - peak)), axis)
        whole = sums.at[..., 0].set(peak + jnp.log(sums[..., 0]))
        return target.losses(whole)

    operands = [
        jax.reshard(a, NamedSharding(mesh, spec))
        for a, spec in zip((x, w, labels), specs, strict=True)
    ]
    explicit = set(mesh.explicit_axes)
    return jax.shard_map(
        on_shard, mesh=mesh, in_specs=specs, out_specs=tokens, axis_names=explicit
    )(*operands)


def _results(
    x: Any,
    w: Any,
    reduction: str,
    return_statistics: bool,
    return_gradients: bool,
    extended: bool,
    **_: Any,
) -> list[tuple[tuple[int, ...], Any, Axes]]:
    """The shape, the dtype and the axes of each."""
    tokens, names, wide = x.shape[:-1], leading_axes(x.ndim - 1), check.accumulator(x, w)
    if return_statistics:
        return [((*tokens, 5 if extended else 3), wide, (*names, None))]
    results = [(tokens, wide, names) if reduction == "none" else ((), wide, ())]
    results += [(tokens, jnp.int32, names)] if extended else []
    if return_gradients and reduction != "none":
        gradients = {"x": (x.shape, wide, (*names, None)), "w": (w.shape, wide, (None, None))}
        results += [gradients[name] for name in loss.trainable(w)]
    return results


def _result_types(**arguments: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in _results(**arguments)]


def _axes(**arguments: Any) -> Any:
    tokens = leading_axes(arguments["x"].ndim - 1)
    return {"x": (*tokens, None), "labels": tokens}, [axes for *_, axes in _results(**arguments)]


CROSS_ENTROPY = op(
    functools.partial(loss.forward, portable.sweep),
    name="linear_cross_entropy",
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=linear_cross_entropy,
    kind=product_kind,
    work=lambda x, w, **_: multiply_adds(x, w),
    composite=True,
    arrays=("x", "w", "labels"),
    options={
        "ignore_index": _IGNORE_INDEX,
        # "sum" or "none": a mean is divided afterwards, by the count over all the shards.
        "reduction": "sum",
        "label_smoothing": 0.0,
        "z_loss": 0.0,
        "logits_soft_cap": None,
        "transposed": False,
        "return_statistics": False,
        "return_gradients": False,
        # Two more statistics; without those, the index of each token's largest logit.
        "extended": False,
        "compute_format": None,
    },
    backward=functools.partial(loss.backward, portable.sweep),
    result_types=_result_types,
    axes=_axes,
    residual_option="return_gradients",
    auto_sharding_objection=(
        "under automatic sharding it would gather a sharded vocabulary; use explicit sharding "
        "or shard_map"
    ),
    fold=loss.fold,
)
