"""Cases for `linear_cross_entropy`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from portakern._dispatch import dispatch
from portakern._ops.cross_entropy import CROSS_ENTROPY, linear_cross_entropy, mean_loss, oracle
from portakern._ops.matmul.rounded_cases import in_every_format, rounded, showing_every_format
from portakern._trials.case import Case, Draw, edited, normal
from portakern._trials.quantized import dense
from portakern._trials.weights import USUAL_KINDS, Kind, Quantized, weight_of


def case(name: str, shape: tuple[int, ...], weight: Kind = None, **arguments: Any) -> Case:
    """`shape` is (..., K, V). The labels hold the first and last words, and a few are ignored."""
    *leading, depth, vocabulary = shape

    def labels(draw: Draw) -> np.ndarray:
        drawn = draw.rng.integers(0, vocabulary, leading, np.int32)
        drawn.flat[::7], drawn.flat[1::7] = vocabulary - 1, 0
        drawn.flat[2::7] = arguments.get("ignore_index", -100)
        return drawn

    sizes = (vocabulary, depth) if arguments.get("transposed") else (depth, vocabulary)
    w = weight_of(weight, *sizes, std=2 * depth**-0.5)
    return Case(
        "linear_cross_entropy",
        name,
        linear_cross_entropy,
        oracle.linear_cross_entropy,
        {"x": normal(*leading, depth), "w": w, "labels": labels} | arguments,
        ("x", "w") if weight in (None, "float32") else ("x",),
        roundings=3,  # the dequantized weight, the logits' gradient and the result
    )


def _tied(implementation: str | None, x: Any, **arguments: Any) -> Any:
    return mean_loss(x, **arguments).astype(x.dtype)  # it follows `use`, which the runner sets


def _values_only(base: Case) -> Case:
    return dataclasses.replace(base, wrt=())


_OPTIONS: dict[str, Any] = {"label_smoothing": 0.2, "z_loss": 0.05, "logits_soft_cap": 3.0}
_SMALL = (9, 24, 45)
_NAN_IF_IGNORED = edited(normal(9, 24), np.s_[2::7], np.nan)


def _likeliest(draw: Draw, transposed: bool = False) -> np.ndarray:
    """Labels with a small loss, so that a mean shows each option. A third are word 3 instead."""
    w = dense(draw.made["w"]).astype(np.float32)
    labels = (
        (draw.made["x"].astype(np.float32) @ (w.T if transposed else w)).argmax(-1).astype(np.int32)
    )
    labels[::3] = 3
    return labels


def _statistics(implementation: str | None, **arrays: Any) -> Any:
    return dispatch(CROSS_ENTROPY, implementation, **arrays, return_statistics=True)[0]


def _extended(implementation: str | None, **arrays: Any) -> Any:
    """The entropy, and a term that shows the largest logit's index."""
    options = {"return_statistics": True, "extended": True}
    (statistics,) = dispatch(CROSS_ENTROPY, implementation, **arrays, **options)
    return (statistics[..., 3] + statistics[..., 4] % 4).astype(arrays["x"].dtype)


def _small() -> Iterator[Case]:
    shape = (128, 128, 256)
    values = {"ignore_index": 3, "label_smoothing": 0.5, "z_loss": 0.1, "logits_soft_cap": 2.0}
    yield from case("plain", shape).showing()
    labels = functools.partial(_likeliest, transposed=True)
    tied = case("tied", (128, 256, 256), labels=labels, transposed=True)
    yield from dataclasses.replace(tied, function=_tied).showing("transposed")
    for kind in USUAL_KINDS:
        name = str(kind or "float")
        every = case(f"every_option_{name}", shape, kind, labels=_likeliest, **values)
        yield from every.showing(*values)
        for option, value in values.items():
            alone = case(f"{option}_{name}", shape, kind, labels=_likeliest, **{option: value})
            yield from alone.showing(option)
        yield from case(f"token_losses_{name}", shape, kind, reduction="none").showing("reduction")
        plain = case(f"gradients_{name}", shape, kind)
        yield from plain.showing("return_gradients")
        statistics: Any = {"name": f"statistics_{name}", "function": _statistics, "oracle": None}
        yield from dataclasses.replace(plain, **statistics).showing("return_statistics")
    extended: Any = {"name": "entropy", "function": _extended, "oracle": oracle.entropy}
    yield from dataclasses.replace(case("plain", shape), **extended).showing(
        "extended", "return_statistics"
    )
    yield from showing_every_format(case("sum", _SMALL))


CASES = [
    *case("gradients", (2, 5, 24, 131)).in_dtypes(),
    *case("every_option", (2, 5, 24, 131), reduction="none", **_OPTIONS).in_dtypes(),
    case("every_option_summed", _SMALL, reduction="sum", **_OPTIONS),
    _values_only(case("values_only", _SMALL, **_OPTIONS)),
    case("ignored_label_in_the_vocabulary", _SMALL, ignore_index=3),
    case("nan_in_an_ignored_row", _SMALL, x=_NAN_IF_IGNORED),
    dataclasses.replace(
        case(
            "nan_in_an_ignored_cotangent", _SMALL, x=_NAN_IF_IGNORED, reduction="none", **_OPTIONS
        ),
        padding=np.s_[2::7],
    ),
    case("every_label_ignored", _SMALL, labels=np.full(9, -100, np.int32), **_OPTIONS),
    case(
        "labels_outside_the_vocabulary",
        (5, 24, 45),
        labels=np.array([44, 45, -1, -100, 2**31 - 1], np.int32),
        reduction="none",
    ),
    # An error in a logit of 100 is as large a share of its probability as of 1.
    dataclasses.replace(case("large_logits", _SMALL, x=normal(9, 24, std=40)), condition=10),
    case("vector", (24, 45)),
    case("one_word", (9, 24, 1), z_loss=0.1),
    case("no_tokens", (0, 24, 45)),
    *case("deep", (71, 301, 523)).in_dtypes(["float32", "bfloat16"]),
    case("large_vocabulary", (401, 8, 16411), label_smoothing=0.1),
    # A sum kept in bfloat16 would stop growing after a few hundred tokens.
    *case("many_tokens", (1 << 17, 8, 5)).in_dtypes(["bfloat16"]),
    *case("wide_weight", _SMALL, "float32").in_dtypes(["bfloat16"]),
    case("narrow_weight", _SMALL, "bfloat16"),
    *dataclasses.replace(case("tied", (9, 24, 523), transposed=True), function=_tied).in_dtypes(
        ["float32", "bfloat16"]
    ),
    *case("int8", (9, 70, 523), "int8").in_dtypes(),
    case("int4_every_option", (9, 70, 45), "int4", reduction="none", **_OPTIONS),
    case("groups_of_24", (9, 70, 45), Quantized("int4", 24)),
    *(
        case(str(kind), (9, 96, 130), kind)
        for kind in (
            Quantized("int6", 16, "float32"),
            Quantized("int4", 32, "float16", "offsets"),
            Quantized("nvfp4", 16),
            Quantized("int4", shift="zero_points", reordered=True, rotation=32),
        )
    ),
    *in_every_format(
        case("gradients", _SMALL), case("every_option", _SMALL, reduction="none", **_OPTIONS)
    ),
    rounded(
        dataclasses.replace(case("tied", (9, 24, 2100), transposed=True), function=_tied), "int8"
    ),
    *_small(),
]
