"""RoPE's frequencies under the scalings that Transformers' `rope_parameters` describe."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from portakern._ops import arguments as check

_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _CONTEXT)
# For each type, the keys that it needs and those that it may have.
_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _CONTEXT), ()),
    "yarn": (
        ("factor", _CONTEXT),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}
_MAY_BE_ZERO = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # zero means unset


def known_keys(kind: Any) -> tuple[str, ...]:
    """The keys that a `rope_type` reads."""
    required, optional = _KEYS.get(str(kind), ((), ()))
    return tuple(dict.fromkeys((*_COMMON_KEYS, *required, *optional)))


class Scaling(Mapping[str, Any]):
    """Checked `rope_parameters`, which can be hashed and so be a static argument."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        if not isinstance(parameters, Mapping):
            raise ValueError(f"scaling must be a mapping or None, got {parameters!r}.")
        given = {key: value for key, value in parameters.items() if value is not None}
        older_name = given.pop("type", "default")
        kind = given.pop("rope_type", older_name)
        if not isinstance(kind, str) or kind not in _KEYS:
            raise ValueError(f"scaling has rope_type {kind!r}; supported are {', '.join(_KEYS)}.")
        if missing := [key for key in _KEYS[kind][0] if key not in given]:
            raise ValueError(f"scaling of rope_type {kind!r} needs {', '.join(missing)}.")
        allowed = known_keys(kind)
        if unknown := [str(key) for key in given if key not in allowed]:
            raise ValueError(
                f"scaling of rope_type {kind!r} cannot honour {', '.join(unknown)}; "
                f"it takes {', '.join(allowed)}."
            )
        self._items: dict[str, Any] = {"rope_type": kind}
        for key, value in sorted(given.items()):
            name = f"scaling[{key!r}]"
            self._items[key] = (
                check.as_flag(name, value)
                if key == "truncate"
                else check.as_number(name, value, minimum=0, strict=key not in _MAY_BE_ZERO)
            )
        if kind == "llama3" and self["high_freq_factor"] < self["low_freq_factor"]:
            raise ValueError("scaling's high_freq_factor must be at least its low_freq_factor.")

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def frequencies(base: float, rotary_dim: int, scaling: Scaling | None) -> tuple[np.ndarray, float]:
    """Radians per position for each pair, in float64, and the factor on the rotated values."""
    pairs = np.arange(rotary_dim // 2)
    plain = base ** (-2.0 * pairs / max(rotary_dim, 1))
    if scaling is None or scaling["rope_type"] == "default":
        return plain, 1.0

    # `slowed` is how far each pair moves from its plain frequency to that over `factor`.
    slowed: Any = 1.0
    magnitude = 1.0
    if scaling["rope_type"] == "llama3":
        turns = scaling[_CONTEXT] * plain / math.tau
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = np.clip((high - turns) / (high - low), 0, 1) if high > low else 1.0 * (turns < low)
    elif scaling["rope_type"] == "yarn":
        first, last = _yarn_ramp(base, rotary_dim, scaling)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        magnitude = _yarn_magnitude(scaling)
    return plain * (1 - slowed + slowed / scaling["factor"]), magnitude


def _yarn_ramp(base: float, rotary_dim: int, scaling: Scaling) -> tuple[float, float]:
    def pair_that_makes(turns: float) -> float:
        return rotary_dim / 2 * math.log(scaling[_CONTEXT] / (turns * math.tau), base)

    first = pair_that_makes(scaling.get("beta_fast") or 32)
    last = pair_that_makes(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, rotary_dim - 1)


def _yarn_magnitude(scaling: Scaling) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(scaling["factor"], 1))

    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return growth(scaling["mscale"]) / growth(scaling["mscale_all_dim"])
    return growth(1)
