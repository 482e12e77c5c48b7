"""Cases for `group_norm` and `batch_norm`."""

from typing import Any

import jax

from portakern._ops.group_norm import batch_norm, group_norm, oracle
from portakern._trials.case import Case, edited, normal


def _normalised(**arguments: Any) -> jax.Array:
    return batch_norm(**arguments)[0]


def _statistics(**arguments: Any) -> jax.Array:
    return batch_norm(**arguments)[1]


def case(name: str, **arguments: Any) -> Case:
    """It is of `group_norm` if it has groups."""
    wrt = tuple(name for name in ("x", "scale", "bias") if name in arguments)
    if "groups" in arguments:
        return Case("group_norm", name, group_norm, oracle.group_norm, arguments, wrt)
    return Case("batch_norm", name, _normalised, oracle.batch_norm, arguments, wrt)


def _weights(size: int, **options: Any) -> dict[str, Any]:
    return dict.fromkeys(("scale", "bias"), normal(size, **options))


_IMAGES = normal(2, 8, 8, 32, mean=0.5)


def _shared(**groups: int) -> list[Case]:
    wide = _weights(24, dtype="float32")
    return [
        *case("odd_sizes", x=normal(3, 5, 7, 21, mean=1), **groups, **_weights(21)).in_dtypes(),
        *case("wide_weights", x=normal(2, 40, 24), **groups, **wide).in_dtypes(["bfloat16"]),
        # Their squares overflow float16.
        *case("large_values", x=normal(2, 99, 9, std=3000), **groups).in_dtypes(["float16"]),
        case("one_long_example", x=normal(1, 9000, 24, mean=2), **groups, bias=normal(24)),
        case("constant_channels", x=edited(normal(2, 9, 6), (..., slice(2)), 7), **groups),
    ]


def _small(**groups: int) -> list[Case]:
    options = {"epsilon": 1.0, **_weights(32)}
    return [
        *case("plain", x=_IMAGES, **dict.fromkeys(groups, 1)).showing(),
        *(
            each
            for name, value in options.items()
            for each in case(name, x=_IMAGES, **groups, **{name: value}).showing(name, *groups)
        ),
    ]


CASES = [
    *_shared(groups=3),
    case("instance_norm", x=normal(4, 3, 4, 5, 17), groups=17, **_weights(17)),
    case("no_space", x=normal(5, 48), groups=4, **_weights(48)),
    case("many_examples", x=normal(9, 300, 64), groups=32, **_weights(64)),
    case("large_mean", x=normal(2, 50, 8, mean=100, std=0.001), groups=2, epsilon=0.0),
    case("first_pixel_apart", x=edited(normal(1, 4000, 8), (0, 0), 60), groups=8),
    *_small(groups=8),
    *_shared(),
    *(
        each
        for name in ("relu", "relu6")
        for each in (
            case(name, x=normal(50, 19), activation=name, **_weights(19, mean=3)),
            *case(name, x=_IMAGES, activation=name).showing(f"activation={name}"),
        )
    ),
    Case("batch_norm", "statistics", _statistics, oracle.batch_statistics, {"x": _IMAGES}, ("x",)),
    *_small(),
]
