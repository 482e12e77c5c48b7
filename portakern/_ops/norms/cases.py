"""Cases for `rms_norm` and `layer_norm`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._dispatch import dispatch
from portakern._ops.norms import LAYER_NORM, RMS_NORM, layer_norm, oracle, rms_norm
from portakern._trials.case import Case, edited, normal

_OPS: dict[str, Any] = {
    "rms_norm": (rms_norm, oracle.rms_norm),
    "layer_norm": (layer_norm, oracle.layer_norm),
}


def case(op: str, name: str, **arguments: Any) -> Case:
    wrt = tuple(name for name in ("x", "scale", "bias") if name in arguments)
    function, right = _OPS[op]
    return Case(op, name, function, right, arguments, wrt)


def _traced(op: str, x: Any) -> Case:
    def function(x: Any, epsilon: float, implementation: str | None) -> Any:
        norm = LAYER_NORM if op == "layer_norm" else RMS_NORM
        return dispatch(norm, implementation, x=x, traced_epsilon=jnp.float32(epsilon))[0]

    return Case(op, "traced_epsilon", function, _OPS[op][1], {"x": x, "epsilon": 1.0}, ("x",))


def _shared(op: str, *weights: str) -> list[Case]:
    def each(size: int, dtype: str | None = None) -> dict[str, Any]:
        return dict.fromkeys(weights, normal(size, dtype=dtype))

    zero_row, rows = edited(normal(3, 33, std=0.1), 1, 0), normal(160, 256, mean=0.5)
    return [
        *case(op, "odd_sizes", x=normal(2, 5, 77, mean=1), **each(77)).in_dtypes(),
        *case(op, "wide_weights", x=normal(300, 64), **each(64, "float32")).in_dtypes(["bfloat16"]),
        # Their squares overflow float16.
        *case(op, "large_values", x=normal(2, 4099, std=3000)).in_dtypes(["float16"]),
        case(op, "zero_row_and_epsilon", x=zero_row, epsilon=0.01),
        case(op, "one_feature", x=normal(1), **each(1)),
        *case(op, "one_row", x=normal(1, 256)).showing(),
        *case(op, "many_rows", x=rows).showing(),
        *case(op, "every_option", x=rows, epsilon=1.0, **each(256)).showing("epsilon", *weights),
        *case(op, "epsilon", x=rows, epsilon=1.0).showing("epsilon"),
        *_traced(op, rows).showing("traced_epsilon"),
        *(c for w in weights for c in case(op, w, x=rows, **{w: normal(256)}).showing(w)),
    ]


CASES = [
    *_shared("rms_norm", "scale"),
    *Case(
        "rms_norm",
        "row_of_8000s",
        rms_norm,
        oracle.rms_norm,
        {"x": normal(1, 64, mean=8000, std=0)},
    ).in_dtypes(["float16"]),
    *_shared("layer_norm", "scale", "bias"),
    case("layer_norm", "bias_alone", x=normal(4, 24), bias=normal(24)),
    case(
        "layer_norm",
        "large_mean",
        x=lambda draw: (100 + np.arange(16) / 1000).astype(draw.dtype),
        epsilon=1e-5,
    ),
]
