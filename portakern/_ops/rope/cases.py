"""Cases for `rope`."""

from typing import Any

import numpy as np

from portakern._ops.rope import oracle, rope
from portakern._trials.case import Case, normal

_CONTEXT = "original_max_position_embeddings"
_FAR = np.array([0, 1, 777, 8191, 131_071, 1_000_003, -5], np.int32)
_YARN = {"rope_type": "yarn", "factor": 4.0, _CONTEXT: 4096}
_SCALINGS: dict[str, dict[str, Any]] = {
    "default": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    "linear": {"type": "linear", "factor": 2.5},
    "llama3": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        _CONTEXT: 8192,
    },
    "yarn": _YARN,
    "yarn_untruncated": _YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
    "yarn_mscale": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    "yarn_partial": _YARN | {"attention_factor": 1.3, "partial_rotary_factor": 0.75},
}


def case(name: str, shape: tuple[int, ...], positions: np.ndarray, **options: Any) -> Case:
    arguments = {"x": normal(*shape), "positions": positions, **options}
    return Case("rope", name, rope, oracle.rope, arguments, ("x",))


def _small(name: str, *shows: str, **options: Any) -> list[Case]:
    positions = np.arange(16, dtype=np.int32) * 601
    return case(name, (2, 16, 2, 128), positions, **options).showing(*shows)


CASES = [
    *case("far_positions", (2, 7, 3, 64), _FAR).in_dtypes(),
    *case(
        "interleaved_part",
        (2, 7, 1, 25),
        np.stack([_FAR, _FAR + 9]),
        interleaved=True,
        rotary_dim=10,
    ).in_dtypes(),
    case("float_positions", (2, 5, 2, 24), np.linspace(-2, 9, 5, dtype=np.float32)[None], base=100),
    *(case(name, (1, 7, 2, 64), _FAR, scaling=scaling) for name, scaling in _SCALINGS.items()),
    *_small("plain"),
    *_small("base", "base", base=100),
    *_small("interleaved", "interleaved", interleaved=True),
    *_small("rotary_dim", "rotary_dim", rotary_dim=64),
    *_small("linear", "scaling=linear", scaling=_SCALINGS["linear"]),
    *_small("llama3", "scaling=llama3", scaling=_SCALINGS["llama3"] | {"rope_theta": 1e4}),
    *_small("yarn", "scaling=yarn", scaling=_YARN),
]
